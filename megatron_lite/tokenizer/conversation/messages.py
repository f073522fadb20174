"""One message of a conversation, brought into OpenAI's keys and roles."""

import json
import re
from typing import Any

from megatron_lite.tokenizer.base import UnencodableText
from megatron_lite.tokenizer.conversation.keys import (
    TEXT_ALONE,
    is_metadata,
    refuse_unusable,
)
from megatron_lite.tokenizer.conversation.tools import read_calls
from megatron_lite.tokenizer.conversation.values import as_text, is_blank, take

# A "role" and a text as "content"; perhaps "tool_calls", REASONING, and keys that a template reads.
Message = dict[str, Any]

REASONING = "reasoning_content"
REASONING_KEYS = (REASONING, "reasoning", "thinking", "thought")

_ROLES = ("system", "developer", "user", "assistant", "tool")
_CALLING_ROLES = ("function_call", "tool_call")  # ShareGPT's, whose text is the call's JSON
_ROLE_ALIASES = {
    "human": "user",
    "prompter": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bard": "assistant",
    "bing": "assistant",
    "bot": "assistant",
    "ai": "assistant",
    "model": "assistant",
    "function": "tool",
    "function_response": "tool",
    "ipython": "tool",
    "observation": "tool",
    "tool_response": "tool",
}
_CONTENT_KEYS = ("content", "value", "text", "parts", "refusal")
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")

_OPENS_WITH_OBJECT = re.compile(r"\s*(\[\s*)?\{")
_NAMES_ROLE = re.compile(
    rf"""["'](role|from)["']\s*:\s*["']({"|".join([*_ROLES, *_ROLE_ALIASES])})["']""", re.IGNORECASE
)
_NAMES_CONTENT = re.compile(rf"""["']({"|".join(_CONTENT_KEYS)}|tool_calls)["']\s*:""")


def holds_messages(value: object) -> bool:
    """Whether a value is a list of messages or the text of one, as opposed to ordinary text."""
    if isinstance(value, list):
        return any(isinstance(item, dict) and item.keys() & {"role", "from"} for item in value)
    if not isinstance(value, str) or not _OPENS_WITH_OBJECT.match(value):
        return False
    return bool(_NAMES_ROLE.search(value) and _NAMES_CONTENT.search(value))


def read_message(given: dict[str, Any], name: str) -> Message:
    """Check a message, and return it in the one form. `name` is what an error calls it."""
    # A table gives every message every key, with null where it had none.
    others = {key: value for key, value in given.items() if value is not None}
    role = _take_role(others, name)
    content = take(others, _CONTENT_KEYS, name)
    calls = read_calls(take(others, ("tool_calls", "function_call"), name), name)
    if role in _CALLING_ROLES:
        role = "assistant"
        calls += read_calls(content, name)
        content = None
    if isinstance(content, list | dict):
        content, others["thinking part"] = _read_structure(content, role, name)
    reasoning = take(others, (*REASONING_KEYS, "thinking part"), name)
    refuse_unusable(others, name)

    if content is None and (calls or reasoning):
        content = ""
    message = {"role": role, "content": as_text(content)}
    if message["content"] is None:
        raise UnencodableText(f'{name} has no text as its "content"')
    if not is_blank(reasoning):
        if not isinstance(reasoning, str):
            raise UnencodableText(f"the reasoning of {name} is not text")
        others[REASONING] = reasoning
    if calls:
        others["tool_calls"] = calls
    return message | others


def _take_role(fields: dict[str, Any], name: str) -> str:
    """Remove a message's role from its fields, and return it under OpenAI's name for it."""
    for key in fields.keys() & {"role", "from"}:
        spelling = str(fields[key]).strip().lower()
        fields[key] = _ROLE_ALIASES.get(spelling, spelling)
    role: str | None = take(fields, ("role", "from"), name)
    if role is None or role not in (*_ROLES, *_CALLING_ROLES):
        fault = f"the unknown role {role[:40]!r}" if role else "no role"
        raise UnencodableText(f"{name} has {fault} (roles are {', '.join(_ROLES)})")
    return role


def _read_structure(content: list[Any] | dict[str, Any], role: str, name: str) -> tuple[str, str]:
    """The text and the reasoning in a content that is a list of parts, or a tool's JSON result."""
    parts = content if isinstance(content, list) else [content]
    are_parts = isinstance(content, list) and any(map(_is_typed_part, parts))
    if role == "tool" and not are_parts:
        return json.dumps(content, ensure_ascii=False, default=str), ""

    text = ""
    reasoning = ""
    for part in parts:
        if isinstance(part, str):
            text += part
        elif not isinstance(part, dict):
            raise UnencodableText(f"{name} has no text in a part of its content")
        elif part.get("type") in REASONING_KEYS:
            reasoning += _text_of_part(part, name)
        else:
            text += _text_of_part(part, name)
    return text, reasoning


def _is_typed_part(value: object) -> bool:
    return isinstance(value, dict) and value.get("type") in (*_TEXT_TYPES, "image", "image_url")


def _text_of_part(part: dict[str, Any], name: str) -> str:
    """The text of one part of a message's content. A part that holds anything more is refused."""
    others = {key: value for key, value in part.items() if value is not None}
    kind = others.pop("type", "text")
    if kind not in (*_TEXT_TYPES, *REASONING_KEYS):
        reason = f"{TEXT_ALONE}, and calls belong in 'tool_calls'"
        raise UnencodableText(f"{name} has no text in its part of the type {kind!r}: {reason}")
    text = as_text(take(others, (*_CONTENT_KEYS, *REASONING_KEYS), name))
    for key in others:
        if not is_metadata(key) and key not in ("cache_control", "signature", "closed"):
            raise UnencodableText(f"{name} has {key!r} in a part, where only text can be used")
    if text is None:
        raise UnencodableText(f"{name} has no text in a part of its content")
    return text
