"""Reading a box of one stored shard: from a mapped file, or by ranged requests to a store."""

import math
import mmap
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_lite.checkpoint.header import DTYPE_CODES
from megatron_lite.checkpoint.reading import Checkpoint, Damaged, reading
from megatron_lite.limits import TABLE_BYTES, parse_json
from megatron_lite.parallel.specs import Box
from megatron_lite.storage import AnyPath, Url
from megatron_lite.storage.store import concurrently
from megatron_lite.storage.url import BUFFER_BYTES

_CACHED_HEADERS = 4096
_DTYPES = {code: getattr(torch, name) for name, code in DTYPE_CODES.items()}


class ShardPart(NamedTuple):
    """What is wanted of one shard: the `overlap` of its `box` with a piece of the same tensor."""

    file: str
    key: str
    box: Box
    overlap: Box


class _Stored(NamedTuple):
    """Where a shard lies in its file, and what it is."""

    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]


class Shards(ABC):
    """The shards of a checkpoint, which the headers of its safetensors files locate."""

    _folder: AnyPath

    @abstractmethod
    def fetch(self, parts: Iterable[ShardPart]) -> None:
        """Get ready to read these parts."""

    @abstractmethod
    def read_into(self, target: Tensor, part: ShardPart) -> None:
        """Copy a part into a tensor of its shape."""

    def describe(self, file: str, key: str) -> tuple[torch.dtype, tuple[int, ...]]:
        """A shard's dtype and shape."""
        stored = self._stored(file, key)
        return stored.dtype, stored.shape

    def _range_of(self, part: ShardPart) -> tuple[int, int]:
        """The bytes of a file from a part's first element, up to the end of its last."""
        stored = self._stored(part.file, part.key)
        first = 0
        count = 1
        for axis, stride in enumerate(_strides_of(part.box)):
            first += (part.overlap.start[axis] - part.box.start[axis]) * stride
            count += (part.overlap.shape[axis] - 1) * stride
        start = stored.offset + first * stored.dtype.itemsize
        return start, start + count * stored.dtype.itemsize

    def _view(self, part: ShardPart, content: bytearray | memoryview) -> Tensor:
        """View a part in the bytes of its range."""
        flat = torch.frombuffer(content, dtype=self._stored(part.file, part.key).dtype)
        return flat.as_strided(part.overlap.shape, _strides_of(part.box))

    def _stored(self, file: str, key: str) -> _Stored:
        header = self._header(file)
        if key not in header:
            raise Damaged(f"{self._folder / file} is damaged: it lacks {key}")
        return header[key]

    @abstractmethod
    def _header(self, file: str) -> dict[str, _Stored]:
        """The shards of one file, by key."""


def open_shards(checkpoint: Checkpoint, open_files: int) -> Shards:
    """Open a checkpoint's shards. On a disk, at most `open_files` of their files stay open."""
    if isinstance(checkpoint.folder, Url):
        return FetchedShards(checkpoint, checkpoint.folder)
    return MappedShards(checkpoint.folder, open_files)


class MappedShards(Shards):
    """The shards of a checkpoint on a disk.

    The safetensors library frees what was read of a file only on closing it, and parses the whole
    header at each opening. This parses a header once, and keeps nothing that it has read.
    """

    def __init__(self, folder: Path, open_files: int) -> None:
        self._folder = folder
        self._map = lru_cache(open_files)(lambda file: _map_file(folder / file))
        self._headers: dict[str, dict[str, _Stored]] = {}

    def fetch(self, parts: Iterable[ShardPart]) -> None:
        """A mapped file needs no fetching."""

    def read_into(self, target: Tensor, part: ShardPart) -> None:
        start, end = self._range_of(part)
        mapped = self._map(part.file)
        content: bytearray | memoryview = memoryview(mapped)[start:end]
        if start % self._stored(part.file, part.key).dtype.itemsize:
            content = bytearray(content)  # since torch needs its elements aligned
        target.copy_(self._view(part, content))
        mapped.madvise(mmap.MADV_DONTNEED)

    def _header(self, file: str) -> dict[str, _Stored]:
        if file not in self._headers:
            mapped = self._map(file)
            self._headers[file] = _parse_header(
                self._folder / file, len(mapped), lambda start, end: mapped[start:end]
            )
        return self._headers[file]


class FetchedShards(Shards):
    """The shards of a checkpoint in a store.

    Of each part, this fetches the bytes from its first element to its last. For a part that has
    whole rows, that is nothing else.
    """

    _folder: Url

    def __init__(self, checkpoint: Checkpoint, folder: Url) -> None:
        self._folder = folder
        self._files = checkpoint.manifest.files
        self._fetched: dict[ShardPart, bytearray] = {}

    def fetch(self, parts: Iterable[ShardPart]) -> None:
        """Get these parts with all requests in flight together, and keep each until it is read."""
        parts = [part for part in parts if part not in self._fetched]
        concurrently(self._header, {part.file for part in parts})
        requests = []
        for part in parts:
            start, end = self._range_of(part)
            content = bytearray(end - start)
            self._fetched[part] = content
            for first in range(0, len(content), BUFFER_BYTES):
                target = memoryview(content)[first : first + BUFFER_BYTES]
                requests.append((self._folder / part.file, start + first, target))
        concurrently(lambda request: _fetch_into(*request), requests)

    def read_into(self, target: Tensor, part: ShardPart) -> None:
        self.fetch([part])
        target.copy_(self._view(part, self._fetched.pop(part)))

    def _header(self, file: str) -> dict[str, _Stored]:
        entry = self._files[file]
        return _read_header(self._folder / file, entry["bytes"], entry["crc32"])


@lru_cache(_CACHED_HEADERS)
def _read_header(url: Url, size: int, checksum: str) -> dict[str, _Stored]:
    """Fetch and parse the header of a file in a store. Its `checksum` only tells versions apart."""
    return _parse_header(url, size, url.read_range)


def _parse_header(
    path: AnyPath, size: int, read_range: Callable[[int, int], bytes]
) -> dict[str, _Stored]:
    """The shards of a safetensors file of `size` bytes, by key."""
    try:
        with reading(path):
            [length] = struct.unpack("<Q", read_range(0, 8))
            if length > min(size - 8, TABLE_BYTES):
                raise ValueError
            entries = parse_json(read_range(8, 8 + length))
        entries.pop("__metadata__", None)
        shards = {}
        for key, entry in entries.items():
            start, end = (8 + length + int(offset) for offset in entry["data_offsets"])
            stored = _Stored(start, _DTYPES[entry["dtype"]], tuple(entry["shape"]))
            if not 0 <= start <= end <= size:
                raise ValueError
            if end - start != math.prod(stored.shape) * stored.dtype.itemsize:
                raise ValueError
            shards[key] = stored
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, struct.error):
        raise Damaged(f"{path} is damaged: it has no sound header") from None
    return shards


def _map_file(path: Path) -> mmap.mmap:
    """Map a file as memory that can be written, which torch asks for. The file itself never is."""
    with reading(path), open(path, "rb") as file:
        if not file.peek(1):
            raise Damaged(f"{path} is damaged: it is empty")
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def _fetch_into(url: Url, start: int, target: memoryview) -> None:
    with reading(url):
        target[:] = url.read_range(start, start + len(target))


def _strides_of(box: Box) -> list[int]:
    """The strides, in elements, of a contiguous tensor of a box's shape."""
    return [math.prod(box.shape[axis + 1 :]) for axis in range(len(box.shape))]
