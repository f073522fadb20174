"""The recurrences of Gated DeltaNet and Mamba-2, in which each head keeps a state S [dk, dv].

For each token, S first decays by the factor exp(log_decay). Then the token writes to it, and the
output is y = q @ S. The two rules differ only in what is written:

    linear attention   S += outer(k, v)                    https://arxiv.org/abs/2405.21060
    the delta rule     S += outer(k, beta * (v - k @ S))   https://arxiv.org/abs/2412.06464

`passes.py` has the operators. They run our chunked form, whose arithmetic is in `chunks.py` and
whose loop is in `spans.py`. On GPUs they run the kernels of `flash_linear.py` where they can.
"""

import torch
from torch import Tensor

from megatron_lite.kernels.recurrent.decay import RESET
from megatron_lite.kernels.recurrent.inputs import Inputs, for_each_head
from megatron_lite.kernels.recurrent.passes import recurrence


def gated_delta_rule(
    q: Tensor,  # [s, b, groups, dk]; neighbouring heads share a group
    k: Tensor,  # [s, b, groups, dk], each of norm at most 1
    v: Tensor,  # [s, b, heads, dv]
    log_decay: Tensor,  # [s, b, heads], fp32, at most 0
    beta: Tensor,  # [s, b, heads], fp32, from 0 to 2
    *,
    starts: Tensor | None = None,  # [s, b]: true at the first token of a document
    state: Tensor | None = None,  # [b, heads, dk, dv], fp32: what earlier tokens left
) -> tuple[Tensor, Tensor]:
    """Run Gated DeltaNet's recurrence. Returns y [s, b, heads, dv] and the final state.

    The state is zero before each document. No gradient passes through either state.
    """
    return _run(Inputs(q, k, v, log_decay, beta), starts, state)


def gated_linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    *,
    starts: Tensor | None = None,
    state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Run Mamba-2's recurrence (SSD), in whose notation q is C, k is B, and v is dt * x.

    The arguments and results are those of `gated_delta_rule`, but keys may have any norm.
    """
    return _run(Inputs(q, k, v, log_decay, None), starts, state)


def _run(inputs: Inputs, starts: Tensor | None, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """Run either rule, with each document's start expressed as a decay to zero."""
    _require_matching_shapes(inputs, starts, state)
    log_decay = inputs.log_decay.clamp(min=RESET)
    if starts is not None:
        log_decay = log_decay.masked_fill(starts.unsqueeze(2), RESET)
    inputs = inputs._replace(log_decay=log_decay)
    if state is None:
        state = inputs.v.new_zeros(inputs.state_shape(), dtype=torch.float32)
    if len(inputs.v) == 1:
        return _one_token(inputs, state.detach())
    return recurrence(*inputs, state.detach().contiguous())


def _one_token(inputs: Inputs, state: Tensor) -> tuple[Tensor, Tensor]:
    """Take a single step of the recurrence, as generation does."""
    heads = inputs.v.shape[2]
    # Row vectors: [b, heads, 1, d].
    q, k, v = (
        for_each_head(x, heads)[0].unsqueeze(2).float() for x in (inputs.q, inputs.k, inputs.v)
    )
    state = state * inputs.log_decay[0, :, :, None, None].exp()
    if inputs.beta is not None:
        v = inputs.beta[0, :, :, None, None] * (v - k @ state)
    state = state.addcmul(k.mT, v)
    y = (q @ state).squeeze(2).unsqueeze(0)
    return y.to(inputs.v.dtype), state.detach()


def _require_matching_shapes(inputs: Inputs, starts: Tensor | None, state: Tensor | None) -> None:
    """Refuse tensors that do not fit each other, which a kernel might broadcast or read past."""
    s, b, heads, _ = inputs.v.shape
    groups, dk = inputs.k.shape[2:]
    if heads % groups:
        raise ValueError(f"a recurrence got {heads} heads in {groups} groups; give equal groups")
    wanted_shapes = (
        ("q", inputs.q, (s, b, groups, dk)),
        ("k", inputs.k, (s, b, groups, dk)),
        ("log_decay", inputs.log_decay, (s, b, heads)),
        ("beta", inputs.beta, (s, b, heads)),
        ("starts", starts, (s, b)),
        ("state", state, inputs.state_shape()),
    )
    for name, tensor, shape in wanted_shapes:
        if tensor is not None and tensor.shape != shape:
            raise ValueError(
                f"a recurrence got {name} of shape {tuple(tensor.shape)} with values "
                f"{tuple(inputs.v.shape)}; give {shape}"
            )
