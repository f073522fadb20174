"""Matrix products in the type that the device is quick at, whatever type stores the operands."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels.compiler import kernel
from megatron_lite.kernels.gradients import current, take_if_stale
from megatron_lite.torch_internals import cpu_has_bf16, onednn_linear

CACHED_ELEMENTS = 3 * 2**20
_QUICK_ON_THIS_CPU = {
    torch.bfloat16: cpu_has_bf16(),
    torch.float16: False,  # where it exists, its results could overflow before they are upcast
}
# On AMD's CPUs, MKL leaves AVX-512 unused. Elsewhere it is the quicker of the two. This is not
# decided by timing, since a resumed run must round as the first did.
_ONEDNN_IS_QUICKER = (
    "AMD" in str(torch.cpu.get_capabilities().get("cpu_name"))
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and torch.backends.mkldnn.is_available()
)
ONEDNN_FROM = 2**26  # multiplications, under which its calls cost more than they save


def matmul_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """fp32 on a CPU that lacks instructions for `dtype`."""
    return dtype if device.type != "cpu" or _QUICK_ON_THIS_CPU.get(dtype, True) else torch.float32


def upcast(x: Tensor) -> Tensor:
    """`x` in the type of its products. Never saved for backward."""
    return x.to(matmul_dtype(x.device, x.dtype)) if x.is_cpu else x


def cache_sized(matrix: Tensor) -> list[slice]:
    """Its rows in parts, so that a temporary made from one stays in a CPU's cache."""
    step = 16 * math.ceil(CACHED_ELEMENTS / matrix.shape[1] / 16) if matrix.is_cpu else len(matrix)
    return [slice(start, start + step) for start in range(0, len(matrix), step)]


def matmul(a: Tensor, b: Tensor, spare: Tensor | None = None) -> Tensor:
    """a @ b for matrices. The result may lie in `spare`."""
    if not _is_for_onednn(a, b):
        return torch.mm(a, b, out=spare)
    if spare is None:
        return onednn_linear(a, b.T.contiguous())
    for part in cache_sized(spare.T):  # oneDNN cannot write into a given tensor
        spare[:, part] = onednn_linear(a, b.T[part])
    return spare


def _is_for_onednn(a: Tensor, b: Tensor) -> bool:
    is_large = len(a) >= 256 and len(a) * b.numel() >= ONEDNN_FROM
    return _ONEDNN_IS_QUICKER and a.is_cpu and a.dtype == torch.float32 and is_large


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias"""
    if not x.is_cpu:
        return F.linear(x, weight, bias)
    y = matmul(upcast(x).reshape(-1, x.shape[-1]), upcast(weight).T)
    return (y if bias is None else y.add_(bias)).to(weight.dtype).view(*x.shape[:-1], len(weight))


def linear_one_token(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """MKL may read the matrix on one thread for a single token, but it shares out a batch."""
    if not x.is_cpu or x.dtype != torch.float32:
        return F.linear(x, weight, bias)
    parts = weight.unflatten(0, (math.gcd(len(weight), torch.get_num_threads()), -1))
    y = torch.bmm(x.reshape(-1).expand(len(parts), 1, -1), parts.mT).view(*x.shape[:-1], -1)
    return y if bias is None else y + bias


def matmul_fp32(a: Tensor, b: Tensor) -> Tensor:
    """a @ b as fp32, for matrices or batches of them."""
    mm: Any = torch.mm if a.dim() == 2 else torch.bmm
    if a.is_cuda and a.dtype != torch.float32:
        return mm(a, b, out_dtype=torch.float32)
    return mm(a, b).float()


def add_matmul(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total += a @ b, where `total` is an fp32 gradient."""
    _add_product(total, a, b, kept=0 if take_if_stale(total) else 1)


def add_matmuls(totals: Tensor, factors: Iterable[tuple[Tensor, Tensor]]) -> None:
    """The same for each matrix of a stack."""
    kept = 0 if take_if_stale(totals) else 1
    for total, (a, b) in zip(totals, factors, strict=True):
        _add_product(total, a, b, kept)


def _add_product(total: Tensor, a: Tensor, b: Tensor, kept: int) -> None:
    if not len(b):
        if not kept:
            total.zero_()
    elif a.dtype == total.dtype:
        total.addmm_(a, b, beta=kept)
    elif a.is_cuda:
        torch.addmm(total, a, b, out_dtype=total.dtype, beta=kept, out=total)
    else:
        for rows in cache_sized(total):
            (_add if kept else Tensor.copy_)(total[rows], a[rows] @ b)


@kernel
def _add(total: Tensor, term: Tensor) -> None:
    total.add_(term)  # run eagerly, this first makes an fp32 copy of the term


def add_rows(total: Tensor, rows: Tensor, values: Tensor) -> None:
    """total[rows] += values, by whichever operator repeats exactly on the device."""
    if total.is_cuda:
        current(total).index_put_((rows,), values, accumulate=True)
    else:
        current(total).index_add_(0, rows.int(), values)  # int64 rows would sort the whole table
