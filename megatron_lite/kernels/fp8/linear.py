"""A linear layer's three matmuls in FP8: for its output, its input's gradient and its weight's.

The "DeepSeek-V3 Technical Report" calls them Fprop, Dgrad and Wgrad, in section 3.3.1
(https://arxiv.org/abs/2412.19437). `modes.py` describes `mode`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_lite.kernels.fp8.casts import E4M3, BothWays, cast, cast_both_ways, cast_weight
from megatron_lite.kernels.fp8.matmul import add_scaled_matmul, scaled_matmul, unpadded
from megatron_lite.kernels.fp8.modes import has_fp8_weight_gradient, scaling_of
from megatron_lite.kernels.matmul import add_matmul, upcast


class CastGradient(NamedTuple):
    """The gradient of a layer's output, cast to FP8 in one kernel for both matmuls of backward."""

    casts: BothWays
    shape: torch.Size  # before its tokens were flattened and padded


@dataclass(frozen=True)
class Fp8Matmuls:
    """The FP8 counterpart of `Matmuls` in parallel/tensor/linear.py, for one FP8 mode."""

    mode: str

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Compute x @ weight.T in FP8."""
        assert bias is None, "with FP8, the caller adds the bias"
        return output(x, weight, self.mode)

    def cast_gradient(self, grad: Tensor, is_trained: bool) -> Any:
        """Cast the output's gradient once for the two matmuls of backward.

        The result is for this object's other methods: a `CastGradient` if both matmuls are in FP8,
        and otherwise a tensor.
        """
        if is_trained and has_fp8_weight_gradient(self.mode):
            return cast_gradient(grad, self.mode)
        return upcast(grad)

    def input_gradient(self, grad: Tensor | CastGradient, weight: Tensor) -> Tensor:
        """Compute grad @ weight in FP8."""
        return input_gradient(grad, weight, self.mode)

    def add_weight_gradient(
        self, main_grad: Tensor, grad: Tensor | CastGradient, x: Tensor
    ) -> None:
        """Add grad.T @ x to `main_grad`, in FP8 only if the mode asks for that."""
        if has_fp8_weight_gradient(self.mode):
            add_weight_gradient(main_grad.data, grad, x, self.mode)
        else:
            assert isinstance(grad, Tensor)
            add_matmul(main_grad.data, upcast(grad.flatten(0, -2)).T, upcast(x.flatten(0, -2)))


def output(x: Tensor, weight: Tensor, mode: str) -> Tensor:
    """Compute x @ weight.T in FP8, and return it in the weight's type."""
    scaling = scaling_of(mode)
    fp8_x = cast(x.flatten(0, -2), E4M3, scaling.activation_tile)
    y = scaled_matmul(fp8_x, cast_weight(weight, scaling.weight_tile), weight.dtype)
    return unpadded(y, (*x.shape[:-1], len(weight)), weight.dtype)


def cast_gradient(grad: Tensor, mode: str) -> CastGradient:
    """Cast the output's gradient to FP8, both as it is and transposed."""
    scaling = scaling_of(mode)
    casts = cast_both_ways(grad.flatten(0, -2), scaling.gradient_dtype, scaling.activation_tile)
    return CastGradient(casts, grad.shape)


def input_gradient(grad: Tensor | CastGradient, weight: Tensor, mode: str) -> Tensor:
    """Compute grad @ weight in FP8, and return it in the weight's type."""
    scaling = scaling_of(mode)
    if isinstance(grad, CastGradient):
        fp8_grad = grad.casts.straight
    else:
        fp8_grad = cast(grad.flatten(0, -2), scaling.gradient_dtype, scaling.activation_tile)
    fp8_weight_t = cast_weight(weight, scaling.weight_tile, transposed=True)
    grad_x = scaled_matmul(fp8_grad, fp8_weight_t, weight.dtype)
    return unpadded(grad_x, (*grad.shape[:-1], weight.shape[1]), weight.dtype)


def add_weight_gradient(total: Tensor, grad: Tensor | CastGradient, x: Tensor, mode: str) -> None:
    """Add grad.T @ x, computed in FP8 over all tokens, to the fp32 gradient `total` [out, in]."""
    scaling = scaling_of(mode)
    if isinstance(grad, CastGradient):
        fp8_grad_t = grad.casts.transposed
    else:
        fp8_grad_t = cast(grad.flatten(0, -2).T, scaling.gradient_dtype, scaling.activation_tile)
    fp8_x_t = cast(x.flatten(0, -2).T, E4M3, scaling.activation_tile)
    add_scaled_matmul(total, fp8_grad_t, fp8_x_t)
