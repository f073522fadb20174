"""The experts' three products in FP8, each as one grouped product.

torch's kernel takes only e4m3 with a scale for each row, so experts have those under every recipe.
Without that kernel, the same casts are multiplied an expert at a time.
"""

from functools import cache
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels import fp8
from megatron_lite.kernels.compiler import static_kernel
from megatron_lite.kernels.fp8_casts import (
    E4M3,
    ROW,
    SIZE_MULTIPLE,
    Cast,
    cast_weight,
    power_of_two_factors,
    quantize,
    rounded,
)
from megatron_lite.torch_internals import mark_length_dynamic

MOST_GROUPS = 1023  # of torch's grouped products
NO_ROW = -1


def matmul(x: Tensor, weight: Tensor, ends: Tensor, *, transposed: bool = False) -> Tensor:
    """Each expert's rows of x, times its weight.T; or if `transposed`, times its weight."""
    inputs = _cast_rows(_of_any_length(x))
    matrices = cast_weight(weight, ROW, transposed=transposed)
    if has_scaled_grouped_matmul(weight):
        y = _scaled_grouped_matmul(inputs, matrices, matrices.scales.squeeze(2), ends)
    else:
        terms = [
            fp8.scaled_matmul(Cast(inputs.values[rows], inputs.scales[rows], ROW), matrix, x.dtype)
            for rows, matrix in zip(rows_of(ends), _unstacked(matrices), strict=True)
            if rows.start < rows.stop
        ]
        y = torch.cat(terms)
    return fp8.unpadded(y, (len(x), weight.shape[2 if transposed else 1]), x.dtype)


def weight_gradients(grad: Tensor, x: Tensor, ends: Tensor, like: Tensor) -> Tensor:
    """grad.T @ x over each expert's rows: [experts, out, in], which is the shape of `like`."""
    tiling = _Tiling.of(ends, len(x))
    places = [_of_any_length(each) for each in (tiling.rows, tiling.experts)]
    a = _cast_columns(_of_any_length(grad), *places, len(ends))
    b = _cast_columns(_of_any_length(x), *places, len(ends))
    if has_scaled_grouped_matmul(like):
        terms = _scaled_grouped_matmul(a, b, b.scales.view(-1), tiling.ends)
    else:
        products = [
            fp8.scaled_matmul(_part(a, expert, rows), _part(b, expert, rows), torch.float32)
            for expert, rows in enumerate(rows_of(tiling.ends))
        ]
        terms = torch.stack(products)
    return terms[:, : like.shape[1], : like.shape[2]]


def has_scaled_grouped_matmul(weight: Tensor) -> bool:
    return len(weight) <= MOST_GROUPS and _is_hopper(weight.device)


def rows_of(ends: Tensor) -> list[slice]:
    """Each expert's. On a GPU, the host waits for them."""
    return [slice(*each) for each in pairwise([0, *ends.tolist()])]


@cache
def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == fp8.HOPPER


def _scaled_grouped_matmul(a: Cast, b: Cast, b_scales: Tensor, ends: Tensor) -> Tensor:
    by_row = F.ScalingType.RowWise
    return F.scaled_grouped_mm(  # type: ignore[attr-defined]
        a.values, b.values.mT, a.scales.view(-1), by_row, b_scales, by_row, offs=ends
    )


def _unstacked(stack: Cast) -> list[Cast]:
    return [Cast(*each, ROW) for each in zip(stack.values, stack.scales, strict=True)]


def _part(columns: Cast, expert: int, rows: slice) -> Cast:
    return Cast(columns.values[:, rows].contiguous(), columns.scales[expert].unsqueeze(1), ROW)


def _of_any_length(x: Tensor) -> Tensor:
    """Under expert parallelism, the number of rows changes with each pass."""
    x = x.detach()
    if x.is_cuda:
        mark_length_dynamic(x)
    return x


@static_kernel
def _cast_rows(x: Tensor) -> Cast:
    return quantize(x, E4M3, ROW)


@static_kernel
def _cast_columns(x: Tensor, rows: Tensor, owners: Tensor, experts: int) -> Cast:
    """x.T in FP8, with scales [experts, columns]. `rows` and `owners` are from its tiling."""
    x = F.pad(x, (0, -x.shape[1] % SIZE_MULTIPLE))
    tiles = x[rows.clamp(min=0)].float()  # [tiles, 16, columns]
    tiles = tiles.where(rows.unsqueeze(2) != NO_ROW, 0)
    tile_tops = tiles.abs().amax(1)
    tops = tile_tops.new_zeros(experts, x.shape[1])
    tops = tops.scatter_reduce(0, owners.unsqueeze(1).expand_as(tile_tops), tile_tops, "amax")
    factors = power_of_two_factors(tops, E4M3)
    scaled = tiles * factors[owners].unsqueeze(1)
    return Cast(rounded(scaled.flatten(0, 1).T, E4M3), factors.reciprocal(), ROW)


class _Tiling(NamedTuple):
    """The rows laid out in tiles of 16, so that each expert has at least one, and all of each.

    The kernel needs that of the dimension that it sums over. There are enough tiles for any
    routing, and the last expert gets those that are spare.
    """

    rows: Tensor  # [tiles, 16]: the row in each place, or NO_ROW
    experts: Tensor  # [tiles]: whose each tile is
    ends: Tensor  # [experts], int32: where each expert's places end

    @classmethod
    def of(cls, ends: Tensor, row_count: int) -> "_Tiling":
        tile_count = row_count // SIZE_MULTIPLE + len(ends)
        starts = F.pad(ends[:-1], (1, 0))
        # Before an expert lie at most one partly filled tile for each earlier one.
        first_tiles = starts // SIZE_MULTIPLE + torch.arange(len(ends), device=ends.device)
        tiles = torch.arange(tile_count, device=ends.device)
        experts = torch.searchsorted(first_tiles, tiles, right=True) - 1
        first_rows = starts[experts] + (tiles - first_tiles[experts]) * SIZE_MULTIPLE
        rows = first_rows.unsqueeze(1) + torch.arange(SIZE_MULTIPLE, device=ends.device)
        rows.masked_fill_(rows >= ends[experts].unsqueeze(1), NO_ROW)
        end_tiles = F.pad(first_tiles[1:], (0, 1), value=tile_count)
        return cls(rows, experts, (end_tiles * SIZE_MULTIPLE).int())
