"""glibc hands each large block back to the kernel, and faulting it in again slows a CPU's step.

So we keep freed memory, but only after the first step. That one compiles and fills caches, whose
small, lasting allocations would cut the heap into holes that later steps cannot use.
"""

import ctypes
import platform

import torch

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def return_freed_memory(device: torch.device) -> None:
    _tune(device, {M_MMAP_THRESHOLD: 2**20, M_MMAP_MAX: 65_536})


def keep_freed_memory(device: torch.device) -> None:
    _tune(device, {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: -1})


def _tune(device: torch.device, options: dict[int, int]) -> None:
    if device.type == "cpu" and _GLIBC:
        for option, value in options.items():
            _GLIBC.mallopt(option, value)
