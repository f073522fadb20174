"""Compare training runs: print a table of them, and draw their metrics as a picture or a page."""

import argparse
from collections.abc import Sequence

from megatron_lite.arguments.flags.overwrite import OVERWRITE
from megatron_lite.arguments.parser import command_line
from megatron_lite.arguments.values import convert_path
from megatron_lite.limits import COUNT
from megatron_lite.messages import UserError, log
from megatron_lite.outputs import Inputs, Output, receipt_beside
from megatron_lite.storage.paths import without_credentials
from megatron_lite.tools.command import command
from megatron_lite.tools.plot_run.figure import draw_png
from megatron_lite.tools.plot_run.page import make_page
from megatron_lite.tools.plot_run.records import AXES, read_records
from megatron_lite.tools.plot_run.table import as_text, compare
from megatron_lite.tools.plot_run.view import View, choose_metrics, metric_names, require_axis


@command
def main(argv: Sequence[str]) -> None:
    given = _parse_flags(argv)
    records = read_records(given.runs)
    if given.list_metrics:
        log.info("%s", "\n".join(metric_names(records)))
        return
    require_axis(records, given.against)
    view = View(
        metrics=choose_metrics(records, given.metric),
        axis=given.against,
        log_x=given.log_x,
        log_y=given.log_y,
        smooth=given.smooth,
    )
    # A pattern's many metrics would make the table too wide to read.
    named = [name for name in given.metric if view.metrics[name] == [name]]
    table = compare(records, named)
    log.info("%s", as_text(table))

    if given.output.suffix.lower() == ".html":
        content = make_page(records, table, view)
    else:
        content = draw_png(records, view)
    inputs = Inputs(paths=[record.path for record in records])
    output = Output("plot-run", "--output", receipt_beside(given.output), inputs, given.overwrite)
    output.write({given.output: content})
    log.info("wrote %s", given.output)


def make_parser() -> argparse.ArgumentParser:
    """The tool's parser. It is plain argparse, since declared flags cannot be positional."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "runs",
        nargs="+",
        type=convert_path,
        metavar="RUN",
        help="a run's --save folder, a folder of such folders, or a file with the standard output "
        "of a run, ours or Megatron-LM's",
    )
    parser.add_argument(
        "--metric",
        action="append",
        default=[],
        metavar="NAME",
        help="a metric to draw, or a pattern such as 'grad norm/*'; repeat the flag for more "
        "(default: the loss, the learning rate, the gradient's norm and the speed)",
    )
    parser.add_argument(
        "--list-metrics", action="store_true", help="print the runs' metrics, and draw nothing"
    )
    parser.add_argument(
        "--against", choices=AXES, default="steps", help="the horizontal axis (default steps)"
    )
    parser.add_argument("--log-x", action="store_true", help="a logarithmic horizontal axis")
    parser.add_argument("--log-y", action="store_true", help="a logarithmic vertical axis")
    parser.add_argument(
        "--smooth",
        type=int,
        default=1,
        metavar="N",
        help="draw each training metric's mean over a window of N steps (default 1)",
    )
    parser.add_argument(
        "--output",
        type=convert_path,
        default="run.png",
        help="the picture (.png) or the interactive page (.html) to write (default run.png)",
    )
    parser.add_argument("--overwrite", action="store_true", help=OVERWRITE)
    return parser


def _parse_flags(argv: Sequence[str]) -> argparse.Namespace:
    """Parse the command line, and check the values that argparse does not."""
    words = [without_credentials(word) for word in command_line(argv)]  # argparse may quote them
    given = make_parser().parse_intermixed_args(words)
    if given.output.suffix.lower() not in (".png", ".html"):
        raise UserError(f"--output {given.output} must end in .png or .html")
    if not 1 <= given.smooth <= COUNT:
        raise UserError(f"--smooth {given.smooth} must be a number of steps, from 1 to {COUNT}")
    return given
