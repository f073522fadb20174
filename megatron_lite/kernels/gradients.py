"""Adding to fp32 gradients with no more passes and launches than that needs.

A matrix's gradient is not zeroed before a step: its first term is written over the old one. The
gradients of gains and biases are added many at a time. A zero-bubble schedule puts all of this off.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatron_lite.messages import UserError
from megatron_lite.torch_internals import foreach_add_

# By address, since a compiled graph hands an operator nothing but the tensor.
_stale: set[int] = set()

Deferred = deque[Callable[[], None]]
_deferred: Deferred | None = None  # global, since a GPU's backward pass runs on another thread


@contextlib.contextmanager
def deferring(is_on: bool) -> Iterator[Deferred]:
    """Collects, in order, all that a backward pass would do to the weights' gradients."""
    global _deferred
    collected: Deferred = deque()
    _deferred = collected if is_on else None
    try:
        yield collected
    finally:
        _deferred = None


def is_deferring() -> bool:
    return _deferred is not None


def now_or_later(function: Callable[..., None], *arguments: Any) -> None:
    if _deferred is None:
        function(*arguments)
    else:
        _deferred.append(partial(function, *arguments))


def mark_stale(gradients: Iterable[Tensor]) -> None:
    _stale.update(gradient.data_ptr() for gradient in gradients)


def take_if_stale(gradient: Tensor) -> bool:
    """Whether it holds an earlier step's values. If so, the caller must write all of it."""
    if not gradient.numel():
        raise UserError(
            "parallel layers leave no .grad; make a DistributedOptimizer before backward"
        )
    address = gradient.data_ptr()
    is_stale = address in _stale
    _stale.discard(address)
    return is_stale


def current(gradient: Tensor) -> Tensor:
    """This step's sum so far."""
    return gradient.zero_() if take_if_stale(gradient) else gradient


class Accumulator:
    """Moves what autograd leaves in `.grad` to `.main_grad`."""

    def __init__(self) -> None:
        self._waiting: dict[int, tuple[Tensor, Tensor]] = {}

    def take(self, parameter: Any) -> None:
        term, parameter.grad = parameter.grad, None
        if term is not None:
            now_or_later(self._add, parameter, term)

    def _add(self, parameter: Any, term: Tensor) -> None:
        if term.dim() != 1 or term.is_cpu:
            current(parameter.main_grad).add_(term)
            return
        if id(parameter) in self._waiting:
            self.flush()
        self._waiting[id(parameter)] = parameter.main_grad, term

    def discard(self) -> None:
        self._waiting = {}

    def flush(self) -> None:
        if self._waiting:
            totals, terms = zip(*self._waiting.values(), strict=True)
            # With mixed types, each tensor would get a launch of its own.
            foreach_add_(totals, torch.cat(terms).float().split([x.numel() for x in terms]))
            self._waiting = {}
