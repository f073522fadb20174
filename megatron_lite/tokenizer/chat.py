"""Conversations as ids, through a tokenizer's chat template, with a loss mask over the answers.

The rule is that only the template writes special tokens. Their spelling inside a message stays
text. In this file, a marker is a special token that the template wrote.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from megatron_lite.messages import UserError
from megatron_lite.tokenizer.base import Tokenizer, UnencodableText, replace_lone_surrogates
from megatron_lite.tokenizer.conversation import Message, is_answer, messages_of
from megatron_lite.tokenizer.template import ANSWER_END, ANSWER_START, Template

# The end of document closes each turn, since every tokenizer has that token.
DEFAULT_TEMPLATE = r"""{{- bos_token }}
{%- for message in messages %}
{%- if tools or message.tool_calls %}
{{- raise_exception('tools need a --chat-template that writes them') }}
{%- endif %}
{{- '<|' + message.role + '|>\n' }}
{%- if message.role == 'assistant' %}
{%- generation %}{{ message.content + eos_token }}{% endgeneration %}
{%- else %}
{{- message.content + eos_token }}
{%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|assistant|>\n' }}{% endif %}"""

# This is put after the first character of each special token that a message spells, so that the
# spelling no longer matches. It is a lone surrogate, which no valid text holds.
_ESCAPE = "\ud800"
_ANSWER_MARK = re.compile(f"[{ANSWER_START}{ANSWER_END}]")

# A template is tried on this conversation, to see that it works and what it ends an answer with.
_TRIAL_ANSWER = "Pong!"
_TRIAL = [{"role": "user", "content": "Ping?"}, {"role": "assistant", "content": _TRIAL_ANSWER}]


class _Span(NamedTuple):
    """The characters of one answer in a rendered conversation, from `start` up to `end`."""

    start: int
    end: int


class Chat:
    """Encodes conversations with a tokenizer's chat template, for SFT and for generation.

    Attributes:
        template: The text of the template in use.
        name: What messages call that template.
        stops: The ids that end an answer.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        if tokenizer.eod not in tokenizer.special_tokens.values():
            raise UserError(f"{tokenizer.name} has no special token to end a turn; use another")
        if tokenizer.chat_template:
            self.template = tokenizer.chat_template
            self.name = tokenizer.template_name
        else:
            self.template = DEFAULT_TEMPLATE
            self.name = "the default template"
        self._tokenizer = _without_start_token(tokenizer)
        self._roles = self._tokenizer.roles
        spellings = self._tokenizer.spellings.pattern
        self._first_character_of_spelling = re.compile(f"(?={spellings}).")
        # A spelling of one character still matches once it is escaped, with the escape after it.
        self._markers = re.compile(f"{spellings}(?!{_ESCAPE})")
        try:
            self._template = Template(self.template, self.name)
            trial = self._render(_TRIAL, tools=None)
        except UnencodableText as error:
            raise UserError(f"{error}; mend it, or give another --chat-template") from None
        self.stops = self._find_stops(trial)

    def prompt(self, messages: Sequence[Message], tools: Any = None) -> list[int]:
        """The ids of a conversation so far, after which the model writes its next answer."""
        messages = self._escaped(messages_of(messages))
        text = self._render(messages, self._escaped(tools), add_generation_prompt=True)
        ids, _ = self._encode_rendered(_unmarked(text), offsets=[])
        return ids

    def text(self, messages: list[Message], prompts: bool) -> str:
        """Render a conversation as plain text, with the generation prompt if `prompts` is set.

        This is for a caller that encodes the text itself, and so cannot tell the template's
        special tokens from their spelling in a message.
        """
        return _unmarked(self._render(messages, tools=None, add_generation_prompt=prompts))

    def encode(self, messages: Any, tools: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """The ids of a conversation, and its loss mask: each answer, with its end token."""
        messages = self._escaped(messages_of(messages))
        tools = self._escaped(tools)
        answers = [message for message in messages[1:] if is_answer(message)]
        if not any(answer["content"].strip() or answer.get("tool_calls") for answer in answers):
            raise UnencodableText("the conversation has no answer: no text of the role 'assistant'")

        marked = self._render(messages, tools)
        text = _unmarked(marked)
        if ANSWER_START in marked:
            spans = self._marked_answers(marked, messages)
        else:
            spans = self._inferred_answers(text, messages, tools)

        offsets: list[int] = []
        for span in spans:
            offsets += [span.start, span.end]
        ids, positions = self._encode_rendered(text, offsets)
        loss_mask = np.zeros(len(ids), bool)
        for start, end in zip(positions[::2], positions[1::2], strict=True):
            loss_mask[max(start, 1) : end] = True  # nothing predicts the first token
        if not loss_mask.any():
            raise UnencodableText(f"{self.name} marks no token of the conversation as an answer")
        return np.array(ids, np.int32), loss_mask

    def _find_stops(self, trial: str) -> list[int]:
        """The tokenizer's stop ids, and the first marker after the answer in the rendered trial."""
        if _TRIAL_ANSWER not in trial:
            raise UserError(f"{self.name} does not write the messages; mend the template")
        stops = list(self._tokenizer.stops)
        after_answer = trial.partition(_TRIAL_ANSWER)[2]
        closing = self._markers.search(after_answer)
        if closing:
            stops.append(self._tokenizer.special_tokens[closing[0]])
        return list(dict.fromkeys(stops))

    def _marked_answers(self, marked: str, messages: list[Message]) -> list[_Span]:
        """The answers that {% generation %} encloses, as they lie once its marks are taken out."""
        offsets = [
            mark.start() - marks_before
            for marks_before, mark in enumerate(_ANSWER_MARK.finditer(marked))
        ]
        spans = [_Span(*pair) for pair in zip(offsets[::2], offsets[1::2], strict=False)]
        in_loss = [is_answer(message) for message in messages if message["role"] == "assistant"]
        if all(in_loss):
            return spans
        if len(in_loss) != len(spans):
            raise UnencodableText(f"{self.name} does not mark each answer once, so all must count")
        return [span for span, is_in_loss in zip(spans, in_loss, strict=True) if is_in_loss]

    def _inferred_answers(self, text: str, messages: list[Message], tools: Any) -> list[_Span]:
        """Find the answers where a template has no {% generation %} to mark them.

        Each begins where its prompt ends, and ends with the next stop token.
        """
        spans = []
        previous_end = 0
        for turn in range(1, len(messages)):
            if not is_answer(messages[turn]):
                continue
            start = self._answer_start(text, messages[:turn], tools)
            if start is None or start < previous_end:
                raise UnencodableText(
                    f"{self.name} rewrites earlier turns (put {{% generation %}} and "
                    "{% endgeneration %} around each answer in the template)"
                )
            previous_end = self._answer_end(text, start)
            spans.append(_Span(start, previous_end))
        return spans

    def _answer_start(self, text: str, earlier: list[Message], tools: Any) -> int | None:
        """The offset in `text` of the answer that follows the `earlier` messages.

        Returns None if those messages render differently once the conversation has gone on.
        """
        prompt = self._render(earlier, tools, add_generation_prompt=True)
        start = common_length(prompt, text)
        if start == len(prompt):
            return start
        # A generation prompt may end in more than past answers begin with, such as <think>.
        if start >= len(self._render(earlier, tools)):
            return start
        return None

    def _answer_end(self, text: str, start: int) -> int:
        """The offset in `text` just past the first stop token from `start` on."""
        for marker in self._markers.finditer(text, start):
            if self._tokenizer.special_tokens[marker[0]] in self.stops:
                return marker.end()
        raise UserError(
            f"{self.name} ends an answer with no special token, so the model could not "
            "learn to stop; write {{ eos_token }} there"
        )

    def _encode_rendered(self, text: str, offsets: list[int]) -> tuple[list[int], list[int]]:
        """Encode a rendered conversation, and turn some character offsets into token positions.

        Returns the ids, and for each offset the number of tokens that lie wholly before it.
        """
        ids: list[int] = []
        positions = [0] * len(offsets)
        marker_at = {marker.start(): marker[0] for marker in self._markers.finditer(text)}
        # A segment is a marker and the plain text up to the next. The first may have no marker.
        for start, end in pairwise(sorted({0, *marker_at, len(text)})):
            marker = marker_at.get(start, "")
            text_start = start + len(marker)
            segment = self._encode_segment(marker, text[text_start:end], marker_at.get(end, ""))
            for number, offset in enumerate(offsets):
                if start < offset < end:
                    before = self._encode_segment(marker, text[text_start:offset], "")
                    positions[number] = len(ids) + common_length(before, segment)
                elif offset == end:
                    positions[number] = len(ids) + len(segment)
            ids += segment
        return ids, positions

    def _encode_segment(self, marker: str, text: str, next_marker: str) -> list[int]:
        """The ids of a marker and of the plain text that follows it, up to the next marker."""
        encode = self._tokenizer.encode
        if _ESCAPE in text:
            return encode(marker, special=True) + encode(text.replace(_ESCAPE, ""))
        # Both markers are encoded with the text, since either may strip the spaces beside it.
        ids = encode(marker + text + next_marker, special=True)
        return ids[:-1] if next_marker else ids

    def _escaped(self, value: Any) -> Any:
        """A copy of a JSON value in which no string spells a special token."""
        if isinstance(value, str):
            text = replace_lone_surrogates(value)
            return self._first_character_of_spelling.sub(rf"\g<0>{_ESCAPE}", text)
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escaped(item) for item in value]
        return value

    def _render(
        self, messages: list[Message], tools: Any, add_generation_prompt: bool = False
    ) -> str:
        """Run the template, with the variables that transformers gives it."""
        most_characters = 2**20 + 16 * len(str((messages, tools)))
        return self._template.render(
            most_characters,
            messages=messages,
            tools=tools,
            documents=None,
            add_generation_prompt=add_generation_prompt,
            **self._roles,
        )


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the longest common prefix of two texts, or of two lists of ids."""
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    return next(index for index in range(length) if first[index] != second[index])


def _without_start_token(tokenizer: Tokenizer) -> Tokenizer:
    """The tokenizer, or a copy of it that adds no BOS token: only the template may write one."""
    if not tokenizer.encode(""):
        return tokenizer
    config = replace(
        tokenizer.config, tokenizer_hf_include_special_tokens=False, legacy_tokenizer=False
    )
    return type(tokenizer)(config, tokenizer.files)


def _unmarked(text: str) -> str:
    """A rendered conversation without the marks around its answers."""
    return text.replace(ANSWER_START, "").replace(ANSWER_END, "")
