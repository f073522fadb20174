"""Staging buffers for a pipeline's messages inside a CUDA graph."""

import torch
from torch import Tensor

from megatron_lite.parallel.collectives import Group, Messages, Work


class StagedMessages:
    """A stand-in for `Group.exchange` that copies tensors through a few reused buffers.

    During capture, torch 2.11 never reuses the memory of a tensor that it has sent or received.
    Without these buffers, a step's graph would keep that memory for every microbatch.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._free_buffers: list[Tensor] = []

    def exchange(self, sends: Messages, receives: Messages) -> Work:
        """Start one batch of point-to-point messages, through the staging buffers."""
        staged_sends = [(peer, self._take_buffer(x).copy_(x)) for peer, x in sends]
        staged_receives = [(peer, self._take_buffer(x)) for peer, x in receives]

        def unstage() -> None:
            for (_, target), (_, arrived) in zip(receives, staged_receives, strict=True):
                target.copy_(arrived)
            self._free_buffers += [buffer for _, buffer in staged_sends + staged_receives]

        return Work(self._group.exchange(staged_sends, staged_receives), then=unstage)

    def _take_buffer(self, like: Tensor) -> Tensor:
        for place, buffer in enumerate(self._free_buffers):
            if buffer.shape == like.shape:
                return self._free_buffers.pop(place)
        return torch.empty_like(like)
