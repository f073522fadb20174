"""Dropout by hashing: an element's fate follows from a key for its row, and its column.

There is no generator, so nothing needs saving for a resumed run or replaying for recomputation, and
a sample gets the same masks on every layout.
"""

import torch
from torch import Tensor


def fold(key: Tensor, value: Tensor | int) -> Tensor:
    """A new int32 key from an old one and a number. Products wrap around."""
    x = (key ^ value) * 0x2C1B3C6D
    x = (x ^ ((x >> 15) & 0x1FFFF)) * 0x297A2D39
    return (x ^ ((x >> 16) & 0xFFFF)) * 0x45D9F3B5


def threshold_of(rate: float) -> int:
    """The int32 under which a share `rate` of all keys lie."""
    return int(rate * 2**32) - 2**31


def kept(row_keys: Tensor, width: int, threshold: Tensor | int) -> Tensor:
    """[...] -> [..., width]: whether each element survives."""
    columns = torch.arange(width, dtype=torch.int32, device=row_keys.device)
    return fold(row_keys.unsqueeze(-1), columns) >= threshold


def dropout(x: Tensor, row_keys: Tensor | None, rate: float) -> Tensor:
    if row_keys is None or not rate:
        return x
    return torch.where(kept(row_keys, x.shape[-1], threshold_of(rate)), x * (1 / (1 - rate)), 0)
