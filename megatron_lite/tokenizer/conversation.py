"""What a conversation must be, in the forms that datasets give it."""

from collections.abc import Sequence
from typing import Any

from megatron_lite.limits import RECORD_DEPTH, is_too_deep, parse_json
from megatron_lite.tokenizer.base import UnencodableText

Message = dict[str, Any]
ROLES = "system", "developer", "user", "assistant", "tool"
_SHAREGPT = {"from": "role", "value": "content"}
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def messages_of(value: Any) -> list[Message]:
    """Each with a known `role`, and with text as its `content`."""
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise UnencodableText('a conversation is a list of objects with "role" and "content"')
    return [_message(each, f"message {number}") for number, each in enumerate(value, 1)]


def conversation_of(values: Sequence[Any]) -> tuple[Any, Any]:
    """The messages and tools of a record: from [messages, tools] or [prompt, completion, tools]."""
    *parts, tools = values
    if len(parts) == 1:
        return _parsed(parts[0]), _parsed(tools)
    prompt, completion = (
        [{"role": role, "content": part}] if isinstance(part, str) else messages_of(part)
        for role, part in zip(("user", "assistant"), parts, strict=True)
    )
    return [*(each | {"weight": 0} for each in prompt), *completion], _parsed(tools)


def _parsed(value: Any) -> Any:
    """A table's cell may hold a list as JSON."""
    try:
        parsed = parse_json(value) if isinstance(value, str) else value
    except ValueError:
        raise UnencodableText(f"{value[:30]!r} is text, and not a list of objects") from None
    if parsed is not value and is_too_deep(parsed):
        raise UnencodableText(f"the conversation is nested more than {RECORD_DEPTH} deep")
    return parsed


def is_answer(message: Message) -> bool:
    """As in OpenAI's files, a `weight` of 0 keeps a turn of the assistant out of the loss."""
    return message["role"] == "assistant" and message.get("weight") != 0


def _message(given: Message, name: str) -> Message:
    # A table gives every message every key, with null where it had none.
    message = {_SHAREGPT.get(key, key): x for key, x in given.items() if x is not None}
    role = str(message.get("role", "")).strip().lower()
    if (role := _SHAREGPT_ROLES.get(role, role)) not in ROLES:
        fault = f"the unknown role {role[:40]!r}" if role else "no role"
        raise UnencodableText(f"{name} has {fault} (roles are {', '.join(ROLES)})")
    content = message.get("content", "" if message.get("tool_calls") else None)
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
        content = "".join(map(str, parts)) if all(isinstance(x, str) for x in parts) else None
    if not isinstance(content, str):
        raise UnencodableText(f'{name} has no text as its "content"')
    return message | {"role": role, "content": content}
