"""A tokenizer's chat format: the ids of a prompt, or of a conversation with its loss mask."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from megatron_lite.messages import UserError
from megatron_lite.tokenizer.base import Tokenizer, UnencodableText
from megatron_lite.tokenizer.chat.answers import (
    AnswerFinder,
    Span,
    has_unmarked_answer,
    marked_answers,
)
from megatron_lite.tokenizer.chat.dialect import ANSWER, QUESTION, TRIAL_TOOLS, Dialect, Ending
from megatron_lite.tokenizer.chat.encoding import ESCAPE, MarkerEncoder, common_length
from megatron_lite.tokenizer.chat.tracing import Trace
from megatron_lite.tokenizer.conversation import Conversation, Message
from megatron_lite.tokenizer.conversation.keys import is_metadata
from megatron_lite.tokenizer.conversation.masks import MASK_KEYS
from megatron_lite.tokenizer.conversation.messages import REASONING
from megatron_lite.tokenizer.template import ANSWER_START, Template, unmarked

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

# The keys of a message that the trace follows, or that only decide the loss.
_KNOWN_KEYS = frozenset({"role", "content", "name", "tool_calls", REASONING, *MASK_KEYS})


class Encoded(NamedTuple):
    """A conversation as the model learns it."""

    ids: np.ndarray
    loss_mask: np.ndarray  # true for each answer, with the token that ends it
    left_out: set[str]  # what the template does not write, and need not
    spelled_special_tokens: int  # which stayed text


class Chat:
    """Encodes conversations with a tokenizer's chat template, for SFT and for generation.

    With `special_tokens_in_text`, a special token that a message spells becomes its id.

    Attributes:
        template: The text of the template in use.
        name: What messages call that template.
    """

    def __init__(self, tokenizer: Tokenizer, special_tokens_in_text: bool = False) -> None:
        if tokenizer.eod not in tokenizer.special_tokens.values():
            raise UserError(f"{tokenizer.name} has no special token to end a turn; use another")
        if tokenizer.chat_template:
            self.template = tokenizer.chat_template
            self.name = tokenizer.template_name
        else:
            self.template = DEFAULT_TEMPLATE
            self.name = "the default template"
        self._encoder = MarkerEncoder(tokenizer, escapes=not special_tokens_in_text)
        self._tokenizer = self._encoder.tokenizer
        self._closers: dict[Dialect, set[str]] = {}
        try:
            self._dialect = Dialect(Template(self.template, self.name), self._tokenizer.roles)
            trial = self._dialect.render([QUESTION, ANSWER], {})
        except UnencodableText as error:
            raise UserError(f"{error}; mend it, or give another --chat-template") from None
        if ANSWER["content"] not in trial:
            raise UserError(f"{self.name} does not write the messages; mend the template")

        # As in transformers, a tokenizer's template for tools goes only with its own default.
        self._tool_template = None
        if self.template == tokenizer.own_template:
            self._tool_template = tokenizer.own_tool_template

    @cached_property
    def stops(self) -> list[int]:
        """The ids that end an answer: the tokenizer's, and the template's own."""
        closing = [
            self._tokenizer.special_tokens[each] for each in self._last_closers(self._dialect)
        ]
        return list(dict.fromkeys([*self._tokenizer.stops, *closing]))

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The ids of a conversation so far, after which the model writes its next answer."""
        escaped = [each | {"content": self._encoder.escaped(each["content"])} for each in messages]
        text = self._dialect.render(escaped, {}, add_generation_prompt=True)
        return self._encoder.encode_prompt(unmarked(text))

    def encode(self, conversation: Conversation) -> Encoded:
        """Encode a conversation, or refuse it if the template loses a part of it."""
        dialect = self._dialect_for_tools if conversation.tools else self._dialect
        conversation = self._escaped(dialect.adapted(conversation))
        variables = conversation.variables | {"tools": conversation.tools or None}
        marked = dialect.render(conversation.messages, variables)
        trace = Trace(dialect, conversation, marked)
        left_out = trace.check_written() | _unread_keys(conversation, dialect.template)

        text = unmarked(marked)
        name = dialect.template.name
        if ANSWER_START in marked:
            spans = marked_answers(marked, trace, conversation.in_loss, name)
            if has_unmarked_answer(trace, conversation.in_loss):
                left_out.add("the loss on what an answer holds outside {% generation %}")
        else:
            end = self._end_to_add(dialect, conversation.messages[-1])
            text += end
            trace.marked += end
            usual_gap = None if conversation.variables else dialect.after_question
            closers = self._closers_of(dialect)
            finder = AnswerFinder(trace, self._encoder.markers, closers, usual_gap, name)
            spans = finder.answers(text, conversation.in_loss)

        ids, loss_mask = self._ids_and_mask(text, spans)
        if not loss_mask.any():
            raise UnencodableText(f"{name} marks no token of the conversation as an answer")
        return Encoded(ids, loss_mask, left_out, text.count(ESCAPE))

    def _escaped(self, conversation: Conversation) -> Conversation:
        return replace(
            conversation,
            messages=self._encoder.escaped(conversation.messages),
            tools=self._encoder.escaped(conversation.tools),
            variables=self._encoder.escaped(conversation.variables),
        )

    def _ids_and_mask(self, text: str, spans: list[Span]) -> tuple[np.ndarray, np.ndarray]:
        offsets = [offset for span in spans for offset in span]
        ids, positions = self._encoder.encode(text, offsets)
        loss_mask = np.zeros(len(ids), bool)
        for start, end in zip(positions[::2], positions[1::2], strict=True):
            loss_mask[max(start, 1) : end] = True  # nothing predicts the first token
        return np.array(ids, np.int32), loss_mask

    @cached_property
    def _dialect_for_tools(self) -> Dialect:
        if not self._tool_template:
            return self._dialect
        template = Template(self._tool_template, f"{self.name} named tool_use")
        return Dialect(template, self._tokenizer.roles, TRIAL_TOOLS)

    # The tokens that end a turn

    def _end_to_add(self, dialect: Dialect, last: Message) -> str:
        """What a conversation lacks at its end, for the model to learn to stop there."""
        if last["role"] != "assistant":
            return ""
        if "tool_calls" in last:
            return self._missing_end(dialect.after_call)
        return self._missing_end(dialect.after_answer)

    def _missing_end(self, ending: Ending) -> str:
        """The text through the marker that ends an earlier answer, if the last one has no marker.

        GLM-4.5's answers end only with the next turn's role, such as <|user|>.
        """
        marker = self._encoder.markers.search(ending.when_earlier)
        if not marker or self._encoder.markers.search(ending.when_last):
            return ""
        written = common_length(ending.when_last, ending.when_earlier[: marker.start()])
        return ending.when_earlier[written : marker.end()]

    def _markers_when_last(self, ending: Ending) -> list[str]:
        return self._encoder.markers.findall(ending.when_last + self._missing_end(ending))

    def _last_closers(self, dialect: Dialect) -> list[str]:
        """The markers that end a conversation's last answer, be it a text or a call."""
        closers = self._markers_when_last(dialect.after_answer)[:1]
        after_call = self._markers_when_last(dialect.after_call)
        if not any(each in closers or self._is_stop(each) for each in after_call):
            closers += after_call[-1:]  # those before it only close the call's parts
        return closers

    def _closers_of(self, dialect: Dialect) -> set[str]:
        """Every marker that ends a turn of the assistant. gpt-oss has another for earlier ones."""
        if dialect not in self._closers:
            self._closers[dialect] = {
                *filter(self._is_stop, self._tokenizer.special_tokens),
                *self._last_closers(dialect),
                *self._encoder.markers.findall(dialect.after_answer.when_earlier)[:1],
            }
        return self._closers[dialect]

    def _is_stop(self, marker: str) -> bool:
        return self._tokenizer.special_tokens[marker] in self._tokenizer.stops


def _unread_keys(conversation: Conversation, template: Template) -> set[str]:
    """Describe the keys that nothing reads: the record's, and those the template never names."""
    keys = {key for message in conversation.messages for key in message} - _KNOWN_KEYS
    keys.update(conversation.variables)
    unread = [key for key in keys - template.words if not is_metadata(key)]
    return {f"the key {key[:40]!r}" for key in unread + conversation.unread_keys}
