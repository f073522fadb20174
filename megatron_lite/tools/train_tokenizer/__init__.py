"""Train a byte-level BPE tokenizer, into a folder that transformers loads too.

Reads all that tools/preprocess_data.py reads, and learns from an even sample of a fixed size.
"""

from collections.abc import Sequence

from megatron_lite.arguments.flag import build
from megatron_lite.arguments.flags.preprocess import CorpusConfig, VocabularyConfig
from megatron_lite.arguments.parser import parse
from megatron_lite.tools.command import command


@command
def main(argv: Sequence[str]) -> None:
    given = parse(argv, __doc__, [CorpusConfig, VocabularyConfig])
    configs = build(CorpusConfig, given), build(VocabularyConfig, given)

    from megatron_lite.tools.train_tokenizer.bpe import (
        train_tokenizer,  # only now: --help answers at once
    )

    train_tokenizer(*configs)
