"""Looking at a step before its update is made, and mending what is wrong with no one's help.

A suspect step has one of three causes. If a repeat gives other figures, it was a device. Otherwise,
if the weights still do well on the batch before, it is this batch, which is passed over. If they do
not, earlier batches harmed them, and the run goes back to a good checkpoint to pass over those.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from megatron_lite.messages import UserError, listed, log
from megatron_lite.model.context import Metric
from megatron_lite.model.microbatch import Microbatch
from megatron_lite.step.runner import StepRunner
from megatron_lite.training.guards import tape
from megatron_lite.training.guards.checks import name_of_rank
from megatron_lite.training.guards.health import RECENT_STEPS, highest_ordinary
from megatron_lite.training.progress import Progress
from megatron_lite.training.settings import Settings

WIDENING = 4  # times as many batches are passed over, each time that a rollback did not help
GPU_NOISE = 1e-2  # between two runs of kernels that add in any order


class StartAgain(Exception):
    def __init__(self, iteration: int) -> None:
        self.iteration = iteration


@dataclass(frozen=True)
class _Attempt:
    result: tuple[Tensor, list[Metric]]
    loss: float
    norm: float
    tape: tape.Tape

    def __str__(self) -> str:
        return f"the loss is {self.loss:.4g} and the gradient's norm {self.norm:.4g}"


class Healer:
    def __init__(
        self,
        settings: Settings,
        runner: StepRunner,
        progress: Progress,
        loss_on_last_batch: Callable[..., float],
        starting_points: Callable[[], list[int]],
    ) -> None:
        self._settings, self._config, self._progress = settings, settings.guards, progress
        self._runner = runner
        self._model = runner.model
        self._optimizer = runner.optimizer
        self._health = progress.health
        self._loss_on_last_batch, self._starting_points = loss_on_last_batch, starting_points
        self._reruns = self._config.rerun_mode == "validate_results"
        self._batch_before_last: int | None = None  # its first sample

    def forward_backward(self, batch: list[Microbatch]) -> tuple[Tensor, list[Metric]] | None:
        """None if the batch is to be passed over."""
        if not self._config.look_before_update:
            return self._runner.forward_backward(batch)
        buffers = [(buffer, buffer.clone()) for buffer in self._model.buffers()]

        def undo() -> None:
            for buffer, before in buffers:
                buffer.data.copy_(before)

        attempt = self._attempt(batch)
        is_large = math.isfinite(attempt.norm) and self._health.is_large(attempt.norm)
        if self._reruns and (self._is_bad(attempt) or is_large):
            undo()
            first, attempt = attempt, self._attempt(batch)
            self._compare(first, attempt)
        if not (self._config.rollback_on_spike and self._is_bad(attempt)):
            self._batch_before_last = self._health.last_batch
            return attempt.result
        undo()
        now, usual = self._progress.iteration, self._health.usual
        sign = f"at iteration {now + 1} {attempt}, against a usual loss of {usual:.4g}"
        if self._health.last_batch is not None:
            bar = highest_ordinary(usual)
            bar = min(bar, (usual + attempt.loss) / 2) if attempt.loss > bar else bar
            if not self._loss_on_last_batch() <= bar:
                self._roll_back(sign)
        self._record(sign, now, [now])
        return None

    def check_last_update(self) -> None:
        """Roll back if the last step of a run or a phase did harm, which no next step can show."""
        if not self._config.rollback_on_spike or self._health.last_batch is None:
            return
        # An update flatters the batch that it was made for, so the one before is tried too.
        loss = self._loss_on_last_batch()
        if self._health.is_ordinary(loss) and self._batch_before_last is not None:
            loss = self._loss_on_last_batch(self._batch_before_last)
        if not self._health.is_ordinary(loss):
            self._roll_back(
                f"after iteration {self._progress.iteration} the loss is {loss:.4g}, against a "
                f"usual loss of {self._health.usual:.4g}"
            )

    def require_finite_weights(self) -> None:
        """An update can ruin them though its loss and gradient were fine."""
        has_nan = any(bool(buffer.isnan().any()) for buffer in self._model.buffers())
        [buffers_with_nan] = self._model.groups.host.count(has_nan)  # infinity may be a mask's
        if math.isfinite(self._optimizer.weight_norm()) and not buffers_with_nan:
            return
        sign = f"after iteration {self._progress.iteration} the weights are not finite, or vast"
        if self._config.rollback_on_spike:
            self._roll_back(sign)
        raise UserError(
            f"{sign}, so they are not saved; go on from the last checkpoint with a lower --lr or "
            "--weight-decay, or a larger --adam-eps"
        )

    def _attempt(self, batch: list[Microbatch]) -> _Attempt:
        scale = self._progress.loss_scale.value
        with tape.recording(self._model.groups, self._reruns) as recorded:
            result = self._runner.forward_backward(batch)
            figures = torch.stack([result[0], self._optimizer.gradient_norm()]) / scale
            self._model.groups.world.all_reduce(figures[:1]).wait()
        loss, norm = figures.tolist()
        return _Attempt(result, loss, norm, recorded)

    def _is_bad(self, attempt: _Attempt) -> bool:
        norm_is_fine = math.isfinite(attempt.norm) or self._settings.precision.fp16  # an overflow
        return not (norm_is_fine and self._health.is_ordinary(attempt.loss))

    def _compare(self, first: _Attempt, second: _Attempt) -> None:
        groups, step = self._model.groups, self._progress.iteration + 1
        is_exact = groups.device.type == "cpu" or self._settings.parallel.deterministic_mode
        noise = 0.0 if is_exact else GPU_NOISE
        one, other = (torch.tensor([each.loss, each.norm]) for each in (first, second))
        if torch.allclose(one, other, rtol=noise, atol=0, equal_nan=True):
            log.warning(
                "at iteration %d %s, and the same in a repeat: the cause is the data or the "
                "weights, or a device that always fails", step, first,
            )  # fmt: skip
            return
        is_source = tape.differs_of_itself(first.tape, second.tape, noise)
        reports = groups.host.all_gather_object((is_source, name_of_rank(groups.host)))
        names = [name for is_source, name in reports if is_source] or [n for _, n in reports]
        log.warning(
            "at iteration %d %s, but in a repeat %s: the device of %s is faulty. The repeat is "
            "used; move the job off that device", step, first, second, listed(names),
        )  # fmt: skip

    def _roll_back(self, sign: str) -> None:
        now, health = self._progress.iteration, self._health
        # The data of an earlier phase is not at hand, so a rollback stays within this one.
        earliest = max((n for n in self._settings.training.transitions if n < now), default=0)
        points = [n for n in self._starting_points() if earliest <= n < now]
        skipped = health.skipped | set(self._settings.training.iterations_to_skip)
        trained = (n for n in range(now - 1, min(points, default=now) - 1, -1) if n not in skipped)
        failed = sum(  # the rollbacks near this step, which did not help
            each["went_to"] < each["iteration"] - 1 and abs(now - each["iteration"]) < RECENT_STEPS
            for each in health.rollbacks
        )
        if not (batches := sorted(islice(trained, WIDENING**failed))):
            raise UserError(
                f"{sign}, and there is no good checkpoint to roll back to; give --ckpt-step an "
                "earlier one, or a lower --lr"
            )
        # Batches that were passed over since the harm was done were blamed for it, wrongly.
        health.rollbacks[:] = [
            each
            for each in health.rollbacks
            if not (batches[0] < each["went_to"] == each["iteration"] - 1)
        ]
        self._record(sign, target := max(n for n in points if n <= batches[0]), batches)
        raise StartAgain(target)

    def _record(self, sign: str, target: int, batches: list[int]) -> None:
        rollbacks, most, now = self._health.rollbacks, self._config.max_rollbacks, self._progress
        if len(rollbacks) >= most:
            raise UserError(
                f"{sign}, and --max-rollbacks {most} is used up; go on from the last checkpoint "
                "with a lower --lr or mended data, or raise that limit"
            )
        rollbacks.append({"iteration": now.iteration + 1, "went_to": target, "skipped": batches})
        log.warning(
            "%s. Rollback %d of at most %d: going on from iteration %d%s, as with "
            "--iterations-to-skip %s", sign, len(rollbacks), most, target,
            ", whose weights are unharmed" * (target == now.iteration), " ".join(map(str, batches)),
        )  # fmt: skip
