"""The two borders of a tensor-parallel region: the Megatron papers' f and g.

Outside the region, every tensor rank holds the whole activation, or with sequence parallelism its
slice of the sequence. Inside, it holds the whole sequence and its slice of the features. Each
border is the other's backward pass.
"""

from dataclasses import dataclass, field

from torch import Tensor

from megatron_lite.parallel.comm import Group, Work

# A compiled graph can hold a name but not a process group.
_BY_NAME: dict[str, "TensorRegion"] = {}


@dataclass(frozen=True)
class TensorRegion:
    group: Group = field(default_factory=Group)
    sequence_parallel: bool = False
    name: str = ""

    def __post_init__(self) -> None:
        # The same on every rank, so that ranks share the compiler's cache.
        name = f"{self.group.size} {self.sequence_parallel} {self.group.handle is None}"
        object.__setattr__(self, "name", name)
        _BY_NAME[name] = self

    @staticmethod
    def named(name: str) -> "TensorRegion":
        return _BY_NAME[name]

    @property
    def sequence_slices(self) -> int:
        return self.group.size if self.sequence_parallel else 1

    def enter(self, x: Tensor) -> tuple[Tensor, Work]:
        """[s / slices, b, h] -> [s, b, h], valid once the work is done."""
        if not self.sequence_parallel:
            return x, Work()
        whole = x.new_empty(len(x) * self.group.size, *x.shape[1:])
        return whole, self.group.all_gather(whole, x.contiguous())

    def leave(self, partial: Tensor) -> tuple[Tensor, Work]:
        """Sum each rank's term [s, b, h] -> [s / slices, b, h]. It uses `partial` up."""
        if not self.sequence_parallel:
            return partial, self.group.all_reduce(partial)
        part = partial.new_empty(len(partial) // self.group.size, *partial.shape[1:])
        return part, self.group.reduce_scatter(part, partial)


def finished(started: tuple[Tensor, Work]) -> Tensor:
    result, work = started
    work.wait()
    return result
