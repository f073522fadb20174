"""Serialization of the Python values that ranks send each other.

The format is JSON and never a pickle, whose reader would run any code that its sender chose.
"""

import json
from typing import Any


def encode(value: Any) -> bytes:
    """Serialize None, booleans, numbers, strings, and lists, tuples and dicts of those.

    NaN and the infinities are numbers. A named tuple arrives as a plain one. Anything else is a
    TypeError.
    """
    return json.dumps(_tagged(value), separators=(",", ":")).encode()


def decode(content: bytes) -> Any:
    """Restore the value that `encode` serialized."""
    return json.loads(content, object_hook=_untagged)


def _tagged(value: Any) -> Any:
    """Wrap tuples and dicts in a tag, since JSON has no tuples and only strings as keys."""
    if isinstance(value, list):
        return [_tagged(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": [_tagged(item) for item in value]}
    if isinstance(value, dict):
        return {"dict": [[_tagged(key), _tagged(item)] for key, item in value.items()]}
    return value


def _untagged(tagged: dict[str, Any]) -> Any:
    """Restore the tuple or dict that `_tagged` wrapped."""
    if "tuple" in tagged:
        return tuple(tagged["tuple"])
    return dict(tagged["dict"])
