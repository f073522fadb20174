"""Tensor-parallel linear layers and embeddings, which add their own weight gradients in fp32.

Each direction is one operator that the compiler cannot see into. So a collective can overlap a
matrix product, and a gathered sequence is gathered again in backward, never kept. `fp8` is the
mode of their products, or empty.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels import fp8 as in_fp8
from megatron_lite.kernels.compiler import is_enabled
from megatron_lite.kernels.gradients import is_deferring, now_or_later
from megatron_lite.kernels.matmul import add_matmul, add_rows, linear, linear_one_token, upcast
from megatron_lite.kernels.operators import opaque, traced
from megatron_lite.parallel.parameters import Parameter
from megatron_lite.parallel.tensor.region import TensorRegion, finished

SUMMED_AT_ONCE = 64  # tokens


def column_linear(
    x: Tensor, weight: Parameter, bias: Tensor | None, region: TensorRegion, fp8: str = ""
) -> Tensor:
    """enter(x) @ weight.T + bias: [s / slices, b, in] -> [s, b, out / ranks]"""
    if _is_one_token(x, region) and not fp8:
        return linear_one_token(x, weight, bias)
    inside = None if x.is_cpu or fp8 else bias  # cuBLAS adds a bias at no cost
    y = _column(tracked(x), weight.detach(), inside, weight.main_grad, region.name, fp8)
    return y if inside is bias else y + bias


def row_linear(
    x: Tensor, weight: Parameter, bias: Tensor | None, region: TensorRegion, fp8: str = ""
) -> Tensor:
    """leave(x @ weight.T) + bias: [s, b, in / ranks] -> [s / slices, b, out]"""
    if _is_one_token(x, region) and not fp8:
        return linear_one_token(x, weight, bias)
    y = _row(tracked(x), weight.detach(), weight.main_grad, region.name, fp8)
    return y if bias is None else y + bias


def _is_one_token(x: Tensor, region: TensorRegion) -> bool:
    """As in generation, where the cost of calling our operators would show."""
    return not torch.is_grad_enabled() and x.numel() == x.shape[-1] and region.group.size == 1


def tracked(x: Tensor) -> Tensor:
    """The weight's gradient is made on the way to the input's, so that one must be asked for."""
    return x if x.requires_grad or not torch.is_grad_enabled() else x.detach().requires_grad_()


class _Column(torch.autograd.Function):
    """The Megatron paper's f, and then the product."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.main_grad, *ctx.names = rest
        return _column_forward(x, weight, bias, *ctx.names)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad, grad_bias = _and_its_sum(grad) if ctx.needs_input_grad[2] else (grad, None)
        grad_x = _column_backward(grad, *ctx.saved_tensors, ctx.main_grad, *ctx.names)
        return grad_x, None, grad_bias, None, None, None


class _Row(torch.autograd.Function):
    """The product, and then the paper's g."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.main_grad, *ctx.names = rest
        return _row_forward(x, weight, *ctx.names)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _row_backward(grad, *ctx.saved_tensors, ctx.main_grad, *ctx.names), *[None] * 4


@traced
def _column(
    x: Tensor, weight: Tensor, bias: Tensor | None, main_grad: Tensor | None, region: str, fp8: str
) -> Tensor:
    return _Column.apply(x, weight, bias, main_grad, region, fp8)


@traced
def _row(x: Tensor, weight: Tensor, main_grad: Tensor | None, region: str, fp8: str) -> Tensor:
    return _Row.apply(x, weight, main_grad, region, fp8)


def _and_its_sum(grad: Tensor) -> tuple[Tensor, Tensor]:
    """`grad`, and its sum over the tokens. Compiled, one kernel makes it and begins the sum."""
    if not is_enabled() or grad.numel() // grad.shape[-1] % SUMMED_AT_ONCE:
        return grad, grad.flatten(0, -2).sum(0)
    # The two join only if `grad` is computed in the sum's shape, and a copy would be dropped.
    runs = grad.reshape(-1, SUMMED_AT_ONCE, grad.shape[-1]).neg().neg()
    return runs, runs.sum(1, dtype=torch.float32).sum(0).to(grad.dtype)


def _entered(x: Tensor, weight: Tensor, _: Tensor | None, region: str, fp8: str) -> Tensor:
    length = len(x) * TensorRegion.named(region).sequence_slices
    return x.new_empty(length, *x.shape[1:-1], len(weight))


def _left(x: Tensor, weight: Tensor, region: str, fp8: str) -> Tensor:
    length = len(x) // TensorRegion.named(region).sequence_slices
    return x.new_empty(length, *x.shape[1:-1], len(weight))


def _like_input(_: Tensor, x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


@opaque(_entered)
def _column_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, region: str, fp8: str
) -> Tensor:
    x = finished(TensorRegion.named(region).enter(x))
    return in_fp8.output(x, weight, fp8) if fp8 else linear(x, weight, bias)


@opaque(_left)
def _row_forward(x: Tensor, weight: Tensor, region: str, fp8: str) -> Tensor:
    y = in_fp8.output(x, weight, fp8) if fp8 else linear(x, weight)
    return finished(TensorRegion.named(region).leave(y))


# The change to main_grad is hidden on purpose. No graph reads it, and the operator is never
# dropped, since its result is used. If it were declared, a compiled block would refuse the second
# of two microbatches in flight, for a saved tensor that had changed.


@opaque(_like_input)
def _column_backward(
    grad: Tensor, x: Tensor, weight: Tensor, main_grad: Tensor | None, region: str, fp8: str
) -> Tensor:
    border, grad = TensorRegion.named(region), grad.reshape(-1, *x.shape[1:-1], len(weight))
    if is_deferring():
        defer(lambda grad, x: _add(main_grad, grad, finished(border.enter(x)), fp8), grad, x)
        return finished(border.leave(_input_gradient(grad, weight, fp8)))
    x, gathering = border.enter(x)
    prepared = _for_both_products(grad, main_grad, fp8)
    grad_x = _input_gradient(prepared, weight, fp8)
    gathering.wait()
    grad_x, reducing = border.leave(grad_x)
    _add(main_grad, prepared, x, fp8)
    reducing.wait()
    return grad_x


@opaque(_like_input)
def _row_backward(
    grad: Tensor, x: Tensor, weight: Tensor, main_grad: Tensor | None, region: str, fp8: str
) -> Tensor:
    border = TensorRegion.named(region)
    whole = finished(border.enter(grad))
    if is_deferring():
        defer(lambda grad, x: _add(main_grad, finished(border.enter(grad)), x, fp8), grad, x)
        return _input_gradient(whole, weight, fp8)
    prepared = _for_both_products(whole, main_grad, fp8)
    _add(main_grad, prepared, x, fp8)
    return _input_gradient(prepared, weight, fp8)


def defer(function: Callable[..., None], *tensors: Tensor) -> None:
    """Compiled code writes over an operator's arguments once it returns, so they are copied."""
    now_or_later(function, *(x.detach().clone() if is_enabled() else x.detach() for x in tensors))


def _for_both_products(grad: Tensor, main_grad: Tensor | None, fp8: str) -> Any:
    """The output's gradient, in the type that the two products of backward take."""
    if main_grad is not None and "wgrad" in fp8:
        return in_fp8.cast_gradient(grad, fp8)
    return upcast(grad)


def _input_gradient(grad: Any, weight: Tensor, fp8: str) -> Tensor:
    return in_fp8.input_gradient(grad, weight, fp8) if fp8 else linear(grad, weight.T)


def _add(main_grad: Tensor | None, grad: Any, x: Tensor, fp8: str) -> None:
    """The weight's gradient, unless it is frozen."""
    if main_grad is not None and "wgrad" in fp8:
        in_fp8.add_weight_gradient(main_grad.data, grad, x, fp8)
    elif main_grad is not None:
        add_matmul(main_grad.data, upcast(grad.flatten(0, -2)).T, upcast(x.flatten(0, -2)))


class VocabParallelLookup(torch.autograd.Function):
    """The rows of `ids` [s, b], from a table whose first row on this rank is number `first`."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, first: int, region: TensorRegion) -> Tensor:
        rows, elsewhere = ids, None
        if region.group.size > 1:
            rows, elsewhere = own_rows(ids - first, len(weight))
        ctx.save_for_backward(rows, elsewhere)
        ctx.weight, ctx.region = weight, region
        return finished(region.leave(_zero_where(weight[rows], elsewhere)))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        rows, elsewhere = ctx.saved_tensors
        grad = _zero_where(finished(ctx.region.enter(grad)), elsewhere)
        add_rows(ctx.weight.main_grad, rows.flatten(), grad.flatten(0, -2).float())
        return None, None, None, None


def own_rows(ids: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """A row for each id, and whether the id is another rank's.

    Those ids are spread over the table, since a GPU adds to one row a term at a time.
    """
    rows = ids % count
    return rows, rows != ids


def _zero_where(x: Tensor, elsewhere: Tensor | None) -> Tensor:
    return x if elsewhere is None else x.masked_fill(elsewhere.unsqueeze(-1), 0)
