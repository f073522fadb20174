"""Our C++ kernels for CPUs, which torch builds on first use. Each has a twin in PyTorch."""

import ctypes
import functools
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_lite import torch_internals
from megatron_lite.kernels import compiler
from megatron_lite.kernels.matmul import upcast
from megatron_lite.messages import first_line, log

FLAGS = ("-ffp-contract=fast", "-fno-unsafe-math-optimizations", "-fno-strict-aliasing")


def source() -> str:
    names = "vectors.h", "attention.cpp", "loss.cpp"
    return "".join(Path(__file__).with_name(name).read_text() for name in names)


@functools.cache
def library() -> Any:
    try:
        return torch_internals.build_library(source(), FLAGS)
    except (OSError, RuntimeError) as error:
        log.warning("running without our C++ kernels, which is slower: %s", first_line(error))
        return None


def takes(x: Tensor) -> bool:
    is_wanted = x.is_cpu and compiler.is_enabled() and x.dtype != torch.float64
    return is_wanted and library() is not None


def exponentiate(logits: Tensor) -> Tensor:
    assert logits.is_contiguous() and logits.dtype in (torch.float32, torch.bfloat16)
    results = logits.new_empty(2, len(logits), dtype=torch.float32)
    places = (ctypes.c_void_p(x.data_ptr()) for x in (logits, results))
    is_bf16 = logits.dtype == torch.bfloat16
    library().exponentiate(torch.get_num_threads(), is_bf16, *logits.shape, *places)
    return results


class _AttentionCall(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("threads", "parts", "is_bf16", "rule_count")),
        ("sizes", ctypes.c_int64 * 5),
        ("kept", ctypes.c_double),
        ("tensors", ctypes.c_void_p * 10),
    )


def takes_attention(q: Tensor) -> bool:
    """With AMX, the tiles' bf16 products are several times as quick as vector instructions."""
    has_better = q.dtype == torch.bfloat16 and torch_internals.cpu_has_amx()
    return not has_better and takes(q)


def attend(q: Tensor, k: Tensor, v: Tensor, rules: Tensor, kept: float) -> tuple[Tensor, Tensor]:
    """The arguments and results are those of the tiles in `blocked_attention`."""
    dtype, (heads, s, _), (q, k, v) = q.dtype, q.shape, _operands(q, k, v)
    output, log_sum = q.new_empty(s, heads, v.shape[2]), q.new_empty(heads, s, dtype=torch.float32)
    _call_attention(kept, q, k, v, rules.contiguous(), output, log_sum)
    return output.to(dtype), log_sum


def attend_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rules: Tensor,
    output: Tensor,
    log_sum: Tensor,
    kept: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of k and v are [terms, s, d], with each group's terms next to each other."""
    grad, q, k, v, output = _operands(grad, q, k, v, output)
    grad_k, grad_v = (x.new_empty(len(q) * _parts(q), *x.shape[1:]) for x in (k, v))
    grads = torch.empty_like(q), grad_k, grad_v
    _call_attention(kept, q, k, v, rules.contiguous(), output, log_sum.contiguous(), grad, *grads)
    return grads


def _operands(*tensors: Tensor) -> list[Tensor]:
    return [upcast(x).contiguous() for x in tensors]


def _parts(q: Tensor) -> int:
    """Threads share a head where there are more of them than heads."""
    return math.ceil(torch.get_num_threads() / len(q))


def _call_attention(kept: float, *tensors: Tensor) -> None:
    q, k, v, rules = tensors[:4]
    assert rules.dtype == torch.int32 and q.shape[1:] == k.shape[1:] and k.shape[:2] == v.shape[:2]
    assert all(x.dtype == q.dtype for x in (k, v, tensors[4], *tensors[6:]))
    call = _AttentionCall(
        torch.get_num_threads(), _parts(q), q.dtype == torch.bfloat16, len(rules),
        (len(q), *k.shape, v.shape[2]), kept, tuple(x.data_ptr() for x in tensors),
    )  # fmt: skip
    if library().attend(ctypes.byref(call)):
        raise MemoryError
