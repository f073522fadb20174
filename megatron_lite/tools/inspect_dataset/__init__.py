"""Describe datasets: their counts, lengths and splits, one document, and whether they are intact.

With --load and --iteration, show the samples that a step of that run trained on.
"""

from collections.abc import Sequence

from megatron_lite.arguments.flag import build, flags_of
from megatron_lite.arguments.flags.tokenizer import NO_EFFECT, REFUSED, TokenizerConfig
from megatron_lite.arguments.foreign import foreign_flags
from megatron_lite.arguments.parser import parse
from megatron_lite.arguments.releases import Release, translate_release
from megatron_lite.data.flat import names_shards
from megatron_lite.data.indexed import IndexedDataset
from megatron_lite.messages import log
from megatron_lite.tokenizer import build_tokenizer
from megatron_lite.tools.command import command
from megatron_lite.tools.inspect_dataset.flags import InspectConfig
from megatron_lite.tools.inspect_dataset.indexed import show_indexed_dataset
from megatron_lite.tools.inspect_dataset.shards import show_shards
from megatron_lite.tools.inspect_dataset.step import show_step

_FLAGS_FOR_DATASETS_ONLY = ("split", "seq_length", "document", "quick")

SECTIONS = [InspectConfig, TokenizerConfig, Release]


@command
def main(argv: Sequence[str]) -> None:
    given = parse(argv, __doc__, SECTIONS, foreign_flags(NO_EFFECT, REFUSED))
    given, _ = translate_release(given)
    config = build(InspectConfig, given)
    has_tokenizer_flags = any(item.name in given for item in flags_of(TokenizerConfig))

    if config.load and config.iteration:
        if has_tokenizer_flags or any(name in given for name in _FLAGS_FOR_DATASETS_ONLY):
            log.warning("flags that describe a dataset or tokenizer have no effect with --load")
        show_step(config.load, config.iteration, config)
        return

    tokenizer = None
    if has_tokenizer_flags:
        tokenizer = build_tokenizer(build(TokenizerConfig, given))
    for prefix in config.prefixes:
        if names_shards(prefix):
            show_shards(prefix, tokenizer, config)
        else:
            show_indexed_dataset(IndexedDataset(prefix), tokenizer, config)
