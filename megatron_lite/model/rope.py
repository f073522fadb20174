"""Rotary position embeddings (RoPE), and three ways to scale them to a longer context.

Su et al., "RoFormer" (2021), https://arxiv.org/abs/2104.09864
"""

import math

import torch
from torch import Tensor

from megatron_lite.config.model import RopeSpec, YarnSpec, yarn_gain

# Llama 3 stretches a wave in full if it has fewer turns than the first in its original context,
# and not at all if it has more than the second.
LLAMA3_FEW_TURNS = 1.0
LLAMA3_MANY_TURNS = 4.0
LLAMA3_CONTEXT = 8192


def apply_rope(x: Tensor, cos_sin: Tensor, interleaved: bool) -> Tensor:
    """Rotate pairs of the first dimensions of x [s, b, heads, d]. The others pass through."""
    cos = cos_sin[0]
    sin = cos_sin[1]
    size = 2 * cos.shape[-1]
    if interleaved:  # dimension 2i pairs with 2i + 1
        pairs = x[..., :size].unflatten(-1, (-1, 2))
        axis = -1
    else:  # dimension i pairs with i + size / 2
        pairs = x[..., :size].unflatten(-1, (2, -1))
        axis = -2
    a, b = pairs.unbind(axis)
    rotated = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2).to(x.dtype)
    if size == x.shape[-1]:
        return rotated
    return torch.cat([rotated, x[..., size:]], -1)


def cos_and_sin(rope: RopeSpec, frequencies: Tensor, positions: Tensor) -> Tensor:
    """The cosines and sines for positions [s, b or 1], as [2, s, b or 1, 1, pairs]."""
    angles = positions[:, :, None, None] * frequencies
    cos_sin = torch.stack([angles.cos(), angles.sin()])
    if rope.yarn:
        yarn = rope.yarn
        cos_sin *= yarn_gain(yarn.factor, yarn.mscale) / yarn_gain(yarn.factor, yarn.mscale_all_dim)
    return cos_sin


def frequencies_of(rope: RopeSpec, size: int) -> Tensor:
    """The angle by which each pair of `size` dimensions turns from one position to the next."""
    exponents = torch.arange(0, size, 2, dtype=torch.float32) / size
    frequencies = 1 / rope.base**exponents
    if rope.yarn:
        return _scaled_by_yarn(frequencies, rope.base, rope.yarn)
    if rope.llama3_factor:
        frequencies = _scaled_by_llama3(frequencies, rope.llama3_factor)
    return frequencies / rope.linear_factor


def _scaled_by_yarn(frequencies: Tensor, base: float, yarn: YarnSpec) -> Tensor:
    """Slow the long waves by YaRN's factor, keep the short ones, and blend those between.

    Peng et al., "YaRN" (2023), https://arxiv.org/abs/2309.00071
    """
    size = 2 * len(frequencies)
    log_step = 2 * math.log(max(base, 1.001)) / size  # from one pair's wavelength to the next

    def pair_with(turns: float) -> float:
        return math.log(yarn.original_context / math.tau / turns) / log_step

    first = pair_with(yarn.beta_fast)
    last = pair_with(yarn.beta_slow)
    if yarn.rounds_ramp:
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, size - 1)
    ramp_length = (last - first) or 0.001
    slowed = ((torch.arange(len(frequencies)) - first) / ramp_length).clamp(0, 1)
    return (1 - slowed) * frequencies + slowed * frequencies / yarn.factor


def _scaled_by_llama3(frequencies: Tensor, factor: float) -> Tensor:
    """Slow the long waves by Llama 3's rule, which blends by a wave's count of turns."""
    turns = LLAMA3_CONTEXT * frequencies / (2 * math.pi)
    kept = ((turns - LLAMA3_FEW_TURNS) / (LLAMA3_MANY_TURNS - LLAMA3_FEW_TURNS)).clamp(0, 1)
    return kept * frequencies + (1 - kept) * frequencies / factor
