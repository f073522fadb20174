"""A reader for each format of corpus: plain text, JSON, CSV, and Parquet or Arrow.

Each gives records one at a time, in bounded memory, and the text readers give the line where each
starts. A broken record is a `Bad` if reading can go on after it, and a `UserError` if not.
"""

import csv
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, BinaryIO, NamedTuple, TextIO

from megatron_lite.arguments.flags.preprocess import CorpusConfig
from megatron_lite.data.corpus.compression import UNDECODED, undecoded_reason
from megatron_lite.limits import RECORD_DEPTH, is_too_deep
from megatron_lite.messages import UserError, first_line, log
from megatron_lite.tokenizer.sources import import_extra

Records = Iterator[tuple[int, Any]]
COLUMNAR = re.compile(rb"PAR1[\0-\x1f]|ARROW1|\xff\xff\xff\xff")
_CHUNK = 2**16
_MARGIN = 256  # longer than any indent of JSON, and than any of its tokens but a string
_GAP = re.compile(r"[\s,\ufeff]*")  # `cat` leaves byte-order marks between files
_DELIMITERS, _NO_DELIMITER = ",;\t|", "\x1f"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


class Bad(NamedTuple):
    """A record that --skip-bad-lines may leave out."""

    reason: str


def keys_found(keys: Sequence[str]) -> str:
    names = ", ".join(repr(key[:40]) for key in keys[:20])
    return f"keys found: {names or 'none'}; --json-keys chooses among them"


def too_long(name: str, place: int, limit: int, unit: str = "line") -> UserError:
    return UserError(
        f"{name}, {unit} {place}: the record is longer than {limit:,} characters; "
        "raise --max-record-mb, or cut it up (for plain text, with --text-document)"
    )


def plain_records(file: TextIO, name: str, corpus: CorpusConfig) -> Records:
    (key, *others), limit = corpus.json_keys, corpus.max_record_characters
    if others:
        raise UserError(f"{name} is plain text, with no keys; give one of --json-keys")
    documents: Iterable[tuple[int, str]]
    if corpus.separator:
        documents = _separated(file, corpus.separator, limit)
    elif corpus.text_document == "file":
        documents = [(1, file.read(limit + 1))]
    else:
        documents = _lines(file, corpus.text_document == "paragraph", limit)
    for line, text in documents:
        if len(text) > limit:
            raise too_long(name, line, limit)
        if (at := text.find(UNDECODED)) >= 0:
            yield line + text.count("\n", 0, at), Bad(undecoded_reason(file))
        else:
            yield line, {key: text}


def _lines(file: TextIO, as_paragraphs: bool, limit: int) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, or the runs of them. Reading stops just past the limit."""
    held: list[str] = []
    start = size = 0
    for number, line in enumerate(iter(partial(file.readline, limit + 1), ""), 1):
        if not held:
            start, size = number, 0
        if not line.isspace():
            held.append(line)
            size += len(line)
        if held and (line.isspace() or not as_paragraphs or size > limit + 1):
            yield start, "".join(held).removesuffix("\n")
            held = []
    if held:
        yield start, "".join(held).removesuffix("\n")


def _separated(file: TextIO, separator: str, limit: int) -> Iterator[tuple[int, str]]:
    """The texts between separators. A newline on either side of a separator belongs to it."""
    line, rest, more, has_separator = 1, "", "more", False
    while more:
        more = file.read(max(_CHUNK, min(len(rest), limit)))
        texts = (rest + more).split(separator)
        if not more and not has_separator:
            log.warning("a file has no separator %r, so it is one document", separator)
        has_separator |= len(texts) > 1
        is_too_long = len(texts[-1]) > limit + 2 + len(separator)  # the caller refuses it
        rest = texts.pop() if more and not is_too_long else ""
        for text in texts:
            if text.strip():
                yield line + text.startswith("\n"), text.removeprefix("\n").removesuffix("\n")
            line += text.count("\n") + separator.count("\n")


_TOO_DEEP = Bad(f"the record is nested more than {RECORD_DEPTH} deep")
# int() refuses very long numbers. Others stay whole, as a chat template may write them.
_decode = json.JSONDecoder(parse_int=lambda text: int(text[:4000])).raw_decode


class JsonRecords:
    """JSON values in a row: one reader for JSON Lines, arrays and pretty-printed objects."""

    def __init__(self, file: TextIO, name: str, corpus: CorpusConfig) -> None:
        self._file, self._name, self._limit = file, name, corpus.max_record_characters
        self._text, self._at, self._line = "", 0, 1
        self._in_array = False

    def __iter__(self) -> Records:
        while self._at < len(self._text) or self._read_more():
            self._advance(_GAP.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at == len(self._text):
                continue
            if self._text[self._at] == "]" if self._in_array else self._opens_array():
                self._in_array = not self._in_array
                self._at += 1
            else:
                yield self._line, self._record()
        if self._in_array:
            yield self._line, Bad("the file is truncated: its array is never closed")

    def _opens_array(self) -> bool:
        """Any other line that starts with a bracket is one bad record."""
        if self._text[self._at] != "[":
            return False
        if len(self._text) - self._at < _MARGIN:
            self._read_more()
        return bool(re.match(r"\[\s*([{\]]|\n)", self._text[self._at : self._at + _MARGIN]))

    def _record(self) -> Any:
        value, end = self._parse()
        if end and end - self._at > self._limit:
            raise too_long(self._name, self._line, self._limit)
        end = end or self._end_of_broken_record(value)
        if self._text.find(UNDECODED, self._at, end) >= 0:
            value = Bad(undecoded_reason(self._file))
        self._advance(end)
        return value

    def _parse(self) -> tuple[Any, int | None]:
        """The next value and where it ends, or a `Bad` and None."""
        while True:
            try:
                value, end = _decode(self._text, self._at)
                return (_TOO_DEEP if is_too_deep(value) else value), end
            except RecursionError:
                return _TOO_DEEP, None
            except json.JSONDecodeError as error:
                reason, position = error.msg.removesuffix(" at"), error.pos
            unfinished = reason.startswith("Unterminated")
            if not (unfinished or position > len(self._text) - _MARGIN) or not self._read_more():
                break
        if unfinished or position == len(self._text):
            return Bad("the file ends inside this record; is it truncated?"), None
        if self._text[self._at] != "{":
            start = self._text[self._at : self._at + 30].partition("\n")[0]
            return Bad(f"{start!r} is not JSON (for plain text, give --input-format text)"), None
        near = self._text[max(self._at, position - 30) : position + 1]
        return Bad(f"the record is not valid JSON: {reason.lower()} at the end of {near!r}"), None

    def _end_of_broken_record(self, fault: Bad) -> int:
        """The next line that is indented no further than the record, and does not close it."""
        before = self._text[max(0, self._at - _MARGIN) : self._at].rpartition("\n")[2]
        if before.strip() and self._in_array:  # nothing shows where the next record starts
            raise UserError(f"{self._name}, line {self._line}: {fault.reason}; mend it")
        indent = 0 if before.strip() else len(before)
        next_record = re.compile(rf"\n(?=[ \t]{{0,{indent}}}[^\s}}])")
        while not (match := next_record.search(self._text, self._at)):
            if not self._read_more():
                return len(self._text)
        return match.end()

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        held = len(self._text) - self._at
        if held > self._limit:
            raise too_long(self._name, self._line, self._limit)
        more = self._file.read(max(_CHUNK, min(3 * held, self._limit - held + 1)))
        if more:
            dropped = max(0, self._at - _MARGIN)
            self._text, self._at = self._text[dropped:] + more, self._at - dropped
        return bool(more)


def csv_records(file: TextIO, name: str, corpus: CorpusConfig) -> Records:
    """The rows, as spreadsheets save them. The header shows which delimiter the file has."""
    keys, limit = corpus.json_keys, corpus.max_record_characters
    csv.field_size_limit(min(limit, 2**31 - 1))
    before, top = -1, "\n"
    while top.isspace() or re.fullmatch(r'"?sep=."?\s*', top):  # a hint that Excel reads
        before, top = before + 1, file.readline(limit)
    if not top:
        return
    first = before + 1
    try:
        readings = {
            delimiter: _names(next(csv.reader([top], delimiter=delimiter, skipinitialspace=True)))
            for delimiter in (_NO_DELIMITER, *_DELIMITERS)
        }
        delimiter = max(readings, key=lambda d: (keys[0] in readings[d], len(readings[d])))
        reader = csv.reader(
            chain([top], file), delimiter=delimiter, strict=True,
            quoting=csv.QUOTE_NONE if corpus.input_format == "tsv" else csv.QUOTE_MINIMAL,
            skipinitialspace=0 < top.count(delimiter) == top.count(f"{delimiter} "),
        )  # fmt: skip
        columns = _names(next(reader))
        _require_columns(name, keys, columns)
        named = max(number for number, column in enumerate(columns, 1) if column or number == 1)
        first = before + reader.line_num + 1
        for cells in reader:
            lines = delimiter.join(cells).split("\n") if delimiter == "\t" else []
            if lines[1:] and all(line.count("\t") == len(columns) - 1 for line in lines):
                raise UserError(
                    f"{name}, line {first}: this is one row with a cell in quotes, or {len(lines)} "
                    "rows in which quotes are text; for the second, give --input-format tsv"
                )
            if any(UNDECODED in cell for cell in cells):
                yield first, Bad(undecoded_reason(file))
            elif not any(map(str.strip, cells)) or (named > 1 and _names(cells) == columns):
                pass  # a blank row, or the header of a file that was joined on
            elif not named <= len(cells) <= len(columns) or any(cells[named:]):
                count = f"{len(cells)} cells, and the header {named}"
                yield first, Bad(f"the row has {count}; is text with a {delimiter!r} in quotes?")
            else:
                yield first, dict(zip(columns, cells, strict=False))
            first = before + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{name}, line {first}: the row is not CSV ({error}); put a cell with a quote in "
            "quotes and double that quote, give --input-format tsv if quotes are only text, or for "
            "a long cell raise --max-record-mb"
        ) from None


def _names(cells: list[str]) -> list[str]:
    return [cell.removeprefix("\ufeff").strip() for cell in cells]


def columnar_rows(file: BinaryIO, name: str, keys: Sequence[str]) -> Iterator[tuple[Any, float]]:
    """The rows of Parquet or Arrow, each with the share of the file that has been read."""
    arrow, parquet = (import_extra(module, name) for module in ("pyarrow", "pyarrow.parquet"))
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - len(_END_OF_STREAM)))
    has_end_mark = file.read() == _END_OF_STREAM
    file.seek(0)
    magic = file.read(4)
    file.seek(0)
    try:
        if magic == b"PAR1":
            table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            columns = _require_columns(name, keys, table.schema_arrow.names, nests=True)
            batches = table.iter_batches(256, columns=columns, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist())
            yield from ((row, n / table.metadata.num_rows) for n, row in enumerate(rows, 1))
            return
        if magic == b"ARRO":
            table = arrow.ipc.open_file(file)
            batches = map(table.get_batch, range(table.num_record_batches))
        else:
            batches = table = arrow.ipc.open_stream(file)
        columns = _require_columns(name, keys, table.schema.names, nests=True)
        for batch in batches:
            yield from ((row, file.tell() / size) for row in batch.select(columns).to_pylist())
        if magic != b"ARRO" and not has_end_mark:
            raise OSError("its stream has no end mark")
    except (arrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(
            f"{name} is truncated or damaged ({first_line(error)}); fetch it again"
        ) from None


def _require_columns(
    name: str, keys: Sequence[str], columns: Sequence[str], nests: bool = False
) -> list[str]:
    """The columns to read. With `nests`, a key such as meta.text leads into the column meta."""
    wanted = [key.partition(".")[0] if nests and key not in columns else key for key in keys]
    for column in wanted:
        if column not in columns:
            raise UserError(f"{name} has no column {column!r} ({keys_found(columns)})")
        if columns.count(column) > 1:
            raise UserError(f"{name} has {columns.count(column)} columns {column!r}; rename one")
    return list(dict.fromkeys(wanted + ["tools"] * ("tools" in columns)))  # of a conversation
