"""The cache's folder of downloads, which gives up its least recently used copies for new ones.

A process claims each copy that it asks for, until it ends, and a claimed copy is never deleted. A
claim is a shared lock on one byte of a single file. So thousands of claims take one descriptor, and
a process that is killed leaves none behind.
"""

import contextlib
import fcntl
import os
import re
import shutil
import threading
from functools import cache
from pathlib import Path

# A download should leave this fraction of the disk free, or on a large disk this many bytes.
_RESERVE_FRACTION = 0.2
_MAX_RESERVE_BYTES = 100 * 10**9

_CLAIMS = ".claims"
_DIGEST = re.compile(r"[0-9a-f]{32}")  # the name of a copy
_OFFSET_DIGITS = 15  # of a digest, which as a number fit in a file offset


class Downloads:
    """A folder of copies, each of which is a folder that is named by a hexadecimal digest."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        self._descriptor = os.open(folder / _CLAIMS, os.O_RDWR | os.O_CREAT, 0o666)
        # A process's file locks never conflict with each other, so these two guard its own claims.
        self._claimed: set[str] = set()
        self._lock = threading.Lock()

    def claim(self, digest: str) -> Path:
        """Make or find a copy's folder, and keep it for as long as this process lives."""
        with self._lock:
            self._claimed.add(digest)
            with contextlib.suppress(OSError):  # without locks, nothing is deleted either
                self._lock_byte(digest, fcntl.LOCK_SH)
        copy = self._folder / digest
        copy.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.utime(copy)
        return copy

    def make_room(self, size: int) -> None:
        """Delete unclaimed copies, the least recently used first, until `size` more bytes fit."""
        with self._lock:
            if self._has_room(size):
                return
            for digest in sorted(self._unclaimed_here(), key=self._last_use):
                with contextlib.suppress(OSError):  # another process has claimed it
                    self._lock_byte(digest, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(self._folder / digest, ignore_errors=True)
                    self._lock_byte(digest, fcntl.LOCK_UN)
                if self._has_room(size):
                    return

    def _has_room(self, size: int) -> bool:
        disk = shutil.disk_usage(self._folder)
        return disk.free - size >= min(disk.total * _RESERVE_FRACTION, _MAX_RESERVE_BYTES)

    def _unclaimed_here(self) -> list[str]:
        """The digests of the copies that this process has not asked for."""
        names = set(os.listdir(self._folder)) - self._claimed
        return [name for name in names if _DIGEST.fullmatch(name)]

    def _last_use(self, digest: str) -> float:
        try:
            return (self._folder / digest).stat().st_mtime
        except FileNotFoundError:  # another process has just deleted it
            return 0.0

    def _lock_byte(self, digest: str, command: int) -> None:
        fcntl.lockf(self._descriptor, command, 1, int(digest[:_OFFSET_DIGITS], 16))


@cache
def downloads_in(folder: Path) -> Downloads:
    """The one `Downloads` of a folder. It is global because file locks belong to the process."""
    return Downloads(folder)
