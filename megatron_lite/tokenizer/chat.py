"""Conversations as ids, through a tokenizer's chat template; and which of those ids are answers.

The rule: only the template writes special tokens. Their spelling inside a message stays text.
A marker is a special token in the template's output, and a span is the characters of one answer.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from megatron_lite.messages import UserError
from megatron_lite.tokenizer.base import Tokenizer, UnencodableText, whole_characters
from megatron_lite.tokenizer.conversation import Message, is_answer, messages_of
from megatron_lite.tokenizer.template import CLOSES, OPENS, Template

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
# Put into each special token that a message spells, so that it no longer matches. No valid text
# holds half a surrogate pair.
_BREAK = "\ud800"
_TRIAL = [{"role": "user", "content": "Ping?"}, {"role": "assistant", "content": "Pong!"}]
_MARK_ANSWERS = "put {% generation %} and {% endgeneration %} around each answer in the template"


class Chat:
    """`template` is the text in use, and `stops` are the ids that end an answer."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if tokenizer.eod not in tokenizer.special_tokens.values():
            raise UserError(f"{tokenizer.name} has no special token to end a turn; use another")
        self.template = tokenizer.chat_template or DEFAULT_TEMPLATE
        self.name = tokenizer.template_name if tokenizer.chat_template else "the default template"
        if tokenizer.encode(""):  # only the template may write a start token
            bare = {"tokenizer_hf_include_special_tokens": False, "legacy_tokenizer": False}
            tokenizer = type(tokenizer)(replace(tokenizer.config, **bare), tokenizer.files)  # type: ignore[arg-type]
        self._tokenizer, self._roles = tokenizer, tokenizer.roles
        self._marker_start = re.compile(f"(?={tokenizer.spellings.pattern}).")
        # A marker of one character has its break after it.
        self._markers = re.compile(f"{tokenizer.spellings.pattern}(?!{_BREAK})")
        try:
            self._template = Template(self.template, self.name)
            _, is_written, after = self._render(_TRIAL, None).partition(_TRIAL[1]["content"])
        except UnencodableText as error:
            raise UserError(f"{error}; mend it, or give another --chat-template") from None
        if not is_written:
            raise UserError(f"{self.name} does not write the messages; mend the template")
        closing = [tokenizer.special_tokens[name] for name in self._markers.findall(after)[:1]]
        self.stops = list(dict.fromkeys([*tokenizer.stops, *closing]))

    def prompt(self, messages: Sequence[Message], tools: Any = None) -> list[int]:
        """The ids after which the model writes its next answer."""
        text = self._render(self._escaped(messages_of(messages)), self._escaped(tools), True)
        return self._ids(_unmarked(text), [])[0]

    def text(self, messages: list[Message], prompts: bool) -> str:
        """For a caller that encodes it itself, and so cannot tell markers from their spelling."""
        return _unmarked(self._render(messages, None, prompts))

    def encode(self, messages: Any, tools: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and whether each counts: an answer does, with the token that ends it."""
        messages, tools = self._escaped(messages_of(messages)), self._escaped(tools)
        answers = filter(is_answer, messages[1:])
        if not any(each["content"].strip() or each.get("tool_calls") for each in answers):
            raise UnencodableText("the conversation has no answer: no text of the role 'assistant'")
        marked = self._render(messages, tools)
        text = _unmarked(marked)
        if OPENS in marked:
            spans = self._marked_answers(marked, messages)
        else:
            spans = self._found_answers(text, messages, tools)
        ids, edges = self._ids(text, [edge for span in spans for edge in span])
        counted = np.zeros(len(ids), bool)
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            counted[max(start, 1) : end] = True  # nothing predicts the first token
        if not counted.any():
            raise UnencodableText(f"{self.name} marks no token of the conversation as an answer")
        return np.array(ids, np.int32), counted

    def _marked_answers(self, marked: str, messages: list[Message]) -> list[tuple[int, int]]:
        """The spans that {% generation %} encloses, as they lie once its marks are taken out."""
        marks = [m.start() - n for n, m in enumerate(re.finditer(f"[{OPENS}{CLOSES}]", marked))]
        spans = list(zip(marks[::2], marks[1::2], strict=False))
        counts = [is_answer(each) for each in messages if each["role"] == "assistant"]
        if all(counts):
            return spans
        if len(counts) != len(spans):
            raise UnencodableText(f"{self.name} does not mark each answer once, so all must count")
        return [span for span, count in zip(spans, counts, strict=True) if count]

    def _found_answers(
        self, text: str, messages: list[Message], tools: Any
    ) -> list[tuple[int, int]]:
        """With no marks: each span begins where its prompt ends, and ends with a stop token."""
        spans, ids = [(0, 0)], self._tokenizer.special_tokens
        for turn in (n for n, message in enumerate(messages) if n and is_answer(message)):
            prompt = self._render(messages[:turn], tools, True)
            start = common_length(prompt, text)
            # A prompt may end in more than past answers begin with, such as <think>.
            is_found = start == len(prompt) or start >= len(self._render(messages[:turn], tools))
            if not is_found or start < spans[-1][1]:
                raise UnencodableText(f"{self.name} rewrites earlier turns ({_MARK_ANSWERS})")
            ends = (m.end() for m in self._markers.finditer(text, start) if ids[m[0]] in self.stops)
            if not (end := next(ends, 0)):
                raise UserError(
                    f"{self.name} ends an answer with no special token, so the model could not "
                    "learn to stop; write {{ eos_token }} there"
                )
            spans.append((start, end))
        return spans[1:]

    def _ids(self, text: str, places: list[int]) -> tuple[list[int], list[int]]:
        """The ids; and for each of some places in the text, how many lie wholly before it."""
        ids: list[int] = []
        counts, markers = [0] * len(places), {m.start(): m[0] for m in self._markers.finditer(text)}
        for start, end in pairwise(sorted({0, *markers, len(text)})):
            marker, following = markers.get(start, ""), markers.get(end, "")
            piece = self._piece(marker, text[start + len(marker) : end], following)
            for number, place in enumerate(places):
                if start < place < end:
                    before = self._piece(marker, text[start + len(marker) : place], "")
                    counts[number] = len(ids) + common_length(before, piece)
                elif place == end:
                    counts[number] = len(ids) + len(piece)
            ids += piece
        return ids, counts

    def _piece(self, marker: str, text: str, following: str) -> list[int]:
        """A marker and the text up to the next. Either marker may change the spaces beside it."""
        encode = self._tokenizer.encode
        if _BREAK in text:
            return encode(marker, special=True) + encode(text.replace(_BREAK, ""))
        return encode(marker + text + following, special=True)[: -1 if following else None]

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._marker_start.sub(rf"\g<0>{_BREAK}", whole_characters(value))
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(each) for key, each in value.items()}
        return list(map(self._escaped, value)) if isinstance(value, list) else value

    def _render(self, messages: list[Message], tools: Any, prompts: bool = False) -> str:
        most = 2**20 + 16 * len(str((messages, tools)))
        variables = {"messages": messages, "tools": tools, "documents": None, **self._roles}
        return self._template.render(most, add_generation_prompt=prompts, **variables)


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Of the start that two texts, or two lists of ids, share."""
    count = min(len(first), len(second))
    if first[:count] == second[:count]:
        return count
    return next(n for n in range(count) if first[n] != second[n])


def _unmarked(text: str) -> str:
    return text.replace(OPENS, "").replace(CLOSES, "")
