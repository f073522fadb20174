"""How much memory the host has, and turning an out-of-memory error into a message that helps."""

import contextlib
import os
import re
import resource
from collections.abc import Iterator
from pathlib import Path

from megatron_lite.messages import UserError, size

# A container's memory limit, under cgroup v2 and v1.
CGROUP_LIMITS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)
MEMINFO = Path("/proc/meminfo")
# How the system and torch's allocators word it.
OUT_OF_MEMORY = re.compile(r"(can't|cannot) allocate memory|out of memory|bad_alloc", re.IGNORECASE)
UNCHECKED_BYTES = 2**20  # an allocation this small is not worth reading the system's files for


def host_memory(processes: int = 1) -> int:
    """The most bytes that this process could allocate, if `processes` share the machine evenly."""
    limits = [_machine_memory() // processes]
    for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
        soft_limit, _ = resource.getrlimit(kind)
        if soft_limit != resource.RLIM_INFINITY:
            limits.append(soft_limit)
    return min(limits)


def _machine_memory() -> int:
    """The least of the physical memory, the container's limit, and the free memory with swap."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in CGROUP_LIMITS:
        if path.exists():
            text = path.read_text().strip()
            if text.isdecimal():  # it is "max" where there is no limit
                limits.append(int(text))
    if MEMINFO.exists():
        kilobytes = re.findall(r"(?:MemAvailable|SwapFree): +(\d+)", MEMINFO.read_text())
        limits.append(1024 * sum(int(count) for count in kilobytes))
    return min(limits)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether this is an out-of-memory (OOM) error of Python, NumPy, the system or torch."""
    if isinstance(error, MemoryError):
        return True
    if isinstance(error, RuntimeError | OSError):
        return OUT_OF_MEMORY.search(str(error)) is not None
    return False


@contextlib.contextmanager
def guarding_allocation(what: str, needed: int, remedy: str) -> Iterator[None]:
    """Guard an allocation of `needed` bytes on the host, and raise UserError if it does not fit.

    It also checks beforehand, since the system may kill a process instead of failing its request.
    """
    refusal = f"{what} needs {size(needed)}, which does not fit in memory; {remedy}"
    if needed > UNCHECKED_BYTES and needed > host_memory():
        raise UserError(refusal)
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(refusal) from None


@contextlib.contextmanager
def allocating(purpose: str) -> Iterator[None]:
    """Label an out-of-memory error raised in this context with what the memory was for.

    Where such contexts nest, the innermost label holds.
    """
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            vars(error).setdefault("memory_purpose", purpose)
        raise


def purpose_of_allocation(error: BaseException) -> str | None:
    """The label that `allocating` put on this error, if any."""
    return vars(error).get("memory_purpose")
