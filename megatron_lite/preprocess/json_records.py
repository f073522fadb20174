"""JSON values in a row, each with the line where it starts, in the memory of one value.

One reader serves JSON Lines, arrays and pretty-printed objects, with no guess at which it is.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from megatron_lite.messages import UserError
from megatron_lite.preprocess.records import Bad, bad_bytes, too_long
from megatron_lite.preprocess.streams import UNDECODED

MAX_DEPTH = 100
_CHUNK = 2**16
_MARGIN = 256  # longer than any indent, and than any token but a string
_GAP = re.compile(r"[\s,\ufeff]*")  # `cat` leaves byte-order marks between files
_TOO_DEEP = Bad(f"the record is nested more than {MAX_DEPTH} deep")
# int() refuses very long numbers. Others stay whole, as a chat template may write them.
_decode = json.JSONDecoder(parse_int=lambda text: int(text[:4000])).raw_decode


class JsonRecords:
    def __init__(self, file: TextIO, name: str, limit: int) -> None:
        self._file, self._name, self._limit = file, name, limit
        self._text, self._at, self._line = "", 0, 1
        self._in_array = False

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        while self._at < len(self._text) or self._read_more():
            self._advance(_GAP.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at == len(self._text):
                continue
            if self._text[self._at] == "]" if self._in_array else self._opens_array():
                self._in_array = not self._in_array
                self._at += 1
            else:
                yield from self._record()
        if self._in_array:
            yield self._line, Bad("the file is truncated: its array is never closed")

    def _opens_array(self) -> bool:
        """Any other line that starts with a bracket is one bad record."""
        if self._text[self._at] != "[":
            return False
        if len(self._text) - self._at < _MARGIN:
            self._read_more()
        return bool(re.match(r"\[\s*([{\]]|\n)", self._text[self._at : self._at + _MARGIN]))

    def _record(self) -> Iterator[tuple[int, Any]]:
        value, end = self._parse()
        if end and end - self._at > self._limit:
            raise too_long(self._name, self._line, self._limit)
        end = end or self._end_of_broken_record(value)
        if self._text.find(UNDECODED, self._at, end) >= 0:
            value = bad_bytes(self._file.encoding)
        yield self._line, value
        self._advance(end)

    def _parse(self) -> tuple[Any, int | None]:
        while True:
            try:
                value, end = _decode(self._text, self._at)
                return (_TOO_DEEP if _is_too_deep(value) else value), end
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


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nests = [item for item in level if isinstance(item, (dict, list))]
        if not nests:
            return False
        level = [item for nest in nests for item in (nest.values() if type(nest) is dict else nest)]
    return True
