"""Deciding what a split reads: each source's sequences, weight and planned number of samples.

A plan fixes the sample at every position, however many are read. A checkpoint stores it, and a
resumed run follows the stored one.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from megatron_lite.data.paths import Selection
from megatron_lite.data.sources import Source


@dataclass(frozen=True)
class Share:
    """One source's part in a split: its sequences from `first`, up to but not including `last`."""

    name: str
    fingerprint: str
    first: int
    last: int
    tokens: int
    weight: float = 1.0
    planned: int = 0  # the number of samples that its order is shuffled for


@dataclass(frozen=True)
class Plan:
    seed: int
    seq_length: int
    bounds: list[float] | None  # of --split
    sources: list[Share]

    def state(self, taken: Sequence[int]) -> dict[str, Any]:
        pairs = zip(self.sources, taken, strict=True)
        sources = [vars(share) | {"position": position} for share, position in pairs]
        return vars(self) | {"sources": sources, "position": sum(taken)}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Plan":
        sources = [
            Share(**{key: value for key, value in source.items() if key != "position"})
            for source in state["sources"]
        ]
        return cls(state["seed"], state["seq_length"], state["bounds"], sources)


def sequences_of(count: int, bounds: Sequence[float] | None, part: int) -> tuple[int, int]:
    """Where part 0, 1 or 2 of a split starts and ends, among `count` sequences."""
    return (round(bounds[part] * count), round(bounds[part + 1] * count)) if bounds else (0, count)


def cut(source: Source, bounds: Sequence[float] | None, part: int) -> Share:
    first, last = sequences_of(len(source.lengths), bounds, part)
    tokens = int(source.lengths[first:last].sum(dtype=np.int64))
    return Share(source.name, source.fingerprint, first, last, tokens)


def weigh(
    shares: Sequence[Share], selection: Selection, samples: int, seq_length: int, surplus: float
) -> tuple[list[Share], list[Share]]:
    """The shares with their weights and planned samples, and those too small to give a sample."""
    by_size = selection.weights is None and len(shares) > 1
    sizes = [(share.tokens - 1) // seq_length for share in shares]
    given = selection.weights or (sizes if by_size else [1.0])
    usable = [n for n, share in enumerate(shares) if share.tokens and given[n] > 0]
    too_small = [shares[n] for n in sorted(set(range(len(shares))).difference(usable))]
    weights = np.array([given[n] for n in usable], np.float64)
    weights /= weights.sum()
    if by_size:
        planned = [sizes[n] for n in usable]
    elif selection.weights is None or (len(shares) == 1 and selection.bounds is None):
        planned = [samples] * len(usable)
    else:
        planned = [math.ceil(math.ceil(samples * weight) * (1 + surplus)) for weight in weights]
        weights /= weights.sum()  # Megatron normalises twice, and the last bit decides ties
    chosen = zip(usable, weights.tolist(), planned, strict=True)
    return [replace(shares[n], weight=w, planned=count) for n, w, count in chosen], too_small


def difference(saved: Plan, new: Plan) -> str | None:
    """What would make `new` give other samples than `saved`, in the user's terms."""
    if saved.seed != new.seed:
        return f"--seed is {new.seed}, and was {saved.seed}"
    if saved.seq_length != new.seq_length:
        return f"--seq-length is {new.seq_length}, and was {saved.seq_length}"
    split = f"--split is {_percentages(new.bounds)}, and was {_percentages(saved.bounds)}"
    if saved.bounds and new.bounds and not np.allclose(saved.bounds, new.bounds, 0, 1e-12):
        return split
    before, after = ({share.fingerprint: share for share in p.sources} for p in (saved, new))
    gone = [share for key, share in before.items() if key not in after]
    added = [share for key, share in after.items() if key not in before]
    if gone and added:
        return f"{added[0].name} holds other data than {gone[0].name} held"
    if gone or added:
        return f"{gone[0].name} is no longer given" if gone else f"{added[0].name} was added"
    if [old.fingerprint for old in saved.sources] != [now.fingerprint for now in new.sources]:
        return "the same datasets are listed in another order, or another number of times"
    for old, now in zip(saved.sources, new.sources, strict=True):
        if (old.first, old.last) != (now.first, now.last):
            return split
        if not math.isclose(old.weight, now.weight, rel_tol=1e-12):
            return f"the weight of {now.name} is {now.weight:.12g}, and was {old.weight:.12g}"
    return None


def follow(saved: Plan, new: Plan) -> Plan:
    """The saved plan, under the names that its files have now."""
    pairs = zip(saved.sources, new.sources, strict=True)
    return replace(saved, sources=[replace(old, name=now.name) for old, now in pairs])


def _percentages(bounds: Sequence[float] | None) -> str:
    return ",".join(f"{100 * share:.10g}%" for share in np.diff(bounds)) if bounds else "not in use"
