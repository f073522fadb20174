"""Choosing what to draw: the metrics, the axis, and each run's colour."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from megatron_lite.messages import UserError, listed
from megatron_lite.tools.plot_run.logs import LOSS, SPEED
from megatron_lite.tools.plot_run.records import RunRecord

AXIS_TITLES = {"steps": "steps", "tokens": "tokens", "flops": "FLOPs", "time": "training seconds"}
# Tableau's twenty, with the ten dark ones first. Further runs repeat them with another dash.
COLORS = (
    *("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd"),
    *("#8c564b", "#e377c2", "#7f7f7f", "#bcbd22", "#17becf"),
    *("#aec7e8", "#ffbb78", "#98df8a", "#ff9896", "#c5b0d5"),
    *("#c49c94", "#f7b6d2", "#c7c7c7", "#dbdb8d", "#9edae5"),
)
FEW_POINTS = 50  # a shorter curve gets a dot at each point


@dataclass(frozen=True, kw_only=True)
class View:
    """What a picture shows, and what a page shows when it opens."""

    metrics: dict[str, list[str]]  # for each name or pattern that was asked for, its metrics
    axis: str
    log_x: bool
    log_y: bool
    smooth: int  # steps


def metric_names(records: Sequence[RunRecord]) -> list[str]:
    """The names of all the runs' metrics, with "layer 2" before "layer 10"."""
    names = {name for record in records for name in record.curves}
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(9), name))


def choose_metrics(records: Sequence[RunRecord], patterns: Sequence[str]) -> dict[str, list[str]]:
    """Find the metrics of each name or pattern, or the usual four if there is none."""
    names = metric_names(records)
    if not patterns:
        return {name: [name] for name in _usual_metrics(records, names)}
    chosen = {}
    for pattern in patterns:
        matches = [name for name in names if name == pattern or fnmatchcase(name, pattern)]
        if not matches:
            nearest = difflib.get_close_matches(pattern, names, cutoff=0)
            raise UserError(
                f"no run has --metric {pattern!r}; the nearest are {listed(nearest)}, and "
                "--list-metrics prints them all. Those of each layer need a run with --log-layers"
            )
        chosen[pattern] = matches
    return chosen


def require_axis(records: Sequence[RunRecord], axis: str) -> None:
    """Refuse an axis that some run does not count."""
    for record in records:
        if axis not in record.counters:
            raise UserError(
                f"{record.path} is a log, which counts only steps; give the run's --save folder, "
                f"or remove --against {axis}"
            )


def color_of(number: int) -> str:
    return COLORS[number % len(COLORS)]


def _usual_metrics(records: Sequence[RunRecord], names: Sequence[str]) -> list[str]:
    speed = "tokens per second"
    if not all(speed in record.curves for record in records):
        speed = SPEED
    usual = [name for name in (LOSS, "learning rate", "grad norm", speed) if name in names]
    return usual or list(names[:4])  # a run that only evaluates has none of the usual
