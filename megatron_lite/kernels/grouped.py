"""One linear layer for each expert, on rows that are sorted by expert.

Where an expert's rows end is a tensor that only these operators read, so one graph serves every
routing. Like our other linear layers, this one adds its own weight gradient in fp32.
"""

from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels import fp8 as in_fp8
from megatron_lite.kernels.compiler import gpu_kernel
from megatron_lite.kernels.linear import defer, tracked
from megatron_lite.kernels.matmul import add_products, widened
from megatron_lite.parallel.operators import opaque, traced
from megatron_lite.state.gradients import current, is_deferring, take_if_stale
from megatron_lite.state.parameters import Parameter

WIDTH_MULTIPLE, MOST_GROUPS = 8, 1023  # of torch's grouped product


def grouped_linear(x: Tensor, weight: Parameter, ends: Tensor, fp8: str = "") -> Tensor:
    """x: [rows, in]; weight: [experts, out, in]; ends: [experts], int32 -> [rows, out]"""
    return _grouped(tracked(x), weight.detach(), ends, weight.main_grad, fp8)


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, ends: Tensor, *rest: Any) -> Tensor:
        ctx.save_for_backward(x, weight, ends)
        ctx.main_grad, ctx.fp8 = rest
        return _grouped_forward(x, weight, ends, ctx.fp8)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _grouped_backward(grad, *ctx.saved_tensors, ctx.main_grad, ctx.fp8), *[None] * 4


@traced
def _grouped(x: Tensor, weight: Tensor, ends: Tensor, main_grad: Tensor | None, fp8: str) -> Tensor:
    return _Grouped.apply(x, weight, ends, main_grad, fp8)


@opaque(lambda x, weight, *rest: x.new_empty(x.shape[0], weight.shape[1]))
def _grouped_forward(x: Tensor, weight: Tensor, ends: Tensor, fp8: str) -> Tensor:
    if fp8:
        return _one_by_one(x, weight.mT, ends, lambda x, b: in_fp8.output(x, b.T, fp8))
    return _times(x, weight.mT, ends)


@opaque(lambda _, x, *rest: x.new_empty(x.shape))
def _grouped_backward(
    grad: Tensor, x: Tensor, weight: Tensor, ends: Tensor, main_grad: Tensor | None, fp8: str
) -> Tensor:
    grad = grad.contiguous()
    if main_grad is not None:
        add = partial(_add_weight_gradients, main_grad, fp8)
        defer(add, grad, x, ends) if is_deferring() else add(grad, x, ends)
    if fp8:
        return _one_by_one(grad, weight, ends, partial(in_fp8.input_gradient, mode=fp8))
    return _times(grad, weight, ends)


def _times(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    if is_one_product(x, matrices):
        return F.grouped_mm(x.contiguous(), matrices, offs=ends)
    return _one_by_one(x, matrices, ends)


def _add_weight_gradients(totals: Tensor, fp8: str, grad: Tensor, x: Tensor, ends: Tensor) -> None:
    if "wgrad" in fp8:
        for total, own in zip(current(totals.data), _rows(ends), strict=True):
            if own.start < own.stop:
                in_fp8.add_weight_gradient(total, grad[own], x[own], fp8)
    elif is_one_product(x, totals):
        add = _write if take_if_stale(totals) else _add
        add(totals.data, F.grouped_mm(grad.T, x.contiguous(), offs=ends), ends)
    else:
        add_products(totals.data, ((widened(grad[n]).T, widened(x[n])) for n in _rows(ends)))


def is_one_product(x: Tensor, weight: Tensor) -> bool:
    """Elsewhere torch's grouped product is a loop too, with more waits and coarser gradients."""
    fits = len(weight) <= MOST_GROUPS and not any(n % WIDTH_MULTIPLE for n in weight.shape[1:])
    return x.dtype == torch.bfloat16 and _has_kernel(x.device) and fits


@cache
def _has_kernel(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10)


def _rows(ends: Tensor) -> list[slice]:
    return [slice(*each) for each in pairwise([0, *ends.tolist()])]


def _one_by_one(
    x: Tensor, matrices: Tensor, ends: Tensor, product: Callable[..., Tensor] | None = None
) -> Tensor:
    y = x.new_empty(len(x), matrices.shape[2])
    for matrix, own in zip(matrices, _rows(ends), strict=True):
        if own.start == own.stop:
            continue
        if product:
            y[own] = product(x[own], matrix)
        elif (part := widened(x[own])).dtype == y.dtype:
            torch.mm(part, matrix, out=y[own])
        else:
            y[own] = part @ widened(matrix)
    return y


def _of_busy_experts(terms: Tensor, ends: Tensor) -> Tensor:
    """The product need not write the matrix of an expert with no rows."""
    return terms.where((ends > F.pad(ends, (1, -1))).view(-1, 1, 1), 0)


@gpu_kernel
def _write(total: Tensor, terms: Tensor, ends: Tensor) -> None:
    total.copy_(_of_busy_experts(terms, ends))


@gpu_kernel
def _add(total: Tensor, terms: Tensor, ends: Tensor) -> None:
    total.add_(_of_busy_experts(terms, ends))
