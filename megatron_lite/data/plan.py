"""Deciding what a split reads: each source's sequences, weight and planned number of samples.

A plan fixes the sample at every position, however many are read. A checkpoint stores it, and a
resumed run follows the stored one. Each phase of training has a plan of its own, in which a source
that was read before keeps its order and its place in it.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from megatron_lite.data.cyclic import Cycle
from megatron_lite.data.order import count_epochs
from megatron_lite.data.paths import Selection
from megatron_lite.data.sources import Conversations, Source
from megatron_lite.flags.data import SPLITS
from megatron_lite.messages import UserError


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
    used: int = 0  # the samples of that order that earlier phases took
    taken: int = 0  # and that this phase had taken when it was saved


@dataclass(frozen=True)
class Plan:
    seed: int
    seq_length: int
    bounds: list[float] | None  # of --split
    sources: list[Share]
    kind: str
    once: bool
    iteration: int = 0  # the steps before its phase
    begins: int = 0  # and the samples
    ends: int = 0  # the position up to which this start may read
    cycle: Cycle | None = None

    @property
    def position(self) -> int:
        return self.begins + sum(share.taken for share in self.sources)

    def state(self, taken: Sequence[int]) -> dict[str, Any]:
        shares = [replace(share, taken=n) for share, n in zip(self.sources, taken, strict=True)]
        if self.kind != "mock":
            shares = [replace(share, name=os.path.abspath(share.name)) for share in shares]
        state = asdict(replace(self, sources=shares))
        return {key: value for key, value in state.items() if key != "cycle" or value}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Plan":
        shares, cycle = [Share(**share) for share in state["sources"]], state.get("cycle")
        if cycle and not 0 < cycle[1] * cycle[2] <= cycle[0]:
            raise UserError("the checkpoint's cyclic order is damaged; choose another --ckpt-step")
        return replace(cls(**state), sources=shares, cycle=Cycle(*cycle) if cycle else None)


def cut(lengths: np.ndarray, bounds: Sequence[float] | None, split: str) -> tuple[int, int, int]:
    """The sequences at which a split starts and ends, and its number of tokens."""
    first, last = 0, len(lengths)
    if bounds:
        part = SPLITS.index(split)
        first, last = (round(bound * len(lengths)) for bound in bounds[part : part + 2])
    return first, last, int(lengths[first:last].sum(dtype=np.int64))


def share_of(source: Source, bounds: Sequence[float] | None, split: str) -> Share:
    first, last, tokens = cut(source.lengths, bounds, split)
    if isinstance(source, Conversations):  # as many as the text that would give as many samples
        samples = source.packs(first, last).count
        tokens = samples and samples * source.seq_length + 1
    return Share(source.name, source.fingerprint, first, last, tokens)


def weigh(
    shares: Sequence[Share], selection: Selection, samples: int, seq_length: int, surplus: float
) -> tuple[list[Share], list[Share]]:
    """The shares with their weights and planned samples, and those too small to give a sample."""
    by_size = selection.once or (selection.weights is None and len(shares) > 1)
    sizes = [(share.tokens - 1) // seq_length for share in shares]
    given = selection.weights or (sizes if by_size else [1.0])
    usable = [n for n, share in enumerate(shares) if share.tokens and given[n] > 0]
    too_small = [shares[n] for n in sorted(set(range(len(shares))) - set(usable))]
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


def megatrons_length(
    shares: Sequence[Share], selection: Selection, samples: int, length: int
) -> int:
    """The samples of the dataset that Megatron would build, which is more than it was asked for."""
    if len(shares) == 1 and (selection.weights is None or selection.bounds is None):
        epochs = count_epochs(shares[0].tokens, length, samples, samples)
        return epochs.samples_in(epochs.planned)
    if selection.weights is None:
        return min(samples, sum(share.planned for share in shares))
    return sum(math.ceil(samples * share.weight) for share in shares)


def difference(saved: Plan, new: Plan) -> str | None:
    """What would make `new` give other samples than `saved`, in the user's terms."""
    if saved.seed != new.seed:
        return f"--seed is {new.seed}, and was {saved.seed}"
    if saved.seq_length != new.seq_length:
        return f"--seq-length is {new.seq_length}, and was {saved.seq_length}"
    order, earlier = (
        p.cycle and f"cyclic{' with --no-data-sharding' * (not p.cycle.is_sharded)}"
        for p in (new, saved)
    )
    if order != earlier:
        return f"--dataloader-type is {order or 'single'}, and was {earlier or 'single'}"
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
        if old.tokens != now.tokens and ("unpacked" in saved.kind) != ("unpacked" in new.kind):
            return f"--no-sft-packing was {'added' if 'unpacked' in new.kind else 'removed'}"
        if old.tokens != now.tokens:
            return f"{now.name} has {now.tokens:,} tokens, and had {old.tokens:,}"
        if not math.isclose(old.weight, now.weight, rel_tol=1e-12):
            return f"the weight of {now.name} is {now.weight:.12g}, and was {old.weight:.12g}"
    return None


def follow(saved: Plan, names: Sequence[str]) -> Plan:
    """The saved plan, under the names that its files have now."""
    pairs = zip(saved.sources, names, strict=True)
    return replace(saved, sources=[replace(old, name=name, taken=0) for old, name in pairs])


def carry_on(history: Sequence[Plan], new: Plan) -> Plan:
    """The plan of a new phase, with each source where the earlier phases left it."""
    latest = {old.fingerprint: (phase, old) for phase in history for old in phase.sources}

    def go_on(share: Share) -> Share:
        if share.fingerprint not in latest:
            return share
        phase, old = latest[share.fingerprint]
        then = replace(phase, sources=[replace(old, weight=share.weight)])
        if change := difference(then, replace(new, sources=[share])):
            raise UserError(
                f"{share.name} was read in an earlier phase, and cannot go on where it stopped: "
                f"{change}; restore that, or leave the dataset out"
            )
        return replace(share, planned=old.planned, used=old.used + old.taken)

    return replace(new, begins=history[-1].position, sources=list(map(go_on, new.sources)))


def _percentages(bounds: Sequence[float] | None) -> str:
    return ",".join(f"{100 * share:.10g}%" for share in np.diff(bounds)) if bounds else "not in use"
