"""Spare ranks: those of an elastic job for which its layout has no place.

A spare must not exit before the job does. If all ranks of a node exit with status 0, its torchrun
closes the rendezvous, and if one fails, torchrun restarts the job. So a spare waits, and then ends
as the working ranks do. No rank watches it, so the job goes on if its node leaves.
"""

import contextlib
import signal
import time
from typing import TYPE_CHECKING

from megatron_lite.arguments.flags.checkpoint import ExitConfig
from megatron_lite.messages import LostRank
from megatron_lite.runtime.liveness import POLL_SECONDS
from megatron_lite.runtime.rendezvous import CAUSE
from megatron_lite.runtime.supervisor import GRACE_SECONDS, Supervisor
from megatron_lite.runtime.tcp_store import STORE_ERRORS
from megatron_lite.runtime.waiting import call_with_timeout, wait_until

if TYPE_CHECKING:
    from torch.distributed import Store

# Keys in the store.
ENDING = "ending"  # the number of the signal that ends the working ranks, or 0 for none
DISMISSED_COUNT = "dismissed"  # how many spares have read that


def ignore_exit_signal(config: ExitConfig, supervisor: Supervisor) -> None:
    """Have a spare outlive --exit-signal, at which the working ranks save and then dismiss it.

    SIGTERM still ends it at once, since torchrun sends that and then waits.
    """
    number = signal.Signals[config.exit_signal]
    if config.exit_signal_handler and number is not signal.SIGTERM and supervisor.owns_process:
        signal.signal(number, signal.SIG_IGN)


def stand_by(supervisor: Supervisor) -> None:
    """Wait for the end of a job whose ranks have met, and end this rank in the same way."""
    supervisor.stop_watching()
    store = supervisor.store
    assert store is not None
    ending = None
    with contextlib.suppress(*STORE_ERRORS):
        ending = _wait_for_ending(store, supervisor.training_silence)
    if ending is None:
        supervisor.leave_reporting_to_others()
        raise LostRank("the job has failed, in which this rank was a spare")
    if ending:
        signal.raise_signal(ending)


def dismiss(supervisor: Supervisor, ending_signal: signal.Signals | None) -> None:
    """Tell the spares that the job ends, and by which signal. Every working rank calls this."""
    store = supervisor.store
    if store is None or not supervisor.spares or supervisor.job.rank != 0:
        return
    store.set(ENDING, str(int(ending_signal or 0)))
    # The store ends with this process. A spare whose node has left never answers.
    wait_until(lambda: store.add(DISMISSED_COUNT, 0) >= supervisor.spares, 2 * GRACE_SECONDS)


def _wait_for_ending(store: "Store", answer_seconds: float) -> int | None:
    """Return the value of ENDING once there is one, or None if a rank fails first."""

    def has_key(key: str) -> bool:
        return call_with_timeout(answer_seconds, lambda: store.check([key]))

    while not has_key(ENDING):
        if has_key(CAUSE):
            return None
        time.sleep(POLL_SECONDS)
    ending = int(store.get(ENDING))
    with contextlib.suppress(*STORE_ERRORS):  # rank 0 may exit before its store replies
        store.add(DISMISSED_COUNT, 1)
    return ending
