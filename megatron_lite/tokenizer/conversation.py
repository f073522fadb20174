"""What a conversation must be, in the forms that datasets give it."""

from typing import Any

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


def is_answer(message: Message) -> bool:
    """As in OpenAI's files, a `weight` of 0 keeps a turn of the assistant out of the loss."""
    return message["role"] == "assistant" and message.get("weight") != 0


def _message(given: Message, name: str) -> Message:
    # A table gives every message every key, with null where it had none.
    message = {_SHAREGPT.get(key, key): x for key, x in given.items() if x is not None}
    role = _SHAREGPT_ROLES.get(str(message.get("role")), message.get("role"))
    if role not in ROLES:
        fault = "no role" if role is None else f"the unknown role {str(role)[:40]!r}"
        raise UnencodableText(f"{name} has {fault} (roles are {', '.join(ROLES)})")
    content = message.get("content", "" if message.get("tool_calls") else None)
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
        content = "".join(map(str, parts)) if all(isinstance(x, str) for x in parts) else None
    if not isinstance(content, str):
        raise UnencodableText(f'{name} has no text as its "content"')
    return message | {"role": role, "content": content}
