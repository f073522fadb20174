"""Running a step's passes and its update: plainly, or as CUDA graphs that have been checked.

Before a graph is trusted, the same work is run plainly and replayed, and the results are compared.
After a difference or a failed capture on any rank, all ranks go on without graphs. They always
decide together, since NCCL needs a collective to be captured on all of its ranks or on none.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from megatron_lite.graphs.capture import Graph
from megatron_lite.graphs.fingerprint import Fingerprint
from megatron_lite.graphs.passes import PassesGraph, Segment, segments_of
from megatron_lite.messages import first_line, log
from megatron_lite.model.context import Metric
from megatron_lite.model.gpt import GPTModel, Microbatch
from megatron_lite.optim.optimizer import Optimizer, Rates
from megatron_lite.pipeline.executor import forward_backward
from megatron_lite.state.bucket import GRADIENT

Result = TypeVar("Result")
Outcome = tuple[Tensor, list[Metric]]  # this rank's term of the loss, and its metrics

UPDATE = "the optimizer's step"  # its graph's signature
REPEATABLE = 1e-3  # the tolerance for a loss or an update, whose sums have a fixed order


class StepRunner:
    """Runs each step plainly."""

    def __init__(self, model: GPTModel, optimizer: Optimizer) -> None:
        self.model = model
        self.optimizer = optimizer

    def forward_backward(self, batch: Sequence[Microbatch]) -> Outcome:
        """Leave the global batch's gradient in the store."""
        return forward_backward(self.model, self.optimizer.store, batch)

    def update(self, rates: Rates) -> Tensor:
        """Step the weights, and return the gradient's norm."""
        lr, weight_decay, embedding_lr, loss_scale = rates
        return self.optimizer.step(lr, weight_decay, embedding_lr, loss_scale=loss_scale)

    def make_room(self) -> None:
        """Before an evaluation, which needs the weights and the memory of the activations."""


@dataclass(frozen=True, kw_only=True)
class GraphPlan:
    """What a run captures."""

    warmup_steps: int
    holds_whole_step: bool  # or else a graph holds one microbatch
    captures_update: bool
    update_bytes: int  # the temporaries of an update that is not captured
    tolerance: float  # between two gradients of one batch


class GraphRunner(StepRunner):
    """Captures each graph when a step first needs it."""

    def __init__(self, model: GPTModel, optimizer: Optimizer, plan: GraphPlan) -> None:
        super().__init__(model, optimizer)
        self._plan = plan
        self._store = optimizer.store
        self._host = model.groups.host
        self._stream = torch.cuda.Stream()  # the default stream cannot be captured
        self._pool = torch.cuda.graph_pool_handle()
        self._passes: dict[Any, PassesGraph] = {}  # by signature
        self._update: Graph | None = None
        self._checked: set[Any] = set()  # signatures, which outlive their graphs
        self._steps = 0
        self._has_given_up = False

    def forward_backward(self, batch: Sequence[Microbatch]) -> Outcome:
        run_plainly = partial(self._run_passes_plainly, batch)
        if self._has_given_up or self._steps < self._plan.warmup_steps:
            return run_plainly()
        segments = segments_of(batch, len(batch) if self._plan.holds_whole_step else 1)
        signatures = {segment.signature for segment in segments}
        capture = partial(self._capture_passes, segments)
        replay = partial(self._replay_passes, segments)
        if not signatures <= self._checked:
            buffers = list(self.model.buffers())
            return self._check(signatures, run_plainly, capture, replay, buffers, self._of_passes)
        if signatures <= self._passes.keys() or self._succeeds(capture):
            return replay()
        return run_plainly()

    def update(self, rates: Rates) -> Tensor:
        self._steps += 1
        if self._has_given_up or not self._checked:
            return super().update(rates)
        on_device = self.optimizer.rates_on_device(rates)
        norm = self._update_weights(on_device)
        self._store.postpone_gather()
        return norm

    def make_room(self) -> None:
        """The graphs are captured again afterwards. Their memory is of no use to other code."""
        self._store.start_postponed_gather()
        self._free_graphs()

    def close(self) -> None:
        """It does not wait for the device, which may never finish if another rank has failed."""
        for passes in self._passes.values():
            passes.graph.destroy()
        if self._update:
            self._update.destroy()
        self._passes = {}
        self._update = None

    def _run_passes_plainly(self, batch: Sequence[Microbatch]) -> Outcome:
        self._store.start_postponed_gather()
        return super().forward_backward(batch)

    def _capture_passes(self, segments: list[Segment]) -> None:
        self._store.settle()
        for segment in segments:
            if segment.signature not in self._passes:
                graph = PassesGraph(self.model, self._store, segment, self._pool, self._stream)
                self._passes[segment.signature] = graph
        # The graphs now hold the memory in which the update had its temporaries.
        torch.empty(self._plan.update_bytes, dtype=torch.uint8, device=self.model.groups.device)

    def _replay_passes(self, segments: list[Segment]) -> Outcome:
        self._store.settle()
        loss, metrics = self._passes[segments[0].signature].replay(segments[0])
        for segment in segments[1:]:
            term, more = self._passes[segment.signature].replay(segment)
            loss = loss + term
            metrics += more
        return loss, metrics

    def _of_passes(self, outcome: Outcome) -> list[Fingerprint]:
        loss, metrics = outcome
        gradients = [view for _, view in self._store.views(GRADIENT)]
        noisy = [gradients, [metric.value for metric in metrics]]
        fingerprints = [Fingerprint.of(each, self._plan.tolerance) for each in noisy if each]
        return [Fingerprint.of([loss], REPEATABLE), *fingerprints]

    def _update_weights(self, rates: Tensor) -> Tensor:
        run_plainly = partial(self.optimizer.update, rates)
        if not self._plan.captures_update:
            return run_plainly()

        def capture() -> None:
            self._update = Graph(
                lambda inputs: self.optimizer.update(*inputs), [rates], self._pool, self._stream
            )

        def replay() -> Tensor:
            assert self._update
            return self._update.replay([rates])

        if UPDATE not in self._checked:
            changed = self.optimizer.changed_tensors()
            return self._check({UPDATE}, run_plainly, capture, replay, changed, self._of_update)
        if self._update or self._succeeds(capture):
            return replay()
        return run_plainly()

    def _of_update(self, norm: Tensor) -> list[Fingerprint]:
        return [Fingerprint.of([norm, *self.optimizer.changed_tensors()], REPEATABLE)]

    def _check(
        self,
        signatures: set[Any],
        run_plainly: Callable[[], Result],
        capture: Callable[[], None],
        replay: Callable[[], Result],
        changed: Sequence[Tensor],
        fingerprints_of: Callable[[Result], list[Fingerprint]],
    ) -> Result:
        """Do some work plainly and then by new graphs, each time from the same `changed` tensors.

        Whatever comes of it, the work has been done once, and its result is returned.
        """
        self._free_graphs()  # there may be no room for a plain run beside them
        before = [x.to("cpu", copy=True) for x in changed]

        def undo() -> None:
            for x, values in zip(changed, before, strict=True):
                x.data.copy_(values)

        result = run_plainly()
        expected = fingerprints_of(result)
        has_overflowed = not all(fingerprint.is_finite for fingerprint in expected)
        if self._on_any_rank(has_overflowed):  # as fp16's first steps do; the next is tried
            return result
        if not self._succeeds(capture):  # which ran nothing, so the result stands
            return result
        undo()
        result = replay()
        pairs = zip(expected, fingerprints_of(result), strict=True)
        agrees = all(plain.is_near(replayed) for plain, replayed in pairs)
        if self._on_any_rank(not agrees):
            self._give_up("a replay gave other results than a plain run of the same step")
            undo()
            return run_plainly()
        if not self._checked:
            log.info("CUDA graphs: captured, and their first replay agreed with a plain run")
        self._checked |= signatures
        return result

    def _succeeds(self, capture: Callable[[], None]) -> bool:
        """Capture on every rank. If that fails on any, the run gives up its graphs."""
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # the pool cannot take what plain code has freed
        failure = ""
        try:
            capture()
        except Exception as error:
            failure = first_line(error)
            self._store.abandon_step()
        if failure := next(filter(None, self._host.share(failure)), ""):
            self._give_up(f"capture failed with {failure!r}")
        return not failure

    def _give_up(self, reason: str) -> None:
        log.warning("going on without CUDA graphs, which may be slower: %s", reason)
        self._has_given_up = True
        self._free_graphs()

    def _free_graphs(self) -> None:
        if self._passes or self._update:
            torch.cuda.synchronize()
            self.close()
            torch.cuda.empty_cache()
        self._pool = torch.cuda.graph_pool_handle()  # torch frees a pool with its last graph

    def _on_any_rank(self, condition: bool) -> bool:
        return self._host.count(condition) != [0]
