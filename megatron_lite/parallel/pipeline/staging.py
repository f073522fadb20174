"""A pipeline's messages inside a CUDA graph."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_lite.parallel.collectives import Group, Work

Messages = Sequence[tuple[int, Tensor]]  # each with its peer's index


class StagedMessages:
    """Exchanges tensors of one shape through a few buffers, which it uses again and again.

    During capture, torch 2.11 never reuses the memory of a tensor that it has sent or received.
    A graph of a whole step would keep that of every microbatch.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._spare: list[Tensor] = []

    def exchange(self, sends: Messages, receives: Messages) -> Work:
        leaving = [(peer, self._buffer_like(x).copy_(x)) for peer, x in sends]
        landing = [(peer, self._buffer_like(x)) for peer, x in receives]

        def finish() -> None:
            for (_, target), (_, landed) in zip(receives, landing, strict=True):
                target.copy_(landed)
            self._spare += [buffer for _, buffer in leaving + landing]

        return Work(self._group.exchange(leaving, landing), then=finish)

    def _buffer_like(self, x: Tensor) -> Tensor:
        return self._spare.pop() if self._spare else torch.empty_like(x)
