"""The table that compares runs: how far each came, its losses, and the settings that differ."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from megatron_lite.arguments.flag import REQUIRED, defaults_of
from megatron_lite.arguments.sections import TRAINING_SECTIONS
from megatron_lite.tools.plot_run.logs import LOSS
from megatron_lite.tools.plot_run.records import VALIDATION, RunRecord, printable
from megatron_lite.training.logging.metrics_file import FINAL_SUFFIX

LAST_SHARE = 0.05  # of a run's steps, over which the table averages a training metric
# These say where a run's outputs go, and so differ between any two runs.
_PLACES = {"save", "tensorboard_dir", "wandb_exp_name", "wandb_run_id", "wandb_save_dir"}
_DEFAULTS = {name: x for section in TRAINING_SECTIONS for name, x in defaults_of(section).items()}


class Cell(NamedTuple):
    text: str
    number: float | None = None  # by which a page sorts


class Column(NamedTuple):
    heading: str
    cells: list[Cell]  # one for each run
    is_setting: bool = False


_EMPTY = Cell("-")


def compare(records: Sequence[RunRecord], metrics: Sequence[str]) -> list[Column]:
    """The table's columns. It shows `metrics` besides the training and validation losses."""
    columns = [
        Column("run", [Cell(record.name) for record in records]),
        Column("parameters", [_count(record.parameters) for record in records]),
        Column("steps", [_steps(_total(record, "steps")) for record in records]),
        Column("tokens", [_count(_total(record, "tokens")) for record in records]),
        Column("FLOPs", [_flops(_total(record, "flops")) for record in records]),
        Column("time", [_duration(_total(record, "time")) for record in records]),
    ]
    scores = {name.removesuffix(FINAL_SUFFIX) for record in records for name in record.scores}
    validations = sorted(name for name in scores if name.startswith(VALIDATION))
    for metric in dict.fromkeys([LOSS, *validations, *metrics]):
        columns.append(Column(metric, [_last_value(record, metric) for record in records]))
    columns = [column for column in columns if set(column.cells) != {_EMPTY}]
    return columns + _differing_settings(records)


def as_text(columns: Sequence[Column]) -> str:
    """Lay out the table for a terminal, with the runs' names to the left."""
    padded = []
    for number, column in enumerate(columns):
        texts = [column.heading, *(cell.text for cell in column.cells)]
        width = max(map(len, texts))
        align = str.ljust if number == 0 else str.rjust
        padded.append([align(text, width) for text in texts])
    return "\n".join("  ".join(row) for row in zip(*padded, strict=True))


def _total(record: RunRecord, axis: str) -> float | None:
    if axis not in record.counters:
        return None
    return float(record.counters[axis].values[-1])


def _last_value(record: RunRecord, metric: str) -> Cell:
    """A run's last score, or the mean of a training metric over its last steps."""
    curve = record.curves.get(metric + FINAL_SUFFIX) or record.curves.get(metric)
    if curve is None:
        return _EMPTY
    iterations, values = curve
    value = float(values[-1])
    if metric not in record.scores and math.isfinite(value):
        value = float(np.nanmean(values[iterations >= (1 - LAST_SHARE) * iterations[-1]]))
    if not math.isfinite(value):
        return Cell("nan")
    return Cell(f"{value:#.5g}".removesuffix("."), value)


def _steps(steps: float | None) -> Cell:
    return Cell(f"{steps:,.0f}", steps)


def _count(count: float | None) -> Cell:
    """A count as the field writes it, such as 124M."""
    if count is None:
        return _EMPTY
    scaled = count
    for suffix in ("", "k", "M", "B"):
        if scaled < 999.5:
            return Cell(f"{scaled:.3g}{suffix}", count)
        scaled /= 1000
    return Cell(f"{scaled:.3g}T", count)


def _flops(flops: float | None) -> Cell:
    if flops is None:
        return _EMPTY
    return Cell(f"{flops:.2e}", flops)


def _duration(seconds: float | None) -> Cell:
    if seconds is None:
        return _EMPTY
    if seconds < 120:
        return Cell(f"{seconds:.1f} s", seconds)
    if seconds < 7200:
        return Cell(f"{seconds / 60:.1f} min", seconds)
    return Cell(f"{seconds / 3600:.1f} h", seconds)


def _differing_settings(records: Sequence[RunRecord]) -> list[Column]:
    """A column for each setting that is not the same in all the runs that have settings."""
    names = {name for record in records for start in record.settings for name in start}
    columns = []
    for name in sorted(names - _PLACES):
        cells = [_setting(record, name) for record in records]
        known = {cell for cell, record in zip(cells, records, strict=True) if record.settings}
        if len(known) > 1:
            columns.append(Column(printable(name.replace("_", "-")), cells, is_setting=True))
    return columns


def _setting(record: RunRecord, name: str) -> Cell:
    """A run's value of a setting, as "0.01 -> 0.02" if a later start gave another."""
    if not record.settings:
        return Cell("?")
    first, *later = record.settings
    values = [first.get(name, _default(name))]
    if name == "load":  # at a later start, it only names the run's own checkpoint
        is_own = values[0] == first.get("save")
        return _EMPTY if is_own else Cell(_spelled(values[0]))
    for start in later:
        if name in start:
            values.append(_default(name) if start[name] is None else start[name])
    texts = [text for text, _ in itertools.groupby(map(_spelled, values))]
    number = values[-1] if type(values[-1]) in (int, float) else None
    return Cell(" -> ".join(texts), number)


def _default(name: str) -> Any:
    """A flag's default, or None if it has none or if its value follows from other flags."""
    default = _DEFAULTS.get(name)
    is_derived = type(default) is int and default == 0
    return None if default is REQUIRED or is_derived else default


def _spelled(value: Any) -> str:
    """A setting's value as a table shows it."""
    if value is None or value in ("", (), []):
        return _EMPTY.text
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list | tuple):
        return printable(" ".join(map(str, value)))
    return printable(str(value))
