"""One input file as records: JSON, plain text or Parquet."""

import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from megatron_lite.flags.preprocess import CorpusConfig
from megatron_lite.messages import UserError, first_line
from megatron_lite.preprocess.json_records import JsonRecords
from megatron_lite.preprocess.records import bad_bytes, keys_found, too_long
from megatron_lite.preprocess.streams import UNDECODED, Stream, unpacked
from megatron_lite.tokenizer.sources import import_extra

STANDARD_INPUT = "-"
_PACKED = r"\.(gz|gzip|xz|bz2|zst|zstd)"
_TEXT_NAME = re.compile(rf"\.(txt|text|md)({_PACKED})?$", re.IGNORECASE)
_NEVER_EMPTY = re.compile(rf"({_PACKED}|\.parquet)$", re.IGNORECASE)
CORPUS_NAME = re.compile(rf"\.(jsonl?|ndjson|txt|text|parquet|pq)({_PACKED})?$", re.IGNORECASE)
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
        with ExitStack() as stack:
            piped = self.path == STANDARD_INPUT
            file = sys.stdin.buffer if piped else stack.enter_context(open(self.path, "rb"))
            raw = Stream(file, self.name)
            if len(raw.head) < 10 and _NEVER_EMPTY.search(self.path):
                raise UserError(f"{self.name} is truncated to {raw.position} bytes; fetch it again")
            stream = unpacked(raw)
            if re.match(rb"PAR1[\0-\x1f]", stream.head):
                if stream is not raw or self.size is None:  # its index is at its end
                    file = stack.enter_context(tempfile.TemporaryFile())
                    shutil.copyfileobj(stream, file)
                yield from self._parquet_rows(file)
                return
            text = stream.text(self._corpus.encoding)
            is_text = self._is_text(stream.head.decode(text.encoding, "ignore"))
            records = self._plain(text) if is_text else JsonRecords(text, self.name, self._limit)
            for record in records:
                self.position = raw.position
                yield record

    def _is_text(self, start: str) -> bool:
        if self._corpus.input_format:
            return self._corpus.input_format == "text"
        if not _TEXT_NAME.search(self.path):
            return False
        if _STARTS_AS_JSON.match(start):
            raise UserError(
                f"{self.name} is named as plain text but starts as JSON; "
                "give --input-format json or --input-format text"
            )
        return True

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

    def _parquet_rows(self, file: BinaryIO) -> Iterator[tuple[int, Any]]:
        self.unit, keys = "row", list(self._corpus.json_keys)
        arrow, parquet = (import_extra(name, self.name) for name in ("pyarrow", "pyarrow.parquet"))
        try:
            table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            columns = table.schema_arrow.names
            if missing := [key for key in keys if key not in columns]:
                raise UserError(f"{self.name} has no column {missing[0]!r} ({keys_found(columns)})")
            batches = table.iter_batches(256, columns=keys, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist())
            total = table.metadata.num_rows
            for number, row in enumerate(rows, 1):
                self.position = (self.size or 0) * number // total
                yield number, row
        except (arrow.ArrowException, OSError, UnicodeError) as error:
            raise UserError(
                f"{self.name} is truncated or damaged ({first_line(error)}); fetch it again"
            ) from None
