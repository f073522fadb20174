"""Reading the TOML file of `--config`, whose keys are flags.

Each entry is turned into the words of a command line, so that it meets the same checks.
"""

import glob
import os
import re
import sys
from dataclasses import Field
from typing import Any, get_args

from megatron_lite.arguments.flag import kind_of
from megatron_lite.arguments.values import FREE_TEXT
from megatron_lite.files import read_text, typed_words
from megatron_lite.messages import UserError, excerpt
from megatron_lite.storage import AnyPath

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# The fields of several values, each of which may have spaces.
_SPACED_VALUES = {*FREE_TEXT, "phase_data_path", "json_keys"}
_LARGEST_EXACT_FLOAT = 2**53


def read_toml(path: AnyPath) -> dict[str, Any]:
    """Parse a TOML file of limited size, in UTF-8 or as its byte-order mark says."""
    return tomllib.loads(read_text(path))


def as_declared(item: Field[Any], value: object) -> object:
    """Give a TOML value the shape of its flag, where a person typed it in another.

    That is `1e5` for a whole number, `"0.7 a 0.3 b"` for a list, and `[95, 5]` for "95,5".
    """
    kind = kind_of(item)
    if not get_args(kind):  # the flag takes one value
        if kind is str and isinstance(value, list) and set(map(type, value)) <= {int, float}:
            return ",".join(map(str, value))
        return _whole_if_exact(kind, value)

    element_kind = get_args(kind)[0]
    if isinstance(value, list):
        return [_whole_if_exact(element_kind, element) for element in value]
    has_several_words = isinstance(value, str) and len(value.split()) > 1
    if has_several_words and item.name not in _SPACED_VALUES and not _names_a_file(str(value)):
        return typed_words(str(value))
    return _whole_if_exact(element_kind, value)


def _names_a_file(text: str) -> bool:
    """Whether a text is one path, prefix or glob, whatever spaces it has."""
    if "\0" in text:
        return False
    path = os.path.expanduser(text)
    return any(map(os.path.exists, (path, f"{path}.idx"))) or any(glob.iglob(path, recursive=True))


def _whole_if_exact(kind: type, value: object) -> object:
    """A float such as 1e5 as an int, if its flag takes whole numbers."""
    if kind is not int or not isinstance(value, float):
        return value
    if value.is_integer() and abs(value) <= _LARGEST_EXACT_FLOAT:
        return int(value)
    return value


def words_of_entry(flag: str, value: object) -> list[str]:
    """The words that a shell would pass for one entry of a TOML file.

    A switch gives its flag whether it is true or false; the caller takes a false one back.
    """
    key = flag.removeprefix("--")
    if isinstance(value, bool):
        return [flag]
    if not isinstance(value, list):
        # With "=", even a value that begins with a dash is taken as a value.
        return [f"{flag}={_word_of(key, value)}"]

    words = [_word_of(key, element) for element in value]
    holds_a_flag = any(re.match(r"-\D", word) for word in words)
    if not words or holds_a_flag:
        raise UserError(f"the list of {key} is empty or holds a flag; give it its own values")
    return [flag, *words]


def _word_of(key: str, value: object) -> str:
    """One number or text as a shell's word, with a leading `~/` expanded as a shell would."""
    word = str(value)
    if isinstance(value, list | dict | bool) or "\0" in word:
        raise UserError(f"{key} holds {excerpt(word)}; give it only numbers or text")
    if word.startswith("~/"):
        return os.path.expanduser(word)
    return word
