"""A linear layer's three products in FP8.

`mode` is what `Fp8Config.mode_of` gives. A CPU rounds the operands alike, and multiplies in fp32.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels.fp8_casts import (
    BLOCK,
    E4M3,
    E5M2,
    ROW,
    SQUARE,
    STRIP,
    TENSOR,
    BothWays,
    Cast,
    cast,
    cast_both_ways,
    cast_weight,
)
from megatron_lite.kernels.gradients import take_if_stale
from megatron_lite.kernels.matmul import matmul
from megatron_lite.messages import UserError

SCALING_TYPES = {
    TENSOR: F.ScalingType.TensorWise,
    ROW: F.ScalingType.RowWise,
    STRIP: F.ScalingType.BlockWise1x128,
    SQUARE: F.ScalingType.BlockWise128x128,
}
HOPPER = 9  # the major compute capability
_scaled_addmm_: Any = getattr(F, "scaled_addmm_", None)  # torch 2.11 lacks it


class Scaling(NamedTuple):
    """How a mode rounds each kind of operand."""

    activation_tile: str  # of gradients too
    weight_tile: str
    gradient_type: torch.dtype

    @classmethod
    def of(cls, mode: str) -> "Scaling":
        if "blockwise" in mode:  # torch has no such product of e5m2
            return cls(STRIP, SQUARE, E4M3)
        tile = ROW if "rowwise" in mode else TENSOR
        return cls(tile, tile, E5M2 if "hybrid" in mode else E4M3)


class CastGradient(NamedTuple):
    """The gradient of a layer's output, cast in one kernel for both products of backward."""

    casts: BothWays
    shape: torch.Size


def require_fp8(device: torch.device, recipe: str) -> None:
    if device.type != "cuda":
        return
    name = torch.cuda.get_device_name(device)
    capability = torch.cuda.get_device_capability(device)
    if capability < (8, 9):
        raise UserError(f"the {name} has no FP8 products; remove --fp8-format")
    if recipe == "blockwise" and capability[0] != HOPPER:
        raise UserError(
            f"torch has --fp8-recipe blockwise on Hopper GPUs alone, and this is the {name}; use "
            "--fp8-recipe rowwise"
        )


def output(x: Tensor, weight: Tensor, mode: str) -> Tensor:
    scaling = Scaling.of(mode)
    inputs = cast(x.flatten(0, -2), E4M3, scaling.activation_tile)
    y = scaled_matmul(inputs, cast_weight(weight, scaling.weight_tile), weight.dtype)
    return unpadded(y, (*x.shape[:-1], len(weight)), weight.dtype)


def cast_gradient(grad: Tensor, mode: str) -> CastGradient:
    scaling = Scaling.of(mode)
    casts = cast_both_ways(grad.flatten(0, -2), scaling.gradient_type, scaling.activation_tile)
    return CastGradient(casts, grad.shape)


def input_gradient(grad: Tensor | CastGradient, weight: Tensor, mode: str) -> Tensor:
    scaling = Scaling.of(mode)
    if isinstance(grad, CastGradient):
        by_token = grad.casts.straight
    else:
        by_token = cast(grad.flatten(0, -2), scaling.gradient_type, scaling.activation_tile)
    weights = cast_weight(weight, scaling.weight_tile, transposed=True)
    grad_x = scaled_matmul(by_token, weights, weight.dtype)
    return unpadded(grad_x, (*grad.shape[:-1], weight.shape[1]), weight.dtype)


def add_weight_gradient(total: Tensor, grad: Tensor | CastGradient, x: Tensor, mode: str) -> None:
    """total [out, in] += grad.T @ x, over all their tokens."""
    scaling = Scaling.of(mode)
    if isinstance(grad, CastGradient):
        a = grad.casts.transposed
    else:
        a = cast(grad.flatten(0, -2).T, scaling.gradient_type, scaling.activation_tile)
    b = cast(x.flatten(0, -2).T, E4M3, scaling.activation_tile)
    is_stale = take_if_stale(total)
    is_padded = total.shape != (len(a.values), len(b.values))
    if _scaled_addmm_ and total.is_cuda and a.tile != ROW and not is_padded:
        _scaled_addmm_(total, *_for_torch(a, b), beta=0 if is_stale else 1)
        return
    term = scaled_matmul(a, b, torch.float32)[: total.shape[0], : total.shape[1]]
    if is_stale:
        total.copy_(term)
    else:
        total.add_(term)


def scaled_matmul(a: Cast, b: Cast, dtype: torch.dtype) -> Tensor:
    """a @ b.T, with their padding. A GPU gives it in `dtype`, unless its kernel has only bf16."""
    if a.values.is_cuda:
        dtype = torch.bfloat16 if a.tile == ROW else dtype
        return F.scaled_mm(*_for_torch(a, b), output_dtype=dtype)
    if a.tile == STRIP:  # the scales vary along the sum
        return matmul(_restored(a), _restored(b).T)
    return matmul(a.values.float(), b.values.float().T).mul_(a.scales).mul_(b.scales.T)


def unpadded(y: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    tokens = torch.Size(shape[:-1]).numel()
    return y[:tokens, : shape[-1]].to(dtype).contiguous().view(shape)


def _for_torch(a: Cast, b: Cast) -> tuple[Tensor, Tensor, Tensor, Any, Tensor, Any]:
    """The operands of a @ b.T, as torch's scaled products take them."""
    # torch checks the strides even of a dimension of one element, which the compiler sets freely.
    a_scales, b_scales = (x.scales.view(-1).view(x.scales.shape) for x in (a, b))
    a_scales = a_scales.T if a.tile == STRIP else a_scales
    return a.values, b.values.T, a_scales, SCALING_TYPES[a.tile], b_scales.T, SCALING_TYPES[b.tile]


def _restored(x: Cast) -> Tensor:
    """In fp32, from scales by blocks."""
    scales = x.scales.T if x.tile == STRIP else x.scales.repeat_interleave(BLOCK, 0)
    return x.values.float() * scales.repeat_interleave(BLOCK, 1)[:, : x.values.shape[1]]
