"""Every private name of torch that the library uses, so that a new release breaks only this file.

`tests/test_torch_internals.py` tries each. The compiler's modules are imported inside the functions
that need them, since importing them takes seconds that an eager run should not pay.
"""

import contextlib
import ctypes
import inspect
import logging
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Operators.

foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
foreach_zero_ = torch._foreach_zero_
fused_adamw_ = torch._fused_adamw_
assert_on_device = torch._assert_async  # the host does not wait for the condition

cpu_has_bf16 = torch.cpu._is_avx512_bf16_supported
cpu_has_amx = torch.cpu._is_amx_tile_supported


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Compute x @ weight.T on a CPU with oneDNN, where `torch.mm` would use MKL."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def has_fbgemm() -> bool:
    """Whether this torch has FBGEMM's kernel for fp16 weights, and this CPU can run it."""
    is_chosen = torch.backends.quantized.engine in ("x86", "fbgemm")
    return is_chosen and hasattr(torch.ops.quantized, "linear_dynamic_fp16")


def fbgemm_pack(weight: Tensor) -> object:
    """Copy an fp32 matrix to fp16, in the order in which FBGEMM reads it."""
    return torch.ops.quantized.linear_prepack_fp16(weight, None)


def fbgemm_linear(x: Tensor, packed: object) -> Tensor:
    """Compute x @ weight.T in fp32, from the result of `fbgemm_pack`."""
    return torch.ops.quantized.linear_dynamic_fp16(x, packed)


# Autograd and the dispatcher.


def is_in_backward() -> bool:
    """Whether this thread is running a backward pass, as it is during recomputation."""
    return torch._C._current_graph_task_id() != -1


def version_of(tensor: Tensor) -> int:
    """How often a tensor, or any view of its memory, has been changed in place."""
    return tensor._version


def below_autograd() -> contextlib.AbstractContextManager[Any]:
    """A context in which operators bypass autograd, and its tracking of views and versions."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


@contextlib.contextmanager
def tensors_without_memory() -> Iterator[None]:
    """A context in which new tensors are fake: they have shapes and a device, but no data.

    Unlike the meta device's tensors, these can say that they are on the CPU.
    """
    logger = logging.getLogger("torch._subclasses.fake_tensor")  # prints each error that it raises
    logger.disabled = True
    try:
        with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
            yield
    finally:
        logger.disabled = False


def watching_operators(
    note: Callable[[str, list[Tensor], list[Tensor]], None],
) -> contextlib.AbstractContextManager[Any]:
    """A context that calls `note(name, arguments, results)` for each operator that returns tensors.

    Of the arguments and the results, `note` is given only the tensors.
    """

    class Watching(TorchDispatchMode):
        """The dispatch mode through which each operator passes."""

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return has_imported_compiler()  # since hiding from the compiler imports it

        def __torch_dispatch__(
            self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            kwargs = kwargs or {}
            results = operator(*args, **kwargs)
            result_tensors = _tensors_in(results)
            if result_tensors:
                note(operator._schema.name, _tensors_in([args, kwargs]), result_tensors)
            return results

    return Watching()


def _tensors_in(nested: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


# The compiler.


def has_imported_compiler() -> bool:
    """Whether anything in this process has imported the compiler yet."""
    return "torch._dynamo" in sys.modules


def configure_compiler() -> None:
    """Change the global settings of `torch.compile` that have no public form."""
    import torch._functorch.config
    import torch._inductor.config
    import torch.fx.experimental._config

    # It warns about any policy of checkpointing, and `saved_sum` has one.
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
    """Build C++ source with OpenMP for this CPU, using Inductor's toolchain and cache."""
    from torch._inductor.codecache import CppCodeCache

    # The cache's key is the source, and machines of several kinds may share the cache.
    cpu_comment = f"// {torch.backends.cpu.get_cpu_capability()} {cpu_has_bf16()}"
    return CppCodeCache.load(source + cpu_comment, extra_flags=flags)


def compiler_fault() -> type[Exception]:
    """The exception of `torch.compile` when its backend fails, as with no C++ compiler."""
    return torch._dynamo.exc.ShortenTraceback


def tracing_faults() -> tuple[type[Exception], ...]:
    """The exceptions of `torch.compile` when it cannot trace a function into one graph."""
    return torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit


def mark_length_dynamic(*tensors: Tensor) -> None:
    """Mark these tensors' first dimension so that one graph serves any length from 2 up."""
    for tensor in tensors:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)


def mark_constant(function: Callable[..., Any]) -> None:
    """Make the compiler call a function while tracing, and treat its result as a constant.

    `torch.compiler.assume_constant_result` does the same, but it imports the compiler.
    """
    vars(function)["_dynamo_marked_constant"] = True


# CUDA graphs.


def new_graph(generators: Sequence[torch.Generator]) -> torch.cuda.CUDAGraph:
    """Make a CUDA graph that may draw random numbers from these generators and torch's own."""
    graph_class: Any = torch.cuda.CUDAGraph
    # torch 2.16 finds the generators by itself, and only needs room for their states.
    if "num_rng_states" in inspect.signature(graph_class.__new__).parameters:
        return graph_class(num_rng_states=len(generators) + 1)
    graph = graph_class()
    for generator in generators:
        graph.register_generator_state(generator)
    return graph


def free_cublas_workspaces() -> None:
    """Free cuBLAS's workspaces, so that the memory around them can be returned.

    torch 2.11 keeps one for each stream, which pins the whole segment that it was cut from.
    """
    torch._C._cuda_clearCublasWorkspaces()


def drain_watchdog(handle: Any) -> None:
    """Wait until an NCCL group's watchdog has no finished collective left to poll.

    A poll that fails during a capture aborts the process. The backend "nccl2", which serves NCCL
    in torch 2.16, has no such wait.
    """
    if handle._get_backend(torch.device("cuda")).name() == "nccl":
        handle._wait_for_pending_works()


def abandon_capture(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    """End a CUDA graph's capture that has failed, and give its memory back.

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


# Attention on GPUs. These operators are called directly because the public `varlen_attn` has no
# dropout and no fp32. They take [b, s, heads, d], or [tokens, heads, d] with `bounds`, the offsets
# of the documents, none of which is longer than `longest`.

CAUSAL_MASK_TYPE = 1  # among the efficient kernel's kinds of mask


def prefers_cudnn(
    dtype: torch.dtype, length: int, key_size: int, value_size: int, documents: bool
) -> bool:
    """Whether torch would give cuDNN causal attention of these sizes, and its backward pass."""
    cudnn = SDPBackend.CUDNN_ATTENTION.value
    shape = (length, 1) if documents else (1, 1, length)
    with torch.enable_grad():
        key = torch.empty(*shape, key_size, dtype=dtype, device="cuda", requires_grad=True)
        value = torch.empty(*shape, value_size, dtype=dtype, device="cuda", requires_grad=True)
        if not documents:
            return torch._fused_sdp_choice(key, key, value, is_causal=True) == cudnn
        from torch.nn.attention import varlen  # which imports the compiler

        select_backend = getattr(varlen, "_select_backend", None)
        if select_backend is None:  # torch 2.11 always takes flash
            return False
        bounds = key.new_empty(2, dtype=torch.int32)
        return select_backend(key, key, value, bounds, bounds, length, [-1, 0]) == cudnn


def _flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bounds: Tensor | None,
    longest: int,
    rate: float,
    scale: float,
    window_left: int | None = None,
    window_right: int | None = None,
) -> Tensor:
    """Compute causal attention with FlashAttention, in a sliding window if one is given."""
    results = torch.ops.aten._flash_attention_forward(
        q,
        k,
        v,
        cum_seq_q=bounds,
        cum_seq_k=bounds,
        max_q=longest,
        max_k=longest,
        dropout_p=rate,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
        window_size_left=window_left,
        window_size_right=window_right,
    )
    return results[0]


def _efficient_attention(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor | None, longest: int, rate: float, scale: float
) -> Tensor:
    """Compute causal attention with the memory-efficient kernel. Documents get no dropout."""
    if bounds is not None:
        batch_of_one = _EfficientOnDocuments.apply(
            q[None], k[None], v[None], bounds, longest, scale
        )
        return batch_of_one[0]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    results = torch.ops.aten._scaled_dot_product_efficient_attention(
        q, k, v, None, compute_log_sumexp=True, dropout_p=rate, is_causal=True, scale=scale
    )
    return results[0].transpose(1, 2)


class _EfficientOnDocuments(torch.autograd.Function):
    """Memory-efficient attention on packed documents, with a backward pass that can be compiled.

    Before torch 2.16, the compiler fails on the operator's own derivative.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, longest: int, scale: float
    ) -> Tensor:
        y, log_sum_exp, *_ = torch.ops.aten._efficient_attention_forward(
            q,
            k,
            v,
            bias=None,
            cu_seqlens_q=bounds,
            cu_seqlens_k=bounds,
            max_seqlen_q=longest,
            max_seqlen_k=longest,
            dropout_p=0.0,
            custom_mask_type=CAUSAL_MASK_TYPE,
            compute_log_sumexp=True,
            scale=scale,
        )
        ctx.save_for_backward(q, k, v, y, log_sum_exp, bounds)
        ctx.longest = longest
        ctx.scale = scale
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients = _efficient_backward(grad, list(ctx.saved_tensors), ctx.longest, ctx.scale)
        return *gradients, None, None, None


@torch.library.custom_op("megatron_lite::efficient_attention_backward", mutates_args=())
def _efficient_backward(
    grad: Tensor, saved: list[Tensor], longest: int, scale: float
) -> list[Tensor]:
    """Compute the gradients of q, k and v for `_EfficientOnDocuments`, unseen by the compiler."""
    q, k, v, y, log_sum_exp, bounds = saved
    no_seed = torch.zeros((), dtype=torch.int64, device="cpu")
    grad_q, grad_k, grad_v, _ = torch.ops.aten._efficient_attention_backward(
        grad,
        q,
        k,
        v,
        bias=None,
        out=y,
        cu_seqlens_q=bounds,
        cu_seqlens_k=bounds,
        max_seqlen_q=longest,
        max_seqlen_k=longest,
        logsumexp=log_sum_exp,
        dropout_p=0.0,
        philox_seed=no_seed,
        philox_offset=no_seed,
        custom_mask_type=CAUSAL_MASK_TYPE,
        bias_requires_grad=False,
        scale=scale,
    )
    return [grad_q.contiguous(), grad_k.contiguous(), grad_v.contiguous()]


@_efficient_backward.register_fake
def _fake_efficient_backward(grad: Tensor, saved: list[Tensor], *rest: object) -> list[Tensor]:
    q, k, v, *_ = saved
    return [x.new_empty(x.shape) for x in (q, k, v)]


ATTENTION: dict[str, Callable[..., Tensor]] = {
    "flash": _flash_attention,
    "efficient": _efficient_attention,
}


# The same kernels with their two passes apart, for attention sinks.


class AttentionCall(NamedTuple):
    """The arguments of an attention kernel's two passes, in that kernel's own layout."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None  # the documents' bounds, or the blocked kernel's rules
    longest: int
    rate: float  # of dropout
    scale: float
    window: int  # the tokens that one sees, with itself; 0 for all


class AttentionPasses(NamedTuple):
    """An attention kernel's two passes, which autograd has not joined.

    Forward gives y [..., s, heads, d], its log-sum-exp [..., heads, s or more] and dropout's seeds.
    Backward takes y's gradient and those three, and gives the gradients of q, k and v.
    """

    forward: Callable[[AttentionCall], tuple[Tensor, Tensor, list[Tensor]]]
    backward: Callable[[AttentionCall, Tensor, Tensor, Tensor, list[Tensor]], Sequence[Tensor]]


def _flash_options(call: AttentionCall) -> dict[str, Any]:
    """The arguments that FlashAttention's two passes share."""
    options = {
        "cum_seq_q": call.mask,
        "cum_seq_k": call.mask,
        "max_q": call.longest,
        "max_k": call.longest,
        "dropout_p": call.rate,
        "is_causal": True,
        "scale": call.scale,
    }
    if call.window:
        options |= {"window_size_left": call.window - 1, "window_size_right": 0}
    return options


def _flash_forward(call: AttentionCall) -> tuple[Tensor, Tensor, list[Tensor]]:
    y, log_sum_exp, rng_state, unused, _ = torch.ops.aten._flash_attention_forward(
        call.q, call.k, call.v, return_debug_mask=False, **_flash_options(call)
    )
    return y, log_sum_exp, [rng_state, unused]


def _flash_backward(
    call: AttentionCall, grad: Tensor, y: Tensor, log_sum_exp: Tensor, seeds: list[Tensor]
) -> Sequence[Tensor]:
    rng_state, unused = seeds
    tensors = (grad.contiguous(), call.q, call.k, call.v, y.contiguous(), log_sum_exp)
    return torch.ops.aten._flash_attention_backward(
        *tensors, rng_state=rng_state, unused=unused, **_flash_options(call)
    )


def _swap_heads(*tensors: Tensor) -> list[Tensor]:
    """Go between [b, s, heads, d] and the [b, heads, s, d] of the two kernels below."""
    return [x.transpose(1, 2) for x in tensors]


def _efficient_forward_pass(call: AttentionCall) -> tuple[Tensor, Tensor, list[Tensor]]:
    q, k, v = _swap_heads(call.q, call.k, call.v)
    y, log_sum_exp, seed, offset = torch.ops.aten._scaled_dot_product_efficient_attention(
        q, k, v, None, True, dropout_p=call.rate, is_causal=True, scale=call.scale
    )
    return y.transpose(1, 2), log_sum_exp, [seed, offset]


def _efficient_backward_pass(
    call: AttentionCall, grad: Tensor, y: Tensor, log_sum_exp: Tensor, seeds: list[Tensor]
) -> Sequence[Tensor]:
    grad, q, k, v, y = _swap_heads(grad.contiguous(), call.q, call.k, call.v, y.contiguous())
    wanted = [True, True, True, False]  # no gradient of a bias
    gradients = torch.ops.aten._scaled_dot_product_efficient_attention_backward(
        grad, q, k, v, None, y, log_sum_exp, *seeds, call.rate, wanted, True, scale=call.scale
    )
    return _swap_heads(*gradients[:3])


def _cudnn_forward(call: AttentionCall) -> tuple[Tensor, Tensor, list[Tensor]]:
    q, k, v = _swap_heads(call.q, call.k, call.v)
    results = torch.ops.aten._scaled_dot_product_cudnn_attention(
        q, k, v, None, True, is_causal=True, scale=call.scale
    )
    y, log_sum_exp, *_, seed, offset, _ = results
    return y.transpose(1, 2), log_sum_exp.flatten(2), [seed, offset]


def _cudnn_backward(
    call: AttentionCall, grad: Tensor, y: Tensor, log_sum_exp: Tensor, seeds: list[Tensor]
) -> Sequence[Tensor]:
    # cuDNN needs the gradient to lie in memory as the output does.
    grad = torch.empty_like(y).copy_(grad)
    gradients = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
        *_swap_heads(grad, call.q, call.k, call.v, y),
        log_sum_exp.unsqueeze(3),
        *seeds,
        attn_bias=None,
        cum_seq_q=None,
        cum_seq_k=None,
        max_q=call.longest,
        max_k=call.longest,
        dropout_p=0.0,
        is_causal=True,
        scale=call.scale,
    )
    return _swap_heads(*gradients)


ATTENTION_PASSES = {
    "flash": AttentionPasses(_flash_forward, _flash_backward),
    "efficient": AttentionPasses(_efficient_forward_pass, _efficient_backward_pass),
    "cuDNN": AttentionPasses(_cudnn_forward, _cudnn_backward),
}
