"""The mask that keeps attention within each document of a packed sequence."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite import torch_internals

# Every mask has room for at least this many documents, of at least this length.
MIN_DOCUMENTS = 8
MIN_LONGEST = 256


class MaskSize(NamedTuple):
    """The capacity of a document mask: how many documents, and how long the longest may be.

    Each new size costs a CUDA graph and a plan of cuDNN's, so sizes are rounded up to a few.
    """

    documents: int
    longest: int

    @classmethod
    def for_all(cls, microbatches: Iterable[Tensor]) -> "MaskSize":
        """Find the powers of two that hold every microbatch, given its `starts` on the CPU."""
        documents = MIN_DOCUMENTS
        longest = MIN_LONGEST
        for starts in microbatches:
            lengths = _bounds_of(starts).diff()
            documents = max(documents, _next_power_of_two(len(lengths)))
            longest = max(longest, _next_power_of_two(int(lengths.max())))
        sequence_length = starts.shape[1]
        return cls(documents, min(longest, sequence_length))


class Mask(NamedTuple):
    """A microbatch's document boundaries, in the forms that the attention kernels take.

    The host computes them from the batch, so that it never has to wait for the device's answer.
    """

    starts: Tensor  # [b, s]: the first position that each token may see
    # [documents + 1]: FlashAttention's `cu_seqlens`, the offset of each document among the b * s
    # tokens. Empty documents pad it to the mask's size.
    bounds: Tensor
    # [max_seqlen, 0]: a bound on the documents' lengths. It is held as the size of an empty tensor,
    # which unlike an int can change without recompiling.
    longest: Tensor

    @classmethod
    def of(cls, starts: Tensor, device: torch.device, size: MaskSize | None = None) -> "Mask":
        """Build a mask on a device from `starts` on the CPU, without waiting for the copies."""
        if size is None:
            size = MaskSize.for_all([starts])
        bounds = _bounds_of(starts)
        bounds = F.pad(bounds, (0, size.documents + 1 - len(bounds)), value=starts.numel())
        if device.type == "cuda":
            starts = starts.pin_memory()
            bounds = bounds.pin_memory()
        starts = starts.to(device, non_blocking=True)
        bounds = bounds.to(device, non_blocking=True)
        return cls.on_device(starts, bounds, size.longest)

    @classmethod
    def on_device(cls, starts: Tensor, bounds: Tensor, longest: int) -> "Mask":
        """Build a mask from tensors that are on their device, so that one graph serves any size."""
        longest = max(2, longest)  # the compiler would give a size of 1 a graph of its own
        mask = cls(starts, bounds, torch.empty(longest, 0, device=starts.device))
        if starts.is_cuda:
            torch_internals.mark_length_dynamic(mask.bounds, mask.longest)
        return mask


def _bounds_of(starts: Tensor) -> Tensor:
    """The offset of each document among the flattened tokens, followed by the number of tokens."""
    is_first_token = starts == torch.arange(starts.shape[1])
    offsets = is_first_token.flatten().nonzero().flatten()
    return F.pad(offsets, (0, 1), value=starts.numel()).int()


def _next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
