"""Drawing the curves of one or more training runs with matplotlib, in a panel for each metric."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from megatron_lite.messages import UserError
from megatron_lite.tools.plot_run.curves import LOSS, SPEED, TRAINING_METRICS, Curves

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_FEW_POINTS = 50  # a shorter curve gets a dot at each point


def draw_figure(runs: Sequence[Curves], labels: Sequence[str]) -> "Figure":
    """Draw a 2x2 figure of the training metrics, with one color and one label for each run."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UserError("plots need matplotlib; run: pip install 'megatron_lite[plot]'") from None

    figure = Figure((11, 7), layout="constrained")
    panels = dict(zip(TRAINING_METRICS, figure.subplots(2, 2, sharex=True).flat, strict=True))
    for metric, panel in panels.items():
        _draw_metric(panel, metric, runs)
    training_lines = list(panels[LOSS].lines)
    _draw_validation_losses(panels[LOSS], runs)
    panels[SPEED].set_ylim(bottom=0)

    escaped_labels = [label.replace("$", r"\$") for label in labels]  # "$" would start a formula
    figure.legend(training_lines, escaped_labels, loc="outside lower center", ncols=2)
    return figure


def _draw_metric(panel: "Axes", metric: str, runs: Sequence[Curves]) -> None:
    panel.set(title=metric, xlabel="iteration")
    panel.grid(alpha=0.3)
    for number, curves in enumerate(runs):
        curve = curves[metric]
        # Later runs are dashed, so that one which matches the first does not hide it.
        line_style = "-" if number == 0 else "--"
        marker = "." if len(curve) < _FEW_POINTS else ""
        panel.plot(list(curve), list(curve.values()), _color(number) + line_style, marker=marker)


def _draw_validation_losses(panel: "Axes", runs: Sequence[Curves]) -> None:
    """Add each run's validation losses to the panel of the training loss, as open circles."""
    for number, curves in enumerate(runs):
        for name, curve in curves.items():
            if name.startswith("validation"):
                style = _color(number) + "o"
                panel.plot(list(curve), list(curve.values()), style, markerfacecolor="none")
                panel.set_title(f"{LOSS} (circles: validation)")


def _color(run_number: int) -> str:
    """A run's color in matplotlib's default cycle of ten."""
    return f"C{run_number % 10}"
