"""The values of a record as files really hold them: blank, under several names, or as text."""

import ast
import json
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from megatron_lite.limits import RECORD_DEPTH, is_too_deep, parse_json
from megatron_lite.tokenizer.base import UnencodableText

# One of Python's string literals, or else the white space between two dicts.
_STRING_OR_GAP = re.compile(
    r"""(?P<string>'[^'\\]*(?:\\.[^'\\]*)*'?|"[^"\\]*(?:\\.[^"\\]*)*"?)|(?<=\})\s+(?=\{)"""
)


def is_blank(value: object) -> bool:
    """Whether a value says nothing, as an empty cell or a table's padding does."""
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}")
    if isinstance(value, list | dict):
        return not value
    if isinstance(value, float):
        return math.isnan(value)  # pandas' missing value
    return value is None


def as_text(value: object) -> str | None:
    """A text, or a number as it is written. Returns None for anything else."""
    if isinstance(value, str):
        return value
    if type(value) in (int, float) and not is_blank(value):
        return str(value)
    return None


def take(fields: dict[str, Any], names: Sequence[str], owner: str) -> Any:
    """Remove and return the one value that may stand under any of `names`, or None.

    Two names with different values are refused, since one of them would be lost.
    """
    found = {name: fields.pop(name) for name in names if name in fields}
    if len(found) > 1:
        found = {name: value for name, value in found.items() if not is_blank(value)} or found
    if not found:
        return None
    first, *others = found
    for other in others:
        if found[other] != found[first]:
            raise UnencodableText(f"{owner} has both {first!r} and {other!r}, and they differ")
    return found[first]


def parsed(value: object, name: str) -> Any:
    """A value that should be a list or an object, parsed if it is text, as in a table's cell."""
    if not isinstance(value, str):
        return value
    try:
        content = parse_json(value)
    except ValueError as error:
        content = _python_literal(value)
        if content is None:
            fault = f"{value[:30]!r} is text, and not the JSON of a list or an object ({error})"
            raise UnencodableText(f"in {name}, {fault}") from None
    if is_too_deep(content):
        raise UnencodableText(f"{name} is nested more than {RECORD_DEPTH} deep")
    return content


def objects(value: object, name: str) -> list[dict[str, Any]]:
    """A list of objects, from such a list or a single object, in which any may be JSON text."""
    content = parsed(value, name)
    if content is None:
        return []
    if not isinstance(content, list):
        content = [content]
    items = []
    for item in content:
        if isinstance(item, str) and item.lstrip().startswith("{"):
            item = parsed(item, name)
        if not isinstance(item, dict):
            raise UnencodableText(f"{name} is not a list of objects")
        items.append(item)
    return items


def without_nulls(value: Any, but: Sequence[str] = ()) -> Any:
    """A copy of a JSON value whose objects lack their keys of the value null, `but` for some."""
    if isinstance(value, list):
        return [without_nulls(item, but) for item in value]
    if not isinstance(value, Mapping):
        return value
    return {
        key: without_nulls(item, but)
        for key, item in value.items()
        if item is not None or key in but
    }


def _python_literal(text: str) -> Any:
    """Read a list or a dict as pandas writes it into a cell, or return None. No code is run."""
    if not text.lstrip().startswith(("[", "{")):
        return None
    # A column that came from Parquet holds NumPy arrays, whose items have no commas between them.
    text = _STRING_OR_GAP.sub(lambda match: match["string"] or ", ", text.strip())
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # Python never writes an unknown escape
            return json.loads(json.dumps(ast.literal_eval(text)))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
