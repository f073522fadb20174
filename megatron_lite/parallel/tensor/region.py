"""Tensor and sequence parallelism: the two borders of a region, the Megatron papers' f and g.

Outside the region, every tensor rank holds the whole activation, or with sequence parallelism its
slice of the sequence. Inside, it holds the whole sequence and its slice of the features. Each
border is the other's backward pass. The linear layers cross them inside their own operators, so
that the collectives overlap their products.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels.operators import opaque, traced
from megatron_lite.parallel.collectives import ALONE, Group, Work

# A compiled graph can hold a name but not a process group.
_BY_NAME: dict[str, "TensorRegion"] = {}


@dataclass(frozen=True)
class TensorRegion:
    group: Group = ALONE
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


def f(x: Tensor, region: TensorRegion) -> Tensor:
    """Enters the region. Backward leaves it."""
    return x if region.group.size == 1 else _crossing(x, region.name, False)


def g(x: Tensor, region: TensorRegion) -> Tensor:
    """Leaves the region. Backward enters it."""
    return x if region.group.size == 1 else _crossing(x, region.name, True)


class _Crossing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, region: str, leaves: bool) -> Tensor:
        ctx.region, ctx.leaves = region, leaves
        return _cross(x, region, leaves)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _cross(grad, ctx.region, not ctx.leaves), None, None


@traced
def _crossing(x: Tensor, region: str, leaves: bool) -> Tensor:
    return _Crossing.apply(x, region, leaves)


def _crossed(x: Tensor, region: str, leaves: bool) -> Tensor:
    slices = TensorRegion.named(region).sequence_slices
    return x.new_empty(len(x) // slices if leaves else len(x) * slices, *x.shape[1:])


@opaque(_crossed)
def _cross(x: Tensor, region: str, leaves: bool) -> Tensor:
    border, x = TensorRegion.named(region), x.clone(memory_format=torch.contiguous_format)
    return finished((border.leave if leaves else border.enter)(x))
