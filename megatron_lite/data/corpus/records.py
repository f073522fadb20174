"""The records that every corpus format yields, and how `--json-keys` selects their texts.

A record is one JSON value, table row or plain-text document. It comes with its place, which is the
number of the line or row where it starts.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from megatron_lite.messages import UserError
from megatron_lite.tokenizer.conversation import holds_messages

# (place, record) pairs. A record is any JSON value, though normally a dict, or a `BadRecord`.
Records = Iterator[tuple[int, Any]]

_MISSING = object()  # None will not do, since it is JSON's null
# The usual keys of pretraining, where a document may be any text, such as a JSON file of messages.
_DOCUMENT_KEYS = ("text", "content")
_TYPE_NAMES = {
    type(None): "null",
    float: "a number",
    int: "a number",
    dict: "an object",
    str: "text",
}


class BadRecord(NamedTuple):
    """Stands in for a broken record, which `--skip-bad-lines` may leave out."""

    reason: str


def describe_keys(keys: Sequence[str]) -> str:
    """Advice for an error message, which lists the keys or columns that the corpus does have."""
    names = ", ".join(repr(key[:40]) for key in keys[:20])
    return f"keys found: {names or 'none'}; --json-keys chooses among them"


def too_long_error(name: str, place: int, limit: int, unit: str = "line") -> UserError:
    """The error for a record that is longer than `--max-record-mb` allows."""
    return UserError(
        f"{name}, {unit} {place}: the record is longer than {limit:,} characters; "
        "raise --max-record-mb, or cut it up (for plain text, with --text-document)"
    )


def select_texts(record: Any, keys: Sequence[str], sft: bool = False) -> list[Any] | BadRecord:
    """Return a record's text under each of `keys`, or a `BadRecord` if one is not text.

    With `sft` the result is two dicts instead: the values under `keys`, and all the others.
    """
    if isinstance(record, BadRecord):
        return record
    if not isinstance(record, dict):
        found = _type_name(record)
        return BadRecord(f"the record is {found}, not an object with the key {keys[0]!r}")
    if sft:
        return _select_fields(record, keys)

    texts = []
    for key in keys:
        value = _look_up(record, key)
        if not isinstance(value, str) or _is_conversation(key, value):
            return _not_text(record, key, value)
        texts.append(value)
    return texts


def has_conversation(record: Any, keys: Sequence[str]) -> bool:
    """Whether a record has messages under one of `keys`, as a list or as the text of one."""
    return any(_is_conversation(key, _look_up(record, key)) for key in keys)


def _is_conversation(key: str, value: object) -> bool:
    return key not in _DOCUMENT_KEYS and holds_messages(value)


def _select_fields(record: dict[str, Any], keys: Sequence[str]) -> list[Any] | BadRecord:
    """The values under `keys`, and those beside them, as `data.system` is beside `data.turns`."""
    chosen = {key: _look_up(record, key) for key in keys}
    for key, value in chosen.items():
        if value is _MISSING or value is None:
            return _not_text(record, key, value)

    on_the_way = {name for key in keys for name in (key, *key.split("."))}
    beside = {}
    for key in keys:
        names = key.split(".")
        inner = [_look_up(record, ".".join(names[:depth])) for depth in range(1, len(names))]
        for container in [record, *inner]:
            if isinstance(container, dict):
                beside.update(container)
    return [chosen, {name: value for name, value in beside.items() if name not in on_the_way}]


def _not_text(record: dict[str, Any], key: str, value: object) -> BadRecord:
    """Explain that the value under `key` is missing or is not text."""
    if value is _MISSING:
        fault = "is missing"
    elif isinstance(value, list):
        fault = "is a list, not text; for messages, give --sft"
    elif isinstance(value, str):
        fault = "is a conversation in JSON, not plain text; for messages, give --sft"
    else:
        fault = f"is {_type_name(value)}, not text"
    return BadRecord(f"{key!r} {fault} ({describe_keys(list(_dotted_keys(record)))})")


def _look_up(container: object, key: str) -> object:
    """The value under a dotted key such as `turns.0.text`, or `_MISSING`.

    A dot leads into an object or a list, unless a key has the dot in its own name.
    """
    if isinstance(container, list):
        container = {str(index): item for index, item in enumerate(container)}
    if not isinstance(container, dict):
        return _MISSING
    if key in container:
        return container[key]
    outer, dot, inner = key.partition(".")
    if dot and outer in container:
        return _look_up(container[outer], inner)
    return _MISSING


def _dotted_keys(record: dict[str, Any]) -> Iterator[str]:
    """Every key of a record, with those of nested objects written as in `meta.text`."""
    for key, value in record.items():
        if isinstance(value, dict) and value:
            for inner in _dotted_keys(value):
                yield f"{key}.{inner}"
        else:
            yield key


def _type_name(value: object) -> str:
    return _TYPE_NAMES.get(type(value), f"a {type(value).__name__}")
