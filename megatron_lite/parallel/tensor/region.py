"""The Megatron paper's operators f and g: the entrance and the exit of a tensor-parallel region.

Inside a region, a rank holds every token and its own shard of the features. Outside, it holds all
the features, of every token or, with sequence parallelism (SP), of its slice of the sequence.

            forward                           backward
    f       identity; SP: all-gather          all-reduce; SP: reduce-scatter
    g       all-reduce; SP: reduce-scatter    identity; SP: all-gather

The four collectives are methods of `TensorRegion`. The linear layers call them directly, so as to
overlap them with matmuls. Other code uses the differentiable functions `f` and `g`.

f and g are those of Shoeybi et al., figure 3 (https://arxiv.org/abs/1909.08053). Korthikanti et al.
call their forms with SP g and g-bar (https://arxiv.org/abs/2205.05198).
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_lite.kernels.operators import opaque, traced
from megatron_lite.parallel.collectives import ALONE, Group, Work
from megatron_lite.parallel.labels import label_of


class InFlight(NamedTuple):
    """A collective that has started, and the tensor that will hold its result."""

    result: Tensor
    work: Work

    def wait(self) -> Tensor:
        """Wait for the collective, and return its result."""
        self.work.wait()
        return self.result


@dataclass(frozen=True)
class TensorRegion:
    """A group of tensor ranks, with the collectives that f and g perform on it."""

    group: Group = ALONE
    sequence_parallel: bool = False
    name: str = field(init=False)  # stands for the region in an operator's arguments

    def __post_init__(self) -> None:
        name = f"{label_of(self.group)} sequence_parallel={self.sequence_parallel}"
        object.__setattr__(self, "name", name)
        _REGIONS[name] = self

    @staticmethod
    def named(name: str) -> "TensorRegion":
        """Find the region whose `name` an operator was given."""
        return _REGIONS[name]

    @property
    def sequence_slices(self) -> int:
        """The number of slices into which the sequence is cut outside the region."""
        return self.group.size if self.sequence_parallel else 1

    def f_forward(self, x: Tensor) -> InFlight:
        """Start giving this rank every token: [s / t, b, h] -> [s, b, h]."""
        if not self.sequence_parallel:
            return InFlight(x, Work())
        gathered = x.new_empty(len(x) * self.group.size, *x.shape[1:])
        return InFlight(gathered, self.group.all_gather(gathered, x.contiguous()))

    def g_forward(self, partial: Tensor) -> InFlight:
        """Start adding up the ranks' partial sums: [s, b, h] -> [s / t, b, h].

        `partial` may be overwritten.
        """
        if not self.sequence_parallel:
            return InFlight(partial, self.group.all_reduce(partial))
        own_slice = partial.new_empty(len(partial) // self.group.size, *partial.shape[1:])
        return InFlight(own_slice, self.group.reduce_scatter(own_slice, partial))

    def f_backward(self, partial_grad: Tensor) -> InFlight:
        """Start adding up the ranks' gradients of an input that all of them used."""
        return self.g_forward(partial_grad)

    def g_backward(self, grad: Tensor) -> InFlight:
        """Start giving this rank the output's gradient for every token."""
        return self.f_forward(grad)


def f(x: Tensor, region: TensorRegion) -> Tensor:
    """Enter a tensor-parallel region. The backward pass sums the gradient over its ranks."""
    if region.group.size == 1:
        return x
    return f_operator(x, region.name)


def g(x: Tensor, region: TensorRegion) -> Tensor:
    """Leave a tensor-parallel region, by summing `x` over its ranks."""
    if region.group.size == 1:
        return x
    return g_operator(x, region.name)


# The rest of this file lets compiled graphs use regions.

# A global, because an operator's arguments can hold a string but not a process group.
_REGIONS: dict[str, TensorRegion] = {}

UNSPLIT = TensorRegion()  # for a layer whose weight is replicated on every tensor rank


class _F(torch.autograd.Function):
    """f for autograd. Its backward collective is the one that g performs in forward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, region_name: str) -> Tensor:
        ctx.region_name = region_name
        return _f_forward(x, region_name)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _g_forward(grad, ctx.region_name), None


class _G(torch.autograd.Function):
    """g for autograd. Its backward collective is the one that f performs in forward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, region_name: str) -> Tensor:
        ctx.region_name = region_name
        return _g_forward(x, region_name)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _f_forward(grad, ctx.region_name), None


@traced
def f_operator(x: Tensor, region_name: str) -> Tensor:
    return _F.apply(x, region_name)


@traced
def g_operator(x: Tensor, region_name: str) -> Tensor:
    return _G.apply(x, region_name)


def _fake_f_forward(x: Tensor, region_name: str) -> Tensor:
    slices = TensorRegion.named(region_name).sequence_slices
    return x.new_empty(len(x) * slices, *x.shape[1:])


def _fake_g_forward(x: Tensor, region_name: str) -> Tensor:
    slices = TensorRegion.named(region_name).sequence_slices
    return x.new_empty(len(x) // slices, *x.shape[1:])


@opaque(_fake_f_forward)
def _f_forward(x: Tensor, region_name: str) -> Tensor:
    x = x.clone(memory_format=torch.contiguous_format)  # an operator may not return its argument
    return TensorRegion.named(region_name).f_forward(x).wait()


@opaque(_fake_g_forward)
def _g_forward(x: Tensor, region_name: str) -> Tensor:
    x = x.clone(memory_format=torch.contiguous_format)  # an operator may not change its argument
    return TensorRegion.named(region_name).g_forward(x).wait()
