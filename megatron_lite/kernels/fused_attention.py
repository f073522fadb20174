"""Calls `attention.cpp`. The arguments are those of the tiles."""

import ctypes
import math

import torch
from torch import Tensor

from megatron_lite import torch_internals
from megatron_lite.kernels import native
from megatron_lite.kernels.matmul import widened


class _Call(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("threads", "parts", "is_bf16", "rule_count")),
        ("sizes", ctypes.c_int64 * 5),
        ("kept", ctypes.c_double),
        ("tensors", ctypes.c_void_p * 10),
    )


def suits(q: Tensor) -> bool:
    """With AMX, the tiles' bf16 products are several times as quick as vector instructions."""
    has_better = q.dtype == torch.bfloat16 and torch_internals.cpu_has_amx()
    return not has_better and native.takes(q)


def forward(q: Tensor, k: Tensor, v: Tensor, rules: Tensor, kept: float) -> tuple[Tensor, Tensor]:
    dtype, (heads, s, _), (q, k, v) = q.dtype, q.shape, _operands(q, k, v)
    output, log_sum = q.new_empty(s, heads, v.shape[2]), q.new_empty(heads, s, dtype=torch.float32)
    _call(kept, q, k, v, rules.contiguous(), output, log_sum)
    return output.to(dtype), log_sum


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rules: Tensor,
    output: Tensor,
    log_sum: Tensor,
    kept: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Those of keys and values are [terms, s, d], with each group's terms next to each other."""
    grad, q, k, v, output = _operands(grad, q, k, v, output)
    grad_k, grad_v = (x.new_empty(len(q) * _parts(q), *x.shape[1:]) for x in (k, v))
    grads = torch.empty_like(q), grad_k, grad_v
    _call(kept, q, k, v, rules.contiguous(), output, log_sum.contiguous(), grad, *grads)
    return grads


def _operands(*tensors: Tensor) -> list[Tensor]:
    return [widened(x).contiguous() for x in tensors]


def _parts(q: Tensor) -> int:
    """Threads share a head where there are more of them than heads."""
    return math.ceil(torch.get_num_threads() / len(q))


def _call(kept: float, *tensors: Tensor) -> None:
    q, k, v, rules = tensors[:4]
    assert rules.dtype == torch.int32 and q.shape[1:] == k.shape[1:] and k.shape[:2] == v.shape[:2]
    assert all(x.dtype == q.dtype for x in (k, v, tensors[4], *tensors[6:]))
    call = _Call(
        torch.get_num_threads(), _parts(q), q.dtype == torch.bfloat16, len(rules),
        (len(q), *k.shape, v.shape[2]), kept, tuple(x.data_ptr() for x in tensors),
    )  # fmt: skip
    if native.library().attend(ctypes.byref(call)):
        raise MemoryError
