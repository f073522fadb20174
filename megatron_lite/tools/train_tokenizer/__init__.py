"""Train a BPE tokenizer, into a folder that transformers and llama.cpp read too.

Reads all that tools/preprocess_data.py reads, and learns from a uniform sample of a fixed size.
"""

from collections.abc import Sequence

from megatron_lite.arguments.flag import build
from megatron_lite.arguments.parser import parse
from megatron_lite.data.corpus.flags import CorpusConfig
from megatron_lite.tools.command import command
from megatron_lite.tools.train_tokenizer.bpe import train_tokenizer
from megatron_lite.tools.train_tokenizer.flags import VocabularyConfig

SECTIONS = [CorpusConfig, VocabularyConfig]


@command
def main(argv: Sequence[str]) -> None:
    given = parse(argv, __doc__, SECTIONS)
    corpus = build(CorpusConfig, given)
    config = build(VocabularyConfig, given)
    train_tokenizer(corpus, config)
