"""Every private name of torch that the library uses. `tests/test_torch_internals.py` tries each."""

import contextlib
import ctypes
import inspect
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

foreach_add_, foreach_copy_ = torch._foreach_add_, torch._foreach_copy_
foreach_norm, foreach_zero_ = torch._foreach_norm, torch._foreach_zero_
foreach_mul_ = torch._foreach_mul_
fused_adamw_, assert_on_device = torch._fused_adamw_, torch._assert_async
cpu_has_bf16, cpu_has_amx = torch.cpu._is_avx512_bf16_supported, torch.cpu._is_amx_tile_supported


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def below_autograd() -> contextlib.AbstractContextManager[Any]:
    return torch._C._AutoDispatchBelowADInplaceOrView()


@contextlib.contextmanager
def tensors_without_memory() -> Iterator[None]:
    """Unlike the meta device's, these can say that they are on the CPU."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")  # prints each error that it raises
    logger.disabled = True
    try:
        with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
            yield
    finally:
        logger.disabled = False


def watching_operators(note: Callable[[str, list[Tensor], list[Tensor]], None]) -> Any:
    """A context that tells `note` of each operator's name, arguments and results."""

    def tensors(values: Any) -> list[Tensor]:
        return [x for x in tree_leaves(values) if isinstance(x, Tensor)]

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, call: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            results = call(*args, **(kwargs or {}))
            if made := tensors(results):
                note(call._schema.name, tensors([args, kwargs]), made)
            return results

    return Watching()


def configure_compiler() -> None:
    import torch._functorch.config
    import torch._inductor.config
    import torch.fx.experimental._config

    # A warning about any policy of checkpointing, which `saved_sum` has.
    logging.getLogger("torch._higher_order_ops.wrap").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # a router asks for fp32
    # Sizes that happen to be equal in the first call are not assumed to stay so.
    torch.fx.experimental._config.use_duck_shape = False
    # Each size of 1, as in a ragged last tile, takes a graph of its own.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    # A compiler that fails does so in the forward pass, where we can go on without it.
    torch._functorch.config.force_non_lazy_backward_lowering = True
    # Otherwise each start tries the CPU's vector instructions, in new Python processes.
    if torch._inductor.config.cpp.vec_isa_ok is None:
        torch._inductor.config.cpp.vec_isa_ok = True


def build_library(source: str, flags: tuple[str, ...]) -> ctypes.CDLL:
    """C++ with OpenMP, built for this CPU by the compiler of graphs, and kept in their cache."""
    from torch._inductor.codecache import CppCodeCache

    # Machines of several kinds may share the cache.
    cpu = f"// {torch.backends.cpu.get_cpu_capability()} {cpu_has_bf16()}"
    return CppCodeCache.load(source + cpu, extra_flags=flags)


def compiler_fault() -> type[Exception]:
    return torch._dynamo.exc.ShortenTraceback


def tracing_faults() -> tuple[type[Exception], ...]:
    return torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit


def mark_length_dynamic(*tensors: Tensor) -> None:
    """One graph then serves these at any length from 2 up."""
    for tensor in tensors:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)


def mark_constant(function: Callable[..., Any]) -> None:
    """As `torch.compiler.assume_constant_result` does, but without importing the compiler."""
    vars(function)["_dynamo_marked_constant"] = True


def prefers_cudnn(
    dtype: torch.dtype, length: int, key_size: int, value_size: int, documents: bool
) -> bool:
    """Whether torch would give cuDNN such causal attention, and its backward pass."""
    cudnn = SDPBackend.CUDNN_ATTENTION.value
    shape = (length, 1) if documents else (1, 1, length)
    with torch.enable_grad():
        key = torch.empty(*shape, key_size, dtype=dtype, device="cuda", requires_grad=True)
        value = torch.empty(*shape, value_size, dtype=dtype, device="cuda", requires_grad=True)
        if not documents:
            return torch._fused_sdp_choice(key, key, value, is_causal=True) == cudnn
        from torch.nn.attention import varlen  # which imports the compiler

        select = getattr(varlen, "_select_backend", None)  # torch 2.11 always takes flash
        bounds = key.new_empty(2, dtype=torch.int32)
        return bool(select and select(key, key, value, bounds, bounds, length, [-1, 0]) == cudnn)


def new_graph(generators: Sequence[torch.Generator]) -> torch.cuda.CUDAGraph:
    """A graph that may draw from these generators, and from torch's own."""
    kind: Any = torch.cuda.CUDAGraph
    if "num_rng_states" in inspect.signature(kind.__new__).parameters:  # torch 2.16 finds them
        return kind(num_rng_states=len(generators) + 1)
    graph = kind()
    for generator in generators:
        graph.register_generator_state(generator)
    return graph


def free_cublas_workspaces() -> None:
    """torch 2.11 keeps one for each stream, which pins the whole segment that it was cut from."""
    torch._C._cuda_clearCublasWorkspaces()


def drain_watchdog(handle: Any) -> None:
    """Wait until an NCCL group's watchdog has no finished collective left to poll.

    A poll that fails during a capture aborts the process.
    """
    handle._wait_for_pending_works()


def abandon_capture(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    """End a capture that has failed, and give its memory back.

    Where CUDA itself refused a call, torch 2.11 raises before it has told its allocator, which
    would then never return memory again.
    """
    device = torch.cuda.current_device()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of an empty graph
            graph.capture_end()
    except RuntimeError:
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(device, pool)
            torch._C._cuda_releasePool(device, pool)
    graph.reset()


# Causal attention on [b, s, heads, d], or with `bounds` on [tokens, heads, d]. The public
# `varlen_attn` has no dropout and no fp32.
CAUSAL = 1  # among the efficient kernel's kinds of mask


def _flash_attention(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor | None, longest: int, rate: float, scale: float,
    earlier: int | None = None, later: int | None = None,
) -> Tensor:  # fmt: skip
    return torch.ops.aten._flash_attention_forward(
        q, k, v, bounds, bounds, longest, longest, rate, True, False, scale=scale,
        window_size_left=earlier, window_size_right=later,
    )[0]  # fmt: skip


def _efficient_attention(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor | None, longest: int, rate: float, scale: float
) -> Tensor:
    if bounds is not None:
        return _EfficientOnDocuments.apply(q[None], k[None], v[None], bounds, longest, scale)[0]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    attention = torch.ops.aten._scaled_dot_product_efficient_attention
    return attention(q, k, v, None, True, rate, True, scale=scale)[0].transpose(1, 2)


class _EfficientOnDocuments(torch.autograd.Function):
    """Before torch 2.16, the compiler fails on this operator's own derivative."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, longest: int, scale: float
    ) -> Tensor:
        y, log_sums, *_ = torch.ops.aten._efficient_attention_forward(
            q, k, v, None, bounds, bounds, longest, longest, 0.0, CAUSAL, True, scale=scale
        )
        ctx.save_for_backward(q, k, v, y, log_sums, bounds)
        ctx.numbers = longest, scale
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_efficient_backward(grad, list(ctx.saved_tensors), *ctx.numbers), None, None, None


@torch.library.custom_op("megatron_lite::efficient_attention_backward", mutates_args=())
def _efficient_backward(
    grad: Tensor, saved: list[Tensor], longest: int, scale: float
) -> list[Tensor]:
    q, k, v, y, log_sums, bounds = saved
    no_seed = torch.zeros((), dtype=torch.int64, device="cpu")
    gradients = torch.ops.aten._efficient_attention_backward(
        grad, q, k, v, None, y, bounds, bounds, longest, longest, log_sums, 0.0, no_seed, no_seed,
        CAUSAL, False, scale=scale,
    )  # fmt: skip
    return [x.contiguous() for x in gradients[:3]]


_efficient_backward.register_fake(lambda _, saved, *rest: [x.new_empty(x.shape) for x in saved[:3]])

ATTENTION: dict[str, Callable[..., Tensor]] = {
    "flash": _flash_attention,
    "efficient": _efficient_attention,
}
