"""Describing and checking shards, which are files of tokens with no index, such as nanoGPT's."""

import re
from collections.abc import Sequence

from megatron_lite.data.flat import ShardStream, shards_of
from megatron_lite.messages import counted, log
from megatron_lite.storage import AnyPath
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tools.inspect_dataset.flags import InspectConfig
from megatron_lite.tools.inspect_dataset.tokens import (
    check_all_tokens,
    count_samples,
    format_tokens,
)

_LAST_NUMBER = re.compile(r"\d+(?=\D*$)")


def show_shards(name: str, tokenizer: Tokenizer | None, config: InspectConfig) -> None:
    """Describe the shards that a file, folder or glob names.

    A folder may hold the shards of several splits, so those whose names differ only in their last
    number are described together, as one set.
    """
    vocab_size = tokenizer.vocab_size if tokenizer else 2**16
    shards_by_glob: dict[AnyPath, list[ShardStream]] = {}
    for path in shards_of(name):
        glob = path.with_name(_LAST_NUMBER.sub("*", path.name))
        shard = ShardStream(str(path), vocab_size, config.token_bits)
        shards_by_glob.setdefault(glob, []).append(shard)
    for glob, shards in shards_by_glob.items():
        _show_set(str(glob), shards, tokenizer, config)


def _show_set(
    glob: str, shards: Sequence[ShardStream], tokenizer: Tokenizer | None, config: InspectConfig
) -> None:
    """Log the size, format and first tokens of a set of shards, and check its ids."""
    tokens = sum(shard.tokens for shard in shards)
    samples = count_samples(tokens, config.seq_length)
    formats = sorted({f"{shard.shards[0].format}, {shard.shards[0].dtype}" for shard in shards})
    log.info(
        f"{glob}\n  {counted(len(shards), 'shard')} ({' and '.join(formats)}), "
        f"{tokens:,} tokens, {counted(samples, 'sample')} of --seq-length {config.seq_length}"
    )

    first_ids = shards[0].span(0, min(shards[0].tokens, config.preview_tokens))
    log.info("  it begins: %s", format_tokens(first_ids, glob, tokenizer))
    if not config.quick:
        vocab_size = tokenizer.vocab_size if tokenizer else None
        largest = max(check_all_tokens(shard, shard.name, vocab_size) for shard in shards)
        log.info(f"  check: the files are whole; the largest id is {largest:,}")
