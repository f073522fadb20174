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
from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.planning.compute import flops_per_token, peak_flops
from megatron_lite.training.balance import Balancer
from megatron_lite.training.guards.checks import Guards
from megatron_lite.training.logging.bar import ProgressBar
from megatron_lite.training.logging.charts import Charts
from megatron_lite.training.progress import Progress
from megatron_lite.training.result import Result
from megatron_lite.training.settings import Settings


@dataclass
class _Step:
    iteration: int
    consumed_samples: int
    batch_size: int
    rate: float
    loss_scale: float
    # These are known once its figures have reached the host.
    seconds: float = 0.0
    grad_norm: float = math.nan  # not finite if the step was skipped
    weight_norm: float = 0.0

    @classmethod
    def of(cls, at: Progress, size: int) -> "_Step":
        return cls(at.iteration, at.consumed_samples, size, at.rates[0], at.loss_scale.value)


@dataclass
class _Interval:
    """The steps since the last log line."""

    losses: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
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
        balancer: Balancer,
        progress: Progress,
        cleanup: ExitStack,
    ) -> None:
        self._settings, self._optimizer, self._groups = settings, optimizer, optimizer.store.groups
        self._guards, self._balancer, self.result = guards, balancer, Result(progress.iteration)
        self._first = progress.iteration + 1
        self._last = settings.training.end(progress.iteration, progress.consumed_samples)[0]
        # Each with this rank's term of the loss, the gradient's and weights' norms, and the
        # balancer's figures.
        self._pending: list[tuple[_Step, Tensor, list[Metric]]] = []
        self._interval, self._bar, speaks = _Interval(), None, self._groups.host.index == 0
        self.charts = Charts(settings, progress.iteration, speaks)
        cleanup.callback(self.charts.close)
        if speaks and sys.stdout.isatty():
            self._bar = ProgressBar(self._last)
            cleanup.callback(self._bar.close)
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
        size: int,
        loss: Tensor,
        grad_norm: Tensor,
        metrics: list[Metric],
        balance: Tensor | None,
    ) -> None:
        config, is_logged = self._settings.log, self._is_logged(progress.iteration)
        is_drawn = is_logged or config.tensorboard_dir or config.wandb_project
        weighs = config.log_params_norm and is_drawn
        weight_norm = self._optimizer.weight_norm() if weighs else torch.zeros_like(loss)
        figures = torch.stack([loss, grad_norm, weight_norm])
        figures = figures if balance is None else torch.cat([figures, balance])
        self._pending.append((_Step.of(progress, size), figures, metrics))
        if is_logged or loss.is_cpu or self._settings.guards.look_before_update:
            self.flush()
        if self._bar:
            tokens = progress.consumed_samples * self._settings.training.seq_length
            self._bar.update(progress.iteration, tokens, self.result.loss)

    def skip(self, progress: Progress, size: int) -> None:
        """For a batch that was passed over."""
        self.flush()
        step = _Step.of(progress, size)
        step.seconds = self._lap()
        if self._settings.log.log_params_norm:
            step.weight_norm = float(self._optimizer.weight_norm())
        self._log(step, {})

    def flush(self) -> None:
        """Bring the pending steps to the host. Raises if one of them must end the run."""
        pending, self._pending = self._pending, []
        if not pending:
            return
        figures = torch.stack([figures for _, figures, _ in pending], 1)
        self._groups.world.all_reduce(figures[0]).wait()
        rows, seconds = figures.T.tolist(), self._lap() / len(pending)
        for (step, _, metrics), row in zip(pending, rows, strict=True):
            loss, step.grad_norm, step.weight_norm, *balance = row
            step.seconds = seconds
            self._record(step, loss, balance, self._means(metrics))

    def evaluation(
        self,
        progress: Progress,
        name: str,
        loss: float,
        bits_per_byte: float | None,
        is_final: bool,
    ) -> None:
        """`name` is the split's: "test", "valid", or one of several as "valid-0"."""
        kind = "test" if name == "test" else "validation"
        suffix = name.removeprefix("test").removeprefix("valid")
        if suffix and (names := self._settings.data.validation_set_names):
            suffix = f"-{names[int(suffix[1:])]}"
        perplexity, training = math.exp(min(20, loss)), self._settings.training
        when = f"at iteration {progress.iteration}" + f" on {kind} set" * is_final
        log.info(
            " validation%s loss %s | lm loss value: %.6E | lm loss PPL: %.6E |",
            suffix, when, loss, perplexity,
        )  # fmt: skip
        scalars = {f"lm loss {kind}{suffix}": loss}
        if bits_per_byte is not None:  # a line of its own, so that Megatron's stays as it is
            log.info(" validation%s bits per byte %s: %.6f", suffix, when, bits_per_byte)
            scalars[f"bits per byte {kind}{suffix}"] = bits_per_byte
        setattr(self.result, f"{kind}_loss", loss)
        was_due = training.is_validated(progress.iteration) and not training.skip_train
        if not (kind == "validation" and is_final and was_due):  # one point for each iteration
            if self._settings.log.log_validation_ppl_to_tensorboard:
                scalars[f"lm loss {kind}{suffix} ppl"] = perplexity
            self.charts.add(scalars, progress.iteration, progress.consumed_samples)
        self._lap()

    @contextmanager
    def pausing(self) -> Iterator[None]:
        """Nothing is saved before its steps are checked, and saving is no part of their time."""
        self.flush()
        yield
        self._lap()

    def _lap(self) -> float:
        """The seconds since the last lap."""
        before, self._clock = self._clock, time.perf_counter()
        return self._clock - before

    def _is_logged(self, iteration: int) -> bool:
        return iteration % self._settings.log.log_interval == 0 or iteration == self._first

    def _means(self, metrics: list[Metric]) -> dict[str, float]:
        """A recipe's, over all layers, microbatches and ranks. Stages may differ in names."""
        found = defaultdict(list)
        if self._settings.recipe.runs_in_blocks:
            values = torch.stack([each.value for each in metrics]).tolist() if metrics else []
            pairs = [(each.name, value) for each, value in zip(metrics, values, strict=True)]
            for name, value in chain(*self._groups.host.gather_object(pairs)):
                found[name].append(value)
        return {name: sum(values) / len(values) for name, values in found.items()}

    def _record(
        self, step: _Step, loss: float, balance: list[float], metrics: dict[str, float]
    ) -> None:
        self._guards.check(step.iteration, loss, step.grad_norm)
        losses, loads, by_layer = self._balancer.read(step.iteration, balance)
        self.result.loss, figures = loss, {}
        self._interval.samples += step.batch_size
        self._interval.nans += not math.isfinite(loss)
        if math.isfinite(step.grad_norm):
            losses = {"lm loss": loss, **losses}
            figures = {**losses, "grad-norm": step.grad_norm, **loads, **by_layer}
            for name, value in losses.items():
                self._interval.losses[name].append(value)
        if step.iteration % self._settings.log.tensorboard_log_interval == 0:
            scalars = self._scalars(step) | figures
            for name, value in metrics.items():
                scalars[f"{name} (recipe)" if name in scalars else name] = value
            self.charts.add(scalars, step.iteration, step.consumed_samples)
        self._log(step, loads | metrics)

    def _log(self, step: _Step, metrics: dict[str, float]) -> None:
        interval, self.result.iteration = self._interval, step.iteration
        interval.steps += 1
        interval.seconds += step.seconds
        interval.skipped += not math.isfinite(step.grad_norm)
        if self._is_logged(step.iteration):
            parts = self._line(step) + [f"{name}: {x:.6E}" for name, x in metrics.items()]
            log.info("%s |", " | ".join(parts))
        if step.iteration % self._settings.log.log_interval == 0:
            self._interval = _Interval()
        elif step.iteration == self._first:  # its time, with compilation, would spoil the next line
            interval.steps, interval.samples, interval.seconds = 0, 0, 0.0

    def _line(self, step: _Step) -> list[str]:
        interval, config = self._interval, self._settings.log
        now = f"{datetime.now():%Y-%m-%d %H:%M:%S.%f}"
        parts = [
            f" [{now}] iteration {step.iteration:8d}/{self._last:8d}",
            f"consumed samples: {step.consumed_samples:12d}",
            f"elapsed time per iteration (ms): {1000 * interval.seconds / interval.steps:.1f}",
        ]
        tokens_per_second, flops = self._speed(interval.samples, interval.seconds)
        if config.log_throughput:
            decimals = 1 if flops > 1e13 else 3
            parts.append(f"throughput per GPU (TFLOP/s/GPU): {flops / 1e12:.{decimals}f}")
        parts += [f"learning rate: {step.rate:.6E}", f"global batch size: {step.batch_size:5d}"]
        parts += [f"{name}: {sum(x) / len(x):.6E}" for name, x in interval.losses.items()]
        parts.append(f"loss scale: {step.loss_scale:.1f}")
        if math.isfinite(step.grad_norm):
            parts.append(f"grad norm: {step.grad_norm:.3f}")
        if config.log_params_norm:
            parts.append(f"params norm: {step.weight_norm:.3f}")
        parts.append(f"number of skipped iterations: {interval.skipped:3d}")
        parts.append(f"number of nan iterations: {interval.nans:3d}")
        if config.log_throughput:  # ours come last, where they disturb no one's parser
            parts.append(f"tokens per second: {tokens_per_second:.0f}")
            parts.append(f"utilisation: {flops / self._peak:.1%}")
        return parts

    def _scalars(self, step: _Step) -> dict[str, float]:
        config, seconds = self._settings.log, step.seconds
        optional = {
            "loss-scale": (config.log_loss_scale_to_tensorboard, step.loss_scale),
            "iteration-time": (config.log_timers_to_tensorboard, seconds),
            "throughput": (config.log_throughput, self._speed(step.batch_size, seconds)[1] / 1e12),
            "params-norm": (config.log_params_norm, step.weight_norm),
            "world-size": (config.log_world_size_to_tensorboard, self._groups.world.size),
        }
        scalars = {"learning-rate": step.rate, "batch-size": step.batch_size}
        scalars |= {tag: value for tag, (wanted, value) in optional.items() if wanted}
        return scalars | (_memory(self._groups.device) if config.log_memory_to_tensorboard else {})

    def _speed(self, samples: int, seconds: float) -> tuple[float, float]:
        """The job's tokens per second, and a rank's FLOP/s."""
        rate = samples * self._settings.training.seq_length / seconds
        return rate, rate * self._flops_per_token / self._settings.layout.world_size


def _memory(device: torch.device) -> dict[str, float]:
    if device.type == "cuda":
        return {
            "mem-reserved-bytes": torch.cuda.memory_reserved(),
            "mem-allocated-bytes": torch.cuda.memory_allocated(),
            "mem-max-allocated-bytes": torch.cuda.max_memory_allocated(),
        }
    unit = 1 if sys.platform == "darwin" else 1024
    return {"mem-max-allocated-bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit}
