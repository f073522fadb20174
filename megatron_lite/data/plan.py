"""A split's plan: each source's sequences, weight and planned number of samples.

A plan fixes the sample at every position, however many are read. A checkpoint stores it, and a
resumed run follows the stored one. Each phase of training has a plan of its own, in which a source
that was read before keeps its order and its place in that order.

The names of the fields of `Plan`, `Share` and `ReadOptions` are keys in a checkpoint's manifest.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from megatron_lite.arguments.flags.data import SPLITS
from megatron_lite.data.cyclic import Cycle
from megatron_lite.data.sources import ReadOptions
from megatron_lite.messages import UserError
from megatron_lite.storage import absolute


@dataclass(frozen=True)
class Share:
    """One source's part in a split: its sequences from `first`, up to but not including `last`."""

    name: str
    fingerprint: str
    first: int
    last: int
    tokens: int  # in those sequences
    weight: float = 1.0
    planned: int = 0  # the number of samples that the source's order is shuffled for
    used: int = 0  # the samples of that order that earlier phases took
    taken: int = 0  # the samples that this phase had taken when it was saved

    def samples_in_epoch(self, seq_length: int) -> int:
        """The samples in one pass over this share. Each needs one more token, as its last label."""
        return (self.tokens - 1) // seq_length


@dataclass(frozen=True)
class Plan:
    """All that decides one split's samples in one phase of training."""

    seed: int
    seq_length: int
    bounds: list[float] | None  # the four fractions at which --split cuts each source
    sources: list[Share]
    options: ReadOptions
    once: bool  # each sample comes exactly once, for --full-validation
    iteration: int = 0  # the training steps before this phase
    begins: int = 0  # the samples before this phase, and so its first position
    ends: int = 0  # the position up to which this job may read
    cycle: Cycle | None = None  # with --dataloader-type cyclic

    @property
    def position(self) -> int:
        """The position of the next sample to read, in a plan that came from a checkpoint."""
        return self.begins + sum(share.taken for share in self.sources)

    def state(self, taken: Sequence[int]) -> dict[str, Any]:
        """The plan as a checkpoint stores it, once each source has given `taken` samples."""
        shares = []
        for share, count in zip(self.sources, taken, strict=True):
            name = share.name if self.options.kind == "mock" else absolute(share.name)
            shares.append(replace(share, name=name, taken=count))
        state = asdict(replace(self, sources=shares))
        state["options"] = self.options._asdict()
        if self.cycle is None:
            del state["cycle"]
        return state

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Plan":
        """The plan that a checkpoint stores for one phase. This is the inverse of `state`."""
        fields = dict(state)
        fields["sources"] = [Share(**share) for share in fields["sources"]]
        fields["options"] = ReadOptions(**fields["options"])
        if "cycle" in fields:
            cycle = Cycle(*fields["cycle"])
            if not 0 < cycle.micro_batch * cycle.ranks <= cycle.samples:
                raise UserError(
                    "the checkpoint's cyclic order is damaged; give another --ckpt-step"
                )
            fields["cycle"] = cycle
        return cls(**fields)

    def renamed(self, names: Sequence[str]) -> "Plan":
        """A copy of a stored plan to follow, with its sources' present names and nothing taken."""
        shares = [
            replace(share, name=name, taken=0)
            for share, name in zip(self.sources, names, strict=True)
        ]
        return replace(self, sources=shares)


class SequenceRange(NamedTuple):
    """A source's sequences from `first`, up to but not including `last`, and their token count."""

    first: int
    last: int
    tokens: int


def cut(lengths: np.ndarray, bounds: Sequence[float] | None, split: str) -> SequenceRange:
    """The sequences of a source that --split gives to a split; with no `bounds`, all of them."""
    if bounds:
        part = SPLITS.index(split)
        first = round(bounds[part] * len(lengths))
        last = round(bounds[part + 1] * len(lengths))
    else:
        first = 0
        last = len(lengths)
    return SequenceRange(first, last, int(lengths[first:last].sum(dtype=np.int64)))
