"""One matmul of two FP8 operands. A CPU emulates it, by multiplying the rounded values in fp32."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels.fp8.casts import BLOCK, ROW, SQUARE, STRIP, TENSOR, Cast
from megatron_lite.kernels.gradients import take_if_stale
from megatron_lite.kernels.matmul import matmul
from megatron_lite.messages import UserError

SCALING_TYPES = {
    TENSOR: F.ScalingType.TensorWise,
    ROW: F.ScalingType.RowWise,
    STRIP: F.ScalingType.BlockWise1x128,
    SQUARE: F.ScalingType.BlockWise128x128,
}
FIRST_FP8_CAPABILITY = (8, 9)  # Ada's compute capability
HOPPER = 9  # its major compute capability
_scaled_addmm_: Callable[..., Tensor] | None = getattr(F, "scaled_addmm_", None)  # not in 2.11


def require_fp8(device: torch.device, recipe: str) -> None:
    """Refuse a GPU on which torch has no FP8 matmul for this --fp8-recipe."""
    if device.type != "cuda":
        return
    name = torch.cuda.get_device_name(device)
    capability = torch.cuda.get_device_capability(device)
    if capability < FIRST_FP8_CAPABILITY:
        raise UserError(f"the {name} has no FP8 products; remove --fp8-format")
    if recipe == "blockwise" and capability[0] != HOPPER:
        raise UserError(
            f"torch has --fp8-recipe blockwise on Hopper GPUs alone, and this is the {name}; use "
            "--fp8-recipe rowwise"
        )


def scaled_matmul(a: Cast, b: Cast, dtype: torch.dtype) -> Tensor:
    """Compute a @ b.T from FP8 operands, with their padding.

    A GPU returns `dtype`, except that its rowwise kernel has only bf16. A CPU returns fp32.
    """
    if a.values.is_cuda:
        if a.tile == ROW:
            dtype = torch.bfloat16
        return F.scaled_mm(*_torch_operands(a, b), output_dtype=dtype)
    if a.tile == STRIP:  # the scales vary along the sum, so they cannot be applied after it
        return matmul(_dequantize_blocks(a), _dequantize_blocks(b).T)
    return matmul(a.values.float(), b.values.float().T).mul_(a.scales).mul_(b.scales.T)


def add_scaled_matmul(total: Tensor, a: Cast, b: Cast) -> None:
    """Add a @ b.T from FP8 operands to the fp32 gradient `total`, or overwrite that if stale."""
    is_stale = take_if_stale(total)
    is_padded = total.shape != (len(a.values), len(b.values))
    if _scaled_addmm_ is not None and total.is_cuda and a.tile != ROW and not is_padded:
        _scaled_addmm_(total, *_torch_operands(a, b), beta=0 if is_stale else 1)
        return
    term = scaled_matmul(a, b, torch.float32)[: total.shape[0], : total.shape[1]]
    if is_stale:
        total.copy_(term)
    else:
        total.add_(term)


def unpadded(y: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Cut the padding from a matmul's result [tokens, width], and give it this shape and type."""
    tokens = torch.Size(shape[:-1]).numel()
    return y[:tokens, : shape[-1]].to(dtype).contiguous().view(shape)


class _TorchOperands(NamedTuple):
    """The leading arguments of `F.scaled_mm`, in its order."""

    a: Tensor
    b: Tensor
    a_scales: Tensor
    a_scaling: F.ScalingType
    b_scales: Tensor
    b_scaling: F.ScalingType


def _torch_operands(a: Cast, b: Cast) -> _TorchOperands:
    """Lay out the operands of a @ b.T as torch's scaled matmuls take them."""
    a_scales = _with_usual_strides(a.scales)
    b_scales = _with_usual_strides(b.scales)
    if a.tile == STRIP:
        a_scales = a_scales.T
    return _TorchOperands(
        a.values, b.values.T, a_scales, SCALING_TYPES[a.tile], b_scales.T, SCALING_TYPES[b.tile]
    )


def _with_usual_strides(scales: Tensor) -> Tensor:
    """Reset the strides of dimensions of size 1: the compiler sets any, and torch checks them."""
    return scales.view(-1).view(scales.shape)


def _dequantize_blocks(x: Cast) -> Tensor:
    """Restore a matrix to fp32 from FP8 values with a scale for each strip or square."""
    row_scales = x.scales.T if x.tile == STRIP else x.scales.repeat_interleave(BLOCK, 0)
    return x.values.float() * row_scales.repeat_interleave(BLOCK, 1)[:, : x.values.shape[1]]
