"""Checking conversations and bringing them into one form, from OpenAI's, ShareGPT's and TRL's."""

from collections.abc import Sequence
from typing import Any

from megatron_lite.limits import RECORD_DEPTH, is_too_deep, parse_json
from megatron_lite.tokenizer.base import UnencodableText

Message = dict[str, Any]  # "role", "content", and whatever else a chat template may read
_ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def messages_of(value: object) -> list[Message]:
    """Check a conversation, and return its messages, each with a known role and a text content."""
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise UnencodableText('a conversation is a list of objects with "role" and "content"')
    return [_normalized(message, f"message {number}") for number, message in enumerate(value, 1)]


def conversation_of(values: Sequence[Any]) -> tuple[Any, Any]:
    """The messages and the tools in a record's fields.

    The fields are either [messages, tools] or [prompt, completion, tools]. No turn of a prompt is
    in the loss.
    """
    if len(values) == 2:
        messages, tools = values
        return _parsed(messages), _parsed(tools)
    prompt, completion, tools = values
    messages = [message | {"weight": 0} for message in _as_messages(prompt, "user")]
    messages += _as_messages(completion, "assistant")
    return messages, _parsed(tools)


def is_answer(message: Message) -> bool:
    """Whether a message is in the loss: the assistant's, unless OpenAI's `weight` of it is 0."""
    return message["role"] == "assistant" and message.get("weight") != 0


def _as_messages(part: object, role: str) -> list[Message]:
    """The messages of a prompt or completion, which is a list of them or one text of `role`."""
    if isinstance(part, str):
        return [{"role": role, "content": part}]
    return messages_of(part)


def _parsed(value: object) -> Any:
    """A record's field, parsed if it is a string: a table's cell may hold a list as JSON."""
    if not isinstance(value, str):
        return value
    try:
        parsed = parse_json(value)
    except ValueError:
        raise UnencodableText(f"{value[:30]!r} is text, and not a list of objects") from None
    if is_too_deep(parsed):
        raise UnencodableText(f"the conversation is nested more than {RECORD_DEPTH} deep")
    return parsed


def _normalized(given: Message, name: str) -> Message:
    """One message with OpenAI's keys and roles, and with its content as one string."""
    # A table gives every message every key, with null where it had none.
    message = {
        _SHAREGPT_KEYS.get(key, key): value for key, value in given.items() if value is not None
    }
    role = str(message.get("role", "")).strip().lower()
    role = _SHAREGPT_ROLES.get(role, role)
    if role not in _ROLES:
        fault = f"the unknown role {role[:40]!r}" if role else "no role"
        raise UnencodableText(f"{name} has {fault} (roles are {', '.join(_ROLES)})")
    content = _text_of(message)
    if content is None:
        raise UnencodableText(f'{name} has no text as its "content"')
    return message | {"role": role, "content": content}


def _text_of(message: Message) -> str | None:
    """A message's content as one string, or None if it has none or holds more than text."""
    content = message.get("content")
    if isinstance(content, str):
        return content
    if content is None and message.get("tool_calls"):
        return ""
    if not isinstance(content, list):
        return None
    texts = []
    for part in content:
        text = part.get("text") if isinstance(part, dict) else part
        if not isinstance(text, str):
            return None
        texts.append(text)
    return "".join(texts)
