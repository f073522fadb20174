"""Causal attention. `attend` picks a kernel, and none of them holds the score matrix."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite import torch_internals
from megatron_lite.kernels.blocked_attention import blocked_attention

HEAD_MULTIPLE = 8  # torch's GPU kernels need this of a head's size


class Mask(NamedTuple):
    """A token sees its own document alone. The host works this out, so that it never has to ask."""

    starts: Tensor  # [b, s]: the first position that each token may see
    bounds: Tensor  # [documents + 1]: where each begins, in the b * s tokens
    longest: Tensor  # [the longest's length, 0]: a size can change without a new graph

    @classmethod
    def of(cls, starts: Tensor, device: torch.device) -> "Mask":
        """From `starts` on the CPU."""
        begins = (starts == torch.arange(starts.shape[1])).flatten().nonzero().flatten()
        bounds = F.pad(begins, (0, 1), value=starts.numel()).int()
        longest = torch.empty(max(2, int(bounds.diff().max())), 0, device=device)
        if device.type == "cuda":
            starts, bounds = (
                x.pin_memory().to(device, non_blocking=True) for x in (starts, bounds)
            )
            torch_internals.mark_length_dynamic(bounds, longest)
        return cls(starts.to(device), bounds.to(device), longest)


def kernel_name(
    device: torch.device,
    dtype: torch.dtype,
    head_size: int,
    documents: bool,
    dropout: bool,
    window: bool = False,
) -> str:
    if device.type == "cpu":
        return "blocked"
    # Where there is no GPU to ask, as in planning, a recent one is assumed.
    is_at_hand = device.type == "cuda" and torch.cuda.is_available()
    capability = torch.cuda.get_device_capability(device) if is_at_hand else (9, 0)
    largest_head = 256 if capability in ((8, 0), (9, 0), (10, 0)) else 192
    if dtype != torch.float32 and capability >= (8, 0) and head_size <= largest_head:
        return "flash"
    # torch offers the efficient kernel's dropout for sequences of one length only.
    return "blocked" if window or (documents and dropout) else "efficient"


def attend(
    query: Tensor,  # [s, b, heads, d]
    key: Tensor,  # [s, b, groups, d]
    value: Tensor,  # the same, or with a d of its own
    mask: Mask | None = None,
    row_keys: Tensor | None = None,  # [b, heads, s]: turns dropout on
    dropout: float = 0.0,
    window: int = 0,  # the most tokens that one sees, with itself
) -> Tensor:
    rate, (s, b, heads, d) = dropout if row_keys is not None else 0.0, query.shape
    if key.shape[3] != d or any(x.shape[:2] != (s, b) or heads % x.shape[2] for x in (key, value)):
        raise ValueError(
            f"attention got queries {tuple(query.shape)}, keys {tuple(key.shape)} and values "
            f"{tuple(value.shape)}; give [s, b, heads, d] and [s, b, a divisor of heads, d]"
        )
    widest, window = max(d, value.shape[3]), window if window < len(query) else 0
    name = kernel_name(query.device, query.dtype, widest, mask is not None, rate > 0, window > 0)
    if (name == "efficient" and heads > key.shape[2]) or key.shape[2] != value.shape[2]:
        key, value = (x.repeat_interleave(heads // x.shape[2], 2) for x in (key, value))
    if name == "blocked":
        q, k, v = (x.permute(1, 2, 0, 3) for x in (query, key, value))
        starts, row_keys = mask and mask.starts, row_keys if rate else None
        return blocked_attention(q, k, v, starts, row_keys, rate, window)
    q, k, v = (x.transpose(0, 1) for x in (query, key, value))  # [b, s, heads, d]
    size = widest + -widest % HEAD_MULTIPLE
    q, k, v = (F.pad(x, (0, size - x.shape[3])) if x.shape[3] < size else x for x in (q, k, v))
    y = _on_gpu(name, q, k, v, mask, rate, d**-0.5, window)
    return y[..., : value.shape[3]].transpose(0, 1)


def _on_gpu(
    name: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None,
    rate: float,
    scale: float,
    window: int,
) -> Tensor:
    fused, sides = torch_internals.ATTENTION[name], (window - 1, 0) if window else ()
    if mask is not None:
        packed = [x.flatten(0, 1) for x in (q, k, v)]
        return fused(*packed, mask.bounds, len(mask.longest), rate, scale, *sides).view(q.shape)
    if name == "flash" and not rate and not window:
        # torch may choose cuDNN, which is quicker, but rounds a dropout rate to sixteenths.
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
        return y.transpose(1, 2)
    return fused(q, k, v, None, q.shape[1], rate, scale, *sides)
