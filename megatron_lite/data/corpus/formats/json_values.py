"""Reading JSON values in a row, which covers JSON Lines, arrays and pretty-printed objects."""

import json
import re
from typing import Any, TextIO

from megatron_lite.data.corpus.decoding import UNDECODABLE, undecodable_reason
from megatron_lite.data.corpus.flags import CorpusConfig
from megatron_lite.data.corpus.records import BadRecord, Records, too_long_error
from megatron_lite.limits import RECORD_DEPTH, is_too_deep
from megatron_lite.messages import UserError

_CHUNK_CHARACTERS = 2**16
_MARGIN = 256  # longer than any indent of JSON, and than any of its tokens but a string
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")  # `cat` leaves byte-order marks between files
_ARRAY_OF_RECORDS = re.compile(r"\[\s*([{\]]|\n)")
_TOO_DEEP = BadRecord(f"the record is nested more than {RECORD_DEPTH} deep")
_MAX_DIGITS = 4000  # int() refuses more than 4,300


def _parse_integer(digits: str) -> int:
    """Parse an integer, cutting off only absurd lengths, as a chat template may print the rest."""
    return int(digits[:_MAX_DIGITS])


_DECODER = json.JSONDecoder(parse_int=_parse_integer)


def read_json(file: TextIO, name: str, corpus: CorpusConfig) -> Records:
    """Yield each JSON record of a file, with the number of the line where it starts."""
    return _JsonReader(file, name, corpus.max_record_characters).records()


class _JsonReader:
    """A streaming parser of consecutive JSON values, which can go on after a broken one."""

    def __init__(self, file: TextIO, name: str, max_record_characters: int) -> None:
        self._file = file
        self._name = name
        self._limit = max_record_characters
        self._buffer = ""  # the part of the file that is in memory
        self._cursor = 0  # the index in the buffer of the first unparsed character
        self._line = 1  # the line of the file that the cursor is on
        self._in_array = False

    def records(self) -> Records:
        while self._cursor < len(self._buffer) or self._read_more():
            gap = _BETWEEN_RECORDS.match(self._buffer, self._cursor)
            assert gap is not None  # the pattern matches the empty string
            self._advance_to(gap.end())
            if self._cursor == len(self._buffer):
                continue

            if self._in_array and self._buffer[self._cursor] == "]":
                self._in_array = False
                self._cursor += 1
            elif not self._in_array and self._at_array_start():
                self._in_array = True
                self._cursor += 1
            else:
                line = self._line
                yield line, self._take_record()
        if self._in_array:
            yield self._line, BadRecord("the file is truncated: its array is never closed")

    def _at_array_start(self) -> bool:
        """Whether the cursor is on the bracket that opens an array of records.

        Any other line that starts with a bracket, such as "[warning] ...", is one bad record.
        """
        if self._buffer[self._cursor] != "[":
            return False
        if len(self._buffer) - self._cursor < _MARGIN:
            self._read_more()
        return bool(_ARRAY_OF_RECORDS.match(self._buffer, self._cursor, self._cursor + _MARGIN))

    def _take_record(self) -> Any:
        """Return the value at the cursor, or a `BadRecord`, and move the cursor past it."""
        value, end = self._parse()
        if end is None:
            end = self._find_next_record(value)
        elif end - self._cursor > self._limit:
            raise too_long_error(self._name, self._line, self._limit)
        if self._buffer.find(UNDECODABLE, self._cursor, end) >= 0:
            value = BadRecord(undecodable_reason(self._file))
        self._advance_to(end)
        return value

    def _parse(self) -> tuple[Any, int | None]:
        """Parse the value at the cursor, reading more of the file as needed.

        Returns the value or a `BadRecord`, and the index of its end, or None if that is unknown.
        """
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._cursor)
                if is_too_deep(value):
                    return _TOO_DEEP, end
                return value, end
            except RecursionError:
                return _TOO_DEEP, None
            except json.JSONDecodeError as error:
                near_buffer_end = error.pos > len(self._buffer) - _MARGIN
                may_be_incomplete = near_buffer_end or _is_unterminated_string(error)
                if not may_be_incomplete or not self._read_more():
                    return self._explain(error), None

    def _explain(self, error: json.JSONDecodeError) -> BadRecord:
        """Describe a syntax error in the record at the cursor."""
        if _is_unterminated_string(error) or error.pos == len(self._buffer):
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
            raise UserError(f"{self._name}, line {self._line}: {broken.reason}; mend it")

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
        if unparsed > self._limit:
            raise too_long_error(self._name, self._line, self._limit)
        # A record is parsed anew after each read, so reads grow geometrically, up to the limit.
        wanted = min(3 * unparsed, self._limit - unparsed + 1)
        chunk = self._file.read(max(_CHUNK_CHARACTERS, wanted))
        if not chunk:
            return False
        dropped = max(0, self._cursor - _MARGIN)  # the margin keeps the record's indent in view
        self._buffer = self._buffer[dropped:] + chunk
        self._cursor -= dropped
        return True


def _is_unterminated_string(error: json.JSONDecodeError) -> bool:
    return error.msg.startswith("Unterminated")
