"""Reading a box of one stored shard: from a mapped file, or by ranged requests to a store."""

import math
import struct
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatron_lite.checkpoint.header import DTYPE_CODES
from megatron_lite.checkpoint.reading import Checkpoint, Damaged, reading
from megatron_lite.limits import TABLE_BYTES, parse_json
from megatron_lite.parallel.specs import Box
from megatron_lite.storage import Url
from megatron_lite.storage.store import concurrently
from megatron_lite.storage.url import BUFFER_BYTES

_OPEN_FILES = 16
# What was read from a memory-mapped file stays resident, so files are closed after this much.
_MAPPED_BYTES = 2**25
_CACHED_HEADERS = 4096
_DTYPES = {code: getattr(torch, name) for name, code in DTYPE_CODES.items()}


class Part(NamedTuple):
    """What is wanted of one shard: the `overlap` of its `box` with a piece of the same tensor."""

    file: str
    key: str
    box: Box
    overlap: Box


class MappedShards:
    """The shards of a checkpoint on a disk."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._open = lru_cache(_OPEN_FILES)(lambda name: safe_open(folder / name, "pt"))
        self._mapped_bytes = 0

    def describe(self, file: str, key: str) -> tuple[torch.dtype, tuple[int, ...]]:
        """A shard's dtype and shape."""
        shard = self._slice(file, key)
        return _DTYPES[shard.get_dtype()], tuple(shard.get_shape())

    def read(self, part: Part) -> Tensor:
        if self._mapped_bytes > _MAPPED_BYTES:
            self._mapped_bytes = 0
            self._open.cache_clear()
        # safetensors reads a scalar by `...`.
        index = part.overlap.index(part.box) if part.box.shape else ...
        values = self._slice(part.file, part.key)[index]
        self._mapped_bytes += values.nbytes
        return values

    def _slice(self, file: str, key: str) -> Any:
        """A lazy safetensors slice of one shard, which reads only what is indexed."""
        try:
            with reading(self._folder / file):
                return self._open(file).get_slice(key)
        except SafetensorError as error:
            raise Damaged(f"{self._folder / file} is damaged: {error}") from None


class _Stored(NamedTuple):
    """Where a shard lies in its file, and what it is."""

    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]


class FetchedShards:
    """The shards of a checkpoint in a store.

    Of each part, this fetches the bytes from its first element to its last. For a part that has
    whole rows, that is nothing else.
    """

    def __init__(self, checkpoint: Checkpoint, folder: Url) -> None:
        self._folder = folder
        self._files = checkpoint.manifest.files
        self._fetched: dict[Part, bytearray] = {}

    def describe(self, file: str, key: str) -> tuple[torch.dtype, tuple[int, ...]]:
        """A shard's dtype and shape."""
        stored = self._stored(file, key)
        return stored.dtype, stored.shape

    def fetch(self, parts: Iterable[Part]) -> None:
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

    def read(self, part: Part) -> Tensor:
        self.fetch([part])
        dtype = self._stored(part.file, part.key).dtype
        flat = torch.frombuffer(self._fetched.pop(part), dtype=dtype)
        return flat.as_strided(part.overlap.shape, _strides_of(part.box))

    def _range_of(self, part: Part) -> tuple[int, int]:
        """The bytes of a file from a part's first element, up to the end of its last."""
        stored = self._stored(part.file, part.key)
        first = 0
        count = 1
        for axis, stride in enumerate(_strides_of(part.box)):
            first += (part.overlap.start[axis] - part.box.start[axis]) * stride
            count += (part.overlap.shape[axis] - 1) * stride
        start = stored.offset + first * stored.dtype.itemsize
        return start, start + count * stored.dtype.itemsize

    def _stored(self, file: str, key: str) -> _Stored:
        header = self._header(file)
        if key not in header:
            raise Damaged(f"{self._folder / file} is damaged: it lacks {key}")
        return header[key]

    def _header(self, file: str) -> dict[str, _Stored]:
        entry = self._files[file]
        return _read_header(self._folder / file, entry["bytes"], entry["crc32"])


@lru_cache(_CACHED_HEADERS)
def _read_header(url: Url, size: int, checksum: str) -> dict[str, _Stored]:
    """The shards of a safetensors file, by key. Its `checksum` only tells versions apart."""
    try:
        with reading(url):
            [length] = struct.unpack("<Q", url.read_range(0, 8))
            if length > min(size - 8, TABLE_BYTES):
                raise ValueError
            entries = parse_json(url.read_range(8, 8 + length))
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
    except (ValueError, TypeError, LookupError, AttributeError):
        raise Damaged(f"{url} is damaged: it has no sound header") from None
    return shards


def _fetch_into(url: Url, start: int, target: memoryview) -> None:
    with reading(url):
        target[:] = url.read_range(start, start + len(target))


def _strides_of(box: Box) -> list[int]:
    """The strides, in elements, of a contiguous tensor of a box's shape."""
    return [math.prod(box.shape[axis + 1 :]) for axis in range(len(box.shape))]
