"""Decompressing a file as it is read. Its first bytes decide the method, and its name does not."""

import importlib
import io
import re
import sys
from typing import Any, BinaryIO

from megatron_lite.messages import UserError, first_line
from megatron_lite.tokenizer.extras import import_extra
from megatron_lite.tokenizer.sources import refuse_lfs_pointer

# A regular expression for the suffix that a compressed file's name may have.
COMPRESSED_SUFFIX = r"\.(gz|gzip|xz|bz2|zst|zstd)"

_HEAD_BYTES = 512
# The magic numbers of each compression, by the name of the module that reads it.
_MAGIC_NUMBERS = {
    "gzip": rb"\x1f\x8b",
    "lzma": rb"\xfd7zXZ",
    "bz2": rb"BZh\d(1AY&SY|\x17rE8P)",  # then a block, or the end of an empty stream
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # a frame, or a skippable frame
}
# The magic numbers of zip, 7z, RAR and tar.
_ARCHIVE = re.compile(rb"PK\x03\x04|7z\xbc\xaf|Rar!\x1a|.{257}ustar(\0|  \0)", re.DOTALL)


class PeekableStream(io.RawIOBase):
    """A byte stream whose first bytes can be examined without consuming them, even from a pipe.

    `head` holds those bytes, and `position` counts the bytes taken from the underlying file.
    """

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file = file
        self.name = name
        self.position = 0
        self.head = self._read_file(_HEAD_BYTES)
        self._unread_head = self.head

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._unread_head:
            data = self._unread_head[: len(buffer)]
            self._unread_head = self._unread_head[len(data) :]
        else:
            data = self._read_file(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _read_file(self, size: int) -> bytes:
        """Read from the underlying file, and turn any failure into a message that names it."""
        try:
            data = self._file.read(size)
        except UserError:
            raise
        except Exception as error:  # each decompressor has an exception class of its own
            fault = "is truncated" if isinstance(error, EOFError) else "is damaged"
            raise UserError(f"{self.name} {fault} ({first_line(error)}); fetch it again") from None
        self.position += len(data)
        return data


def decompressed(stream: PeekableStream) -> PeekableStream:
    """Return a stream of the decompressed content, or `stream` itself if it is not compressed.

    Refuses an archive of several files, and a Git LFS pointer.
    """
    compression = _detect_compression(stream.head)
    if compression == "zstd":
        stream = PeekableStream(_open_zstd(stream), stream.name)
    elif compression:
        stream = PeekableStream(_open_with_standard_library(compression, stream), stream.name)

    refuse_lfs_pointer(stream.head, stream.name)
    if _ARCHIVE.match(stream.head):
        raise UserError(f"{stream.name} is an archive of files; unpack it, and give the folder")
    return stream


def _detect_compression(head: bytes) -> str | None:
    for compression, magic in _MAGIC_NUMBERS.items():
        if re.match(magic, head):
            return compression
    return None


def _open_zstd(stream: PeekableStream) -> BinaryIO:
    package = "compression" if sys.version_info >= (3, 14) else "backports"
    zstd = import_extra(f"{package}.zstd", stream.name)
    # By default the decoder refuses the large windows that `zstd --long=31` writes.
    options = {zstd.DecompressionParameter.window_log_max: 31}
    return zstd.ZstdFile(stream, options=options)


def _open_with_standard_library(module: str, stream: PeekableStream) -> BinaryIO:
    # Imported on demand, since Python may have been built without lzma or bz2.
    file = importlib.import_module(module).open(io.BufferedReader(stream))
    # The xz and bzip2 readers would take a later stream with a damaged start for the file's end.
    file._buffer.raw._trailing_error = ()
    return file
