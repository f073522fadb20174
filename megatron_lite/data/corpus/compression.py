"""Reading a file or pipe in blocks through xopen, which undoes gzip, xz, bzip2 and zstd."""

import io
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from xopen import xopen

from megatron_lite.messages import UserError, first_line
from megatron_lite.tokenizer.sources import refuse_lfs_pointer

# A regular expression for the suffix that a compressed file's name may have.
COMPRESSED_SUFFIX = r"\.(gz|gzip|xz|bz2|zst|zstd)"
BLOCK_BYTES = 2**16
_FEWEST_COMPRESSED_BYTES = 9
_PZSTD_START = b"\x50\x2a\x4d\x18"  # a skippable frame, which xopen does not know as zstd


class _Input(io.BufferedReader):
    """A file whose last bytes take a read of their own, so that a reader's early stop shows.

    Python's decompressors take a later stream with a damaged start for the file's end, in silence.
    """

    name = ""  # so that xopen goes by the content

    def read(self, size: int | None = -1) -> bytes:
        all_but_the_last = max(len(self.peek()) - 2, 2)
        return super().read(min(size or 0, all_but_the_last))


def has_suffix(name: str, suffixes: str) -> bool:
    """Whether a file, compressed or not, is named with one of the `|`-separated suffixes."""
    return bool(re.search(rf"\.({suffixes})({COMPRESSED_SUFFIX})?$", name, re.IGNORECASE))


def decompressed_blocks(file: Any, name: str) -> Iterator[bytes]:
    """Yield the content of an open binary file, or say that it is truncated or damaged."""
    source = _Input(file, BLOCK_BYTES)
    refuse_lfs_pointer(source.peek(), name)
    compression = "zst" if source.peek().startswith(_PZSTD_START) else None
    try:
        is_named_compressed = re.search(f"{COMPRESSED_SUFFIX}$", name, re.IGNORECASE)
        if is_named_compressed and len(source.peek()) < _FEWEST_COMPRESSED_BYTES:
            raise EOFError("it has no header")
        content: Any = xopen(source, "rb", threads=0, format=compression)
        yield from iter(partial(content.read1, BLOCK_BYTES), b"")
        if source.peek():
            raise OSError("it goes on after its last whole stream")
    except UserError:  # of the store that the file is in
        raise
    except Exception as error:  # each decompressor has an exception class of its own
        fault = "is truncated" if isinstance(error, EOFError) else "is damaged"
        raise UserError(f"{name} {fault} ({first_line(error)}); fetch it again") from None
    finally:
        if not source.closed:
            source.detach()  # the caller closes the file
