"""flash-linear-attention's Triton kernels for both recurrences, from the extra `fla`.

They serve GPUs in bf16 and fp16, once they have matched our chunked form on a sample.

A document's start reaches them as a decay to zero. Their `cu_seqlens` would make the host wait for
the device, and could not be captured in a CUDA graph with its backward pass. No value crosses such
a start, but the rounding error of the log-decays' gradient may, within a chunk.
"""

import functools
import importlib.util

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels.recurrent import spans
from megatron_lite.kernels.recurrent.decay import RESET
from megatron_lite.kernels.recurrent.inputs import Inputs, for_each_head, sum_over_group
from megatron_lite.messages import first_line, warn_of_this_rank

DEVICE_TYPE = "cuda"
SAMPLE_LENGTH = 200  # three of their chunks, and a part of a fourth
SAMPLE_STARTS = (37, 38, 128)
SAMPLE_TOLERANCE = 0.03  # for a tensor's error over its norm; matmuls in bf16 give about 0.01


def takes(inputs: Inputs) -> bool:
    """Whether these kernels are installed, and should compute this recurrence."""
    v = inputs.v
    # They would multiply fp32 in TF32, and they choose among their versions by timing them.
    if v.dtype == torch.float32 or torch.are_deterministic_algorithms_enabled():
        return False
    if v.device.type != DEVICE_TYPE:
        return False
    return _works(v.device, v.dtype, inputs.k.shape[3], v.shape[3], inputs.beta is not None)


def forward(inputs: Inputs, state: Tensor) -> tuple[Tensor, Tensor]:
    """Compute y and the final state."""
    y, final_state = _call(_in_their_layout(inputs), state)
    return y.transpose(0, 1).contiguous(), final_state


def backward(grad_y: Tensor, inputs: Inputs, state: Tensor) -> Inputs:
    """Compute the gradients of the inputs.

    Their backward kernels are public only through autograd, so the forward pass runs again.
    """
    with _with_autograd():
        leaves = _in_their_layout(inputs).map(Tensor.requires_grad_)
        y, _ = _call(leaves, state)
        their_grads = torch.autograd.grad(y, leaves.tensors(), grad_y.transpose(0, 1))
    grads = (
        sum_over_group(grad, x.shape[2]).transpose(0, 1).contiguous()
        for grad, x in zip(their_grads, inputs.tensors(), strict=True)
    )
    return Inputs(*grads)


def _with_autograd() -> torch.inference_mode:
    """A context with autograd on, even in inference mode and inside a compiled graph's operator."""
    return torch.inference_mode(False)


def _in_their_layout(inputs: Inputs) -> Inputs:
    """Put the batch before the sequence. For linear attention, give each head its own q and k."""
    if inputs.beta is None:
        heads = inputs.v.shape[2]
        inputs = inputs.map(lambda x: for_each_head(x, heads))
    return inputs.map(lambda x: x.transpose(0, 1).contiguous().detach())


def _call(inputs: Inputs, state: Tensor) -> tuple[Tensor, Tensor]:
    """Run the kernel of the inputs' rule."""
    options = {"scale": 1.0, "initial_state": state, "output_final_state": True}
    if inputs.beta is None:
        from fla.ops.simple_gla import chunk_simple_gla

        return chunk_simple_gla(*inputs.tensors(), **options)
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return chunk_gated_delta_rule(*inputs.tensors(), **options)


@functools.cache
def _works(device: torch.device, dtype: torch.dtype, dk: int, dv: int, has_beta: bool) -> bool:
    """Try the kernels on a sample. If they are installed but fail it, say so and return False."""
    if importlib.util.find_spec("fla") is None:
        return False
    try:
        with _with_autograd():
            inputs, state = _sample(device, dtype, dk, dv)
            if not has_beta:
                inputs = inputs._replace(beta=None)
            _compare(inputs, state)
    except Exception as error:  # a package at odds with its dependencies can raise anything
        warn_of_this_rank(
            "running without flash-linear-attention, which is slower: %s", first_line(error)
        )
        return False
    return True


def _sample(device: torch.device, dtype: torch.dtype, dk: int, dv: int) -> tuple[Inputs, Tensor]:
    """Draw inputs with groups and documents, and a state, without using the run's generators."""
    generator = torch.Generator().manual_seed(0)
    normal = functools.partial(torch.randn, generator=generator, device="cpu")
    b = 2
    groups = 2
    heads = 4
    q, k = F.normalize(normal(2, SAMPLE_LENGTH, b, groups, dk), dim=-1).to(dtype)
    v = normal(SAMPLE_LENGTH, b, heads, dv).to(dtype)
    log_decay = -0.05 * normal(SAMPLE_LENGTH, b, heads).abs()
    log_decay[list(SAMPLE_STARTS), 0] = RESET
    beta = 2 * normal(SAMPLE_LENGTH, b, heads).sigmoid()
    inputs = Inputs(q, k, v, log_decay, beta).map(lambda x: x.to(device))
    return inputs, normal(b, heads, dk, dv).to(device)


def _compare(inputs: Inputs, state: Tensor) -> None:
    """Raise an error unless their results and gradients are those of our chunked form."""
    grad_y = inputs.v.flip(0)
    y, final_state, checkpoints = spans.forward(inputs, state)
    ours = [y, final_state, *spans.backward(grad_y, inputs, checkpoints).tensors()]
    theirs = [*forward(inputs, state), *backward(grad_y, inputs, state).tensors()]
    names = ["output", "final state", *(f"gradient of {name}" for name in Inputs._fields)]
    for name, expected, actual in zip(names, ours, theirs, strict=False):
        if actual.shape != expected.shape or actual.dtype != expected.dtype:
            raise ValueError(f"its {name} has another shape or type than ours")
        error = (actual.float() - expected.float()).norm() / expected.float().norm()
        if not error <= SAMPLE_TOLERANCE:  # NaN fails too
            raise ValueError(f"its {name} differs from ours on a sample, by {error.item():.0%}")
