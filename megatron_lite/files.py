"""Writing files durably and atomically, locking them, and decoding a user's text files.

A file is first written under another name, where it is "staged". It is "published", which is to
say renamed, only once it is complete and on the disk. So a kill never leaves half a file.
"""

import errno
import fcntl
import json
import os
import re
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

from megatron_lite.limits import SETTINGS_BYTES, read_at_most
from megatron_lite.messages import UserError
from megatron_lite.storage import AnyPath, size_of

LOCK_POLL_SECONDS = 0.05
COMPARED_BYTES = 2**20  # at a time


@contextmanager
def writing(path: AnyPath) -> Iterator[None]:
    """Turn an OSError in this context into a UserError which says that `path` cannot be written."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"cannot write {path}: {error.strerror}; make room or mend the disk, and start again"
        ) from None


def write_durably(path: Path, parts: Iterable[Any]) -> dict[str, Any]:
    """Write buffers to a file back to back and fsync it. Returns its size and CRC-32.

    A part is anything with the buffer protocol. The result is the file's entry in a manifest.
    """
    with writing(path), open(path, "wb") as file:
        entry = write_parts(file, parts)
        flush(file)
    return entry


def write_parts(file: IO[bytes], parts: Iterable[Any]) -> dict[str, Any]:
    """Write buffers to an open file back to back. Returns their size and CRC-32."""
    checksum = 0
    size = 0
    with ThreadPoolExecutor(1) as checksum_thread:
        for part in parts:
            # Both calls release the GIL, so the checksum is computed while the part is written.
            next_checksum = checksum_thread.submit(zlib.crc32, part, checksum)
            size += file.write(part)
            checksum = next_checksum.result()
    return {"bytes": size, "crc32": f"{checksum:08x}"}


def link_if_same(path: Path, original: Path, parts: Iterable[Any]) -> dict[str, Any] | None:
    """Make `path` a hard link to `original`, if that holds just the bytes of these buffers.

    Returns what `write_durably` would. Returns None, with nothing left at `path`, if the original
    differs or cannot be read, or if the filesystem has no such links.
    """
    try:
        os.link(original.resolve(), path)
    except OSError:
        return None
    entry = None
    with suppress(OSError):
        entry = _entry_if_same(path, parts)
    if entry is None:
        with writing(path):
            path.unlink()  # or a write would go into the original
    return entry


def has_hard_links(folder: Path, probe_prefix: str) -> bool:
    """Whether a hard link can be made in a folder. It is tried in a subfolder with this prefix."""
    try:
        with TemporaryDirectory(prefix=probe_prefix, dir=folder) as probe:
            original = Path(probe, "original")
            original.touch()
            os.link(original, Path(probe, "link"))
    except OSError:
        return False
    return True


def _entry_if_same(path: Path, parts: Iterable[Any]) -> dict[str, Any] | None:
    """A file's size and CRC-32, or None unless it holds just the bytes of these buffers."""
    checksum = 0
    with open(path, "rb") as file:
        for part in parts:
            view = memoryview(part)
            for start in range(0, len(view), COMPARED_BYTES):
                block = bytes(view[start : start + COMPARED_BYTES])
                if file.read(len(block)) != block:
                    return None
                checksum = zlib.crc32(block, checksum)
        if file.read(1):
            return None
        return {"bytes": file.tell(), "crc32": f"{checksum:08x}"}


def flush(file: IO[bytes]) -> None:
    """Flush an open file through Python's buffer and the system's cache to the disk."""
    file.flush()
    os.fsync(file.fileno())


def sync(path: Path) -> None:
    """Flush a closed file, or the names in a folder, to the disk with fsync."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        cannot_sync_folders = error.errno == errno.EINVAL and path.is_dir()  # on some filesystems
        if not cannot_sync_folders:
            raise
    finally:
        os.close(descriptor)


def publish(names: Mapping[Path, Path], stale: Iterable[Path] = ()) -> None:
    """Delete the `stale` files, then rename each staged file or folder in `names` to its value.

    Both happen in the order given. If one file marks a set as complete, as an index does, put it
    first in `stale` and last in `names`.
    """
    for staged in names:
        sync(staged)
    for path in stale:
        path.unlink(missing_ok=True)
    for staged, final in names.items():
        staged.replace(final)
        sync(final.parent)


def lock(
    file: IO[bytes], busy: str, seconds: float = 0, report: Callable[[str], None] | None = None
) -> bool:
    """Take an exclusive lock on `file`, which holds until it is closed or this process dies.

    While another process holds the lock, this waits and passes the message `busy` to `report`.
    After `seconds` it raises that message as a UserError. Returns False, with no lock taken, on a
    filesystem that has no locks.
    """
    deadline = time.monotonic() + seconds
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() >= deadline:
                raise UserError(busy) from None
        except OSError:
            return False
        if report:
            report(busy)
        time.sleep(LOCK_POLL_SECONDS)


def read_ends(path: AnyPath, count: int) -> tuple[int, bytes]:
    """A file's size, and its first and last `count` bytes, which stand for it in a quick check."""
    with path.open("rb", buffering=count) as file:
        size = size_of(file)
        start = file.read(count)
        file.seek(max(0, size - count))
        return size, start + file.read()


def decode(content: bytes, errors: str = "strict") -> str:
    """Decode UTF-8, UTF-16 or UTF-32 and drop any byte-order mark, just as `json.loads` does."""
    return content.decode(json.detect_encoding(content), errors)


def read_text(path: AnyPath, remedy: str = "save it as UTF-8", most: int = SETTINGS_BYTES) -> str:
    """Read a user's text file of at most `most` bytes, with every line ending as a newline."""
    content = read_at_most(path, most)
    try:
        text = decode(content)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not UTF-8 text; {remedy}") from None
    return re.sub("\r\n?", "\n", text)


def typed_words(text: str) -> list[str]:
    """The words that a person typed, less `# comments` and backslashes that join lines."""
    return re.sub(r"(?m)(?<!\S)#.*|\\[ \t]*$", "", text).split()
