"""Declaring a flag: a dataclass field whose name, type, default and help make the command line.

    num_layers: int = flag(REQUIRED, "...")        --num-layers N
    swiglu: bool = flag(False, "...")              --swiglu
    overlap: bool = on_by_default("...")           --no-overlap
    data_path: tuple[str, ...] = flag((), "...")   --data-path TEXT [TEXT ...]

A number is at least 0 unless its flag says otherwise. A dataclass of flags is called a section,
and the first line of its docstring is its heading in `--help`.
"""

import inspect
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields
from types import UnionType
from typing import Any, TypeVar, get_args

from megatron_lite import limits
from megatron_lite.messages import UserError
from megatron_lite.storage import AnyPath

Section = TypeVar("Section")

# The default of a flag that the user must give.
REQUIRED: Any = MISSING

# The usual bounds, as in `flag(1, "pipeline stages", **RANKS)`.
WIDTH = {"at_least": 1, "at_most": limits.WIDTH}
LENGTH = {"at_least": 1, "at_most": limits.LENGTH}
RANKS = {"at_least": 1, "at_most": limits.RANKS}
INT32 = {"at_least": 1, "at_most": 2**31}
FLOAT32 = {"at_most": limits.FLOAT32}


# Declaring flags


@dataclass(frozen=True)
class Flag:
    """What a flag declares besides its field's name, type and default: help, spellings, bounds."""

    help: str
    # The flag's spellings, if they are not the field's name with dashes.
    names: Sequence[str] = ()
    choices: Sequence[Any] | None = None
    # Words by which Megatron turns the feature off, each with the value that it stands for here.
    # None stands for a flag that was not given.
    off: Mapping[str, Any] = field(default_factory=dict)
    # If set, a second occurrence of the flag is refused, with this text as the remedy.
    once: str = ""
    adds_up: bool = False  # the values of all its occurrences count, and not only the last one's
    at_least: float = 0
    at_most: float = math.inf
    above: float = -math.inf
    below: float = math.inf

    def fault(self, value: Any, kind: type) -> str | None:
        """Say why a value is not an int or float (`kind`) within the bounds; None if it is one."""
        if kind is int:
            if not isinstance(value, int):
                return "is not a whole number"
            largest = min(self.at_most, limits.COUNT)
        else:
            # `math.isfinite` would overflow on a huge int.
            if not isinstance(value, int | float) or not -math.inf < value < math.inf:
                return "is not a finite number"
            largest = min(self.at_most, sys.float_info.max)

        if value <= self.above:
            return f"must be above {self.above}"
        if value < self.at_least:
            return f"must be at least {self.at_least}"
        if value >= self.below:
            return f"must be below {self.below}"
        if value > largest:
            return f"must be at most {largest}"
        return None


def flag(default: Any, help: str, **details: Any) -> Any:
    """Declare a dataclass field as a command-line flag. `details` are the fields of `Flag`."""
    return field(default=default, metadata={"flag": Flag(help, **details)})


def on_by_default(action: str, *, instead: str = "", names: Sequence[str] = ()) -> Any:
    """Declare a bool field that is true unless its flag, `--no-FIELD` or one of `names`, is given.

    `action` is a verb phrase for what the run does while the field is true, and `instead` may say
    what it does otherwise. The flag's help is "do not ACTION; INSTEAD".
    """
    help = f"do not {action}"
    if instead:
        help += f"; {instead}"
    return flag(True, help, names=names)


# Reading the declarations


def flags_of(section: Any) -> list[Field[Any]]:
    """The fields of a section (the class or an instance) that are command-line flags."""
    return [item for item in fields(section) if "flag" in item.metadata]


def declaration_of(item: Field[Any]) -> Flag:
    """The help, spellings and bounds that `flag` attached to a field."""
    return item.metadata["flag"]


def defaults_of(section: Any) -> dict[str, Any]:
    """The default of each of a section's flags, by field name."""
    return {item.name: item.default for item in flags_of(section)}


def dashed(field_name: str) -> str:
    """Spell a field's name as a flag: `num_layers` gives `--num-layers`."""
    return "--" + field_name.replace("_", "-")


def names_of(item: Field[Any]) -> list[str]:
    """Every spelling of a field's flag. Messages use the first."""
    names = declaration_of(item).names
    if names:
        return list(names)
    if item.default is True:
        return [dashed(f"no_{item.name}")]
    return [dashed(item.name)]


def kind_of(item: Field[Any]) -> Any:
    """The type of a field, without any `| None`. That of a path, which may be a URL, is `Path`."""
    if isinstance(item.type, UnionType):
        return get_args(item.type)[0]
    return item.type


def title_of(section: type) -> str:
    """A section's heading in `--help`, which is the first line of its docstring."""
    docstring = inspect.getdoc(section) or ""
    return docstring.splitlines()[0].rstrip(".")


def help_of(item: Field[Any]) -> str:
    """A flag's help text, followed by its default or by "(required)"."""
    text = declaration_of(item).help
    if item.default is REQUIRED:
        return f"{text} (required)"
    # An empty default means "off" or "follows from other flags", which the help itself says.
    if not item.default or item.type is bool:
        return text
    if isinstance(item.default, tuple):
        return f"{text} (default {' '.join(map(str, item.default))})"
    return f"{text} (default {item.default})"


def spell(section: Any, name: str, value: Any) -> str:
    """A field's value as a user would type it: `--num-layers 4`, `--swiglu` or `no --swiglu`."""
    item = next(item for item in flags_of(section) if item.name == name)
    option = names_of(item)[0]
    if value in (None, ()):
        return f"no {option}"
    if isinstance(value, bool):
        if value == item.default:
            return f"no {option}"
        return option
    if isinstance(value, tuple | list):
        return " ".join([option, *map(str, value)])
    return f"{option} {value!s}"


# Building a section


def build(section: type[Section], values: Mapping[str, Any]) -> Section:
    """Construct a section from those of `values` that are its fields, and ignore the others."""
    missing = [
        names_of(item)[0]
        for item in flags_of(section)
        if item.default is REQUIRED and item.name not in values
    ]
    if missing:
        raise UserError(f"{', '.join(missing)} must be given; --help describes each flag")
    names = [item.name for item in fields(section)]  # type: ignore[arg-type]
    return section(**{name: values[name] for name in names if name in values})


def assign(section: Any, **values: Any) -> None:
    """Set fields of a frozen section, from its `__post_init__`."""
    vars(section).update(values)


def derive(section: Any, name: str, value: Any) -> None:
    """Fill in a field that was left empty or 0, from a frozen section's `__post_init__`."""
    if not getattr(section, name):
        assign(section, **{name: value})


def reset(section: Any, *names: str) -> None:
    """Give fields their defaults back, from a frozen section's `__post_init__`."""
    assign(section, **{name: getattr(type(section), name) for name in names})


# Checking a section, in its `__post_init__`


def check_values(section: Any, *more_choices: str) -> None:
    """Check a section's types, bounds and choices, as the parser does for a command line.

    This is for sections that are also filled from files, such as a checkpoint's manifest.
    `more_choices` are values that a file may hold, though no flag offers them.
    """
    for item in flags_of(section):
        value = getattr(section, item.name)
        if value == item.default:
            continue
        fault = _fault_of_field(item, value, more_choices)
        if fault:
            raise UserError(f"{names_of(item)[0]} {str(value)[:40]} {fault}")


def _fault_of_field(item: Field[Any], value: Any, more_choices: Sequence[str]) -> str | None:
    """Say why a field cannot hold this value; None if it can."""
    declared = declaration_of(item)
    kind = kind_of(item)
    if kind in (int, float):
        return declared.fault(value, kind)
    if kind is bool:
        if value not in (False, True):
            return "is not true or false"
        return None

    takes_several = bool(get_args(kind))
    entries = value if takes_several and isinstance(value, tuple) else (value,)
    if not all(_is_text(entry) for entry in entries):
        return "is not text"
    if declared.choices and value not in (*declared.choices, *more_choices):
        return f"is not one of {', '.join(declared.choices)}"
    return None


def _is_text(value: object) -> bool:
    return isinstance(value, str | AnyPath) and "\0" not in str(value)


def refuse_all(faults: Sequence[str]) -> None:
    """Refuse a command line for all of these faults, if there are any, with a line for each."""
    if faults:
        # The indent puts each later line under the first, which follows "error: ".
        raise UserError("\n       ".join(dict.fromkeys(faults)))


def at_most_one(section: Any, *names: str) -> None:
    """Refuse a section in which more than one of these mutually exclusive fields is set."""
    given = [_spell_field(section, name) for name in names if getattr(section, name)]
    if len(given) > 1:
        raise UserError(f"{' and '.join(given)} exclude each other; keep one")


def require_order(section: Any, lower: str, upper: str) -> None:
    """Refuse a section whose field named `lower` is greater than its field named `upper`."""
    if getattr(section, lower) > getattr(section, upper):
        raise UserError(
            f"{_spell_field(section, lower)} is above {_spell_field(section, upper)}; "
            "lower the one or raise the other"
        )


def _spell_field(section: Any, name: str) -> str:
    return spell(section, name, getattr(section, name))
