"""When and how functions go through `torch.compile`. Without a compiler, they run eagerly.

decorator        compiled on    sizes         for
compiled         any device     fixed         a block, or an update rule
kernel           any device     dynamic       a helper inside an opaque operator
gpu_kernel       GPUs           fixed         a few elementwise steps and reductions
static_kernel    GPUs           fixed         such steps, inside an opaque operator
"""

import functools
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.compiler.config
from torch import Tensor
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from megatron_lite import torch_internals
from megatron_lite.kernels.operators import checksum_of_operators
from megatron_lite.messages import first_line, warn_of_this_rank

LOG2_E = 1.4426950408889634  # as a call to `math`, it would put a C++ kernel in a GPU's graph
_NOT_COMPILING = "running without compilation, which is slower: %s"


@dataclass(slots=True)
class _ProcessSettings:
    """Whether this process compiles, which is its own setting, like its number of threads.

    Kernels read it inside opaque operators, which cannot be handed an object, and on autograd's
    threads. And a compiler that fails once has failed for the whole process.
    """

    compiles: bool = False


_PROCESS = _ProcessSettings()


def set_compilation(enabled: bool) -> None:
    """Turn compilation, and with it our C++ kernels, on or off for this process."""
    _PROCESS.compiles = enabled


def is_enabled() -> bool:
    """Whether this process compiles."""
    return _PROCESS.compiles


def compiled(
    function: Callable[..., Any], *, dynamic: bool = False, tuned: bool = True
) -> Callable[..., Any]:
    """Wrap a function so that it runs as one compiled graph, if it can, and otherwise eagerly.

    The graph is built on first use. With `dynamic`, it serves all sizes. With `tuned`, the
    compiler times several versions of each elementwise GPU kernel.
    """

    @functools.cache
    def compiled_function() -> Callable[..., Any]:
        return _torch_compile(function, dynamic, tuned)

    # The first arguments, by id, with which tracing failed: a recipe's blocks or update rules.
    # Calls with any other stay compiled. This lasts as long as torch's own graphs of `function`.
    untraceable: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        first = arguments[0]
        if not _PROCESS.compiles or id(first) in untraceable:
            return function(*arguments)
        try:
            return compiled_function()(*arguments)
        except torch_internals.compiler_fault() as error:
            set_compilation(False)
            warn_of_this_rank(_NOT_COMPILING, first_line(getattr(error, "inner_exception", error)))
        except torch_internals.tracing_faults() as error:
            if not untraceable:  # one notice serves for all blocks
                warn_of_this_rank(_NOT_COMPILING, f"{type(first).__name__}: {first_line(error)}")
            untraceable[id(first)] = first
        return function(*arguments)

    return call


def _torch_compile(function: Callable[..., Any], dynamic: bool, tuned: bool) -> Callable[..., Any]:
    """Call `torch.compile` with our settings, which imports the compiler and so takes seconds."""
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # the default; if unset, Triton warns
    torch_internals.configure_compiler()
    # The cache on disk outlives an upgrade, and does not see inside our operators.
    torch.compiler.config.cache_key_tag = checksum_of_operators()
    options: dict[str, Any] = {
        # Otherwise the first size seen decides, in the cache too, whether to use threads.
        "cpp.dynamic_threads": dynamic,
        # Attention's backward kernels ignore the strides of the log-sum-exp that they are given.
        "comprehensive_padding": False,
        "cpp.use_decompose_tanh": True,  # through exp, which is much quicker on CPUs
        "triton.autotune_pointwise": tuned,  # its trials copy whatever a kernel overwrites
        # This kernel for the backward pass of norms outgrows shared memory in wide models.
        "triton.mix_order_reduction_allow_multi_stages": False,
    }
    return torch.compile(function, fullgraph=True, dynamic=dynamic, options=options)


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function of tensors once for all sizes, to be called inside an opaque operator."""
    compiled_function = compiled(function, dynamic=True)

    @functools.wraps(function)
    def call(*tensors: Tensor) -> Any:
        # Whoever calls it, the dispatcher's state is the same, and so one graph serves.
        with torch_internals.below_autograd():
            return compiled_function(*(tensor.detach() for tensor in tensors))

    return call


def gpu_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function where its first argument is on a GPU. On CPUs it would gain little.

    Each size gets a graph of its own, so that the kernel can use vectorized loads.
    """
    compiled_function = compiled(function, tuned=False)

    @functools.wraps(function)
    def call(x: Tensor, *rest: Any) -> Any:
        if x.is_cuda:
            return compiled_function(x, *rest)
        return function(x, *rest)

    return call


def static_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a `gpu_kernel` that records no gradient, to be called inside an opaque operator."""
    compiled_function = gpu_kernel(function)

    @functools.wraps(function)
    def call(x: Tensor, *rest: Any) -> Any:
        # Whoever calls it, the dispatcher's state is the same, and so one graph serves a size.
        with torch.no_grad(), torch_internals.below_autograd():
            if x.requires_grad:  # `detach` would lose a mark of `mark_length_dynamic`
                x = x.detach()
            return compiled_function(x, *rest)

    return call


def recomputed_on_cpu(function: Callable[..., Tensor], x: Tensor) -> Tensor:
    """Return `function(x)`, which a graph compiled for a CPU recomputes in backward."""
    if x.is_cpu and torch.compiler.is_compiling():
        return checkpoint(function, x, use_reentrant=False)
    return function(x)


def _always_save(*args: object, **kwargs: object) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE


_SAVE_ALL = functools.partial(create_selective_checkpoint_contexts, _always_save)


def saved_sum(x: Tensor, y: Tensor) -> Tensor:
    """Return x + y, which a graph compiled for a GPU saves for backward.

    Otherwise its backward pass would read each of the terms again, to recompute the sum.
    """
    if not x.is_cpu and torch.compiler.is_compiling():
        return checkpoint(torch.add, x, y, use_reentrant=False, context_fn=_SAVE_ALL)
    return x + y


def exp_(x: Tensor) -> Tensor:
    """Exponentiate in place. Compiled for a CPU, this takes half the time of `Tensor.exp_`."""
    return x.mul_(LOG2_E).exp2_()
