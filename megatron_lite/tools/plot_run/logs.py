"""Parsing a training log, ours or Megatron-LM's, into a curve for each metric."""

import re
from collections import defaultdict

from megatron_lite.files import decode
from megatron_lite.messages import UserError
from megatron_lite.storage import AnyPath
from megatron_lite.training.logging.metrics_file import FINAL_SUFFIX

Curves = dict[str, dict[int, float]]  # by the metric's name, its value at each iteration

LOSS = "lm loss"
SPEED = "samples per second"

_STEP_LINE = re.compile(r"iteration +(?P<iteration>\d{1,18})/ *\d+ \|")
# The last validation of a run names its set. So does the test, which is not drawn.
_VALIDATION_LINE = re.compile(
    r"(?P<name>validation\S*) loss at iteration (?P<iteration>\d{1,18})"
    r"(?P<final> on [^|]*validation set)? \|"
)
# One "| name: number |" of a line. The closing bar keeps out a number that a killed job left half
# written.
_METRIC = re.compile(r"\| ([\w ()]+): +(-?\d+\.?\d*(?:E[+-]\d+)?) (?=\|)")


def read_curves(path: AnyPath) -> Curves:
    """Read a log's metrics and validation losses by iteration, named as in `metrics.jsonl`.

    Steps that a restart repeated replace the earlier ones. A metric that the log lacks is empty.
    """
    curves: Curves = defaultdict(dict)
    for line in decode(path.read_bytes(), "replace").splitlines():
        metrics = {name: float(value) for name, value in _METRIC.findall(line)}
        validation = _VALIDATION_LINE.search(line)
        step = _STEP_LINE.search(line)
        if validation and "lm loss value" in metrics:
            _add_validation(curves, validation, metrics["lm loss value"])
        elif step:
            _add_step(curves, int(step["iteration"]), metrics)

    if not any(curves.values()):
        raise UserError(
            f"{path} has no line like 'iteration 10/ 500 | ... | lm loss: 4.2E+00 |'; give a "
            "run's folder, or its standard output, which with Megatron-LM is that of its last rank"
        )
    return curves


def _add_validation(curves: Curves, line: re.Match[str], loss: float) -> None:
    name = f"{LOSS} {line['name']}"
    iteration = int(line["iteration"])
    if line["final"] and iteration in curves[name]:  # both are drawn, as their batches differ
        name += FINAL_SUFFIX
    curves[name][iteration] = loss


def _add_step(curves: Curves, iteration: int, metrics: dict[str, float]) -> None:
    """Add one step's metrics to the curves, first dropping the points that a restart has undone."""
    for curve in curves.values():
        while curve and next(reversed(curve)) >= iteration:
            curve.popitem()

    milliseconds = metrics.get("elapsed time per iteration (ms)")
    if milliseconds:
        metrics[SPEED] = 1000 * metrics.get("global batch size", 0) / milliseconds
    for name, value in metrics.items():
        curves[name][iteration] = value
