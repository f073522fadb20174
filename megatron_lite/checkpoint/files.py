"""Files that are on the disk, with a checksum, once written."""

import contextlib
import json
import math
import os
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from megatron_lite.messages import UserError

ITEM_SIZES = {"F32": 4, "F16": 2, "BF16": 2}


@contextlib.contextmanager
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
        file.flush()
        os.fsync(file.fileno())
    return {"bytes": size, "crc32": f"{checksum:08x}"}


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def safetensors_header(shapes: Mapping[str, Sequence[int]], dtype: str = "F32") -> bytes:
    """For tensors that follow in this order. The library's writer wants them all in memory."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for key, shape in shapes.items():
        end = offset + math.prod(shape) * ITEM_SIZES[dtype]
        entries[key] = {"dtype": dtype, "shape": list(shape), "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text
