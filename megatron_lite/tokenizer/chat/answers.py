"""Finding the answers in a rendered conversation, in time that is linear in its length."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from megatron_lite.messages import UserError
from megatron_lite.tokenizer.base import UnencodableText
from megatron_lite.tokenizer.chat.encoding import common_length
from megatron_lite.tokenizer.chat.tracing import TAG_LENGTH, Tag, Trace
from megatron_lite.tokenizer.template import ANSWER_END, ANSWER_START

_ANSWER_MARK = re.compile(f"[{ANSWER_START}{ANSWER_END}]")
# What is matched whole or not at all, so that <think> shares no start with <tool_call>.
_ATOM = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)


class Span(NamedTuple):
    """The characters of one answer in a rendered conversation, from `start` up to `end`."""

    start: int
    end: int


class _Cue(NamedTuple):
    """How a prompt ends: with the close of its last turn, and then the generation prompt."""

    text: str
    # The start of `text` that must stand before every answer. A generation prompt may end in more
    # than earlier answers begin with, such as <think>.
    required: str

    def end_in(self, gap: str) -> int | None:
        """Where the fullest match of this cue ends in the text before an answer, if anywhere."""
        if not self.required:
            return _shared_length(self.text, gap)
        matches = [
            (_shared_length(self.text, gap[found.start() :]), found.start())
            for found in re.finditer(re.escape(self.required), gap)
        ]
        if not matches:
            return None
        length, start = max(matches)
        return start + length


def marked_answers(marked: str, trace: Trace, in_loss: Sequence[bool], name: str) -> list[Span]:
    """The spans that {% generation %} encloses, but for the assistant's turns that have no loss."""
    spans = _marked_spans(marked)
    masked = {
        index
        for index, message in enumerate(trace.messages)
        if message["role"] == "assistant" and not in_loss[index]
    }
    if not masked:
        return spans

    blocks = _ANSWER_MARK.split(trace.marked)[1::2]
    turns_of_blocks = [{tag.message for tag in trace.tags_in(block)} for block in blocks]
    if len(blocks) > 1 and not turns_of_blocks[-1]:  # an end token after the whole conversation
        turns_of_blocks[-1] = turns_of_blocks[-2]
    is_clear = all(turns and (turns <= masked or not turns & masked) for turns in turns_of_blocks)
    if not is_clear or len(blocks) != len(spans):
        raise UnencodableText(f"{name} does not mark each answer once, so all must count")
    return [span for span, turns in zip(spans, turns_of_blocks, strict=True) if not turns & masked]


def has_unmarked_answer(trace: Trace, in_loss: Sequence[bool]) -> bool:
    """Whether any text of an answer is written only outside {% generation %}."""
    blocks = _ANSWER_MARK.split(trace.marked)
    inside = {tag.number for tag in trace.tags_in("".join(blocks[1::2]))}
    outside = trace.tags_in("".join(blocks[::2]))
    return any(
        tag.message >= 0 and in_loss[tag.message] and tag.number not in inside for tag in outside
    )


def _marked_spans(marked: str) -> list[Span]:
    """What lies between the marks of {% generation %}, as it lies once they are taken out."""
    offsets = [
        mark.start() - marks_before
        for marks_before, mark in enumerate(_ANSWER_MARK.finditer(marked))
    ]
    return [Span(*pair) for pair in zip(offsets[::2], offsets[1::2], strict=False)]


class AnswerFinder:
    """Finds the answers where a template has no {% generation %} to mark them.

    The trace shows where each answer's own texts lie. The answer begins in the gap before them,
    where a prompt would end, and it ends in the gap after them, with the token that closes a turn.
    A gap that equals `usual_gap` is known to be all prompt, which spares most of the renderings.
    """

    def __init__(
        self,
        trace: Trace,
        markers: re.Pattern[str],
        closers: Collection[str],
        usual_gap: str | None,
        name: str,
    ) -> None:
        self._trace = trace
        self._text = trace.marked
        self._tags = trace.tags_in(trace.marked)
        self._markers = markers
        self._closers = closers
        self._usual_gap = usual_gap
        self._name = name
        self._cues: dict[str, _Cue] = {}  # by the role of the turn before the answer

    def answers(self, text: str, in_loss: Sequence[bool]) -> list[Span]:
        """The spans of the answers in `text`, which is the rendering that has no tags."""
        if len(self._text) - TAG_LENGTH * len(self._tags) != len(text):
            raise self._failure("changes its own words by what a message says")
        places_of = self._places_of_messages()
        spans = []
        for index in range(1, len(in_loss)):  # nothing prompts an answer that opens a conversation
            if not in_loss[index]:
                continue
            places = places_of[index]
            if not places:
                raise self._failure(f"leaves out the answer in message {index + 1}")
            first = places[0]
            last = places[-1]
            if any(tag.message != index for tag in self._tags[first:last]):
                raise self._failure(f"mixes message {index + 1} with other turns")
            start = self._start(index, first) - TAG_LENGTH * first
            end = self._end(last) - TAG_LENGTH * (last + 1)
            spans.append(Span(start, end))
        return spans

    def _places_of_messages(self) -> dict[int, list[int]]:
        """For each message, the places of its tags among all. Only the first of a tag counts."""
        places_of = defaultdict(list)
        seen = set()
        for place, tag in enumerate(self._tags):
            if tag.number not in seen:
                seen.add(tag.number)
                places_of[tag.message].append(place)
        return places_of

    def _start(self, index: int, first: int) -> int:
        """Where the answer in message `index` begins, whose first tag is at the place `first`."""
        gap_start = _end_of_last(self._tags[max(first - 1, 0) : first])
        gap = self._text[gap_start : self._tags[first].offset]
        if gap == self._usual_gap:
            return gap_start + len(gap)
        role = self._trace.messages[index - 1]["role"]
        # Rendering the prompt of every answer would take quadratic time, so a cue is used again.
        end = self._cues[role].end_in(gap) if role in self._cues else None
        if end is None:
            self._cues[role] = self._cue_after(index)
            end = self._cues[role].end_in(gap)
        if end is None:
            raise self._failure("rewrites earlier turns")
        return gap_start + end

    def _cue_after(self, count: int) -> _Cue:
        """How the prompt that the first `count` messages make ends."""
        prompt_tail = self._after_last_tag(self._trace.render(count, add_generation_prompt=True))
        plain_tail = self._after_last_tag(self._trace.render(count))
        close = prompt_tail[: _shared_length(prompt_tail, plain_tail)]
        # What comes before the last marker may differ from turn to turn, as a call's id does.
        start = max((marker.start() for marker in self._markers.finditer(close)), default=0)
        text = prompt_tail[start:].lstrip()
        required = close[start:].strip()
        first_atom = _ATOM.match(text)
        if not required and first_atom:
            required = first_atom[0]
        return _Cue(text or prompt_tail, required)

    def _after_last_tag(self, text: str) -> str:
        return text[_end_of_last(self._trace.tags_in(text)) :]

    def _end(self, last: int) -> int:
        """Where the answer whose last tag is at the place `last` ends, with its closing token."""
        gap_start = self._tags[last].offset + TAG_LENGTH
        gap_end = len(self._text)
        if last + 1 < len(self._tags):
            gap_end = self._tags[last + 1].offset
        markers = list(self._markers.finditer(self._text, gap_start, gap_end))
        if not markers:
            raise UserError(
                f"{self._name} ends an answer with no special token, so the model could not "
                "learn to stop; write {{ eos_token }} there"
            )
        closers = [marker for marker in markers if marker[0] in self._closers]
        return (closers or markers)[0].end()

    def _failure(self, fault: str) -> UnencodableText:
        return UnencodableText(
            f"{self._name} {fault}, so the answers cannot be found (put {{% generation %}} and "
            "{% endgeneration %} around each answer in the template)"
        )


def _end_of_last(tags: Sequence[Tag]) -> int:
    """The offset just past the last of some tags, or 0 if there are none."""
    return tags[-1].offset + TAG_LENGTH if tags else 0


def _shared_length(text: str, other: str) -> int:
    """The length of the whole words and tokens at the start of `text` that `other` begins with."""
    length = common_length(text, other)
    if length == len(text):
        return length
    return next(atom.start() for atom in _ATOM.finditer(text) if atom.end() > length)
