"""Which number, and so which name, each of several validation sets has.

A set keeps its number for the whole run, so that one curve is always one dataset's loss.
"""

from collections.abc import Collection, Mapping
from typing import Any

from megatron_lite.arguments.flags.data import SPLITS
from megatron_lite.data.paths import Selection, number_of, split_of
from megatron_lite.data.sources import Source
from megatron_lite.messages import UserError


def saved_name(name: str, is_full: bool) -> str:
    """The key of a validation set in a checkpoint: "valid-1", or "full-1" with --full-validation.

    The two are kept apart, because no run goes on from a full validation's position.
    """
    return name.replace("valid", "full") if is_full else name


def with_saved_numbers(
    selections: Mapping[str, Selection], sources: Mapping[str, Source], saved: Mapping[str, Any]
) -> dict[str, Selection]:
    """The selections, with each validation set under the number that the checkpoint gave it."""
    sets = []
    renamed = {}
    for name, selection in selections.items():
        if number_of(name) is None:
            renamed[name] = selection
        else:
            sets.append(selection)
    if not sets:
        return renamed

    numbered = _number_sets(sets, sources, _saved_fingerprints(saved, sets[0].once))
    for number in sorted(numbered):
        renamed[f"valid-{number}"] = numbered[number]
    names = sorted(renamed, key=lambda name: SPLITS.index(split_of(name)))
    return {name: renamed[name] for name in names}


def _number_sets(
    sets: list[Selection], sources: Mapping[str, Source], saved_fingerprints: Mapping[int, str]
) -> dict[int, Selection]:
    """Give each validation set its saved number, or the lowest free number if it is new."""
    numbered: dict[int, Selection] = {}
    new_sets = []
    for selection in sets:
        fingerprint = sources[selection.prefixes[0]].fingerprint
        matches = [
            number
            for number, saved_fingerprint in saved_fingerprints.items()
            if saved_fingerprint == fingerprint and number not in numbered
        ]
        if matches:
            numbered[min(matches)] = selection
        else:
            new_sets.append(selection)
    for selection in new_sets:
        # A new dataset of --valid-data-path replaces the one that is gone. In a new phase's
        # blend it is another subject, and must not take over a name.
        in_use = set(numbered)
        if selection.bounds:
            in_use.update(saved_fingerprints)
        numbered[_lowest_free(in_use)] = selection
    return numbered


def _lowest_free(in_use: Collection[int]) -> int:
    number = 0
    while number in in_use:
        number += 1
    return number


def require_names(names: tuple[str, ...], selections: Mapping[str, Selection]) -> None:
    """Refuse a `--validation-set-names` that leaves one of these sets without a name."""
    for name, selection in selections.items():
        number = number_of(name)
        if names and number is not None and number >= len(names):
            raise UserError(
                f"--validation-set-names has too few: {selection.prefixes[0]} of {selection.flag} "
                f"is validation set {number + 1} of the run; give a name for each dataset, in the "
                "order in which they first come"
            )


def _saved_fingerprints(saved: Mapping[str, Any], is_full: bool) -> dict[int, str]:
    """The fingerprint of each numbered validation set in a checkpoint, by the set's number."""
    fingerprints = {}
    for name, phases in saved.items():
        number = number_of(name)
        if number is None or name != saved_name(f"valid-{number}", is_full):
            continue
        for phase in phases:
            for share in phase["sources"]:
                fingerprints[number] = share["fingerprint"]
    return fingerprints
