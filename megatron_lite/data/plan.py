"""Deciding what a split reads: each source's sequences, weight and planned number of samples.

A plan fixes the sample at every position, however many are read. A checkpoint stores it, and a
resumed run follows the stored one. Each phase of training has a plan of its own, in which a source
that was read before keeps its order and its place in it.
"""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from megatron_lite.arguments.flags.data import SPLITS
from megatron_lite.data.cyclic import Cycle
from megatron_lite.data.order import count_epochs
from megatron_lite.data.paths import Selection, split_of
from megatron_lite.data.sources import Conversations, ReadOptions, Source
from megatron_lite.messages import UserError, log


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
    """All that decides one split's samples in one phase."""

    seed: int
    seq_length: int
    bounds: list[float] | None  # of --split
    sources: list[Share]
    options: ReadOptions
    once: bool  # each sample exactly once, for --full-validation
    iteration: int = 0  # the steps before its phase
    begins: int = 0  # and the samples
    ends: int = 0  # the position up to which this start may read
    cycle: Cycle | None = None  # with --dataloader-type cyclic

    @property
    def position(self) -> int:
        return self.begins + sum(share.taken for share in self.sources)

    def state(self, taken: Sequence[int]) -> dict[str, Any]:
        """As a checkpoint stores it, with the samples that each source has given."""
        shares = [replace(share, taken=n) for share, n in zip(self.sources, taken, strict=True)]
        if self.options.kind != "mock":
            shares = [replace(share, name=os.path.abspath(share.name)) for share in shares]
        state = asdict(replace(self, sources=shares))
        state["kind"] = str(state.pop("options"))
        return {key: value for key, value in state.items() if key != "cycle" or value}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Plan":
        fields = dict(state)
        fields["sources"] = [Share(**share) for share in state["sources"]]
        if "cycle" in fields:
            cycle = fields["cycle"] = Cycle(*fields["cycle"])
            if not 0 < cycle.micro_batch * cycle.ranks <= cycle.samples:
                raise UserError(
                    "the checkpoint's cyclic order is damaged; give another --ckpt-step"
                )
        options = ReadOptions.parse(fields.pop("kind"))
        return cls(options=options, **fields)

    def renamed(self, names: Sequence[str]) -> "Plan":
        """A saved plan to follow, under the names that its files have now."""
        pairs = zip(self.sources, names, strict=True)
        return replace(self, sources=[replace(old, name=name, taken=0) for old, name in pairs])


def cut(lengths: np.ndarray, bounds: Sequence[float] | None, split: str) -> tuple[int, int, int]:
    """The sequences at which a split starts and ends, and its number of tokens."""
    first, last = 0, len(lengths)
    if bounds:
        part = SPLITS.index(split)
        first, last = (round(bound * len(lengths)) for bound in bounds[part : part + 2])
    return first, last, int(lengths[first:last].sum(dtype=np.int64))


def shares_of(
    name: str, selection: Selection, sources: Mapping[str, Source], seq_length: int
) -> list[Share]:
    """Each source's part of the split `name`, with its weight. One with no sample is left out."""
    shares, too_small = list[Share](), list[Share]()
    for number, prefix in enumerate(selection.prefixes):
        source = sources[prefix]
        first, last, tokens = cut(source.lengths, selection.bounds, split_of(name))
        if isinstance(source, Conversations):  # count the text that would give as many samples
            samples = source.packs(first, last).count
            tokens = samples and samples * seq_length + 1
        weight = selection.weights[number] if selection.weights else 1.0
        if _is_by_size(selection):  # the weight is then its number of samples
            weight = (tokens - 1) // seq_length
        share = Share(source.name, source.fingerprint, first, last, tokens, weight)
        (shares if tokens and weight > 0 else too_small).append(share)
    if too_small or not shares:
        _report_empty(name, selection, bool(shares), too_small)
    return shares


def _is_by_size(selection: Selection) -> bool:
    return selection.once or (selection.weights is None and len(selection.prefixes) > 1)


def _report_empty(name: str, selection: Selection, has_any: bool, too_small: list[Share]) -> None:
    cause, remedy = f"{selection.flag} names no dataset", "give one there"
    if too_small:
        share = too_small[0]
        more = f" (and {len(too_small) - 1} more like it)" if len(too_small) > 1 else ""
        amount = "too few tokens for one sample" if share.tokens else "no tokens"
        cause = f"{share.name}{more} has {amount} for it"
        remedy = "give more data" + (", or a larger share in --split" if selection.bounds else "")
    if name == "train":
        fault = "lacks a source" if has_any else "is empty"
        raise UserError(f"the train split {fault}: {cause}; {remedy}")
    if has_any:
        log.warning("the %s split leaves a source out: %s; %s", name, cause, remedy)
    else:
        log.warning("the %s split is empty, so its evaluation is skipped: %s", name, cause)


def plan_shares(
    shares: Sequence[Share], selection: Selection, samples: int, surplus: float
) -> list[Share]:
    """With weights that sum to 1, and the samples that Megatron would ask of each source."""
    weights = np.array([share.weight for share in shares], np.float64)
    weights /= weights.sum()
    if _is_by_size(selection):
        planned = [int(share.weight) for share in shares]
    elif selection.weights is None or (len(selection.prefixes) == 1 and not selection.bounds):
        planned = [samples]
    else:
        planned = [math.ceil(math.ceil(samples * weight) * (1 + surplus)) for weight in weights]
        weights /= weights.sum()  # Megatron normalises twice, and the last bit decides ties
    chosen = zip(shares, weights.tolist(), planned, strict=True)
    return [replace(share, weight=weight, planned=count) for share, weight, count in chosen]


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
    if _loader(saved.cycle) != _loader(new.cycle):
        return f"--dataloader-type is {_loader(new.cycle)}, and was {_loader(saved.cycle)}"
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
        if old.tokens != now.tokens and saved.options.unpacked != new.options.unpacked:
            return f"--no-sft-packing was {'added' if new.options.unpacked else 'removed'}"
        if old.tokens != now.tokens:
            return f"{now.name} has {now.tokens:,} tokens, and had {old.tokens:,}"
        if not math.isclose(old.weight, now.weight, rel_tol=1e-12):
            return f"the weight of {now.name} is {now.weight:.12g}, and was {old.weight:.12g}"
    return None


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


def _loader(cycle: Cycle | None) -> str:
    return "cyclic" + " with --no-data-sharding" * (not cycle.is_sharded) if cycle else "single"


def _percentages(bounds: Sequence[float] | None) -> str:
    return ",".join(f"{100 * share:.10g}%" for share in np.diff(bounds)) if bounds else "not in use"
