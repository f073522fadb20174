"""What a step pays for its metrics: python -m benchmarks.metrics_cost ROW [FLAGS]

One CPU process trains twice. The default metrics cost less than a step's noise, so the first run
times their functions. The second has --log-layers at every second step, and compares each such step
with the plain one that follows it. All times are CPU seconds.
"""

import contextlib
import io
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import pretrain_gpt
from benchmarks.rows import ROWS
from megatron_lite.model.forward_pass import ForwardPass
from megatron_lite.training.guards.checks import Guards
from megatron_lite.training.logging.gauges import Gauges
from megatron_lite.training.logging.report import Reporter

STEPS = 60
UNTIMED_STEPS = 3  # each kind of step compiles once
# All that measures, checks or records a plain step. None of these calls another.
METRICS_FUNCTIONS = {
    ForwardPass: ("_token_norms", "_log_activation_sizes", "_log_sample_losses"),
    Gauges: ("begin_step", "before_update", "measure", "read"),
    Guards: ("check",),
    Reporter: ("step",),
}


class Stopwatch:
    """Notes at the end of each step the time so far, in all and in the metrics' functions."""

    def __init__(self) -> None:
        self.totals: list[float] = []
        self.in_metrics: list[float] = []
        self._seconds = 0.0
        for owner, names in METRICS_FUNCTIONS.items():
            for name in names:
                setattr(owner, name, self._timed(getattr(owner, name)))
        Reporter.show_progress = self._end_step

    def train(self, flags: list[str]) -> None:
        """Train in this process, and keep the notes of this run alone."""
        self.totals.clear()
        self.in_metrics.clear()
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            pretrain_gpt.main([*flags, "--device", "cpu", "--save", folder, "--no-save-optim"])

    def _end_step(self, *_: Any) -> None:
        self.totals.append(time.process_time())
        self.in_metrics.append(self._seconds)

    def _timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function, so that its CPU time counts as the metrics'."""

        def call(*arguments: Any, **options: Any) -> Any:
            start = time.process_time()
            result = function(*arguments, **options)
            self._seconds += time.process_time() - start
            return result

        return call


def main(row: str, *more_flags: str) -> None:
    flags = [*ROWS[row].flags(), "--train-iters", str(STEPS), "--force-compile", *more_flags]
    watch = Stopwatch()

    watch.train([*flags, "--log-interval", str(STEPS)])
    seconds = watch.totals[-1] - watch.totals[0]
    in_metrics = watch.in_metrics[-1] - watch.in_metrics[0]
    print(f"a plain step: {1000 * seconds / (len(watch.totals) - 1):.0f} ms")
    print(f"the default metrics: {in_metrics / seconds:.2%} of it")

    watch.train([*flags, "--log-interval", "2", "--log-layers"])
    ends = watch.totals
    shares = []
    for step in range(UNTIMED_STEPS, len(ends) - 1, 2):  # those with a log line, counted from 0
        logged_seconds = ends[step] - ends[step - 1]
        plain_seconds = ends[step + 1] - ends[step]
        shares.append(logged_seconds / plain_seconds - 1)
    low, middle, high = statistics.quantiles(shares)
    print(f"a step with each layer's: {middle:+.1%}, with quartiles {low:+.1%} and {high:+.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
