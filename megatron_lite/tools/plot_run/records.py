"""What is known of each run to compare: its curves, its counters and its settings."""

import math
import os
from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from megatron_lite.arguments.flag import defaults_of
from megatron_lite.arguments.flags.fp8 import Fp8Config
from megatron_lite.arguments.flags.optimizer import PrecisionConfig
from megatron_lite.arguments.flags.parallel import ParallelConfig
from megatron_lite.limits import FLOAT32
from megatron_lite.messages import UserError, log
from megatron_lite.storage import AnyPath, absolute
from megatron_lite.tools.plot_run.logs import LOSS, SPEED, read_curves
from megatron_lite.training.logging import metrics_file
from megatron_lite.training.logging.metrics_file import METRICS, Line, has_metrics

# What a curve can be drawn against, with the counter of `metrics.jsonl` behind each.
AXES = {"steps": "iteration", "tokens": "tokens", "flops": "flops", "time": "seconds"}
VALIDATION = f"{LOSS} validation"  # the start of the name of each validation loss

_NO_METRICS = {"version", "kind", *metrics_file.COUNTERS}
# No start inherits the precision or the layout, so one that leaves out such a flag has its default.
_NOT_INHERITED = {
    name
    for section in (PrecisionConfig, Fp8Config, ParallelConfig)
    for name in defaults_of(section)
}


class Curve(NamedTuple):
    """One metric of one run. A value that was not finite is NaN."""

    iterations: np.ndarray  # in rising order
    values: np.ndarray

    def smoothed(self, steps: int) -> "Curve":
        """Replace each value by the mean over a window of this many steps around it."""
        # The window is narrower near the start, where a loss falls too fast for a one-sided mean.
        reach = np.minimum(steps // 2, self.iterations - self.iterations[0])
        starts = np.searchsorted(self.iterations, self.iterations - reach)
        ends = np.searchsorted(self.iterations, self.iterations + reach, side="right")
        # Each window has its own sum, since one NaN would spoil all the rest of a running sum.
        borders = np.stack([starts, ends], axis=1).ravel()
        sums = np.add.reduceat(np.append(self.values, 0), borders)[::2]
        return Curve(self.iterations, sums / (ends - starts))


@dataclass(kw_only=True)
class RunRecord:
    """One run, as its folder or its log tells it. A log has only curves."""

    name: str
    path: AnyPath
    curves: dict[str, Curve]
    counters: dict[str, Curve]  # by the names in AXES
    scores: set[str]  # the names of the curves that come from evaluations
    parameters: float | None = None
    settings: list[dict[str, Any]] = field(default_factory=list)  # at each start that changed any
    notices: list[str] = field(default_factory=list)

    def positions(self, iterations: np.ndarray, axis: str) -> np.ndarray:
        """The run's count of steps, tokens, FLOPs or seconds at each of these iterations."""
        return np.interp(iterations, *self.counters[axis])


def read_records(paths: Sequence[AnyPath]) -> list[RunRecord]:
    """Read each path, which is a run's folder, a folder of those, a `metrics.jsonl` or a log."""
    found = list(dict.fromkeys(run for path in paths for run in _runs_at(path)))
    records = []
    for name, path in zip(_names_of(found), found, strict=True):
        record = _read_folder(name, path) if path.is_dir() else _read_log(name, path)
        if record:
            records.append(record)
        else:
            log.warning("%s is left out, as it has taken no step yet", printable(str(path)))
    if not records:
        raise UserError("no run has taken a step; try again once one has printed a log line")
    return records


def printable(text: str) -> str:
    """Escape control characters, which would act on a terminal, and bytes that are not UTF-8."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)


def _runs_at(path: AnyPath) -> list[AnyPath]:
    """The folders of the runs, or the one log, that a path stands for."""
    if path.name == METRICS and path.is_file():
        return [path.parent]
    if not path.is_dir() or has_metrics(path):
        return [path]
    folders: list[AnyPath] = list(filter(has_metrics, path.iterdir()))
    if not folders:
        raise UserError(
            f"{path} has no {METRICS}, and nor has any folder in it; give a run's --save folder, "
            "or its output, as `| tee run.log` keeps it"
        )
    return sorted(folders, key=str)


def _names_of(paths: Sequence[AnyPath]) -> list[str]:
    """Name each run by its path, without the folder that holds them all."""
    parts = [absolute(path).split("/") for path in paths]
    shared = len(os.path.commonprefix([each[:-1] for each in parts]))  # noqa: RUF071
    return [printable("/".join(each[shared:])) for each in parts]


def _read_log(name: str, path: AnyPath) -> RunRecord:
    curves = {}
    for metric, points in read_curves(path).items():
        if points:
            curves[metric] = _as_curve(array("d", [x for point in points.items() for x in point]))
    steps = np.unique(np.concatenate([curve.iterations for curve in curves.values()]))
    return RunRecord(
        name=name,
        path=path,
        curves=curves,
        counters={"steps": Curve(steps, steps)},
        scores={metric for metric in curves if metric.startswith(VALIDATION)},
    )


def _read_folder(name: str, folder: AnyPath) -> RunRecord | None:
    """Read a run's `metrics.jsonl`. Returns None if that has no step or evaluation yet."""
    record = RunRecord(name=name, path=folder, curves={}, counters={}, scores=set())
    # Each array has an iteration, a value, an iteration, and so on. A long run has millions.
    points: dict[str, array[float]] = defaultdict(lambda: array("d"))
    counts: dict[str, array[float]] = defaultdict(lambda: array("d"))
    for line in metrics_file.read_lines(folder):
        if line["kind"] == metrics_file.START:
            _note_start(record, line)
            continue
        for axis, counter in AXES.items():
            counts[axis].extend((line["iteration"], line[counter]))
        metrics = _metrics_of(line)
        for metric, value in metrics.items():
            points[metric].extend((line["iteration"], value))
        if line["kind"] != metrics_file.STEP:
            record.scores.update(map(printable, metrics))
        if isinstance(line.get("notices"), list):
            record.notices += [printable(str(notice)) for notice in line["notices"]]

    record.curves = {printable(metric): _as_curve(pairs) for metric, pairs in points.items()}
    record.counters = {axis: _as_curve(pairs) for axis, pairs in counts.items()}
    return record if record.curves else None


def _note_start(record: RunRecord, line: Line) -> None:
    """Keep a start's settings. Of a later start's, those that it inherited are no change.

    A flag that has gone back to its default is kept as None.
    """
    settings = line.get("settings")
    inherited = line.get("inherited")
    if isinstance(settings, dict):
        if record.settings and isinstance(inherited, list):
            dropped = _NOT_INHERITED & (record.settings[-1].keys() - settings.keys())
            settings = {name: value for name, value in settings.items() if name not in inherited}
            settings |= dict.fromkeys(dropped)
        record.settings.append(settings)
    if _is_number(line.get("parameters")):
        record.parameters = line["parameters"]


def _metrics_of(line: Line) -> dict[str, float]:
    """A line's numbers by name, with NaN for null, and with the speed that a log gives."""
    metrics = {}
    for name, value in line.items():
        if name not in _NO_METRICS and (value is None or _is_number(value)):
            metrics[name] = math.nan if value is None else value
    if metrics.get("step seconds") and "batch size" in metrics:
        metrics[SPEED] = metrics["batch size"] / metrics["step seconds"]
    return metrics


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= FLOAT32


def _as_curve(pairs: "array[float]") -> Curve:
    """Make a curve of alternating iterations and values."""
    iterations, values = np.frombuffer(pairs).reshape(-1, 2).T
    order = np.argsort(iterations, kind="stable")
    return Curve(iterations[order], values[order])
