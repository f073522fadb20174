"""The processes that started this one, as Linux shows them in /proc. Elsewhere there are none."""

import contextlib
import os
from pathlib import Path


def ancestors_up_to(last_pid: str) -> list[str]:
    """The ids of this process, its parent and so on, as far as `last_pid` or the first process."""
    pids = [str(os.getpid())]
    with contextlib.suppress(OSError):  # the first process has no parent
        while pids[-1] != last_pid:
            stat = Path(f"/proc/{pids[-1]}/stat").read_bytes()  # "pid (name) state parent ..."
            parent = stat.rpartition(b")")[2].split()[1]
            pids.append(parent.decode())
    return pids


def command_of(pid: str) -> list[str]:
    """The words of a process's command line, or none if it cannot be read."""
    try:
        text = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes())
    except OSError:
        return []
    return text.removesuffix("\0").split("\0")
