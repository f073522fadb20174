"""Running a step's passes and its update: plainly, or as CUDA graphs that have been checked.

Before a graph is trusted, the same work is run plainly and replayed, and the results are compared.
After a difference or a failed capture on any rank, all ranks go on without graphs. They always
decide together, since NCCL needs a collective to be captured on all of its ranks or on none.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron_lite.graphs.capture import Graph
from megatron_lite.graphs.comparison import Fingerprint, Snapshot
from megatron_lite.graphs.passes import PassesGraph, Segment, segments_of
from megatron_lite.limits import allocating
from megatron_lite.messages import first_line, log
from megatron_lite.model.context import Metric
from megatron_lite.model.gpt import GPTModel
from megatron_lite.model.microbatch import Microbatch
from megatron_lite.optim.optimizer import Optimizer, Rates
from megatron_lite.parallel.pipeline.executor import forward_backward
from megatron_lite.parallel.zero.bucket import GRADIENT
from megatron_lite.torch_internals import drain_watchdog, free_cublas_workspaces

Outcome = tuple[Tensor, list[Metric]]  # this rank's term of the loss, and its metrics

# Large enough that a wrong update shows in the weights, which a warm-up's first rates are not.
REHEARSED_RATES = Rates(lr=0.1, weight_decay=0.5, embedding_lr=0.05, loss_scale=2.0)
REPEATABLE = 1e-3  # the tolerance for a loss or an update, whose sums have a fixed order


class StepRunner:
    """Runs each step plainly."""

    def __init__(self, model: GPTModel, optimizer: Optimizer) -> None:
        self.model = model
        self.optimizer = optimizer

    @allocating("a step's activations")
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

    @allocating("a step's activations")
    def forward_backward(self, batch: Sequence[Microbatch]) -> Outcome:
        if self._has_given_up or self._steps < self._plan.warmup_steps:
            return self._run_plainly(batch)
        segments = segments_of(batch, len(batch) if self._plan.holds_whole_step else 1)
        signatures = {segment.signature for segment in segments}
        if not signatures <= self._checked:
            return self._capture_and_check(batch, segments)
        if signatures <= self._passes.keys() or self._try_to_capture(segments):
            return self._replay(segments)
        return self._run_plainly(batch)

    def update(self, rates: Rates) -> Tensor:
        self._steps += 1
        if not self._passes:
            return super().update(rates)
        norm = self._replay_update(rates) if self._update else self._update_plainly(rates)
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

    def _run_plainly(self, batch: Sequence[Microbatch]) -> Outcome:
        self._store.start_postponed_gather()
        return super().forward_backward(batch)

    def _replay(self, segments: list[Segment]) -> Outcome:
        self._store.settle()
        loss, metrics = self._passes[segments[0].signature].replay(segments[0])
        for segment in segments[1:]:
            term, more = self._passes[segment.signature].replay(segment)
            loss = loss + term
            metrics += more
        return loss, metrics

    def _update_plainly(self, rates: Rates) -> Tensor:
        return self.optimizer.update(self.optimizer.rates_on_device(rates))

    def _replay_update(self, rates: Rates) -> Tensor:
        assert self._update
        return self._update.replay([self.optimizer.rates_on_device(rates)])

    def _capture_and_check(self, batch: Sequence[Microbatch], segments: list[Segment]) -> Outcome:
        """Run the passes plainly, and then by new graphs. Either way they count as run once."""
        self._free_graphs()  # there may be no room for a plain run beside them
        buffers = Snapshot(list(self.model.buffers()))
        outcome = self._run_plainly(batch)
        expected = self._fingerprints(outcome)
        has_overflowed = not all(fingerprint.is_finite for fingerprint in expected)
        if self._on_any_rank(has_overflowed):  # as fp16's first steps do; the next is tried
            return outcome

        states = None
        if self._plan.captures_update and not self._checked:
            states = Snapshot(self.optimizer.changed_tensors())
            expected.append(self._rehearse(self._update_plainly, states))
        if not self._try_to_capture(segments):  # which runs nothing, so the outcome stands
            return outcome
        of_update = [self._rehearse(self._replay_update, states)] if states else []
        buffers.restore()
        outcome = self._replay(segments)

        pairs = zip(expected, self._fingerprints(outcome) + of_update, strict=True)
        if self._on_any_rank(not all(plain.is_near(replayed) for plain, replayed in pairs)):
            self._give_up("a replay gave other results than a plain run of the same step")
            buffers.restore()
            return self._run_plainly(batch)
        if not self._checked:
            log.info("CUDA graphs: captured, and their first replay agreed with a plain run")
        self._checked |= {segment.signature for segment in segments}
        return outcome

    def _fingerprints(self, outcome: Outcome) -> list[Fingerprint]:
        loss, metrics = outcome
        gradients = [view for _, view in self._store.views(GRADIENT)]
        values = [metric.value.nan_to_num(0, 0, 0) for metric in metrics]  # any may be logged
        noisy = [Fingerprint.of(x, self._plan.tolerance) for x in (gradients, values) if x]
        return [Fingerprint.of([loss], REPEATABLE), *noisy]

    def _rehearse(self, update: Callable[[Rates], Tensor], states: Snapshot) -> Fingerprint:
        """Make an update, note its results, and undo it."""
        norm = update(REHEARSED_RATES)
        fingerprint = Fingerprint.of([norm, *states.tensors], REPEATABLE)
        states.restore()
        return fingerprint

    def _try_to_capture(self, segments: list[Segment]) -> bool:
        """On every rank. If it fails on any, the run gives up its graphs."""
        self._store.settle()
        torch.cuda.synchronize()
        for group in self.model.groups.connected():
            if not group.is_gloo:
                drain_watchdog(group.handle)
        free_cublas_workspaces()
        torch.cuda.empty_cache()  # the pool cannot take what plain code has freed
        failure = ""
        try:
            self._capture(segments)
        except Exception as error:
            failure = first_line(error)
            self._store.abandon_step()
        free_cublas_workspaces()  # the graphs' own are temporaries in their pool
        failures = [each for each in self._host.all_gather_object(failure) if each]
        if failures:
            self._give_up(f"capture failed with {failures[0]!r}")
        return not failures

    def _capture(self, segments: list[Segment]) -> None:
        for segment in segments:
            if segment.signature not in self._passes:
                graph = PassesGraph(self.model, self._store, segment, self._pool, self._stream)
                self._passes[segment.signature] = graph
        if not self._plan.captures_update:
            # The graphs now hold the memory in which the update had its temporaries.
            if torch.cuda.mem_get_info()[0] < self._plan.update_bytes:
                raise MemoryError("no memory is left for the optimizer's step")
        elif not self._update:
            rates = self.optimizer.rates_on_device(Rates(0.0, 0.0, 0.0, 1.0))
            self._update = Graph(
                lambda inputs: self.optimizer.update(*inputs), [rates], self._pool, self._stream
            )

    def _give_up(self, reason: str) -> None:
        log.warning("going on without CUDA graphs, which may be slower: %s", reason)
        self._has_given_up = True
        self._free_graphs()

    def _free_graphs(self) -> None:
        if self._passes:
            torch.cuda.synchronize()
            self.close()
            torch.cuda.empty_cache()
        self._pool = torch.cuda.graph_pool_handle()  # torch frees a pool with its last graph

    def _on_any_rank(self, condition: bool) -> bool:
        return self._host.count(condition) != [0]
