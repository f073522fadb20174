"""Giving a template each message in the form that it reads, which short trials of it show.

Templates differ in whether a call's arguments are an object or text, in where they look for
reasoning, in whether they know the role `developer`, and in the tokens that end a turn.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from megatron_lite.tokenizer.base import UnencodableText
from megatron_lite.tokenizer.conversation import Conversation, Message
from megatron_lite.tokenizer.conversation.messages import REASONING
from megatron_lite.tokenizer.conversation.tools import Call, Tool
from megatron_lite.tokenizer.conversation.values import parsed
from megatron_lite.tokenizer.template import Template, unmarked

_THINK_END = "</think>"
# With this lone surrogate inside it, a template does not see the end of the reasoning.
_HIDDEN = "\ud803"

# The makings of the trials.
QUESTION = {"role": "user", "content": "Ping?"}
ANSWER = {"role": "assistant", "content": "Pong!"}
_THOUGHT = "Hmm..."
_REASONED_ANSWER = ANSWER | {REASONING: _THOUGHT}
_CALL_ID = "a1b2c3d4e"  # Mistral's templates insist on nine characters
_RESULT = {"role": "tool", "content": "Peng.", "tool_call_id": _CALL_ID}
_ARGUMENTS = {"sound": "Pang"}
_PARAMETERS = {"type": "object", "properties": {"sound": {"type": "string", "description": "Any."}}}
_FUNCTION = {"name": "echo", "description": "Echo.", "parameters": _PARAMETERS}
TRIAL_TOOLS = [{"type": "function", "function": _FUNCTION}]


class _CallForm(NamedTuple):
    """A form in which a template writes a call, and what it wrote for the trial."""

    has_text_arguments: bool  # JSON, in place of an object
    has_null_content: bool  # in place of an empty one
    trial: str


class Ending(NamedTuple):
    """What a template writes after an answer's own text."""

    when_last: str  # up to the end of the conversation
    when_earlier: str  # up to the text of the next message


class Dialect:
    """A chat template, with what trials have shown of the messages that it can write."""

    def __init__(
        self, template: Template, roles: Mapping[str, str], trial_tools: list[Tool] | None = None
    ) -> None:
        self.template = template
        self._roles = roles
        self._trial_tools = trial_tools

    def adapted(self, conversation: Conversation) -> Conversation:
        """The conversation with its system prompt and its calls as the template reads them."""
        messages = []
        for number, message in enumerate(conversation.messages, 1):
            if message["role"] == "developer" and not self._knows_developer:
                message = message | {"role": "system"}
            if "tool_calls" in message:
                calls = [self._adapted_call(call, number) for call in message["tool_calls"]]
                message = message | {"tool_calls": calls}
            messages.append(message)
        if messages[0]["role"] == "system" and self._after_moved_system:
            messages = _with_system_in_last_question(messages, self._after_moved_system)
        return replace(conversation, messages=messages)

    def render(
        self,
        messages: list[Message],
        variables: Mapping[str, object],
        add_generation_prompt: bool = False,
    ) -> str:
        """Run the template as transformers does, with each reasoning where it is read from."""
        given = []
        for number, message in enumerate(messages, 1):
            is_last = number == len(messages) and not add_generation_prompt
            if REASONING in message and (is_last or not self._cuts_last_reasoning):
                message = self._with_reasoning(message)
            if is_last and message["role"] == "assistant":
                message = self._keeping_reasoning(message)
            given.append(self._with_null_content(message))
        return self._render(given, variables, add_generation_prompt)

    def trial(self, *messages: Message) -> str:
        """What the template writes for a made-up conversation. Empty if it rejects that."""
        try:
            return unmarked(self._render(list(messages), {"tools": self._trial_tools}))
        except UnencodableText:
            return ""

    def _render(
        self,
        messages: list[Message],
        variables: Mapping[str, object],
        add_generation_prompt: bool = False,
    ) -> str:
        defaults = {"tools": None, "documents": None, **self._roles}
        own = {"messages": messages, "add_generation_prompt": add_generation_prompt}
        return self.template.render({**defaults, **variables, **own}).replace(_HIDDEN, "")

    @cached_property
    def after_question(self) -> str | None:
        """What a prompt has after its question, unless a variable changes it. None if unknown."""
        try:
            prompt = self._render(
                [QUESTION], {"tools": self._trial_tools}, add_generation_prompt=True
            )
        except UnencodableText:
            return None
        return prompt.partition(QUESTION["content"])[2] or None

    @cached_property
    def after_answer(self) -> Ending:
        """What the template writes after an answer of text."""
        last = self.trial(QUESTION, ANSWER)
        earlier = self.trial(QUESTION, ANSWER, QUESTION, ANSWER)
        return Ending(
            last.partition(ANSWER["content"])[2],
            earlier.partition(ANSWER["content"])[2].partition(QUESTION["content"])[0],
        )

    @cached_property
    def after_call(self) -> Ending:
        """What the template writes after the arguments of a call."""
        form = self._call_form
        arguments = json.dumps(_ARGUMENTS) if form.has_text_arguments else _ARGUMENTS
        earlier = self.trial(QUESTION, self._with_null_content(_calling(arguments, "")), _RESULT)
        return Ending(
            form.trial.partition(_ARGUMENTS["sound"])[2],
            earlier.partition(_ARGUMENTS["sound"])[2].partition(_RESULT["content"])[0],
        )

    # Roles and calls

    @cached_property
    def _knows_developer(self) -> bool:
        return _THOUGHT in self.trial({"role": "developer", "content": _THOUGHT}, QUESTION, ANSWER)

    @cached_property
    def _after_moved_system(self) -> str:
        """What joins the system prompt to the last question, if only an unanswered one gets it.

        Mistral's older templates do that, and so lose the system prompt of a whole conversation.
        """
        system = {"role": "system", "content": _THOUGHT}
        if _THOUGHT in self.trial(system, QUESTION, ANSWER):
            return ""
        after_system = self.trial(system, QUESTION).partition(_THOUGHT)[2]
        between = after_system.partition(QUESTION["content"])[0]
        return between if between.isspace() else ""

    @cached_property
    def _call_form(self) -> _CallForm:
        """The first form of a call that the template writes. DeepSeek's need the later ones."""
        for has_null_content in (False, True):
            for arguments in (_ARGUMENTS, json.dumps(_ARGUMENTS)):
                trial = self.trial(QUESTION, _calling(arguments, None if has_null_content else ""))
                if _ARGUMENTS["sound"] in trial:
                    return _CallForm(isinstance(arguments, str), has_null_content, trial)
        return _CallForm(has_text_arguments=False, has_null_content=False, trial="")

    def _with_null_content(self, message: Message) -> Message:
        if "tool_calls" in message and not message["content"] and self._call_form.has_null_content:
            return message | {"content": None}
        return message

    def _adapted_call(self, call: Call, number: int) -> Call:
        """A call whose arguments are an object, unless the template would not write it as JSON."""
        arguments = call["function"]["arguments"]
        takes_only_text = self._call_form.has_text_arguments
        if isinstance(arguments, str):
            name = f"the arguments of message {number}"
            as_object = parsed(arguments, name)
            if not isinstance(as_object, dict):
                raise UnencodableText(f"{name} are not an object")
            if not takes_only_text and repr(_ARGUMENTS) not in self._call_form.trial:
                arguments = as_object
        elif takes_only_text:
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        return call | {"function": call["function"] | {"arguments": arguments}}

    # Reasoning

    @cached_property
    def _with_reasoning(self) -> Callable[[Message], Message]:
        """The function that moves a message's reasoning to where the template writes it from."""
        places = [_under_usual_keys, _under_short_key, _as_part]
        if _THINK_END in self.template.source:
            places.append(_within_content)
        for place in places:
            trial = self.trial(QUESTION, self._keeping_reasoning(place(_REASONED_ANSWER)))
            is_printed_as_python = repr(_THOUGHT) in trial
            if _THOUGHT in trial and ANSWER["content"] in trial and not is_printed_as_python:
                return place
        return _under_usual_keys

    def _keeping_reasoning(self, answer: Message) -> Message:
        """The last answer, in a form from which the template does not cut the reasoning."""
        if _THINK_END in answer["content"] and self._cuts_last_reasoning:
            return _with_hidden_end(answer)
        return answer

    @cached_property
    def _cuts_last_reasoning(self) -> bool:
        """Whether the template cuts the reasoning even of the last answer, as DeepSeek-R1's does.

        It is false for one that ends the reasoning itself, beside which our end would be wrong.
        """
        answer = _within_content(_REASONED_ANSWER)
        reads_keys = _THOUGHT in self.trial(QUESTION, _under_usual_keys(_REASONED_ANSWER))
        if reads_keys or _THOUGHT in self.trial(QUESTION, answer):
            return False
        return self.trial(QUESTION, _with_hidden_end(answer)).count(_THINK_END) == 1


def _calling(arguments: object, content: str | None) -> Message:
    function = {"name": _FUNCTION["name"], "arguments": arguments}
    call = {"id": _CALL_ID, "type": "function", "function": function}
    return {"role": "assistant", "content": content, "tool_calls": [call]}


def _with_system_in_last_question(messages: list[Message], separator: str) -> list[Message]:
    """The messages with the text of the first, which is left empty, before the user's last."""
    questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not questions or questions[-1] == len(messages) - 1:
        return messages
    system = messages[0]
    question = messages[questions[-1]]
    moved = messages.copy()
    moved[0] = system | {"content": ""}
    moved[questions[-1]] = question | {
        "content": system["content"] + separator + question["content"]
    }
    return moved


def _under_usual_keys(message: Message) -> Message:
    """Qwen's templates read `reasoning_content`, and gpt-oss's reads `thinking`."""
    return message | {"thinking": message[REASONING]}


def _under_short_key(message: Message) -> Message:
    return message | {"reasoning": message[REASONING], "thought": message[REASONING]}


def _as_part(message: Message) -> Message:
    """Mistral's templates read reasoning as a part of the content."""
    thinking = {"type": "thinking", "thinking": message[REASONING]}
    return message | {"content": [thinking, {"type": "text", "text": message["content"]}]}


def _within_content(message: Message) -> Message:
    """DeepSeek-R1 writes its reasoning at the start of its answer."""
    others = {key: value for key, value in message.items() if key != REASONING}
    reasoning = message[REASONING].strip("\n")
    return others | {"content": f"<think>\n{reasoning}\n{_THINK_END}\n\n{message['content']}"}


def _with_hidden_end(message: Message) -> Message:
    return message | {"content": message["content"].replace(_THINK_END, f"<{_HIDDEN}/think>")}
