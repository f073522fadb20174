"""Bindings to our C++ kernels for CPUs, which torch's compiler builds on first use.

Each has a twin in PyTorch, which runs when compilation is off or the build fails.
"""

import ctypes
import functools
import math
from pathlib import Path

import torch
from torch import Tensor

from megatron_lite import torch_internals
from megatron_lite.kernels import compiler
from megatron_lite.kernels.matmul import upcast
from megatron_lite.messages import first_line, warn_of_this_rank

SOURCE_FILES = ("vectors.h", "attention.cpp", "loss.cpp")
FLAGS = ("-ffp-contract=fast", "-fno-unsafe-math-optimizations", "-fno-strict-aliasing")


def source() -> str:
    """The C++ source of all the kernels, as one translation unit."""
    folder = Path(__file__).parent
    return "".join((folder / name).read_text() for name in SOURCE_FILES)


@functools.cache
def library() -> ctypes.CDLL | None:
    """Build and load the C++ kernels. If that fails, say so once and return None."""
    try:
        return torch_internals.build_library(source(), FLAGS)
    except (OSError, RuntimeError) as error:
        warn_of_this_rank("running without our C++ kernels, which is slower: %s", first_line(error))
        return None


def _built_library() -> ctypes.CDLL:
    built = library()
    assert built is not None, "ask `takes` first"
    return built


def takes(x: Tensor) -> bool:
    """Whether the C++ kernels are turned on, are built, and can work on this tensor."""
    if not x.is_cpu or not compiler.is_enabled() or x.dtype == torch.float64:
        return False
    return library() is not None


def takes_attention(q: Tensor) -> bool:
    """Whether the C++ kernel should compute attention for these queries."""
    # With AMX, torch's bf16 matmuls are several times as fast as our vector instructions.
    if q.dtype == torch.bfloat16 and torch_internals.cpu_has_amx():
        return False
    return takes(q)


def exponentiate(logits: Tensor) -> Tensor:
    """Replace each logit by exp(logit - its row's max). Returns [2, rows]: the max and the sum."""
    assert logits.is_contiguous() and logits.dtype in (torch.float32, torch.bfloat16)
    rows, columns = logits.shape
    results = logits.new_empty(2, rows, dtype=torch.float32)
    _built_library().exponentiate(
        torch.get_num_threads(),
        logits.dtype == torch.bfloat16,
        rows,
        columns,
        ctypes.c_void_p(logits.data_ptr()),
        ctypes.c_void_p(results.data_ptr()),
    )
    return results


def attend(
    q: Tensor, k: Tensor, v: Tensor, rules: Tensor, keep_rate: float
) -> tuple[Tensor, Tensor]:
    """Run attention's forward pass in C++. Returns the output, and each query's log-sum-exp.

    `blocked_attention.py` describes the arguments and the results.
    """
    dtype = q.dtype
    heads, s, _ = q.shape
    q, k, v = _operands(q, k, v)
    output = q.new_empty(s, heads, v.shape[2])
    log_sum_exp = q.new_empty(heads, s, dtype=torch.float32)
    _call_attention(
        keep_rate, q=q, k=k, v=v, rules=rules.contiguous(), output=output, log_sum=log_sum_exp
    )
    return output.to(dtype), log_sum_exp


def attend_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rules: Tensor,
    output: Tensor,
    log_sum_exp: Tensor,
    keep_rate: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Run attention's backward pass in C++. Returns the gradients of q, k and v.

    Those of k and v are partial sums [terms, s, d], for the caller to add up. There is a term for
    each thread that works on a query head, and the terms of one key-value head are adjacent.
    """
    grad, q, k, v, output = _operands(grad, q, k, v, output)
    terms = len(q) * _threads_per_head(q)
    grad_k = k.new_empty(terms, *k.shape[1:])
    grad_v = v.new_empty(terms, *v.shape[1:])
    grad_q = torch.empty_like(q)
    _call_attention(
        keep_rate,
        q=q,
        k=k,
        v=v,
        rules=rules.contiguous(),
        output=output,
        log_sum=log_sum_exp.contiguous(),
        grad=grad,
        grad_q=grad_q,
        grad_k=grad_k,
        grad_v=grad_v,
    )
    return grad_q, grad_k, grad_v


def _operands(*tensors: Tensor) -> list[Tensor]:
    """Make tensors contiguous, in a type that this CPU multiplies."""
    return [upcast(x).contiguous() for x in tensors]


def _threads_per_head(q: Tensor) -> int:
    """The number of threads that share a head, which is 1 unless they outnumber the heads."""
    return math.ceil(torch.get_num_threads() / len(q))


class _AttentionCall(ctypes.Structure):
    """The C++ attention kernel's arguments: `struct Call` of attention.cpp, field for field."""

    _fields_ = (
        ("threads", ctypes.c_int64),
        ("parts", ctypes.c_int64),
        ("is_bf16", ctypes.c_int64),
        ("rule_count", ctypes.c_int64),
        ("heads", ctypes.c_int64),
        ("groups", ctypes.c_int64),
        ("length", ctypes.c_int64),
        ("key_size", ctypes.c_int64),
        ("value_size", ctypes.c_int64),
        ("kept", ctypes.c_double),
        ("q", ctypes.c_void_p),
        ("k", ctypes.c_void_p),
        ("v", ctypes.c_void_p),
        ("rules", ctypes.c_void_p),
        ("output", ctypes.c_void_p),
        ("log_sum", ctypes.c_void_p),
        ("grad", ctypes.c_void_p),  # left null, it asks for the forward pass
        ("grad_q", ctypes.c_void_p),
        ("grad_k", ctypes.c_void_p),
        ("grad_v", ctypes.c_void_p),
    )


def _call_attention(keep_rate: float, **tensors: Tensor) -> None:
    """Call the C++ attention kernel on contiguous tensors, named as in `_AttentionCall`."""
    q = tensors["q"]
    k = tensors["k"]
    v = tensors["v"]
    # The kernel checks nothing, and would read out of bounds.
    assert q.shape[1:] == k.shape[1:] and k.shape[:2] == v.shape[:2]
    fixed_dtypes = {"rules": torch.int32, "log_sum": torch.float32}
    assert all(x.dtype == fixed_dtypes.get(name, q.dtype) for name, x in tensors.items())

    groups, length, key_size = k.shape
    call = _AttentionCall(
        threads=torch.get_num_threads(),
        parts=_threads_per_head(q),
        is_bf16=q.dtype == torch.bfloat16,
        rule_count=len(tensors["rules"]),
        heads=len(q),
        groups=groups,
        length=length,
        key_size=key_size,
        value_size=v.shape[2],
        kept=keep_rate,
        **{name: x.data_ptr() for name, x in tensors.items()},
    )
    failed_allocations = _built_library().attend(ctypes.byref(call))
    if failed_allocations:
        raise MemoryError
