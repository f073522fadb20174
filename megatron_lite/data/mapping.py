"""Read-only memory maps that hold no file descriptor.

Before Python 3.13 each `mmap.mmap` keeps its file open, and a blend of 1,000 sources maps several
thousand files where 1,024 may be open. The system call itself needs no descriptor afterwards.
"""

import ctypes
import mmap
import os
import weakref
from pathlib import Path

import numpy as np

from megatron_lite.messages import UserError

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class MappingRefused(OSError):
    """The file opens, but the system will not map it."""


def map_file(path: Path) -> np.ndarray:
    """The file's bytes, in pages that all processes of the machine share."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size == 0:
            return np.empty(0, np.uint8)
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        if address == ctypes.c_void_p(-1).value:
            code = ctypes.get_errno()
            raise MappingRefused(code, os.strerror(code), str(path))
    pages = (ctypes.c_ubyte * size).from_address(address)
    # Not at exit: a thread that reads ahead may still be using the pages.
    weakref.finalize(pages, _libc.munmap, address, size).atexit = False
    return np.frombuffer(memoryview(pages).toreadonly(), np.uint8)


def map_tokens(path: Path) -> np.ndarray:
    try:
        return map_file(path)
    except MappingRefused as error:
        raise UserError(
            f"{path} cannot be mapped into memory ({error.strerror}); add --no-mmap-bin-files"
        ) from None


def map_or_read(path: Path) -> np.ndarray:
    """For an index, which unlike the tokens is small enough for each process to hold."""
    try:
        return map_file(path)
    except MappingRefused:
        return np.fromfile(path, np.uint8)
