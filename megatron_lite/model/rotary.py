"""Rotary positions, with Llama 3's scaling."""

import math

import torch
from torch import Tensor

from megatron_lite.flags.model import Architecture

LLAMA3_LOW, LLAMA3_HIGH, LLAMA3_CONTEXT = 1.0, 4.0, 8192


def frequencies(architecture: Architecture) -> Tensor:
    """Radians per position, for each pair of dimensions."""
    size = architecture.rotary_size
    plain = 1 / architecture.rotary_base ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
    if not architecture.use_rope_scaling:
        return plain
    turns = LLAMA3_CONTEXT * plain / (2 * math.pi)  # within the original context
    unscaled = ((turns - LLAMA3_LOW) / (LLAMA3_HIGH - LLAMA3_LOW)).clamp(0, 1)
    return unscaled * plain + (1 - unscaled) * plain / architecture.rope_scaling_factor


def rotations(frequencies: Tensor, start: int, length: int) -> Tensor:
    """[2, s, 1, 1, pairs]: the cosines, then the sines."""
    positions = torch.arange(start, start + length, device=frequencies.device)
    angles = positions.view(-1, 1, 1, 1) * frequencies
    return torch.stack([angles.cos(), angles.sin()])


def rotate(x: Tensor, rotations: Tensor, interleaved: bool) -> Tensor:
    """x: [s, b, heads, d]. Dimensions past the rotated ones pass through."""
    cos, sin = rotations[0], rotations[1]
    size, axis = 2 * cos.shape[-1], -1 if interleaved else -2
    a, b = x[..., :size].unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2).to(x.dtype)
    return turned if size == x.shape[-1] else torch.cat([turned, x[..., size:]], -1)
