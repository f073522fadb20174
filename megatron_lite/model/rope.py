"""Rotary positions, stretched linearly, by Llama 3's rule or by YaRN."""

import math

import torch
from torch import Tensor

from megatron_lite.arguments.flags.model import Architecture

LLAMA3_LOW, LLAMA3_HIGH, LLAMA3_CONTEXT = 1.0, 4.0, 8192


def frequencies(architecture: Architecture) -> Tensor:
    """[kinds, pairs]: radians per position. A second kind is for the layers with the window."""
    size = architecture.rotary_size
    bases = architecture.rotary_base, architecture.window_rotary_base
    exponents = torch.arange(0, size, 2, dtype=torch.float32) / size
    plain, *of_windows = (1 / base**exponents for base in bases if base)
    return torch.stack([_stretched(architecture, plain), *of_windows])


def _stretched(architecture: Architecture, plain: Tensor) -> Tensor:
    if architecture.is_yarn:
        size, context = 2 * len(plain), architecture.yarn_original_max_position_embeddings
        per_pair = 2 * math.log(max(architecture.rotary_base, 1.001)) / size
        low, high = (
            math.log(context / math.tau / turns) / per_pair
            for turns in (architecture.yarn_beta_fast, architecture.yarn_beta_slow)
        )
        if architecture.yarn_correction_range_round_to_int:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, size - 1)
        scaled = ((torch.arange(len(plain)) - low) / (high - low or 0.001)).clamp(0, 1)
        return (1 - scaled) * plain + scaled * plain / architecture.rotary_scaling_factor
    if architecture.use_rope_scaling:
        turns = LLAMA3_CONTEXT * plain / (2 * math.pi)  # within the original context
        unscaled = ((turns - LLAMA3_LOW) / (LLAMA3_HIGH - LLAMA3_LOW)).clamp(0, 1)
        plain = unscaled * plain + (1 - unscaled) * plain / architecture.rope_scaling_factor
    return plain / architecture.rotary_seq_len_interpolation_factor


def rotations(
    architecture: Architecture, frequencies: Tensor, start: int, length: int
) -> list[Tensor]:
    """For each kind, [2, s, 1, 1, pairs]: the cosines, then the sines."""
    positions = torch.arange(start, start + length, device=frequencies.device).view(-1, 1, 1, 1)
    angles, gain = (positions * kind for kind in frequencies), architecture.yarn_gain
    turns = [torch.stack([each.cos(), each.sin()]) for each in angles]
    if architecture.is_yarn:
        turns[0] *= gain(architecture.mscale) / gain(architecture.mscale_all_dim)
    return turns


def rotate(x: Tensor, rotations: Tensor, interleaved: bool) -> Tensor:
    """x: [s, b, heads, d]. Dimensions past the rotated ones pass through."""
    cos, sin = rotations[0], rotations[1]
    size, axis = 2 * cos.shape[-1], -1 if interleaved else -2
    a, b = x[..., :size].unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2).to(x.dtype)
    return turned if size == x.shape[-1] else torch.cat([turned, x[..., size:]], -1)
