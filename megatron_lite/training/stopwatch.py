"""A stopwatch that measures time as the device sees it: on a GPU, the host runs far ahead."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch


class Stopwatch:
    """Adds up the time spent inside `timing`. It is off, and free, while `device` is None."""

    def __init__(self, device: torch.device | None = None) -> None:
        self.device = device
        self._intervals: list[tuple[Any, Any]] = []  # start and end: CUDA events, or seconds

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        """Add the duration of the `with` block to the total."""
        if self.device is None:
            yield
            return
        start = self._now()
        yield
        self._intervals.append((start, self._now()))

    def take_seconds(self) -> float:
        """Return the total time and reset it. On a GPU, this waits for the device."""
        intervals = self._intervals
        self._intervals = []
        if self._is_on_gpu:
            torch.cuda.synchronize()
            return sum(start.elapsed_time(end) for start, end in intervals) / 1000
        return sum(end - start for start, end in intervals)

    @property
    def _is_on_gpu(self) -> bool:
        return self.device is not None and self.device.type == "cuda"

    def _now(self) -> torch.cuda.Event | float:
        if self._is_on_gpu:
            return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
        return time.perf_counter()
