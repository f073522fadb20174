"""A file's text, which webencodings decodes as its byte-order mark or else `--encoding` says."""

import codecs
import io
from collections.abc import Iterator
from itertools import chain

import webencodings

from megatron_lite.data.corpus.records import BadRecord, too_long_error
from megatron_lite.messages import UserError

# Stands in the text for undecodable bytes, so that a reader can name the line of the fault and go
# on after it. It is a lone surrogate, which no valid text decodes to.
UNDECODABLE = "\udcff"
NOT_TEXT = (
    "is full of NUL bytes; if it is an archive, unpack it, and if it is UTF-32, or UTF-16 with no "
    "byte-order mark, save it as UTF-8"
)

# Python's decoders find an error handler only by its name in this process-wide registry.
_ERROR_HANDLER = "megatron_lite.mark_undecodable"
codecs.register_error(_ERROR_HANDLER, lambda error: (UNDECODABLE, error.end))


class TextFile:
    """The text of a file, to be read once, with every line ending as a newline.

    `start` is its first block, and `limit` is the most characters that one record may have.
    """

    def __init__(self, content: Iterator[bytes], name: str, encoding: str, limit: int) -> None:
        self.name = name
        self.limit = limit
        try:
            blocks, used = webencodings.iter_decode(content, _codec(encoding), _ERROR_HANDLER)
        except UnicodeError:  # only from a codec such as utf-16, which needs a mark
            raise UserError(
                f"{name} has no byte-order mark, which --encoding {encoding} needs; "
                "name the order too, as in utf-16-le, or remove the flag"
            ) from None
        self.encoding = used.name
        self.undecodable = BadRecord(
            f"the bytes are not {used.name} (give the file's --encoding, such as cp1252, or save "
            "it as UTF-8)"
        )
        blocks = filter(None, _with_universal_newlines(blocks))
        self.start = next(blocks, "")
        self.blocks = chain([self.start], blocks)

    def split(self, separator: str) -> Iterator[str]:
        """The texts between separators, or the whole text if the separator is empty.

        A text that outgrows the limit is refused before the rest of it is read.
        """
        return chain.from_iterable(self._split_blocks(separator))

    def _split_blocks(self, separator: str) -> Iterator[list[str]]:
        held = ""
        line = 1  # on which the held text ends
        for block in self.blocks:
            held += block
            line += block.count("\n")
            if separator and separator in held[-len(block) - len(separator) :]:
                *texts, held = held.split(separator)
                yield texts
            # Besides a record, it may hold a newline at each end and the start of a separator.
            if len(held) > self.limit + 2 + len(separator):
                raise too_long_error(self.name, line - held.count("\n"), self.limit)
        yield [held]


def is_binary(head: bytes, encoding: str) -> bool:
    """Whether a file starts with more NULs than would stray into a text."""
    start, _ = webencodings.decode(head[:512], _codec(encoding))
    return start.count("\0") > 2


def _codec(encoding: str) -> webencodings.Encoding:
    """The codec by its name in Python, which has more of them than the web."""
    codec = codecs.lookup(encoding)
    return webencodings.Encoding(codec.name, codec)


def _with_universal_newlines(blocks: Iterator[str]) -> Iterator[str]:
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    yield from map(newlines.decode, blocks)
    yield newlines.decode("", final=True)
