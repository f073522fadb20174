"""Megatron's log lines and charts, and the progress bar.

A step's loss and norm stay on the device until something needs them, so that the host does not wait
for the GPU at each step.
"""

import math
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from itertools import chain

import torch
from torch import Tensor

from megatron_lite.messages import log
from megatron_lite.model.context import Metric
from megatron_lite.monitor.bar import ProgressBar
from megatron_lite.monitor.weights_and_biases import start_wandb
from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.planning.compute import flops_per_token, peak_flops
from megatron_lite.settings import Settings
from megatron_lite.training.guards import Guards
from megatron_lite.training.progress import Progress
from megatron_lite.training.result import Result


@dataclass(frozen=True)
class _Step:
    iteration: int
    consumed_samples: int
    batch_size: int
    rate: float
    loss_scale: float
    figures: Tensor  # this rank's term of the loss, the gradient's norm, the weights' norm
    metrics: list[Metric]


@dataclass
class _Interval:
    """The steps since the last log line."""

    losses: list[float] = field(default_factory=list)
    steps: int = 0
    samples: int = 0
    seconds: float = 0.0
    skipped: int = 0
    nans: int = 0


class Reporter:
    def __init__(
        self,
        settings: Settings,
        optimizer: Optimizer,
        guards: Guards,
        progress: Progress,
        cleanup: ExitStack,
    ) -> None:
        self._settings, self._optimizer, self._groups = settings, optimizer, optimizer.store.groups
        self._guards, self.result = guards, Result(progress.iteration)
        self._first = progress.iteration + 1
        self._last = settings.training.end(progress.iteration, progress.consumed_samples)[0]
        self._pending: list[_Step] = []
        self._interval, self._events, self._bar = _Interval(), None, None
        speaks = self._groups.host.index == 0
        self._wandb = start_wandb(settings) if speaks and settings.log.wandb_project else None
        if self._wandb:
            cleanup.callback(self._wandb.close)
        if speaks and sys.stdout.isatty():
            self._bar = ProgressBar(self._last)
            cleanup.callback(self._bar.close)
        if speaks and settings.log.tensorboard_dir:
            from megatron_lite.monitor.events import EventWriter  # slow to import

            is_training = not settings.training.skip_train
            self._events = EventWriter(
                settings.log.tensorboard_dir,
                progress.iteration,
                is_training,
                settings.checkpoint.save,
            )
            cleanup.callback(self._events.close)
        self._flops_per_token = 0
        if settings.log.log_throughput:  # which may time the device, so not during a step
            self._flops_per_token = flops_per_token(
                settings.architecture, settings.training.seq_length, settings.recipe
            )
            self._peak = peak_flops(self._groups.device, settings.precision.name)
        self._clock = time.perf_counter()

    def step(
        self,
        progress: Progress,
        batch_size: int,
        loss: Tensor,
        grad_norm: Tensor,
        metrics: list[Metric],
    ) -> None:
        config, iteration = self._settings.log, progress.iteration
        is_logged = iteration % config.log_interval == 0 or iteration == self._first
        weighs = config.log_params_norm and (
            is_logged or config.tensorboard_dir or config.wandb_project
        )
        weight_norm = self._optimizer.weight_norm() if weighs else torch.zeros_like(loss)
        figures, scale = torch.stack([loss, grad_norm, weight_norm]), progress.loss_scale.value
        self._pending.append(
            _Step(
                iteration,
                progress.consumed_samples,
                batch_size,
                progress.rates[0],
                scale,
                figures,
                metrics,
            )
        )
        if is_logged or loss.is_cpu:
            self.flush()
        if self._bar:
            tokens = progress.consumed_samples * self._settings.training.seq_length
            self._bar.update(iteration, tokens, self.result.loss)

    def flush(self) -> None:
        """Bring the pending steps to the host. Raises if one of them must end the run."""
        steps, self._pending = self._pending, []
        if not steps:
            return
        figures = torch.stack([step.figures for step in steps], 1)
        self._groups.world.all_reduce(figures[0]).wait()
        rows, now = figures.T.tolist(), time.perf_counter()
        seconds, self._clock = (now - self._clock) / len(steps), now
        for step, row in zip(steps, rows, strict=True):
            self._record(step, seconds, self._means(step.metrics), *row)

    def evaluation(self, progress: Progress, name: str, loss: float, is_final: bool) -> None:
        """`name` is the split's: "test", "valid", or one of several as "valid-0"."""
        kind, suffix = (
            ("test", "") if name == "test" else ("validation", name.removeprefix("valid"))
        )
        perplexity, training = math.exp(min(20, loss)), self._settings.training
        log.info(
            " validation%s loss at iteration %d%s | lm loss value: %.6E | lm loss PPL: %.6E |",
            suffix, progress.iteration, f" on {kind} set" * is_final, loss, perplexity,
        )  # fmt: skip
        setattr(self.result, f"{kind}_loss", loss)
        was_due = progress.iteration % training.eval_interval == 0 and not training.skip_train
        if not (kind == "validation" and is_final and was_due):  # one point for each iteration
            scalars = {f"lm loss {kind}{suffix}": loss}
            if self._settings.log.log_validation_ppl_to_tensorboard:
                scalars[f"lm loss {kind}{suffix} ppl"] = perplexity
            self._chart(scalars, progress.iteration, progress.consumed_samples)
        self._clock = time.perf_counter()

    @contextmanager
    def saving(self, iteration: int) -> Iterator[None]:
        """Nothing is saved before its steps are checked, and saving is no part of their time."""
        self.flush()
        yield
        if self._events:
            self._events.begin_file(iteration)
        self._clock = time.perf_counter()

    def _means(self, metrics: list[Metric]) -> dict[str, float]:
        """Over all layers, microbatches and ranks. Each stage may have names of its own."""
        found = defaultdict(list)
        if self._settings.recipe.runs_in_blocks:
            values = torch.stack([each.value for each in metrics]).tolist() if metrics else []
            pairs = [(each.name, value) for each, value in zip(metrics, values, strict=True)]
            for name, value in chain(*self._groups.host.collect(pairs)):
                found[name].append(value)
        return {name: sum(values) / len(values) for name, values in found.items()}

    def _record(
        self,
        step: _Step,
        seconds: float,
        metrics: dict[str, float],
        loss: float,
        grad_norm: float,
        weight_norm: float,
    ) -> None:
        self._guards.check(step.iteration, loss, grad_norm)
        config, interval, skipped = self._settings.log, self._interval, not math.isfinite(grad_norm)
        interval.steps += 1
        interval.samples += step.batch_size
        interval.seconds += seconds
        interval.skipped += skipped
        interval.nans += not math.isfinite(loss)
        interval.losses += [] if skipped else [loss]
        self.result.iteration, self.result.loss = step.iteration, loss
        if step.iteration % config.tensorboard_log_interval == 0:
            scalars = self._scalars(step, seconds, weight_norm)
            scalars |= {} if skipped else {"lm loss": loss, "grad-norm": grad_norm}
            scalars |= {
                f"{name} (recipe)" if name in scalars else name: x for name, x in metrics.items()
            }
            self._chart(scalars, step.iteration, step.consumed_samples)
        if step.iteration % config.log_interval == 0 or step.iteration == self._first:
            ours = self._line(step, grad_norm, weight_norm)
            log.info("%s", ours + "".join(f" {name}: {x:.6E} |" for name, x in metrics.items()))
        if step.iteration % config.log_interval == 0:
            self._interval = _Interval()
        elif step.iteration == self._first:  # its time, with compilation, would spoil the next line
            interval.steps, interval.samples, interval.seconds = 0, 0, 0.0

    def _chart(self, scalars: dict[str, float], iteration: int, samples: int) -> None:
        for writer in (self._events, self._wandb):
            if writer:
                writer.add(scalars, iteration, samples)

    def _line(self, step: _Step, grad_norm: float, weight_norm: float) -> str:
        interval, config = self._interval, self._settings.log
        now = f"{datetime.now():%Y-%m-%d %H:%M:%S.%f}"
        parts = [
            f" [{now}] iteration {step.iteration:8d}/{self._last:8d}",
            f"consumed samples: {step.consumed_samples:12d}",
            f"elapsed time per iteration (ms): {1000 * interval.seconds / interval.steps:.1f}",
        ]
        tokens_per_second, flops = self._speed(interval.samples, interval.seconds)
        if config.log_throughput:
            parts.append(
                f"throughput per GPU (TFLOP/s/GPU): {flops / 1e12:.{1 if flops > 1e13 else 3}f}"
            )
        parts += [f"learning rate: {step.rate:.6E}", f"global batch size: {step.batch_size:5d}"]
        if interval.losses:
            parts.append(f"lm loss: {sum(interval.losses) / len(interval.losses):.6E}")
        parts.append(f"loss scale: {step.loss_scale:.1f}")
        if math.isfinite(grad_norm):
            parts.append(f"grad norm: {grad_norm:.3f}")
        if config.log_params_norm:
            parts.append(f"params norm: {weight_norm:.3f}")
        parts.append(f"number of skipped iterations: {interval.skipped:3d}")
        parts.append(f"number of nan iterations: {interval.nans:3d}")
        if config.log_throughput:  # ours come last, where they disturb no one's parser
            parts.append(f"tokens per second: {tokens_per_second:.0f}")
            parts.append(f"utilisation: {flops / self._peak:.1%}")
        return " | ".join(parts) + " |"

    def _scalars(self, step: _Step, seconds: float, weight_norm: float) -> dict[str, float]:
        config = self._settings.log
        optional = {
            "loss-scale": (config.log_loss_scale_to_tensorboard, step.loss_scale),
            "iteration-time": (config.log_timers_to_tensorboard, seconds),
            "throughput": (config.log_throughput, self._speed(step.batch_size, seconds)[1] / 1e12),
            "params-norm": (config.log_params_norm, weight_norm),
            "world-size": (config.log_world_size_to_tensorboard, self._groups.world.size),
        }
        scalars = {"learning-rate": step.rate, "batch-size": step.batch_size}
        scalars |= {tag: value for tag, (wanted, value) in optional.items() if wanted}
        return scalars | (_memory(self._groups.device) if config.log_memory_to_tensorboard else {})

    def _speed(self, samples: int, seconds: float) -> tuple[float, float]:
        """The job's tokens per second, and a rank's FLOP/s."""
        settings = self._settings
        rate = samples * settings.training.seq_length / seconds
        return rate, rate * self._flops_per_token / settings.layout.world_size


def _memory(device: torch.device) -> dict[str, float]:
    if device.type == "cuda":
        return {
            "mem-reserved-bytes": torch.cuda.memory_reserved(),
            "mem-allocated-bytes": torch.cuda.memory_allocated(),
            "mem-max-allocated-bytes": torch.cuda.max_memory_allocated(),
        }
    unit = 1 if sys.platform == "darwin" else 1024
    return {"mem-max-allocated-bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit}
