"""Causal attention. `attend` picks a kernel, and none of the kernels holds the matrix of scores."""

from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite import torch_internals
from megatron_lite.kernels.attention_choice import kernel_name, padded_size
from megatron_lite.kernels.attention_sinks import attend_with_sinks
from megatron_lite.kernels.blocked_attention import (
    blocked_attention,
    largest_scores,
    operands_of,
)
from megatron_lite.kernels.document_mask import (
    Mask,
)

CAUSAL_WINDOW = (-1, 0)  # as torch writes a window: all earlier tokens, and no later one


def attend(
    query: Tensor,  # [s, b, heads, d]
    key: Tensor,  # [s, b, groups, d]; with GQA there are fewer groups than heads
    value: Tensor,  # [s, b, groups, value's d]
    mask: Mask | None = None,  # keeps each token within its document
    row_keys: Tensor | None = None,  # [b, heads, s]: dropout's keys; None turns dropout off
    dropout: float = 0.0,
    window: int = 0,  # the most tokens that a token sees, itself included; 0 for no limit
    sinks: Tensor | None = None,  # [heads]: one more logit in each softmax, which has no value
) -> Tensor:
    """Compute causal attention with the best kernel at hand. Returns [s, b, heads, value's d]."""
    _require_matching_shapes(query, key, value)
    s, b, heads, d = query.shape
    if row_keys is None or not dropout:
        row_keys = None
        dropout = 0.0
    if window >= s:
        window = 0

    head_sizes = (d, value.shape[3])
    has_documents = mask is not None
    has_sinks = sinks is not None
    name = kernel_name(
        query.device, query.dtype, s, head_sizes, has_documents, dropout > 0, window > 0, has_sinks
    )
    # The efficient kernel has no GQA, and no kernel takes keys and values in different groups.
    if (name == "efficient" and heads > key.shape[2]) or key.shape[2] != value.shape[2]:
        key = key.repeat_interleave(heads // key.shape[2], 2)
        value = value.repeat_interleave(heads // value.shape[2], 2)

    if name == "blocked":
        q, k, v = (x.permute(1, 2, 0, 3) for x in (query, key, value))  # [b, heads, s, d]
        starts = None if mask is None else mask.starts
        if sinks is None:
            return blocked_attention(q, k, v, starts, row_keys, dropout, window)
        q, k, v, rules = operands_of(q, k, v, starts, row_keys, dropout, window)
        y = attend_with_sinks(name, q, k, v, sinks.repeat(b), rules, s, dropout, 1.0, window)
        return y.view(s, b, heads, -1)
    q, k, v = (x.transpose(0, 1) for x in (query, key, value))  # [b, s, heads, d]
    return _fused_attention(name, q, k, v, mask, dropout, window, sinks).transpose(0, 1)


def largest_logits(query: Tensor, key: Tensor, mask: Mask | None = None, window: int = 0) -> Tensor:
    """Find each head's largest logit among those that `attend` sees, as [heads] in fp32.

    No fused kernel reports it, so this multiplies the queries and keys once more.
    """
    q, k = (x.detach().permute(1, 2, 0, 3) for x in (query, key))  # [b, heads, s, d]
    return largest_scores(q, k, None if mask is None else mask.starts, window)


def _require_matching_shapes(query: Tensor, key: Tensor, value: Tensor) -> None:
    """Refuse keys or values that do not fit the queries, which a kernel might read past."""
    s, b, heads, d = query.shape
    if key.shape[3] != d or any(x.shape[:2] != (s, b) or heads % x.shape[2] for x in (key, value)):
        raise ValueError(
            f"attention got queries {tuple(query.shape)}, keys {tuple(key.shape)} and values "
            f"{tuple(value.shape)}; give [s, b, heads, d] and [s, b, a divisor of heads, d]"
        )


def _fused_attention(
    name: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | None,
    rate: float,
    window: int,
    sinks: Tensor | None,
) -> Tensor:
    """Call one of torch's fused GPU kernels on [b, s, heads, d], padding the heads as it needs."""
    b, s, _, key_size = q.shape
    value_size = v.shape[3]
    scale = key_size**-0.5
    fused: Callable[..., Tensor]
    if name == "cuDNN":  # it alone takes values of another size than the keys, as MLA has them
        fused = _cudnn_attention
        q, k, v = (_pad_heads(x, x.shape[3]) for x in (q, k, v))
    else:
        fused = torch_internals.ATTENTION[name]
        q, k, v = (_pad_heads(x, max(key_size, value_size)) for x in (q, k, v))

    bounds = None
    longest = s
    if mask is not None:
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))  # [tokens, heads, d]
        bounds = mask.bounds
        longest = len(mask.longest)

    if sinks is None:
        # The earlier and later tokens that one sees. Only the flash kernel is chosen for a window.
        window_sides = (window - 1, 0) if window else ()
        y = fused(q, k, v, bounds, longest, rate, scale, *window_sides)
    else:
        y = attend_with_sinks(name, q, k, v, sinks, bounds, longest, rate, scale, window)
    if mask is not None:
        y = torch.unflatten(y, 0, (b, s))  # the method does not compile under a default device
    return y[..., :value_size]


def _pad_heads(x: Tensor, head_size: int) -> Tensor:
    """Pad each head with zeros to `head_size`, rounded up to a size that GPU kernels take."""
    padding = padded_size(head_size) - x.shape[3]
    if not padding:
        return x
    return F.pad(x, (0, padding))


def _cudnn_attention(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor | None, longest: int, rate: float, scale: float
) -> Tensor:
    """Run cuDNN's attention through torch's public functions, which choose it for these inputs."""
    assert not rate
    if bounds is None:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
        return y.transpose(1, 2)
    # This imports the compiler, which would cost every eager run seconds at its start.
    from torch.nn.attention.varlen import varlen_attn

    options: dict[str, Any] = {"scale": scale, "window_size": CAUSAL_WINDOW, "enable_gqa": True}
    return cast(Tensor, varlen_attn(q, k, v, bounds, bounds, longest, longest, **options))
