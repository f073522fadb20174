"""Parsing a command line, and any `--config` files that it names, against flag declarations.

The rule: a flag works, or is named in one notice as having no effect, or is refused with the
reason. None is passed over in silence, and one message names all that are at fault.
"""

import argparse
import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import Field
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, NoReturn, get_args, get_origin

from megatron_lite.arguments.config_file import as_declared, read_toml, words_of_entry
from megatron_lite.arguments.flag import (
    Section,
    build,
    dashed,
    declaration_of,
    flags_of,
    help_of,
    kind_of,
    names_of,
    refuse_all,
    title_of,
)
from megatron_lite.arguments.foreign import ForeignFlag, refusals_of, report_ignored
from megatron_lite.arguments.hints import explain_unknown, nearest_flag
from megatron_lite.arguments.values import FREE_TEXT, convert_path, convert_word
from megatron_lite.messages import UserError, excerpt
from megatron_lite.storage import AnyPath, Url
from megatron_lite.storage.paths import without_credentials

# What stands for a value of each type in `--help`.
_METAVARS = {int: "N", float: "X", str: "TEXT", Path: "PATH"}


class Parsed(NamedTuple):
    """The flags of a command line and its files, by field name."""

    given: dict[str, Any]
    turned_off: frozenset[str]  # as by `false` in a file; these are not among the given


def parse(
    argv: Sequence[Any],
    description: str,
    sections: Sequence[type],
    foreign: Mapping[str, ForeignFlag] = MappingProxyType({}),
    refuse_together: Callable[[Mapping[str, Any]], list[str]] | None = None,
) -> dict[str, Any]:
    """Parse a command line, and return the values of the flags that were given, by field name.

    Defaults are not filled in: `flag.build` does that, when it makes a section of these values.
    The command line overrides `--config` files, and a later file overrides an earlier one.
    `refuse_together` gives a line for each flag that is refused because of another that is given.
    """
    return parse_in_full(argv, description, sections, foreign, refuse_together).given


def parse_in_full(
    argv: Sequence[Any],
    description: str,
    sections: Sequence[type],
    foreign: Mapping[str, ForeignFlag] = MappingProxyType({}),
    refuse_together: Callable[[Mapping[str, Any]], list[str]] | None = None,
) -> Parsed:
    """Parse as `parse` does, and also name the flags that were turned off."""
    parser = _Parser(description, sections, foreign)
    typed = parser.read_words(command_line(argv))
    from_files = _read_config_files(parser, typed.pop("config", []))

    given = {}
    given_foreign = {}
    turned_off = set()
    for name, value in _merge(from_files, typed).items():
        if value is None:  # turned off, as by `--exit-interval 0` or by `false` in a file
            turned_off.add(name)
        elif name in foreign:
            given_foreign[name] = value
        elif isinstance(value, list):
            given[name] = tuple(value)
        else:
            given[name] = value

    faults = parser.faults + refusals_of(given_foreign, foreign)
    if refuse_together:
        faults += refuse_together(given | given_foreign)
    refuse_all(faults)
    report_ignored(given_foreign, foreign)
    return Parsed(given, frozenset(turned_off))


def section_from_keywords(section: type[Section], **keywords: Any) -> Section:
    """Build a section from Python keywords, with the checks and messages of the command line."""
    words = []
    for name, value in keywords.items():
        if value is None:
            continue
        words.append(dashed(name))
        if isinstance(value, list | tuple):
            words.extend(str(element) for element in value)
        else:
            words.append(str(value))
    return build(section, parse(words, "", [section]))


def command_line(argv: Sequence[Any]) -> list[str]:
    """Convert the arguments of a `main` to strings. A Python caller may give numbers and paths."""
    if isinstance(argv, str | bytes) or not isinstance(argv, Iterable):
        raise UserError(
            f"the arguments are {excerpt(argv)}; give a list with a word for each flag and value"
        )
    words = []
    for position, argument in enumerate(argv, start=1):
        if isinstance(argument, numbers.Real) and not isinstance(argument, bool):
            word = str(argument)
        elif isinstance(argument, str | os.PathLike):
            word = os.fsdecode(argument)
        elif isinstance(argument, Url):
            word = str(argument)
        else:
            raise UserError(
                f"argument {position} is {excerpt(argument)}; give text, a number or a path, with "
                "each value as a word of its own and none after a switch"
            )
        # A script saved on Windows leaves a carriage return at the end of a word.
        words.append(word.rstrip("\r"))
    return words


def _read_config_files(parser: "_Parser", paths: Sequence[AnyPath]) -> dict[str, Any]:
    """The flags of all `--config` files, merged in order. An error names its file."""
    given: dict[str, Any] = {}
    for path in paths:
        try:
            given = _merge(given, parser.read_file(path))
        except (UserError, ValueError) as error:
            raise UserError(f"--config {path}: {error}") from None
        except RecursionError:
            raise UserError(f"--config {path} nests too deeply; a value is one flat list") from None
    return given


def _merge(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """Merge two sources of flags. The later one wins, except that recipes add up."""
    merged = earlier | later
    if earlier.get("recipe") and later.get("recipe"):
        merged["recipe"] = earlier["recipe"] + later["recipe"]
    return merged


class _Parser(argparse.ArgumentParser):
    """An argparse parser for the flags of some sections, which goes on after a mistake.

    `faults` has a line for each flag that it could not read.
    """

    def __init__(
        self, description: str, sections: Sequence[type], foreign: Mapping[str, ForeignFlag]
    ) -> None:
        super().__init__(
            usage="%(prog)s [flags]",
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,  # a flag that is not given stays out of the result
        )
        self.add_argument(
            "--config",
            action="append",
            type=convert_path,
            metavar="FILE",
            help="a TOML file whose keys are flags; later files and the command line override it",
        )
        self.faults: list[str] = []
        self._own_flags = ["--config"]
        self._fields: dict[str, Field[Any]] = {}  # by each spelling of the flag
        for section in sections:
            self._add_section(section)
        for name, entry in foreign.items():
            self._add_foreign_flag(name, entry)
        self._known_flags = [*self._own_flags, *foreign]

    def _add_section(self, section: type) -> None:
        group = self.add_argument_group(title_of(section))
        for item in flags_of(section):
            names = names_of(item)
            group.add_argument(*names, dest=item.name, **_argparse_options(item))
            self._own_flags.extend(names)
            self._fields.update(dict.fromkeys(names, item))

    def _add_foreign_flag(self, name: str, entry: ForeignFlag) -> None:
        if entry.takes_values:
            self.add_argument(name, dest=name, help=argparse.SUPPRESS, nargs="*")
        else:
            self.add_argument(name, dest=name, help=argparse.SUPPRESS, action="store_true")

    def error(self, message: str) -> NoReturn:
        raise UserError(message.removeprefix("argument "))

    def read_words(self, words: list[str]) -> dict[str, Any]:
        """Parse a command line. Our flags are keyed by field name, and foreign ones by flag."""
        namespace = argparse.Namespace()
        # argparse stops at the first mistake, so it is given one flag at a time.
        for flag_and_values in self._split_before_flags(words):
            try:
                self._read_flag(flag_and_values, namespace)
            except UserError as error:
                self.faults.append(str(error))
        return vars(namespace)

    def _split_before_flags(self, words: list[str]) -> list[list[str]]:
        """Cut a command line into its flags, each with the values that follow it."""
        groups: list[list[str]] = []
        for word in words:
            name = word.partition("=")[0]
            # As in argparse, a text with a space is a value unless it begins with a known flag.
            is_flag = word.startswith("--") and (" " not in word or name in self._known_flags)
            if is_flag or not groups:
                groups.append([])
            groups[-1].append(word)
        return groups

    def _read_flag(self, words: list[str], namespace: argparse.Namespace) -> None:
        """Parse one flag and its values into `namespace`."""
        item = self._fields.get(words[0].partition("=")[0])
        if item is None or item.name not in FREE_TEXT:
            words = [word if _is_template(word) else without_credentials(word) for word in words]
        _, unknown = self.parse_known_args(words, namespace)
        if unknown:
            raise UserError(explain_unknown(unknown[0], words, self._own_flags, self._known_flags))

    def read_file(self, path: AnyPath) -> dict[str, Any]:
        """Parse a TOML file of flags, whose keys may have underscores in place of dashes.

        A switch that is false gives None, which takes back the `true` of an earlier file.
        """
        flags = {name.replace("_", "-"): name for name in self._known_flags}
        del flags["--config"]  # files do not nest

        given: dict[str, Any] = {}
        keys: dict[str, str] = {}  # as the file spells each flag
        for key, value in read_toml(path).items():
            try:
                flag = self._flag_of_key(key, value, flags)
                if flag in keys:
                    raise UserError(f"{keys[flag]} and {key} are the same key; keep one")
                keys[flag] = key
                given |= self._read_entry(flag, value)
            except UserError as error:
                self.faults.append(f"--config {path}: {error}")
        return given

    def _flag_of_key(self, key: str, value: object, flags: Mapping[str, str]) -> str:
        """Find the flag of a TOML file's key. `flags` gives each by its dashed spelling."""
        if isinstance(value, dict):
            raise UserError(f"[{key}] is a table; remove that line, and keep its keys")
        flag = flags.get(dashed(key.lower().removeprefix("--")))
        if flag is None:
            nearest = nearest_flag(dashed(key), self._own_flags).removeprefix("--")
            raise UserError(f"unknown key {key}; the nearest known key is {nearest}")
        return flag

    def _read_entry(self, flag: str, value: object) -> dict[str, Any]:
        """Parse the value that a TOML file gives for a flag."""
        if flag in self._fields:
            value = as_declared(self._fields[flag], value)
        namespace = argparse.Namespace()
        self._read_flag(words_of_entry(flag, value), namespace)
        if value is False:
            return dict.fromkeys(vars(namespace), None)
        return vars(namespace)


def _is_template(word: str) -> bool:
    """Whether a word is a chat template's own text, in which a URL names no file."""
    return "{{" in word or "{%" in word


def _argparse_options(item: Field[Any]) -> dict[str, Any]:
    """Translate a flag's declaration into the keywords of argparse's `add_argument`."""
    declared = declaration_of(item)
    kind = kind_of(item)
    # argparse takes a help text for a %-format.
    options: dict[str, Any] = {"help": help_of(item).replace("%", "%%")}
    if kind is bool:
        options["action"] = "store_false" if item.default else "store_true"
        return options

    if get_origin(kind) is tuple:
        element_kinds = get_args(kind)
        options["nargs"] = "+" if ... in element_kinds else len(element_kinds)
        kind = Path if element_kinds[0] == AnyPath else element_kinds[0]
    options["type"] = partial(convert_word, item, kind)
    options["choices"] = declared.choices
    if not declared.choices:
        options["metavar"] = _METAVARS[kind]
    if declared.once:
        options["action"] = partial(_StoreOnce, remedy=declared.once)
    if declared.adds_up:
        options["action"] = "extend"
    return options


class _StoreOnce(argparse.Action):
    """An argparse action that refuses a second, different value for a flag.

    It is for flags where a user would expect the two values to add up.
    """

    def __init__(self, remedy: str, **options: Any) -> None:
        super().__init__(**options)
        self._remedy = remedy

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        if hasattr(namespace, self.dest) and getattr(namespace, self.dest) != values:
            raise UserError(
                f"{option_string} is given twice, and the first would be lost; {self._remedy}"
            )
        setattr(namespace, self.dest, values)
