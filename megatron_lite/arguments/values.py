"""Converting one word of the command line to a flag's value: a number, a text or a path."""

from argparse import ArgumentTypeError
from dataclasses import Field
from pathlib import Path
from typing import Any

from megatron_lite.arguments.flag import Flag, declaration_of
from megatron_lite.messages import UserError
from megatron_lite.storage import AnyPath, as_path
from megatron_lite.storage.paths import has_scheme

# The fields whose text stays just as it was typed. Any other text may name a file, so a URL in it
# loses its credentials.
FREE_TEXT = {
    "prompt",
    "system_prompt",
    "document_separator",
    "special_tokens",
    "tiktoken_special_tokens",
    "wandb_exp_name",
}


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
        return convert_path(word)
    if kind is str:
        for choice in declared.choices or ():
            if word.strip().casefold() == choice.casefold():
                return choice
        if item.name not in FREE_TEXT and has_scheme(word) and len(word.split()) == 1:
            return str(convert_path(word))
        return word
    return _convert_number(declared, kind, word)


def convert_path(word: str) -> AnyPath:
    """Convert a word to a path on this machine or in a store, as a `type` for argparse."""
    try:
        return as_path(word)
    except UserError as error:
        raise ArgumentTypeError(str(error)) from None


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
