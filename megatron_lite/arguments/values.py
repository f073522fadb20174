"""Converting one word of the command line to a flag's value: a number, a text or a local path."""

import os
import re
from argparse import ArgumentTypeError
from dataclasses import Field
from pathlib import Path
from typing import Any

from megatron_lite.arguments.flag import Flag, declaration_of, names_of
from megatron_lite.messages import UserError

# The fields whose text may be a URL. Any other text may name a file, so a new flag refuses a URL
# unless it is listed here.
FREE_TEXT = {
    "prompt",
    "system_prompt",
    "document_separator",
    "special_tokens",
    "tiktoken_special_tokens",
    "wandb_exp_name",
}

# One slash is enough, as pathlib drops the second. fsspec chains its schemes with "::".
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(::[A-Za-z0-9+.-]+)*:/")


def convert_word(item: Field[Any], kind: type, word: str) -> Any:
    """Convert a word to a value of type `kind` for a flag, and check it against the declaration.

    argparse puts the flag's name before the message of an `ArgumentTypeError`.
    """
    declared = declaration_of(item)
    for off_word, value in declared.off.items():
        if is_same_value(word, off_word):
            return value
    if not word.strip(" \t\r"):
        raise ArgumentTypeError("the value is empty; is a shell variable unset?")
    if kind is Path:
        return local_path(names_of(item)[0], word)
    if kind is str:
        for choice in declared.choices or ():
            if word.strip().casefold() == choice.casefold():
                return choice
        if item.name not in FREE_TEXT:
            refuse_url(names_of(item)[0], word)
        return word
    return _convert_number(declared, kind, word)


def _convert_number(declared: Flag, kind: type, word: str) -> float:
    try:
        number = kind(word)
    except ValueError:
        raise ArgumentTypeError(f"{word!r:.60} {declared.fault(word, kind)}") from None
    fault = declared.fault(number, kind)
    if fault:
        raise ArgumentTypeError(f"{word:.60} {fault}")
    return number


def is_same_value(word: str, other: str) -> bool:
    """Whether two words are the same number, as 0 and 0.0 are, or else the same text."""
    try:
        return float(word) == float(other)
    except ValueError:
        return word == other


def refuse_url(flag: str, path: str) -> None:
    """Refuse a URL given as a path, which the filesystem would take for a folder such as `s3:`."""
    if _URL.match(path):
        raise UserError(
            f"{flag} {path} is a URL, and only local paths are read and written; copy or mount "
            "the files and give their path, or give something on the Hugging Face hub by its name"
        )


def local_path(flag: str, text: str) -> Path:
    """Convert a flag's value to a path on this machine, with `~` expanded. A URL is refused."""
    refuse_url(flag, text)
    return Path(os.path.expanduser(text))
