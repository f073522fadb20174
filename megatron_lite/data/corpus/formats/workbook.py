"""Reading the table of an Excel workbook with openpyxl, each cell as the text that Excel shows."""

import re
import warnings
from collections.abc import Iterator, Sequence
from datetime import date, time, timedelta
from itertools import islice, zip_longest
from typing import Any, BinaryIO

from megatron_lite.data.corpus.flags import CorpusConfig
from megatron_lite.data.corpus.formats.columns import columns_to_read
from megatron_lite.data.corpus.formats.header import (
    TOP_ROWS,
    column_names,
    find_header,
    names_a_key,
    width_of,
)
from megatron_lite.data.corpus.records import Records
from megatron_lite.messages import UserError, first_line, listed
from megatron_lite.tokenizer.extras import import_extra

# Excel's two default formats, as openpyxl names them and as Excel shows them in English.
_DEFAULT_DATE_FORMATS = {"mm-dd-yy": "m/d/yyyy", "m/d/yy h:mm": "m/d/yyyy h:mm"}
_DOT_IN_DATE = re.compile(r"(?<=[dmyh])\.", re.IGNORECASE)


def read_workbook(file: BinaryIO, name: str, corpus: CorpusConfig) -> Records:
    """Yield each row of the one visible sheet that has a key's column, with the row's number."""
    openpyxl = import_extra("openpyxl", name)
    warnings.filterwarnings("ignore", module="openpyxl")  # about what saving would lose
    try:
        book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        sheet = _choose_sheet(book, name, corpus.json_keys)
        formulas = openpyxl.load_workbook(file, read_only=True, keep_links=False)[sheet.title]
        _require_saved_results(formulas, sheet, name)
        yield from _read_sheet(sheet, name, corpus)
    except UserError:
        raise
    except Exception as error:  # openpyxl passes on those of zipfile, zlib and its XML parser
        raise UserError(
            f"{name} is truncated, damaged, or locked by a password ({first_line(error)}); "
            "save it again as a plain .xlsx workbook"
        ) from None


def _choose_sheet(book: Any, name: str, keys: Sequence[str]) -> Any:
    """The visible sheet whose header names a key. Several may be splits, so they are refused."""
    visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    with_keys = [
        sheet for sheet in visible if any(names_a_key(row, keys) for row in _top_rows(sheet, name))
    ]
    if len(with_keys) > 1:
        titles = listed([repr(sheet.title) for sheet in with_keys])
        raise UserError(f"{name} has a table in each of the sheets {titles}; hide all but one")
    if with_keys:
        return with_keys[0]
    return max(visible, key=lambda sheet: len(_top_rows(sheet, name)))  # for the message


def _require_saved_results(formulas: Any, results: Any, name: str) -> None:
    """Refuse a formula that no spreadsheet has computed, which would read as an empty cell.

    pandas writes any text that starts with = as such a formula.
    """
    formulas.reset_dimensions()
    results.reset_dimensions()
    result_rows = enumerate(results.rows)  # read only as far as the last formula
    for number, row in enumerate(formulas.rows):
        columns = [column for column, cell in enumerate(row) if cell.data_type == "f"]
        if not columns:
            continue
        result_row = next(cells for place, cells in result_rows if place == number)
        for column in columns:
            if result_row[column].value is None and result_row[column].data_type != "str":
                raise UserError(
                    f"{name}, cell {row[column].coordinate}: a formula has no saved result; save "
                    "the file from a spreadsheet, or if the cell is text, store it as text"
                )


def _read_sheet(sheet: Any, name: str, corpus: CorpusConfig) -> Records:
    keys = corpus.json_keys
    top_rows = _top_rows(sheet, name)
    header = find_header(name, top_rows, keys)
    columns = column_names(top_rows[header], keys)
    columns_to_read(name, corpus, columns)  # refuses a missing or repeated one
    for number, row in enumerate(_rows(sheet, name), 1):
        cells = row[: len(columns)]
        is_repeated_header = len(columns) > 1 and column_names(cells, keys) == columns
        if number > header + 1 and width_of(cells) and not is_repeated_header:
            yield number, dict(zip_longest(columns, cells, fillvalue=""))


def _top_rows(sheet: Any, name: str) -> list[list[str]]:
    return list(islice(_rows(sheet, name), TOP_ROWS))


def _rows(sheet: Any, name: str) -> Iterator[list[str]]:
    """Yield a sheet's rows as text, with numbers and dates in the formats of their cells."""
    format_value = import_extra("xlfmt", name).format_value
    unescape = import_extra("openpyxl.utils.escape", name).unescape

    def shown(cell: Any) -> str:
        if isinstance(cell.value, str):
            return unescape(cell.value).replace("\r\n", "\n")
        if isinstance(cell.value, timedelta):  # which xlfmt takes only as Excel's count of days
            return str(format_value(cell.value / timedelta(days=1), cell.number_format)).strip()
        if isinstance(cell.value, date | time):
            return str(format_value(cell.value, _date_format(cell.number_format))).strip()
        if isinstance(cell.value, bool) or cell.number_format not in ("General", "@"):
            return str(format_value(cell.value, cell.number_format)).strip()  # less its padding
        if cell.value is None:
            return ""
        return f"{cell.value:.15g}"  # every digit that Excel keeps, however narrow the column

    sheet.reset_dimensions()  # some writers state too few rows
    for row in sheet.rows:
        yield [shown(cell) for cell in row]


def _date_format(stored: str) -> str:
    """A cell's format for xlfmt, which drops the dots of dd.mm.yyyy unless they are escaped."""
    return _DOT_IN_DATE.sub(r"\\.", _DEFAULT_DATE_FORMATS.get(stored, stored))
