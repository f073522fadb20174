"""Declaring a flag: a dataclass field whose name, type, default and help make the command line.

`num_layers: int = flag(REQUIRED, "...")` is `--num-layers N`. A `bool` is a switch, which is
`--no-name` if its default is true. A `tuple[X, ...]` takes one value or more. A number is at least
0 unless its flag says otherwise. The dataclass is a section, and its docstring heads its `--help`.
"""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar, get_args

from megatron_lite import limits
from megatron_lite.messages import UserError

Section = TypeVar("Section")
REQUIRED: Any = MISSING

# The usual bounds, as in `flag(1, "pipeline stages", **RANKS)`.
WIDTH = {"at_least": 1, "at_most": limits.WIDTH}
LENGTH = {"at_least": 1, "at_most": limits.LENGTH}
RANKS = {"at_least": 1, "at_most": limits.RANKS}
INT32 = {"at_least": 1, "at_most": 2**31}
FLOAT32 = {"at_most": limits.FLOAT32}


@dataclass(frozen=True)
class Flag:
    help: str
    names: Sequence[str] = ()  # in place of the field's own name
    choices: Sequence[Any] | None = None
    off: Mapping[str, Any] = field(default_factory=dict)  # Megatron's words for it; None: not given
    once: str = ""  # what to do in place of giving it twice, where that would seem to add up
    at_least: float = 0
    at_most: float = math.inf
    above: float = -math.inf
    below: float = math.inf

    def fault(self, value: Any, kind: type) -> str | None:
        """What is wrong with a number, from the command line or from a file."""
        is_number = isinstance(value, int) or (kind is float and isinstance(value, float))
        if not is_number or not -math.inf < value < math.inf:
            return "is not a whole number" if kind is int else "is not a finite number"
        most = min(self.at_most, limits.COUNT if kind is int else sys.float_info.max)
        bounds = {
            f"must be above {self.above}": value > self.above,
            f"must be at least {self.at_least}": value >= self.at_least,
            f"must be below {self.below}": value < self.below,
            f"must be at most {most}": value <= most,
        }
        return next((fault for fault, holds in bounds.items() if not holds), None)


def flag(default: Any, help: str, **details: Any) -> Any:
    return field(default=default, metadata={"flag": Flag(help, **details)})


def flags_of(section: Any) -> list[Field[Any]]:
    return [item for item in fields(section) if "flag" in item.metadata]


def defaults_of(section: Any) -> dict[str, Any]:
    return {item.name: item.default for item in flags_of(section)}


def names_of(item: Field[Any]) -> list[str]:
    prefix = "--no-" if item.default is True else "--"
    return list(item.metadata["flag"].names) or [prefix + item.name.replace("_", "-")]


def kind_of(item: Field[Any]) -> Any:
    """Its type, less any `| None`."""
    return get_args(item.type)[0] if isinstance(item.type, UnionType) else item.type


def spell(section: Any, name: str, value: Any) -> str:
    """A field's value as a user would type it: `--num-layers 4`, `--swiglu` or `no --swiglu`."""
    item = next(item for item in flags_of(section) if item.name == name)
    option = names_of(item)[0]
    if value in (None, ()) or (isinstance(value, bool) and value == item.default):
        return f"no {option}"
    if isinstance(value, bool):
        return option
    return " ".join([option, *map(str, value if isinstance(value, tuple | list) else [value])])


def build(section: type[Section], values: Mapping[str, Any]) -> Section:
    """The section, from those of `values` that are its fields."""
    required = [item for item in flags_of(section) if item.default is REQUIRED]
    if missing := [names_of(item)[0] for item in required if item.name not in values]:
        raise UserError(f"{', '.join(missing)} must be given; --help describes each flag")
    items = fields(section)  # type: ignore[arg-type]
    return section(**{item.name: values[item.name] for item in items if item.name in values})


def assign(section: Any, **values: Any) -> None:
    """In `__post_init__`, set fields of the frozen section."""
    vars(section).update(values)


def derive(section: Any, name: str, value: Any) -> None:
    """In `__post_init__`, fill in a field whose default follows from the others."""
    assign(section, **{name: getattr(section, name) or value})


def reset(section: Any, *names: str) -> None:
    """In `__post_init__`, give their defaults back to flags that have no effect."""
    assign(section, **{name: getattr(type(section), name) for name in names})


def check_values(section: Any, *more_choices: str) -> None:
    """In `__post_init__`, for a section that files fill too: the command line's own checks."""
    for item in flags_of(section):
        value, declared, kind = getattr(section, item.name), item.metadata["flag"], kind_of(item)
        entries = value if isinstance(value, tuple) and get_args(kind) else [value]
        fault = None
        if value == item.default:
            continue
        if kind in (int, float):
            fault = declared.fault(value, kind)
        elif kind is bool:
            fault = None if value in (False, True) else "is not true or false"
        elif not all(isinstance(entry, str | Path) and "\0" not in str(entry) for entry in entries):
            fault = "is not text"
        elif declared.choices and value not in (*declared.choices, *more_choices):
            fault = f"is not one of {', '.join(declared.choices)}"
        if fault:
            raise UserError(f"{names_of(item)[0]} {str(value)[:40]} {fault}")


def at_most_one(section: Any, *names: str) -> None:
    given = [spell(section, name, value) for name in names if (value := getattr(section, name))]
    if len(given) > 1:
        raise UserError(f"{' and '.join(given)} exclude each other; keep one")


def require_order(section: Any, lower: str, upper: str) -> None:
    if getattr(section, lower) > getattr(section, upper):
        one, other = (spell(section, name, getattr(section, name)) for name in (lower, upper))
        raise UserError(f"{one} is above {other}; lower the one or raise the other")
