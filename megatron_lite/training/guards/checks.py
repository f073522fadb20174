"""Noticing that a run has gone wrong, and naming the rank where it did."""

import contextlib
import math
import socket
from collections import Counter
from collections.abc import Iterator
from statistics import mean, median, median_low

from torch import Tensor

from megatron_lite.messages import UserError, listed, log
from megatron_lite.parallel.collectives import Group
from megatron_lite.parallel.parameters import checksum
from megatron_lite.parallel.zero.store import ParameterStore
from megatron_lite.training.batches import Batches
from megatron_lite.training.guards.health import FEWEST_RECENT_STEPS, Health, highest_ordinary
from megatron_lite.training.guards.nan_finder import BACKWARD_MOMENT, NanFinder
from megatron_lite.training.guards.wait_timer import WaitTimer
from megatron_lite.training.settings import Settings
from megatron_lite.training.stopwatch import Stopwatch

RANKS_WITH_COPIES = {"replicas": "data", "expert_replicas": "data", "tensor": "tensor"}  # by axis


def name_of_rank(host: Group) -> str:
    return f"rank {host.index} on {socket.gethostname()}"


class Guards:
    def __init__(
        self, settings: Settings, store: ParameterStore, batches: Batches | None, health: Health
    ) -> None:
        self._settings, self._config, self._store = settings, settings.guards, store
        self._host, self._health = store.groups.host, health
        self._name = name_of_rank(self._host)
        self._nan_finder = NanFinder(store.groups)
        store.observer = self._nan_finder  # before any step, so that CUDA graphs capture it
        self._first_faults: dict[int, Tensor] = {}
        timed = store.groups.device if self._config.log_straggler else None
        self._stepping = Stopwatch(timed)
        self._waiting = Stopwatch(timed)  # for other ranks
        self._reading = batches.waiting if batches else Stopwatch()
        self._reading.device = timed
        self._times: list[tuple[float, float]] = []  # computing and reading, since the last line

    @contextlib.contextmanager
    def step(self, iteration: int) -> Iterator[None]:
        """Around the work of one step."""
        self._waiting.take_seconds()  # evaluation and saving are no part of a step
        with self._stepping.timing(), self._timing_waits():
            yield
        self._first_faults[iteration] = self._nan_finder.first_fault.clone()
        if self._config.log_straggler:
            self._find_stragglers(iteration)
        every = self._config.check_weight_hash_across_dp_replicas_interval
        if every and iteration % every == 0:
            self._compare_replicas(iteration)

    def check(self, iteration: int, loss: float, grad_norm: float) -> None:
        """Once a step's figures have reached the host. They are the same on every rank."""
        precision, first_fault = self._settings.precision, self._first_faults.pop(iteration)
        health, config, is_finite = self._health, self._config, math.isfinite(loss + grad_norm)
        if is_finite and len(health.losses) >= FEWEST_RECENT_STEPS:
            if config.check_for_spiky_loss and loss > highest_ordinary(health.recent):
                _report_spike(iteration, "loss", loss, health.recent)
            if config.check_for_large_grads and health.is_large(grad_norm):
                _report_spike(iteration, "gradient's norm", grad_norm, median(health.norms))
        health.note(loss, grad_norm)
        if is_finite:
            return
        is_overflow = precision.dynamic or (precision.fp16 and math.isfinite(loss))
        if precision.check_for_nan and not is_overflow:
            raise UserError(
                f"at iteration {iteration} the loss is {loss:g} and the gradient's norm "
                f"{grad_norm:g}; it arose {self._origin(first_fault.item())}. No checkpoint holds "
                "that step: go on from the last, without a bad node or with a lower --lr, or skip "
                "such steps with --no-check-for-nan-in-loss-and-grad"
            )

    def _timing_waits(self) -> contextlib.AbstractContextManager[None]:
        """Return a context that times the waits for other ranks, if stragglers are sought."""
        if not self._config.log_straggler:
            return contextlib.nullcontext()
        return self._store.groups.observed_by(WaitTimer(self._waiting))

    def _origin(self, moment: float) -> str:
        """Where a NaN arose first. `moment` is when this rank met one, within the step."""
        # A sum and not `any`, since every rank must go through all the buckets.
        if sum(not bucket.weights.isfinite().all() for bucket in self._store.gathered_buckets()):
            moment = -1
        reports = self._host.all_gather_object((moment, self._name))
        first = min(moment for moment, _ in reports)
        names = [name for moment, name in reports if moment == first]
        if first < 0:
            return f"in the weights of {listed(names)}"
        if math.isinf(first):
            return f"on {listed(names)}"
        direction = "backward" if first > BACKWARD_MOMENT / 2 else "forward"
        return f"in the {direction} pass of {listed(names)}"

    def _compare_replicas(self, iteration: int) -> None:
        """Stop the run if ranks that should hold the same weights do not."""
        checksums: dict[str, list[int]] = {axis: [] for axis in RANKS_WITH_COPIES}
        for bucket in self._store.gathered_buckets():
            checksums[bucket.axis].append(checksum(bucket.weights))
            for span in bucket.spans:
                if "tensor" in span.spec.replicated_over:
                    checksums["tensor"].append(checksum(bucket.weights[span.place]))
        for axis, kind in RANKS_WITH_COPIES.items():
            reports = self._host.all_gather_object((tuple(checksums[axis]), self._name))
            for ranks in self._settings.layout.groups(axis):
                votes = Counter(reports[rank][0] for rank in ranks)
                # Those outside the majority; with no majority, all of them.
                if odd := [reports[r][1] for r in ranks if 2 * votes[reports[r][0]] <= len(ranks)]:
                    raise UserError(
                        f"after iteration {iteration}, {kind} ranks hold different weights: "
                        f"suspect {listed(odd)}; go on from the last checkpoint, on other hardware"
                    )

    def _find_stragglers(self, iteration: int) -> None:
        reading, waiting = self._reading.take_seconds(), self._waiting.take_seconds()
        self._times.append((self._stepping.take_seconds() - reading - waiting, reading))
        if iteration % self._settings.log.log_interval:
            return
        computing, reading = (1000 * mean(each) for each in zip(*self._times, strict=True))
        self._times = []
        reports = self._host.all_gather_object((computing, reading, self._name))
        reports.sort(key=lambda report: -report[0] - report[1])
        slowest = [
            f"{name}: compute {computing:.1f} ms, wait for data {reading:.1f} ms"
            for computing, reading, name in reports[: self._config.straggler_minmax_count]
        ]
        usual = median_low(report[0] for report in reports)
        log.info(" slowest | %s | median compute %.1f ms |", " | ".join(slowest), usual)


def _report_spike(iteration: int, name: str, value: float, recent: float) -> None:
    log.warning(
        "a spike at iteration %d: the %s is %.4g, against a recent %.4g. "
        "tools/inspect_dataset.py --load DIR --iteration %d shows its batch, and "
        "--iterations-to-skip %d passes over it",
        iteration, name, value, recent, iteration, iteration - 1,
    )  # fmt: skip
