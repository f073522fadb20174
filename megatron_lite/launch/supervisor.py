"""Failing together: when one rank fails, all leave promptly, and the cause is printed once.

A failing rank uses the store and never a collective, since a dead peer would hang that.
"""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

from megatron_lite.launch.job import Job
from megatron_lite.launch.rendezvous import meet
from megatron_lite.messages import LostRank, explain

WATCH_SECONDS = 0.5
GRACE_SECONDS = 3.0
MEETING_TO_FAIL = timedelta(seconds=40)  # the others may still be importing torch


class Supervisor:
    """A context for one run. One that owns the process ends it on a failure; another raises."""

    def __init__(self, owns_process: bool) -> None:
        self.owns_process = owns_process
        self.job = Job()
        self.started = time.monotonic()
        self.cleanup = contextlib.ExitStack()
        self._store: Any = None
        self._tried_to_meet = False
        self._done = threading.Event()
        self._watcher: threading.Thread | None = None

    def __enter__(self) -> "Supervisor":
        if self.owns_process:
            # Ctrl-C ends a rank at once, even inside a collective. Saves survive any kill.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        try:
            self.job = Job.from_environment(os.environ)
        except Exception as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self.owns_process and isinstance(error, Exception):
            self._fail(error)
        self.stop_watching()
        self.cleanup.close()

    def meet(self, timeout: timedelta) -> Any:
        """The store that all ranks share, once all have come."""
        self._tried_to_meet = True
        self._store = meet(self.job, timeout)
        if self.owns_process:
            # With a connection of its own, since a blocked call holds the first.
            self._watcher = threading.Thread(
                target=self._watch, args=[self._store.clone()], daemon=True
            )
            self._watcher.start()
        return self._store

    def stop_watching(self) -> None:
        self._done.set()
        if self._watcher:
            self._watcher.join()

    def _watch(self, store: Any) -> None:
        # If the store has gone with rank 0, the next collective says so.
        with contextlib.suppress(RuntimeError):
            while not self._done.wait(WATCH_SECONDS):
                if store.check(["reported"]):
                    self._leave(store)

    def _fail(self, error: Exception) -> NoReturn:
        message = explain(error)
        if message is None or isinstance(error, OSError | LostRank):
            where = f"rank {self.job.rank} on {socket.gethostname()}: " * (self.job.world_size > 1)
            message = where + (message or "".join(traceback.format_exception(error)).rstrip())
        is_first = True
        with contextlib.suppress(Exception):  # with no store, each rank speaks for itself
            if self.job.world_size > 1 and not self._tried_to_meet:
                self.meet(MEETING_TO_FAIL)
            if isinstance(error, LostRank):
                time.sleep(WATCH_SECONDS)
            is_first = self._store.add("failures", 1) == 1
        if is_first:
            print(f"error: {message}", file=sys.stderr, flush=True)
        with contextlib.suppress(Exception):
            if is_first:
                self._store.set("reported", "")
            # A launcher kills the rest when one rank exits, so none may leave before the message.
            _wait_briefly(lambda: self._store.check(["reported"]))
        self.stop_watching()
        self._leave(self._store)

    def _leave(self, store: Any) -> NoReturn:
        with contextlib.suppress(Exception):
            store.add("left", 1)
            if self.job.rank == 0:  # it may serve the store, which the others have yet to read
                _wait_briefly(lambda: store.add("left", 0) >= self.job.world_size)
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(1)


def _wait_briefly(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + GRACE_SECONDS
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
