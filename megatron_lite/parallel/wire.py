"""Python values as the bytes that ranks send each other.

They are JSON and never a pickle, whose reader would run any code that its sender chose.
"""

import json
from typing import Any


def encode(value: Any) -> bytes:
    """Takes None, booleans, numbers, strings, and lists, tuples and dicts of those.

    NaN and the infinities are numbers. A named tuple arrives as a plain one. Anything else is a
    TypeError.
    """
    return json.dumps(_tagged(value), separators=(",", ":")).encode()


def decode(content: bytes) -> Any:
    return json.loads(content, object_hook=_untagged)


def _tagged(value: Any) -> Any:
    """Plain JSON would turn a tuple into a list, and a dict's keys into strings."""
    if isinstance(value, list):
        return [_tagged(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": [_tagged(item) for item in value]}
    if isinstance(value, dict):
        return {"dict": [[_tagged(key), _tagged(item)] for key, item in value.items()]}
    return value


def _untagged(tagged: dict[str, Any]) -> Any:
    if "tuple" in tagged:
        return tuple(tagged["tuple"])
    return dict(tagged["dict"])
