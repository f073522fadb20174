"""Failing together: when one rank fails, all ranks exit promptly, and the cause is printed once.

A failing rank tells the others through the job's store, and never through a collective, which a
dead peer would hang. On each rank a watchdog thread polls the store, so it can answer for its rank
and end it even while the training thread is blocked.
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
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import TYPE_CHECKING

from megatron_lite.messages import LostRank, UserError, explain, say
from megatron_lite.runtime.job import Job
from megatron_lite.runtime.liveness import POLL_SECONDS, Heartbeat, StallTimer
from megatron_lite.runtime.rendezvous import CAUSE, TIMED_OUT, Rendezvous
from megatron_lite.runtime.roll_call import STANDS, WAITS, describe_stack, format_roll_call
from megatron_lite.runtime.tcp_store import STORE_ERRORS
from megatron_lite.runtime.waiting import call_with_timeout, wait_until

if TYPE_CHECKING:
    from torch.distributed import Store

WAITS_FOR_RANKS = True  # see roll_call.py

GRACE_SECONDS = 3.0  # for the other ranks to respond to a failure
INTERRUPT_DELAY_SECONDS = 0.2  # for rank 0 to print, before a launcher sees another rank exit
LATE_MEETING_SECONDS = 40.0  # to meet only to report a failure; others may still import torch
# Nodes of an elastic job are expected to vanish. While it trains, a rank is given up after this
# part of the timeout, which is 30 seconds by default, but not within the shortest silence.
ELASTIC_SILENCE_SHARE = 1 / 20
SHORTEST_SILENCE_SECONDS = 10.0
SILENT = "a rank was silent for {seconds:g} seconds, which --distributed-timeout-minutes can raise"

# Keys in the store, beside CAUSE.
FAILED_COUNT = "failed"  # how many ranks have failed
LEFT_COUNT = "left"  # how many ranks have read the cause, and need the store no more
ROLL_CALL = "roll call"  # set to ask every rank where it is
LOCATION = "location"  # followed by a rank: that rank's answer


class Supervisor(Rendezvous):
    """The context manager around one training run, which makes its ranks fail together.

    With `owns_process`, as under a script, a failure is printed and ends the process. Without it,
    as in a call from a user's program, the failure is raised.
    """

    def __init__(self, owns_process: bool) -> None:
        super().__init__()
        self._training_thread = threading.current_thread()
        self.owns_process = owns_process and self._training_thread is threading.main_thread()
        self.started = time.monotonic()
        self.cleanup = contextlib.ExitStack()  # unwound when the run ends
        self.longest_stall = math.inf  # seconds that training may stand at one instruction
        self._is_training = False
        self._watchdog: threading.Thread | None = None
        self._is_done = threading.Event()
        self._failing = threading.Lock()  # taken by the first thread to fail, and never released
        # The module that makes the supervisor has the loop, so a roll call names its functions.
        self._program = sys._getframe(1).f_globals

    def __enter__(self) -> "Supervisor":
        if self.owns_process:
            _configure_process()
        try:
            self.job = Job.find(os.environ)
        except Exception as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        cause = None
        if isinstance(error, Exception):
            cause = self._fail(error)
        self.stop_watching()
        self.cleanup.__exit__(error_type, error, trace)
        if isinstance(error, KeyboardInterrupt) and self.owns_process:
            self.interrupt()
        if isinstance(error, LostRank):
            raise LostRank(cause) from None

    def meet(self, seconds: float) -> None:
        """Wait up to `seconds` for all ranks to arrive, and start the watchdog thread."""
        super().meet(seconds)
        self._watchdog = threading.Thread(target=self._watch, args=[self._connect()], daemon=True)
        self._postpone_stack_dump()
        self._watchdog.start()

    @property
    def training_silence(self) -> float:
        """For how many seconds a rank or the store may be silent while the job trains."""
        if not self.job.is_elastic:
            return self.timeout
        share = max(self.timeout * ELASTIC_SILENCE_SHARE, SHORTEST_SILENCE_SECONDS)
        return min(share, self.timeout)

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """A context in which `training_silence` applies, during steps and saves alike.

        Outside it the whole timeout does, since building a large index can hold the GIL for
        minutes, and so stop a live rank's heartbeat.
        """
        self._is_training = True
        try:
            yield
        finally:
            self._is_training = False

    def leave_reporting_to_others(self) -> None:
        """Have this rank fail in silence from now on, and take no part in any roll call."""
        self.store = None
        self.is_cause_reported = True

    def stop_watching(self) -> None:
        """Stop the watchdog thread, so that the other ranks may exit without failing this one."""
        self._is_done.set()
        if self._watchdog:
            self._watchdog.join(GRACE_SECONDS)
        self._cancel_stack_dump()

    def interrupt(self) -> None:
        """End the process by SIGINT, as Ctrl-C does, so that a shell's loop around it ends too.

        Any thread may call this. If the process is not ours, it raises KeyboardInterrupt.
        """
        if not self.owns_process:
            raise KeyboardInterrupt
        self._failing.acquire(blocking=False)  # the other ranks are leaving too, and are not lost
        if self.job.world_size > 1:
            time.sleep(INTERRUPT_DELAY_SECONDS)
        # Restore the default action through libc: `signal.signal` works only on the main thread.
        ctypes.CDLL(None).signal(signal.SIGINT, None)
        os.kill(os.getpid(), signal.SIGINT)

    def _connect(self) -> "Store":
        """Open another connection to the store, since a blocked call may be holding the first."""
        assert self.store is not None
        return self.store.clone()  # type: ignore[attr-defined]

    # The watchdog thread.

    def _watch(self, store: "Store") -> None:
        """Fail this rank when another fails, when the next is silent, or when training stalls."""
        heartbeat = Heartbeat(store)
        stall = StallTimer()

        def poll_for_failure() -> bool:
            heartbeat.beat(self.job)
            if store.check([ROLL_CALL]):
                self._answer_roll_call(store, self._describe_training_thread())
            return store.check([CAUSE])

        message = TIMED_OUT
        with contextlib.suppress(*STORE_ERRORS):  # a lost store is a failure too
            while not self._is_done.wait(POLL_SECONDS):
                self._postpone_stack_dump()
                stall.sample(self._training_frame(), self.longest_stall)
                longest_silence = self.training_silence if self._is_training else self.timeout
                if call_with_timeout(longest_silence, poll_for_failure):
                    self.is_cause_reported = True
                    break
                if heartbeat.silent_seconds > longest_silence:
                    if longest_silence < self.timeout:
                        message = SILENT.format(seconds=longest_silence)
                    break
                if stall.stalled_seconds > self.longest_stall:
                    break
        if self.owns_process and not self._is_done.is_set():
            self._fail(LostRank(message))

    def _postpone_stack_dump(self) -> None:
        """Restart the timer that prints this rank's stack if the watchdog thread stops running.

        A rank that hangs while it holds the GIL cannot answer a roll call. The timer needs no GIL.
        """
        if self.owns_process:
            faulthandler.dump_traceback_later(max(self.timeout, GRACE_SECONDS), file=2)

    def _cancel_stack_dump(self) -> None:
        if self.owns_process:
            faulthandler.cancel_dump_traceback_later()

    # The roll call.

    def _training_frame(self) -> FrameType:
        assert self._training_thread.ident is not None
        return sys._current_frames()[self._training_thread.ident]

    def _describe_training_thread(self) -> str:
        """Say where the training thread is at this moment."""
        stack = list(traceback.walk_stack(self._training_frame()))
        if self.longest_stall < math.inf:
            # NCCL's collectives do not block, so the stack cannot tell who waits from who hangs.
            return describe_stack(stack, self._program, STANDS)
        return describe_stack(stack, self._program)

    def _describe_origin(self, error: Exception) -> str:
        """Say where the training thread was when `error` arose."""
        if error.__traceback__ is None:  # the watchdog made it, and training is still blocked
            return self._describe_training_thread()
        stack = list(traceback.walk_tb(error.__traceback__))
        stack.reverse()
        return describe_stack(stack, self._program, WAITS)

    def _answer_roll_call(self, store: "Store", location: str) -> None:
        """Leave this rank's location in the store, unless it has left one before."""
        store.compare_set(f"{LOCATION} {self.job.rank}", "", location)

    def _call_roll(self, store: "Store") -> str:
        """Ask every rank where it is, and return the answers as lines for a message."""
        keys = self._key_for_each_rank(LOCATION)
        store.set(ROLL_CALL, "")
        wait_until(lambda: store.check(keys), GRACE_SECONDS)
        answers = [store.get(key).decode() if store.check([key]) else None for key in keys]
        return format_roll_call(answers, self.hosts)

    # Failing.

    def _fail(self, error: Exception) -> str:
        """Report `error` to the job, and end the process if it is ours.

        Otherwise return the message of the job's first failure, which may be another rank's.
        """
        self._failing.acquire()  # the watchdog and the training thread may both come here
        self._cancel_stack_dump()
        message = self._message_for(error)
        try:
            cause = self._report(error, message)
        except STORE_ERRORS:
            cause = self._report_without_store(error, message)
        if self.owns_process:
            with contextlib.suppress(OSError):
                sys.stdout.flush()
            os._exit(1)
        return cause

    def _message_for(self, error: Exception) -> str:
        """Describe `error`: one line for bad input, and a traceback for a bug."""
        explanation = explain(error)
        message = explanation
        if message is None:
            message = "".join(traceback.format_exception(error)).rstrip()
        may_be_local = explanation is None or isinstance(error, OSError)
        if may_be_local and self.job.world_size > 1:
            return f"rank {self.job.rank} on {socket.gethostname()}: {message}"
        return message

    def _report(self, error: Exception, message: str) -> str:
        """Have the job's first failure printed once, and return its message."""
        has_tried_to_meet = self.timeout > 0
        if self.job.world_size > 1 and not has_tried_to_meet:
            with contextlib.suppress(UserError):
                self.meet(LATE_MEETING_SECONDS)
        if self.store is None:
            self._print_error(message)
            return message
        return call_with_timeout(4 * GRACE_SECONDS, lambda: self._agree_on_cause(error, message))

    def _agree_on_cause(self, error: Exception, message: str) -> str:
        """Settle with the other ranks which failure was first. That rank prints its message."""
        store = self._connect()

        def is_cause_known() -> bool:
            return store.check([CAUSE])

        self._answer_roll_call(store, self._describe_origin(error))
        if isinstance(error, LostRank):  # only a symptom, so let a rank that knows why go first
            wait_until(is_cause_known, POLL_SECONDS)

        is_first = store.add(FAILED_COUNT, 1) == 1
        if is_first:
            if isinstance(error, LostRank):
                message += self._call_roll(store)
            self._print_error(message)
            store.set(CAUSE, message)

        # A launcher kills the rest when one rank exits, so none may leave before the message.
        if not wait_until(is_cause_known, 2 * GRACE_SECONDS):
            self._print_error(message)
        cause = store.compare_set(CAUSE, "", message).decode()
        self.is_cause_reported = True

        store.add(LEFT_COUNT, 1)
        if self.job.rank == 0 and self.owns_process:  # it may serve the store that others read
            wait_until(lambda: store.add(LEFT_COUNT, 0) >= self.job.world_size, GRACE_SECONDS)
        return cause

    def _report_without_store(self, error: Exception, message: str) -> str:
        """Print this rank's failure when the store's server is gone, and return the message."""
        if not isinstance(error, LostRank):
            self._print_error(message)
            return message
        # Every surviving rank comes to this conclusion, so the last one prints it for all.
        message = "lost rank 0, or its launcher:" + format_roll_call([None], self.hosts)
        if self.job.rank == self.job.world_size - 1:
            self._print_error(message)
        else:
            time.sleep(GRACE_SECONDS)
        return message

    def _print_error(self, message: str) -> None:
        if self.owns_process and not self.is_cause_reported:
            say(f"error: {message}")


def _configure_process() -> None:
    """Set the process-wide options that a script may set, and a library call may not."""
    # Until there is something to save, Ctrl-C ends a rank at once.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # torch's C++ warns of each host name that it cannot look up, and of each closed socket.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    # Full collections would take a second of torch's import, and steps make few cycles.
    young_threshold, middle_threshold, _ = gc.get_threshold()
    gc.set_threshold(young_threshold, middle_threshold, 500)
