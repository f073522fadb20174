"""A lease, which stands in for a lock in a store: one job holds it, for as long as it renews it.

The lease is a folder of numbered files, and belongs to whoever created the highest. A job takes it
by a conditional write of the next number, which only one can win. It may do so once the holder has
released its file, or has left it unchanged for a while. That wait is measured on the waiting job's
own clock, so no two clocks need agree.

A holder that was only stalled may wake after that. So it asks again before each change, and
before each request of one if its last renewal is old.
"""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from megatron_lite.messages import UserError, log
from megatron_lite.storage.store import best_effort
from megatron_lite.storage.url import Url

VERSION = 1
RENEWAL_SECONDS = 4.0
EXPIRY_SECONDS = 20.0
_POLL_SECONDS = 1.0


class _Claim(msgspec.Struct, frozen=True):
    """The content of a lease's file."""

    version: int
    holder: str  # drawn at random
    machine: str  # within which `process` has a meaning; empty if that is not known
    process: int
    renewals: int = 0
    is_released: bool = False


class Lease:
    """The lease in `folder`, which a thread renews until `release` is called.

    Raises the message `busy` as a UserError if a living job holds it.
    """

    def __init__(self, folder: Url, busy: str) -> None:
        self.is_lost = False  # as far as is known, with no request
        self._folder = folder
        self._claim = _Claim(VERSION, os.urandom(16).hex(), _this_machine(), os.getpid())
        earlier = self._numbers()
        self._number = max(earlier, default=0) + 1
        if earlier and not _has_ended(self._file_of(max(earlier))):
            raise UserError(busy)
        self.file = self._file_of(self._number)
        self._renewed_at = time.monotonic()
        if not self.file.create(msgspec.json.encode(self._claim)) or not self.is_held():
            raise UserError(busy)

        self._renewal = Renewal(self._renew, RENEWAL_SECONDS)
        for number in earlier:
            self._file_of(number).unlink()

    def is_held(self) -> bool:
        """Ask the store whether the lease is still this job's."""
        if not self.is_lost:
            # The file is read too, for a store that ignores the condition of a write.
            claim = _read_claim(self.file)
            is_own = claim is not None and claim.holder == self._claim.holder
            if not is_own or max(self._numbers(), default=0) != self._number:
                self.is_lost = True
        return not self.is_lost

    @property
    def is_fresh(self) -> bool:
        """Whether the last renewal is so recent that no other job can have taken the lease."""
        return time.monotonic() - self._renewed_at < EXPIRY_SECONDS / 2

    def release(self) -> None:
        """Let the next job take the lease at once. If this fails, that job only has to wait."""
        self._renewal.stop()
        self._claim = msgspec.structs.replace(self._claim, is_released=True)
        with best_effort():
            self._renew()

    def _renew(self) -> None:
        began = time.monotonic()
        if self.is_held():
            self._claim = msgspec.structs.replace(self._claim, renewals=self._claim.renewals + 1)
            self.file.write_bytes(msgspec.json.encode(self._claim))
            self._renewed_at = -math.inf if self._claim.is_released else began

    def _numbers(self) -> list[int]:
        return [int(name) for name in self._folder.entries() if name.isdecimal()]

    def _file_of(self, number: int) -> Url:
        return self._folder / f"{number:08d}"


class Renewal:
    """A thread that calls `renew` every few seconds. After a failure of the store, it goes on."""

    def __init__(self, renew: Callable[[], None], seconds: float) -> None:
        self._stopped = threading.Event()
        self._thread = threading.Thread(
            target=self._run, args=(renew, seconds), name="renewal", daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        """End the thread, and wait briefly for a renewal that is under way."""
        self._stopped.set()
        if threading.current_thread() is not self._thread:
            self._thread.join(_POLL_SECONDS)

    def _run(self, renew: Callable[[], None], seconds: float) -> None:
        while not self._stopped.wait(seconds):
            with contextlib.suppress(UserError, OSError):
                renew()


def _has_ended(file: Url) -> bool:
    """Watch another job's claim until it is released or expires, or else is renewed."""
    first = _read_claim(file)
    claim = first
    deadline = time.monotonic() + EXPIRY_SECONDS
    renewals_seen = 0
    while claim and not claim.is_released and not _has_died_here(claim):
        if time.monotonic() >= deadline:
            return True
        # One renewal is not enough, as the job that this one replaces may still have been dying.
        if renewals_seen == 2:
            return False
        log.warning(
            "a job that did not end cleanly may still hold %s, so this one waits up to %g seconds",
            file.parent.parent,
            EXPIRY_SECONDS,
        )
        time.sleep(_POLL_SECONDS)
        before = claim
        claim = _read_claim(file)
        if claim != before:
            renewals_seen += 1
            deadline = time.monotonic() + EXPIRY_SECONDS
    return True


def _read_claim(file: Url) -> _Claim | None:
    """The claim in a lease's file, or None if the file is gone or holds none."""
    try:
        return msgspec.json.decode(file.read_bytes(), type=_Claim)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def _has_died_here(claim: _Claim) -> bool:
    """Whether a claim's holder ran on this machine, and is gone."""
    if not claim.machine or claim.machine != _this_machine():
        return False
    try:
        os.kill(claim.process, 0)  # which only asks
    except ProcessLookupError:
        return True
    except (PermissionError, OverflowError):
        return False
    return False


def _this_machine() -> str:
    """An id of this boot of this host, and of the container. Only Linux has them."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{os.uname().nodename} {boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return ""
