"""Which number, and so which name, each of several validation sets has.

A set keeps its number for the whole run, so that one curve is always one dataset's loss.
"""

from collections.abc import Mapping
from itertools import count
from typing import Any

from megatron_lite.arguments.flags.data import SPLITS
from megatron_lite.data.paths import Selection, number_of, split_of
from megatron_lite.data.sources import Source
from megatron_lite.messages import UserError


def saved_name(name: str, is_full: bool) -> str:
    """A split's key in a checkpoint. A full validation's is apart, as no run goes on from it."""
    return name.replace("valid", "full") if is_full else name


def with_saved_numbers(
    selections: Mapping[str, Selection], sources: Mapping[str, Source], saved: Mapping[str, Any]
) -> dict[str, Selection]:
    """The selections, with each validation set under the number that the checkpoint gave it."""
    sets = [each for name, each in selections.items() if number_of(name) is not None]
    if not sets:
        return dict(selections)
    earlier = _saved_fingerprints(saved, sets[0].once)
    numbered: dict[int, Selection] = {}
    new = []
    for selection in sets:
        fingerprint = sources[selection.prefixes[0]].fingerprint
        numbers = [n for n in earlier if earlier[n] == fingerprint and n not in numbered]
        if numbers:
            numbered[min(numbers)] = selection
        else:
            new.append(selection)
    for selection in new:
        # A new dataset of --valid-data-path replaces the one that is gone. In a new phase's
        # blend it is another subject, and must not take over a name.
        taken = set(numbered) | set(earlier if selection.bounds else ())
        numbered[next(n for n in count() if n not in taken)] = selection
    renumbered = {f"valid-{n}": numbered[n] for n in sorted(numbered)}
    others = {name: each for name, each in selections.items() if number_of(name) is None}
    in_order = sorted((others | renumbered).items(), key=lambda x: SPLITS.index(split_of(x[0])))
    return dict(in_order)


def require_names(names: tuple[str, ...], selections: Mapping[str, Selection]) -> None:
    """Refuse `--validation-set-names` that leaves one of these sets without a name."""
    for name, selection in selections.items():
        number = number_of(name)
        if names and number is not None and number >= len(names):
            raise UserError(
                f"--validation-set-names has too few: {selection.prefixes[0]} of {selection.flag} "
                f"is validation set {number + 1} of the run; give a name for each dataset, in the "
                "order in which they first come"
            )


def _saved_fingerprints(saved: Mapping[str, Any], is_full: bool) -> dict[int, str]:
    fingerprints = {}
    for name, phases in saved.items():
        number = number_of(name)
        if number is not None and name == saved_name(f"valid-{number}", is_full):
            for phase in phases:
                for share in phase["sources"]:
                    fingerprints[number] = share["fingerprint"]
    return fingerprints
