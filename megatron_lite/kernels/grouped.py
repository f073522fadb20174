"""The grouped linear layer of a mixture of experts (MoE): a matmul for each expert's own rows.

The rows are sorted by expert, and `ends` holds the offset at which each expert's rows end. Only
opaque operators read it, so one compiled graph serves every routing. Like our other linear layers,
this one adds its weight's gradient to `main_grad` in fp32, and `fp8` is its FP8 mode or empty.
"""

from functools import cache, partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels.compiler import gpu_kernel
from megatron_lite.kernels.fp8 import grouped as fp8_grouped
from megatron_lite.kernels.fp8.modes import has_fp8_weight_gradient
from megatron_lite.kernels.gradients import (
    Weight,
    defer,
    is_deferring,
    is_ordinary,
    requiring_grad,
    take_if_stale,
)
from megatron_lite.kernels.matmul import MAX_GROUPS, add_matmuls, group_rows, upcast
from megatron_lite.kernels.operators import opaque, traced
from megatron_lite.kernels.ordinary_linear import ordinary_linear

WIDTH_MULTIPLE = 8  # of the matrices of torch's grouped matmul
GROUPED_MM_CAPABILITIES = (9, 10)  # the GPUs on which it is one kernel: Hopper and Blackwell


def grouped_linear(x: Tensor, weight: Weight, ends: Tensor, fp8: str = "") -> Tensor:
    """Multiply each expert's rows of `x` by that expert's weight, transposed.

    x: [rows, in]; weight: [experts, out, in]; ends: [experts], int32 -> [rows, out]
    """
    if is_ordinary(weight):
        return _ordinary_grouped_linear(x, cast(Tensor, weight), ends)
    return _grouped(requiring_grad(x), weight.detach(), ends, weight.main_grad, fp8)


def _ordinary_grouped_linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """The grouped linear layer of a loaded model, whose weight gets an ordinary `.grad`."""
    if not torch.is_grad_enabled() and _has_grouped_matmul(x.dtype, weight):
        return _grouped_matmul(x, weight.mT, ends)
    experts = zip(weight.unbind(), group_rows(ends), strict=True)
    busy = [(matrix, rows) for matrix, rows in experts if rows.start < rows.stop]
    return torch.cat([ordinary_linear(x[rows], matrix) for matrix, rows in busy])


def waits_for_device(weight: Tensor, fp8: str) -> bool:
    """Whether any of a grouped layer's matmuls loops over experts, so that the host needs ends."""
    if fp8 and not fp8_grouped.has_scaled_grouped_matmul(weight):
        return True
    if has_fp8_weight_gradient(fp8):  # then all three matmuls are in FP8
        return False
    return not _has_grouped_matmul(weight.dtype, weight)


class _Grouped(torch.autograd.Function):
    """Pairs the grouped layer's forward operator with its backward operator."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, ends: Tensor, main_grad: Tensor | None, fp8: str
    ) -> Tensor:
        ctx.save_for_backward(x, weight, ends)
        ctx.main_grad = main_grad  # not a saved tensor, since other microbatches change it
        ctx.fp8 = fp8
        return _grouped_forward(x, weight, ends, fp8)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, ends = ctx.saved_tensors
        grad_x = _grouped_backward(grad, x, weight, ends, ctx.main_grad, ctx.fp8)
        return grad_x, None, None, None, None


@traced
def _grouped(x: Tensor, weight: Tensor, ends: Tensor, main_grad: Tensor | None, fp8: str) -> Tensor:
    return _Grouped.apply(x, weight, ends, main_grad, fp8)


def _fake_forward(x: Tensor, weight: Tensor, *rest: object) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[1])  # `len` would fix the number of rows


def _fake_backward(grad: Tensor, x: Tensor, *rest: object) -> Tensor:
    return x.new_empty(x.shape)


@opaque(_fake_forward)
def _grouped_forward(x: Tensor, weight: Tensor, ends: Tensor, fp8: str) -> Tensor:
    """Compute x @ weight.T for each expert's rows."""
    if fp8:
        return fp8_grouped.matmul(x, weight, ends)
    return _grouped_matmul(x, weight.mT, ends)


@opaque(_fake_backward)
def _grouped_backward(
    grad: Tensor, x: Tensor, weight: Tensor, ends: Tensor, main_grad: Tensor | None, fp8: str
) -> Tensor:
    """Add the gradients of the experts' weights to `main_grad`, and return the input's."""
    grad = grad.contiguous()
    if main_grad is not None:
        if is_deferring():
            defer(partial(_add_weight_gradients, main_grad, fp8), grad, x, ends)
        else:
            _add_weight_gradients(main_grad, fp8, grad, x, ends)
    if fp8:
        return fp8_grouped.matmul(grad, weight, ends, transposed=True)
    return _grouped_matmul(grad, weight, ends)


def _grouped_matmul(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Multiply each expert's rows by its matrix: [rows, k] and [experts, k, n] -> [rows, n]."""
    if _has_grouped_matmul(x.dtype, matrices):
        return F.grouped_mm(x.contiguous(), matrices, offs=ends)
    y = x.new_empty(len(x), matrices.shape[2])
    for matrix, rows in zip(matrices, group_rows(ends), strict=True):
        if rows.start == rows.stop:
            continue
        inputs = upcast(x[rows])
        if inputs.dtype == y.dtype:
            torch.mm(inputs, matrix, out=y[rows])
        else:
            y[rows] = inputs @ upcast(matrix)
    return y


def _add_weight_gradients(
    main_grad: Tensor, fp8: str, grad: Tensor, x: Tensor, ends: Tensor
) -> None:
    """Add grad.T @ x over each expert's rows to that expert's matrix in `main_grad`."""
    if has_fp8_weight_gradient(fp8):
        terms = fp8_grouped.weight_gradients(grad, x, ends, main_grad)
    elif _has_grouped_matmul(x.dtype, main_grad):
        terms = F.grouped_mm(grad.T, x.contiguous(), offs=ends)
    else:
        operands = ((upcast(grad[rows]).T, upcast(x[rows])) for rows in group_rows(ends))
        add_matmuls(main_grad.data, operands)
        return
    if take_if_stale(main_grad):
        _write_terms(main_grad.data, terms, ends)
    else:
        _add_terms(main_grad.data, terms, ends)


def _has_grouped_matmul(dtype: torch.dtype, matrices: Tensor) -> bool:
    """Whether torch multiplies rows of `dtype` by this stack of matrices in a single kernel.

    Elsewhere its grouped matmul is a loop too, with more waits and coarser gradients than ours.
    """
    if dtype != torch.bfloat16 or not _has_grouped_kernel(matrices.device):
        return False
    is_aligned = all(size % WIDTH_MULTIPLE == 0 for size in matrices.shape[1:])
    return is_aligned and len(matrices) <= MAX_GROUPS


@cache
def _has_grouped_kernel(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    major, _ = torch.cuda.get_device_capability(device)
    return major in GROUPED_MM_CAPABILITIES


def _zero_idle_experts(terms: Tensor, ends: Tensor) -> Tensor:
    """Zero the gradients of experts with no rows, which a grouped matmul may leave unwritten."""
    starts = F.pad(ends, (1, -1))
    return terms.where((ends > starts).view(-1, 1, 1), 0)


@gpu_kernel
def _write_terms(main_grad: Tensor, terms: Tensor, ends: Tensor) -> None:
    main_grad.copy_(_zero_idle_experts(terms, ends))


@gpu_kernel
def _add_terms(main_grad: Tensor, terms: Tensor, ends: Tensor) -> None:
    main_grad.add_(_zero_idle_experts(terms, ends))
