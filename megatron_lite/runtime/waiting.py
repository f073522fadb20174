"""Waiting with a timeout, for a call that may block or for a condition that must be polled."""

import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

WAITS_FOR_RANKS = True  # see roll_call.py

T = TypeVar("T")


def call_with_timeout(seconds: float, function: Callable[[], T]) -> T:
    """Return `function()`, or raise `futures.TimeoutError` after `seconds`.

    torch waits for ever on a store whose server is frozen, and such a call cannot be cancelled. So
    it runs on a daemon thread, which is left behind.
    """
    outcome: futures.Future[T] = futures.Future()

    def call() -> None:
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return outcome.result(seconds)


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    """Poll `condition` until it holds. Returns False if `seconds` pass first."""
    started = time.monotonic()
    while not condition():
        waited = time.monotonic() - started
        if waited > seconds:
            return False
        # Back off, since a thousand ranks may be asking one server.
        time.sleep(min(0.01 + waited / 20, 0.5))
    return True
