"""When to stop early. All ranks get the same answer after the same step."""

import signal
import threading
import time
from typing import TYPE_CHECKING

from megatron_lite.launch.supervisor import Supervisor
from megatron_lite.messages import UserError
from megatron_lite.settings import Settings

if TYPE_CHECKING:
    from megatron_lite.parallel.comm import Group


class Stopper:
    """Made before the slow parts of start-up, so that an early signal is not lost."""

    def __init__(self, settings: Settings, supervisor: Supervisor) -> None:
        config, self._transitions = settings.exit, settings.training.transitions
        self._config, self._started, self._signalled = config, supervisor.started, False
        if not config.exit_signal_handler:
            return
        if threading.current_thread() is not threading.main_thread():
            raise UserError(
                "--exit-signal-handler works only on a process's main thread; remove it, and rely "
                "on --save-interval or --exit-duration-in-mins"
            )
        number = signal.Signals[config.exit_signal]
        previous = signal.signal(number, self._note_signal)
        # A signal can come twice, and the second must not change the status of a run that saved.
        restored = signal.SIG_IGN if supervisor.owns_process else previous
        supervisor.cleanup.callback(signal.signal, number, restored)

    def reason(self, iteration: int, host: "Group") -> str | None:
        config, minutes = self._config, (time.monotonic() - self._started) / 60
        if config.exit_signal_handler or config.exit_duration_in_mins:
            is_late = minutes > (config.exit_duration_in_mins or float("inf"))
            signalled, late = host.count(self._signalled, is_late)
            if signalled:
                return f"after receiving {config.exit_signal}"
            if late:
                return f"after {minutes:.1f} minutes"
        if iteration in self._transitions:
            return f"at iteration {iteration}, where a new phase of the data begins"
        if config.exit_interval and iteration % config.exit_interval == 0:
            return f"at iteration {iteration}"
        return None

    def _note_signal(self, *_: object) -> None:
        self._signalled = True
