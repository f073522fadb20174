"""Reading the TOML file of `--config`, whose keys are flags.

Each entry is turned into the words of a command line, so that it meets the same checks.
"""

import os
import re
import sys
from pathlib import Path
from typing import Any

from megatron_lite.files import decode
from megatron_lite.limits import read_at_most
from megatron_lite.messages import UserError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def read_toml(path: Path) -> dict[str, Any]:
    """Parse a TOML file of limited size, in UTF-8 or as its byte-order mark says."""
    return tomllib.loads(decode(read_at_most(path)))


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
        raise UserError(f"{key} holds {word!r:.60}; give it only numbers or text")
    if word.startswith("~/"):
        return os.path.expanduser(word)
    return word
