"""Parsing a command line against flag declarations.

The rule: a flag works, or is named in one notice as having no effect, or is refused with the
reason. None is passed over in silence.
"""

import argparse
import difflib
import inspect
import os
import re
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, dataclass
from pathlib import Path
from typing import Any, NoReturn, get_args, get_origin

from megatron_lite.files import decode
from megatron_lite.flags.flag import REQUIRED, Flag, Section, build, flags_of, kind_of, names_of
from megatron_lite.limits import read_at_most
from megatron_lite.messages import UserError, log

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# What transformers' Trainer and nanoGPT call things, where the spelling would mislead.
OTHER_TOOLS = {
    "num-epochs": "--train-samples", "batch": "--micro-batch-size", "seq-len": "--seq-length",
    "epochs": "--train-samples", "num-train-epochs": "--train-samples", "steps": "--train-iters",
    "max-steps": "--train-iters", "max-iters": "--train-iters", "learning-rate": "--lr",
    "output-dir": "--save", "out-dir": "--save", "warmup-steps": "--lr-warmup-iters",
    "block-size": "--seq-length", "n-embd": "--hidden-size", "n-head": "--num-attention-heads",
    "gradient-accumulation-steps": "--global-batch-size", "grad-clip": "--clip-grad",
    "per-device-train-batch-size": "--micro-batch-size", "max-grad-norm": "--clip-grad",
}  # fmt: skip


@dataclass(frozen=True)
class ForeignFlag:
    """One of Megatron's flags that sets nothing here."""

    reason: str
    takes_values: bool
    refused: bool
    off_values: Sequence[str]  # at which even a refused flag asks for nothing that we lack


def foreign_flags(
    no_effect: Mapping[str, str], refused: Mapping[str, str]
) -> dict[str, ForeignFlag]:
    """Read tables of `reason: "--switch --takes-values= --is-off-at=0|none"`."""
    flags = {}
    for table in (no_effect, refused):
        for reason, entries in table.items():
            for entry in entries.split():
                name, equals, off = entry.partition("=")
                flags[name] = ForeignFlag(reason, bool(equals), table is refused, off.split("|"))
    return flags


def parse(
    argv: Sequence[str],
    description: str,
    sections: Sequence[type],
    foreign: Mapping[str, ForeignFlag] = types.MappingProxyType({}),
) -> dict[str, Any]:
    """The flags that were given, by field name; `config.flag.build` makes sections of them."""
    parser = _Parser(
        usage="%(prog)s [flags]",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument(
        "--config",
        action="append",
        type=Path,
        metavar="FILE",
        help="a TOML file whose keys are flags; later files and the command line override it",
    )
    known = ["--config", *foreign]
    for section in sections:
        group = parser.add_argument_group(title_of(section))
        for item in flags_of(section):
            group.add_argument(*names_of(item), dest=item.name, **_options(item))
            known += names_of(item)
    parser.working = [name for name in known if name not in foreign]
    for name, entry in foreign.items():
        arity: Any = {"nargs": "*"} if entry.takes_values else {"action": "store_true"}
        parser.add_argument(name, dest=name, help=argparse.SUPPRESS, **arity)

    # A script saved on Windows leaves a carriage return at the end of a word.
    typed = parser.read([word.rstrip("\r") for word in argv], known)
    given: dict[str, Any] = {}
    for path in typed.pop("config", []):
        try:
            given = parser.read_file(path, known[1:], given)
        except (UserError, ValueError) as error:
            raise UserError(f"--config {path}: {error}") from None
        except RecursionError:
            raise UserError(f"--config {path} nests too deeply; a value is one flat list") from None
    given = {name: value for name, value in (given | typed).items() if value is not None}
    _screen({name: given.pop(name) for name in list(given) if name in foreign}, foreign)
    return {name: tuple(v) if isinstance(v, list) else v for name, v in given.items()}


def section_from_keywords(section: type[Section], **keywords: Any) -> Section:
    """A section from Python's values, with the checks and messages of the command line."""
    words = []
    for name, value in keywords.items():
        values = value if isinstance(value, list | tuple) else [value]
        words += [] if value is None else [f"--{name.replace('_', '-')}", *map(str, values)]
    return build(section, parse(words, "", [section]))


def title_of(section: type) -> str:
    return (inspect.getdoc(section) or "").splitlines()[0].rstrip(".")


def help_of(item: Field[Any]) -> str:
    text = item.metadata["flag"].help
    if item.default is REQUIRED:
        return f"{text} (required)"
    # An empty default means "off" or "follows from other flags", which the help itself says.
    return f"{text} (default {item.default})" if item.default and item.type is not bool else text


class _Parser(argparse.ArgumentParser):
    working: list[str]  # the flags that set something here

    def nearest(self, name: str) -> str:
        name = name.replace("_", "-")[:99]
        if (ours := OTHER_TOOLS.get(name.lstrip("-"))) in self.working:
            return str(ours)
        return difflib.get_close_matches(name, self.working, n=1, cutoff=0)[0]

    def error(self, message: str) -> NoReturn:
        raise UserError(message.removeprefix("argument "))

    def read(self, words: list[str], known: list[str]) -> dict[str, Any]:
        namespace, unknown = self.parse_known_args(words)
        if unknown:
            raise UserError(_explain_unknown(unknown[0], words, known, self.nearest))
        return vars(namespace)

    def read_file(self, path: Path, known: list[str], given: dict[str, Any]) -> dict[str, Any]:
        flags = {name[2:].replace("_", "-"): name for name in known}
        for key, value in tomllib.loads(decode(read_at_most(path))).items():
            name = flags.get(key.replace("_", "-"))
            if isinstance(value, dict):
                raise UserError(f"[{key}] is a table; remove that line, and keep its keys")
            if name is None:
                nearest = self.nearest(f"--{key}")[2:]
                raise UserError(f"unknown key {key}; the nearest known key is {nearest}")
            found = self.read(_words_of(name, value), known)
            without = {field: old for field, old in given.items() if field not in found}
            given = without if value is False else given | found
        return given


def _words_of(name: str, value: Any) -> list[str]:
    """A key of a TOML file, as a shell would pass it."""
    if isinstance(value, bool):
        return [name]
    words = []
    for entry in value if isinstance(value, list) else [value]:
        word = str(entry)
        if isinstance(entry, list | dict | bool) or "\0" in word:
            raise UserError(f"{name[2:]} holds {word!r:.60}; give it only numbers or text")
        words.append(os.path.expanduser(word) if word.startswith("~/") else word)
    if not isinstance(value, list):
        return [f"{name}={words[0]}"]
    if not words or any(re.match(r"-\D", word) for word in words):
        raise UserError(f"the list of {name[2:]} is empty or holds a flag; give it its own values")
    return [name, *words]


def _options(item: Field[Any]) -> dict[str, Any]:
    declared, kind = item.metadata["flag"], kind_of(item)
    options: dict[str, Any] = {"help": help_of(item).replace("%", "%%")}
    if kind is bool:
        return options | {"action": "store_false" if item.default else "store_true"}
    if get_origin(kind) is tuple:
        options["nargs"] = "+" if ... in get_args(kind) else len(get_args(kind))
        kind = get_args(kind)[0]
    if not declared.choices:
        options["metavar"] = {int: "N", float: "X", str: "TEXT"}.get(kind, "PATH")
    return options | {"type": _converter(kind, declared), "choices": declared.choices}


def _converter(kind: Any, declared: Flag) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        for word, meaning in declared.off.items():
            if text == word or _is_among(text, [word]):
                return meaning
        if not text.strip(" \t\r"):
            raise argparse.ArgumentTypeError("the value is empty; is a shell variable unset?")
        if kind not in (int, float):
            return kind(os.path.expanduser(text) if kind is Path else text)
        try:
            value = kind(text)
        except ValueError:
            value = None
        if fault := declared.fault(value, kind):
            raise argparse.ArgumentTypeError(
                f"{text if fault.startswith('must') else repr(text):.60} {fault}"
            )
        return value

    return convert


def _explain_unknown(
    word: str, words: list[str], known: list[str], nearest: Callable[[str], str]
) -> str:
    if not word.strip():
        return "an argument is blank; is there a space after a line's closing backslash?"
    if not re.match(r"[-\u2010-\u2015]+[A-Za-z]", word):
        earlier = [other for other in words[: words.index(word)] if other in known]
        after = f" after {earlier[-1]}, which takes no such value" if earlier else ""
        return f"unexpected {word!r}{after}; remove it, or put its flag before it"
    name = word.partition("=")[0]
    return f"unknown flag {name}; the nearest known flag is {nearest(name)}"


def _screen(given: Mapping[str, Any], foreign: Mapping[str, ForeignFlag]) -> None:
    refusals = []
    for name, values in given.items():
        entry = foreign[name]
        words = values if entry.takes_values else []
        is_off = bool(words) and all(_is_among(word, entry.off_values) for word in words)
        if entry.refused and not is_off:
            remedy = (
                f"give {entry.off_values[0]} or remove it" if entry.off_values[0] else "remove it"
            )
            refusals.append(f"{' '.join([name, *words])} is refused: {entry.reason}; {remedy}")
    if refusals:
        raise UserError("\n       ".join(refusals))
    if given:
        log.warning("these flags have no effect here: %s", " ".join(given))


def _is_among(word: str, values: Sequence[str]) -> bool:
    try:
        return any(float(word) == float(value) for value in values)
    except ValueError:
        return bool(word) and word in values
