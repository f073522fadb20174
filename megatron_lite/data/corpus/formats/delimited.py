"""Reading CSV and TSV with the csv module, as spreadsheets save them and as people type them."""

import csv
from collections.abc import Iterable
from itertools import chain, islice, repeat
from operator import add
from typing import TYPE_CHECKING

from megatron_lite.data.corpus.decoding import UNDECODABLE, TextFile
from megatron_lite.data.corpus.flags import CorpusConfig
from megatron_lite.data.corpus.formats.columns import columns_to_read
from megatron_lite.data.corpus.formats.header import TOP_ROWS, column_names, find_header, width_of
from megatron_lite.data.corpus.records import BadRecord, Records
from megatron_lite.messages import UserError

if TYPE_CHECKING:
    from _csv import Reader

_DELIMITERS = "\t;,|"  # in order of preference, as a column's name may well have a comma
_SNIFFED_CHARACTERS = 1000


class _OneColumn(csv.excel):
    delimiter = "\x1f"  # ASCII's unit separator, which text does not contain


def read_delimited(file: TextFile, corpus: CorpusConfig) -> Records:
    """Yield each row of a CSV or TSV file as a dict by column, with its first line's number."""
    csv.field_size_limit(min(file.limit, 2**31 - 1))  # process-wide: the module has no other way
    keys = corpus.json_keys
    lines = map(add, file.split("\n"), repeat("\n"))  # a quoted cell keeps its newlines
    top = list(islice(lines, TOP_ROWS))
    line = 1  # where the row that is being read starts
    try:
        top_rows = [next(_reader(top[index:], corpus, strict=False)) for index in range(len(top))]
        if len(top) < TOP_ROWS and not any(map(width_of, top_rows)):
            return  # an empty file
        skipped = find_header(file.name, top_rows, keys)
        line += skipped
        reader = _reader(chain(top[skipped:], lines), corpus, strict=True)
        columns = column_names(next(reader), keys)
        columns_to_read(file.name, corpus, columns)  # refuses a missing or repeated one
        width = width_of(columns)
        longest_header = 2 * len(", ".join(columns))  # spares long rows the comparison
        delimiter = reader.dialect.delimiter

        line = skipped + reader.line_num + 1
        for cells in reader:
            row = delimiter.join(cells)
            if delimiter == "\t":
                _refuse_ambiguous_quotes(row, len(columns), file.name, line)
            if UNDECODABLE in row:
                yield line, file.undecodable
            elif not any(map(str.strip, cells)):
                pass  # a blank row
            elif width > 1 and len(row) < longest_header and column_names(cells, keys) == columns:
                pass  # the header of a file that was appended to this one
            elif not width <= len(cells) <= len(columns) or any(cells[width:]):
                fault = f"the row has {len(cells)} cells, and the header {width}"
                yield line, BadRecord(f"{fault}; is text with a {delimiter!r} in quotes?")
            else:
                yield line, dict(zip(columns, cells, strict=False))
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{file.name}, line {line}: the row is not CSV ({error}); put a cell with a quote in "
            "quotes and double that quote, give --input-format tsv if quotes are only text, or for "
            "a long cell raise --max-record-mb"
        ) from None


def _reader(lines: Iterable[str], corpus: CorpusConfig, strict: bool) -> "Reader":
    """A reader of `lines` in the dialect that `csv.Sniffer` finds for the first of them."""
    lines = iter(lines)
    first = next(lines)
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    try:
        dialect = sniffer.sniff(first[:_SNIFFED_CHARACTERS], _DELIMITERS)
    except csv.Error:  # the table has a single column
        dialect = _OneColumn
    return csv.reader(
        chain([first], lines),
        dialect,
        quotechar='"',
        doublequote=True,
        quoting=csv.QUOTE_NONE if corpus.input_format == "tsv" else csv.QUOTE_MINIMAL,
        strict=strict,
    )


def _refuse_ambiguous_quotes(row: str, column_count: int, name: str, line: int) -> None:
    """Refuse a quoted multi-line TSV row that would also read as several complete rows."""
    lines = row.split("\n")
    if len(lines) > 1 and all(text.count("\t") == column_count - 1 for text in lines):
        raise UserError(
            f"{name}, line {line}: this is one row with a cell in quotes, or {len(lines)} "
            "rows in which quotes are text; for the second, give --input-format tsv"
        )
