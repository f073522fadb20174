"""The rows of a table: CSV as spreadsheets save it, Parquet, and Arrow."""

import csv
import os
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, BinaryIO, TextIO

from megatron_lite.messages import UserError, first_line
from megatron_lite.preprocess.records import Bad, bad_bytes, keys_found
from megatron_lite.preprocess.streams import UNDECODED
from megatron_lite.tokenizer.sources import import_extra

COLUMNAR = re.compile(rb"PAR1[\0-\x1f]|ARROW1|\xff\xff\xff\xff")
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_DELIMITERS, _NO_DELIMITER = ",;\t|", "\x1f"


def csv_rows(
    file: TextIO, name: str, keys: Sequence[str], limit: int, has_quotes: bool
) -> Iterator[tuple[int, Any]]:
    """Each with the line where it starts. The header's own delimiter is the file's."""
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
            quoting=csv.QUOTE_MINIMAL if has_quotes else csv.QUOTE_NONE,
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
                yield first, bad_bytes(file.encoding)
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
    """Each with the share of the file that has been read."""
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
    """Those that hold the keys."""
    wanted = [key.partition(".")[0] if nests and key not in columns else key for key in keys]
    for column in wanted:
        if column not in columns:
            raise UserError(f"{name} has no column {column!r} ({keys_found(columns)})")
        if columns.count(column) > 1:
            raise UserError(f"{name} has {columns.count(column)} columns {column!r}; rename one")
    return list(dict.fromkeys(wanted + ["tools"] * ("tools" in columns)))  # of a conversation
