"""From a file's bytes to its content, whatever compressed it. The bytes decide, not the name."""

import codecs
import importlib
import io
import json
import re
import sys
from typing import Any, BinaryIO, TextIO

from megatron_lite.messages import UserError, first_line
from megatron_lite.tokenizer.sources import import_extra, refuse_lfs_pointer

_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b",
    "lzma": rb"\xfd7zXZ",
    "bz2": rb"BZh\d(1AY&SY|\x17rE8P)",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
}
_ARCHIVE = re.compile(rb"PK\x03\x04|7z\xbc\xaf|Rar!\x1a|.{257}ustar(\0|  \0)", re.DOTALL)
_NEED_A_MARK = ("utf-16", "utf-32")

# Stands in the text for bytes that are not in its encoding, so that the fault has a line.
UNDECODED = "\udcff"
codecs.register_error("mark", lambda error: (UNDECODED, error.end))


def undecoded_reason(file: TextIO) -> str:
    remedy = "one --encoding serves all files; save them alike"
    if file.encoding.startswith("utf-8"):
        remedy = "give the file's --encoding, such as cp1252"
    return f"the bytes are not {file.encoding} ({remedy})"


class Stream(io.RawIOBase):
    """Bytes whose `head` can be seen before they are read, even from a pipe."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self.name = file, name
        self.position = 0
        self.head = self._unread = self._take(512)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._unread[: len(buffer)] or self._take(len(buffer))
        self._unread = self._unread[len(data) :]
        buffer[: len(data)] = data
        return len(data)

    def text(self, encoding: str) -> io.TextIOWrapper:
        """A byte-order mark outranks `encoding`, and without one UTF-8 may prove to be UTF-16."""
        found = json.detect_encoding(self.head)
        if encoding == "utf-8" or found in ("utf-8-sig", *_NEED_A_MARK):
            encoding = found
        elif codecs.lookup(encoding).name in _NEED_A_MARK:
            raise UserError(
                f"{self.name} has no byte-order mark, which --encoding {encoding} needs; "
                "name the order too, as in utf-16-le, or remove the flag"
            )
        return io.TextIOWrapper(io.BufferedReader(self, 2**16), encoding, "mark")

    def _take(self, size: int) -> bytes:
        try:
            data = self._file.read(size)
        except UserError:
            raise
        except Exception as error:  # each decompressor has a class of its own
            fault = "is truncated" if isinstance(error, EOFError) else "is damaged"
            raise UserError(f"{self.name} {fault} ({first_line(error)}); fetch it again") from None
        self.position += len(data)
        return data


def unpacked(stream: Stream) -> Stream:
    """The stream itself, if it is not compressed."""
    name = stream.name
    kind = next((k for k, magic in _COMPRESSIONS.items() if re.match(magic, stream.head)), None)
    if kind == "zstd":
        package = "compression" if sys.version_info >= (3, 14) else "backports"
        zstd = import_extra(f"{package}.zstd", name)
        long_windows = {zstd.DecompressionParameter.window_log_max: 31}
        stream = Stream(zstd.ZstdFile(stream, options=long_windows), name)
    elif kind:
        file = importlib.import_module(kind).open(io.BufferedReader(stream))
        # The xz and bzip2 readers would take a later stream with a damaged start for the end.
        file._buffer.raw._trailing_error = ()
        stream = Stream(file, name)
    refuse_lfs_pointer(stream.head, name)
    if _ARCHIVE.match(stream.head):
        raise UserError(f"{name} is an archive of files; unpack it, and give the folder")
    return stream
