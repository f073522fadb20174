"""One input file as records: JSON, plain text, or the rows of a table."""

import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from megatron_lite.flags.preprocess import CorpusConfig
from megatron_lite.messages import UserError, log
from megatron_lite.preprocess.json_records import JsonRecords
from megatron_lite.preprocess.records import bad_bytes, too_long
from megatron_lite.preprocess.streams import UNDECODED, Stream, unpacked
from megatron_lite.preprocess.tables import COLUMNAR, columnar_rows, csv_rows

STANDARD_INPUT = "-"
_PACKED = r"\.(gz|gzip|xz|bz2|zst|zstd)"
_TEXT_NAME = re.compile(rf"\.(txt|text|md)({_PACKED})?$", re.IGNORECASE)
_TABLE_NAME = re.compile(rf"\.[ct]sv({_PACKED})?$", re.IGNORECASE)
_NEVER_EMPTY = re.compile(rf"({_PACKED}|\.parquet|\.arrow)$", re.IGNORECASE)
CORPUS_NAME = re.compile(rf"(?i)\.(jsonl?|ndjson|txt|text|parquet|pq)({_PACKED})?$")
OTHER_CORPUS_NAME = re.compile(rf"(?i)\.([ct]sv|arrow)({_PACKED})?$")
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')


class FileSource:
    def __init__(self, path: str, corpus: CorpusConfig) -> None:
        self.path, self._corpus = path, corpus
        self.name = "standard input" if path == STANDARD_INPUT else path
        self.unit, self.position = "line", 0
        self._limit = corpus.max_record_characters
        self.size: int | None = None
        self.identity: str | None = None
        if path != STANDARD_INPUT and Path(path).is_file():
            status = Path(path).stat()
            self.size = status.st_size
            self.identity = f"{Path(path).resolve()} {self.size} {status.st_mtime_ns}"

    def records(self) -> Iterator[tuple[int, Any]]:
        keys = self._corpus.json_keys
        with ExitStack() as stack:
            piped = self.path == STANDARD_INPUT
            file = sys.stdin.buffer if piped else stack.enter_context(open(self.path, "rb"))
            raw = Stream(file, self.name)
            if len(raw.head) < 10 and _NEVER_EMPTY.search(self.path):
                raise UserError(f"{self.name} is truncated to {raw.position} bytes; fetch it again")
            stream = unpacked(raw)
            if COLUMNAR.match(stream.head):
                self._refuse_separator()
                if stream is not raw or self.size is None:  # its index is at its end
                    file = stack.enter_context(tempfile.TemporaryFile())
                    shutil.copyfileobj(stream, file)
                self.unit, rows = "row", columnar_rows(file, self.name, keys)
                for number, (row, share) in enumerate(rows, 1):
                    self.position = int((self.size or 0) * share)
                    yield number, row
                return
            text = stream.text(self._corpus.encoding)
            records: Iterable[tuple[int, Any]]
            match self._format(stream.head.decode(text.encoding, "ignore")):
                case "text":
                    records = self._plain(text)
                case "csv" | "tsv" as kind:
                    records = csv_rows(text, self.name, keys, self._limit, kind == "csv")
                case _:
                    records = JsonRecords(text, self.name, self._limit)
            for record in records:
                self.position = raw.position
                yield record

    def _format(self, start: str) -> str:
        if self._corpus.input_format:
            return self._corpus.input_format
        if _TABLE_NAME.search(self.path) and not _STARTS_AS_JSON.match(start):
            self._refuse_separator()
            return "csv"
        if not _TEXT_NAME.search(self.path) and not self._corpus.separator:
            return "json"
        if _STARTS_AS_JSON.match(start):
            self._refuse_separator()
            raise UserError(
                f"{self.name} is named as plain text but starts as JSON; "
                "give --input-format json or --input-format text"
            )
        return "text"

    def _refuse_separator(self) -> None:
        if self._corpus.separator:
            raise UserError(
                f"{self.name} has records of its own; remove --document-separator, or give "
                "--input-format text"
            )

    def _plain(self, file: TextIO) -> Iterator[tuple[int, Any]]:
        key, *others = self._corpus.json_keys
        if others:
            raise UserError(f"{self.name} is plain text, with no keys; give one of --json-keys")
        for line, text in self._plain_documents(file):
            if len(text) > self._limit:
                raise too_long(self.name, line, self._limit)
            if (at := text.find(UNDECODED)) >= 0:
                yield line + text.count("\n", 0, at), bad_bytes(file.encoding)
            else:
                yield line, {key: text}

    def _plain_documents(self, file: TextIO) -> Iterator[tuple[int, str]]:
        if self._corpus.separator:
            yield from self._separated(file, self._corpus.separator)
            return
        if self._corpus.text_document == "file":
            yield 1, file.read(self._limit + 1)
            return
        held: list[str] = []
        start = size = 0
        for number, line in enumerate(iter(partial(file.readline, self._limit + 1), ""), 1):
            if not held:
                start, size = number, 0
            if not line.isspace():
                held.append(line)
                size += len(line)
            ends = line.isspace() or self._corpus.text_document == "line" or size > self._limit + 1
            if held and ends:
                yield start, "".join(held).removesuffix("\n")
                held = []
        if held:
            yield start, "".join(held).removesuffix("\n")

    def _separated(self, file: TextIO, separator: str) -> Iterator[tuple[int, str]]:
        """A newline on either side of the separator belongs to it."""
        line, rest, more, has_separator = 1, "", "more", False
        while more:
            more = file.read(max(2**16, min(len(rest), self._limit)))
            texts = (rest + more).split(separator)
            if not more and not has_separator:
                log.warning("a file has no separator %r, so it is one document", separator)
            has_separator |= len(texts) > 1
            is_too_long = len(texts[-1]) > self._limit + 2 + len(separator)  # the caller says so
            rest = texts.pop() if more and not is_too_long else ""
            for text in texts:
                if text.strip():
                    yield line + text.startswith("\n"), text.removeprefix("\n").removesuffix("\n")
                line += text.count("\n") + separator.count("\n")
