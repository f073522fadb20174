"""Publishing, locking and decoding files, for the whole library.

The rule: a file is written under another name, and gets its own once it is whole and on the disk.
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
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from megatron_lite.limits import SETTINGS_BYTES, read_at_most
from megatron_lite.messages import UserError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"cannot write {path}: {error.strerror}; make room or mend the disk, and start again"
        ) from None


def write_durably(path: Path, parts: Iterable[Any]) -> dict[str, Any]:
    """Write buffers back to back, and return the file's entry for a manifest."""
    checksum = size = 0
    with writing(path), open(path, "wb") as file, ThreadPoolExecutor(1) as beside:
        for part in parts:
            summing = beside.submit(zlib.crc32, part, checksum)
            size += file.write(part)
            checksum = summing.result()
        flush(file)
    return {"bytes": size, "crc32": f"{checksum:08x}"}


def flush(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


def sync(path: Path) -> None:
    """Put a closed file, or the names in a folder, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL or not path.is_dir():  # not every filesystem syncs folders
            raise
    finally:
        os.close(descriptor)


def publish(names: Mapping[Path, Path], stale: Iterable[Path] = ()) -> None:
    """Delete `stale`, then give staged files or folders their final `names`, both in order.

    Put the file that marks a set as whole first in `stale` and last in `names`.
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
    """Hold `file` until it is closed or this process dies. False on a filesystem without locks.

    While another process holds it, `busy` goes to `report`, and after `seconds` it is the error.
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
        time.sleep(0.05)


def decode(content: bytes, errors: str = "strict") -> str:
    """UTF-8, UTF-16 or UTF-32, less any byte-order mark, just as `json.loads` reads bytes."""
    return content.decode(json.detect_encoding(content), errors)


def read_text(path: Path, remedy: str = "save it as UTF-8", most: int = SETTINGS_BYTES) -> str:
    """A user's text file, with every line end as a newline."""
    try:
        return re.sub("\r\n?", "\n", decode(read_at_most(path, most)))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not UTF-8 text; {remedy}") from None
