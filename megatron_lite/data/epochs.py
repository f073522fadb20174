"""Counting the samples of `--train-epochs`."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from megatron_lite.arguments.flags.data import SPLITS, DataConfig
from megatron_lite.data.datasets import fingerprints_in
from megatron_lite.data.paths import options_of, select
from megatron_lite.data.plan import shares_of
from megatron_lite.data.sources import open_source
from megatron_lite.tokenizer import Tokenizer


def samples_in_epoch(
    config: DataConfig, tokenizer: Tokenizer, seq_length: int, saved: Mapping[str, Any]
) -> Fraction:
    """The training samples after which the first of the blend's sources has been read once.

    A blend with no weights reads all of its sources at one pace, so that is all of their samples.
    """
    selection = select(config)["train"]
    options = options_of(config)
    known = fingerprints_in(saved, *SPLITS)
    sources = {
        prefix: open_source(prefix, options, tokenizer, seq_length, bool(selection.bounds), known)
        for prefix in selection.prefixes
    }
    shares = shares_of("train", selection, sources, seq_length)
    total_weight = sum(as_written(share.weight) for share in shares)
    return min(
        (share.tokens - 1) // seq_length * total_weight / as_written(share.weight)
        for share in shares
    )


def as_written(number: float) -> Fraction:
    """The decimal that was typed, since 0.29 * 100 is below 29 in floating point."""
    return Fraction(str(number))
