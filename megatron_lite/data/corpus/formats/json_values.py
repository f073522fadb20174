"""Reading JSON values in a row, which covers JSON Lines, arrays and pretty-printed objects.

The json module parses each record. This module only tells it where one starts, so that a fault has
a line, and so that reading can go on after it.
"""

import json
import re
from typing import Any

from megatron_lite.data.corpus.decoding import UNDECODABLE, TextFile
from megatron_lite.data.corpus.flags import CorpusConfig
from megatron_lite.data.corpus.records import BadRecord, Records, too_long_error
from megatron_lite.limits import RECORD_DEPTH, is_too_deep
from megatron_lite.messages import UserError

_MARGIN = 256  # longer than any indent of JSON, and than any of its tokens but a string
# Space, commas, the marks that `cat` leaves between files, and the brackets of an array of records.
# Any other line that starts with a bracket, such as "[warning] ...", is one bad record.
_BETWEEN_RECORDS = re.compile(r"(?:[\s,\ufeff]|(?P<bracket>\]|\[(?=\s*[{\]\n])))*")
_TOO_DEEP = BadRecord(f"the record is nested more than {RECORD_DEPTH} deep")
# int() refuses more than 4,300 digits. Only such lengths are cut, as a template may print numbers.
_DECODER = json.JSONDecoder(parse_int=lambda digits: int(digits[:4000]))


def read_json(file: TextFile, corpus: CorpusConfig) -> Records:
    """Yield each JSON record of a file, with the number of the line where it starts."""
    return _JsonReader(file).records()


class _JsonReader:
    """A window that moves over a file of JSON values, and grows to hold a whole one."""

    def __init__(self, file: TextFile) -> None:
        self._file = file
        self._buffer = ""  # the part of the file that is in memory
        self._cursor = 0  # the index in the buffer of the first unparsed character
        self._line = 1  # the line of the file that the cursor is on
        self._in_array = False

    def records(self) -> Records:
        while True:
            gap = _BETWEEN_RECORDS.match(self._buffer, self._cursor)
            assert gap is not None  # the pattern matches the empty string
            self._advance_to(gap.end())
            if gap["bracket"]:
                self._in_array = gap["bracket"] == "["
            if len(self._buffer) - self._cursor < _MARGIN and self._read_more():
                continue
            if self._cursor == len(self._buffer):
                break
            yield self._line, self._take_record()
        if self._in_array:
            yield self._line, BadRecord("the file is truncated: its array is never closed")

    def _take_record(self) -> Any:
        """Return the value at the cursor, or a `BadRecord`, and move the cursor past it."""
        try:
            value, end = self._parse()
        except (json.JSONDecodeError, RecursionError) as error:
            value = self._explain(error)
            end = self._find_next_record(value)
        if end - self._cursor > self._file.limit:
            raise too_long_error(self._file.name, self._line, self._file.limit)
        if self._buffer.find(UNDECODABLE, self._cursor, end) >= 0:
            value = self._file.undecodable
        elif is_too_deep(value):
            value = _TOO_DEEP
        self._advance_to(end)
        return value

    def _parse(self) -> tuple[Any, int]:
        """Return the value at the cursor and the index of its end, reading on as needed."""
        while True:
            try:
                return _DECODER.raw_decode(self._buffer, self._cursor)
            except json.JSONDecodeError as error:
                is_near_the_end = error.pos > len(self._buffer) - _MARGIN
                may_be_incomplete = is_near_the_end or error.msg.startswith("Unterminated")
                if not may_be_incomplete or not self._read_more():
                    raise

    def _explain(self, error: Exception) -> BadRecord:
        """Describe why the record at the cursor cannot be parsed."""
        if not isinstance(error, json.JSONDecodeError):
            return _TOO_DEEP
        if error.msg.startswith("Unterminated") or error.pos == len(self._buffer):
            return BadRecord("the file ends inside this record; is it truncated?")
        if self._buffer[self._cursor] != "{":
            start = self._buffer[self._cursor : self._cursor + 30].partition("\n")[0]
            return BadRecord(f"{start!r} is not JSON (for plain text, give --input-format text)")
        reason = error.msg.removesuffix(" at").lower()
        context = self._buffer[max(self._cursor, error.pos - 30) : error.pos + 1]
        return BadRecord(f"the record is not valid JSON: {reason} at the end of {context!r}")

    def _find_next_record(self, broken: BadRecord) -> int:
        """Find the index at which parsing can go on after the broken record at the cursor.

        That is the next line which is indented no further than the record, and does not close it.
        """
        before_cursor = self._buffer[max(0, self._cursor - _MARGIN) : self._cursor]
        line_so_far = before_cursor.rpartition("\n")[2]
        starts_its_line = not line_so_far.strip()
        if self._in_array and not starts_its_line:  # nothing shows where the next record starts
            raise UserError(f"{self._file.name}, line {self._line}: {broken.reason}; mend it")

        indent = len(line_so_far) if starts_its_line else 0
        next_record = re.compile(rf"\n(?=[ \t]{{0,{indent}}}[^\s}}])")
        while True:
            match = next_record.search(self._buffer, self._cursor)
            if match:
                return match.end()
            if not self._read_more():
                return len(self._buffer)

    def _advance_to(self, index: int) -> None:
        self._line += self._buffer.count("\n", self._cursor, index)
        self._cursor = index

    def _read_more(self) -> bool:
        """Extend the buffer from the file, and drop its parsed part. False at the file's end."""
        unparsed = len(self._buffer) - self._cursor
        if unparsed > self._file.limit:
            raise too_long_error(self._file.name, self._line, self._file.limit)
        # A record is parsed anew after each read, so reads grow geometrically, up to the limit.
        wanted = max(_MARGIN, min(3 * unparsed, self._file.limit - unparsed))
        text = ""
        for block in self._file.blocks:
            text += block
            if len(text) > wanted:
                break
        if not text:
            return False
        dropped = max(0, self._cursor - _MARGIN)  # the margin keeps the record's indent in view
        self._buffer = self._buffer[dropped:] + text
        self._cursor -= dropped
        return True
