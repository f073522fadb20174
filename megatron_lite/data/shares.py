"""Dividing a split among its sources: their weights, and the samples that Megatron asks of each."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from megatron_lite.data.order import count_epochs
from megatron_lite.data.paths import Selection, split_of
from megatron_lite.data.plan import Share, cut
from megatron_lite.data.sources import Conversations, Source
from megatron_lite.messages import UserError, log


def shares_of(
    name: str, selection: Selection, sources: Mapping[str, Source], seq_length: int
) -> list[Share]:
    """Each source's part of the split `name`, with a weight that is not normalised yet.

    A source with nothing to give is refused in the train split, and left out of the others.
    """
    shares: list[Share] = []
    too_small: list[Share] = []
    for number, prefix in enumerate(selection.prefixes):
        share = _unweighted_share(sources[prefix], selection, split_of(name), seq_length)
        if _is_weighted_by_size(selection):
            share = replace(share, weight=share.samples_in_epoch(seq_length))
        elif selection.weights:
            share = replace(share, weight=selection.weights[number])
        if share.tokens and share.weight > 0:
            shares.append(share)
        else:
            too_small.append(share)
    if name == "test" and selection.bounds and selection.bounds[-2] == selection.bounds[-1]:
        return shares  # as with --split 95,5, which asks for no test split
    if too_small or not shares:
        _report_empty(name, selection, bool(shares), too_small)
    return shares


def _unweighted_share(source: Source, selection: Selection, split: str, seq_length: int) -> Share:
    """The sequences of one source that belong to a split."""
    first, last, tokens = cut(source.lengths, selection.bounds, split)
    if isinstance(source, Conversations):
        # Count the tokens of plain text that would give as many samples as the packed ones.
        samples = source.packs(first, last).count
        tokens = samples * seq_length + 1 if samples else 0
    return Share(source.name, source.fingerprint, first, last, tokens)


def _is_weighted_by_size(selection: Selection) -> bool:
    """Whether each source's weight is its number of samples, so that all are read at one pace."""
    return selection.once or (selection.weights is None and len(selection.prefixes) > 1)


def _report_empty(name: str, selection: Selection, has_any: bool, too_small: list[Share]) -> None:
    """Refuse a train split that lacks some or all of its data, and warn of any other such split."""
    if too_small:
        share = too_small[0]
        subject = share.name
        if len(too_small) > 1:
            subject += f" (and {len(too_small) - 1} more like it)"
        amount = "too few tokens for one sample" if share.tokens else "no tokens"
        cause = f"{subject} has {amount} for it"
        remedy = "give more data"
        if selection.bounds:
            remedy += ", or a larger share in --split"
    else:
        cause = f"{selection.flag} names no dataset"
        remedy = "give one there"

    if name == "train":
        fault = "lacks a source" if has_any else "is empty"
        raise UserError(f"the train split {fault}: {cause}; {remedy}")
    if has_any:
        log.warning("the %s split leaves a source out: %s; %s", name, cause, remedy)
    else:
        log.warning("the %s split is empty, so its evaluation is skipped: %s", name, cause)


def report_repeats(name: str, shares: Sequence[Share]) -> None:
    """Warn of the first dataset that the blend of the split `name` lists twice."""
    seen: dict[str, Share] = {}
    for share in shares:
        if share.fingerprint in seen:
            first = seen[share.fingerprint]
            alias = f" (also as {share.name})" if share.name != first.name else ""
            log.warning(
                f"the {name} blend lists {first.name} twice{alias}, so the same samples will come "
                "twice, close together; list it once, with the sum of the weights"
            )
            return
        seen[share.fingerprint] = share


def plan_shares(
    shares: Sequence[Share], selection: Selection, samples: int, surplus: float
) -> list[Share]:
    """Normalise the shares' weights, and plan for each the samples that Megatron would ask of it.

    `surplus` is Megatron's margin on each source of a weighted blend, as a fraction.
    """
    weights = np.array([share.weight for share in shares], np.float64)
    weights /= weights.sum()
    if _is_weighted_by_size(selection):
        planned = [int(share.weight) for share in shares]
    elif selection.weights is None or (len(selection.prefixes) == 1 and not selection.bounds):
        planned = [samples]
    else:
        planned = [math.ceil(math.ceil(samples * weight) * (1 + surplus)) for weight in weights]
        weights /= weights.sum()  # Megatron normalises twice, and the last bit decides ties
    return [
        replace(share, weight=weight, planned=count)
        for share, weight, count in zip(shares, weights.tolist(), planned, strict=True)
    ]


def megatrons_length(
    shares: Sequence[Share], selection: Selection, samples: int, seq_length: int
) -> int:
    """The length of the dataset that Megatron builds when it is asked for `samples` samples."""
    if len(shares) == 1 and (selection.weights is None or selection.bounds is None):
        epochs = count_epochs(shares[0].tokens, seq_length, samples, samples)
        return epochs.samples_in(epochs.planned)
    if selection.weights is None:
        return min(samples, sum(share.planned for share in shares))
    return sum(math.ceil(samples * share.weight) for share in shares)
