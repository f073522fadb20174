"""The checks of each step after its update: for NaNs, spikes, stragglers and diverged replicas."""

import contextlib
import math
from collections.abc import Iterator
from statistics import median

from torch import Tensor

from megatron_lite.arguments.flags.checkpoint import GuardConfig
from megatron_lite.arguments.flags.optimizer import PrecisionConfig
from megatron_lite.messages import UserError, listed
from megatron_lite.parallel.layout import Layout
from megatron_lite.parallel.zero.store import ParameterStore
from megatron_lite.training.batches import Batches
from megatron_lite.training.guards.blame import LayerWatch, NanOrigin, describe_samples, find_nan
from megatron_lite.training.guards.health import Health, highest_ordinary_loss
from megatron_lite.training.guards.nan_finder import WEIGHTS_MOMENT, NanFinder
from megatron_lite.training.guards.ranks import gather_with_names
from megatron_lite.training.guards.replicas import require_equal_replicas
from megatron_lite.training.guards.stragglers import StragglerDetector
from megatron_lite.training.logging.gauges import StepDetails
from megatron_lite.training.logging.pending import StepFigures


class Guards:
    """Notices that training has gone wrong, and names the layer and the rank where it did."""

    def __init__(
        self,
        config: GuardConfig,
        precision: PrecisionConfig,
        layout: Layout,
        store: ParameterStore,
        batches: Batches | None,
        health: Health,
        *,
        log_interval: int,
        num_layers: int,
    ) -> None:
        self._config = config
        self._precision = precision
        self._layout = layout
        self._store = store
        self._health = health
        self._num_layers = num_layers
        self._layer_watch = LayerWatch()
        self._blown_layers: set[str] = set()  # each gets one notice
        self._has_reported_nan = False
        self._nan_finder = NanFinder(store.groups)
        store.observer = self._nan_finder  # before any step, so that CUDA graphs capture it
        self._first_faults: dict[int, Tensor] = {}  # by iteration, until that step is checked
        self._stragglers = None
        if config.log_straggler and batches:
            self._stragglers = StragglerDetector(
                store.groups, batches.data_wait, log_interval, config.straggler_minmax_count
            )

    @contextlib.contextmanager
    def watching_step(self, iteration: int) -> Iterator[None]:
        """A context around a step's work, which notes where any NaN arose, for `check`.

        If flags ask for it, this also times the step, and compares the replicas' weights after it.
        """
        with self._stragglers.timing_step() if self._stragglers else contextlib.nullcontext():
            yield
        self._first_faults[iteration] = self._nan_finder.first_fault.clone()
        if self._stragglers:
            self._stragglers.after_step(iteration)
        interval = self._config.check_weight_hash_across_dp_replicas_interval
        if interval and iteration % interval == 0:
            require_equal_replicas(self._store, self._layout, iteration)

    def check(self, step: StepFigures) -> None:
        """Stop the run if this step's loss or gradient is not finite, and report what is odd.

        Every rank has the same loss and norm, so all stop together.
        """
        assert step.details
        first_fault = self._first_faults.pop(step.iteration)
        if math.isfinite(step.loss + step.grad_norm):
            self._report_blow_up(step, step.details)
            if self._health.has_enough_steps:
                self._report_spikes(step, step.details)
            self._layer_watch.record(step.details.layers)
            self._health.record_step(step.loss, step.grad_norm)
        else:
            self._health.record_step(step.loss, step.grad_norm)
            self._stop_or_report_nan(step, step.details, first_fault)

    def explain(self, details: StepDetails, loss: float, grad_norm: float) -> str:
        """Sentences on what is behind a bad step, which has not been given to `check`."""
        is_overflow = self._precision.fp16 and math.isfinite(loss)
        if math.isfinite(loss + grad_norm) or is_overflow:
            return self._layer_watch.describe_spike(details)
        return f"It arose {find_nan(details.layers, loss, self._num_layers)}"

    def _report_blow_up(self, step: StepFigures, details: StepDetails) -> None:
        """Give a notice the first time that a layer's activations or gradient blow up."""
        has_large_norm = self._health.is_large_norm(step.grad_norm)
        finding = self._layer_watch.find_blow_up(details.layers, has_large_norm)
        if finding and finding.layer not in self._blown_layers:
            self._blown_layers.add(finding.layer)
            step.notify(
                f"a layer blows up at iteration {step.iteration}: {finding.text}. "
                f"{describe_samples(details.samples)}. --log-layers records each layer's figures",
            )

    def _report_spikes(self, step: StepFigures, details: StepDetails) -> None:
        """Give a notice if the loss or the gradient's norm is far above that of recent steps."""
        config = self._config
        health = self._health
        spikes = []
        highest_loss = highest_ordinary_loss(health.recent_loss, config.spiky_loss_factor)
        if config.check_for_spiky_loss and step.loss > highest_loss:
            spikes.append(("loss", step.loss, health.recent_loss))
        if config.check_for_large_grads and health.is_large_norm(step.grad_norm):
            spikes.append(("gradient's norm", step.grad_norm, median(health.norms)))
        iteration = step.iteration
        for name, value, recent in spikes:
            step.notify(
                f"a spike at iteration {iteration}: the {name} is {value:.4g}, against a recent "
                f"{recent:.4g}. {self._layer_watch.describe_spike(details)}. "
                f"tools/inspect_dataset.py --load DIR --iteration {iteration} shows its batch, "
                f"and --iterations-to-skip {iteration - 1} passes over it",
            )

    def _stop_or_report_nan(
        self, step: StepFigures, details: StepDetails, first_fault: Tensor
    ) -> None:
        """Stop the run. If such steps are to be skipped, give a notice for the first instead."""
        precision = self._precision
        if precision.fp16 and math.isfinite(step.loss):
            return  # the gradient has overflowed, as fp16's does now and then
        origin = find_nan(details.layers, step.loss, self._num_layers)
        symptom = (
            f"at iteration {step.iteration} the loss is {step.loss:g} and the gradient's norm "
            f"{step.grad_norm:g}"
        )
        if precision.check_for_nan and not precision.dynamic:
            raise UserError(
                f"{symptom}; it arose {self._describe_nan_origin(origin, first_fault.item())}. No "
                "checkpoint holds that step: go on from the last, without a bad node or with a "
                "lower --lr, or skip such steps with --no-check-for-nan-in-loss-and-grad"
            )
        if not self._has_reported_nan:
            self._has_reported_nan = True
            step.notify(f"{symptom}; it arose {origin}. Such steps change no weights")

    def _describe_nan_origin(self, origin: NanOrigin, moment: float) -> str:
        """Add to a NaN's origin its ranks. `moment` is when this rank met one in the step."""
        for bucket in self._store.gathered_buckets():  # every rank must go through all of them
            if not bucket.weights.isfinite().all():
                moment = WEIGHTS_MOMENT
        reports = gather_with_names(self._store.groups.host, moment)
        earliest = min(report.value for report in reports)
        ranks = listed([report.rank_name for report in reports if report.value == earliest])
        if earliest == WEIGHTS_MOMENT:
            cause = "as they were loaded or as the last update left them"
            return f"in the weights of {ranks}, {cause}, and shows first {origin}"
        return f"{origin} of {ranks}"
