"""Rotary positions, with Llama 3's scaling or YaRN."""

import math

import torch
from torch import Tensor

from megatron_lite.flags.model import Architecture

LLAMA3_LOW, LLAMA3_HIGH, LLAMA3_CONTEXT = 1.0, 4.0, 8192
YARN_FAST, YARN_SLOW, YARN_CONTEXT = 32, 1, 4096  # turns within the original context, and that


def frequencies(architecture: Architecture) -> Tensor:
    """Radians per position, for each pair of dimensions."""
    size = architecture.rotary_size
    plain = 1 / architecture.rotary_base ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
    if _is_yarn(architecture):
        per_pair = 2 * math.log(max(architecture.rotary_base, 1.001)) / size
        fast, slow = (
            math.log(YARN_CONTEXT / math.tau / n) / per_pair for n in (YARN_FAST, YARN_SLOW)
        )
        low, high = math.floor(fast), min(math.ceil(slow), size - 1)
        scaled = ((torch.arange(len(plain)) - low) / (high - low or 0.001)).clamp(0, 1)
        return (1 - scaled) * plain + scaled * plain / architecture.rotary_scaling_factor
    if not architecture.use_rope_scaling:
        return plain
    turns = LLAMA3_CONTEXT * plain / (2 * math.pi)  # within the original context
    unscaled = ((turns - LLAMA3_LOW) / (LLAMA3_HIGH - LLAMA3_LOW)).clamp(0, 1)
    return unscaled * plain + (1 - unscaled) * plain / architecture.rope_scaling_factor


def _is_yarn(architecture: Architecture) -> bool:
    return architecture.rotary_scaling_factor > 1 and architecture.rope_type != "rope"


def rotations(architecture: Architecture, frequencies: Tensor, start: int, length: int) -> Tensor:
    """[2, s, 1, 1, pairs]: the cosines, then the sines."""
    positions = torch.arange(start, start + length, device=frequencies.device)
    angles = positions.view(-1, 1, 1, 1) * frequencies
    turns, gain = torch.stack([angles.cos(), angles.sin()]), architecture.yarn_gain
    if _is_yarn(architecture):
        turns *= gain(architecture.mscale) / gain(architecture.mscale_all_dim)
    return turns


def rotate(x: Tensor, rotations: Tensor, interleaved: bool) -> Tensor:
    """x: [s, b, heads, d]. Dimensions past the rotated ones pass through."""
    cos, sin = rotations[0], rotations[1]
    size, axis = 2 * cos.shape[-1], -1 if interleaved else -2
    a, b = x[..., :size].unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2).to(x.dtype)
    return turned if size == x.shape[-1] else torch.cat([turned, x[..., size:]], -1)
