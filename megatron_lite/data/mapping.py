"""Reading data files: by position, with a check that they have not changed, or as a memory map.

A blend of 1,000 sources has several thousand files, where 1,024 may be open. So few stay open here,
and maps come from the system call itself: before Python 3.13 each `mmap.mmap` keeps a descriptor.
"""

import ctypes
import mmap
import os
import weakref
from functools import lru_cache
from pathlib import Path

import numpy as np

from megatron_lite.messages import UserError

OPEN_FILES = min(abs(os.sysconf("SC_OPEN_MAX")) // 4 + 2, 4096)

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class DataFile:
    """A file as it was when this was made. Threads may share it."""

    def __init__(self, path: Path) -> None:
        self.path, self._place = path, path.absolute()
        self.size, self._modified = _descriptor(self).stamp()

    def read(self, offset: int, size: int) -> bytes:
        """Not through a map, which gives wrong bytes or a bus error once the file is rewritten."""
        descriptor = _descriptor(self)
        try:
            content = os.pread(descriptor.number, size, offset)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from None
        self.require_unchanged(len(content) == size)
        return content

    def require_unchanged(self, is_whole: bool = True) -> None:
        if not is_whole or _descriptor(self).stamp() != (self.size, self._modified):
            raise UserError(
                f"{self.path} was changed while this job was reading it, and none of its new "
                "content was used; restore it if it differs, and start again"
            )

    def map(self) -> np.ndarray:
        """All its bytes, in pages that the machine's processes share if the filesystem can."""
        descriptor = _descriptor(self)
        address = _libc.mmap(None, self.size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor.number, 0)
        if address == ctypes.c_void_p(-1).value:
            return np.fromfile(self._place, np.uint8)
        pages = (ctypes.c_ubyte * self.size).from_address(address)
        # Not at exit: a thread that reads ahead may still be using the pages.
        weakref.finalize(pages, _libc.munmap, address, self.size).atexit = False
        return np.frombuffer(memoryview(pages).toreadonly(), np.uint8)


class _Descriptor:
    """Closed once neither the cache nor a reading thread holds it."""

    def __init__(self, file: DataFile) -> None:
        self.number = os.open(file._place, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number).atexit = False

    def stamp(self) -> tuple[int, int]:
        status = os.fstat(self.number)
        return status.st_size, status.st_mtime_ns


_descriptor = lru_cache(OPEN_FILES)(_Descriptor)
