"""The three matmuls of a mixture of experts in FP8, each as one grouped matmul.

torch's kernel takes only e4m3 with a scale for each row, so experts have those under every recipe.
Without that kernel, the same casts are multiplied an expert at a time. As in `kernels/grouped.py`,
rows are sorted by expert, and `ends` holds the offset at which each expert's rows end.
"""

from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels.compiler import static_kernel
from megatron_lite.kernels.fp8.casts import (
    E4M3,
    ROW,
    SIZE_MULTIPLE,
    Cast,
    cast_weight,
    power_of_two_factors,
    quantize,
    round_to_fp8,
)
from megatron_lite.kernels.fp8.matmul import HOPPER, scaled_matmul, unpadded
from megatron_lite.kernels.matmul import MAX_GROUPS, group_rows
from megatron_lite.torch_internals import mark_length_dynamic

NO_ROW = -1  # stands for padding among the numbers of rows


def matmul(x: Tensor, weight: Tensor, ends: Tensor, *, transposed: bool = False) -> Tensor:
    """Compute x @ weight.T in FP8 for each expert's rows, or x @ weight if `transposed`."""
    fp8_x = _cast_rows(_with_dynamic_length(x))
    fp8_weight = cast_weight(weight, ROW, transposed=transposed)
    if has_scaled_grouped_matmul(weight):
        y = _scaled_grouped_matmul(fp8_x, fp8_weight, fp8_weight.scales.squeeze(2), ends)
    else:
        y = _matmul_by_expert(fp8_x, fp8_weight, ends, x.dtype)
    width = weight.shape[2] if transposed else weight.shape[1]
    return unpadded(y, (len(x), width), x.dtype)


def weight_gradients(grad: Tensor, x: Tensor, ends: Tensor, like: Tensor) -> Tensor:
    """Compute grad.T @ x in FP8 over each expert's rows.

    The result is [experts, out, in], which is the shape of `like`.
    """
    tiling = _Tiling.of(ends, len(x))
    tile_rows = _with_dynamic_length(tiling.rows)
    tile_experts = _with_dynamic_length(tiling.experts)
    fp8_grad_t = _cast_columns(_with_dynamic_length(grad), tile_rows, tile_experts, len(ends))
    fp8_x_t = _cast_columns(_with_dynamic_length(x), tile_rows, tile_experts, len(ends))
    if has_scaled_grouped_matmul(like):
        terms = _scaled_grouped_matmul(fp8_grad_t, fp8_x_t, fp8_x_t.scales.view(-1), tiling.ends)
    else:
        terms = _weight_gradients_by_expert(fp8_grad_t, fp8_x_t, tiling.ends)
    return terms[:, : like.shape[1], : like.shape[2]]


def has_scaled_grouped_matmul(weight: Tensor) -> bool:
    """Whether torch has one FP8 kernel for all the experts of this weight, on its device."""
    return len(weight) <= MAX_GROUPS and _is_hopper(weight.device)


@cache
def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == HOPPER


def _scaled_grouped_matmul(a: Cast, b: Cast, b_scales: Tensor, ends: Tensor) -> Tensor:
    """Compute a @ b.T for each group with torch's kernel. `b_scales` are b's, in its layout."""
    rowwise = F.ScalingType.RowWise
    return F.scaled_grouped_mm(  # type: ignore[attr-defined]
        a.values, b.values.mT, a.scales.view(-1), rowwise, b_scales, rowwise, offs=ends
    )


def _matmul_by_expert(x: Cast, weight: Cast, ends: Tensor, dtype: torch.dtype) -> Tensor:
    """Compute x @ weight.T for each expert's rows, in a loop."""
    outputs = []
    for expert, rows in enumerate(group_rows(ends)):
        if rows.start == rows.stop:
            continue
        inputs = Cast(x.values[rows], x.scales[rows], ROW)
        matrix = Cast(weight.values[expert], weight.scales[expert], ROW)
        outputs.append(scaled_matmul(inputs, matrix, dtype))
    return torch.cat(outputs)


def _weight_gradients_by_expert(grad_t: Cast, x_t: Cast, ends: Tensor) -> Tensor:
    """Compute grad.T @ x for each expert in a loop, from the results of `_cast_columns`."""
    terms = []
    for expert, tokens in enumerate(group_rows(ends)):
        a = Cast(grad_t.values[:, tokens].contiguous(), grad_t.scales[expert].unsqueeze(1), ROW)
        b = Cast(x_t.values[:, tokens].contiguous(), x_t.scales[expert].unsqueeze(1), ROW)
        terms.append(scaled_matmul(a, b, torch.float32))
    return torch.stack(terms)


def _with_dynamic_length(x: Tensor) -> Tensor:
    """Mark a view of `x` so that one compiled cast serves any number of rows.

    Under expert parallelism, that number changes with each pass.
    """
    x = x.detach()
    if x.is_cuda:
        mark_length_dynamic(x)
    return x


@static_kernel
def _cast_rows(x: Tensor) -> Cast:
    """Cast to e4m3 with a scale for each row, in graphs apart from those of `cast`."""
    return quantize(x, E4M3, ROW)


@static_kernel
def _cast_columns(x: Tensor, tile_rows: Tensor, tile_experts: Tensor, expert_count: int) -> Cast:
    """Cast x.T to e4m3 in the layout of a `_Tiling`, with a scale for each expert and column.

    The values are [columns, tiles * 16], and the scales are [experts, columns].
    """
    x = F.pad(x, (0, -x.shape[1] % SIZE_MULTIPLE))
    tiles = x[tile_rows.clamp(min=0)].float()  # [tiles, 16, columns]
    tiles = tiles.where(tile_rows.unsqueeze(2) != NO_ROW, 0)
    tile_amax = tiles.abs().amax(1)
    expert_amax = tile_amax.new_zeros(expert_count, x.shape[1])
    index = tile_experts.unsqueeze(1).expand_as(tile_amax)
    expert_amax = expert_amax.scatter_reduce(0, index, tile_amax, "amax")
    factors = power_of_two_factors(expert_amax, E4M3)
    scaled = tiles * factors[tile_experts].unsqueeze(1)
    return Cast(round_to_fp8(scaled.flatten(0, 1).T, E4M3), factors.reciprocal(), ROW)


class _Tiling(NamedTuple):
    """A padded layout of the experts' rows, in which each expert has whole tiles of 16 rows.

    The kernel needs each group to be a nonzero multiple of 16 along the dimension that it sums
    over. The number of tiles suffices for any routing, so the host need not learn the ends. The
    last expert gets the tiles that are spare.
    """

    rows: Tensor  # [tiles, 16]: the row in each place, or NO_ROW
    experts: Tensor  # [tiles]: the expert that each tile belongs to
    ends: Tensor  # [experts], int32: the offset at which each expert's places end

    @classmethod
    def of(cls, ends: Tensor, row_count: int) -> "_Tiling":
        """Lay out `row_count` rows, of which expert i's end at offset `ends[i]`."""
        tile_count = row_count // SIZE_MULTIPLE + len(ends)
        starts = F.pad(ends[:-1], (1, 0))
        # Before an expert lies at most one partly filled tile for each earlier expert.
        first_tiles = starts // SIZE_MULTIPLE + torch.arange(len(ends), device=ends.device)
        tiles = torch.arange(tile_count, device=ends.device)
        experts = torch.searchsorted(first_tiles, tiles, right=True) - 1
        first_rows = starts[experts] + (tiles - first_tiles[experts]) * SIZE_MULTIPLE
        rows = first_rows.unsqueeze(1) + torch.arange(SIZE_MULTIPLE, device=ends.device)
        rows.masked_fill_(rows >= ends[experts].unsqueeze(1), NO_ROW)
        end_tiles = F.pad(first_tiles[1:], (0, 1), value=tile_count)
        return cls(rows, experts, (end_tiles * SIZE_MULTIPLE).int())
