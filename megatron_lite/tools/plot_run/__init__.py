"""Draw loss, learning rate, gradient norm and speed from training logs, ours or Megatron-LM's."""

import argparse
import io
from collections.abc import Sequence
from functools import partial

from megatron_lite.arguments.flags.overwrite import OVERWRITE
from megatron_lite.arguments.parser import command_line
from megatron_lite.arguments.values import local_path
from megatron_lite.messages import UserError, log
from megatron_lite.outputs import Inputs, Output, receipt_beside
from megatron_lite.tools.command import command
from megatron_lite.tools.plot_run.curves import read_curves
from megatron_lite.tools.plot_run.figure import draw_figure


@command
def main(argv: Sequence[str]) -> None:
    given = _parse_flags(argv)
    runs = [read_curves(path) for path in given.logs]
    figure = draw_figure(runs, labels=[str(path) for path in given.logs])
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)

    inputs = Inputs(paths=given.logs)
    output = Output("plot-run", "--output", receipt_beside(given.output), inputs, given.overwrite)
    output.write({given.output: image.getvalue()})
    log.info("wrote %s", given.output)


def _parse_flags(argv: Sequence[str]) -> argparse.Namespace:
    """Parse the command line with plain argparse, since declared flags cannot be positional."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "logs",
        nargs="+",
        type=partial(local_path, "the log"),
        metavar="LOG",
        help="a file with the standard output of a training run",
    )
    parser.add_argument(
        "--output",
        type=partial(local_path, "--output"),
        default="run.png",
        help="the PNG file to write (default run.png)",
    )
    parser.add_argument("--overwrite", action="store_true", help=OVERWRITE)
    given = parser.parse_intermixed_args(command_line(argv))
    if given.output.suffix.lower() != ".png":
        raise UserError(f"--output {given.output} must end in .png")
    return given
