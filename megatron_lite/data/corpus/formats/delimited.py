"""Reading CSV and TSV, as spreadsheets save them and as people type and concatenate them."""

import csv
import re
from collections.abc import Sequence
from itertools import chain
from typing import TextIO

from megatron_lite.data.corpus.decoding import UNDECODABLE, undecodable_reason
from megatron_lite.data.corpus.flags import CorpusConfig
from megatron_lite.data.corpus.formats.columns import require_columns
from megatron_lite.data.corpus.records import BadRecord, Records
from megatron_lite.messages import UserError

# Text does not contain the first, ASCII's unit separator, so it reads a file as a single column.
_DELIMITERS = ("\x1f", ",", ";", "\t", "|")
_EXCEL_HINT = re.compile(r'"?sep=."?\s*')  # a line before the header that names the delimiter


def read_delimited(file: TextIO, name: str, corpus: CorpusConfig) -> Records:
    """Yield each row of a CSV or TSV file as a dict by column, with its first line's number."""
    limit = corpus.max_record_characters
    csv.field_size_limit(min(limit, 2**31 - 1))  # process-wide: the module has no other way

    skipped_lines = 0
    header = file.readline(limit)
    while header.isspace() or _EXCEL_HINT.fullmatch(header):
        skipped_lines += 1
        header = file.readline(limit)
    if not header:
        return

    line = skipped_lines + 1  # where the row that is being read starts
    try:
        delimiter = _detect_delimiter(header, corpus.json_keys[0])
        reader = csv.reader(
            chain([header], file),
            delimiter=delimiter,
            strict=True,
            quoting=csv.QUOTE_NONE if corpus.input_format == "tsv" else csv.QUOTE_MINIMAL,
            skipinitialspace=_has_space_after_delimiters(header, delimiter),
        )
        columns = _column_names(next(reader))
        require_columns(name, corpus.json_keys, columns)
        width = _named_width(columns)

        line = skipped_lines + reader.line_num + 1
        for cells in reader:
            if delimiter == "\t":
                _refuse_ambiguous_quotes(cells, len(columns), name, line)
            if any(UNDECODABLE in cell for cell in cells):
                yield line, BadRecord(undecodable_reason(file))
            elif not any(map(str.strip, cells)):
                pass  # a blank row
            elif width > 1 and _column_names(cells) == columns:
                pass  # the header of a file that was appended to this one
            elif not width <= len(cells) <= len(columns) or any(cells[width:]):
                fault = f"the row has {len(cells)} cells, and the header {width}"
                yield line, BadRecord(f"{fault}; is text with a {delimiter!r} in quotes?")
            else:
                yield line, dict(zip(columns, cells, strict=False))
            line = skipped_lines + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{name}, line {line}: the row is not CSV ({error}); put a cell with a quote in "
            "quotes and double that quote, give --input-format tsv if quotes are only text, or for "
            "a long cell raise --max-record-mb"
        ) from None


def _detect_delimiter(header: str, key: str) -> str:
    """Choose the delimiter that gives the header a column `key`, and then the most columns."""

    def score(delimiter: str) -> tuple[bool, int]:
        cells = next(csv.reader([header], delimiter=delimiter, skipinitialspace=True))
        columns = _column_names(cells)
        return key in columns, len(columns)

    return max(_DELIMITERS, key=score)


def _has_space_after_delimiters(header: str, delimiter: str) -> bool:
    """Whether a space follows every delimiter of the header, as in "id, text"."""
    return delimiter in header and header.count(delimiter) == header.count(f"{delimiter} ")


def _column_names(cells: Sequence[str]) -> list[str]:
    """A header's cells, without surrounding space or a byte-order mark."""
    return [cell.removeprefix("\ufeff").strip() for cell in cells]


def _named_width(columns: Sequence[str]) -> int:
    """The number of columns, less the unnamed ones that a spreadsheet may leave at the end."""
    width = len(columns)
    while width > 1 and not columns[width - 1]:
        width -= 1
    return width


def _refuse_ambiguous_quotes(cells: list[str], column_count: int, name: str, line: int) -> None:
    """Refuse a quoted multi-line TSV row that would also read as several complete rows."""
    lines = "\t".join(cells).split("\n")
    if len(lines) > 1 and all(text.count("\t") == column_count - 1 for text in lines):
        raise UserError(
            f"{name}, line {line}: this is one row with a cell in quotes, or {len(lines)} "
            "rows in which quotes are text; for the second, give --input-format tsv"
        )
