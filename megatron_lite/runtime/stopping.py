"""When to stop early. All ranks get the same answer after the same step."""

import contextlib
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from itertools import compress
from typing import TYPE_CHECKING, Any

from megatron_lite.messages import UserError, say
from megatron_lite.runtime.supervisor import Supervisor
from megatron_lite.training.settings import Settings

if TYPE_CHECKING:
    from megatron_lite.parallel.collectives import Group

CTRL_C = "Ctrl-C"
ECHO_SECONDS = 0.05  # within which a terminal and a launcher may both pass on one key press
# What schedulers, launchers and a closing terminal send. Unhandled, each ends a process at once.
ENDING_SIGNALS = signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU


class Stopper:
    """Made before the slow parts of start-up, so that an early --exit-signal is not lost."""

    def __init__(self, settings: Settings, supervisor: Supervisor) -> None:
        self._config, self._supervisor = settings.exit, supervisor
        self._transitions = [] if settings.data.phase_data_path else settings.training.transitions
        self._saves = settings.saves
        self._exit_signal = signal.Signals[self._config.exit_signal]
        self._signals = [self._exit_signal, *ENDING_SIGNALS]
        self._received: set[int] = set()  # by this rank
        self._deferred: set[int] = set()  # those that would have ended this process at once
        self._stopped_by: signal.Signals | None = None  # on any rank
        self._pressed = 0.0
        self.was_interrupted = False
        if not self._config.exit_signal_handler:
            return
        if threading.current_thread() is not threading.main_thread():
            raise UserError(
                "--exit-signal-handler works only on a process's main thread; remove it, and rely "
                "on --save-interval or --exit-duration-in-mins"
            )
        self._handle(self._exit_signal, self._note_signal)

    def save_on_signals(self, describe_safe: Callable[[], str]) -> None:
        """From now on. Until a run is ready to step, it has nothing to save."""
        self._describe_safe = describe_safe
        if threading.current_thread() is not threading.main_thread():
            return
        if self._saves and self._config.save_on_signal:
            for number in ENDING_SIGNALS:
                # One that is ignored, as under nohup, or that the program handles, is left so.
                if signal.getsignal(number) is signal.SIG_DFL:
                    self._handle(number, self._note_signal)
                    self._deferred.add(number)
        if signal.getsignal(signal.SIGINT) not in (signal.SIG_DFL, signal.default_int_handler):
            return
        if not self._supervisor.owns_process:
            self._handle(signal.SIGINT, self._note_ctrl_c)
            return
        # Python's handlers wait for the main thread, which may be deep in a collective.
        heard, told = os.pipe()
        os.set_blocking(told, False)
        signal.set_wakeup_fd(told)
        self._handle(signal.SIGINT, lambda *_: None)
        threading.Thread(target=self._listen, args=[heard], daemon=True).start()

    def end_by_signal(self) -> None:
        """Let the signal that stopped the run end the process, now that the step is saved.

        A shell or a scheduler then sees that the run did not finish.
        """
        if self._stopped_by not in self._deferred:
            return
        assert self._stopped_by
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        signal.signal(self._stopped_by, signal.SIG_DFL)
        signal.raise_signal(self._stopped_by)

    def ask(
        self, iteration: int, host: "Group", wants_save: bool = False
    ) -> tuple[str | None, bool]:
        """After a step: why to stop, and whether any rank wants a save, which all must make."""
        config, minutes = self._config, (time.monotonic() - self._supervisor.started) / 60
        is_late = minutes > (config.exit_duration_in_mins or math.inf)
        signalled, late, wishes = self._count(host, is_late, wants_save)
        is_due = config.exit_interval and iteration % config.exit_interval == 0
        reasons = [
            iteration in self._transitions
            and f"at iteration {iteration}, where a new phase of the data begins",
            signalled,
            late and f"after {minutes:.1f} minutes",
            is_due and f"at iteration {iteration}",
        ]
        return next((reason for reason in reasons if reason), None), bool(wishes)

    def signal(self, host: "Group") -> str | None:
        return self._count(host)[0]

    def _count(self, host: "Group", *conditions: bool) -> list[Any]:
        """The signal that any rank got, then on how many ranks each condition holds."""
        config = self._config
        if not (self._saves or config.exit_signal_handler or config.exit_duration_in_mins):
            return [None, *(0 for _ in conditions)]
        received = [number in self._received for number in self._signals]
        pressed, *counts = host.count(bool(self._pressed), *received, *conditions)
        rest = counts[len(received) :]
        self.was_interrupted = bool(pressed)
        if pressed:
            return [f"after receiving {CTRL_C}", *rest]
        self._stopped_by = next(compress(self._signals, counts), None)
        if self._stopped_by:
            return [f"after receiving {self._stopped_by.name}", *rest]
        return [None, *rest]

    def _handle(self, number: int, handler: Callable[..., None]) -> None:
        previous, supervisor = signal.signal(number, handler), self._supervisor
        # A signal can come twice, and the second must not change the status of a run that saved.
        restored = signal.SIG_IGN if supervisor.owns_process else previous
        supervisor.cleanup.callback(signal.signal, number, restored)

    def _note_signal(self, number: int, _: object) -> None:
        self._received.add(number)

    def _listen(self, heard: int) -> None:
        while number := os.read(heard, 1):
            if number[0] == signal.SIGINT:
                self._note_ctrl_c()

    def _note_ctrl_c(self, *_: object) -> None:
        now, speaks = time.monotonic(), self._supervisor.job.rank == 0
        if self._saves and not self._pressed:
            self._pressed = now
            if speaks:
                say(f"{CTRL_C}: saving after this step. Another exits now; {self._describe_safe()}")
        elif now - self._pressed > ECHO_SECONDS:
            if speaks:
                say(f"{CTRL_C}: exiting now; {self._describe_safe()}")
            self._supervisor.interrupt()
