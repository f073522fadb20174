"""Matmuls in a type that the device is fast at, whatever type the operands are stored in."""

import math
from collections.abc import Callable, Iterable
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels.compiler import kernel
from megatron_lite.kernels.gradients import take_if_stale
from megatron_lite.torch_internals import cpu_has_bf16, onednn_linear

CACHED_ELEMENTS = 3 * 2**20  # of a temporary that is to stay in a CPU's cache
ROW_MULTIPLE = 16  # of such a temporary
MAX_GROUPS = 1023  # of torch's grouped matmuls

_FAST_ON_THIS_CPU = {
    torch.bfloat16: cpu_has_bf16(),
    torch.float16: False,  # where it exists, its results could overflow before they are upcast
}
# On AMD's CPUs, MKL leaves AVX-512 unused. Elsewhere it is the faster of the two. This is not
# decided by timing, since a resumed run must round as the first did.
ONEDNN_IS_FASTER = (
    "AMD" in str(torch.cpu.get_capabilities().get("cpu_name"))
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and torch.backends.mkldnn.is_available()
)
# Below these sizes, a call to oneDNN costs more than it saves.
ONEDNN_MIN_ROWS = 256
ONEDNN_MIN_MULTIPLICATIONS = 2**23


def matmul_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """The type in which a device multiplies `dtype`: fp32 on a CPU with no instructions for it."""
    if device.type == "cpu" and not _FAST_ON_THIS_CPU.get(dtype, True):
        return torch.float32
    return dtype


def upcast(x: Tensor) -> Tensor:
    """Cast a tensor to its `matmul_dtype`. Callers never save the copy for backward."""
    if not x.is_cpu:
        return x
    return x.to(matmul_dtype(x.device, x.dtype))


def cache_sized_rows(matrix: Tensor) -> list[slice]:
    """Cut a matrix's rows into slices, so that a temporary made from one fits in a CPU's cache."""
    step = len(matrix)
    if matrix.is_cpu:
        step = ROW_MULTIPLE * math.ceil(CACHED_ELEMENTS / matrix.shape[1] / ROW_MULTIPLE)
    return [slice(start, start + step) for start in range(0, len(matrix), step)]


def group_rows(ends: Tensor) -> list[slice]:
    """Turn a grouped matmul's end offsets into slices of rows. The host waits for a GPU here."""
    return [slice(start, end) for start, end in pairwise([0, *ends.tolist()])]


def matmul(a: Tensor, b: Tensor, spare: Tensor | None = None) -> Tensor:
    """Compute a @ b for two matrices. If `spare` is given, the result is written into it."""
    if not _prefers_onednn(a, b):
        return torch.mm(a, b, out=spare)
    if spare is None:
        return onednn_linear(a, b.T.contiguous())
    for columns in cache_sized_rows(spare.T):  # oneDNN cannot write into a given tensor
        spare[:, columns] = onednn_linear(a, b.T[columns])
    return spare


def _prefers_onednn(a: Tensor, b: Tensor) -> bool:
    """Whether oneDNN computes a @ b faster than `torch.mm` does."""
    if not (ONEDNN_IS_FASTER and a.is_cpu and a.dtype == torch.float32):
        return False
    return len(a) >= ONEDNN_MIN_ROWS and len(a) * b.numel() >= ONEDNN_MIN_MULTIPLICATIONS


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute x @ weight.T + bias, and return it in the weight's type."""
    if not x.is_cpu:
        return F.linear(x, weight, bias)
    y = matmul(upcast(x).reshape(-1, x.shape[-1]), upcast(weight).T)
    if bias is not None:
        y.add_(bias)
    return y.to(weight.dtype).view(*x.shape[:-1], len(weight))


def matmul_fp32(a: Tensor, b: Tensor) -> Tensor:
    """Compute a @ b with an fp32 result, for two matrices or two batches of them."""
    mm: Callable[..., Tensor] = torch.mm if a.dim() == 2 else torch.bmm
    if a.is_cuda and a.dtype != torch.float32:
        return mm(a, b, out_dtype=torch.float32)
    return mm(a, b).float()


def add_matmul(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Add a @ b to the fp32 gradient `total`, or overwrite that if it is stale."""
    is_stale = take_if_stale(total)
    # oneDNN needs a temporary, and builds a kernel for each shape, which experts would not repay.
    if total.numel() > CACHED_ELEMENTS or not _prefers_onednn(b, total.T):
        _addmm_fp32(total, a, b, beta=0 if is_stale else 1)
    elif is_stale:
        total.copy_(_onednn_weight_gradient(a, b))
    else:
        total.add_(_onednn_weight_gradient(a, b))


def add_matmuls(totals: Tensor, operands: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Add one a @ b to each matrix of a stack of fp32 gradients, or overwrite a stale stack."""
    beta = 0 if take_if_stale(totals) else 1
    for total, (a, b) in zip(totals, operands, strict=True):
        _addmm_fp32(total, a, b, beta)


def _addmm_fp32(total: Tensor, a: Tensor, b: Tensor, beta: int) -> None:
    """Set the fp32 matrix `total` to beta * total + a @ b, where beta is 0 or 1."""
    if len(b) == 0:  # an expert with no tokens
        if beta == 0:
            total.zero_()
    elif a.dtype == total.dtype:
        total.addmm_(a, b, beta=beta)
    elif a.is_cuda:
        torch.addmm(total, a, b, out_dtype=total.dtype, beta=beta, out=total)
    else:  # a CPU has no matmul of half-precision operands with an fp32 result
        for rows in cache_sized_rows(total):
            if beta == 0:
                total[rows].copy_(a[rows] @ b)
            else:
                _add_upcast(total[rows], a[rows] @ b)


def _onednn_weight_gradient(a: Tensor, b: Tensor) -> Tensor:
    """Compute a @ b, where a is a transpose. oneDNN copies its first operand if that is one."""
    if len(a) <= b.shape[1]:
        return onednn_linear(a, b.T)
    return onednn_linear(b.T, a).T


@kernel
def _add_upcast(total: Tensor, term: Tensor) -> None:
    """Add a half-precision term to an fp32 total. Eagerly, this first makes an fp32 copy."""
    total.add_(term)
