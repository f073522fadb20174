"""Reading and writing `metrics.jsonl`, the file of a run's figures. Nothing else opens it.

Each line is a JSON object with the format's version, its kind, the counters, and some metrics.
"""

import io
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from megatron_lite.files import flush, publish
from megatron_lite.limits import FLOAT32, SETTINGS_BYTES, parse_json
from megatron_lite.messages import UserError, log
from megatron_lite.storage import AnyPath, Url

METRICS = "metrics.jsonl"
SUPERSEDED = "metrics.superseded.jsonl"  # the lines that restarts and rollbacks have undone
VERSION = 1

# The kinds of line.
START = "start"  # the run's settings
STEP = "step"
EVALUATION = "evaluation"
FINAL = "final"  # an evaluation that ends the run

COUNTERS = ("iteration", "samples", "tokens", "flops", "seconds")
FINAL_SUFFIX = " (final)"  # marks a final score, at a step that has a periodic one too

Line = dict[str, Any]


def has_metrics(folder: AnyPath) -> bool:
    return (folder / METRICS).is_file()


def read_lines(folder: AnyPath) -> Iterator[Line]:
    """Yield the lines of a run's file, if it has one. The run may still be writing it."""
    path = folder / METRICS
    has_told = False
    for number, text in enumerate(_texts(path), 1):
        line = _parse(text)
        if line is None:
            if text.endswith(b"\n") and not has_told:  # or else it is still being written
                log.warning("%s, line %d is no line of metrics, and is left out", path, number)
                has_told = True
        elif line["version"] > VERSION:
            raise UserError(f"{path} has version {line['version']}; upgrade megatron_lite")
        else:
            yield line


class MetricsWriter:
    """Appends lines to the file in a run's folder. Any method may raise OSError."""

    def __init__(
        self, folder: Path, source: AnyPath | None, is_kept: Callable[[Line], bool]
    ) -> None:
        """Begin the file anew, with the lines that `is_kept` picks from the folder `source`.

        That is `folder` itself in a resume. No line is lost: the others go to a second file.
        """
        path = folder / METRICS
        staged = folder / f".next_{METRICS}"
        is_resume = source is not None and source.resolve() == folder.resolve()

        def keeps(text: bytes) -> bool:
            line = _parse(text)
            return line is not None and is_kept(line)

        undone = [text for text in _texts(path) if not (is_resume and keeps(text))]
        if undone:
            with open(folder / SUPERSEDED, "ab") as file:
                file.writelines(map(_ended, undone))
                flush(file)
        with open(staged, "wb") as file:
            if source is not None:
                file.writelines(map(_ended, filter(keeps, _texts(source / METRICS))))
        publish({staged: path})
        # It stays open, so that it follows a folder that is moved.
        self._file = open(path, "ab")  # noqa: SIM115

    def append(self, line: Line) -> None:
        """Add a line, which readers see at once. A number that is not finite becomes null."""
        fields: Line = {"version": VERSION}
        for name, value in line.items():
            is_unwritable = isinstance(value, float) and not math.isfinite(value)
            fields[name] = None if is_unwritable else value
        self._file.write(json.dumps(fields).encode() + b"\n")
        self._file.flush()

    def sync(self) -> None:
        """Wait until the lines so far are on the disk."""
        flush(self._file)

    def close(self) -> None:
        self._file.close()


def _texts(path: AnyPath) -> Iterator[bytes]:
    """The lines of a file as they stand, and none if there is no such file."""
    if not path.is_file():
        return
    # A running job replaces a store's file at each upload, which would break off a stream.
    opened = io.BytesIO(path.read_bytes()) if isinstance(path, Url) else path.open("rb")
    with opened as file:
        while text := file.readline(SETTINGS_BYTES):
            yield text


def _parse(text: bytes) -> Line | None:
    """Decode a line, or return None if it is cut short or is not one of ours."""
    try:
        line = parse_json(text)
    except ValueError:
        return None
    if not isinstance(line, dict) or type(line.get("version")) is not int:
        return None
    if line["version"] > VERSION:
        return line  # whose fields may be any
    counters = [line.get(name) for name in COUNTERS]
    are_counts = all(isinstance(x, int | float) and 0 <= x < FLOAT32 for x in counters)
    return line if are_counts and isinstance(line.get("kind"), str) else None


def _ended(text: bytes) -> bytes:
    return text.removesuffix(b"\n") + b"\n"
