"""Failing together: when one rank fails, all leave promptly, and the cause is printed once.

A failing rank uses the store and never a collective, since a dead peer would hang that. On each
rank a thread watches the store, and answers for its rank even when that is blocked.
"""

import contextlib
import ctypes
import faulthandler
import gc
import math
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import FrameType
from typing import Any

from megatron_lite.messages import LostRank, UserError, explain, say
from megatron_lite.runtime.job import Job
from megatron_lite.runtime.rendezvous import STORE_IS_GONE, TIMED_OUT, Member, wait_until, within

WATCH_SECONDS = 0.5
GRACE_SECONDS = 3.0
LAST_WORD_SECONDS = 0.2  # for rank 0 to speak, before a launcher sees another rank exit
MEETING_TO_FAIL = 40.0  # seconds; the others may still be importing torch
DEEPEST_STACK = 40  # frames
WAITS = "waits for another rank"
WAITS_FOR_RANKS = True  # each module that sets this is one in which a rank waits for the others


class Supervisor(Member):
    """A context for one run. One that owns the process ends it on a failure; another raises."""

    def __init__(self, owns_process: bool) -> None:
        super().__init__()
        self._thread = threading.current_thread()
        self.owns_process = owns_process and self._thread is threading.main_thread()
        self.started = time.monotonic()
        self.cleanup = contextlib.ExitStack()
        self.longest_stall = math.inf  # seconds that the run may stand at one instruction
        self._done, self._failing = threading.Event(), threading.Lock()
        self._watcher: threading.Thread | None = None
        self._program = sys._getframe(1).f_globals  # of the module that runs the loop

    def __enter__(self) -> "Supervisor":
        if self.owns_process:
            # Until there is something to save, Ctrl-C ends a rank at once.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            # torch's C++ warns of each host name that it cannot look up and each closed socket.
            os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
            # Full collections would take a second of torch's import, and steps make few cycles.
            gc.set_threshold(*gc.get_threshold()[:2], 500)
        try:
            self.job = Job.find(os.environ)
        except Exception as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        cause = self._fail(error) if isinstance(error, Exception) else None
        self.stop_watching()
        self.cleanup.__exit__(kind, error, trace)
        if isinstance(error, KeyboardInterrupt) and self.owns_process:
            self.interrupt()
        if isinstance(error, LostRank):
            raise LostRank(cause) from None

    def interrupt(self) -> None:
        """End by Ctrl-C's signal, so that a shell's loop ends too. Any thread may call this."""
        if not self.owns_process:
            raise KeyboardInterrupt
        self._failing.acquire(blocking=False)  # the other ranks are leaving too, and are not lost
        time.sleep(LAST_WORD_SECONDS * (self.job.world_size > 1))
        ctypes.CDLL(None).signal(signal.SIGINT, None)
        os.kill(os.getpid(), signal.SIGINT)

    def meet(self, seconds: float) -> None:
        """Wait for all ranks, and start to watch them."""
        super().meet(seconds)
        connection = self.store.clone()  # of its own, since a blocked call holds the first
        self._watcher = threading.Thread(target=self._watch, args=[connection], daemon=True)
        self._postpone_dump()
        self._watcher.start()

    def stop_watching(self) -> None:
        self._done.set()
        if self._watcher:
            self._watcher.join(GRACE_SECONDS)
        self._cancel_dump()

    def _postpone_dump(self) -> None:
        """A rank that hangs with Python's lock held cannot answer, so a timer prints its stack."""
        if self.owns_process:
            faulthandler.dump_traceback_later(max(self.timeout, GRACE_SECONDS), file=2)

    def _cancel_dump(self) -> None:
        if self.owns_process:
            faulthandler.cancel_dump_traceback_later()

    def _watch(self, store: Any) -> None:
        """Fail when any rank does, when the next rank's pulse stops, or when this run stalls."""

        def look() -> tuple[int, bool]:
            rank = self.job.rank
            store.add(f"pulse {rank}", 1)
            if store.check(["roll call"]):
                store.compare_set(f"place {rank}", "", self._place())
            return store.add(f"pulse {(rank + 1) % self.job.world_size}", 0), store.check(["cause"])

        # Counted in rounds and not by the clock, so that a suspended job can be continued.
        pulse, spot, silence, stall = 0, None, 0.0, 0.0
        with contextlib.suppress(*STORE_IS_GONE):
            while silence <= self.timeout and stall <= self.longest_stall:
                if self._done.wait(WATCH_SECONDS):
                    return
                self._postpone_dump()
                last_pulse, last_spot, frame = pulse, spot, self._frame()
                spot = id(frame), frame.f_lasti
                stall = stall + WATCH_SECONDS if spot == last_spot else 0
                # A frame that we hold lends its id to no later one, but keeps its tensors alive.
                frame = frame if stall > self.longest_stall / 2 else None
                pulse, has_failed = within(self.timeout, look)
                silence = silence + WATCH_SECONDS if pulse == last_pulse else 0
                if has_failed:
                    self.knows_cause = True
                    break
        if self.owns_process and not self._done.is_set():
            self._fail(LostRank(TIMED_OUT))

    def _frame(self) -> Any:
        return sys._current_frames()[self._thread.ident or 0]

    def _place(self) -> str:
        # Where collectives do not block, the stack cannot tell who waits from who hangs.
        verb = "stands" if self.longest_stall < math.inf else None
        stack = list(traceback.walk_stack(self._frame()))
        return _place_of(stack[::-1], self._program, verb)

    def _fail(self, error: Exception) -> str:
        """Settle with the other ranks on the first cause, and end the process if it is ours."""
        self._failing.acquire()  # for good: the watcher and the run may both come here
        self._cancel_dump()
        job, message = self.job, explain(error)
        if message is None or isinstance(error, OSError):
            where = f"rank {job.rank} on {socket.gethostname()}: " * (job.world_size > 1)
            message = where + (message or "".join(traceback.format_exception(error)).rstrip())
        try:
            if job.world_size > 1 and not self.timeout:
                with contextlib.suppress(UserError):
                    self.meet(MEETING_TO_FAIL)
            if self.store:
                message = within(4 * GRACE_SECONDS, lambda: self._agree(error, message or ""))
            else:
                self._say(message)
        except STORE_IS_GONE:  # the store has gone, and so has whoever served it
            if isinstance(error, LostRank):
                message = "lost rank 0, or its launcher:" + _roll_call([None], self.hosts[:1])
            if isinstance(error, LostRank) and job.rank < job.world_size - 1:
                time.sleep(GRACE_SECONDS)  # while the last rank speaks for all
            else:
                self._say(message)
        if self.owns_process:
            with contextlib.suppress(OSError):
                sys.stdout.flush()
            os._exit(1)
        return message

    def _agree(self, error: Exception, message: str) -> str:
        """The first rank to fail prints its message, and the others return that one."""
        store, job = self.store.clone(), self.job
        stack = list(traceback.walk_tb(error.__traceback__))
        place = _place_of(stack, self._program, WAITS) if stack else self._place()
        store.compare_set(f"place {job.rank}", "", place)
        if isinstance(error, LostRank):  # a rank that knows why goes first
            wait_until(lambda: store.check(["cause"]), WATCH_SECONDS)
        if store.add("failures", 1) == 1:
            if isinstance(error, LostRank):
                keys = [f"place {rank}" for rank in range(job.world_size)]
                store.set("roll call", "")
                wait_until(lambda: store.check(keys), GRACE_SECONDS)
                places = [store.get(key).decode() if store.check([key]) else None for key in keys]
                message += _roll_call(places, self.hosts)
            self._say(message)
            store.set("cause", message)
        # A launcher kills the rest when one rank exits, so none may leave before the message.
        if not wait_until(lambda: store.check(["cause"]), 2 * GRACE_SECONDS):
            self._say(message)
        message = store.compare_set("cause", "", message).decode()
        self.knows_cause = True
        store.add("left", 1)
        if job.rank == 0 and self.owns_process:  # it may serve the store, which others still read
            wait_until(lambda: store.add("left", 0) >= job.world_size, GRACE_SECONDS)
        return message

    def _say(self, message: str) -> None:
        if self.owns_process and not self.knows_cause:
            say(f"error: {message}")


def _place_of(
    stack: Sequence[tuple[FrameType, int]], program: dict[str, Any], verb: str | None = None
) -> str:
    """Where a rank is. One that is not held up by the others gives its whole stack."""
    package = __name__.partition(".")[0]
    ours = []
    is_waiting = False
    for frame, line in stack:
        module = frame.f_globals
        if module is program or module.get("__name__", "").partition(".")[0] == package:
            is_waiting = module.get("WAITS_FOR_RANKS", False)
            if not is_waiting:
                code = frame.f_code
                ours.append(f"{code.co_name} ({Path(code.co_filename).name}:{line})")
    verb = verb or (WAITS if is_waiting else "hangs")
    steps = reversed(ours[-3:])
    frames = [] if verb == WAITS else traceback.StackSummary.extract(stack[-DEEPEST_STACK:][::-1])
    lines = "".join(f"\n      {f.filename}:{f.lineno} in {f.name}" for f in frames)
    return f"{verb} in {', from '.join(steps)}{lines}"


def _roll_call(places: Sequence[str | None], hosts: Sequence[str]) -> str:
    """A line for each place, with those at fault first. None is a rank that gave no answer."""
    ranks: dict[str, list[str]] = {}
    for rank, place in enumerate(places):
        place = place or "does not answer: it is dead, frozen or cut off"
        ranks.setdefault(place, []).append(f"rank {rank} on {hosts[rank]}")
    order = sorted(ranks, key=lambda place: (place.startswith(WAITS), len(ranks[place])))
    return "".join(f"\n  {', '.join(ranks[place])}: {place}" for place in order)
