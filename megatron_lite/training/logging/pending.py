"""Bringing the steps' losses and norms from the device to the host, many steps at a time.

Reading a value from a GPU makes the host wait, and leaves the GPU idle until the host has launched
more work. So a step's figures stay on the device until a log line, a save or a guard needs them.
A CPU has no such wait, but it checks and logs many quick steps at once for little more than one.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_lite.arguments.flags.logging import LogConfig
from megatron_lite.messages import log
from megatron_lite.model.context import Metric
from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.training.balance import StepBalance
from megatron_lite.training.logging.gauges import Gauges, StepDetails
from megatron_lite.training.progress import Progress

LONGEST_CPU_DELAY = 2.0  # seconds


@dataclass(kw_only=True)
class StepFigures:
    """What the guards and the log know of one finished training step."""

    iteration: int
    consumed_samples: int
    batch_size: int
    lr: float
    loss_scale: float
    is_first: bool  # since this start, so its time includes compilation
    has_log_line: bool

    # These are filled in when the step is fetched from the device.
    seconds: float = 0.0
    loss: float = math.nan
    grad_norm: float = math.nan  # not finite if the update was skipped
    weight_norm: float = 0.0
    balance: Sequence[float] = ()  # for `Balancer.read`
    recipe_metrics: dict[str, float] = field(default_factory=dict)  # only on rank 0
    details: StepDetails | None = None  # None if the batch was skipped
    notices: list[str] = field(default_factory=list)

    def notify(self, notice: str) -> None:
        """Print a notice, and keep it for this step's line of `metrics.jsonl`."""
        log.warning("%s", notice)
        self.notices.append(notice)


class _PendingStep(NamedTuple):
    """A step whose figures are still on the device."""

    step: StepFigures
    terms: Tensor  # this rank's terms of the loss and of what the gauges measure
    values: Tensor  # what all ranks have alike: the two norms, and the balancer's figures
    recipe_metrics: list[Metric]


class PendingSteps:
    """A queue of the steps whose figures the host has not read yet. It also times the steps."""

    def __init__(
        self,
        config: LogConfig,
        optimizer: Optimizer,
        gauges: Gauges,
        *,
        first_iteration: int,
        fetches_each_step: bool,
        has_recipe_metrics: bool,
    ) -> None:
        self._config = config
        self._optimizer = optimizer
        self._gauges = gauges
        self._groups = optimizer.store.groups
        self._first_iteration = first_iteration
        self._fetches_each_step = fetches_each_step
        self._has_recipe_metrics = has_recipe_metrics
        self._queue: list[_PendingStep] = []
        self._clock = time.perf_counter()

    def add(
        self,
        progress: Progress,
        batch_size: int,
        loss: Tensor,
        grad_norm: Tensor,
        details: Sequence[Tensor],
        balance: StepBalance,
    ) -> None:
        """Queue the step that `progress` has just counted, without waiting for the device.

        `details` is what `Gauges.measure` gave.
        """
        config = self._config
        step = self._new_step(progress, batch_size)
        is_shown = step.has_log_line or config.tensorboard_dir or config.wandb_project
        if config.log_params_norm and is_shown:
            weight_norm = self._optimizer.weight_norm()
        else:
            weight_norm = torch.zeros_like(loss)
        values = torch.stack([grad_norm, weight_norm])
        if balance.figures is not None:
            values = torch.cat([values, balance.figures])
        terms = torch.cat([loss.view(1), *details])
        recipe_metrics = [metric for metric in balance.recipe_metrics if metric.is_named]
        self._queue.append(_PendingStep(step, terms, values, recipe_metrics))

    def reports_layers(self, iteration: int) -> bool:
        """Whether --log-layers reports this step."""
        return self._config.log_layers and self._has_log_line(iteration)

    def fetch_if_due(self) -> Iterator[StepFigures]:
        """Yield the queued steps if the newest is needed now, as for a log line, or else none."""
        if self._fetches_each_step or self._queue[-1].step.has_log_line or self._is_due_on_cpu():
            yield from self.fetch()

    def fetch(self) -> Iterator[StepFigures]:
        """Wait for the device, and yield all queued steps in order. Every rank must call this."""
        queue = self._queue
        if not queue:
            return
        self._queue = []
        sums = torch.cat([pending.terms for pending in queue])
        self._groups.world.all_reduce(sums).wait()
        together = torch.cat([sums, *(pending.values for pending in queue)])
        on_host = together.cpu().numpy().astype(np.float64)  # the one wait
        rows = on_host[len(sums) :].reshape(len(queue), -1).tolist()
        seconds = self._lap() / len(queue)
        start = 0
        for pending, row in zip(queue, rows, strict=True):
            step = pending.step
            own_sums = on_host[start : start + len(pending.terms)]
            start += len(own_sums)
            step.loss = float(own_sums[0])
            first_sample = step.consumed_samples - step.batch_size
            step.details = self._gauges.read(
                own_sums[1:], first_sample, step.batch_size, step.loss_scale
            )
            step.grad_norm, step.weight_norm, *step.balance = row
            step.seconds = seconds
            if self._has_recipe_metrics:
                step.recipe_metrics = self._average(pending.recipe_metrics)
            yield step

    def skipped_step(self, progress: Progress, batch_size: int) -> StepFigures:
        """The figures of a step whose batch was skipped. The queue must be empty."""
        step = self._new_step(progress, batch_size)
        step.seconds = self._lap()
        if self._config.log_params_norm:
            step.weight_norm = float(self._optimizer.weight_norm())
        return step

    def restart_clock(self) -> None:
        """Leave the time since the last fetch, spent on saving or evaluating, out of any step's."""
        self._lap()

    def _is_due_on_cpu(self) -> bool:
        """Whether this is a CPU, whose queued steps have waited long enough or have met a NaN."""
        if self._groups.device.type != "cpu":
            return False
        if self._groups.world.size > 1:  # the ranks' clocks would not agree
            return True
        grad_norm, *_ = self._queue[-1].values.tolist()
        return not math.isfinite(grad_norm) or time.perf_counter() - self._clock > LONGEST_CPU_DELAY

    def _new_step(self, progress: Progress, batch_size: int) -> StepFigures:
        lr, _, _ = progress.rates
        return StepFigures(
            iteration=progress.iteration,
            consumed_samples=progress.consumed_samples,
            batch_size=batch_size,
            lr=lr,
            loss_scale=progress.loss_scale.value,
            is_first=progress.iteration == self._first_iteration,
            has_log_line=self._has_log_line(progress.iteration),
        )

    def _has_log_line(self, iteration: int) -> bool:
        return iteration == self._first_iteration or iteration % self._config.log_interval == 0

    def _lap(self) -> float:
        """Return the seconds since the last lap, and begin a new one."""
        start = self._clock
        self._clock = time.perf_counter()
        return self._clock - start

    def _average(self, metrics: list[Metric]) -> dict[str, float]:
        """Average a recipe's metrics by name, over all layers, microbatches and ranks."""
        values = []
        if metrics:
            values = torch.stack([metric.value for metric in metrics]).tolist()
        # The names travel too, since pipeline stages may have different metrics.
        named = [(metric.name, value) for metric, value in zip(metrics, values, strict=True)]
        by_name = defaultdict(list)
        for named_on_rank in self._groups.host.gather_object(named):
            for name, value in named_on_rank:
                by_name[name].append(value)
        return {name: sum(found) / len(found) for name, found in by_name.items()}
