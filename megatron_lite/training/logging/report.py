"""Reporting each step and each evaluation: to the log, `metrics.jsonl`, the charts and the bar."""

import math
import resource
import sys
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

import torch

from megatron_lite.arguments.flags.logging import LogConfig
from megatron_lite.arguments.flags.run import TrainingConfig
from megatron_lite.messages import log
from megatron_lite.parallel.groups import Groups
from megatron_lite.training.balance import BalanceFigures
from megatron_lite.training.logging.bar import ProgressBar
from megatron_lite.training.logging.charts import Charts
from megatron_lite.training.logging.history import History
from megatron_lite.training.logging.lines import TrainingLog
from megatron_lite.training.logging.metrics_file import FINAL_SUFFIX
from megatron_lite.training.logging.pending import StepFigures
from megatron_lite.training.logging.sources import SourceLog
from megatron_lite.training.logging.throughput import Throughput
from megatron_lite.training.progress import Progress
from megatron_lite.training.result import Result

LARGEST_LOG_PERPLEXITY = 20  # Megatron's cap


class Reporter:
    """Sends a run's figures to the log, its history, the charts and the progress bar."""

    def __init__(
        self,
        config: LogConfig,
        training: TrainingConfig,
        groups: Groups,
        training_log: TrainingLog,
        source_log: SourceLog,
        history: History,
        charts: Charts,
        throughput: Throughput | None,
        *,
        last_iteration: int,
        validation_set_names: Sequence[str],
    ) -> None:
        self._result = Result()
        self._config = config
        self._training = training
        self._groups = groups
        self._training_log = training_log
        self._source_log = source_log
        self._history = history
        self._charts = charts
        self._throughput = throughput
        self._validation_set_names = validation_set_names
        self._bar = None
        if groups.host.index == 0 and sys.stdout.isatty():
            self._bar = ProgressBar(last_iteration)

    def result(self, finished: bool) -> Result:
        """The run's latest losses, and its counts."""
        counters = self._history.counters
        return replace(
            self._result,
            iteration=counters.iteration,
            finished=finished,
            parameters=self._history.facts.parameters,
            active_parameters=self._history.facts.active_parameters,
            tokens=counters.tokens,
            flops=counters.flops,
            seconds=counters.seconds,
        )

    def step(self, step: StepFigures, balance: BalanceFigures) -> None:
        """Record, chart and log a training step whose figures have reached the host."""
        self._result.loss = step.loss
        assert step.details
        details = step.details.layers.metrics()
        losses = {}
        curves = {}
        if math.isfinite(step.grad_norm):  # or else the update was skipped
            details |= self._source_log.add_step(step, step.details.samples)
            losses = {"lm loss": step.loss, **balance.losses}
            curves = {**losses, "grad-norm": step.grad_norm, **balance.loads, **balance.by_layer}
            curves |= details
        is_charted = step.iteration % self._config.tensorboard_log_interval == 0
        if is_charted or (self._config.log_layers and step.has_log_line):
            self._chart_step(step, curves)
        self._record_step(step, balance, details)
        self._training_log.add_step(step, losses, balance.loads | step.recipe_metrics)
        self._log_sources(step)

    def skipped_step(self, step: StepFigures) -> None:
        """Log a step whose batch was skipped. It has no point in the charts."""
        self._history.add_step(step, {"skipped": True})
        self._training_log.add_skipped_step(step)
        self._log_sources(step)

    def show_progress(self, progress: Progress) -> None:
        """Move the progress bar, if there is one. It shows the last loss that reached the host."""
        if self._bar:
            tokens = progress.consumed_samples * self._training.seq_length
            self._bar.update(progress.iteration, tokens, self._result.loss)

    def evaluation(
        self,
        progress: Progress,
        split: str,
        loss: float,
        bits_per_byte: float | None,
        is_final: bool,
    ) -> None:
        """Log and chart the loss on a split: "test", "valid", or one of several as "valid-0"."""
        if split == "test":
            kind = "test"
            self._result.test_loss = loss
        else:
            kind = "validation"
            self._result.validation_loss = loss
        suffix = self._suffix_of(split)
        perplexity = math.exp(min(LARGEST_LOG_PERPLEXITY, loss))
        when = f"at iteration {progress.iteration}"
        if is_final:
            when += f" on {kind} set"

        line = " validation%s loss %s | lm loss value: %.6E | lm loss PPL: %.6E |"
        log.info(line, suffix, when, loss, perplexity)
        scalars = {f"lm loss {kind}{suffix}": loss}
        if bits_per_byte is not None:  # a line of its own, so that Megatron's stays as it is
            log.info(" validation%s bits per byte %s: %.6f", suffix, when, bits_per_byte)
            scalars[f"bits per byte {kind}{suffix}"] = bits_per_byte
        if self._config.log_validation_ppl_to_tensorboard:
            scalars[f"lm loss {kind}{suffix} ppl"] = perplexity

        # A curve has one point for each iteration, and a periodic validation may have made it.
        training = self._training
        was_validated = training.is_validated(progress.iteration) and not training.skip_train
        if kind == "validation" and is_final and was_validated:
            scalars = {name + FINAL_SUFFIX: value for name, value in scalars.items()}
            self._history.add_evaluation(scalars, is_final=True)
        else:
            self.scores(progress, scalars, is_final)

    def task_scores(self, progress: Progress, scores: Mapping[str, float], is_final: bool) -> None:
        """Log, record and chart the scores of --eval-tasks."""
        figures = "".join(f" {name}: {value:.4f} |" for name, value in scores.items())
        log.info(" tasks at iteration %d |%s", progress.iteration, figures)
        self.scores(progress, scores, is_final)

    def scores(self, progress: Progress, scores: Mapping[str, float], is_final: bool) -> None:
        """Record and chart the scores of the present weights. `is_final` ones end the run."""
        self._history.add_evaluation(scores, is_final=is_final)
        self._charts.add(scores, progress.iteration, progress.consumed_samples)

    def before_save(self) -> None:
        """Put the steps that the next checkpoint will hold safely into the files of logs."""
        self._history.sync()
        self._charts.push()

    def mark_save(self, iteration: int) -> None:
        """Note in the charts that this iteration has a checkpoint, from which a run may resume."""
        self._charts.mark_save(iteration)

    def close(self) -> None:
        """Wipe the progress bar."""
        if self._bar:
            self._bar.close()

    def _suffix_of(self, split: str) -> str:
        """What tells one of several validation sets in the log: "-0", or "-" and its given name."""
        _, _, number = split.partition("-")
        if not number:
            return ""
        if self._validation_set_names:
            return f"-{self._validation_set_names[int(number)]}"
        return f"-{number}"

    def _log_sources(self, step: StepFigures) -> None:
        """Follow a log line with that of the sources, over the same steps."""
        if step.has_log_line:
            self._source_log.print_line(step.iteration)
        if step.iteration % self._config.log_interval == 0:
            self._source_log.begin_interval()

    def _record_step(
        self, step: StepFigures, balance: BalanceFigures, details: Mapping[str, float]
    ) -> None:
        """Add a step's own values to the run's history."""
        metrics: dict[str, object] = {
            "lm loss": step.loss,
            **balance.losses,
            "learning rate": step.lr,
            "grad norm": step.grad_norm,
            "batch size": step.batch_size,
            "loss scale": step.loss_scale,
            "tokens per second": step.batch_size * self._training.seq_length / step.seconds,
            **balance.loads,
            **balance.by_layer,
            **details,
        }
        if step.notices:
            metrics["notices"] = step.notices
        if not math.isfinite(step.grad_norm):
            metrics["skipped"] = True
        if step.weight_norm:
            metrics["params norm"] = step.weight_norm
        if self._throughput:
            metrics["utilisation"] = self._throughput.speed(step.batch_size, step.seconds).mfu
        self._history.add_step(step, metrics | _recipe_metrics(step, taken=metrics))

    def _chart_step(self, step: StepFigures, curves: Mapping[str, float]) -> None:
        """Send `curves` to the charts, with the step's other scalars that the flags ask for."""
        config = self._config
        scalars = {"learning-rate": step.lr, "batch-size": step.batch_size}
        if config.log_loss_scale_to_tensorboard:
            scalars["loss-scale"] = step.loss_scale
        if config.log_timers_to_tensorboard:
            scalars["iteration-time"] = step.seconds
        if self._throughput:
            speed = self._throughput.speed(step.batch_size, step.seconds)
            scalars["throughput"] = speed.flops / 1e12
        if config.log_params_norm:
            scalars["params-norm"] = step.weight_norm
        if config.log_world_size_to_tensorboard:
            scalars["world-size"] = self._groups.world.size
        if config.log_memory_to_tensorboard:
            scalars |= _memory_in_use(self._groups.device)
        scalars.update(curves)
        scalars |= _recipe_metrics(step, taken=scalars)
        self._charts.add(scalars, step.iteration, step.consumed_samples)


def _recipe_metrics(step: StepFigures, taken: Container[str]) -> dict[str, float]:
    """A recipe's metrics, with a mark on each name that is `taken` by one of ours."""
    return {
        f"{name} (recipe)" if name in taken else name: value
        for name, value in step.recipe_metrics.items()
    }


def _memory_in_use(device: torch.device) -> dict[str, float]:
    """This rank's memory in bytes, by Megatron's tags. A CPU has only its peak resident size."""
    if device.type == "cuda":
        return {
            "mem-reserved-bytes": torch.cuda.memory_reserved(),
            "mem-allocated-bytes": torch.cuda.memory_allocated(),
            "mem-max-allocated-bytes": torch.cuda.max_memory_allocated(),
        }
    unit = 1 if sys.platform == "darwin" else 1024
    return {"mem-max-allocated-bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit}
