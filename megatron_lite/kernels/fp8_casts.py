"""Casting the operands of a product to FP8, each scaled by its own current values.

A product sums over the inner dimension of both operands, and that must be the last one in memory.
So a tensor that takes part in two products is cast both as it is and transposed.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels.compiler import static_kernel

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
SIZE_MULTIPLE = 16  # of a GPU's operands
SMALLEST_TOP = 1e-12  # so that a tensor of zeros has a scale

# The elements that share a scale. The last two are DeepSeek-V3's: https://arxiv.org/abs/2412.19437
TENSOR, ROW, STRIP, SQUARE = "tensor", "row", "1 x 128", "128 x 128"
BLOCK = 128
SQUARES_MULTIPLE = 4  # cuBLAS wants this of the squares along the inner dimension


class Cast(NamedTuple):
    """A matrix, or a stack of them, in FP8. Zeros pad it to the sizes that a GPU takes."""

    values: Tensor  # [..., outer, inner]
    scales: (
        Tensor  # which restore the values: [..., outer tiles, inner tiles]; for STRIP, transposed
    )
    tile: str


class BothWays(NamedTuple):
    straight: Cast
    transposed: Cast


def quantize(x: Tensor, dtype: torch.dtype, tile: str) -> Cast:
    outer_multiple = BLOCK if tile == SQUARE else SIZE_MULTIPLE
    inner_multiple = BLOCK if tile in (STRIP, SQUARE) else SIZE_MULTIPLE
    x = F.pad(x.float(), (0, -x.shape[-1] % inner_multiple, 0, -x.shape[-2] % outer_multiple))
    if tile in (STRIP, SQUARE):
        return _quantize_blocks(x, dtype, tile)
    if tile == ROW:
        factors = power_of_two_factors(x.abs().amax(-1, keepdim=True), dtype)
    else:
        factors = _factors(x.abs().amax((-2, -1), keepdim=True), dtype)
    return Cast(rounded(x * factors, dtype), factors.reciprocal(), tile)


def _quantize_blocks(x: Tensor, dtype: torch.dtype, tile: str) -> Cast:
    height = BLOCK if tile == SQUARE else 1
    blocks = x.reshape(x.shape[0] // height, height, x.shape[1] // BLOCK, BLOCK)
    factors = power_of_two_factors(blocks.abs().amax((1, 3), keepdim=True), dtype)
    scales = factors.reciprocal()[:, 0, :, 0]
    if tile == SQUARE:
        scales = F.pad(scales, (0, -scales.shape[1] % SQUARES_MULTIPLE), value=1.0)
    else:
        scales = scales.T
    return Cast(rounded(blocks * factors, dtype).view(x.shape), scales.contiguous(), tile)


def _quantize_both_ways(x: Tensor, dtype: torch.dtype, tile: str) -> BothWays:
    straight = quantize(x, dtype, tile)
    if tile == TENSOR:
        return BothWays(straight, Cast(straight.values.mT.contiguous(), straight.scales, tile))
    return BothWays(straight, quantize(x.mT, dtype, tile))


def _factors(tops: Tensor, dtype: torch.dtype) -> Tensor:
    """What takes each largest magnitude to the largest value of `dtype`."""
    return (torch.finfo(dtype).max / tops.double().clamp(min=SMALLEST_TOP)).float()


def power_of_two_factors(tops: Tensor, dtype: torch.dtype) -> Tensor:
    """With these, a value rounds alike in each of its products."""
    return _factors(tops, dtype).log2().floor().exp2()


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    largest = torch.finfo(dtype).max
    return x.clamp(-largest, largest).to(dtype).contiguous()


cast = static_kernel(quantize)
cast_both_ways = static_kernel(_quantize_both_ways)


@static_kernel
def _cast_into(weight: Tensor, targets: list[Tensor], tile: str) -> None:
    straight, transposed = _quantize_both_ways(weight, E4M3, tile)
    sources = straight.values, straight.scales, transposed.values, transposed.scales
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def _empty_casts(weight: Tensor, tile: str) -> BothWays:
    def like(shapes: Cast) -> Cast:
        values = torch.empty_like(shapes.values, device=weight.device)
        return Cast(values, torch.empty_like(shapes.scales, device=weight.device), tile)

    straight, transposed = _quantize_both_ways(torch.empty(weight.shape, device="meta"), E4M3, tile)
    return BothWays(like(straight), like(transposed))


class WeightCasts:
    """A model's weights in FP8, cast by a step's first microbatch and kept for the others.

    The casts never move, so that CUDA graphs can write and read them.
    """

    def __init__(self) -> None:
        # By the weight's address, since a compiled graph hands an operator nothing but the tensor.
        self._casts: dict[int, BothWays] = {}
        self._stale: set[int] = set()

    def mark_stale(self) -> None:
        self._stale = set(self._casts)

    def of(self, weight: Tensor, tile: str) -> BothWays:
        address = weight.data_ptr()
        if address not in self._casts:
            self._casts[address] = _empty_casts(weight, tile)
            self._stale.add(address)
        if address in self._stale:
            self._stale.remove(address)
            targets = [x for each in self._casts[address] for x in (each.values, each.scales)]
            _cast_into(weight, targets, tile)
        return self._casts[address]


_in_use: WeightCasts | None = None  # global, since a GPU's backward pass runs on another thread


@contextlib.contextmanager
def reusing(casts: WeightCasts | None) -> Iterator[None]:
    """Around passes during which no weight changes."""
    global _in_use
    _in_use = casts
    try:
        yield
    finally:
        _in_use = None


def cast_weight(weight: Tensor, tile: str, *, transposed: bool = False) -> Cast:
    if _in_use is None:
        return cast(weight.mT if transposed else weight, E4M3, tile)
    both = _in_use.of(weight, tile)
    return both.transposed if transposed else both.straight
