"""Decoding a file's bytes as text, with a marker in place of bytes that its encoding lacks."""

import codecs
import io
import json
from typing import TextIO

from megatron_lite.data.corpus.compression import PeekableStream
from megatron_lite.messages import UserError

# Stands in the text for undecodable bytes, so that a reader can name the line of the fault and go
# on after it. It is a lone surrogate, which no valid text decodes to.
UNDECODABLE = "\udcff"

_ERROR_HANDLER = "megatron_lite.mark_undecodable"
_NEED_BYTE_ORDER_MARK = ("utf-16", "utf-32")
_BUFFER_BYTES = 2**16

# Python's decoders find an error handler only by its name in this process-wide registry.
codecs.register_error(_ERROR_HANDLER, lambda error: (UNDECODABLE, error.end))


def open_text(stream: PeekableStream, encoding: str) -> io.TextIOWrapper:
    """Open a byte stream as text, in the encoding that its byte-order mark or `encoding` names.

    A byte-order mark outranks `encoding`. With the default of UTF-8, UTF-16 and UTF-32 are
    recognized even without a mark.
    """
    detected = json.detect_encoding(stream.head)
    has_byte_order_mark = detected in ("utf-8-sig", *_NEED_BYTE_ORDER_MARK)
    if has_byte_order_mark or encoding == "utf-8":
        encoding = detected
    elif codecs.lookup(encoding).name in _NEED_BYTE_ORDER_MARK:
        raise UserError(
            f"{stream.name} has no byte-order mark, which --encoding {encoding} needs; "
            "name the order too, as in utf-16-le, or remove the flag"
        )
    return io.TextIOWrapper(io.BufferedReader(stream, _BUFFER_BYTES), encoding, _ERROR_HANDLER)


def undecodable_reason(file: TextIO) -> str:
    """The fault and remedy to report when text from `file` contains `UNDECODABLE`."""
    if file.encoding.startswith("utf-8"):
        remedy = "give the file's --encoding, such as cp1252"
    else:
        remedy = "one --encoding serves all files; save them alike"
    return f"the bytes are not {file.encoding} ({remedy})"
