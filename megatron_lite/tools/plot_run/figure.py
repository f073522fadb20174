"""Drawing the curves of one or more training runs with matplotlib, in a panel for each metric."""

import io
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from megatron_lite.messages import UserError
from megatron_lite.tools.plot_run.logs import LOSS
from megatron_lite.tools.plot_run.records import VALIDATION, RunRecord
from megatron_lite.tools.plot_run.view import AXIS_TITLES, COLORS, FEW_POINTS, View, color_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_PANELS = 36
_PANEL_INCHES = (5.5, 3.4)
_LEGEND_ROW_INCHES = 0.22
_LEGEND_LETTERS_PER_INCH = 11
_LEGEND_ROWS_OF_PANEL = 16
_FEW_RUNS = 3


def draw_png(records: Sequence[RunRecord], view: View) -> bytes:
    """Draw a panel for each metric, with a colour for each run.

    For a single run, all the metrics of one pattern share a panel, with a colour for each.
    """
    try:
        from matplotlib.figure import Figure
        from matplotlib.lines import Line2D
    except ImportError:
        raise UserError("plots need matplotlib; run: pip install 'megatron_lite[plot]'") from None

    contents = view.metrics
    if len(records) > 1:
        contents = {name: [name] for names in view.metrics.values() for name in names}
    if len(contents) > MOST_PANELS:
        raise UserError(
            f"--metric asks for {len(contents)} panels, and a picture holds {MOST_PANELS}; ask "
            "for fewer, or give an --output that ends in .html"
        )

    columns = math.ceil(math.sqrt(len(contents)))
    rows = math.ceil(len(contents) / columns)
    panel_width, panel_height = _PANEL_INCHES
    width = panel_width * max(columns, 2)
    names = [_plain(record.name) for record in records]
    entry_letters = 8 + max(map(len, names))
    legend_columns = max(1, int(width * _LEGEND_LETTERS_PER_INCH / entry_letters))
    legend_height = _LEGEND_ROW_INCHES * math.ceil(len(records) / legend_columns)
    figure = Figure((width, panel_height * max(rows, 1.5) + legend_height), layout="constrained")

    for number, (title, metrics) in enumerate(contents.items(), 1):
        panel = figure.add_subplot(rows, columns, number)
        if len(metrics) > 1:
            panel.set_title(_plain(title))
            _draw_metrics_of_run(panel, records[0], metrics, view)
        else:
            panel.set_title(_plain(metrics[0]))
            _draw_runs(panel, records, metrics[0], view)
        _set_axes(panel, title, view)
    lines = [Line2D([], [], **_style_of(number, len(records))) for number in range(len(records))]
    figure.legend(lines, names, loc="outside lower center", ncols=legend_columns)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    return image.getvalue()


def _draw_runs(panel: "Axes", records: Sequence[RunRecord], metric: str, view: View) -> None:
    """Draw one metric of every run. The training loss has the validation losses as circles."""
    for number, record in enumerate(records):
        style = _style_of(number, len(records))
        if metric in record.curves:
            _draw_curve(panel, record, metric, view, style)
        for name in sorted(record.scores):
            if metric == LOSS and name.startswith(VALIDATION):
                circles = {"linestyle": "", "marker": "o", "markerfacecolor": "none"}
                _draw_curve(panel, record, name, view, style | circles)
                panel.set_title(f"{LOSS} (circles: validation)")


def _draw_metrics_of_run(
    panel: "Axes", record: RunRecord, metrics: Sequence[str], view: View
) -> None:
    """Draw several metrics of one run, such as one of each layer, with colours in their order."""
    from matplotlib import colormaps

    for number, metric in enumerate(metrics):
        color = colormaps["turbo"]((number + 0.5) / len(metrics))
        _draw_curve(panel, record, metric, view, {"color": color})
    has_one_family = len({metric.partition("/")[0] for metric in metrics}) == 1
    labels = [metric.partition("/")[2] if has_one_family else metric for metric in metrics]
    panel.legend(
        panel.lines,
        [_plain(label) for label in labels],
        fontsize="small",
        ncols=math.ceil(len(metrics) / _LEGEND_ROWS_OF_PANEL),
        loc="upper left",
        bbox_to_anchor=(1, 1),
    )


def _draw_curve(
    panel: "Axes", record: RunRecord, metric: str, view: View, style: dict[str, Any]
) -> None:
    curve = record.curves[metric]
    if view.smooth > 1 and metric not in record.scores:
        curve = curve.smoothed(view.smooth)
    marker = "." if len(curve.values) < FEW_POINTS else ""
    positions = record.positions(curve.iterations, view.axis)
    panel.plot(positions, curve.values, **{"marker": marker, "linewidth": 1.2, **style})


def _set_axes(panel: "Axes", title: str, view: View) -> None:
    panel.set_xlabel(AXIS_TITLES[view.axis])
    panel.grid(alpha=0.3)
    if view.log_x:
        panel.set_xscale("log")
    if view.log_y:
        panel.set_yscale("log", nonpositive="mask")
    elif title.endswith(" per second"):
        panel.set_ylim(bottom=0)


def _style_of(number: int, run_count: int) -> dict[str, Any]:
    """The colour and the dashes of a run's line."""
    dashes = ("-", "--", ":", "-.")[number // len(COLORS) % 4]
    if number > 0 and run_count <= _FEW_RUNS:  # so that one which matches the first hides nothing
        dashes = "--"
    return {"color": color_of(number), "linestyle": dashes}


def _plain(text: str) -> str:
    """Escape each "$", which would start a formula."""
    return text.replace("$", r"\$")
