"""Draw loss, learning rate, gradient norm and speed from training logs, ours or Megatron-LM's."""

import argparse
import io
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from megatron_lite.arguments.flags.preprocess import OVERWRITE
from megatron_lite.arguments.parser import command_line, local_path
from megatron_lite.files import decode
from megatron_lite.messages import UserError, log
from megatron_lite.outputs import Inputs, Output, receipt_beside
from megatron_lite.tools.command import command

SPEED = "samples per second"
PANELS = ("lm loss", "learning rate", "grad norm", SPEED)
STEP = re.compile(r"iteration +(\d+)/ *\d+ \|")
# The last validation of a run names its set. So does the test, which is not drawn.
VALIDATION = re.compile(r"(validation\S*) loss at iteration (\d+)( on [^|]*validation set)? \|")
# The closing bar keeps out a number that a killed job left half written.
FIGURE = re.compile(r"\| ([\w ()]+): +(-?\d+\.?\d*(?:E[+-]\d+)?) (?=\|)")


def read_curves(path: Path) -> dict[str, dict[int, float]]:
    """Each figure by iteration. Steps that a restart repeated replace the earlier ones."""
    if path.is_dir():
        raise UserError(f"{path} is a folder; give a run's output, as `| tee run.log` keeps it")
    curves: dict[str, dict[int, float]] = defaultdict(dict)
    for line in decode(path.read_bytes(), "replace").splitlines():
        figures = {name: float(value) for name, value in FIGURE.findall(line)}
        if (match := VALIDATION.search(line)) and "lm loss value" in figures:
            name = match[1]
            iteration = int(match[2])
            if match[3] and iteration in curves[name]:  # both are drawn, as their batches differ
                name += " (final)"
            curves[name][iteration] = figures["lm loss value"]
        elif match := STEP.search(line):
            iteration = int(match[1])
            for curve in curves.values():
                while curve and next(reversed(curve)) >= iteration:
                    curve.popitem()
            if milliseconds := figures.get("elapsed time per iteration (ms)"):
                figures[SPEED] = 1000 * figures.get("global batch size", 0) / milliseconds
            for name in figures.keys() & PANELS:
                curves[name][iteration] = figures[name]
    if not curves.keys() & PANELS:
        raise UserError(
            f"{path} has no line like 'iteration 10/ 500 | ... | lm loss: 4.2E+00 |'; give a "
            "run's standard output, which with Megatron-LM is that of its last rank"
        )
    return curves


def draw(logs: Sequence[Path]) -> Any:
    runs = [read_curves(path) for path in logs]
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UserError("plots need matplotlib; run: pip install 'megatron_lite[plot]'") from None

    figure = Figure((11, 7), layout="constrained")
    for name, panel in zip(PANELS, figure.subplots(2, 2, sharex=True).flat, strict=True):
        panel.set(title=name, xlabel="iteration")
        panel.grid(alpha=0.3)
        for number, curves in enumerate(runs):
            # Later runs are dashed, so that one which matches the first does not hide it.
            points, style = curves[name], f"C{number % 10}{'--' if number else '-'}"
            panel.plot([*points], [*points.values()], style, marker="." * (len(points) < 50))
    losses, labels = figure.axes[0], [str(path).replace("$", r"\$") for path in logs]
    for number, curves in enumerate(runs):
        for name in (name for name in curves if name.startswith("validation")):
            losses.plot([*curves[name]], [*curves[name].values()], f"C{number % 10}o", mfc="none")
            losses.set_title("lm loss (circles: validation)")
    figure.legend(losses.lines[: len(runs)], labels, loc="outside lower center", ncols=2)
    figure.axes[3].set_ylim(bottom=0)
    return figure


@command
def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    log_file = partial(local_path, "the log")
    png_file = partial(local_path, "--output")
    parser.add_argument("logs", nargs="+", type=log_file, metavar="LOG", help="a run's output")
    parser.add_argument(
        "--output", type=png_file, default="run.png", help="the PNG (default run.png)"
    )
    parser.add_argument("--overwrite", action="store_true", help=OVERWRITE)
    given = parser.parse_intermixed_args(command_line(argv))
    if given.output.suffix.lower() != ".png":
        raise UserError(f"--output {given.output} must end in .png")
    image = io.BytesIO()
    draw(given.logs).savefig(image, format="png", dpi=110)
    inputs = Inputs(paths=given.logs)
    output = Output("plot-run", "--output", receipt_beside(given.output), inputs, given.overwrite)
    output.write({given.output: image.getvalue()})
    log.info("wrote %s", given.output)
