"""Streaming a data file from a store: only the blocks that are read, through a cache on the disk.

The cache is direct-mapped, as a CPU's is. It is one sparse file of fixed slots, and a block has
only one that it can be in. Each slot begins with a digest of its block's name and content. So the
size has a hard bound, the ranks of a machine share the cache with no lock, and a slot that was
overwritten, torn or damaged is just a miss.
"""

import contextlib
import hashlib
import os
import shutil
import threading
import weakref
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from megatron_lite.messages import log
from megatron_lite.storage.mirror import cache_home, local_range
from megatron_lite.storage.store import concurrently
from megatron_lite.storage.url import BUFFER_BYTES, Url, changed_while_read

# Samples are documents in a random order, of a few kB each. A larger block would mostly be waste.
BLOCK_BYTES = 2**15
CACHE_GB = 10.0

_DIGEST_BYTES = 32
_SLOT_BYTES = _DIGEST_BYTES + BLOCK_BYTES
_BLOCKS_IN_A_REQUEST = BUFFER_BYTES // BLOCK_BYTES


class FileBlock(NamedTuple):
    """One of the equal parts of a file. Only the last may be shorter."""

    file: "StreamedFile"
    number: int

    @property
    def start(self) -> int:
        return self.number * BLOCK_BYTES

    @property
    def end(self) -> int:
        return min(self.start + BLOCK_BYTES, self.file.size)


class BlockCache:
    """The file `data-blocks` in a folder, of at most `gigabytes` and half of the disk's free room.

    Nothing is made on the disk before a block is read.
    """

    def __init__(self, folder: Path | None = None, gigabytes: float = CACHE_GB) -> None:
        self._path = (folder or cache_home()) / "data-blocks"
        self._slots = max(1, int(gigabytes * 1e9) // _SLOT_BYTES)
        self._in_flight: set[FileBlock] = set()  # so that no block is fetched by two threads
        self._landed = threading.Condition()
        self._gigabytes = gigabytes

    def __reduce__(self) -> tuple[type, tuple[Path, float]]:
        """A process that is sent the cache, such as a `DataLoader`'s worker, opens it anew."""
        return BlockCache, (self._path.parent, self._gigabytes)

    def read(self, blocks: Iterable[FileBlock]) -> dict[FileBlock, bytes]:
        """The content of these blocks. Those that are not here are all fetched at once."""
        contents: dict[FileBlock, bytes] = {}
        missing = self._load(dict.fromkeys(blocks), contents)
        if not missing:
            return contents
        with self._landed:
            self._landed.wait_for(lambda: self._in_flight.isdisjoint(missing))
            self._in_flight.update(missing)
        try:
            for block, content in _fetch(self._load(missing, contents)).items():
                self._store(block, content)
                contents[block] = content
        finally:
            with self._landed:
                self._in_flight.difference_update(missing)
                self._landed.notify_all()
        return contents

    def _load(
        self, blocks: Iterable[FileBlock], contents: dict[FileBlock, bytes]
    ) -> list[FileBlock]:
        """Add the blocks that are here to `contents`, and return the others."""
        missing = []
        for block in blocks:
            slot = b""
            with contextlib.suppress(OSError):
                size = _DIGEST_BYTES + block.end - block.start
                slot = os.pread(self._descriptor, size, self._place_of(block))
            content = slot[_DIGEST_BYTES:]
            if slot[:_DIGEST_BYTES] == _digest(block, content):
                contents[block] = content
            else:
                missing.append(block)
        return missing

    def _store(self, block: FileBlock, content: bytes) -> None:
        try:
            os.pwrite(self._descriptor, _digest(block, content) + content, self._place_of(block))
        except OSError as error:
            log.warning(
                "%s cannot be written (%s), so data is read slowly; change --data-cache-path",
                self._path,
                error.strerror,
            )

    def _place_of(self, block: FileBlock) -> int:
        # A file's blocks take consecutive slots, so one that fits never evicts its own.
        first_slot = int.from_bytes(block.file.key[:8], "little")
        return (first_slot + block.number) % self._slots * _SLOT_BYTES

    @cached_property
    def _descriptor(self) -> int:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        weakref.finalize(self, os.close, descriptor).atexit = False
        status = os.fstat(descriptor)
        room = shutil.disk_usage(self._path).free + status.st_blocks * 512
        # By halves, so that ranks which see a little more or less room still agree on the slots.
        while self._slots > 1 and 0 < room < 2 * self._slots * _SLOT_BYTES:
            self._slots //= 2
        if status.st_size > self._slots * _SLOT_BYTES:
            os.ftruncate(descriptor, self._slots * _SLOT_BYTES)
        return descriptor


class StreamedFile:
    """A read-only file in a store, which refuses to be read once it has changed."""

    def __init__(self, path: Url, cache: BlockCache) -> None:
        self.path = path
        self.cache = cache
        self.entry = path.entry()
        self.size = self.entry.size
        self.key = hashlib.sha256(f"{path} {self.entry.identity}".encode()).digest()

    def blocks(self, offset: int, size: int) -> list[FileBlock]:
        """The blocks that hold `size` bytes from an offset."""
        if offset + size > self.size:
            raise changed_while_read(self.path)
        if size == 0:
            return []
        numbers = range(offset // BLOCK_BYTES, (offset + size - 1) // BLOCK_BYTES + 1)
        return [FileBlock(self, number) for number in numbers]

    def read(self, offset: int, size: int) -> bytes:
        """Read `size` bytes from an offset."""
        blocks = self.blocks(int(offset), int(size))
        contents = self.cache.read(blocks)
        start = offset % BLOCK_BYTES
        return b"".join(contents[block] for block in blocks)[start : start + size]

    def local_range(self, start: int, end: int) -> Path:
        """A local file with these bytes, which are needed all at once and stay out of the cache."""
        return local_range(self.path, self.entry, start, end)


def prefetch(blocks: list[FileBlock]) -> None:
    """Bring blocks into the cache that their files share, with all requests in flight together."""
    if blocks:
        blocks[0].file.cache.read(blocks)


def _fetch(blocks: list[FileBlock]) -> dict[FileBlock, bytes]:
    """Fetch blocks from their stores, and then make sure that no file was replaced meanwhile."""
    groups = list(_coalesced(blocks))
    replies = concurrently(_read_together, groups)
    files = {block.file for block in blocks}
    concurrently(lambda file: file.path.require_unchanged(file.entry), files)
    contents = {}
    for group, reply in zip(groups, replies, strict=True):
        origin = group[0].start
        for block in group:
            contents[block] = reply[block.start - origin : block.end - origin]
    return contents


def _read_together(neighbours: list[FileBlock]) -> bytes:
    first = neighbours[0]
    return first.file.path.read_range(first.start, neighbours[-1].end)


def _coalesced(blocks: list[FileBlock]) -> Iterator[list[FileBlock]]:
    """Group neighbouring blocks, since a request costs much the same whatever its size."""
    group: list[FileBlock] = []
    for block in sorted(blocks, key=lambda block: (block.file.key, block.number)):
        previous = FileBlock(block.file, block.number - 1)
        if group and (group[-1] != previous or len(group) == _BLOCKS_IN_A_REQUEST):
            yield group
            group = []
        group.append(block)
    if group:
        yield group


def _digest(block: FileBlock, content: bytes) -> bytes:
    return hashlib.sha256(block.file.key + block.number.to_bytes(8, "little") + content).digest()
