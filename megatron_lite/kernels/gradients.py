"""Accumulating gradients in fp32, with no more passes over memory or launches than that needs.

A parameter's gradient is summed in `main_grad`, its place in the optimizer's fp32 buffer.

- A matrix's `main_grad` is not zeroed before a step. It is marked stale, and its first term
  overwrites it.
- The gradients of vectors, such as biases and the weights of norms, are added many at a time.
- A zero-bubble schedule defers all of this from its B pass to its W pass (Qi et al., "Zero Bubble
  Pipeline Parallelism", https://arxiv.org/abs/2401.10241).
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from megatron_lite.kernels import compiler
from megatron_lite.messages import UserError
from megatron_lite.torch_internals import foreach_add_

Deferred = deque[Callable[[], None]]  # the work of a W pass, in order


class Weight(Protocol):
    """A parameter whose gradient is summed in `main_grad`, which is None if it is frozen."""

    grad: Tensor | None
    main_grad: Tensor | None

    def detach(self) -> Tensor: ...


@dataclass(slots=True)
class _BackwardState:
    """What backward operators must know about the step, and cannot be told by their arguments.

    There is one for the process. A compiled graph hands an operator only tensors and constants,
    and on a GPU autograd calls it on another thread, which a context variable would not reach.
    """

    stale_addresses: set[int] = field(default_factory=set)  # of gradients from an earlier step
    deferred: Deferred | None = None  # None unless weight gradients are being deferred


_BACKWARD = _BackwardState()


def is_ordinary(weight: object) -> bool:
    """Whether a weight has no `main_grad`, as in a loaded model, so that autograd fills `.grad`."""
    return not hasattr(weight, "main_grad")


def requiring_grad(x: Tensor) -> Tensor:
    """Return a layer's input as a tensor that requires a gradient, unless gradients are off.

    Our layers add their weights' gradients while they compute their inputs'. Autograd would skip
    both for an input that needs none, such as the output of a frozen embedding.
    """
    if x.requires_grad or not torch.is_grad_enabled():
        return x
    return x.detach().requires_grad_()


def mark_stale(gradients: Iterable[Tensor]) -> None:
    """Mark gradients as holding an earlier step's values, in place of zeroing them."""
    _BACKWARD.stale_addresses.update(gradient.data_ptr() for gradient in gradients)


def take_if_stale(gradient: Tensor) -> bool:
    """Clear a gradient's stale mark, and say whether it had one. If so, overwrite all of it."""
    if not gradient.numel():
        raise UserError(
            "parallel layers leave no .grad; make a DistributedOptimizer before backward"
        )
    address = gradient.data_ptr()
    is_stale = address in _BACKWARD.stale_addresses
    _BACKWARD.stale_addresses.discard(address)
    return is_stale


def current(gradient: Tensor) -> Tensor:
    """Return a gradient as this step's sum so far, zeroing it first if it is stale."""
    if take_if_stale(gradient):
        gradient.zero_()
    return gradient


@contextlib.contextmanager
def deferring(is_on: bool) -> Iterator[Deferred]:
    """Collect a backward pass's work on weight gradients in a queue, instead of doing it."""
    collected: Deferred = deque()
    if is_on:
        _BACKWARD.deferred = collected
    try:
        yield collected
    finally:
        _BACKWARD.deferred = None


def is_deferring() -> bool:
    """Whether the work on weight gradients is being collected for a later pass."""
    return _BACKWARD.deferred is not None


def now_or_later(function: Callable[..., None], *arguments: object) -> None:
    """Call a function now, or queue the call if weight gradients are being deferred."""
    if _BACKWARD.deferred is None:
        function(*arguments)
    else:
        _BACKWARD.deferred.append(partial(function, *arguments))


def defer(function: Callable[..., None], *tensors: Tensor) -> None:
    """Queue a call for the deferred pass, on tensors that are an operator's arguments."""
    arguments = [x.detach() for x in tensors]
    if compiler.is_enabled():  # compiled code reuses their memory once the operator returns
        arguments = [x.clone() for x in arguments]
    now_or_later(function, *arguments)


class _WaitingTerm(NamedTuple):
    """A vector's gradient that has yet to be added to its `main_grad`."""

    main_grad: Tensor
    term: Tensor


class Accumulator:
    """Moves the gradients that autograd leaves in `.grad` to `.main_grad`.

    On a GPU, those of vectors wait for `flush`, which adds them all in a few launches.
    """

    def __init__(self) -> None:
        self._waiting: dict[int, _WaitingTerm] = {}  # by the parameter's id

    def take(self, parameter: Weight) -> None:
        """Take over a parameter's `.grad`. This is its post-accumulate hook."""
        term = parameter.grad
        parameter.grad = None
        if term is not None:
            now_or_later(self._add, parameter, term)

    def _add(self, parameter: Weight, term: Tensor) -> None:
        main_grad = parameter.main_grad
        assert main_grad is not None, "a frozen parameter got a gradient"
        if term.dim() != 1 or term.is_cpu:
            current(main_grad).add_(term)
            return
        if id(parameter) in self._waiting:  # one launch cannot add twice to the same tensor
            self.flush()
        self._waiting[id(parameter)] = _WaitingTerm(main_grad, term)

    def discard(self) -> None:
        """Forget the gradients that are waiting, without adding them."""
        self._waiting = {}

    def flush(self) -> None:
        """Add the gradients that are waiting to their `main_grad`."""
        if not self._waiting:
            return
        main_grads = [waiting.main_grad for waiting in self._waiting.values()]
        terms = [waiting.term for waiting in self._waiting.values()]
        # They are upcast together. With mixed types, each tensor would get a launch of its own.
        fp32_terms = torch.cat(terms).float().split([term.numel() for term in terms])
        foreach_add_(main_grads, fp32_terms)
        self._waiting = {}
