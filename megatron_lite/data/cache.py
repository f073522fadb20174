"""The index cache: one process builds an index into a file, and the others memory-map that file.

A file is named by a digest of all that decides its content, and appears only when it is complete.
The lock merely saves work: without it, each process builds the same bytes.

A file holds, in this order: a magic line, the arrays (each padded to 8 bytes), JSON that lists
their types and shapes, the JSON's length in 8 bytes, and the CRC-32 of all that.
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
from typing import NamedTuple

import numpy as np

from megatron_lite.data.mapping import DataFile
from megatron_lite.files import flush, lock, publish
from megatron_lite.limits import BLOCK_BYTES, parse_json
from megatron_lite.messages import log
from megatron_lite.storage import Url
from megatron_lite.storage.mirror import download
from megatron_lite.storage.store import StoreError

_MAGIC = b"megatron_lite index 2\n".ljust(24)
_ALIGNMENT = 8
_LENGTH_BYTES = 8
_CHECKSUM_BYTES = 4
_DTYPES = {np.dtype(code).str: np.dtype(code) for code in ("u1", "u2", "u4", "i8")}
_SECONDS_BETWEEN_REPORTS = 5.0

Progress = Callable[[float], None]  # takes the fraction of the work that is done
Build = Callable[[Progress], Iterable[np.ndarray]]


class Index(NamedTuple):
    """The arrays of an index, with the cache file from which they are mapped, if there is one."""

    arrays: list[np.ndarray]
    file: DataFile | None = None

    def require_unchanged(self) -> None:
        """Refuse to go on if the cache file has been rewritten in place."""
        if self.file is None:
            return
        with contextlib.suppress(FileNotFoundError):  # a memory map outlives its file's name
            self.file.require_unchanged()


class _Reporter:
    """Logs how the building of one index is going, at most once every few seconds."""

    def __init__(self, what: str) -> None:
        self.what = what
        self._started = time.monotonic()
        self._reported = self._started

    def report(self, text: str) -> None:
        now = time.monotonic()
        if now - self._reported >= _SECONDS_BETWEEN_REPORTS:
            self._reported = now
            log.info("%s (%.0f s)", text, now - self._started)

    def progress(self, done: float) -> None:
        self.report(f"building {self.what}: {done:.0%}")


def digest_of(value: object) -> str:
    """A short hash of any value that is made of JSON's types and dataclasses."""
    return hashlib.sha256(json.dumps(value, default=vars).encode()).hexdigest()[:32]


def cached(
    folders: Sequence[Path], what: str, key: object, build: Build, shared: Url | None = None
) -> Index:
    """Load an index from the first folder that has it, or build it in the first that is writable.

    If no folder is writable, the index is built in memory. `key` must hold all that decides the
    arrays of `build`, and `what` names the index in messages. Machines with no folder in common
    pass the file on through the `shared` folder of a store.
    """
    name = digest_of([_MAGIC.decode(), key]) + ".index"
    for folder in folders:
        index = _load(folder / name)
        if index is not None:
            return index

    reporter = _Reporter(what)
    fallbacks = [*folders[1:], "memory"]
    for folder, fallback in zip(folders, fallbacks, strict=False):
        try:
            _build_once(folder / name, build, reporter, shared)
        except OSError as error:
            log.warning(
                "%s cannot be kept in %s (%s), so it goes to %s; --data-cache-path sets the folder",
                what,
                folder,
                error.strerror,
                fallback,
            )
            continue
        index = _load(folder / name)
        if index is not None:
            return index
    return Index(list(build(reporter.progress)))


def _build_once(path: Path, build: Build, reporter: _Reporter, shared: Url | None) -> None:
    """Take an index's lock and build its file, unless another process has built it meanwhile."""
    path.parent.mkdir(parents=True, exist_ok=True)
    waiting = f"waiting for another process to build {reporter.what}"
    with path.with_suffix(".lock").open("ab") as lock_file:
        if lock(lock_file, waiting, math.inf, reporter.report):
            # Only this host's: on some filesystems a lock does not reach other nodes.
            for leftover in path.parent.glob(f"{path.stem}.{gethostname()}.*.partial"):
                leftover.unlink(missing_ok=True)
        if shared and _load(path) is None and (shared / path.name).exists():
            download(shared / path.name, path)
        if _load(path) is None:
            log.info("building %s in %s", reporter.what, path.parent)
            _store(path, build(reporter.progress))
            if shared:
                _share(path, shared)


def _share(path: Path, shared: Url) -> None:
    """Upload an index for other machines. They can build it too, so a failure is no error."""
    try:
        (shared / path.name).upload(path)
    except StoreError as error:
        log.warning("each machine builds its own sample order: %s", error)


def _store(path: Path, arrays: Iterable[np.ndarray]) -> None:
    """Write an index file under a temporary name, and rename it once it is complete."""
    partial = path.with_suffix(f".{gethostname()}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.write(_MAGIC)
            table = []
            for array in arrays:
                table.append((array.dtype.str, array.shape))
                file.write(array.data)
                file.write(bytes(_padding_after(array)))
            listing = json.dumps(table).encode()
            file.write(listing)
            file.write(len(listing).to_bytes(_LENGTH_BYTES, "little"))
            file.flush()
            file.write(_checksum(DataFile(partial), file.tell()))
            flush(file)
        if _load(path) is None:  # another node's copy may be in use already
            publish({partial: path})
    finally:
        partial.unlink(missing_ok=True)


def _load(path: Path) -> Index | None:
    """Memory-map an index file. Returns None if it is missing or damaged."""
    try:
        file = DataFile(path)
        if not _is_intact(file):
            return None
        return Index(_map_arrays(file), file)
    except (OSError, ValueError, TypeError, KeyError, OverflowError):
        return None


def _is_intact(file: DataFile) -> bool:
    """Whether an index file starts with the magic line and ends with the right checksum."""
    if file.size < len(_MAGIC) + _LENGTH_BYTES + _CHECKSUM_BYTES:
        return False
    if file.read(0, len(_MAGIC)) != _MAGIC:
        return False
    checksum_at = file.size - _CHECKSUM_BYTES
    return file.read(checksum_at, _CHECKSUM_BYTES) == _checksum(file, checksum_at)


def _map_arrays(file: DataFile) -> list[np.ndarray]:
    """The arrays of an intact index file, as views of its memory map."""
    data = file.map()[:-_CHECKSUM_BYTES]
    listing_size = int.from_bytes(data[-_LENGTH_BYTES:].tobytes(), "little")
    listing = data[-_LENGTH_BYTES - listing_size : -_LENGTH_BYTES]
    arrays = []
    offset = len(_MAGIC)
    for dtype, shape in parse_json(listing.tobytes()):
        array = np.frombuffer(data, _DTYPES[dtype], math.prod(shape), offset)
        arrays.append(array.reshape(shape))
        offset += array.nbytes + _padding_after(array)
    return arrays


def _padding_after(array: np.ndarray) -> int:
    return -array.nbytes % _ALIGNMENT


def _checksum(file: DataFile, size: int) -> bytes:
    """The CRC-32 of a file's first `size` bytes."""
    checksum = 0
    for offset in range(0, size, BLOCK_BYTES):
        block = file.read(offset, min(BLOCK_BYTES, size - offset))
        checksum = zlib.crc32(block, checksum)
    return checksum.to_bytes(_CHECKSUM_BYTES, "little")
