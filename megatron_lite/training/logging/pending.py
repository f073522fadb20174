"""Bringing the steps' losses and norms from the device to the host, many steps at a time.

Reading a value from a GPU makes the host wait, and leaves the GPU idle until the host has launched
more work. So a step's figures stay on the device until a log line, a save or a guard needs them.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_lite.arguments.flags.logging import LogConfig
from megatron_lite.model.context import Metric
from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.training.balance import StepBalance
from megatron_lite.training.progress import Progress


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


class _PendingStep(NamedTuple):
    """A step whose figures are still on the device."""

    step: StepFigures
    values: Tensor  # this rank's term of the loss, the two norms, and the balancer's figures
    recipe_metrics: list[Metric]


class PendingSteps:
    """A queue of the steps whose figures the host has not read yet. It also times the steps."""

    def __init__(
        self,
        config: LogConfig,
        optimizer: Optimizer,
        *,
        first_iteration: int,
        fetches_each_step: bool,
        has_recipe_metrics: bool,
    ) -> None:
        self._config = config
        self._optimizer = optimizer
        self._groups = optimizer.store.groups
        self._first_iteration = first_iteration
        # A CPU has already computed the figures, so there is no wait to avoid.
        self._fetches_each_step = fetches_each_step or self._groups.device.type == "cpu"
        self._has_recipe_metrics = has_recipe_metrics
        self._queue: list[_PendingStep] = []
        self._clock = time.perf_counter()

    def add(
        self,
        progress: Progress,
        batch_size: int,
        loss: Tensor,
        grad_norm: Tensor,
        balance: StepBalance,
    ) -> None:
        """Queue the step that `progress` has just counted, without waiting for the device."""
        config = self._config
        step = self._new_step(progress, batch_size)
        is_shown = step.has_log_line or config.tensorboard_dir or config.wandb_project
        if config.log_params_norm and is_shown:
            weight_norm = self._optimizer.weight_norm()
        else:
            weight_norm = torch.zeros_like(loss)
        values = torch.stack([loss, grad_norm, weight_norm])
        if balance.figures is not None:
            values = torch.cat([values, balance.figures])
        self._queue.append(_PendingStep(step, values, balance.recipe_metrics))

    def fetch_if_due(self) -> Iterator[StepFigures]:
        """Yield the queued steps if the newest is needed now, as for a log line, or else none."""
        if self._fetches_each_step or self._queue[-1].step.has_log_line:
            yield from self.fetch()

    def fetch(self) -> Iterator[StepFigures]:
        """Wait for the device, and yield all queued steps in order. Every rank must call this."""
        queue = self._queue
        if not queue:
            return
        self._queue = []
        values = torch.stack([pending.values for pending in queue], 1)  # [figures, steps]
        losses = values[0]
        self._groups.world.all_reduce(losses).wait()
        rows = values.T.tolist()
        seconds = self._lap() / len(queue)
        for pending, row in zip(queue, rows, strict=True):
            step = pending.step
            step.loss, step.grad_norm, step.weight_norm, *step.balance = row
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

    def _new_step(self, progress: Progress, batch_size: int) -> StepFigures:
        lr, _, _ = progress.rates
        is_first = progress.iteration == self._first_iteration
        return StepFigures(
            iteration=progress.iteration,
            consumed_samples=progress.consumed_samples,
            batch_size=batch_size,
            lr=lr,
            loss_scale=progress.loss_scale.value,
            is_first=is_first,
            has_log_line=is_first or progress.iteration % self._config.log_interval == 0,
        )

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
