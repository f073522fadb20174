"""Reading the records of one file or pipe, whatever its compression and format."""

import re
import sys
import tempfile
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from megatron_lite.data.corpus.compression import decompressed_blocks, has_suffix
from megatron_lite.data.corpus.decoding import NOT_TEXT, TextFile, is_binary
from megatron_lite.data.corpus.flags import CorpusConfig
from megatron_lite.data.corpus.formats.columnar import read_columnar
from megatron_lite.data.corpus.formats.delimited import read_delimited
from megatron_lite.data.corpus.formats.header import names_a_key
from megatron_lite.data.corpus.formats.json_values import read_json
from megatron_lite.data.corpus.formats.plain_text import read_plain_text
from megatron_lite.data.corpus.formats.workbook import read_workbook
from megatron_lite.data.corpus.records import Records
from megatron_lite.messages import UserError
from megatron_lite.storage import AnyPath, Url, as_path, is_url

STANDARD_INPUT = "-"

_READERS = {
    "text": read_plain_text,
    "json": read_json,
    "csv": read_delimited,
    "tsv": read_delimited,
}
_PARQUET_START = b"PAR1"
_TITLE_LINES = 8  # of a .txt file, in which a header makes it a table
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')


class FileSource:
    """One file or pipe of a corpus, read as records. See `CorpusSource` for its attributes.

    `--input-format` or the file's name tells the format of text. What is not text is a workbook if
    it is so named, and otherwise Parquet or Arrow. A file in a store is streamed.
    """

    def __init__(self, path: str, corpus: CorpusConfig) -> None:
        self.path = path
        self._corpus = corpus
        self.name = "standard input" if path == STANDARD_INPUT else path
        self.unit = "line"
        self.size: int | None = None
        self.identity: str | None = None
        self._file: BinaryIO | None = None
        self._place: AnyPath = as_path(path) if is_url(path) else Path(path)
        if isinstance(self._place, Url):
            entry = self._place.entry()
            self.size = entry.size
            self.identity = f"{path} {entry.identity}"
        elif path != STANDARD_INPUT and Path(path).is_file():
            status = Path(path).stat()
            self.size = status.st_size
            self.identity = f"{Path(path).resolve()} {status.st_size} {status.st_mtime_ns}"

    @property
    def position(self) -> int:
        return self._file.tell() if self._file and self.size else 0

    def records(self) -> Records:
        """Yield each record of the file, with the number of its line or row."""
        if self._is_named("tar|tgz|zip|7z|rar"):
            raise UserError(f"{self.name} is an archive of files; unpack it, and give the folder")
        if self._is_named("xls|xlsb|ods|numbers"):
            raise UserError(f"{self.name} is a spreadsheet of another kind; save it as .xlsx")
        if self.path == STANDARD_INPUT:
            yield from self._records_of(sys.stdin.buffer)
            return
        with self._place.open("rb") as self._file:
            yield from self._records_of(self._file)
        self._file = None

    def _records_of(self, file: BinaryIO) -> Records:
        corpus = self._corpus
        blocks = decompressed_blocks(file, self.name)
        head = next(blocks, b"")
        blocks = chain([head], blocks)
        if self._is_named("xlsx|xlsm|parquet|arrow") or is_binary(head, corpus.encoding):
            yield from self._binary_records(file, head, blocks)
        else:
            text = TextFile(blocks, self.name, corpus.encoding, corpus.max_record_characters)
            yield from _READERS[corpus.input_format or self._format_of(text)](text, corpus)

    def _binary_records(self, file: BinaryIO, head: bytes, blocks: Iterator[bytes]) -> Records:
        """Read a format that needs seeking, from a local copy if the file itself will not do."""
        if self._is_named("txt|text|md|markdown|csv|tsv|tab|jsonl?|ndjson"):
            raise UserError(f"{self.name} {NOT_TEXT}")
        self._refuse_separator()
        self.unit = "row"
        read = read_workbook if self._is_named("xlsx|xlsm") else read_columnar
        if self._is_read_in_place(file, head):
            yield from read(file, self.name, self._corpus)
            return
        with tempfile.TemporaryFile() as copy:
            copy.writelines(blocks)
            copy.flush()
            yield from read(copy, self.name, self._corpus)

    def _is_read_in_place(self, file: BinaryIO, head: bytes) -> bool:
        """Whether a binary file, whose content begins with `head`, needs no local copy."""
        if not self.size:  # a pipe
            return False
        if isinstance(self._place, Url) and not head.startswith(_PARQUET_START):
            return False  # Arrow is memory-mapped, and a workbook is read many times over
        position = file.tell()
        file.seek(0)
        is_compressed = file.read(len(head)) != head
        file.seek(position)
        return not is_compressed

    def _format_of(self, text: TextFile) -> str:
        """Choose "text", "csv" or "json" by the file's name, unless its start shows records."""
        starts_as_json = _STARTS_AS_JSON.match(text.start)
        if starts_as_json or self._is_named("csv|tsv|tab"):
            self._refuse_separator()
        if self._is_named("csv|tsv|tab") and not starts_as_json:
            return "csv"
        if not self._is_named("txt|text|md|markdown") and not self._corpus.separator:
            return "json"
        if starts_as_json:
            raise UserError(
                f"{self.name} is named as plain text but starts as JSON; "
                "give --input-format json or --input-format text"
            )
        is_whole_file = self._corpus.text_document == "file" and not self._corpus.separator
        if is_whole_file and self._is_named("txt"):
            return self._format_of_txt(text)
        return "text"

    def _format_of_txt(self, text: TextFile) -> str:
        """Tell plain text from a table, as Excel names its tab-separated exports .txt."""
        keys = self._corpus.json_keys
        lines = text.start.replace('"', "").split("\n", _TITLE_LINES)[:_TITLE_LINES]
        if len(lines) == 1:
            return "text"
        is_utf16 = text.encoding == "utf-16le"  # as Excel's Unicode Text is, even with one column
        rows = [line.split("\t") for line in lines if is_utf16 or "\t" in line.strip()]
        if any(names_a_key(row, keys) for row in rows):
            return "csv"
        has_other_columns = is_utf16 and "\t" in lines[0].strip()
        if has_other_columns or names_a_key(re.split("[,;|\t]", lines[0]), keys):
            raise UserError(
                f"{self.name} is named as plain text but starts as a table; "
                "give --input-format csv or --input-format text"
            )
        return "text"

    def _is_named(self, suffixes: str) -> bool:
        return has_suffix(self.path, suffixes)

    def _refuse_separator(self) -> None:
        if self._corpus.separator:
            raise UserError(
                f"{self.name} has records of its own; remove --document-separator, or give "
                "--input-format text"
            )
