"""The checks of each step after its update: for NaNs, spikes, stragglers and diverged replicas."""

import contextlib
import math
from collections.abc import Iterator
from statistics import median

from torch import Tensor

from megatron_lite.arguments.flags.checkpoint import GuardConfig
from megatron_lite.arguments.flags.optimizer import PrecisionConfig
from megatron_lite.messages import UserError, listed, log
from megatron_lite.parallel.layout import Layout
from megatron_lite.parallel.zero.store import ParameterStore
from megatron_lite.training.batches import Batches
from megatron_lite.training.guards.health import Health, highest_ordinary_loss
from megatron_lite.training.guards.nan_finder import BACKWARD_MOMENT, WEIGHTS_MOMENT, NanFinder
from megatron_lite.training.guards.ranks import gather_with_names
from megatron_lite.training.guards.replicas import require_equal_replicas
from megatron_lite.training.guards.stragglers import StragglerDetector
from megatron_lite.training.logging.pending import StepFigures


class Guards:
    """Notices that training has gone wrong, and names the rank where it did."""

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
    ) -> None:
        self._config = config
        self._precision = precision
        self._layout = layout
        self._store = store
        self._health = health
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
        """Stop the run if this step's loss or gradient is not finite, and report a spike.

        Every rank has the same loss and norm, so all stop together.
        """
        first_fault = self._first_faults.pop(step.iteration)
        is_finite = math.isfinite(step.loss + step.grad_norm)
        if is_finite and self._health.has_enough_steps:
            self._report_spikes(step)
        self._health.record_step(step.loss, step.grad_norm)

        precision = self._precision
        if is_finite or not precision.check_for_nan:
            return
        is_fp16_overflow = precision.dynamic or (precision.fp16 and math.isfinite(step.loss))
        if not is_fp16_overflow:
            origin = self._describe_nan_origin(first_fault.item())
            raise UserError(
                f"at iteration {step.iteration} the loss is {step.loss:g} and the gradient's norm "
                f"{step.grad_norm:g}; it arose {origin}. No checkpoint holds "
                "that step: go on from the last, without a bad node or with a lower --lr, or skip "
                "such steps with --no-check-for-nan-in-loss-and-grad"
            )

    def _report_spikes(self, step: StepFigures) -> None:
        """Give a notice if the loss or the gradient's norm is far above that of recent steps."""
        config = self._config
        health = self._health
        highest_loss = highest_ordinary_loss(health.recent_loss, config.spiky_loss_factor)
        if config.check_for_spiky_loss and step.loss > highest_loss:
            _report_spike(step.iteration, "loss", step.loss, health.recent_loss)
        if config.check_for_large_grads and health.is_large_norm(step.grad_norm):
            _report_spike(step.iteration, "gradient's norm", step.grad_norm, median(health.norms))

    def _describe_nan_origin(self, moment: float) -> str:
        """Say on which ranks a NaN arose first. `moment` is when this rank met one in the step."""
        for bucket in self._store.gathered_buckets():  # every rank must go through all of them
            if not bucket.weights.isfinite().all():
                moment = WEIGHTS_MOMENT
        reports = gather_with_names(self._store.groups.host, moment)
        earliest = min(report.value for report in reports)
        ranks = listed([report.rank_name for report in reports if report.value == earliest])
        if earliest == WEIGHTS_MOMENT:
            return f"in the weights of {ranks}"
        if math.isinf(earliest):  # no rank saw it arise
            return f"on {ranks}"
        direction = "backward" if earliest > BACKWARD_MOMENT / 2 else "forward"
        return f"in the {direction} pass of {ranks}"


def _report_spike(iteration: int, name: str, value: float, recent: float) -> None:
    log.warning(
        f"a spike at iteration {iteration}: the {name} is {value:.4g}, against a recent "
        f"{recent:.4g}. tools/inspect_dataset.py --load DIR --iteration {iteration} shows its "
        f"batch, and --iterations-to-skip {iteration - 1} passes over it"
    )
