"""The forward and backward passes of the column-parallel and row-parallel linear layers.

The four passes are the heart of this file: `_column_forward`, `_row_forward`, `_row_backward` and
`_column_backward`, in the order in which a token meets them in an MLP. Each is one operator that
the compiler cannot see into. So a collective can overlap a matmul, and a gathered sequence is
gathered again in backward instead of being saved (Korthikanti et al., section 4.2.2,
https://arxiv.org/abs/2205.05198).

Autograd never sees a weight's gradient. The backward passes add it in fp32 to `main_grad`, the
weight's place in the optimizer's buffer, which is None for a frozen weight. Only the weights of a
loaded model, which is on one rank and has no such buffer, are ordinary ones.

`fp8` is the layer's FP8 mode, and is empty unless FP8 is on. It and the region are passed as
strings, because an operator's arguments cannot be objects.
"""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels import compiler
from megatron_lite.kernels.fp8.linear import Fp8Matmuls
from megatron_lite.kernels.gradients import defer, is_deferring, is_ordinary, requiring_grad
from megatron_lite.kernels.matmul import add_matmul, linear, upcast
from megatron_lite.kernels.operators import opaque, traced
from megatron_lite.kernels.ordinary_linear import ordinary_linear
from megatron_lite.parallel.parameters import Parameter
from megatron_lite.parallel.tensor.region import TensorRegion

BIAS_SUM_TOKENS = 64  # in each partial sum of a bias's gradient


def column_linear(
    x: Tensor, weight: Parameter, bias: Tensor | None, region: TensorRegion, fp8: str = ""
) -> Tensor:
    """Compute f(x) @ weight.T + bias: [s / t, b, in] -> [s, b, out / t]."""
    if is_ordinary(weight):
        return ordinary_linear(x, weight, bias)
    x = requiring_grad(x)
    # cuBLAS adds a bias at no cost. Elsewhere the compiler can fuse it with what follows.
    if bias is not None and (x.is_cpu or fp8):
        return column_operator(x, weight.detach(), None, weight.main_grad, region.name, fp8) + bias
    return column_operator(x, weight.detach(), bias, weight.main_grad, region.name, fp8)


def row_linear(
    x: Tensor, weight: Parameter, bias: Tensor | None, region: TensorRegion, fp8: str = ""
) -> Tensor:
    """Compute g(x @ weight.T) + bias: [s, b, in / t] -> [s / t, b, out]."""
    if is_ordinary(weight):
        return ordinary_linear(x, weight, bias)
    y = row_operator(requiring_grad(x), weight.detach(), weight.main_grad, region.name, fp8)
    if bias is None:
        return y
    return y + bias  # after g, or every rank's bias would be in the sum


class Matmuls:
    """A linear layer's three matmuls: for its output, its input's gradient and its weight's."""

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Compute x @ weight.T + bias."""
        return linear(x, weight, bias)

    def cast_gradient(self, grad: Tensor, is_trained: bool) -> Tensor:
        """Cast the output's gradient once for the two matmuls of backward."""
        return upcast(grad)

    def input_gradient(self, grad: Tensor, weight: Tensor) -> Tensor:
        """Compute grad @ weight."""
        return linear(grad, weight.T)

    def add_weight_gradient(self, main_grad: Tensor, grad: Tensor, x: Tensor) -> None:
        """Add grad.T @ x, summed over all tokens, to `main_grad`."""
        add_matmul(main_grad.data, upcast(grad.flatten(0, -2)).T, upcast(x.flatten(0, -2)))


@cache
def _matmuls_for(fp8: str) -> Matmuls | Fp8Matmuls:
    if fp8:
        return Fp8Matmuls(fp8)
    return Matmuls()


# The fake implementations, which tell the compiler the shapes of the four passes' results.


def _fake_column_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, region_name: str, fp8: str
) -> Tensor:
    length = len(x) * TensorRegion.named(region_name).sequence_slices
    return x.new_empty(length, *x.shape[1:-1], len(weight))


def _fake_row_forward(x: Tensor, weight: Tensor, region_name: str, fp8: str) -> Tensor:
    length = len(x) // TensorRegion.named(region_name).sequence_slices
    return x.new_empty(length, *x.shape[1:-1], len(weight))


def _fake_backward(grad: Tensor, x: Tensor, *rest: object) -> Tensor:
    return x.new_empty(x.shape)


# The four passes.
#
# The backward operators do not declare that they change `main_grad`. No graph reads it, and they
# are never dropped, since their results are used. If the change were declared, a compiled block
# would refuse the second of two microbatches in flight, because a saved tensor had changed.


@opaque(_fake_column_forward)
def _column_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, region_name: str, fp8: str
) -> Tensor:
    """Apply f, and then compute this rank's shard of the output features."""
    region = TensorRegion.named(region_name)
    x = region.f_forward(x).wait()
    return _matmuls_for(fp8).output(x, weight, bias)


@opaque(_fake_row_forward)
def _row_forward(x: Tensor, weight: Tensor, region_name: str, fp8: str) -> Tensor:
    """Compute the partial sum over this rank's shard of the input features, and then apply g."""
    region = TensorRegion.named(region_name)
    partial_y = _matmuls_for(fp8).output(x, weight)
    return region.g_forward(partial_y).wait()


@opaque(_fake_backward)
def _row_backward(
    grad: Tensor, x: Tensor, weight: Tensor, main_grad: Tensor | None, region_name: str, fp8: str
) -> Tensor:
    """Apply g's backward, add the weight's gradient, and return the input's."""
    region = TensorRegion.named(region_name)
    matmuls = _matmuls_for(fp8)
    gathered_grad = region.g_backward(grad).wait()

    if is_deferring():
        defer(partial(_row_weight_pass, main_grad, region, matmuls), grad, x)
        return matmuls.input_gradient(gathered_grad, weight)

    cast_grad = matmuls.cast_gradient(gathered_grad, is_trained=main_grad is not None)
    if main_grad is not None:
        matmuls.add_weight_gradient(main_grad, cast_grad, x)
    return matmuls.input_gradient(cast_grad, weight)


@opaque(_fake_backward)
def _column_backward(
    grad: Tensor, x: Tensor, weight: Tensor, main_grad: Tensor | None, region_name: str, fp8: str
) -> Tensor:
    """Add the weight's gradient, and return the input's, which f's backward sums over the ranks."""
    region = TensorRegion.named(region_name)
    matmuls = _matmuls_for(fp8)
    grad = grad.reshape(-1, *x.shape[1:-1], len(weight))  # `_bias_gradient` may have reshaped it

    if is_deferring():
        defer(partial(_column_weight_pass, main_grad, region, matmuls), grad, x)
        return region.f_backward(matmuls.input_gradient(grad, weight)).wait()

    # With SP only a slice of x was saved. It is gathered again during the first matmul.
    gathering_x = region.f_forward(x)
    cast_grad = matmuls.cast_gradient(grad, is_trained=main_grad is not None)
    partial_grad_x = matmuls.input_gradient(cast_grad, weight)
    x = gathering_x.wait()

    # The input's gradient is summed over the ranks during the second matmul.
    summing_grad_x = region.f_backward(partial_grad_x)
    del partial_grad_x  # only the collective still needs its memory
    if main_grad is not None:
        matmuls.add_weight_gradient(main_grad, cast_grad, x)
    return summing_grad_x.wait()


# A zero-bubble pipeline schedule defers the weights' gradients to a pass of their own. Until then
# only slices of the sequence are kept, so these two gather again.


def _row_weight_pass(
    main_grad: Tensor | None,
    region: TensorRegion,
    matmuls: Matmuls | Fp8Matmuls,
    grad: Tensor,
    x: Tensor,
) -> None:
    """Add the gradient of a row-parallel weight, which `_row_backward` deferred."""
    grad = region.g_backward(grad).wait()
    if main_grad is not None:
        matmuls.add_weight_gradient(main_grad, grad, x)


def _column_weight_pass(
    main_grad: Tensor | None,
    region: TensorRegion,
    matmuls: Matmuls | Fp8Matmuls,
    grad: Tensor,
    x: Tensor,
) -> None:
    """Add the gradient of a column-parallel weight, which `_column_backward` deferred."""
    x = region.f_forward(x).wait()
    if main_grad is not None:
        matmuls.add_weight_gradient(main_grad, grad, x)


# The rest of this file joins the passes to autograd and to the compiler.


class _Column(torch.autograd.Function):
    """Pairs the column-parallel layer's forward operator with its backward operator."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        main_grad: Tensor | None,
        region_name: str,
        fp8: str,
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.main_grad = main_grad  # not a saved tensor, since other microbatches change it
        ctx.region_name = region_name
        ctx.fp8 = fp8
        return _column_forward(x, weight, bias, region_name, fp8)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_bias = None
        if ctx.needs_input_grad[2]:
            grad, grad_bias = _bias_gradient(grad)
        x, weight = ctx.saved_tensors
        grad_x = _column_backward(grad, x, weight, ctx.main_grad, ctx.region_name, ctx.fp8)
        return grad_x, None, grad_bias, None, None, None


class _Row(torch.autograd.Function):
    """Pairs the row-parallel layer's forward operator with its backward operator."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, main_grad: Tensor | None, region_name: str, fp8: str
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.main_grad = main_grad
        ctx.region_name = region_name
        ctx.fp8 = fp8
        return _row_forward(x, weight, region_name, fp8)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad_x = _row_backward(grad, x, weight, ctx.main_grad, ctx.region_name, ctx.fp8)
        return grad_x, None, None, None, None


@traced
def column_operator(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    main_grad: Tensor | None,
    region_name: str,
    fp8: str,
) -> Tensor:
    return _Column.apply(x, weight, bias, main_grad, region_name, fp8)


@traced
def row_operator(
    x: Tensor, weight: Tensor, main_grad: Tensor | None, region_name: str, fp8: str
) -> Tensor:
    return _Row.apply(x, weight, main_grad, region_name, fp8)


def _bias_gradient(grad: Tensor) -> tuple[Tensor, Tensor]:
    """Sum the output's gradient over the tokens. Returns `grad`, perhaps reshaped, and the sum.

    When compiled, the kernel that computes `grad` also begins the sum, which saves reading it
    again. This is traced into graphs, so it has to be in a file that `checksum_of_operators` reads.
    """
    width = grad.shape[-1]
    tokens = grad.numel() // width
    if not compiler.is_enabled() or tokens % BIAS_SUM_TOKENS:
        return grad, grad.flatten(0, -2).sum(0)
    # The two are fused only if `grad` is computed in the sum's shape. The compiler would drop a
    # mere copy into that shape, but it keeps a double negation.
    grouped = grad.reshape(-1, BIAS_SUM_TOKENS, width).neg().neg()
    return grouped, grouped.sum(1, dtype=torch.float32).sum(0).to(grad.dtype)
