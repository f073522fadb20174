"""Messages to the user: `log` for progress and notices, and `UserError` for what stops a run."""

import atexit
import contextlib
import logging
import math
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from megatron_lite.credentials import hide_credentials

log = logging.getLogger("megatron_lite")

LISTED_NAMES = 8
SUGGESTED_DIVISORS = 6
BYTE_UNITS = ("B", "kB", "MB", "GB", "TB")


class UserError(Exception):
    """Bad input. The message says what was given, why it cannot work, and what would."""

    def __str__(self) -> str:
        return hide_credentials(super().__str__())


class LostRank(UserError):
    """Another rank has died or hangs. If that rank said why, its message replaces this one."""


# Refusing bad input.


def require(holds: bool, name: str, value: object, wanted: str) -> None:
    """Refuse a value from a user's Python code unless `holds`, and say what is `wanted`."""
    if holds:
        return
    if hasattr(value, "shape"):
        shown = f"a {type(value).__name__} of shape {list(value.shape)}"
    else:
        shown = repr(value).partition("\n")[0][:60]
    raise UserError(f"{name} is {shown}; it must be {wanted}")


def require_counts(**counts: Any) -> None:
    """Refuse any keyword argument that is not a positive integer, by its name."""
    for name, count in counts.items():
        is_positive_integer = hasattr(count, "__index__") and count > 0
        require(is_positive_integer, name, count, "a whole number from 1 up")


def require_number(name: str, value: Any, at_least: float, below: float) -> float:
    """Return a number from a user's Python code as a float, and refuse one outside the bounds."""
    is_within = hasattr(value, "__float__") and at_least <= value < below
    require(is_within, name, value, f"a number from {at_least:g} up, and below {below:g}")
    return float(value)


def require_divisible(name: str, value: int, divisor_name: str, divisor: int) -> None:
    """Refuse a `divisor` that does not divide `value`, and suggest the nearest ones that do."""
    if value % divisor == 0:
        return
    by_distance = sorted(divisors_of(value), key=lambda candidate: abs(candidate - divisor))
    *others, last = [str(number) for number in sorted(by_distance[:SUGGESTED_DIVISORS])]
    choices = f"{', '.join(others)} or {last}" if others else last
    raise UserError(f"{name} {value} is not divisible by {divisor_name} {divisor}; use {choices}")


def divisors_of(value: int) -> list[int]:
    """The divisors of `value` in order. Above 2**40 some are left out, to keep the search short."""
    divisors = set()
    for candidate in range(1, math.isqrt(min(value, 2**40)) + 1):
        if value % candidate == 0:
            divisors.add(candidate)
            divisors.add(value // candidate)
    return sorted(divisors)


# Wording.


def explain(error: BaseException) -> str | None:
    """Describe in one line an error that the user can mend. None means a bug, with a traceback."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        if error.filename:
            return f"{error.filename}: {error.strerror}"
        return error.strerror
    if isinstance(error, MemoryError):
        return f"out of memory ({first_line(error)}); give less input, or use a larger machine"
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    return None


def first_line(error: BaseException) -> str:
    """The start of an exception's message, short enough to be quoted in a message of ours."""
    line = str(error).strip().partition("\n")[0]
    if not line:
        return type(error).__name__
    return line[:300]


def excerpt(value: object) -> str:
    """The start of a value's `repr`. A URL's login goes first, since half of one is not known."""
    return hide_credentials(repr(value))[:60]


def listed(names: Sequence[str]) -> str:
    """Join names with commas, and cut a long list short with "and N more"."""
    text = ", ".join(names[:LISTED_NAMES])
    if len(names) > LISTED_NAMES:
        text += f" and {len(names) - LISTED_NAMES} more"
    return text


def counted(count: int, noun: str) -> str:
    """Format a count with a regular noun, as in "1 layer" and "1,024 layers"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def size(count: float) -> str:
    """Format a number of bytes in decimal units from kB to TB, as in "1.5 GB"."""
    digits = len(str(int(count)))
    power = min(max((digits - 1) // 3, 1), len(BYTE_UNITS) - 1)
    return f"{count / 1000**power:.1f} {BYTE_UNITS[power]}"


# Printing.


def say(text: str) -> None:
    """Write a line to standard error. It takes no lock, so any thread or signal handler may."""
    with contextlib.suppress(OSError):
        os.write(2, f"{text}\n".encode(errors="backslashreplace"))


def warn_of_this_rank(message: str, *arguments: object) -> None:
    """Log a notice that may concern only this rank, and that every rank therefore prints."""
    log.warning(message, *arguments, extra={"is_of_this_rank": True})


def discard_output() -> None:
    """Point a broken standard output at /dev/null, so that the flush at exit cannot fail too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class _Console(logging.Handler):
    """The log handler that prints to standard output. A warning is printed once, as a notice."""

    def __init__(self, is_essential: bool) -> None:
        super().__init__()
        self._is_essential = is_essential
        self._has_reported_failure = False
        self._printed_notices: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if record.levelno >= logging.WARNING:
            text = f"notice: {text}"
            if text in self._printed_notices:
                return
            self._printed_notices.add(text)
        try:
            sys.stdout.write(f"{text}\n")
            sys.stdout.flush()
        except (OSError, ValueError) as error:
            if self._is_essential:
                raise
            self.report_failure(first_line(error))

    def report_failure(self, cause: str) -> None:
        """Say once, on standard error, that standard output cannot be written."""
        if self._has_reported_failure:
            return
        self._has_reported_failure = True
        atexit.register(discard_output)
        say(f"notice: standard output fails ({cause}), so log lines are lost")


class _OtherRank(logging.Handler):
    """The log handler of each rank but the first. It prints only `warn_of_this_rank`'s notices."""

    def __init__(self, rank: int) -> None:
        super().__init__()
        self._rank = rank
        self._printed_notices: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if not getattr(record, "is_of_this_rank", False):
            return
        text = record.getMessage()
        if text not in self._printed_notices:
            self._printed_notices.add(text)
            say(f"notice: rank {self._rank}: {text}")


def log_to_console(rank: int = 0, *, is_essential: bool = True) -> None:
    """Send `log` to standard output on rank 0, which speaks for all the ranks.

    With `is_essential`, as for a tool whose result is its output, a failure to print is an error.
    Without it, as for training, the failure costs one notice and the work goes on.
    """
    speaks = rank == 0
    console = _Console(is_essential)
    log.handlers = [console if speaks else _OtherRank(rank)]
    log.setLevel(logging.INFO)
    log.propagate = False
    if sys.stdout is None:
        if is_essential:
            raise UserError("standard output is closed; send it to a file, or to /dev/null")
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
        if speaks:
            console.report_failure("it is closed")


@contextlib.contextmanager
def renaming_flags(names: Mapping[str, str]) -> Iterator[None]:
    """Have any refusal within the context call each of these flags by the name that it maps to."""
    try:
        yield
    except UserError as error:
        message = re.sub(r"--[\w-]+", lambda flag: names.get(flag[0], flag[0]), str(error))
        raise UserError(message) from None
