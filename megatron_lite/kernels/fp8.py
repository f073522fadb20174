"""A linear layer's three products in FP8, each operand scaled by its own current values.

`mode` is what `Fp8Config.mode_of` gives. A CPU rounds the operands alike, and multiplies in fp32.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels.compiler import kernel
from megatron_lite.kernels.matmul import multiply
from megatron_lite.messages import UserError
from megatron_lite.state.gradients import take_if_stale

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
SIZE_MULTIPLE = 16  # of a GPU's operands
SMALLEST_TOP = 1e-12  # so that a tensor of zeros has a scale


def require_fp8(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        name = torch.cuda.get_device_name(device)
        raise UserError(f"the {name} has no FP8 products; remove --fp8-format")


def output(x: Tensor, weight: Tensor, mode: str) -> Tensor:
    y = _product(x.flatten(0, -2), weight, E4M3, mode, weight.dtype)
    return y.view(*x.shape[:-1], len(weight))


def input_gradient(grad: Tensor, weight: Tensor, mode: str) -> Tensor:
    grad_x = _product(grad.flatten(0, -2), weight.T, _gradient_type(mode), mode, weight.dtype)
    return grad_x.view(*grad.shape[:-1], weight.shape[1])


def add_weight_gradient(total: Tensor, grad: Tensor, x: Tensor, mode: str) -> None:
    """grad: [tokens, out]; x: [tokens, in]"""
    term = _product(grad.T, x.T, _gradient_type(mode), mode, torch.float32)
    (total.copy_ if take_if_stale(total) else total.add_)(term)


def _gradient_type(mode: str) -> torch.dtype:
    return E5M2 if "hybrid" in mode else E4M3


def _product(a: Tensor, b: Tensor, a_type: torch.dtype, mode: str, dtype: torch.dtype) -> Tensor:
    """a @ b.T, with b in e4m3."""
    (rows, depth), columns, by_row = a.shape, len(b), "rowwise" in mode
    if a.is_cpu:
        (a, a_scale), (b, b_scale) = quantize(a, a_type, by_row), quantize(b, E4M3, by_row)
        return multiply(a.float(), b.float().T).mul_(a_scale).mul_(b_scale.T).to(dtype)
    if depth % SIZE_MULTIPLE or columns % SIZE_MULTIPLE:
        more = -depth % SIZE_MULTIPLE
        a, b = F.pad(a, (0, more)), F.pad(b, (0, more, 0, -columns % SIZE_MULTIPLE))
    (a, a_scale), (b, b_scale) = _QUANTIZE[a_type, by_row](a), _QUANTIZE[E4M3, by_row](b)
    scaling = F.ScalingType.RowWise if by_row else F.ScalingType.TensorWise
    made = torch.bfloat16 if by_row else dtype  # the only type of that kernel
    y = F.scaled_mm(a, b.T, a_scale, scaling, b_scale.T, scaling, output_dtype=made)
    return y[:rows, :columns].to(dtype).contiguous()


def quantize(x: Tensor, dtype: torch.dtype, by_row: bool) -> tuple[Tensor, Tensor]:
    """x in FP8, row after row, and the factor that restores it: [rows, 1], or [1, 1]."""
    x, largest = x.float(), torch.finfo(dtype).max
    top = x.abs().amax(1 if by_row else (0, 1), keepdim=True)
    scale = (largest / top.double().clamp(min=SMALLEST_TOP)).float()
    if by_row:  # a power of two rounds a value alike in each of its products
        scale = scale.log2().floor().exp2()
    return (x * scale).clamp(-largest, largest).to(dtype).contiguous(), scale.reciprocal()


_QUANTIZE = {
    (dtype, by_row): kernel(lambda x, dtype=dtype, by_row=by_row: quantize(x, dtype, by_row))
    for dtype in (E4M3, E5M2)
    for by_row in (False, True)
}
