"""How the library speaks: `log` for progress and notices, `UserError` for what must stop a run."""

import logging
import sys
from collections.abc import Sequence
from typing import Any

log = logging.getLogger("megatron_lite")


class UserError(Exception):
    """Bad input. The message says what was given, why it cannot work, and what would."""


class LostRank(UserError):
    """Another rank died or hangs. If that rank could say why, its word comes first."""


def require(holds: bool, name: str, value: Any, wanted: str) -> None:
    """For values that come from a user's Python."""
    if not holds:
        kind = f"a {type(value).__name__} of shape {[*getattr(value, 'shape', ())]}"
        shown = kind if hasattr(value, "shape") else repr(value).partition("\n")[0][:60]
        raise UserError(f"{name} is {shown}; it must be {wanted}")


def require_counts(**counts: Any) -> None:
    for name, count in counts.items():
        require(hasattr(count, "__index__") and count > 0, name, count, "a whole number from 1 up")


def explain(error: BaseException) -> str | None:
    """One line for a fault that the user can mend; None for a bug, which keeps its traceback."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    return None


def first_line(error: BaseException) -> str:
    """Another library's fault, short enough to stand inside a message of ours."""
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def size(count: float) -> str:
    """A number of bytes, as in 1.5 GB."""
    power = max(1, min(4, (len(str(int(count))) - 1) // 3))
    return f"{count / 1000**power:.1f} {' kMGT'[power]}B"


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "notice: " if record.levelno >= logging.WARNING else ""
        sys.stdout.write(f"{prefix}{record.getMessage()}\n")
        sys.stdout.flush()


def log_to_console(speaks: bool = True) -> None:
    """Send `log` to standard output. In a job of several ranks, only one of them speaks."""
    log.handlers = [_Console() if speaks else logging.NullHandler()]
    log.setLevel(logging.INFO)
    log.propagate = False
