"""Holding a checkpoint while it is read, so that the job which owns its folder does not prune it.

A hold lasts until `release()` is called, or the object is collected.
"""

import contextlib
import fcntl
import os
import weakref
from functools import partial
from pathlib import Path

from megatron_lite.storage import Url
from megatron_lite.storage.lease import Renewal
from megatron_lite.storage.store import best_effort

READERS = ".readers"
_RENEWAL_SECONDS = 60
_EXPIRY_SECONDS = 300


class ReadLock:
    """A shared lock on the manifest of a checkpoint on a disk."""

    def __init__(self, manifest: Path) -> None:
        descriptor = os.open(manifest, os.O_RDONLY)
        self.release = weakref.finalize(self, os.close, descriptor)
        with contextlib.suppress(OSError):  # on a filesystem without locks
            fcntl.flock(descriptor, fcntl.LOCK_SH)


class ReadMark:
    """An empty file beside a checkpoint in a store, which a thread keeps fresh.

    A reader that may not write there goes without.
    """

    def __init__(self, checkpoint: Url) -> None:
        mark = checkpoint.parent / READERS / f"{checkpoint.name}.{os.urandom(8).hex()}"
        renew = partial(mark.write_bytes, b"")
        renewal = None
        with best_effort():
            renew()
            renewal = Renewal(renew, _RENEWAL_SECONDS)
        self.release = weakref.finalize(self, _remove, mark, renewal)


def is_being_read(checkpoint: Url, now: float | None) -> bool:
    """Whether a checkpoint has a fresh mark at the store's time `now`. Stale marks are deleted."""
    readers = checkpoint.parent / READERS
    is_marked = False
    for name, entry in readers.entries().items():
        if now and entry.seconds and now - entry.seconds > _EXPIRY_SECONDS:
            (readers / name).unlink()
        elif name.partition(".")[0] == checkpoint.name:
            is_marked = True
    return is_marked


def _remove(mark: Url, renewal: Renewal | None) -> None:
    if renewal:
        renewal.stop()
        with best_effort():
            mark.unlink()
