"""The tqdm progress bar that stays under the log lines on a terminal."""

import contextlib
import logging
import os
import shutil
import sys
import threading

from tqdm import tqdm

from megatron_lite.messages import log

REDRAW_SECONDS = 0.1
SMOOTHING = 0.02  # the weight of the latest redraw in tqdm's moving average of the speed
LAYOUT = "{percentage:3.0f}%|{bar}| {n}/{total}{postfix}, {remaining} left"


class ProgressBar(logging.Handler):
    """A progress bar for training, which is wiped and drawn again around each log line.

    To see those lines, it stands in for `log`'s handlers until it is closed.
    """

    def __init__(self, last_iteration: int) -> None:
        super().__init__()
        self._last_iteration = last_iteration
        self._meter: _Meter | None = None
        self._tokens = 0  # consumed at the last update
        self._handlers = log.handlers
        log.handlers = [self]

    def update(self, iteration: int, tokens: int, loss: float | None) -> None:
        """Show that training has reached `iteration`, and has consumed `tokens` in all."""
        notes = []
        if loss is not None:
            notes.append(f"loss {loss:.4f}")
        if self._meter is None:
            # tqdm's clock starts here, so the first step, which compiles, does not count as speed.
            self._meter = self._start_meter(iteration, ", ".join(notes))
        else:
            steps = iteration - self._meter.n
            steps_per_second = self._meter.format_dict["rate"]
            if steps and steps_per_second:
                tokens_per_step = (tokens - self._tokens) / steps
                notes.append(f"{tokens_per_step * steps_per_second:,.0f} tokens/s")
            self._meter.set_postfix_str(", ".join(notes), refresh=False)
            self._meter.ncols = _terminal_width()
            self._meter.update(steps)
        self._tokens = tokens

    def emit(self, record: logging.LogRecord) -> None:
        # With no lock, so that a background save can log even if Ctrl-C interrupted a redraw.
        meter = self._meter
        if meter is not None:
            meter.clear(nolock=True)
        for handler in self._handlers:
            handler.handle(record)
        if meter is not None:
            meter.refresh(nolock=True)

    def close(self) -> None:
        """Wipe the bar, and give `log` its handlers back."""
        if self._meter is not None:
            self._meter.close()
        if log.handlers == [self]:
            log.handlers = self._handlers

    def _start_meter(self, iteration: int, notes: str) -> "_Meter":
        return _Meter(
            initial=iteration,
            total=self._last_iteration,
            postfix=notes,
            file=_Terminal(),
            ncols=_terminal_width(),
            ascii=sys.stdout.encoding.lower() != "utf-8",
            bar_format=LAYOUT,
            mininterval=REDRAW_SECONDS,
            miniters=1,
            smoothing=SMOOTHING,
            leave=False,
        )


class _Meter(tqdm):
    """tqdm without its monitor thread, and without its lock between processes.

    A failing rank exits with no clean-up, and would leak that lock's semaphore.
    """

    monitor_interval = 0


_Meter.set_lock(threading.RLock())


class _Terminal:
    """A file that writes straight to the descriptor of standard output, and never fails.

    It goes past `sys.stdout`, which Weights & Biases copies into its log.
    """

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):  # a terminal can hang up
            os.write(sys.stdout.fileno(), text.encode())

    def flush(self) -> None:
        pass


def _terminal_width() -> int:
    """The terminal's columns. The bar fills them, so other output wraps to a line of its own."""
    return shutil.get_terminal_size().columns or 80
