"""Runs this stage's actions for one global batch. One stage alone is gradient accumulation."""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_lite.allocation import allocating
from megatron_lite.kernels.fp8 import casts as fp8_casts
from megatron_lite.kernels.gradients import Deferred, deferring
from megatron_lite.model.context import Metric
from megatron_lite.model.gpt import GPTModel
from megatron_lite.model.microbatch import Microbatch
from megatron_lite.parallel.collectives import Work
from megatron_lite.parallel.pipeline.schedule import (
    BACKWARD,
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


@allocating("a step's activations")
def forward_backward(
    model: GPTModel,
    store: ParameterStore,
    batch: Sequence[Microbatch],
    *,
    is_first: bool = True,
    is_last: bool = True,
) -> tuple[Tensor, list[Metric]]:
    """Leave the global batch's gradient in the store, and return this rank's term of its loss.

    The batch may come in several calls. `is_first` and `is_last` then say which this one is.
    """
    if is_first:
        store.zero_gradients()
    if is_first and model.fp8_weights:
        model.fp8_weights.mark_stale()
    with fp8_casts.reusing(model.fp8_weights):
        results = _execute(model, batch, store, is_last)
    if is_last:
        store.finish_gradients()
    return results


@torch.no_grad()
def forward_only(model: GPTModel, batch: Sequence[Microbatch]) -> Tensor:
    loss, _ = _execute(model.eval(), batch, None)
    model.train()
    return loss


def warm_up(model: GPTModel, store: ParameterStore, microbatch: Microbatch) -> None:
    """Compile all stages at once. In a real step, each would wait for the one before."""
    like = next(model.parameters())
    for index, chunk in enumerate(model.chunks):
        # Random, since equal tokens would all go to the same experts.
        x = like.new_empty(model.activation_shape(microbatch)).normal_().requires_grad_()
        y, _ = model(microbatch, None if chunk.is_first else x, index)
        y.backward(None if chunk.is_last else torch.zeros_like(y))
        store.end_backward()


def _execute(
    model: GPTModel, batch: Sequence[Microbatch], store: ParameterStore | None, is_last: bool = True
) -> tuple[Tensor, list[Metric]]:
    group, like = model.groups.pipeline, next(model.parameters())
    pipeline = Pipeline(group.size, len(model.chunks), len(batch), model.schedule, bool(store))
    holders = stages_by_depth(group.size, len(model.chunks), model.schedule)
    inbox: dict[Pass, tuple[Tensor, Work]] = {}
    outbox: dict[Pass, Tensor] = {}
    awaiting_backward: dict[tuple[int, int], tuple[Tensor | None, Tensor, list[Tensor]]] = {}
    awaiting_weights: dict[tuple[int, int], Deferred] = {}
    metrics: list[Metric] = []
    running_totals: dict[int, Tensor] = {}
    in_flight: deque[list[Work]] = deque([[]])  # by the pass after which they were posted
    loss = torch.zeros((), device=like.device)
    is_captured = like.is_cuda and torch.cuda.is_current_stream_capturing()
    messenger = StagedMessages(group) if is_captured else group

    def forward(work: Pass, x: Tensor | None) -> None:
        if x is not None:
            x.requires_grad_(store is not None)
        y, emitted = model(batch[work.microbatch], x, work.chunk, running_totals)
        if store:
            weight = batch[work.microbatch].weight
            losses = [m.value * (weight * m.loss_weight) for m in emitted if m.loss_weight]
            awaiting_backward[work.chunk, work.microbatch] = x, y, losses
            metrics.extend(each._replace(value=each.value.detach()) for each in emitted)
            store.watch(y.detach(), holders.index(group.index, work.chunk * group.size))
        if not model.chunks[work.chunk].is_last:
            hand_on(work, y.detach())
        elif model.groups.tensor.index == 0:  # every tensor rank has the same loss
            loss.add_(y.detach())

    def backward(work: Pass, grad: Tensor | None) -> None:
        assert store
        x, y, losses = awaiting_backward.pop((work.chunk, work.microbatch))
        store.in_last_backward = is_last and work.microbatch == len(batch) - 1
        with deferring(pipeline.defers_weights) as awaiting_weights[work.chunk, work.microbatch]:
            torch.autograd.backward([y, *losses], [grad, *[None] * len(losses)])
            store.end_backward()
        if x is not None:
            hand_on(work, torch.zeros_like(x) if x.grad is None else x.grad)

    @torch.no_grad()
    def weights(work: Pass) -> None:
        assert store
        store.in_last_backward = is_last and work.microbatch == len(batch) - 1
        deferred = awaiting_weights.pop((work.chunk, work.microbatch))
        while deferred:
            deferred.popleft()()

    def hand_on(work: Pass, result: Tensor) -> None:
        stage, consumer = pipeline.consumer(group.index, work)  # type: ignore[misc]
        if stage == group.index:  # at the bottom of a V
            inbox[consumer] = result.contiguous(), Work()
        else:
            outbox[work] = result.contiguous()

    def exchange(action: Exchange) -> None:
        shape = model.activation_shape(batch[0])
        landings = [(peer, like.new_empty(shape)) for peer, _ in action.receives]
        posted = messenger.exchange([(peer, outbox.pop(w)) for peer, w in action.sends], landings)
        for (_, work), (_, tensor) in zip(action.receives, landings, strict=True):
            inbox[work] = tensor, posted
        in_flight[-1].append(posted)

    for action in actions_of(pipeline)[group.index]:
        if isinstance(action, Exchange):
            exchange(action)
        elif action.kind == WEIGHTS:
            weights(action)
        else:
            # What was posted before the previous pass is due by now; waiting frees what it sent.
            for due in in_flight.popleft() if len(in_flight) > 1 else ():
                due.wait()
            received, arrival = inbox.pop(action, (None, Work()))
            arrival.wait()
            {FORWARD: forward, BACKWARD: backward}[action.kind](action, received)
            in_flight.append([])
    for posted in in_flight:
        for due in posted:
            due.wait()
    return loss, metrics
