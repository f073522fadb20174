"""Foreign flags: those of Megatron's that set nothing here, and are either ignored or refused."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

from megatron_lite.arguments.values import is_same_value
from megatron_lite.messages import log


@dataclass(frozen=True)
class ForeignFlag:
    """One of Megatron's flags that sets nothing here, with the reason."""

    reason: str
    takes_values: bool
    refused: bool
    # Values that turn the feature off. At these, even a refused flag is accepted.
    off_values: Sequence[str]
    remedy: str = ""  # what to do instead, if there is more to say than "remove it"

    def is_turned_off_by(self, words: Sequence[str]) -> bool:
        """Whether the flag was given values, and all of them are one of its `off_values`."""
        if not words:
            return False
        return any(all(is_same_value(word, off) for word in words) for off in self.off_values)


def foreign_flags(
    no_effect: Mapping[str, str],
    refused: Mapping[str, str],
    remedies: Mapping[str, str] = MappingProxyType({}),
) -> dict[str, ForeignFlag]:
    """Index two tables of Megatron's flags, the ignored and the refused, by flag name.

    A table maps a reason to its flags, written as "--switch --takes-values= --is-off-at=0".
    Several values at which a flag is off are joined by "|".
    `remedies` maps what to do instead to the names of the flags for which that is said.
    """
    flags = _read_table(no_effect, refused=False) | _read_table(refused, refused=True)
    for remedy, names in remedies.items():
        for name in names.split():
            flags[name] = replace(flags[name], remedy=remedy)
    return flags


def _read_table(table: Mapping[str, str], refused: bool) -> dict[str, ForeignFlag]:
    flags = {}
    for reason, entries in table.items():
        for entry in entries.split():
            name, equals_sign, off_value = entry.partition("=")
            flags[name] = ForeignFlag(
                reason=reason,
                takes_values=bool(equals_sign),
                refused=refused,
                off_values=off_value.replace("|", " ").split(),
            )
    return flags


def refusals_of(given: Mapping[str, Any], foreign: Mapping[str, ForeignFlag]) -> list[str]:
    """A line for each of the given foreign flags that asks for a missing feature."""
    refusals = []
    for name, values in given.items():
        entry = foreign[name]
        words = values if entry.takes_values else []
        if entry.refused and not entry.is_turned_off_by(words):
            refusals.append(_refusal(" ".join([name, *words]), entry))
    return refusals


def report_ignored(given: Mapping[str, Any], foreign: Mapping[str, ForeignFlag]) -> None:
    """Name the given foreign flags in one notice. One that has a remedy gets its own."""
    others = []
    for name, values in given.items():
        entry = foreign[name]
        words = values if entry.takes_values else []
        if entry.remedy and not entry.is_turned_off_by(words):
            log.warning("%s has no effect here: %s; %s", name, entry.reason, entry.remedy)
        else:
            others.append(name)
    if others:
        log.warning("these flags have no effect here: %s", " ".join(others))


def _refusal(as_typed: str, entry: ForeignFlag) -> str:
    if entry.remedy:
        remedy = entry.remedy
    elif entry.off_values:
        remedy = f"give {entry.off_values[0]} or remove it"
    else:
        remedy = "remove it"
    return f"{as_typed} is refused: {entry.reason}; {remedy}"
