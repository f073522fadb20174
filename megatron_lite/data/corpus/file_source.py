"""Reading the records of one local file or pipe, whatever its compression and format."""

import re
import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from megatron_lite.data.corpus.compression import COMPRESSED_SUFFIX, PeekableStream, decompressed
from megatron_lite.data.corpus.decoding import open_text
from megatron_lite.data.corpus.flags import CorpusConfig
from megatron_lite.data.corpus.formats.columnar import is_columnar, read_columnar
from megatron_lite.data.corpus.formats.delimited import read_delimited
from megatron_lite.data.corpus.formats.json_values import read_json
from megatron_lite.data.corpus.formats.plain_text import read_plain_text
from megatron_lite.data.corpus.records import Records
from megatron_lite.messages import UserError

STANDARD_INPUT = "-"

_READERS = {
    "text": read_plain_text,
    "json": read_json,
    "csv": read_delimited,
    "tsv": read_delimited,
}
_TEXT_NAME = re.compile(rf"\.(txt|text|md|markdown)({COMPRESSED_SUFFIX})?$", re.IGNORECASE)
_TABLE_NAME = re.compile(rf"\.[ct]sv({COMPRESSED_SUFFIX})?$", re.IGNORECASE)
_BINARY_NAME = re.compile(rf"({COMPRESSED_SUFFIX}|\.parquet|\.arrow)$", re.IGNORECASE)
_MIN_BINARY_BYTES = 10  # the binary formats have a header even when they hold nothing
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')


class FileSource:
    """One local file or pipe of a corpus, read as records. See `CorpusSource` for its attributes.

    Its first bytes tell the compression, and whether it is Parquet or Arrow. Otherwise
    `--input-format` or its name tells the format.
    """

    def __init__(self, path: str, corpus: CorpusConfig) -> None:
        self.path = path
        self._corpus = corpus
        self.name = "standard input" if path == STANDARD_INPUT else path
        self.unit = "line"
        self.position = 0
        self.size: int | None = None
        self.identity: str | None = None
        if path != STANDARD_INPUT and Path(path).is_file():
            status = Path(path).stat()
            self.size = status.st_size
            self.identity = f"{Path(path).resolve()} {status.st_size} {status.st_mtime_ns}"

    def records(self) -> Records:
        """Yield each record of the file, with the number of its line or row."""
        with ExitStack() as open_files:
            if self.path == STANDARD_INPUT:
                file = sys.stdin.buffer
            else:
                file = open_files.enter_context(open(self.path, "rb"))
            raw = PeekableStream(file, self.name)
            if len(raw.head) < _MIN_BINARY_BYTES and _BINARY_NAME.search(self.path):
                raise UserError(f"{self.name} is truncated to {raw.position} bytes; fetch it again")
            content = decompressed(raw)

            if is_columnar(content.head):
                self._refuse_separator()
                is_seekable = content is raw and self.size is not None
                if not is_seekable:
                    file = open_files.enter_context(tempfile.TemporaryFile())
                    shutil.copyfileobj(content, file)
                yield from self._columnar_records(file)
            else:
                yield from self._text_records(content, raw)

    def _columnar_records(self, file: BinaryIO) -> Records:
        self.unit = "row"
        size = self.size or 0
        rows = read_columnar(file, self.name, self._corpus)
        for number, (row, fraction_read) in enumerate(rows, 1):
            self.position = int(size * fraction_read)
            yield number, row

    def _text_records(self, content: PeekableStream, raw: PeekableStream) -> Records:
        """Read `content` as plain text, JSON or CSV. `raw`, its compressed form, shows progress."""
        text = open_text(content, self._corpus.encoding)
        input_format = self._corpus.input_format
        if not input_format:
            input_format = self._guess_format(content.head.decode(text.encoding, "ignore"))
        for record in _READERS[input_format](text, self.name, self._corpus):
            self.position = raw.position
            yield record

    def _guess_format(self, start: str) -> str:
        """Tell "text", "csv" or "json" from the file's name and from the `start` of its text."""
        starts_as_json = _STARTS_AS_JSON.match(start)
        named_as_text = _TEXT_NAME.search(self.path)
        named_as_table = _TABLE_NAME.search(self.path)
        if starts_as_json or named_as_table:
            self._refuse_separator()
        if named_as_text and starts_as_json:
            raise UserError(
                f"{self.name} is named as plain text but starts as JSON; "
                "give --input-format json or --input-format text"
            )
        if named_as_text or self._corpus.separator:
            return "text"
        if named_as_table and not starts_as_json:
            return "csv"
        return "json"

    def _refuse_separator(self) -> None:
        if self._corpus.separator:
            raise UserError(
                f"{self.name} has records of its own; remove --document-separator, or give "
                "--input-format text"
            )
