"""The progress bar that stays under the log lines on a terminal."""

import contextlib
import logging
import os
import shutil
import sys
import time
from collections import deque

from tqdm import tqdm

from megatron_lite.messages import log

REDRAW_SECONDS, STEPS_FOR_SPEED = 0.1, 100


class ProgressBar(logging.Handler):
    """Stands in for `log`'s handlers until it is closed, and makes way for each of their lines."""

    def __init__(self, last_iteration: int) -> None:
        super().__init__()
        self._last, self._line, self._drawn = last_iteration, "", 0.0
        self._marks: deque[tuple[float, int, int]] = deque(maxlen=STEPS_FOR_SPEED)
        self._handlers, log.handlers = log.handlers, [self]

    def update(self, iteration: int, tokens: int, loss: float | None) -> None:
        """Speed counts from the end of the first step, which includes compilation."""
        now = time.perf_counter()
        self._marks.append((now, iteration, tokens))
        if now - self._drawn < REDRAW_SECONDS:
            return
        notes = [f"{iteration}/{self._last}", *([] if loss is None else [f"loss {loss:.4f}"])]
        then, earlier_iteration, earlier_tokens = self._marks[0]
        if iteration > earlier_iteration:
            left = (now - then) / (iteration - earlier_iteration) * (self._last - iteration)
            notes.append(f"{(tokens - earlier_tokens) / (now - then):,.0f} tokens/s")
            notes.append(f"{tqdm.format_interval(left)} left")
        # As wide as the terminal, so that whatever else is printed wraps to a line of its own.
        self._line, self._drawn = tqdm.format_meter(
            iteration, self._last, 0, shutil.get_terminal_size().columns or 80,
            ascii=sys.stdout.encoding.lower() != "utf-8",
            bar_format="{percentage:3.0f}%|{bar}| " + ", ".join(notes),
        ), now  # fmt: skip
        self._draw(self._line)

    def emit(self, record: logging.LogRecord) -> None:
        self._draw(" " * len(self._line) + "\r")
        for handler in self._handlers:
            handler.handle(record)
        self._draw(self._line)

    def close(self) -> None:
        if log.handlers == [self]:
            self._draw(" " * len(self._line) + "\r")
            log.handlers, self._line = self._handlers, ""

    def _draw(self, text: str) -> None:
        if self._line:  # past sys.stdout, which Weights & Biases copies into its log
            with contextlib.suppress(OSError):  # a terminal can hang up
                os.write(sys.stdout.fileno(), f"\r{text}".encode())
