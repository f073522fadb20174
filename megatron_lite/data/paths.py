"""From the data flags, and the files that they name, to each split's prefixes and weights."""

import math
import os
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from megatron_lite.arguments.flags.data import DEFAULT_SPLIT, SPLITS, DataConfig, split_bounds
from megatron_lite.arguments.parser import refuse_url
from megatron_lite.data.flat import split_in
from megatron_lite.data.indexed import prefix_of
from megatron_lite.data.sources import ReadOptions
from megatron_lite.files import read_text
from megatron_lite.limits import parse_json
from megatron_lite.messages import UserError, log


@dataclass(frozen=True)
class Selection:
    """The datasets that a flag gives one split. Without `bounds` it takes all of each."""

    flag: str
    prefixes: list[str]
    weights: list[float] | None = None
    bounds: list[float] | None = None
    once: bool = False  # each sample exactly once, whatever number is asked


def select(config: DataConfig, phase: int = 0) -> dict[str, Selection]:
    """What each split reads. Several validation sets are named valid-0, valid-1 and so on."""
    selections: dict[str, Selection] = {}
    for name, first in _select_splits(config).items():
        phases = [first]  # up to this one
        if name == "train" or first.bounds:
            for number, blend in enumerate(config.phase_data_path[:phase], 1):
                flag = f"blend {number} of --phase-data-path"
                phases.append(Selection(flag, *parse_blend(blend.split(), flag), first.bounds))
        selections |= _validation_sets(phases, config) if name == "valid" else {name: phases[-1]}
    return selections


def options_of(config: DataConfig) -> ReadOptions:
    if config.mock_data:
        return ReadOptions("mock")
    kind, unpacked = "flat" if config.data_dir else "indexed", config.sft and not config.sft_packing
    return ReadOptions(kind, config.token_bits or 0, config.sft, unpacked)


def split_of(name: str) -> str:
    return name.partition("-")[0]


def number_of(name: str) -> int | None:
    """The number in the name of one of several validation sets."""
    number = name.partition("-")[2]
    return int(number) if number.isdecimal() else None


def _validation_sets(phases: list[Selection], config: DataConfig) -> dict[str, Selection]:
    """The sets of the last of these phases."""
    valid = phases[-1]
    if config.multiple_validation_sets or config.full_validation:
        if valid.weights and not valid.bounds:
            log.warning("the weights of %s have no effect, as nothing is blended", valid.flag)
        valid = replace(valid, weights=None, once=config.full_validation)
    if config.multiple_validation_sets and valid.prefixes:
        numbered = sorted(zip(_numbers_of_last(phases), valid.prefixes, strict=True))
        return {f"valid-{n}": replace(valid, prefixes=[prefix]) for n, prefix in numbered}
    return {"valid": valid}


def _numbers_of_last(phases: list[Selection]) -> list[int]:
    """A number for each dataset of the last phase, in the order of their first mention in any."""
    numbers: dict[tuple[str, int], int] = {}
    for selection in phases:
        mentions = Counter[str]()  # a blend may list one dataset twice
        latest = []
        for prefix in selection.prefixes:
            path = os.path.realpath(prefix_of(prefix))
            mentions[path] += 1
            latest.append(numbers.setdefault((path, mentions[path]), len(numbers)))
    return latest


def _select_splits(config: DataConfig) -> dict[str, Selection]:
    if config.data_path or config.data_args_path:
        file = config.data_args_path
        flag = f"--data-args-path {file}" if file else "--data-path"
        words = read_text(file).split() if file else list(config.data_path)
        bounds = split_bounds(config.split or DEFAULT_SPLIT)
        return dict.fromkeys(SPLITS, Selection(flag, *parse_blend(words, flag), bounds))
    if config.split:
        log.warning("--split has no effect here: it cuts only --data-path and --data-args-path")
    if config.mock_data:
        return dict.fromkeys(SPLITS, Selection("--mock-data", [""], None, split_bounds("1,1,1")))
    if config.data_dir:
        return {
            name: Selection("--data-dir", [split_in(config.data_dir, word)])
            for name, word in {"train": "train", "valid": "val"}.items()
        }
    if file := config.per_split_data_args_path:
        given = {f'"{name}" in {file}': words for name, words in _read_per_split(file).items()}
    else:
        given = {f"--{name}-data-path": getattr(config, f"{name}_data_path") for name in SPLITS}
    return {
        name: Selection(flag, *parse_blend(list(words), flag))
        for name, (flag, words) in zip(SPLITS, given.items(), strict=True)
    }


def parse_blend(words: list[str], flag: str) -> tuple[list[str], list[float] | None]:
    """The prefixes, and their weights if there are any."""
    if "\0" in "".join(words):
        raise UserError(f"{flag} has a NUL in a name; give a text file that lists datasets")
    for word in words:  # the parser does not see those of a file or of a quoted blend
        refuse_url(flag, word)
    words = [os.path.expanduser(word) if word.startswith("~/") else word for word in words]
    numbers = [_number(word) for word in words]
    weights = [number for number in numbers[::2] if number is not None]
    if weights and 2 * len(weights) == len(words):
        for weight, prefix in zip(weights, words[1::2], strict=True):
            if not 0 < weight < math.inf:
                raise UserError(
                    f"{flag} gives {prefix} the weight {weight:g}; "
                    "give a weight above 0, or leave the dataset out"
                )
        return words[1::2], weights
    for word, number in zip(words, numbers, strict=True):
        if number is not None and not Path(f"{word}.idx").exists():
            raise UserError(
                f"{flag} has the weight {word}, but not one weight before each prefix; "
                "write it as 0.7 PREFIX 0.3 PREFIX, or give no weights"
            )
    return words, None


def _number(word: str) -> float | None:
    try:
        return float(word)
    except ValueError:
        return None


def _read_per_split(file: Path) -> dict[str, list[str]]:
    shape = 'write {"train": "0.7 PREFIX 0.3 PREFIX", "valid": ["PREFIX"], "test": null}'
    try:
        blends = parse_json(read_text(file))
    except ValueError as error:
        raise UserError(f"{file}: {error}; {shape}") from None
    if not isinstance(blends, dict):
        raise UserError(f"{file} does not hold a JSON object; {shape}")
    words: dict[str, list[str]] = {name: [] for name in SPLITS}
    for name, blend in blends.items():
        if name not in SPLITS or not isinstance(blend, str | list | None):
            raise UserError(f'{file}: "{name}" is not a split with its datasets; {shape}')
        words[name] = blend.split() if isinstance(blend, str) else list(map(str, blend or []))
    return words
