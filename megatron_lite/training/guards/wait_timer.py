"""Measuring how long a rank waits for the others, so that a straggler's own time stands out."""

from collections.abc import Sequence

from torch import Tensor

from megatron_lite.parallel.collectives import Observer, Work
from megatron_lite.training.stopwatch import Stopwatch


class WaitTimer(Observer):
    """An observer that adds the time of each wait for a collective to a stopwatch."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch = stopwatch

    def wait_for(self, work: Work, received: Sequence[Tensor]) -> None:
        with self._stopwatch.timing():
            work.wait()
