"""Casting a matmul's operands to FP8, each scaled by its own current absolute maximum (amax).

A matmul sums over the inner dimension of both operands, and FP8 kernels need that to be the last
one in memory. So a tensor that takes part in two matmuls is cast both as it is and transposed.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels.compiler import static_kernel

E4M3 = torch.float8_e4m3fn
E5M2 = torch.float8_e5m2
SIZE_MULTIPLE = 16  # of both dimensions of a GPU's operands
MIN_AMAX = 1e-12  # so that a tensor of zeros has a scale

# A tile is the elements that share a scale. Strips, for activations, and squares, for weights, are
# from the "DeepSeek-V3 Technical Report", section 3.3.2, https://arxiv.org/abs/2412.19437
TENSOR = "tensor"
ROW = "row"
STRIP = "1 x 128"
SQUARE = "128 x 128"
BLOCK = 128
SQUARES_MULTIPLE = 4  # cuBLAS needs this of the number of squares along the inner dimension


class Cast(NamedTuple):
    """A matrix, or a stack of them, in FP8 with its scales, padded with zeros to a GPU's sizes."""

    values: Tensor  # [..., outer, inner]
    # Multiplying by these restores the values: [..., outer tiles, inner tiles]. For STRIP they are
    # stored transposed, as cuBLAS takes them.
    scales: Tensor
    tile: str


class BothWays(NamedTuple):
    """The FP8 casts of a matrix and of its transpose."""

    straight: Cast
    transposed: Cast


def quantize(x: Tensor, dtype: torch.dtype, tile: str) -> Cast:
    """Pad a matrix, scale each of its tiles to the range of the FP8 `dtype`, and round it."""
    is_blockwise = tile in (STRIP, SQUARE)
    outer_multiple = BLOCK if tile == SQUARE else SIZE_MULTIPLE
    inner_multiple = BLOCK if is_blockwise else SIZE_MULTIPLE
    x = F.pad(x.float(), (0, -x.shape[-1] % inner_multiple, 0, -x.shape[-2] % outer_multiple))
    if is_blockwise:
        return _quantize_blocks(x, dtype, tile)
    if tile == ROW:
        factors = power_of_two_factors(x.abs().amax(-1, keepdim=True), dtype)
    else:
        factors = _factors(x.abs().amax((-2, -1), keepdim=True), dtype)
    return Cast(round_to_fp8(x * factors, dtype), factors.reciprocal(), tile)


def _quantize_blocks(x: Tensor, dtype: torch.dtype, tile: str) -> Cast:
    """Quantize a padded fp32 matrix with a scale for each strip or each square."""
    height = BLOCK if tile == SQUARE else 1
    blocks = x.reshape(x.shape[0] // height, height, x.shape[1] // BLOCK, BLOCK)
    factors = power_of_two_factors(blocks.abs().amax((1, 3), keepdim=True), dtype)
    scales = factors.reciprocal()[:, 0, :, 0]
    if tile == SQUARE:
        scales = F.pad(scales, (0, -scales.shape[1] % SQUARES_MULTIPLE), value=1.0)
    else:
        scales = scales.T
    values = round_to_fp8(blocks * factors, dtype).view(x.shape)
    return Cast(values, scales.contiguous(), tile)


def _quantize_both_ways(x: Tensor, dtype: torch.dtype, tile: str) -> BothWays:
    """Quantize a matrix and its transpose."""
    straight = quantize(x, dtype, tile)
    if tile == TENSOR:  # with a single scale, the values are the same both ways
        transposed = Cast(straight.values.mT.contiguous(), straight.scales, tile)
    else:
        transposed = quantize(x.mT, dtype, tile)
    return BothWays(straight, transposed)


def _factors(amax: Tensor, dtype: torch.dtype) -> Tensor:
    """The factors that take each amax to the largest value of `dtype`."""
    return (torch.finfo(dtype).max / amax.double().clamp(min=MIN_AMAX)).float()


def power_of_two_factors(amax: Tensor, dtype: torch.dtype) -> Tensor:
    """The largest powers of two by which each amax can be multiplied and still fit in `dtype`.

    These change only exponents, so a value rounds alike in each of the matmuls that use it.
    """
    return _factors(amax, dtype).log2().floor().exp2()


def round_to_fp8(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Round scaled values to the FP8 `dtype`, saturating at its largest value."""
    largest = torch.finfo(dtype).max
    return x.clamp(-largest, largest).to(dtype).contiguous()


# The same functions, compiled on GPUs.
cast = static_kernel(quantize)
cast_both_ways = static_kernel(_quantize_both_ways)


class WeightCasts:
    """A cache of a model's weights in FP8, filled by a step's first microbatch for the others.

    The casts never move in memory, so that CUDA graphs can write and read them.
    """

    def __init__(self) -> None:
        # By the weight's address, since a compiled graph hands an operator nothing but the tensor.
        self._casts: dict[int, BothWays] = {}
        self._stale: set[int] = set()

    def mark_stale(self) -> None:
        """Note that the weights have changed, so that each is cast again when it is next used."""
        self._stale = set(self._casts)

    def of(self, weight: Tensor, tile: str) -> BothWays:
        """Return a weight's casts, bringing them up to date if they are stale."""
        address = weight.data_ptr()
        if address not in self._casts:
            self._casts[address] = _empty_casts(weight, tile)
            self._stale.add(address)
        casts = self._casts[address]
        if address in self._stale:
            self._stale.remove(address)
            _cast_into(weight, _tensors_of(casts), tile)
        return casts


def _tensors_of(casts: BothWays) -> list[Tensor]:
    straight, transposed = casts
    return [straight.values, straight.scales, transposed.values, transposed.scales]


@static_kernel
def _cast_into(weight: Tensor, targets: list[Tensor], tile: str) -> None:
    """Cast a weight both ways, into the tensors of its earlier casts."""
    sources = _tensors_of(_quantize_both_ways(weight, E4M3, tile))
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def _empty_casts(weight: Tensor, tile: str) -> BothWays:
    """Allocate room for a weight's casts. Casting on the meta device gives their shapes."""

    def allocate(meta: Cast) -> Cast:
        values = torch.empty_like(meta.values, device=weight.device)
        scales = torch.empty_like(meta.scales, device=weight.device)
        return Cast(values, scales, tile)

    meta = _quantize_both_ways(torch.empty(weight.shape, device="meta"), E4M3, tile)
    return BothWays(allocate(meta.straight), allocate(meta.transposed))


@dataclass(slots=True)
class _ActiveCache:
    """The cache of FP8 weights that belongs to the model whose passes are running, if any.

    There is one for the process. Weights are cast inside opaque operators, which cannot be handed
    an object, and on a GPU also on autograd's thread, which a context variable would not reach.
    """

    casts: WeightCasts | None = None


_ACTIVE = _ActiveCache()


@contextlib.contextmanager
def reusing(casts: WeightCasts | None) -> Iterator[None]:
    """Let FP8 layers take their weights from this cache. No weight may change meanwhile."""
    _ACTIVE.casts = casts
    try:
        yield
    finally:
        _ACTIVE.casts = None


def cast_weight(weight: Tensor, tile: str, *, transposed: bool = False) -> Cast:
    """Cast a weight or its transpose to e4m3, or take that from the cache that is in use."""
    if _ACTIVE.casts is None:
        return cast(weight.mT if transposed else weight, E4M3, tile)
    casts = _ACTIVE.casts.of(weight, tile)
    return casts.transposed if transposed else casts.straight
