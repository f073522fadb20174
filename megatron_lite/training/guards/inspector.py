"""Inspecting a step between its backward pass and its update: --rerun-mode, --rollback-on-spike.

A suspect step has one of three causes. If a rerun gives other figures, it was a faulty device,
which is named here. Otherwise it was this batch or the weights, which `rollback.py` tells apart.
"""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_lite.arguments.flags.checkpoint import GuardConfig
from megatron_lite.messages import listed, log
from megatron_lite.model.microbatch import Microbatch
from megatron_lite.step.executor import Outcome
from megatron_lite.step.runner import StepRunner
from megatron_lite.training.guards.checks import Guards
from megatron_lite.training.guards.ranks import gather_with_names
from megatron_lite.training.guards.rollback import RollbackGuard
from megatron_lite.training.guards.tape import Tape, first_differs_in_sending
from megatron_lite.training.logging.gauges import Gauges
from megatron_lite.training.progress import Progress

GPU_NOISE = 1e-2  # the relative difference between two runs of kernels that add in any order


@dataclass(frozen=True)
class _Attempt:
    """One run of a step's forward and backward passes, with its figures on the host."""

    outcome: Outcome
    loss: float
    grad_norm: float
    tape: Tape

    def __str__(self) -> str:
        return f"the loss is {self.loss:.4g} and the gradient's norm {self.grad_norm:.4g}"


class StepInspector:
    """Looks at a step's loss and gradient before its update, and reruns or rejects a suspect step.

    That makes the host wait for each step, so it does nothing unless a flag asks for it.
    """

    def __init__(
        self,
        config: GuardConfig,
        runner: StepRunner,
        progress: Progress,
        rollback: RollbackGuard,
        gauges: Gauges,
        guards: Guards,
        *,
        is_fp16: bool,
        is_deterministic: bool,
    ) -> None:
        self._config = config
        self._runner = runner
        self._groups = runner.model.groups
        self._progress = progress
        self._rollback = rollback
        self._gauges = gauges
        self._guards = guards
        self._is_fp16 = is_fp16
        self._reruns = config.rerun_mode == "validate_results"
        is_exact = is_deterministic or self._groups.device.type == "cpu"
        self._noise = 0.0 if is_exact else GPU_NOISE
        # These last from `recording` to `review`.
        self._tape = Tape()
        self._saved_buffers: list[tuple[Tensor, Tensor]] = []  # each buffer, with its copy

    def recording(self) -> contextlib.AbstractContextManager[None]:
        """A context around the forward and backward passes, which keeps what `review` needs."""
        if not self._config.look_before_update:
            return contextlib.nullcontext()
        self._saved_buffers = [(buffer, buffer.clone()) for buffer in self._runner.model.buffers()]
        return self._taping(self._tape)

    def review(self, outcome: Outcome, batch: Sequence[Microbatch]) -> Outcome | None:
        """Return the outcome to update the weights by, or None if the batch is to be skipped.

        That outcome may be a rerun's. If the weights are already harmed, this raises `RollBack`.
        """
        if not self._config.look_before_update:
            return outcome
        attempt = self._measure(outcome, self._tape)
        self._tape = Tape()
        if self._reruns and (self._is_bad(attempt) or self._has_large_gradient(attempt)):
            attempt = self._rerun(attempt, batch)

        is_rejected = self._config.rollback_on_spike and self._is_bad(attempt)
        if is_rejected:
            self._restore_buffers()
        self._saved_buffers = []
        if is_rejected:
            self._rollback.reject_step(attempt.loss, str(attempt), self._explain(attempt))
            return None
        self._rollback.accept_step()
        return attempt.outcome

    def _taping(self, tape: Tape) -> contextlib.AbstractContextManager[None]:
        """A context whose collectives are recorded on `tape`, if steps may be rerun."""
        if self._reruns:
            return self._groups.observed_by(tape)
        return contextlib.nullcontext()

    def _measure(self, outcome: Outcome, tape: Tape) -> _Attempt:
        """Bring the global loss and gradient norm of the passes that just ran to the host."""
        with self._taping(tape):
            figures = torch.stack([outcome.loss, self._runner.optimizer.gradient_norm()])
            figures = figures / self._progress.loss_scale.value
            self._groups.world.all_reduce(figures[:1]).wait()  # the norm is global already
        loss, grad_norm = figures.tolist()
        return _Attempt(outcome, loss, grad_norm, tape)

    def _explain(self, attempt: _Attempt) -> str:
        """Name the layer and the samples behind the passes that just ran."""
        progress = self._progress
        batch_size = self._gauges.batch_size_at(progress.consumed_samples)
        sums = torch.cat(self._gauges.measure(attempt.outcome.metrics, batch_size))
        self._groups.world.all_reduce(sums).wait()
        values = sums.cpu().double().numpy()
        loss_scale = progress.loss_scale.value
        details = self._gauges.read(values, progress.consumed_samples, batch_size, loss_scale)
        return self._guards.explain(details, attempt.loss, attempt.grad_norm)

    def _is_bad(self, attempt: _Attempt) -> bool:
        """Whether the loss spikes, or the gradient is not finite other than by fp16's overflow."""
        if not math.isfinite(attempt.grad_norm) and not self._is_fp16:
            return True
        return not self._progress.health.is_ordinary(attempt.loss)

    def _has_large_gradient(self, attempt: _Attempt) -> bool:
        norm = attempt.grad_norm
        return math.isfinite(norm) and self._progress.health.is_large_norm(norm)

    def _restore_buffers(self) -> None:
        """Undo what the forward pass did to the model's buffers."""
        for buffer, saved in self._saved_buffers:
            buffer.data.copy_(saved)

    def _rerun(self, first: _Attempt, batch: Sequence[Microbatch]) -> _Attempt:
        """Run a suspect step's passes again, and say in a notice what the comparison shows."""
        self._restore_buffers()
        tape = Tape()
        with self._taping(tape):
            outcome = self._runner.forward_backward(batch)
        second = self._measure(outcome, tape)

        finding = f"at iteration {self._progress.iteration + 1} {first}"
        if self._agree(first, second):
            log.warning(
                "%s, and the same in a repeat: the cause is the data or the weights, or a device "
                "that always fails",
                finding,
            )
        else:
            log.warning(
                "%s, but in a repeat %s: the device of %s is faulty. The repeat is used; move the "
                "job off that device",
                finding,
                second,
                listed(self._faulty_ranks(first, second)),
            )
        return second

    def _agree(self, first: _Attempt, second: _Attempt) -> bool:
        """Whether two runs of a step gave the same loss and norm, but for the device's noise."""
        return torch.allclose(
            torch.tensor([first.loss, first.grad_norm]),
            torch.tensor([second.loss, second.grad_norm]),
            rtol=self._noise,
            atol=0,
            equal_nan=True,
        )

    def _faulty_ranks(self, first: _Attempt, second: _Attempt) -> list[str]:
        """Name the ranks where two runs of a step diverged, or all if the tapes do not tell."""
        is_source = first_differs_in_sending(first.tape, second.tape, self._noise)
        reports = gather_with_names(self._groups.host, is_source)
        sources = [report.rank_name for report in reports if report.value]
        if sources:
            return sources
        return [report.rank_name for report in reports]
