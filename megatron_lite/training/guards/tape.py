"""A record of what a rank sends and receives, to find the rank where two runs of a step diverge.

A faulty rank sends something different though all that it received was the same. The others differ
only after they have received something different. That holds on every layout.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_lite.parallel.collectives import Observer, Work


class Entry(NamedTuple):
    """The fingerprint of one tensor that a rank sent or received."""

    was_sent: bool
    norm_and_sum: Tensor


class Tape(Observer):
    """An observer that records a fingerprint of each floating-point tensor in the collectives."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []

    def before_sending(self, sent: Sequence[Tensor]) -> None:
        self._record(sent, was_sent=True)

    def wait_for(self, work: Work, received: Sequence[Tensor]) -> None:
        work.wait()
        self._record(received, was_sent=False)

    def _record(self, tensors: Sequence[Tensor], *, was_sent: bool) -> None:
        for tensor in tensors:
            if tensor.is_floating_point():
                values = tensor.detach()
                norm = torch.linalg.vector_norm(values, dtype=torch.float32)
                total = values.sum(dtype=torch.float32)
                self.entries.append(Entry(was_sent, torch.stack([norm, total])))


def first_differs_in_sending(first: Tape, second: Tape, noise: float) -> bool:
    """Whether two tapes first differ in a tensor that this rank sent, which makes it the cause.

    `noise` is the difference that is allowed, relative to a tensor's norm.
    """
    for one, other in zip(first.entries, second.entries, strict=False):
        smaller_norm = one.norm_and_sum[0].minimum(other.norm_and_sum[0]).nan_to_num(0, 0)
        allowed = noise * float(smaller_norm)
        if not torch.allclose(
            one.norm_and_sum, other.norm_and_sum, rtol=0, atol=allowed, equal_nan=True
        ):
            return one.was_sent
    return False
