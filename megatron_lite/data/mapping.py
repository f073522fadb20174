"""Reading data files: by position, with a check that they have not changed, or as a memory map.

A blend of 1,000 sources has several thousand files, and a process may often open only 1,024. So
only the most recently used files stay open, and maps come from the system call itself: before
Python 3.13, each `mmap.mmap` keeps a file descriptor.
"""

import ctypes
import mmap
import os
import weakref
from functools import lru_cache
from pathlib import Path

import numpy as np

from megatron_lite.storage import AnyPath, Url
from megatron_lite.storage.blocks import BlockCache, FileBlock, StreamedFile
from megatron_lite.storage.url import changed_while_read

OPEN_FILES = min(abs(os.sysconf("SC_OPEN_MAX")) // 4 + 2, 4096)

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [
    ctypes.c_void_p,  # address
    ctypes.c_size_t,  # length
    ctypes.c_int,  # protection
    ctypes.c_int,  # flags
    ctypes.c_int,  # file descriptor
    ctypes.c_int64,  # offset
]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_MAP_FAILED = ctypes.c_void_p(-1).value


class DataFile:
    """A read-only file that refuses to be read once it has changed. Threads may share it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._absolute_path = path.absolute()  # for reopening, wherever the process is by then
        self.size, self._modified = _descriptor(self).stamp()

    def read(self, offset: int, size: int) -> bytes:
        """Read `size` bytes from an offset.

        This uses no memory map, which gives wrong bytes or a bus error once a file is rewritten.
        """
        descriptor = _descriptor(self)
        try:
            content = os.pread(descriptor.number, size, offset)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from None
        self.require_unchanged(was_read_in_full=len(content) == size)
        return content

    def blocks(self, offset: int, size: int) -> list[FileBlock]:
        """The blocks that a read would fetch from a store, which for a local file are none."""
        return []

    def require_unchanged(self, was_read_in_full: bool = True) -> None:
        """Refuse to go on if the file's size or time has changed, or if a read came up short."""
        if not was_read_in_full or _descriptor(self).stamp() != (self.size, self._modified):
            raise changed_while_read(self.path)

    def map(self) -> np.ndarray:
        """Memory-map the file as an array of bytes, or read it if its filesystem cannot map."""
        descriptor = _descriptor(self)
        address = _libc.mmap(None, self.size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor.number, 0)
        if address == _MAP_FAILED:
            return np.fromfile(self._absolute_path, np.uint8)
        pages = (ctypes.c_ubyte * self.size).from_address(address)
        # Not at exit: a thread that reads ahead may still be using the pages.
        weakref.finalize(pages, _libc.munmap, address, self.size).atexit = False
        return np.frombuffer(memoryview(pages).toreadonly(), np.uint8)


def open_data_file(path: AnyPath, cache: BlockCache) -> DataFile | StreamedFile:
    """Open a file on a disk, or one in a store, whose blocks go through `cache`."""
    if isinstance(path, Url):
        return StreamedFile(path, cache)
    return DataFile(path)


def map_range(file: DataFile | StreamedFile, start: int, end: int) -> np.ndarray:
    """Memory-map some of a file as an array of bytes. From a store, just those are downloaded."""
    if isinstance(file, StreamedFile):
        return DataFile(file.local_range(start, end)).map()
    return file.map()[start:end]


class _Descriptor:
    """An open file descriptor, closed once neither the cache nor a reading thread holds it."""

    def __init__(self, file: DataFile) -> None:
        self.number = os.open(file._absolute_path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number).atexit = False

    def stamp(self) -> tuple[int, int]:
        """The file's size, and the time of its last change in nanoseconds."""
        status = os.fstat(self.number)
        return status.st_size, status.st_mtime_ns


# One cache for the process, because the limit on open files is the process's.
_descriptor = lru_cache(OPEN_FILES)(_Descriptor)
