"""A record of what a rank sends and receives, to find where two runs of one step first part.

A faulty rank sends something else though all that it received was the same. The others only differ
after they have received something else. That holds on every layout.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

Tape = list[tuple[bool, Tensor]]  # whether a tensor was sent, and its norm and sum

_tape: Tape | None = None


@contextlib.contextmanager
def recording(is_on: bool) -> Iterator[Tape]:
    global _tape
    recorded: Tape = []
    _tape = recorded if is_on else None
    try:
        yield recorded
    finally:
        _tape = None


def current() -> Tape | None:
    return _tape


def note(tape: Tape, tensors: Sequence[Tensor], *, sent: bool) -> None:
    for x in (x.detach() for x in tensors if x.is_floating_point()):
        norm = torch.linalg.vector_norm(x, dtype=torch.float32)
        tape.append((sent, torch.stack([norm, x.sum(dtype=torch.float32)])))


def differs_of_itself(first: Tape, second: Tape, noise: float) -> bool:
    for (sent, one), (_, other) in zip(first, second, strict=False):
        allowed = noise * float(one[0].minimum(other[0]).nan_to_num(0, 0))
        if not torch.allclose(one, other, rtol=0, atol=allowed, equal_nan=True):
            return sent
    return False
