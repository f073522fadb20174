"""Causal attention. `attend` picks a kernel, and none of them holds the score matrix."""

from collections.abc import Iterable
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite import torch_internals
from megatron_lite.kernels.attention_choice import kernel_name, padded_size
from megatron_lite.kernels.blocked_attention import blocked_attention

FEWEST_DOCUMENTS, SHORTEST_LONGEST = 8, 256  # that a mask has room for
CAUSAL = -1, 0  # as a window: all earlier tokens, and no later one


class MaskSize(NamedTuple):
    """Room for a microbatch's documents. Each new size costs a CUDA graph and a plan of cuDNN's."""

    documents: int
    longest: int

    @classmethod
    def for_all(cls, microbatches: Iterable[Tensor]) -> "MaskSize":
        """The next powers of two that hold each of these `starts`, which are on the CPU."""
        documents = FEWEST_DOCUMENTS
        longest = SHORTEST_LONGEST
        for starts in microbatches:
            lengths = _bounds_of(starts).diff()
            documents = max(documents, _next_power_of_two(len(lengths)))
            longest = max(longest, _next_power_of_two(int(lengths.max())))
        return cls(documents, min(longest, starts.shape[1]))


class Mask(NamedTuple):
    """A token sees its own document alone. The host works this out, so that it never has to ask."""

    starts: Tensor  # [b, s]: the first position that each token may see
    bounds: Tensor  # [documents + 1]: where each begins, in the b * s tokens; the last are empty
    longest: Tensor  # [at least the longest's length, 0]: a size can change without compiling

    @classmethod
    def of(cls, starts: Tensor, device: torch.device, size: MaskSize | None = None) -> "Mask":
        """From `starts` on the CPU."""
        size = size or MaskSize.for_all([starts])
        bounds = _bounds_of(starts)
        bounds = F.pad(bounds, (0, size.documents + 1 - len(bounds)), value=starts.numel())
        if device.type == "cuda":
            starts = starts.pin_memory()
            bounds = bounds.pin_memory()
        starts = starts.to(device, non_blocking=True)
        return cls.on_device(starts, bounds.to(device, non_blocking=True), size.longest)

    @classmethod
    def on_device(cls, starts: Tensor, bounds: Tensor, longest: int) -> "Mask":
        mask = cls(starts, bounds, torch.empty(max(2, longest), 0, device=starts.device))
        if starts.is_cuda:
            torch_internals.mark_length_dynamic(mask.bounds, mask.longest)
        return mask


def _bounds_of(starts: Tensor) -> Tensor:
    begins = (starts == torch.arange(starts.shape[1])).flatten().nonzero().flatten()
    return F.pad(begins, (0, 1), value=starts.numel()).int()


def _next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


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
    window = window if window < s else 0
    sizes = d, value.shape[3]
    name = kernel_name(query.device, query.dtype, s, sizes, mask is not None, rate > 0, window > 0)
    if (name == "efficient" and heads > key.shape[2]) or key.shape[2] != value.shape[2]:
        key, value = (x.repeat_interleave(heads // x.shape[2], 2) for x in (key, value))
    if name == "blocked":
        q, k, v = (x.permute(1, 2, 0, 3) for x in (query, key, value))
        starts, row_keys = mask and mask.starts, row_keys if rate else None
        return blocked_attention(q, k, v, starts, row_keys, rate, window)
    q, k, v = (x.transpose(0, 1) for x in (query, key, value))  # [b, s, heads, d]
    # Only cuDNN takes values of another size than the keys, as latent attention (MLA) has them.
    q, k, v = (_padded(x, x.shape[3] if name == "cuDNN" else max(sizes)) for x in (q, k, v))
    y = _on_gpu(name, q, k, v, mask, rate, d**-0.5, window)
    return y[..., : value.shape[3]].transpose(0, 1)


def _padded(x: Tensor, head_size: int) -> Tensor:
    more = padded_size(head_size) - x.shape[3]
    return F.pad(x, (0, more)) if more else x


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
    fused: Any = _cudnn_attention if name == "cuDNN" else torch_internals.ATTENTION[name]
    sides = (window - 1, 0) if window else ()
    if mask is None:
        return fused(q, k, v, None, q.shape[1], rate, scale, *sides)
    packed = [x.flatten(0, 1) for x in (q, k, v)]
    y = fused(*packed, mask.bounds, len(mask.longest), rate, scale, *sides)
    return y.unflatten(0, q.shape[:2])


def _cudnn_attention(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor | None, longest: int, rate: float, scale: float
) -> Tensor:
    """Through torch's public functions, which choose cuDNN for these arguments."""
    assert not rate
    if bounds is None:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
        return y.transpose(1, 2)
    from torch.nn.attention.varlen import varlen_attn  # which imports the compiler

    options: dict[str, Any] = {"scale": scale, "window_size": CAUSAL, "enable_gqa": True}
    return cast(Tensor, varlen_attn(q, k, v, bounds, bounds, longest, longest, **options))
