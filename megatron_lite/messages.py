"""How the library speaks: `log` for progress and notices, `UserError` for what must stop a run."""

import atexit
import contextlib
import logging
import math
import os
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


def require_number(name: str, value: Any, at_least: float, below: float) -> float:
    """A number from a user's Python, as a float. Refuses one outside the bounds."""
    is_within = hasattr(value, "__float__") and at_least <= value < below
    require(is_within, name, value, f"a number from {at_least:g} up, and below {below:g}")
    return float(value)


def require_divisible(name: str, value: int, divisor_name: str, divisor: int) -> None:
    """The refusal offers the six nearest divisors."""
    if value % divisor:
        small = [n for n in range(1, math.isqrt(min(value, 2**40)) + 1) if value % n == 0]
        divisors = sorted({*small, *(value // n for n in small)})
        *others, last = sorted(sorted(divisors, key=lambda n: abs(n - divisor))[:6])
        choices = f"{', '.join(map(str, others))} or {last}" if others else last
        raise UserError(
            f"{name} {value} is not divisible by {divisor_name} {divisor}; use {choices}"
        )


def explain(error: BaseException) -> str | None:
    """One line for a fault that the user can mend; None for a bug, which keeps its traceback."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, MemoryError):
        return f"out of memory ({first_line(error)}); give less input, or use a larger machine"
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


def say(text: str) -> None:
    """On standard error, from any thread, and with no lock to wait for."""
    with contextlib.suppress(OSError):
        os.write(2, f"{text}\n".encode(errors="backslashreplace"))


def discard_output() -> None:
    """Or Python would fail again at its exit, on what is still in the buffer."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class _Console(logging.Handler):
    """It gives each notice once."""

    def __init__(self, is_essential: bool) -> None:
        super().__init__()
        self._is_essential, self._has_failed = is_essential, False
        self._notices: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if record.levelno >= logging.WARNING:
            if (text := f"notice: {text}") in self._notices:
                return
            self._notices.add(text)
        try:
            sys.stdout.write(f"{text}\n")
            sys.stdout.flush()
        except (OSError, ValueError) as error:
            if self._is_essential:
                raise
            self.fail(first_line(error))

    def fail(self, cause: str) -> None:
        if not self._has_failed:
            self._has_failed = True
            atexit.register(discard_output)
            say(f"notice: standard output fails ({cause}), so log lines are lost")


def log_to_console(speaks: bool = True, *, is_essential: bool = True) -> None:
    """Send `log` to standard output. In a job of several ranks, only one of them speaks.

    A tool's output is essential. A run goes on without its own.
    """
    console = _Console(is_essential)
    log.handlers = [console if speaks else logging.NullHandler()]
    log.setLevel(logging.INFO)
    log.propagate = False
    if sys.stdout is None:
        if is_essential:
            raise UserError("standard output is closed; send it to a file, or to /dev/null")
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
        if speaks:
            console.fail("it is closed")
