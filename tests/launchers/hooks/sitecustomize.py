"""Holds a tiny run still, so that a test can signal or kill it at a known step.

The first process to log a line that matches the name of a file `hold.PATTERN` in $HOLDS renames
that file to `held.PID`, and waits until the test removes it. With $HELD_RANK, only that rank does.
"""

import contextlib
import logging
import os
import re
import time
from pathlib import Path


def hold(record):
    if "HELD_RANK" in os.environ and os.environ["HELD_RANK"] != os.environ.get("RANK"):
        return True
    for file in Path(os.environ["HOLDS"]).glob("hold.*"):
        if re.search(file.name.removeprefix("hold."), record.getMessage()):
            with contextlib.suppress(FileNotFoundError):
                held = file.rename(file.with_name(f"held.{os.getpid()}"))
                while held.exists():
                    time.sleep(0.1)
    return True


logging.getLogger("megatron_lite").addFilter(hold)
