"""Messages for a word that the parser does not know: what went wrong, and the flag likely meant."""

import difflib
import re
from collections.abc import Sequence

# What transformers' Trainer and nanoGPT call our flags, where the nearest spelling would mislead.
NAMES_IN_OTHER_TOOLS = {
    "batch": "--micro-batch-size",
    "block-size": "--seq-length",
    "epochs": "--train-epochs",
    "grad-clip": "--clip-grad",
    "gradient-accumulation-steps": "--global-batch-size",
    "learning-rate": "--lr",
    "max-grad-norm": "--clip-grad",
    "max-iters": "--train-iters",
    "n-embd": "--hidden-size",
    "n-head": "--num-attention-heads",
    "num-epochs": "--train-epochs",
    "num-train-epochs": "--train-epochs",
    "out-dir": "--save",
    "output-dir": "--save",
    "per-device-train-batch-size": "--micro-batch-size",
    "seq-len": "--seq-length",
    "steps": "--train-iters",
    "warmup-steps": "--lr-warmup-iters",
}

# A command that was copied from a typeset page may have Unicode dashes in place of hyphens.
_LOOKS_LIKE_A_FLAG = re.compile(r"[-\u2010-\u2015]+[A-Za-z]")

# The time that difflib takes grows with the length of the word.
_LONGEST_COMPARED = 99


def explain_unknown(
    word: str, words: Sequence[str], own_flags: Sequence[str], known_flags: Sequence[str]
) -> str:
    """The error message for `word`, which the parser could not place in the command line `words`.

    `known_flags` are all that the parser accepts. Only `own_flags`, which set something, are
    suggested.
    """
    if not word.strip():
        return "an argument is blank; is there a space after a line's closing backslash?"
    if _LOOKS_LIKE_A_FLAG.match(word):
        name = word.partition("=")[0]
        return f"unknown flag {name}; the nearest known flag is {nearest_flag(name, own_flags)}"

    words_before = words[: words.index(word)]
    flags_before = [other for other in words_before if other in known_flags]
    place = ""
    if flags_before:
        place = f" after {flags_before[-1]}, which takes no such value"
    return f"unexpected {word!r}{place}; remove it, or put its flag before it"


def nearest_flag(typed: str, flags: Sequence[str]) -> str:
    """The one of `flags` that a user who typed an unknown flag most likely meant."""
    typed = typed.replace("_", "-")[:_LONGEST_COMPARED]
    translation = NAMES_IN_OTHER_TOOLS.get(typed.lstrip("-"))
    if translation and translation in flags:
        return translation
    return difflib.get_close_matches(typed, flags, n=1, cutoff=0)[0]
