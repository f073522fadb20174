"""Running a step's forward and backward passes and its update, with or without CUDA graphs.

A plain run is one without graphs. Before a graph is trusted, the same work is run plainly and
replayed, and the results are compared.

After a difference or a failed capture on any rank, all ranks go on without graphs. They always
decide together, since NCCL needs a collective to be captured on all of its ranks or on none.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_lite.allocation import allocating
from megatron_lite.messages import first_line, log
from megatron_lite.model.gpt import GPTModel
from megatron_lite.model.microbatch import Microbatch
from megatron_lite.optim.optimizer import Optimizer, Rates
from megatron_lite.parallel.zero.bucket import GRADIENT
from megatron_lite.step.executor import Outcome, forward_backward
from megatron_lite.step.graphs.capture import Graph
from megatron_lite.step.graphs.comparison import Fingerprint, Snapshot
from megatron_lite.step.graphs.passes import PassesGraph, Segment, Signature, segments_of
from megatron_lite.torch_internals import drain_watchdog, free_cublas_workspaces

# Large enough that a wrong update shows in the weights, which a warm-up's first rates are not.
REHEARSED_RATES = Rates(lr=0.1, weight_decay=0.5, embedding_lr=0.05, loss_scale=2.0)
TIGHT_TOLERANCE = 1e-3  # for a loss or an update, whose sums have a fixed order


class StepRunner:
    """Runs the two halves of a training step, the passes and the update, without CUDA graphs."""

    def __init__(self, model: GPTModel, optimizer: Optimizer) -> None:
        self.model = model
        self.optimizer = optimizer

    @allocating("a step's activations")
    def forward_backward(self, batch: Sequence[Microbatch]) -> Outcome:
        """Run the passes of a step's microbatches, and leave their gradient in the store."""
        self.optimizer.store.start_postponed_gather()
        return forward_backward(self.model, self.optimizer.store, batch)

    def update(
        self, lr: float, weight_decay: float, embedding_lr: float, loss_scale: float
    ) -> Tensor:
        """Take the optimizer's step, and return the gradient's norm."""
        if self.model.options.qk_clip:  # which changes the new weights before they are gathered
            self.optimizer.store.postpone_gather()
            return self._update_plainly(Rates(lr, weight_decay, embedding_lr, loss_scale))
        return self.optimizer.step(lr, weight_decay, embedding_lr, loss_scale=loss_scale)

    def make_room(self) -> None:
        """Prepare for an evaluation, which needs the new weights and the activations' memory."""
        self.optimizer.store.start_postponed_gather()

    def _update_plainly(self, rates: Rates) -> Tensor:
        return self.optimizer.update(self.optimizer.rates_on_device(rates))


@dataclass(frozen=True, kw_only=True)
class GraphPlan:
    """What a run captures in CUDA graphs, from which step on, and how closely it checks them."""

    warmup_steps: int  # run without graphs, after each start
    holds_whole_step: bool  # or else a graph holds one microbatch
    captures_update: bool  # the optimizer's step gets a graph too
    update_bytes: int  # the temporaries of an update that is not captured
    tolerance: float  # the relative error that is allowed between two gradients of one batch


class GraphRunner(StepRunner):
    """Runs training steps as CUDA graphs, each captured and checked when a step first needs it."""

    def __init__(self, model: GPTModel, optimizer: Optimizer, plan: GraphPlan) -> None:
        super().__init__(model, optimizer)
        self._plan = plan
        self._store = optimizer.store
        self._host = model.groups.host
        self._stream = torch.cuda.Stream()  # the default stream cannot be captured
        self._pool = torch.cuda.graph_pool_handle()
        self._passes: dict[Signature, PassesGraph] = {}
        self._update: Graph | None = None
        self._checked: set[Signature] = set()  # a graph that is captured again needs no new check
        self._steps = 0
        self._has_given_up = False

    @allocating("a step's activations")
    def forward_backward(self, batch: Sequence[Microbatch]) -> Outcome:
        if self._has_given_up or self._steps < self._plan.warmup_steps:
            return self._run_plainly(batch)
        segment_size = len(batch) if self._plan.holds_whole_step else 1
        segments = segments_of(batch, segment_size)
        signatures = {segment.signature for segment in segments}
        if not signatures <= self._checked:
            return self._capture_and_check(batch, segments)
        if signatures <= self._passes.keys():
            return self._replay(segments)
        if self._try_to_capture(segments):  # they passed their check, and have been freed since
            return self._replay(segments)
        return self._run_plainly(batch)

    def update(
        self, lr: float, weight_decay: float, embedding_lr: float, loss_scale: float
    ) -> Tensor:
        self._steps += 1
        if not self._passes:
            return super().update(lr, weight_decay, embedding_lr, loss_scale)
        rates = Rates(lr, weight_decay, embedding_lr, loss_scale)
        norm = self._replay_update(rates) if self._update else self._update_plainly(rates)
        self._store.postpone_gather()  # the next step's first graph all-gathers the weights
        return norm

    def make_room(self) -> None:
        """Gather the weights for an evaluation, and free the graphs, whose memory it cannot use.

        The next step captures them again.
        """
        super().make_room()
        self._free_graphs()

    def close(self) -> None:
        """Destroy the graphs without waiting for the device, which may hang if a rank failed."""
        for passes in self._passes.values():
            passes.graph.destroy()
        if self._update:
            self._update.destroy()
        self._passes = {}
        self._update = None

    def _run_plainly(self, batch: Sequence[Microbatch]) -> Outcome:
        return super().forward_backward(batch)

    def _replay(self, segments: list[Segment]) -> Outcome:
        """Replay the graph of each segment, and add up their losses and metrics."""
        self._store.settle()
        loss, metrics = self._passes[segments[0].signature].replay(segments[0])
        for segment in segments[1:]:
            segment_loss, segment_metrics = self._passes[segment.signature].replay(segment)
            loss = loss + segment_loss
            metrics += segment_metrics
        return Outcome(loss, metrics)

    def _replay_update(self, rates: Rates) -> Tensor:
        assert self._update
        return self._update.replay([self.optimizer.rates_on_device(rates)])

    def _capture_and_check(self, batch: Sequence[Microbatch], segments: list[Segment]) -> Outcome:
        """Capture a step's graphs, and compare their replay with a plain run of the same step.

        The passes run up to three times, but change the gradients and buffers as if they ran once.
        """
        self._free_graphs()  # there may be no room for a plain run beside them
        buffers = Snapshot(list(self.model.buffers()))
        outcome = self._run_plainly(batch)
        expected = self._fingerprints(outcome)
        has_overflowed = not all(fingerprint.is_finite for fingerprint in expected)
        if self._on_any_rank(has_overflowed):  # which proves nothing, so the next step is tried
            return outcome

        # The optimizer's graph is checked once, along with the first graphs of the passes.
        states = None
        if self._plan.captures_update and not self._checked:
            states = Snapshot(self.optimizer.changed_tensors())
            expected.append(self._rehearse(self._update_plainly, states))
        if not self._try_to_capture(segments):  # capture runs nothing, so the outcome stands
            return outcome
        replayed_update = []
        if states is not None:
            replayed_update.append(self._rehearse(self._replay_update, states))
        buffers.restore()
        outcome = self._replay(segments)

        pairs = zip(expected, self._fingerprints(outcome) + replayed_update, strict=True)
        agrees = all(plain.is_near(replayed) for plain, replayed in pairs)
        if self._on_any_rank(not agrees):
            self._give_up("a replay gave other results than a plain run of the same step")
            buffers.restore()
            return self._run_plainly(batch)
        if not self._checked:
            log.info("CUDA graphs: captured, and their first replay agreed with a plain run")
        self._checked |= {segment.signature for segment in segments}
        return outcome

    def _fingerprints(self, outcome: Outcome) -> list[Fingerprint]:
        """Fingerprint the loss, the gradients and the metrics of the passes that just ran."""
        loss, metrics = outcome
        gradients = [view for _, view in self._store.views(GRADIENT)]
        # A metric that is not finite is only logged, and must not count as an overflow.
        values = [metric.value.nan_to_num(0, 0, 0) for metric in metrics]
        noisy = []
        if gradients:
            noisy.append(Fingerprint.of(gradients, self._plan.tolerance))
        if values:
            noisy.append(Fingerprint.of(values, self._plan.tolerance))
        return [Fingerprint.of([loss], TIGHT_TOLERANCE), *noisy]

    def _rehearse(self, update: Callable[[Rates], Tensor], states: Snapshot) -> Fingerprint:
        """Take an optimizer step at fixed rates, fingerprint its results, and undo it."""
        norm = update(REHEARSED_RATES)
        fingerprint = Fingerprint.of([norm, *states.tensors], TIGHT_TOLERANCE)
        states.restore()
        return fingerprint

    def _try_to_capture(self, segments: list[Segment]) -> bool:
        """Capture the graphs that these segments lack, and return whether every rank succeeded.

        If any rank fails, the run gives up its graphs.
        """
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
        failures = [reason for reason in self._host.all_gather_object(failure) if reason]
        if failures:
            self._give_up(f"capture failed with {failures[0]!r}")
        return not failures

    def _capture(self, segments: list[Segment]) -> None:
        """Capture this rank's missing graphs: the segments', and the optimizer's if planned."""
        for segment in segments:
            if segment.signature not in self._passes:
                graph = PassesGraph(self.model, self._store, segment, self._pool, self._stream)
                self._passes[segment.signature] = graph
        if not self._plan.captures_update:
            # The graphs now hold the memory in which the update had its temporaries.
            free_bytes, _ = torch.cuda.mem_get_info()
            if free_bytes < self._plan.update_bytes:
                raise MemoryError("no memory is left for the optimizer's step")
        elif not self._update:
            placeholder = Rates(lr=0.0, weight_decay=0.0, embedding_lr=0.0, loss_scale=1.0)
            rates = self.optimizer.rates_on_device(placeholder)
            self._update = Graph(
                lambda inputs: self.optimizer.update(*inputs), [rates], self._pool, self._stream
            )

    def _give_up(self, reason: str) -> None:
        """Turn CUDA graphs off for the rest of the run, with a notice."""
        log.warning("going on without CUDA graphs, which may be slower: %s", reason)
        self._has_given_up = True
        self._free_graphs()

    def _free_graphs(self) -> None:
        """Destroy all graphs, and hand their memory back to the device."""
        if self._passes:
            torch.cuda.synchronize()
            self.close()
            torch.cuda.empty_cache()
        self._pool = torch.cuda.graph_pool_handle()  # torch frees a pool with its last graph

    def _on_any_rank(self, condition: bool) -> bool:
        return self._host.count(condition) != [0]
