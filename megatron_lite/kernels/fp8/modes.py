"""What a layer's FP8 mode means.

A mode is text, so that it can be an operator's argument: "<format> <recipe>", followed by " wgrad"
if the weight's gradient is computed in FP8 too. An example is "hybrid tensorwise wgrad".
"""

from functools import cache
from typing import NamedTuple

import torch

from megatron_lite.kernels.fp8.casts import E4M3, E5M2, ROW, SQUARE, STRIP, TENSOR


class Scaling(NamedTuple):
    """How an FP8 mode casts each kind of operand. Inputs and weights are always e4m3."""

    activation_tile: str  # of gradients too
    weight_tile: str
    gradient_dtype: torch.dtype


@cache
def scaling_of(mode: str) -> Scaling:
    """Parse an FP8 mode. The recipe "delayed" is given tensorwise scales."""
    if "blockwise" in mode:  # torch has no blockwise matmul of e5m2
        return Scaling(STRIP, SQUARE, E4M3)
    tile = ROW if "rowwise" in mode else TENSOR
    gradient_dtype = E5M2 if "hybrid" in mode else E4M3
    return Scaling(tile, tile, gradient_dtype)


def has_fp8_weight_gradient(mode: str) -> bool:
    """Whether an FP8 mode computes the weight's gradient in FP8. The empty mode does not."""
    return "wgrad" in mode
