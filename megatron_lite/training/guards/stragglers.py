"""`--log-straggler`: naming the slowest ranks, by their own time and not their waits for others."""

import contextlib
from collections.abc import Iterator
from statistics import mean, median_low

from megatron_lite.messages import log
from megatron_lite.parallel.groups import Groups
from megatron_lite.training.guards.ranks import gather_with_names
from megatron_lite.training.guards.wait_timer import WaitTimer
from megatron_lite.training.stopwatch import Stopwatch


class StragglerDetector:
    """Times this rank's steps, and logs the slowest ranks at each log line.

    On a GPU, it makes the host wait for the device in every step.
    """

    def __init__(
        self, groups: Groups, data_wait: Stopwatch, log_interval: int, num_named: int
    ) -> None:
        self._groups = groups
        self._log_interval = log_interval
        self._num_named = num_named
        self._step = Stopwatch(groups.device)
        self._peer_wait = Stopwatch(groups.device)
        self._data_wait = data_wait
        data_wait.device = groups.device  # which turns it on
        # For each step since the last log line.
        self._compute_seconds: list[float] = []
        self._data_seconds: list[float] = []

    @contextlib.contextmanager
    def timing_step(self) -> Iterator[None]:
        """Time the `with` block as one step, and its waits for collectives within that."""
        self._peer_wait.take_seconds()  # evaluation and saving are no part of a step
        with self._step.timing(), self._groups.observed_by(WaitTimer(self._peer_wait)):
            yield

    def after_step(self, iteration: int) -> None:
        """Record the step's times, and log the slowest ranks if a log line is due."""
        data_wait = self._data_wait.take_seconds()
        peer_wait = self._peer_wait.take_seconds()
        self._compute_seconds.append(self._step.take_seconds() - data_wait - peer_wait)
        self._data_seconds.append(data_wait)
        if iteration % self._log_interval == 0:
            self._log_slowest_ranks()
            self._compute_seconds = []
            self._data_seconds = []

    def _log_slowest_ranks(self) -> None:
        milliseconds = {
            "compute": 1000 * mean(self._compute_seconds),
            "data": 1000 * mean(self._data_seconds),
        }
        reports = gather_with_names(self._groups.host, milliseconds)
        reports.sort(key=lambda report: sum(report.value.values()), reverse=True)
        slowest = [
            f"{report.rank_name}: compute {report.value['compute']:.1f} ms, "
            f"wait for data {report.value['data']:.1f} ms"
            for report in reports[: self._num_named]
        ]
        median_compute = median_low(report.value["compute"] for report in reports)
        log.info(" slowest | %s | median compute %.1f ms |", " | ".join(slowest), median_compute)
