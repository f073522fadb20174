"""Our C++ kernels for CPUs, which torch builds on first use. Each has a twin in PyTorch."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_lite import torch_internals
from megatron_lite.kernels import compiler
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
