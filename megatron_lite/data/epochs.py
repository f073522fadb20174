"""Counting the samples of `--train-epochs`."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from megatron_lite.arguments.flags.data import SPLITS, DataConfig
from megatron_lite.data.datasets import fingerprints_in
from megatron_lite.data.paths import options_of, select
from megatron_lite.data.shares import shares_of
from megatron_lite.data.sources import open_source
from megatron_lite.tokenizer import Tokenizer


def samples_in_epoch(
    config: DataConfig, tokenizer: Tokenizer, seq_length: int, saved: Mapping[str, Any]
) -> Fraction:
    """The number of training samples after which any source of the blend has been read once.

    A blend with no weights reads all of its sources at one pace, so that is all of their samples.
    """
    selection = select(config)["train"]
    options = options_of(config)
    known = fingerprints_in(saved, *SPLITS)
    is_cut = bool(selection.bounds)
    sources = {
        prefix: open_source(prefix, options, tokenizer, seq_length, is_cut, known)
        for prefix in selection.prefixes
    }
    shares = shares_of("train", selection, sources, seq_length)
    total_weight = sum(as_written(share.weight) for share in shares)
    return min(
        share.samples_in_epoch(seq_length) * total_weight / as_written(share.weight)
        for share in shares
    )


def as_written(number: float) -> Fraction:
    """A float as the exact decimal that was typed, since 0.29 * 100 is below 29 in floats."""
    return Fraction(str(number))
