"""Dropout whose mask is a hash of each row's key and each element's column.

There is no random generator, so nothing needs saving for a resumed run or replaying for
recomputation, and a sample gets the same masks under every parallel layout.
"""

import torch
from torch import Tensor


def fold(key: Tensor, value: Tensor | int) -> Tensor:
    """Hash an int32 key and a number into a new key, as JAX's `fold_in` does.

    The multiplications wrap around. The masks make the right shifts logical, not arithmetic.
    attention.cpp has the same hash.
    """
    x = (key ^ value) * 0x2C1B3C6D
    x = (x ^ ((x >> 15) & 0x1FFFF)) * 0x297A2D39
    return (x ^ ((x >> 16) & 0xFFFF)) * 0x45D9F3B5


def threshold_of(rate: float) -> int:
    """The int32 below which a fraction `rate` of all hashes lie."""
    return int(rate * 2**32) - 2**31


def kept(row_keys: Tensor, width: int, threshold: Tensor | int) -> Tensor:
    """Make the dropout mask for rows of this width, true where an element is kept.

    [...] -> [..., width]
    """
    columns = torch.arange(width, dtype=torch.int32, device=row_keys.device)
    return fold(row_keys.unsqueeze(-1), columns) >= threshold


def normal(row_keys: Tensor, width: int) -> Tensor:
    """Draw a row of standard normal numbers for each key, in fp32. [...] -> [..., width]"""
    columns = torch.arange(width, dtype=torch.int32, device=row_keys.device)
    # The top 23 bits and a half are exact in fp32, so this stays strictly between -1 and 1.
    uniform = ((fold(row_keys.unsqueeze(-1), columns) >> 9).float() + 0.5) / 2**22
    return uniform.erfinv() * 2**0.5


def dropout(x: Tensor, row_keys: Tensor | None, rate: float) -> Tensor:
    """Apply dropout to x [..., width], with an int32 key for each row. No keys mean no dropout."""
    if row_keys is None or not rate:
        return x
    mask = kept(row_keys, x.shape[-1], threshold_of(rate))
    return torch.where(mask, x * (1 / (1 - rate)), 0)
