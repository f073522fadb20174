"""When to stop early. All ranks get the same answer after the same step."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from megatron_lite.launch.supervisor import Supervisor
from megatron_lite.messages import UserError, say
from megatron_lite.settings import Settings

if TYPE_CHECKING:
    from megatron_lite.parallel.comm import Group

CTRL_C = "Ctrl-C"
ECHO_SECONDS = 0.05  # within which a terminal and a launcher may both pass on one key press


class Stopper:
    """Made before the slow parts of start-up, so that an early signal is not lost."""

    def __init__(self, settings: Settings, supervisor: Supervisor) -> None:
        self._config, self._supervisor = settings.exit, supervisor
        self._transitions = [] if settings.data.phase_data_path else settings.training.transitions
        self._saves = bool(settings.checkpoint.save) and not settings.training.skip_train
        self._signalled, self._pressed = False, 0.0
        self.was_interrupted = False
        if not self._config.exit_signal_handler:
            return
        if threading.current_thread() is not threading.main_thread():
            raise UserError(
                "--exit-signal-handler works only on a process's main thread; remove it, and rely "
                "on --save-interval or --exit-duration-in-mins"
            )
        self._handle(signal.Signals[self._config.exit_signal], self._note_signal)

    def save_on_ctrl_c(self, describe_safe: Callable[[], str]) -> None:
        """From now on. Until a run is ready to step, it has nothing to save."""
        self._describe_safe = describe_safe
        is_free = signal.getsignal(signal.SIGINT) in (signal.SIG_DFL, signal.default_int_handler)
        if not is_free or threading.current_thread() is not threading.main_thread():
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

    def ask(self, iteration: int, host: "Group", doubt: bool = False) -> tuple[str | None, bool]:
        """After a step: why to stop, and whether any rank doubts that it can make the next."""
        config, minutes = self._config, (time.monotonic() - self._supervisor.started) / 60
        is_late = minutes > (config.exit_duration_in_mins or math.inf)
        signalled, late, doubts = self._count(host, is_late, doubt)
        is_due = config.exit_interval and iteration % config.exit_interval == 0
        reasons = [
            iteration in self._transitions
            and f"at iteration {iteration}, where a new phase of the data begins",
            signalled,
            late and f"after {minutes:.1f} minutes",
            is_due and f"at iteration {iteration}",
        ]
        return next((reason for reason in reasons if reason), None), bool(doubts)

    def signal(self, host: "Group") -> str | None:
        return self._count(host)[0]

    def _count(self, host: "Group", *conditions: bool) -> list[Any]:
        """The signal that any rank got, then on how many ranks each condition holds."""
        config = self._config
        if not (self._saves or config.exit_signal_handler or config.exit_duration_in_mins):
            return [None, *(0 for _ in conditions)]
        signalled, pressed, *rest = host.count(self._signalled, bool(self._pressed), *conditions)
        self.was_interrupted = bool(pressed)
        name = CTRL_C if pressed else config.exit_signal
        return [f"after receiving {name}" if signalled or pressed else None, *rest]

    def _handle(self, number: int, handler: Callable[..., None]) -> None:
        previous, supervisor = signal.signal(number, handler), self._supervisor
        # A signal can come twice, and the second must not change the status of a run that saved.
        restored = signal.SIG_IGN if supervisor.owns_process else previous
        supervisor.cleanup.callback(signal.signal, number, restored)

    def _note_signal(self, *_: object) -> None:
        self._signalled = True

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
