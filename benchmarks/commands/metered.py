"""Run a script or a function, and report its peak memory and its CPU time outside imports.

    python -m benchmarks.commands.metered REPORT (SCRIPT.py | MODULE:FUNCTION) [ARGUMENT ...]

Memory is read from /proc, so this needs Linux.
"""

import builtins
import json
import re
import resource
import runpy
import sys
import time
from pathlib import Path
from typing import Any


class ImportClock:
    """Stands in for `__import__`, and adds up the CPU time of the outermost imports."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._import = builtins.__import__

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        builtins.__import__ = self._import  # so nested imports run as if nobody watched
        started = time.process_time()
        try:
            return self._import(*arguments, **keywords)
        finally:
            self.seconds += time.process_time() - started
            builtins.__import__ = self


def run(target: str, arguments: list[str]) -> None:
    sys.argv = [target, *arguments]
    if not target.endswith(".py"):
        module, function = target.split(":")
        getattr(__import__(module, fromlist=[function]), function)(*arguments)
        return
    try:
        runpy.run_path(target, run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise


def main() -> None:
    report, target, *arguments = sys.argv[1:]
    imports = ImportClock()
    builtins.__import__ = imports
    started = time.process_time()
    run(target, arguments)
    own_seconds = time.process_time() - started - imports.seconds

    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    # getrusage would count the parent's memory from before the exec.
    own_kilobytes = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    cost = {
        "work": own_seconds + children.ru_utime + children.ru_stime,
        "megabytes": max(own_kilobytes, children.ru_maxrss) * 1024 / 1e6,
    }
    Path(report).write_text(json.dumps(cost))


if __name__ == "__main__":
    main()
