"""Declaring a flag: a dataclass field whose name, type, default and help make the command line.

`num_layers: int = flag(REQUIRED, "...")` is `--num-layers N`. A `bool` is a switch that flips its
default, a `tuple[X, ...]` takes one value or more, and the class's docstring heads its `--help`.
"""

import math
import operator
import sys
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar, get_args

from megatron_lite.limits import COUNT
from megatron_lite.messages import UserError

Section = TypeVar("Section")
REQUIRED: Any = MISSING
_BOUNDS = {
    "at_least": operator.ge,
    "at_most": operator.le,
    "above": operator.gt,
    "below": operator.lt,
}


@dataclass(frozen=True)
class Flag:
    help: str
    names: Sequence[str] = ()  # in place of the field's own name
    choices: Sequence[Any] | None = None
    off: Mapping[str, Any] = field(default_factory=dict)  # Megatron's words for it; None: not given
    at_least: float | None = None
    at_most: float | None = None
    above: float | None = None
    below: float | None = None

    def fault(self, value: Any, kind: type) -> str | None:
        """What is wrong with a number, from the command line or from a file."""
        is_number = isinstance(value, int | float) and -math.inf < value < math.inf
        if not is_number or (kind is int and not isinstance(value, int)):
            return "is not a whole number" if kind is int else "is not a finite number"
        for bound, holds in _BOUNDS.items():
            if (limit := getattr(self, bound)) is not None and not holds(value, limit):
                return f"must be {bound.replace('_', ' ')} {limit}"
        most = COUNT if kind is int else sys.float_info.max
        return f"must be at most {most}" if abs(value) > most else None


def flag(default: Any, help: str, **details: Any) -> Any:
    return field(default=default, metadata={"flag": Flag(help, **details)})


def flags_of(section: Any) -> list[Field[Any]]:
    return [item for item in fields(section) if "flag" in item.metadata]


def defaults_of(section: Any) -> dict[str, Any]:
    return {item.name: item.default for item in flags_of(section)}


def names_of(item: Field[Any]) -> list[str]:
    return list(item.metadata["flag"].names) or ["--" + item.name.replace("_", "-")]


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
    items = fields(section)  # type: ignore[arg-type]
    missing = [
        names_of(item)[0]
        for item in flags_of(section)
        if item.default is REQUIRED and item.name not in values
    ]
    if missing:
        raise UserError(f"{', '.join(missing)} must be given; --help describes each flag")
    return section(**{item.name: values[item.name] for item in items if item.name in values})


def check_values(section: Any, *more_choices: str) -> None:
    """In `__post_init__`, for a section that files fill too: the command line's own checks."""
    for item in flags_of(section):
        value, declared, kind = getattr(section, item.name), item.metadata["flag"], kind_of(item)
        fault = None
        if value == item.default:
            continue
        if kind in (int, float):
            fault = declared.fault(value, kind)
        elif kind is bool:
            fault = None if value in (False, True) else "is not true or false"
        elif not all(
            map(_is_text, value if isinstance(value, tuple) and get_args(kind) else [value])
        ):
            fault = "is not text"
        elif declared.choices and value not in (*declared.choices, *more_choices):
            fault = f"is not one of {', '.join(declared.choices)}"
        if fault:
            raise UserError(f"{names_of(item)[0]} {str(value)[:40]} {fault}")


def _is_text(value: Any) -> bool:
    return isinstance(value, str | Path) and "\0" not in str(value)


def derive(section: Any, name: str, value: Any) -> None:
    """In `__post_init__`, fill in a field whose default follows from the others."""
    if not getattr(section, name):
        object.__setattr__(section, name, value)


def at_most_one(section: Any, *names: str) -> None:
    given = [
        spell(section, name, getattr(section, name)) for name in names if getattr(section, name)
    ]
    if len(given) > 1:
        raise UserError(f"{' and '.join(given)} exclude each other; keep one")


def require_divisible(name: str, value: int, divisor_name: str, divisor: int) -> None:
    if value % divisor:
        small = [n for n in range(1, math.isqrt(min(value, 2**40)) + 1) if value % n == 0]
        divisors = sorted({*small, *(value // n for n in small)})
        *others, last = sorted(sorted(divisors, key=lambda n: abs(n - divisor))[:6])
        choices = f"{', '.join(map(str, others))} or {last}" if others else last
        raise UserError(
            f"{name} {value} is not divisible by {divisor_name} {divisor}; use {choices}"
        )
