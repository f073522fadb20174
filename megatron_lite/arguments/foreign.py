"""Foreign flags: those of Megatron's that set nothing here, and are either ignored or refused."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from megatron_lite.arguments.values import is_same_value
from megatron_lite.messages import UserError, log


@dataclass(frozen=True)
class ForeignFlag:
    """One of Megatron's flags that sets nothing here, with the reason."""

    reason: str
    takes_values: bool
    refused: bool
    # Values that turn the feature off. At these, even a refused flag is accepted.
    off_values: Sequence[str]

    def is_turned_off_by(self, words: Sequence[str]) -> bool:
        """Whether the flag was given values, and all of them are one of its `off_values`."""
        if not words:
            return False
        return any(all(is_same_value(word, off) for word in words) for off in self.off_values)


def foreign_flags(
    no_effect: Mapping[str, str], refused: Mapping[str, str]
) -> dict[str, ForeignFlag]:
    """Index two tables of Megatron's flags, the ignored and the refused, by flag name.

    A table maps a reason to its flags, written as "--switch --takes-values= --is-off-at=0".
    Several values at which a flag is off are joined by "|".
    """
    return _read_table(no_effect, refused=False) | _read_table(refused, refused=True)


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


def refuse_or_report(given: Mapping[str, Any], foreign: Mapping[str, ForeignFlag]) -> None:
    """Refuse the given foreign flags that ask for a missing feature, or name all in one notice."""
    refusals = []
    for name, values in given.items():
        entry = foreign[name]
        words = values if entry.takes_values else []
        if entry.refused and not entry.is_turned_off_by(words):
            refusals.append(_refusal(" ".join([name, *words]), entry))
    if refusals:
        # The indent puts each later refusal under the first, which follows "error: ".
        raise UserError("\n       ".join(refusals))
    if given:
        log.warning("these flags have no effect here: %s", " ".join(given))


def _refusal(as_typed: str, entry: ForeignFlag) -> str:
    remedy = "remove it"
    if entry.off_values:
        remedy = f"give {entry.off_values[0]} or remove it"
    return f"{as_typed} is refused: {entry.reason}; {remedy}"
