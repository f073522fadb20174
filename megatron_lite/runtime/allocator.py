"""Tuning glibc's malloc for training on a CPU. On a GPU, or with another libc, it does nothing.

glibc hands each large block back to the kernel, and faulting it in again slows every step. So we
keep freed memory, but only after the first step. That step compiles and fills caches, whose small,
lasting allocations would cut the heap into holes that later steps cannot use.
"""

import ctypes
import platform

import torch

# The parameters of mallopt(3), as malloc.h numbers them.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
M_MMAP_MAX = -4

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def return_freed_memory(device: torch.device) -> None:
    """Make malloc map each block of 1 MiB or more separately, so that `free` returns it."""
    if device.type == "cpu" and _GLIBC:
        _GLIBC.mallopt(M_MMAP_THRESHOLD, 2**20)
        _GLIBC.mallopt(M_MMAP_MAX, 65_536)  # glibc's default


def keep_freed_memory(device: torch.device) -> None:
    """Make malloc take every block from the heap, and never shrink the heap."""
    if device.type == "cpu" and _GLIBC:
        _GLIBC.mallopt(M_MMAP_MAX, 0)
        _GLIBC.mallopt(M_TRIM_THRESHOLD, -1)
