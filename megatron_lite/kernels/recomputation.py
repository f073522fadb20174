"""Selective recomputation: running a part of a block again in backward, to keep less of it.

`recomputed` keeps a function's input and nothing from inside it. That gains little for a norm or
an activation, since the next layer saves the result. `recomputed_with_result` drops that too.

A compiled graph needs only `checkpoint` for both, as the compiler chooses what to save from the
whole block. The rest of this file does the same for a block that runs eagerly.

Korthikanti et al., "Reducing Activation Recomputation in Large Transformer Models" (2022),
https://arxiv.org/abs/2205.05198
"""

import contextlib
import re
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from megatron_lite import torch_internals

Result = TypeVar("Result")

# The operators whose results are kept all the same. Attention costs too much to repeat. A router's
# choices are small, need other ranks, and could change if a fused kernel rounded otherwise.
_KEPT_OPERATORS = re.compile(r"attention|attn|topk|sort_by_expert|plan_dispatch|sum_expert_counts")


def _policy(_: object, operator: object, *args: object, **kwargs: object) -> CheckpointPolicy:
    if _KEPT_OPERATORS.search(str(operator)):
        return CheckpointPolicy.MUST_SAVE
    return CheckpointPolicy.MUST_RECOMPUTE


_CONTEXTS_OF_POLICY = partial(create_selective_checkpoint_contexts, _policy)


def recomputed(
    function: Callable[[Tensor], Result],
    x: Tensor,
    *,
    may_draw: bool = False,
    drops_input: bool = False,
) -> Result:
    """Return `function(x)`, which runs again in backward in place of saving anything.

    Say `may_draw` if the function may use torch's generator, whose state is then restored, and
    `drops_input` if x comes from `recomputed_with_result`.
    """
    run = partial(
        checkpoint, use_reentrant=False, preserve_rng_state=may_draw, context_fn=_CONTEXTS_OF_POLICY
    )
    if drops_input and torch.compiler.is_compiling():
        # The compiler would save what one checkpoint hands straight to the next. A negation on each
        # side of the border parts the two.
        return run(lambda negated: function(-negated), -x)
    return run(function, x)


def recomputed_with_result(
    function: Callable[[Tensor], Tensor], x: Tensor, *, may_draw: bool = False
) -> Tensor:
    """Return `function(x)`, which within `dropping_results` not even a later layer keeps."""
    if not torch.is_grad_enabled():
        return function(x)
    run = partial(checkpoint, use_reentrant=False, preserve_rng_state=may_draw)
    if torch.compiler.is_compiling():
        return run(function, x)

    def function_that_saves_its_result(x: Tensor) -> tuple[Tensor, Tensor]:
        y = function(x)
        return y, _SaveForBackward.apply(y)

    y, handle = run(function_that_saves_its_result, x)
    storage = y.untyped_storage()
    if handle.requires_grad and storage is not x.untyped_storage():
        # The mark is on the storage, so that any view of the result has it too.
        vars(storage)["dropped_result"] = _DroppedResult(handle, torch_internals.version_of(y))
    return y


def dropping_results(is_on: bool) -> contextlib.AbstractContextManager[Any]:
    """A context in which autograd saves a way to recompute each result that may be dropped."""
    if not is_on or torch.compiler.is_compiling():
        return contextlib.nullcontext()
    return saved_tensors_hooks(_pack, _unpack)


def keep_results(*results: Tensor) -> None:
    """Have later layers save these tensors themselves, even if they are results that may drop."""
    if torch.compiler.is_compiling():
        return
    for result in results:
        vars(result.untyped_storage()).pop("dropped_result", None)


class _SaveForBackward(torch.autograd.Function):
    """Saves a tensor, so that a checkpoint around it brings that tensor back when it is read."""

    @staticmethod
    def forward(ctx: Any, y: Tensor) -> Tensor:
        ctx.save_for_backward(y)
        return y.new_empty(0)


class _DroppedResult:
    """The result of a recomputed function, which comes back when the backward pass first needs it.

    The function's own backward pass then uses the same recomputation.
    """

    def __init__(self, handle: Tensor, version: int) -> None:
        self._node: Any = handle.grad_fn
        self.version = version  # a later one means that the result was changed in place

    @cached_property
    def value(self) -> Tensor:
        return self._node.saved_tensors[0].detach()


class _DroppedView(NamedTuple):
    """What autograd holds in place of a view of a dropped result."""

    result: _DroppedResult
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


def _pack(saved: Tensor) -> Tensor | _DroppedView:
    result = getattr(saved.untyped_storage(), "dropped_result", None)
    if result is None or result.version != torch_internals.version_of(saved):
        return saved.detach()  # a node that held its own output would never be freed
    return _DroppedView(result, saved.shape, saved.stride(), int(saved.storage_offset()))


def _unpack(packed: Tensor | _DroppedView) -> Tensor:
    if isinstance(packed, Tensor):
        return packed
    return packed.result.value.as_strided(packed.shape, packed.strides, packed.offset)
