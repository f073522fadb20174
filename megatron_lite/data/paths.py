"""From the data flags, and the files that they name, to each split's prefixes and weights."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from megatron_lite.arguments.flags.data import DEFAULT_SPLIT, SPLITS, DataConfig, split_bounds
from megatron_lite.data.flat import split_in
from megatron_lite.data.indexed import prefix_of
from megatron_lite.data.sources import ReadOptions
from megatron_lite.files import read_text, typed_words
from megatron_lite.limits import parse_json
from megatron_lite.messages import UserError, log
from megatron_lite.storage import AnyPath, as_path, real
from megatron_lite.storage.paths import has_scheme


@dataclass(frozen=True)
class Selection:
    """The datasets that the flags give one split, before any of them is opened."""

    flag: str  # where the user gave them, for messages
    prefixes: list[str]
    weights: list[float] | None = None
    bounds: list[float] | None = None  # where --split cuts each dataset; None takes all of it
    once: bool = False  # each sample comes exactly once, whatever number is asked


class WeightedPrefixes(NamedTuple):
    """The datasets of a blend, and their weights if the user gave any."""

    prefixes: list[str]
    weights: list[float] | None


def select(config: DataConfig, phase: int = 0) -> dict[str, Selection]:
    """The datasets of each split in one phase of training, by the split's name.

    Several validation sets are named valid-0, valid-1 and so on.
    """
    selections: dict[str, Selection] = {}
    for name, first in _select_first_phase(config).items():
        phases = [first]  # up to and including `phase`
        if name == "train" or first.bounds:  # with --split, every split follows the new blend
            for number, blend in enumerate(config.phase_data_path[:phase], 1):
                flag = f"blend {number} of --phase-data-path"
                phases.append(_parse_selection(blend.split(), flag, first.bounds))
        if name == "valid":
            selections.update(_validation_sets(phases, config))
        else:
            selections[name] = phases[-1]
    return selections


def options_of(config: DataConfig) -> ReadOptions:
    """Gather the flags that say how the data's files are read."""
    if config.mock_data:
        return ReadOptions(kind="mock")
    return ReadOptions(
        kind="flat" if config.data_dir else "indexed",
        token_bits=config.token_bits or 0,
        sft=config.sft,
        unpacked=config.sft and not config.sft_packing,
    )


def split_of(name: str) -> str:
    """The split to which a name belongs: "valid" for both "valid" and "valid-1"."""
    return name.partition("-")[0]


def number_of(name: str) -> int | None:
    """The number in the name of one of several validation sets, or None for any other name."""
    number = name.partition("-")[2]
    return int(number) if number.isdecimal() else None


def _validation_sets(phases: list[Selection], config: DataConfig) -> dict[str, Selection]:
    """The validation sets of the last of these phases, by name."""
    valid = phases[-1]
    if config.multiple_validation_sets or config.full_validation:
        if valid.weights and not valid.bounds:
            log.warning("the weights of %s have no effect, as nothing is blended", valid.flag)
        valid = replace(valid, weights=None, once=config.full_validation)
    if not config.multiple_validation_sets or not valid.prefixes:
        return {"valid": valid}
    numbered = sorted(zip(_numbers_in_last_phase(phases), valid.prefixes, strict=True))
    return {f"valid-{number}": replace(valid, prefixes=[prefix]) for number, prefix in numbered}


def _numbers_in_last_phase(phases: list[Selection]) -> list[int]:
    """Number the datasets of all phases by their first mention, and return the last phase's."""
    numbers: dict[tuple[str, int], int] = {}
    numbers_in_phase: list[int] = []
    for selection in phases:
        mentions = Counter[str]()  # a blend may list one dataset twice
        numbers_in_phase = []
        for prefix in selection.prefixes:
            path = real(prefix_of(prefix))
            mentions[path] += 1
            mention = (path, mentions[path])
            if mention not in numbers:
                numbers[mention] = len(numbers)
            numbers_in_phase.append(numbers[mention])
    return numbers_in_phase


def _select_first_phase(config: DataConfig) -> dict[str, Selection]:
    """The datasets of each split before any phase transition, from whichever flag gives them."""
    if config.data_path or config.data_args_path:
        return dict.fromkeys(SPLITS, _select_blend_to_cut(config))
    if config.split:
        log.warning("--split has no effect here: it cuts only --data-path and --data-args-path")
    if config.mock_data:
        return dict.fromkeys(SPLITS, Selection("--mock-data", [""], bounds=split_bounds("1,1,1")))
    if config.data_dir:
        return {
            "train": Selection("--data-dir", [split_in(config.data_dir, "train")]),
            "valid": Selection("--data-dir", [split_in(config.data_dir, "val")]),
        }
    if config.per_split_data_args_path:
        file = config.per_split_data_args_path
        return {
            name: _parse_selection(words, f'"{name}" in {file}')
            for name, words in _read_per_split(file).items()
        }
    return {
        "train": _parse_selection(config.train_data_path, "--train-data-path"),
        "valid": _parse_selection(config.valid_data_path, "--valid-data-path"),
        "test": _parse_selection(config.test_data_path, "--test-data-path"),
    }


def _select_blend_to_cut(config: DataConfig) -> Selection:
    """The one blend, of --data-path or --data-args-path, that --split cuts into three."""
    if config.data_args_path:
        flag = f"--data-args-path {config.data_args_path}"
        words = typed_words(read_text(config.data_args_path))
    else:
        flag = "--data-path"
        words = list(config.data_path)
    return _parse_selection(words, flag, split_bounds(config.split or DEFAULT_SPLIT))


def _parse_selection(
    words: Sequence[str], flag: str, bounds: list[float] | None = None
) -> Selection:
    blend = parse_blend(list(words), flag)
    return Selection(flag, blend.prefixes, blend.weights, bounds)


def parse_blend(words: list[str], flag: str) -> WeightedPrefixes:
    """Parse Megatron's spelling of a blend: `0.7 PREFIX 0.3 PREFIX`, or prefixes alone."""
    if "\0" in "".join(words):
        raise UserError(f"{flag} has a NUL in a name; give a text file that lists datasets")
    # The parser does not see the words of a file or of a quoted blend.
    words = [str(as_path(word)) if has_scheme(word) else word for word in words]
    words = [os.path.expanduser(word) if word.startswith("~/") else word for word in words]
    numbers = [_as_number(word) for word in words]

    weights = [number for number in numbers[::2] if number is not None]
    if weights and 2 * len(weights) == len(words):
        prefixes = words[1::2]
        for weight, prefix in zip(weights, prefixes, strict=True):
            if not 0 < weight < math.inf:
                raise UserError(
                    f"{flag} gives {prefix} the weight {weight:g}; "
                    "give a weight above 0, or leave the dataset out"
                )
        return WeightedPrefixes(prefixes, weights)

    for word, number in zip(words, numbers, strict=True):
        if number is not None and not Path(f"{word}.idx").exists():
            raise UserError(
                f"{flag} has the weight {word}, but not one weight before each prefix; "
                "write it as 0.7 PREFIX 0.3 PREFIX, or give no weights"
            )
    return WeightedPrefixes(words, None)


def _as_number(word: str) -> float | None:
    try:
        return float(word)
    except ValueError:
        return None


def _read_per_split(file: AnyPath) -> dict[str, list[str]]:
    """Read the JSON file of --per-split-data-args-path, as the words of each split's blend."""
    remedy = 'write {"train": "0.7 PREFIX 0.3 PREFIX", "valid": ["PREFIX"], "test": null}'
    try:
        blends = parse_json(read_text(file))
    except ValueError as error:
        raise UserError(f"{file}: {error}; {remedy}") from None
    if not isinstance(blends, dict):
        raise UserError(f"{file} does not hold a JSON object; {remedy}")
    words: dict[str, list[str]] = {name: [] for name in SPLITS}
    for name, blend in blends.items():
        if name not in SPLITS or not isinstance(blend, str | list | None):
            raise UserError(f'{file}: "{name}" is not a split with its datasets; {remedy}')
        if isinstance(blend, str):
            words[name] = typed_words(blend)
        elif isinstance(blend, list):
            words[name] = [str(word) for word in blend]
    return words
