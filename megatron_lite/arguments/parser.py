"""Parsing a command line against flag declarations.

The rule: a flag works, or is named in one notice as having no effect, or is refused with the
reason. None is passed over in silence.
"""

import argparse
import difflib
import inspect
import numbers
import os
import re
import sys
import types
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import Field, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, get_args, get_origin

from megatron_lite.arguments.flag import REQUIRED, Flag, Section, build, flags_of, kind_of, names_of
from megatron_lite.arguments.flags.model import ONE_RECIPE
from megatron_lite.files import decode
from megatron_lite.limits import read_at_most
from megatron_lite.messages import UserError, log

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# What transformers' Trainer and nanoGPT call things, where the spelling would mislead.
OTHER_TOOLS = {
    "num-epochs": "--train-epochs", "batch": "--micro-batch-size", "seq-len": "--seq-length",
    "epochs": "--train-epochs", "num-train-epochs": "--train-epochs", "steps": "--train-iters",
    "max-steps": "--train-iters", "max-iters": "--train-iters", "learning-rate": "--lr",
    "output-dir": "--save", "out-dir": "--save", "warmup-steps": "--lr-warmup-iters",
    "block-size": "--seq-length", "n-embd": "--hidden-size", "n-head": "--num-attention-heads",
    "gradient-accumulation-steps": "--global-batch-size", "grad-clip": "--clip-grad",
    "per-device-train-batch-size": "--micro-batch-size", "max-grad-norm": "--clip-grad",
}  # fmt: skip

# Any other flag's value may name a file, so a new flag refuses a URL unless it is listed here.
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
    """Read tables of `reason: "--switch --takes-values= --is-off-at=0"`."""
    flags = {}
    for table in (no_effect, refused):
        for reason, entries in table.items():
            for entry in entries.split():
                name, equals, off = entry.partition("=")
                flags[name] = ForeignFlag(reason, bool(equals), table is refused, off.split())
    return flags


def refuse_url(flag: str, path: str) -> None:
    """Refuse a URL, which the filesystem would take for a folder such as `s3:`."""
    if _URL.match(path):
        raise UserError(
            f"{flag} {path} is a URL, and only local paths are read and written; copy or mount "
            "the files and give their path, or give something on the Hugging Face hub by its name"
        )


def local_path(flag: str, text: str) -> Path:
    """A flag's value as a path on this machine."""
    refuse_url(flag, text)
    return Path(os.path.expanduser(text))


def command_line(argv: Sequence[Any]) -> list[str]:
    """The arguments of a `main` as a shell would pass them. Python may give numbers and paths."""
    if isinstance(argv, str | bytes) or not isinstance(argv, Iterable):
        raise UserError(
            f"the arguments are {argv!r:.60}; give a list with a word for each flag and value"
        )
    words: list[str] = []
    for word in argv:
        is_number = isinstance(word, numbers.Real) and not isinstance(word, bool)
        if not is_number and not isinstance(word, str | os.PathLike):
            raise UserError(
                f"argument {len(words) + 1} is {word!r:.60}; give text, a number or a path, with "
                "each value as a word of its own and none after a switch"
            )
        text = str(word) if is_number else os.fsdecode(word)
        # A script saved on Windows leaves a carriage return at the end of a word.
        words.append(text.rstrip("\r"))
    return words


def parse(
    argv: Sequence[Any],
    description: str,
    sections: Sequence[type],
    foreign: Mapping[str, ForeignFlag] = types.MappingProxyType({}),
) -> dict[str, Any]:
    """The flags that were given, by field name; `flag.build` makes sections of them."""
    parser = _Parser(description, sections, foreign)
    typed = parser.read(command_line(argv))
    given: dict[str, Any] = {}
    for path in typed.pop("config", []):
        try:
            given = _joined(given, parser.read_file(path))
        except (UserError, ValueError) as error:
            raise UserError(f"--config {path}: {error}") from None
        except RecursionError:
            raise UserError(f"--config {path} nests too deeply; a value is one flat list") from None
    given = {name: value for name, value in _joined(given, typed).items() if value is not None}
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
    def __init__(
        self, description: str, sections: Sequence[type], foreign: Mapping[str, ForeignFlag]
    ) -> None:
        super().__init__(
            usage="%(prog)s [flags]",
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )
        text = "a TOML file whose keys are flags; later files and the command line override it"
        config_file = partial(local_path, "--config")
        self.add_argument("--config", action="append", type=config_file, metavar="FILE", help=text)
        self._working = ["--config"]  # the flags that set something here
        for section in sections:
            group = self.add_argument_group(title_of(section))
            for item in flags_of(section):
                group.add_argument(*names_of(item), dest=item.name, **_options(item))
                self._working += names_of(item)
        for name, entry in foreign.items():
            arity: Any = {"nargs": "*"} if entry.takes_values else {"action": "store_true"}
            self.add_argument(name, dest=name, help=argparse.SUPPRESS, **arity)
        self._known = [*self._working, *foreign]

    def error(self, message: str) -> NoReturn:
        raise UserError(message.removeprefix("argument "))

    def read(self, words: list[str]) -> dict[str, Any]:
        namespace, unknown = self.parse_known_args(words)
        if unknown:
            raise UserError(self._explain_unknown(unknown[0], words))
        return vars(namespace)

    def read_file(self, path: Path) -> dict[str, Any]:
        """A switch that is false gives None, which takes back that of an earlier file."""
        given: dict[str, Any] = {}
        flags = {name[2:].replace("_", "-"): name for name in self._known if name != "--config"}
        for key, value in tomllib.loads(decode(read_at_most(path))).items():
            name = flags.get(key.replace("_", "-"))
            if isinstance(value, dict):
                raise UserError(f"[{key}] is a table; remove that line, and keep its keys")
            if name is None:
                nearest = self._nearest(f"--{key}")[2:]
                raise UserError(f"unknown key {key}; the nearest known key is {nearest}")
            found = self.read(_words_of(name, value))
            given |= dict.fromkeys(found) if value is False else found
        return given

    def _explain_unknown(self, word: str, words: list[str]) -> str:
        if not word.strip():
            return "an argument is blank; is there a space after a line's closing backslash?"
        if not re.match(r"[-\u2010-\u2015]+[A-Za-z]", word):
            earlier = [other for other in words[: words.index(word)] if other in self._known]
            after = f" after {earlier[-1]}, which takes no such value" if earlier else ""
            return f"unexpected {word!r}{after}; remove it, or put its flag before it"
        name = word.partition("=")[0]
        return f"unknown flag {name}; the nearest known flag is {self._nearest(name)}"

    def _nearest(self, name: str) -> str:
        name = name.replace("_", "-")[:99]
        if (ours := OTHER_TOOLS.get(name.lstrip("-"))) in self._working:
            return str(ours)
        return difflib.get_close_matches(name, self._working, n=1, cutoff=0)[0]


class _StoreOnce(argparse.Action):
    """Refuses a second value, where a user would take it for an addition to the first."""

    def __init__(self, remedy: str, **options: Any) -> None:
        super().__init__(**options)
        self._remedy = remedy

    def __call__(self, parser: Any, namespace: Any, value: Any, option: Any = None) -> None:
        if getattr(namespace, self.dest, value) != value:
            raise UserError(f"{option} is given twice, and the first would be lost; {self._remedy}")
        setattr(namespace, self.dest, value)


def _joined(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """The flags of two sources. The later one overrides the earlier, but never its recipe."""
    recipes = [flags["recipe"] for flags in (earlier, later) if flags.get("recipe")]
    if len(set(map(os.path.realpath, recipes))) > 1:
        raise UserError(f"--recipe is given twice, as {recipes[0]} and {recipes[1]}; {ONE_RECIPE}")
    return earlier | later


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
    if declared.once:
        options["action"] = partial(_StoreOnce, remedy=declared.once)
    return options | {"type": partial(_convert, kind, item), "choices": declared.choices}


def _convert(kind: Any, item: Field[Any], text: str) -> Any:
    declared: Flag = item.metadata["flag"]
    for word, meaning in declared.off.items():
        if _is_same(text, word):
            return meaning
    if not text.strip(" \t\r"):
        raise argparse.ArgumentTypeError("the value is empty; is a shell variable unset?")
    if kind is Path:
        return local_path(names_of(item)[0], text)
    if kind is str:
        if item.name not in FREE_TEXT:
            refuse_url(names_of(item)[0], text)
        return text
    try:
        value, shown = kind(text), text
    except ValueError:
        value, shown = None, repr(text)
    if fault := declared.fault(value, kind):
        raise argparse.ArgumentTypeError(f"{shown:.60} {fault}")
    return value


def _screen(given: Mapping[str, Any], foreign: Mapping[str, ForeignFlag]) -> None:
    """Refuse the foreign flags that ask for what we lack, and name the others in one notice."""
    refusals = []
    for name, values in given.items():
        entry = foreign[name]
        words = values if entry.takes_values else []
        is_off = words and any(all(_is_same(w, off) for w in words) for off in entry.off_values)
        if entry.refused and not is_off:
            remedy = f"give {entry.off_values[0]} or remove it" if entry.off_values else "remove it"
            refusals.append(f"{' '.join([name, *words])} is refused: {entry.reason}; {remedy}")
    if refusals:
        raise UserError("\n       ".join(refusals))
    if given:
        log.warning("these flags have no effect here: %s", " ".join(given))


def _is_same(one: str, other: str) -> bool:
    """The same number, as 0 and 0.0 are, or else the same word."""
    try:
        return float(one) == float(other)
    except ValueError:
        return one == other
