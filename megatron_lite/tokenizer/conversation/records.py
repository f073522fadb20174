"""A whole record as a conversation: its turns, and the keys that stand beside them."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from megatron_lite.tokenizer.base import UnencodableText
from megatron_lite.tokenizer.conversation.keys import (
    PREFERENCES,
    is_metadata,
    refusal,
    refuse_unusable,
)
from megatron_lite.tokenizer.conversation.masks import MASK_KEYS, truth_of, turns_in_loss
from megatron_lite.tokenizer.conversation.messages import (
    REASONING,
    REASONING_KEYS,
    Message,
    holds_messages,
    read_message,
)
from megatron_lite.tokenizer.conversation.tools import Tool, calls_tools, read_tools
from megatron_lite.tokenizer.conversation.values import as_text, is_blank, objects, parsed, take

Fields = dict[str, Any]  # some of a record's values, by their keys

_RECORD = "the record"
_SYSTEM_KEYS = ("system", "system_prompt", "system_message", "system_instruction")
_TOOL_KEYS = ("tools", "functions", "chat_template_kwargs.tools")
_VARIABLE_KEYS = ("documents", "enable_thinking", "reasoning_effort")
_RESERVED_VARIABLES = ("messages", "add_generation_prompt", "continue_final_message")
# Keys that hold a turn or part of one. Many datasets repeat their conversation under them.
_TURN_KEYS = (
    *("messages", "conversation", "conversations", "prompt", "instruction", "input", "context"),
    *("question", "query", "completion", "response", "output", *REASONING_KEYS),
    *("tool_calls", "function_call"),
)


@dataclass(frozen=True)
class Conversation:
    """What a chat template is given, and which of the messages are the answers to learn."""

    messages: list[Message]
    in_loss: list[bool]  # for each message
    tools: list[Tool] = field(default_factory=list)
    variables: Fields = field(default_factory=dict)  # for the template, such as enable_thinking
    unread_keys: list[str] = field(default_factory=list)  # of the record, other than metadata


def read_conversation(
    chosen: Fields, beside: Fields, ignored: Collection[str] = ()
) -> Conversation:
    """Read a record as a conversation, or raise `UnencodableText` with the key at fault.

    Args:
        chosen: The values under `--json-keys`: the messages, or a prompt and its completion.
        beside: The record's other values.
        ignored: Keys of the record and of its messages that are left out unseen, in lower case.
    """
    if "rejected" in map(str.lower, chosen):
        raise UnencodableText(f"--json-keys names 'rejected': {PREFERENCES}")
    others = _filled(beside, ignored)
    labels = _take_labels(others)
    if len(chosen) == 1:
        prompt: list[Fields] = []
        completion = _turns_of_one_key(chosen, others, ignored)
    else:
        prompt, completion = _turns_of_pair(chosen, others)
    _refuse_unusable_keys(others)
    _spread_masks(others, prompt + completion)

    messages = []
    for number, turn in enumerate(prompt + completion, 1):
        kept = {key: value for key, value in turn.items() if key.lower() not in ignored}
        messages.append(read_message(kept, f"message {number}"))
    in_loss = [False] * len(prompt) + turns_in_loss(messages)[len(prompt) :]

    # As in LLaMA-Factory, the answers of Alpaca's history are learned too.
    history = _take_history(others)
    start = 1 if _opens_with_system(messages) else 0
    messages[start:start] = history
    in_loss[start:start] = turns_in_loss(history)
    system = _take_system(others, messages)
    messages = system + messages
    in_loss = [False] * len(system) + in_loss
    _require_question_and_answer(messages, in_loss)

    variables = _take_variables(others)
    tools = read_tools(take(others, _TOOL_KEYS, _RECORD))
    _take_repeated_turns(others, messages)
    unread_keys = labels + [key for key in others if not is_metadata(key)]
    return Conversation(messages, in_loss, tools, variables, unread_keys)


def texts_of(chosen: Fields) -> list[str]:
    """The content and the reasoning of each message under `--json-keys`, to train a tokenizer."""
    if len(chosen) == 1:
        turns = _turns_of_one_key(chosen, {}, ignored=())
    else:
        turns = [turn for key, value in chosen.items() for turn in _as_turns(value, "user", key)]
    messages = [read_message(turn, f"message {number}") for number, turn in enumerate(turns, 1)]
    return [each[key] for each in messages for key in (REASONING, "content") if key in each]


def _filled(fields: Fields, ignored: Collection[str]) -> Fields:
    """The fields that hold something and are not ignored, with their keys in lower case."""
    filled: Fields = {}
    for spelling, value in fields.items():
        key = spelling.strip().lower()
        is_input = key == "input" and isinstance(value, str) and value.strip()  # even "[]" is one
        if key in ignored or (is_blank(value) and not is_input):
            continue
        if filled.setdefault(key, value) != value and not is_metadata(key):
            raise refusal(_RECORD, key, "it stands twice, in another letter case")
    return filled


# The turns


def _turns_of_one_key(chosen: Fields, others: Fields, ignored: Collection[str]) -> list[Fields]:
    """The messages under a key. If it holds a whole record, its other keys join `others`."""
    ((key, value),) = chosen.items()
    value = parsed(value, repr(key))
    if isinstance(value, dict):
        inner = _filled(value, ignored)
        value = take(inner, ("messages", "conversations"), repr(key))
        others.update(inner)
    return [dict(turn) for turn in objects(value, repr(key))]


def _turns_of_pair(chosen: Fields, others: Fields) -> tuple[list[Fields], list[Fields]]:
    """The messages of a prompt and of its completion, each of which is a text or a list of them."""
    prompt_key, completion_key = chosen
    whole_prompt = _take_whole_prompt(chosen[prompt_key], others)
    if whole_prompt in ("", []):
        raise UnencodableText(f"the prompt under {prompt_key!r} is empty")
    prompt = _as_turns(whole_prompt, "user", prompt_key)
    if calls_tools(chosen[completion_key], others.get("tools")):
        completion = [{"role": "function_call", "content": chosen[completion_key]}]
    else:
        completion = _as_turns(chosen[completion_key], "assistant", completion_key)
    if completion[: len(prompt)] == prompt:  # some datasets' completions begin with their prompt
        completion = completion[len(prompt) :]

    if len(completion) == 1 and not holds_messages(chosen[completion_key]):
        for key in others.keys() & {*REASONING_KEYS, "tool_calls", "function_call"}:
            completion[0][key] = others.pop(key)
    return prompt, completion


def _as_turns(value: object, role: str, key: str) -> list[Fields]:
    if isinstance(value, list | dict) or holds_messages(value):
        return [dict(turn) for turn in objects(value, repr(key))]
    return [{"role": role, "content": value}]


def _take_whole_prompt(given: object, others: Fields) -> object:
    """A prompt's text between Alpaca's `instruction` and `input`, or before Dolly's `context`."""
    prompt = as_text(given)
    if prompt is None or holds_messages(prompt):
        return given
    instruction = _take_addition(others, "instruction", prompt)
    inputs = [_take_addition(others, key, prompt) for key in ("input", "context")]
    return "\n\n".join(text for text in [instruction, prompt, *inputs] if text.strip())


def _take_addition(others: Fields, key: str, prompt: str) -> str:
    """The text under `key`, or nothing if the prompt was made from it and so has it as lines."""
    text = as_text(others.get(key))
    if text is None:
        return ""
    del others[key]
    if f"\n{text.strip()}\n" in f"\n{prompt.strip()}\n":
        return ""
    return text


def _take_history(others: Fields) -> list[Message]:
    """The earlier turns under `history`: messages, or pairs of a question and its answer."""
    history = parsed(others.pop("history", []), "'history'")
    if not isinstance(history, list):
        raise refusal(_RECORD, "history", "it is not a list")
    turns = []
    for item in history:
        if isinstance(item, dict):
            turns.append(item)
        elif isinstance(item, list) and len(item) == 2:
            turns.append({"role": "user", "content": item[0]})
            turns.append({"role": "assistant", "content": item[1]})
        else:
            raise refusal(_RECORD, "history", "it holds neither messages nor pairs of texts")
    return [read_message(turn, "a turn of 'history'") for turn in turns]


def _take_system(others: Fields, messages: list[Message]) -> list[Message]:
    """The system prompt that stands beside the turns, unless they begin with it already."""
    content = take(others, _SYSTEM_KEYS, _RECORD)
    if content is None:
        return []
    system = read_message({"role": "system", "content": content}, "the 'system' prompt")
    if not _opens_with_system(messages):
        return [system]
    if messages[0]["content"].strip() != system["content"].strip():
        raise UnencodableText("the record has a 'system' prompt, and another as its first message")
    return []


def _opens_with_system(messages: list[Message]) -> bool:
    return bool(messages) and messages[0]["role"] in ("system", "developer")


def _require_question_and_answer(messages: list[Message], in_loss: list[bool]) -> None:
    """Refuse a conversation that would teach nothing, or to say nothing, or to answer nothing."""
    answers = [number for number in range(1, len(messages)) if in_loss[number]]
    empty = [number for number in answers if _is_empty(messages[number])]
    if len(empty) == len(answers):
        raise UnencodableText(
            "the conversation has no answer: no text of the role 'assistant' that a weight or a "
            "mask leaves in the loss"
        )
    if empty:
        raise UnencodableText(f"message {empty[0] + 1} is an empty answer")
    questions = [message for message in messages if message["role"] == "user"]
    if questions and all(map(_is_empty, questions)):
        raise UnencodableText("the prompt is empty: no message of the role 'user' has text")


def _is_empty(message: Message) -> bool:
    return not (message["content"].strip() or "tool_calls" in message or REASONING in message)


# The keys beside the turns


def _take_labels(others: Fields) -> list[str]:
    """Remove and name the keys that say whether a record has reasoning, and do not hold it."""
    switches = ("on", "off", "true", "false")
    labels = [key for key in REASONING_KEYS if str(others.get(key)).lower() in switches]
    for key in labels:
        del others[key]
    return labels


def _refuse_unusable_keys(others: Fields) -> None:
    refuse_unusable(others, _RECORD)
    if str(others.get("label")).lower() in ("true", "false"):  # TRL's unpaired preferences
        raise refusal(_RECORD, "label", PREFERENCES)


def _spread_masks(others: Fields, turns: list[Fields]) -> None:
    """Move a record's list of weights to its turns, and refuse a single one that is not 1."""
    for key in sorted(others.keys() & {*MASK_KEYS, "weights"}):
        value = others.pop(key)
        if str(value).lstrip().startswith("["):
            values = parsed(value, repr(key))
            if len(values) != len(turns) or any(turn.get(key) is not None for turn in turns):
                raise refusal(_RECORD, key, "it must have the one value for each message")
            for turn, each in zip(turns, values, strict=True):
                turn["weight" if key == "weights" else key] = each
        elif key == "mask" and str(value).lower() in ("user", "human"):
            pass  # NeMo names the role that has no loss
        elif key in ("mask", "masked") or not truth_of(value):
            raise refusal(_RECORD, key, f"it is {value!r:.40}, and all conversations count alike")


def _take_variables(others: Fields) -> Fields:
    """The variables that a record gives its template, in TRL's `chat_template_kwargs` or bare."""
    name = "chat_template_kwargs"
    given = parsed(others.pop(name, {}), repr(name))
    if not isinstance(given, dict):
        raise refusal(_RECORD, name, "it is not an object")
    variables = {key: value for key, value in given.items() if value is not None}
    for key in _RESERVED_VARIABLES:
        if variables.pop(key, None):
            raise refusal(_RECORD, name, f"its {key!r} is not a record's to set")
    if "tools" in variables:
        others[f"{name}.tools"] = variables.pop("tools")

    for key in _VARIABLE_KEYS:
        if key not in others:
            continue
        value = others.pop(key)
        if key == "documents":
            value = objects(value, "'documents'")
        elif truth_of(value) is not None:  # a table's cell has it as text
            value = truth_of(value)
        if variables.setdefault(key, value) != value:
            raise refusal(_RECORD, key, f"{name} gives it another value")
    return variables


def _take_repeated_turns(others: Fields, messages: list[Message]) -> None:
    """Pass over the keys that repeat the conversation, and refuse one that would add to it."""
    keys = [key for key in _TURN_KEYS if key in others]
    if not keys:
        return
    said = _letters_of("".join(each.get(REASONING, "") + each["content"] for each in messages))
    for key in keys:
        value = others.pop(key)
        texts = [str(value)]
        if holds_messages(value):
            texts = [read_message(turn, repr(key))["content"] for turn in objects(value, repr(key))]
        if not all(_letters_of(text) in said for text in texts):
            raise refusal(_RECORD, key, "its text is not in the turns that --json-keys names")


def _letters_of(text: str) -> str:
    """A text without its spacing and letter case, which datasets tidy in one of its copies."""
    return "".join(text.casefold().split())
