"""Adding up spans of time as the device sees them: on a GPU, the host runs far ahead."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch


class Stopwatch:
    """Costs nothing until it is given a device."""

    def __init__(self, device: torch.device | None = None) -> None:
        self.device = device
        self._spans: list[tuple[Any, Any]] = []

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        start = self._now() if self.device else None
        yield
        if start is not None:
            self._spans.append((start, self._now()))

    def take_seconds(self) -> float:
        """The total since the last call. On a GPU, this waits for it."""
        spans, self._spans = self._spans, []
        if self.device and self.device.type == "cuda":
            torch.cuda.synchronize()
            return sum(start.elapsed_time(end) for start, end in spans) / 1000
        return sum(end - start for start, end in spans)

    def _now(self) -> Any:
        if self.device and self.device.type == "cuda":
            return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
        return time.perf_counter()
