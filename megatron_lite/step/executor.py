"""Running one pipeline stage's schedule: the forward and backward passes of a global batch.

With a single stage, that is plain gradient accumulation over the microbatches.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_lite.allocation import allocating
from megatron_lite.kernels.fp8 import casts as fp8_casts
from megatron_lite.kernels.gradients import Deferred, deferring
from megatron_lite.model.context import (
    LARGEST_LOGITS,
    SAMPLE_LOSSES,
    TOKENS_CHOSEN,
    TOKENS_KEPT,
    Metric,
)
from megatron_lite.model.gpt import GPTModel
from megatron_lite.model.microbatch import Microbatch
from megatron_lite.parallel.collectives import Work
from megatron_lite.parallel.pipeline.schedule import (
    FORWARD,
    WEIGHTS,
    Exchange,
    Pass,
    Pipeline,
    actions_of,
)
from megatron_lite.parallel.pipeline.stages import stages_by_depth
from megatron_lite.parallel.pipeline.staging import StagedMessages
from megatron_lite.parallel.zero.store import ParameterStore


class Outcome(NamedTuple):
    """What the passes of a batch give, apart from the gradients."""

    loss: Tensor  # this rank's term; the sum over all ranks is the batch's loss
    metrics: list[Metric]  # what the layers reported, such as their auxiliary losses


@allocating("a step's activations")
def forward_backward(
    model: GPTModel,
    store: ParameterStore,
    batch: Sequence[Microbatch],
    *,
    is_first: bool = True,
    is_last: bool = True,
) -> Outcome:
    """Run the forward and backward passes of a global batch, and leave its gradient in the store.

    The batch may come in several calls. `is_first` and `is_last` then say which this one is.
    """
    if is_first:
        store.zero_gradients()
        if model.fp8_weights:
            model.fp8_weights.mark_stale()
    with fp8_casts.reusing(model.fp8_weights):
        outcome = _Executor(model, batch, store, ends_step=is_last).run()
    if is_last:
        store.finish_gradients()
    return outcome


@torch.no_grad()
def forward_only(model: GPTModel, batch: Sequence[Microbatch]) -> Tensor:
    """Run a batch's forward passes in evaluation mode, and return this rank's term of its loss."""
    model.eval()
    outcome = _Executor(model, batch, store=None).run()
    model.train()
    return outcome.loss


def warm_up(model: GPTModel, store: ParameterStore, microbatch: Microbatch) -> None:
    """Compile all pipeline stages at once. In a real step, each would wait for the one before."""
    for index, chunk in enumerate(model.chunks):
        # Random, since equal tokens would all go to the same experts.
        x = _new_message(model, microbatch, chunk.layers.start).normal_().requires_grad_()
        y, _ = model(microbatch, None if chunk.is_first else x, index)
        y.backward(None if chunk.is_last else torch.zeros_like(y))
        store.end_backward()


def _new_message(model: GPTModel, microbatch: Microbatch, layer: int) -> Tensor:
    """Allocate what passes between two stages, either way, at the border before `layer`."""
    shape = model.message_shape(microbatch, layer)
    return torch.empty(shape, dtype=model.dtype, device=model.groups.device)


def _reported(metric: Metric, share: Tensor | None) -> Tensor:
    """A metric's value, scaled so that a batch's padding changes no sum and no mean of it."""
    value = metric.value.detach()
    if share is None or metric.name == LARGEST_LOGITS:  # padding repeats a real microbatch
        return value
    if metric.name in (TOKENS_CHOSEN, TOKENS_KEPT, SAMPLE_LOSSES):
        return value * share.sign()
    return value * share


class _Incoming(NamedTuple):
    """The activations or the gradient that a pass takes, which may still be on their way."""

    tensor: Tensor
    arrival: Work


class _SavedForward(NamedTuple):
    """What a forward pass leaves for its backward pass."""

    x: Tensor | None  # the input; None for the first chunk, which takes tokens
    y: Tensor  # the output; the loss, for the last chunk
    auxiliary_losses: list[Tensor]


class _Executor:
    """Carries out this stage's list of actions for some microbatches, once.

    Without a `store`, it runs forward passes only. `ends_step` says that no more microbatches
    follow, so that the last backward pass may start to reduce the gradients over the ranks.
    """

    def __init__(
        self,
        model: GPTModel,
        batch: Sequence[Microbatch],
        store: ParameterStore | None,
        *,
        ends_step: bool = True,
    ) -> None:
        group = model.groups.pipeline
        num_chunks = len(model.chunks)
        has_backward = store is not None
        self._model = model
        self._batch = batch
        self._store = store
        self._last_microbatch = len(batch) - 1 if ends_step else None
        self._stage = group.index
        self._pipeline = Pipeline(group.size, num_chunks, len(batch), model.schedule, has_backward)
        self._stages_by_depth = stages_by_depth(group.size, num_chunks, model.schedule)
        device = model.groups.device

        self._loss = torch.zeros((), device=device)
        self._metrics: list[Metric] = []
        self._running_totals: dict[int, Tensor] = {}  # that layers carry between microbatches
        # By chunk and microbatch.
        self._awaiting_backward: dict[tuple[int, int], _SavedForward] = {}
        self._awaiting_weights: dict[tuple[int, int], Deferred] = {}

        is_captured = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        self._messenger = StagedMessages(group) if is_captured else group
        self._inbox: dict[Pass, _Incoming] = {}  # by the pass that takes it
        self._outbox: dict[Pass, Tensor] = {}  # by the pass that made it
        self._in_flight: deque[list[Work]] = deque([[]])  # the exchanges posted after each pass

    def run(self) -> Outcome:
        """Run every pass and exchange of this stage, in the schedule's order."""
        # `actions_of` adds the exchanges to a schedule's passes, such as those of 1F1B.
        for action in actions_of(self._pipeline)[self._stage]:
            if isinstance(action, Exchange):
                self._exchange(action)
            elif action.kind == WEIGHTS:
                self._weight_gradients(action)
            else:
                self._run_pass(action)
        while self._in_flight:
            self._finish_oldest_exchanges()
        return Outcome(self._loss, self._metrics)

    def _run_pass(self, work: Pass) -> None:
        """Wait for the input of a forward or backward pass, if it takes one, and run the pass."""
        # What was posted before the previous pass is due by now, and waiting frees what it sent.
        if len(self._in_flight) > 1:
            self._finish_oldest_exchanges()
        received = None
        if work in self._inbox:
            received, arrival = self._inbox.pop(work)
            arrival.wait()
        if work.kind == FORWARD:
            self._forward(work, received)
        else:
            self._backward(work, received)
        self._in_flight.append([])

    def _forward(self, work: Pass, x: Tensor | None) -> None:
        """Run a microbatch forward through one chunk, from `x`, the previous chunk's output."""
        model = self._model
        microbatch = self._batch[work.microbatch]
        if x is not None:
            x.requires_grad_(self._store is not None)
        y, metrics = model(microbatch, x, work.chunk, self._running_totals)

        if self._store is not None:
            auxiliary_losses = []
            weight = microbatch.weight
            if microbatch.share is not None:
                weight = weight * microbatch.share.sign()
            for metric in metrics:
                if metric.loss_weight:
                    auxiliary_losses.append(metric.value * (weight * metric.loss_weight))
                self._metrics.append(metric._replace(value=_reported(metric, microbatch.share)))
            saved = _SavedForward(x, y, auxiliary_losses)
            self._awaiting_backward[work.chunk, work.microbatch] = saved
            # For observers, such as the search for the pass in which a NaN arose.
            depth = self._stages_by_depth.index(self._stage, work.chunk * self._pipeline.stages)
            self._store.watch(y.detach(), depth)

        if not model.chunks[work.chunk].is_last:
            self._hand_on(work, y.detach())
        elif model.groups.tensor.index == 0:  # every tensor-parallel rank has the same loss
            self._loss.add_(y.detach())

    def _backward(self, work: Pass, grad: Tensor | None) -> None:
        """Run a microbatch backward through one chunk. `grad` is that of the chunk's output.

        A zero-bubble schedule defers the weights' gradients to a later pass of their own.
        """
        assert self._store is not None
        x, y, auxiliary_losses = self._awaiting_backward.pop((work.chunk, work.microbatch))
        self._store.in_last_backward = work.microbatch == self._last_microbatch
        with deferring(self._pipeline.defers_weights) as deferred:
            self._awaiting_weights[work.chunk, work.microbatch] = deferred
            no_grads = [None for _ in auxiliary_losses]  # a scalar loss needs none
            torch.autograd.backward([y, *auxiliary_losses], [grad, *no_grads])
            self._store.end_backward()
        if x is not None:
            self._hand_on(work, torch.zeros_like(x) if x.grad is None else x.grad)

    @torch.no_grad()
    def _weight_gradients(self, work: Pass) -> None:
        """Compute the weights' gradients that a backward pass deferred."""
        assert self._store is not None
        self._store.in_last_backward = work.microbatch == self._last_microbatch
        deferred = self._awaiting_weights.pop((work.chunk, work.microbatch))
        while deferred:  # each is popped, so that its tensors are freed once it has run
            compute_gradient = deferred.popleft()
            compute_gradient()

    def _hand_on(self, work: Pass, result: Tensor) -> None:
        """Keep a pass's result for the pass that takes it, on this stage or on a neighbour."""
        consumer = self._pipeline.consumer(self._stage, work)
        assert consumer is not None
        stage, next_pass = consumer
        if stage == self._stage:  # at the bottom of a V-shaped schedule
            self._inbox[next_pass] = _Incoming(result.contiguous(), Work())
        else:
            self._outbox[work] = result.contiguous()

    def _exchange(self, action: Exchange) -> None:
        """Post sends to the neighbouring stages and receives from them, without waiting."""
        receives = [(peer, self._room_for_input(work)) for peer, work in action.receives]
        sends = [(peer, self._outbox.pop(work)) for peer, work in action.sends]
        posted = self._messenger.exchange(sends, receives)
        for (_, work), (_, tensor) in zip(action.receives, receives, strict=True):
            self._inbox[work] = _Incoming(tensor, posted)
        self._in_flight[-1].append(posted)

    def _room_for_input(self, work: Pass) -> Tensor:
        """Allocate the activations or the gradient that a pass takes from a neighbouring stage."""
        layers = self._model.chunks[work.chunk].layers
        border = layers.start if work.kind == FORWARD else layers.stop
        return _new_message(self._model, self._batch[0], border)

    def _finish_oldest_exchanges(self) -> None:
        for posted in self._in_flight.popleft():
            posted.wait()
