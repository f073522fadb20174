"""One linear layer for each expert, on rows that are sorted by expert.

Where an expert's rows end is a tensor that only these operators read, so one graph serves every
routing. Like our other linear layers, this one adds its own weight gradient in fp32.
"""

from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels import fp8_grouped
from megatron_lite.kernels.compiler import gpu_kernel
from megatron_lite.kernels.fp8_grouped import MOST_GROUPS, rows_of
from megatron_lite.kernels.gradients import is_deferring, take_if_stale
from megatron_lite.kernels.matmul import add_matmuls, upcast
from megatron_lite.kernels.operators import opaque, traced
from megatron_lite.parallel.parameters import Parameter
from megatron_lite.parallel.tensor.linear import defer, tracked

WIDTH_MULTIPLE = 8  # of torch's grouped product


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
        return fp8_grouped.matmul(x, weight, ends)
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
        return fp8_grouped.matmul(grad, weight, ends, transposed=True)
    return _times(grad, weight, ends)


def _times(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    if _is_one_product(x.dtype, matrices):
        return F.grouped_mm(x.contiguous(), matrices, offs=ends)
    return _one_by_one(x, matrices, ends)


def _add_weight_gradients(totals: Tensor, fp8: str, grad: Tensor, x: Tensor, ends: Tensor) -> None:
    if "wgrad" in fp8:
        terms = fp8_grouped.weight_gradients(grad, x, ends, totals)
    elif _is_one_product(x.dtype, totals):
        terms = F.grouped_mm(grad.T, x.contiguous(), offs=ends)
    else:
        factors = ((upcast(grad[rows]).T, upcast(x[rows])) for rows in rows_of(ends))
        return add_matmuls(totals.data, factors)
    add = _write if take_if_stale(totals) else _add
    add(totals.data, terms, ends)


def waits_for_device(weight: Tensor, fp8: str) -> bool:
    """Whether any of the three products is a loop, for which the host must learn the ends."""
    if fp8 and not fp8_grouped.has_scaled_grouped_matmul(weight):
        return True
    return "wgrad" not in fp8 and not _is_one_product(weight.dtype, weight)


def _is_one_product(dtype: torch.dtype, weight: Tensor) -> bool:
    """Elsewhere torch's grouped product is a loop too, with more waits and coarser gradients."""
    fits = len(weight) <= MOST_GROUPS and not any(n % WIDTH_MULTIPLE for n in weight.shape[1:])
    return dtype == torch.bfloat16 and _has_kernel(weight.device) and fits


@cache
def _has_kernel(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10)


def _one_by_one(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    y = x.new_empty(len(x), matrices.shape[2])
    for matrix, own in zip(matrices, rows_of(ends), strict=True):
        if own.start == own.stop:
            continue
        part = upcast(x[own])
        if part.dtype == y.dtype:
            torch.mm(part, matrix, out=y[own])
        else:
            y[own] = part @ upcast(matrix)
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
