"""Deciding when a run stops early: on a signal, on Ctrl-C, at a time limit or at a given step.

All ranks get the same answer after the same step, so that they can save before they exit.
"""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Collection
from types import FrameType
from typing import TYPE_CHECKING, NamedTuple

from megatron_lite.arguments.flags.checkpoint import ExitConfig
from megatron_lite.messages import UserError, log, say
from megatron_lite.runtime.supervisor import Supervisor

if TYPE_CHECKING:
    from megatron_lite.parallel.collectives import Group

CTRL_C = "Ctrl-C"
ECHO_SECONDS = 0.05  # within which a terminal and a launcher may both pass on one key press
# What schedulers, launchers and a closing terminal send. Unhandled, each ends a process at once.
ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)

Handler = Callable[[int, FrameType | None], None]


class Decision(NamedTuple):
    """What the ranks have agreed to do after a step."""

    reason_to_stop: str | None  # as it follows "exiting program" in the log; None to go on
    any_rank_wants_save: bool


class _Poll(NamedTuple):
    """What one round of asking all ranks has found."""

    signal_reason: str | None  # the reason to stop, if any rank has received a signal
    conditions: list[bool]  # whether each condition that was asked about holds on any rank


class Stopper:
    """Catches the signals that stop a run, and has the ranks agree on when to stop.

    It is made before the slow parts of start-up, so that an early --exit-signal is not lost.
    `saves` says whether the run writes checkpoints, and `transitions` are the steps at which it
    must stop for a new phase of the data.
    """

    def __init__(
        self, config: ExitConfig, supervisor: Supervisor, saves: bool, transitions: Collection[int]
    ) -> None:
        self.was_interrupted = False  # by Ctrl-C, on any rank
        self._config = config
        self._supervisor = supervisor
        self._saves = saves
        self._transitions = transitions
        exit_signal = signal.Signals[config.exit_signal]
        self._signals = [exit_signal, *ENDING_SIGNALS]
        self._received: set[int] = set()  # by this rank
        self._deferred: set[int] = set()  # those that would have ended this process at once
        self._stopped_by: signal.Signals | None = None  # on any rank
        self._ctrl_c_time: float | None = None  # of the first press
        if config.exit_signal_handler:
            if not _is_main_thread():
                raise UserError(
                    "--exit-signal-handler works only on a process's main thread; remove it, and "
                    "rely on --save-interval or --exit-duration-in-mins"
                )
            self._install(exit_signal, self._note_signal)
            if supervisor.job.is_elastic and exit_signal is signal.SIGTERM:
                # torchrun sends it for every change, and would take status 0 for the job's end.
                log.warning("an elastic job saves on SIGTERM, but never exits with status 0 then")
                self._deferred.add(exit_signal)

    def save_on_signals(self, describe_safe: Callable[[], str]) -> None:
        """From now on, let Ctrl-C and the ending signals wait until the step is finished and saved.

        Until a run is ready to step, it has nothing to save. `describe_safe` says which checkpoint
        is complete at the moment of a Ctrl-C.
        """
        self._describe_safe = describe_safe
        if not _is_main_thread():
            return
        # A signal that is ignored, as under nohup, or that the program handles, is left so.
        if self._saves and self._config.save_on_signal:
            for number in ENDING_SIGNALS:
                if signal.getsignal(number) is signal.SIG_DFL:
                    self._install(number, self._note_signal)
                    self._deferred.add(number)
        if signal.getsignal(signal.SIGINT) in (signal.SIG_DFL, signal.default_int_handler):
            self._catch_ctrl_c()

    def decide(self, iteration: int, host: "Group", wants_save: bool = False) -> Decision:
        """Agree with the other ranks, after a step, on whether to stop and whether to save."""
        config = self._config
        minutes = (time.monotonic() - self._supervisor.started) / 60
        limit = config.exit_duration_in_mins
        is_late = limit is not None and minutes > limit
        poll = self._poll(host, is_late, wants_save)
        any_rank_is_late, any_rank_wants_save = poll.conditions

        reason = None
        if iteration in self._transitions:
            reason = f"at iteration {iteration}, where a new phase of the data begins"
        elif poll.signal_reason:
            reason = poll.signal_reason
        elif any_rank_is_late:
            reason = f"after {minutes:.1f} minutes"
        elif config.exit_interval and iteration % config.exit_interval == 0:
            reason = f"at iteration {iteration}"
        return Decision(reason, any_rank_wants_save)

    def check_signals(self, host: "Group") -> str | None:
        """Return the reason to stop if any rank has received a signal. Every rank calls this."""
        return self._poll(host).signal_reason

    def has_signal(self) -> bool:
        """Whether this rank has received a signal to stop. It asks no other rank."""
        return bool(self._received) or self._ctrl_c_time is not None

    @property
    def ending_signal(self) -> signal.Signals | None:
        """The signal by which the process is to end, or None if it is to exit with status 0."""
        if self.was_interrupted:
            return signal.SIGINT
        return self._stopped_by if self._stopped_by in self._deferred else None

    def end_by_signal(self) -> None:
        """Let the signal that stopped the run end the process, now that the step is saved.

        A shell or a scheduler then sees that the run did not finish.
        """
        number = self.ending_signal
        if number is None:
            return
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    def _poll(self, host: "Group", *conditions: bool) -> _Poll:
        """Ask all ranks, in one collective, for their signals and whether `conditions` hold."""
        config = self._config
        if not (self._saves or config.exit_signal_handler or config.exit_duration_in_mins):
            return _Poll(None, [False for _ in conditions])  # there is nothing to agree on

        received = [number in self._received for number in self._signals]
        ctrl_c_count, *counts = host.count(self._ctrl_c_time is not None, *received, *conditions)
        signal_counts = counts[: len(received)]
        holds_anywhere = [count > 0 for count in counts[len(received) :]]

        self.was_interrupted = ctrl_c_count > 0
        if self.was_interrupted:
            return _Poll(f"after receiving {CTRL_C}", holds_anywhere)
        for number, count in zip(self._signals, signal_counts, strict=True):
            if count:
                self._stopped_by = number
                return _Poll(f"after receiving {number.name}", holds_anywhere)
        return _Poll(None, holds_anywhere)

    def _install(self, number: int, handler: Handler) -> None:
        """Handle a signal until the run ends."""
        afterwards = signal.signal(number, handler)
        if self._supervisor.owns_process:
            # A signal can come twice, and the second must not change a saved run's exit status.
            afterwards = signal.SIG_IGN
        self._supervisor.cleanup.callback(signal.signal, number, afterwards)

    def _note_signal(self, number: int, frame: FrameType | None) -> None:
        self._received.add(number)

    def _catch_ctrl_c(self) -> None:
        """Handle Ctrl-C, on a thread of its own if the process is ours."""
        if not self._supervisor.owns_process:
            self._install(signal.SIGINT, lambda number, frame: self._note_ctrl_c())
            return
        # Python's handlers wait for the main thread, which may be deep in a collective. But the
        # signal's number is written to the wake-up descriptor at once.
        read_end, write_end = os.pipe()
        os.set_blocking(write_end, False)
        signal.set_wakeup_fd(write_end)
        self._install(signal.SIGINT, lambda number, frame: None)
        threading.Thread(target=self._listen_for_ctrl_c, args=[read_end], daemon=True).start()

    def _listen_for_ctrl_c(self, read_end: int) -> None:
        while signal_byte := os.read(read_end, 1):
            if signal_byte[0] == signal.SIGINT:
                self._note_ctrl_c()

    def _note_ctrl_c(self) -> None:
        """Ask for a save at the first Ctrl-C. Exit at the second, or if the run saves nothing."""
        now = time.monotonic()
        speaks = self._supervisor.job.rank == 0
        if self._saves and self._ctrl_c_time is None:
            self._ctrl_c_time = now
            if speaks:
                say(f"{CTRL_C}: saving after this step. Another exits now; {self._describe_safe()}")
        elif self._ctrl_c_time is None or now - self._ctrl_c_time > ECHO_SECONDS:
            if speaks:
                say(f"{CTRL_C}: exiting now; {self._describe_safe()}")
            self._supervisor.interrupt()


def _is_main_thread() -> bool:
    """Whether this is the one thread on which Python lets a signal's handler be set."""
    return threading.current_thread() is threading.main_thread()
