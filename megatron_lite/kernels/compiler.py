"""When and how functions are compiled. Without a working compiler, the same code runs eagerly."""

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.compiler.config
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from megatron_lite import torch_internals
from megatron_lite.kernels.operators import checksum_of_operators
from megatron_lite.messages import first_line, log

LOG2_E = 1.4426950408889634  # as a call to `math`, it would put a C++ kernel in a GPU's graph

_SAVE_ALL = functools.partial(
    create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_SAVE
)
_enabled = False  # a setting of the process, like its number of threads


def set_compilation(enabled: bool) -> None:
    global _enabled
    _enabled = enabled


def is_enabled() -> bool:
    return _enabled


def _configure_torch() -> None:
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # the default; if unset, Triton warns
    torch_internals.configure_compiler()
    # The cache on disk outlives an upgrade, and does not see inside our operators.
    torch.compiler.config.cache_key_tag = checksum_of_operators()


def compiled(
    function: Callable[..., Any], *, dynamic: bool = False, tuned: bool = True
) -> Callable[..., Any]:
    """`function` as one graph, built on first use."""

    @functools.cache
    def fast() -> Callable[..., Any]:
        options = {
            # Otherwise the first size seen decides, in the cache too, whether to use threads.
            "cpp.dynamic_threads": dynamic,
            "cpp.use_decompose_tanh": True,  # through exp, which is much quicker on CPUs
            "triton.autotune_pointwise": tuned,  # its trials copy whatever a kernel overwrites
            # This kernel for the backward pass of norms outgrows shared memory in wide models.
            "triton.mix_order_reduction_allow_multi_stages": False,
        }
        _configure_torch()
        return torch.compile(function, fullgraph=True, dynamic=dynamic, options=options)  # type: ignore[arg-type]

    # A recipe's blocks or rules that cannot be traced. The others stay compiled.
    untraceable: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if not _enabled or id(arguments[0]) in untraceable:
            return function(*arguments)
        try:
            return fast()(*arguments)
        except torch_internals.compiler_fault() as error:
            set_compilation(False)
            cause = first_line(getattr(error, "inner_exception", error))
        except torch_internals.tracing_faults() as error:
            cause = "" if untraceable else f"{type(arguments[0]).__name__}: {first_line(error)}"
            untraceable[id(arguments[0])] = arguments[0]
        if cause:
            log.warning("running without compilation, which is slower: %s", cause)
        return function(*arguments)

    return call


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """A compiled function of any size that needs no gradient, for use inside an operator."""
    fast = compiled(function, dynamic=True)

    @functools.wraps(function)
    def call(*tensors: torch.Tensor) -> Any:
        # Whoever calls it, the dispatcher's state is the same, and so one graph serves.
        with torch_internals.below_autograd():
            return fast(*(tensor.detach() for tensor in tensors))

    return call


def gpu_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled on GPUs, for each size, so that its loads are wide. On CPUs it would gain little."""
    fast = compiled(function, tuned=False)
    return lambda x, *rest: (fast if x.is_cuda else function)(x, *rest)


def static_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """A `gpu_kernel` that needs no gradient, for use inside an operator."""
    fast = gpu_kernel(function)

    @functools.wraps(function)
    def call(x: torch.Tensor, *rest: Any) -> Any:
        # Whoever calls it, the dispatcher's state is the same, and so one graph serves a size.
        with torch.no_grad(), torch_internals.below_autograd():
            return fast(x.detach() if x.requires_grad else x, *rest)

    return call


def recomputed_on_cpu(function: Callable[..., torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    """`function(x)`. Compiled for a CPU, backward computes it again instead of keeping it."""
    if x.is_cpu and torch.compiler.is_compiling():
        return checkpoint(function, x, use_reentrant=False)
    return function(x)


def saved_sum(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """x + y. Compiled for a GPU, backward reads the sum and not each of its terms again."""
    if not x.is_cpu and torch.compiler.is_compiling():
        return checkpoint(torch.add, x, y, use_reentrant=False, context_fn=_SAVE_ALL)
    return x + y


def exp_(x: torch.Tensor) -> torch.Tensor:
    """In place. Compiled for a CPU, this takes half the time of `Tensor.exp_`."""
    return x.mul_(LOG2_E).exp2_()
