"""Encoding what a template wrote, so that only the template writes special tokens.

The spelling of a special token inside a message stays text, and so cannot end that message's turn.
"""

import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

from megatron_lite.tokenizer.base import Tokenizer, replace_lone_surrogates

# This is put after the first character of each special token that a message spells, so that the
# spelling no longer matches. It is a lone surrogate, which no valid text holds.
ESCAPE = "\ud800"


class _Segment(NamedTuple):
    """A marker and the plain text up to the next. A conversation's first may have no marker."""

    marker: str
    text: str
    next_marker: str


class _Prompt(NamedTuple):
    """An encoded prompt, with the places at which it can be cut."""

    text: str
    ids: list[int]
    offsets: list[int]  # of each segment, in characters
    positions: list[int]  # of each segment, in tokens


class MarkerEncoder:
    """Escapes the special tokens that messages spell, and encodes a rendered conversation.

    Attributes:
        tokenizer: The tokenizer, which adds no start token of its own.
        markers: A pattern that matches each special token that is not escaped.
    """

    def __init__(self, tokenizer: Tokenizer, escapes: bool) -> None:
        self.tokenizer = without_start_token(tokenizer)
        self._escapes = escapes
        # A spelling of one character still matches once it is escaped, with the escape after it.
        self.markers = re.compile(f"{self.tokenizer.spellings.pattern}(?!{ESCAPE})")
        self._first_character_of_spelling = re.compile(f"(?={self.tokenizer.spellings.pattern}).")
        self._last_ids: dict[_Segment, list[int]] = {}
        self._last_prompt = _Prompt("", [], [0], [0])
        # Whether a marker starts at some place depends on at most so many characters from there.
        self._lookahead = max(map(len, self.tokenizer.special_tokens), default=0) + len(ESCAPE)

    def escaped(self, value: Any) -> Any:
        """A copy of a JSON value in which no string spells a special token."""
        if isinstance(value, str):
            text = replace_lone_surrogates(value)
            if self._escapes and self.tokenizer.spellings.search(text):
                return self._first_character_of_spelling.sub(rf"\g<0>{ESCAPE}", text)
            return text
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escaped(item) for item in value]
        return value

    def encode_prompt(self, text: str) -> list[int]:
        """The ids that `encode` gives, with no work on the segments that began the last prompt."""
        last = self._last_prompt
        shared = common_length(last.text, text)
        kept = max(bisect_right(last.offsets, shared - self._lookahead) - 1, 0)
        offset = last.offsets[kept]
        position = last.positions[kept]

        rest = text[offset:]
        offsets = sorted({0, *(marker.start() for marker in self.markers.finditer(rest))})
        rest_ids, positions = self.encode(rest, offsets)
        ids = last.ids[:position] + rest_ids
        self._last_prompt = _Prompt(
            text,
            ids,
            last.offsets[:kept] + [offset + each for each in offsets],
            last.positions[:kept] + [position + each for each in positions],
        )
        return ids.copy()

    def encode(self, text: str, offsets: Sequence[int] = ()) -> tuple[list[int], list[int]]:
        """Encode a rendered conversation, and turn some character offsets into token positions.

        Returns the ids, and for each offset the number of tokens that lie wholly before it.
        """
        marker_at = {marker.start(): marker[0] for marker in self.markers.finditer(text)}
        starts = sorted({0, *marker_at, len(text)})
        segments = []
        for start, end in pairwise(starts):
            marker = marker_at.get(start, "")
            segments.append(
                _Segment(marker, text[start + len(marker) : end], marker_at.get(end, ""))
            )

        # A dataset's next conversation repeats this one's headers.
        known = self._last_ids
        ids_of = {each: known.get(each) or self._encode_segment(each) for each in set(segments)}
        self._last_ids = ids_of
        ids = list(chain.from_iterable(ids_of[segment] for segment in segments))
        tokens_before = [0, *accumulate(len(ids_of[segment]) for segment in segments)]

        positions = []
        for offset in offsets:
            number = bisect_right(starts, offset) - 1
            position = tokens_before[number]
            if offset > starts[number]:
                segment = segments[number]
                plain_text = text[starts[number] + len(segment.marker) : offset]
                head = _Segment(segment.marker, plain_text, "")
                ids_of[head] = known.get(head) or ids_of.get(head) or self._encode_segment(head)
                position += common_length(ids_of[head], ids_of[segment])
            positions.append(position)
        return ids, positions

    def _encode_segment(self, segment: _Segment) -> list[int]:
        encode = self.tokenizer.encode
        if ESCAPE in segment.text:
            return encode(segment.marker, special=True) + encode(segment.text.replace(ESCAPE, ""))
        # Both markers are encoded with the text, since either may strip the spaces beside it.
        ids = encode("".join(segment), special=True)
        return ids[:-1] if segment.next_marker else ids


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the longest common prefix of two texts, or of two lists of ids."""
    # A binary search compares slices, which is far quicker than a loop over their items.
    least = 0
    most = min(len(first), len(second))
    while least < most:
        middle = (least + most + 1) // 2
        if first[least:middle] == second[least:middle]:
            least = middle
        else:
            most = middle - 1
    return least


def without_start_token(tokenizer: Tokenizer) -> Tokenizer:
    """The tokenizer, or a copy of it that adds no BOS token to a text."""
    if not tokenizer.encode(""):
        return tokenizer
    config = replace(
        tokenizer.config, tokenizer_hf_include_special_tokens=False, legacy_tokenizer=False
    )
    return type(tokenizer)(config, tokenizer.files)
