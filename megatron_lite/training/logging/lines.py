"""The training log's line for each interval of steps, in Megatron-LM's format."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime

from megatron_lite.arguments.flags.logging import LogConfig
from megatron_lite.messages import log
from megatron_lite.training.logging.pending import StepFigures
from megatron_lite.training.logging.throughput import Throughput


@dataclass
class _Interval:
    """Totals over the steps since the last multiple of --log-interval."""

    losses: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    steps: int = 0
    samples: int = 0  # that were trained on
    seconds: float = 0.0
    skipped: int = 0
    nans: int = 0


class TrainingLog:
    """Adds up the steps of each --log-interval, and prints one line for them."""

    def __init__(
        self, config: LogConfig, throughput: Throughput | None, last_iteration: int
    ) -> None:
        self._config = config
        self._throughput = throughput
        self._last_iteration = last_iteration
        self._interval = _Interval()

    def add_step(
        self, step: StepFigures, losses: Mapping[str, float], metrics: Mapping[str, float]
    ) -> None:
        """Count a step. A line shows the interval's mean `losses`, and its last `metrics`."""
        self._interval.samples += step.batch_size
        if not math.isfinite(step.loss):
            self._interval.nans += 1
        for name, value in losses.items():
            self._interval.losses[name].append(value)
        self._end_step(step, metrics)

    def add_skipped_step(self, step: StepFigures) -> None:
        """Count a step whose batch was skipped."""
        self._end_step(step, {})

    def _end_step(self, step: StepFigures, metrics: Mapping[str, float]) -> None:
        """Add the step's time, print its line if it has one, and begin a new interval if due."""
        interval = self._interval
        interval.steps += 1
        interval.seconds += step.seconds
        if not math.isfinite(step.grad_norm):
            interval.skipped += 1
        if step.has_log_line:
            log.info("%s |", " | ".join(self._fields(step, metrics)))
        if step.iteration % self._config.log_interval == 0:
            self._interval = _Interval()
        elif step.is_first:  # its time includes compilation, and would spoil the next line
            interval.steps = 0
            interval.samples = 0
            interval.seconds = 0.0

    def _fields(self, step: StepFigures, metrics: Mapping[str, float]) -> list[str]:
        """The fields of the line that ends at this step."""
        interval = self._interval
        speed = None
        if self._throughput:
            speed = self._throughput.speed(interval.samples, interval.seconds)

        now = f"{datetime.now():%Y-%m-%d %H:%M:%S.%f}"
        fields = [
            f" [{now}] iteration {step.iteration:8d}/{self._last_iteration:8d}",
            f"consumed samples: {step.consumed_samples:12d}",
            f"elapsed time per iteration (ms): {1000 * interval.seconds / interval.steps:.1f}",
        ]
        if speed:
            decimals = 1 if speed.flops > 1e13 else 3
            fields.append(f"throughput per GPU (TFLOP/s/GPU): {speed.flops / 1e12:.{decimals}f}")
        fields.append(f"learning rate: {step.lr:.6E}")
        fields.append(f"global batch size: {step.batch_size:5d}")
        for name, values in interval.losses.items():
            fields.append(f"{name}: {sum(values) / len(values):.6E}")
        fields.append(f"loss scale: {step.loss_scale:.1f}")
        if math.isfinite(step.grad_norm):
            fields.append(f"grad norm: {step.grad_norm:.3f}")
        if self._config.log_params_norm:
            fields.append(f"params norm: {step.weight_norm:.3f}")
        fields.append(f"number of skipped iterations: {interval.skipped:3d}")
        fields.append(f"number of nan iterations: {interval.nans:3d}")

        # The fields that Megatron lacks come last, where they disturb no parser of its log.
        if speed:
            fields.append(f"tokens per second: {speed.tokens_per_second:.0f}")
            fields.append(f"utilisation: {speed.mfu:.1%}")
        for name, value in metrics.items():
            fields.append(f"{name}: {value:.6E}")
        return fields
