"""Ulysses context parallelism: a rank holds a slice of the sequence, except inside attention.

Before attention, an all-to-all gives each rank the full sequence for a slice of the heads, and
after it another undoes that. So causal work is balanced, and attention needs no special kernel.

Jacobs et al., "DeepSpeed Ulysses: System Optimizations for Enabling Training of Extreme Long
Sequence Transformer Models", https://arxiv.org/abs/2309.14509
"""

import math
from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels.operators import custom_op
from megatron_lite.parallel.collectives import Group
from megatron_lite.parallel.labels import group_labelled, label_of


class ContextRegion:
    """The two all-to-alls around attention, which trade a split sequence for split heads."""

    def __init__(self, group: Group) -> None:
        self.size = group.size
        self._label = label_of(group)

    def enter(self, x: Tensor) -> Tensor:
        """Gather the sequence, scatter the heads: [s / ranks, b, n, d] -> [s, b, n / ranks, d]

        With too few heads for the ranks, as GQA's keys may have, each gets a copy of its own.
        """
        if self.size == 1:
            return x
        copies = self.size // math.gcd(x.shape[2], self.size)
        if copies > 1:
            x = x.repeat_interleave(copies, 2)
        by_rank = x.unflatten(2, (self.size, -1)).movedim(2, 0)
        return _all_to_all(by_rank, self._label).flatten(0, 1)

    def leave(self, x: Tensor) -> Tensor:
        """Scatter the sequence, gather the heads: [s, b, n / ranks, d] -> [s / ranks, b, n, d]"""
        if self.size == 1:
            return x
        by_rank = x.unflatten(0, (self.size, -1))
        return _all_to_all(by_rank, self._label).movedim(0, 2).flatten(2, 3)

    def gather(self, x: Tensor) -> Tensor:
        """Join the ranks' rows in order, by a differentiable all-gather: [n, ...] -> [ranks * n]"""
        if self.size == 1:
            return x
        return _all_to_all(x.expand(self.size, *x.shape), self._label).flatten(0, 1)


@custom_op
def _all_to_all(x: Tensor, label: str) -> Tensor:
    """Send `x[i]` to rank i, and stack what arrives. It is its own backward pass."""
    output = x.new_empty(x.shape)
    group_labelled(label).all_to_all(output, x.contiguous()).wait()
    return output


def _all_to_all_fake(x: Tensor, label: str) -> Tensor:
    return x.new_empty(x.shape)


def _save_label(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
    _, ctx.label = inputs


def _all_to_all_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    return _all_to_all(grad, ctx.label), None


torch.library.register_fake(_all_to_all, _all_to_all_fake)
torch.library.register_autograd(_all_to_all, _all_to_all_backward, setup_context=_save_label)
