"""Keeping built indexes in files, so that one process builds each and all the others map it.

A file is named by a digest of all that decides its content, and appears only when it is whole.
The lock merely saves work: without it, each process builds the same bytes.
"""

import contextlib
import hashlib
import json
import math
import time
import uuid
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from socket import gethostname
from typing import Any, NamedTuple

import numpy as np

from megatron_lite.data.mapping import DataFile
from megatron_lite.files import flush, lock, publish
from megatron_lite.limits import BLOCK_BYTES, parse_json
from megatron_lite.messages import log

# A file is this line, the arrays (each padded to 8 bytes), JSON that lists their types and shapes,
# the JSON's length in 8 bytes, and the CRC-32 of all that.
_MAGIC = b"megatron_lite index 2\n".ljust(24)
_DTYPES = {np.dtype(code).str: np.dtype(code) for code in ("u1", "u2", "u4", "i8")}
_SECONDS_BETWEEN_REPORTS = 5.0

Progress = Callable[[float], None]  # takes the share of the work that is done
Build = Callable[[Progress], Iterable[np.ndarray]]


class Index(NamedTuple):
    arrays: list[np.ndarray]
    file: DataFile | None = None  # that the arrays are mapped from

    def require_unchanged(self) -> None:
        with contextlib.suppress(FileNotFoundError):  # a map outlives its file's name
            if self.file:
                self.file.require_unchanged()


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=vars).encode()).hexdigest()[:32]


def cached(folders: Sequence[Path], what: str, key: Any, build: Build) -> Index:
    """The arrays of `build(progress)`: from the first folder that has or takes them, if any."""
    paths = [folder / f"{digest_of([_MAGIC.decode(), key])}.index" for folder in folders]
    for path in paths:
        if index := _load(path):
            return index
    started = reported = time.monotonic()

    def report(text: str) -> None:
        nonlocal reported
        if time.monotonic() - reported >= _SECONDS_BETWEEN_REPORTS:
            reported = time.monotonic()
            log.info("%s (%.0f s)", text, reported - started)

    def progress(done: float) -> None:
        report(f"building {what}: {done:.0%}")

    for path, next_place in zip(paths, [*folders[1:], "memory"], strict=False):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.with_suffix(".lock").open("ab") as file:
                if lock(file, f"waiting for another process to build {what}", math.inf, report):
                    # Only this host's: on some filesystems a lock does not reach other nodes.
                    for leftover in path.parent.glob(f"{path.stem}.{gethostname()}.*.partial"):
                        leftover.unlink(missing_ok=True)
                if not _load(path):
                    log.info("building %s in %s", what, path.parent)
                    _store(path, build(progress))
            if index := _load(path):
                return index
        except OSError as error:
            log.warning(
                "%s cannot be kept in %s (%s), so it goes to %s; --data-cache-path sets the folder",
                *(what, path.parent, error.strerror, next_place),
            )
    return Index(list(build(progress)))


def _store(path: Path, arrays: Iterable[np.ndarray]) -> None:
    partial = path.with_suffix(f".{gethostname()}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.write(_MAGIC)
            table = []
            for array in arrays:
                table.append((array.dtype.str, array.shape))
                file.write(array.data)
                file.write(bytes(-array.nbytes % 8))
            listing = json.dumps(table).encode()
            file.write(listing + len(listing).to_bytes(8, "little"))
            file.flush()
            file.write(_checksum(DataFile(partial), file.tell()))
            flush(file)
        if not _load(path):  # another node's copy may be in use by now
            publish({partial: path})
    finally:
        partial.unlink(missing_ok=True)


def _load(path: Path) -> Index | None:
    """None if it is missing or damaged."""
    try:
        file = DataFile(path)
        if file.size < len(_MAGIC) + 12 or file.read(0, len(_MAGIC)) != _MAGIC:
            return None
        if file.read(file.size - 4, 4) != _checksum(file, file.size - 4):
            return None
        data, offset, arrays = file.map()[:-4], len(_MAGIC), []
        listing = data[-8 - int.from_bytes(data[-8:].tobytes(), "little") : -8]
        for dtype, shape in parse_json(listing.tobytes()):
            array = np.frombuffer(data, _DTYPES[dtype], math.prod(shape), offset)
            arrays.append(array.reshape(shape))
            offset += array.nbytes + -array.nbytes % 8
    except (OSError, ValueError, TypeError, KeyError, OverflowError):
        return None
    return Index(arrays, file)


def _checksum(file: DataFile, size: int) -> bytes:
    checksum = 0
    for offset in range(0, size, BLOCK_BYTES):
        checksum = zlib.crc32(file.read(offset, min(BLOCK_BYTES, size - offset)), checksum)
    return checksum.to_bytes(4, "little")
