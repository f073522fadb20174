"""The chunked form of a recurrence over a whole sequence, taken one span of chunks at a time.

So the temporaries do not grow with the sequence. The forward pass keeps only the state that enters
each span, and the backward pass computes the rest again from that checkpoint.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels.recurrent.chunks import DeltaRuleChunks, LinearAttentionChunks
from megatron_lite.kernels.recurrent.decay import Segments
from megatron_lite.kernels.recurrent.inputs import Inputs, sum_over_group


class Sizes(NamedTuple):
    """The tokens in a chunk, and in a span of chunks."""

    chunk: int
    span: int


CPU_SIZES = Sizes(chunk=32, span=512)
GPU_SIZES = Sizes(chunk=64, span=1024)


def sizes_for(x: Tensor) -> Sizes:
    """The sizes that suit a tensor's device."""
    return CPU_SIZES if x.is_cpu else GPU_SIZES


def empty_checkpoints(v: Tensor, state: Tensor) -> Tensor:
    """Allocate the state that enters each span: [spans, b, heads, dk, dv]."""
    span = sizes_for(v).span
    return state.new_empty((v.shape[0] + span - 1) // span, *state.shape)


def forward(inputs: Inputs, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Compute y, the final state, and the checkpoints for `backward`."""
    y = inputs.v.new_empty(inputs.v.shape)
    checkpoints = empty_checkpoints(y, state)
    segments = Segments(sizes_for(y).chunk, y.device)
    state = state.flatten(0, 1)
    for tokens, checkpoint in zip(_spans(y), checkpoints, strict=True):
        checkpoint.flatten(0, 1).copy_(state)
        chunks = _chunks_of(inputs, tokens, segments)
        state = chunks.scan(state)
        _from_chunks(chunks.output(), y[tokens], y.shape[2])
        del chunks  # before the next span's are made
    return y, state.view(inputs.state_shape()), checkpoints


def backward(grad_y: Tensor, inputs: Inputs, checkpoints: Tensor) -> Inputs:
    """Compute the gradients of the inputs."""
    heads = grad_y.shape[2]
    grads = inputs.map(lambda x: x.new_empty(x.shape))
    segments = Segments(sizes_for(grad_y).chunk, grad_y.device)
    grad_state = checkpoints.new_zeros(checkpoints.shape[1:]).flatten(0, 1)
    for tokens, checkpoint in reversed(list(zip(_spans(grad_y), checkpoints, strict=True))):
        chunks = _chunks_of(inputs, tokens, segments)
        chunks.scan(checkpoint.flatten(0, 1))
        span_grads, grad_state = chunks.backward(_to_chunks(grad_y[tokens], heads), grad_state)
        for span_grad, grad in zip(span_grads.tensors(), grads.tensors(), strict=True):
            _from_chunks(span_grad, grad[tokens], heads)
        del chunks, span_grads  # before the next span's are made
    return grads


def backward_workspace(inputs: Inputs) -> int:
    """Estimate the bytes of the temporaries in `backward`, which exceed those in `forward`."""
    b, heads, dk, dv = inputs.state_shape()
    chunk, span = sizes_for(inputs.v)
    chunks = b * heads * math.ceil(min(len(inputs.v), span) / chunk)
    # A chunk's matrices with the shapes of K, V, Q K^T and the state.
    elements = chunk * (6 * dk + 3 * dv + 4 * chunk) + 3 * dk * dv
    if inputs.beta is not None:
        elements += chunk * (3 * dk + 2 * dv + 3 * chunk)
    return chunks * elements * torch.float32.itemsize


def _spans(x: Tensor) -> list[slice]:
    span = sizes_for(x).span
    return [slice(first, first + span) for first in range(0, len(x), span)]


def _chunks_of(inputs: Inputs, tokens: slice, segments: Segments) -> LinearAttentionChunks:
    """Prepare the chunks of one span, for the rule that the inputs belong to."""
    _, b, heads, _ = inputs.v.shape
    chunked = inputs.map(lambda x: _to_chunks(x[tokens], heads))
    if inputs.beta is None:
        return LinearAttentionChunks(chunked, b * heads, segments)
    return DeltaRuleChunks(chunked, b * heads, segments)


def _to_chunks(x: Tensor, heads: int) -> Tensor:
    """Copy [tokens, b, groups or heads, d] to fp32 [chunks * b * heads, C, d]. d may be absent.

    Zeros fill the last chunk. Such tokens neither decay the state nor write to it.
    """
    size = sizes_for(x).chunk
    tokens, b, groups = x.shape[:3]
    x = x.reshape(tokens, b, groups, 1, -1)
    if tokens % size:
        x = F.pad(x, (0, 0, 0, 0, 0, 0, 0, 0, 0, -tokens % size))
    by_chunk = x.unflatten(0, (-1, size)).movedim(1, 4)  # [chunks, b, groups, 1, C, d]
    by_head = by_chunk.expand(-1, -1, -1, heads // groups, -1, -1)
    return x.new_empty(by_head.shape, dtype=torch.float32).copy_(by_head).flatten(0, 3)


def _from_chunks(chunked: Tensor, out: Tensor, heads: int) -> None:
    """Undo `_to_chunks` into a contiguous `out`, adding up the heads that share a group."""
    tokens, b, groups = out.shape[:3]
    by_group = sum_over_group(chunked.unflatten(0, (-1, b, heads)), groups)
    by_token = by_group.movedim(3, 1)  # [chunks, C, b, groups, d]
    if tokens % by_token.shape[1]:
        by_token = by_token.flatten(0, 1)[:tokens]
    out.view(by_token.shape).copy_(by_token)
