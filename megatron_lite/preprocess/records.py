"""What a record must be, in any format: text under each key, of a bounded size."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from megatron_lite.messages import UserError

_KINDS = {type(None): "null", float: "a number", int: "a number", dict: "an object", str: "text"}


class Bad(NamedTuple):
    """A record that --skip-bad-lines may leave out."""

    reason: str


def texts_of(record: Any, keys: Sequence[str], sft: bool = False) -> list[Any] | Bad:
    """With `sft`, a value may also be a list of messages, and the record's tools follow."""
    if isinstance(record, Bad):
        return record
    if not isinstance(record, dict):
        return Bad(f"the record is {_kind(record)}, not an object with the key {keys[0]!r}")
    texts = [_value_at(record, key) for key in keys]
    for key, text in zip(keys, texts, strict=True):
        if not isinstance(text, str | list if sft else str):
            fault = "is missing" if text is ... else f"is {_kind(text)}, not text"
            fault += "; for messages, give --sft" * isinstance(text, list)
            return Bad(f"{key!r} {fault} ({keys_found(list(_paths_in(record)))})")
    return [*texts, record.get("tools") or None] if sft else texts


def _value_at(value: Any, key: str) -> Any:
    """Dots lead into objects and lists, unless a key has them in its own name."""
    if isinstance(value, dict) and key in value:
        return value[key]
    if isinstance(value, list):
        return _value_at({str(number): each for number, each in enumerate(value)}, key)
    first, dot, rest = key.partition(".")
    is_nested = dot and isinstance(value, dict) and first in value
    return _value_at(value[first], rest) if is_nested else ...


def _paths_in(record: dict[str, Any]) -> Iterator[str]:
    for key, value in record.items():
        is_nested = isinstance(value, dict) and value
        yield from (f"{key}.{path}" for path in _paths_in(value)) if is_nested else [key]


def keys_found(keys: Sequence[str]) -> str:
    names = ", ".join(repr(key[:40]) for key in keys[:20])
    return f"keys found: {names or 'none'}; --json-keys chooses among them"


def bad_bytes(encoding: str) -> Bad:
    if encoding.startswith("utf-8"):
        return Bad(f"the bytes are not {encoding} (give the file's --encoding, such as cp1252)")
    return Bad(f"the bytes are not {encoding} (one --encoding serves all files; save them alike)")


def too_long(name: str, place: int, limit: int, unit: str = "line") -> UserError:
    return UserError(
        f"{name}, {unit} {place}: the record is longer than {limit:,} characters; "
        "raise --max-record-mb, or cut it up (for plain text, with --text-document)"
    )


def _kind(value: Any) -> str:
    return _KINDS.get(type(value), f"a {type(value).__name__}")
