"""One HTML page that compares runs. It holds its data and Plotly, so it needs no server or network.

The runs reach the page only as JSON, which `page.js` turns into text nodes and charts.
"""

import base64
import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from importlib.resources import files
from string import Template
from typing import Any

import numpy as np

from megatron_lite.messages import UserError
from megatron_lite.tools.plot_run.logs import LOSS
from megatron_lite.tools.plot_run.records import VALIDATION, Curve, RunRecord
from megatron_lite.tools.plot_run.table import Column
from megatron_lite.tools.plot_run.view import AXIS_TITLES, COLORS, FEW_POINTS, View, metric_names

# A curve has at most the first, and fewer down to the second if the page would pass the third.
MOST_POINTS = 2000
FEWEST_POINTS = 100
POINTS_OF_PAGE = 500_000


def make_page(records: Sequence[RunRecord], table: Sequence[Column], view: View) -> bytes:
    """Make a page with every metric of every run, which opens on `view`."""
    try:
        from plotly.offline import get_plotlyjs
    except ImportError:
        raise UserError("a page needs plotly; run: pip install 'megatron_lite[plot]'") from None

    points = _points_per_curve(records)
    data = {
        "runs": [_describe_run(record, points) for record in records],
        "table": [column._asdict() for column in table],
        "metrics": metric_names(records),
        "view": asdict(view),
        "axes": AXIS_TITLES,
        "colors": COLORS,
        "few_points": FEW_POINTS,
        "loss": LOSS,
        "validation": VALIDATION,
    }
    folder = files(__package__)
    plotly = get_plotlyjs()
    script = folder.joinpath("page.js").read_text("utf-8")
    page = Template(folder.joinpath("page.html").read_text("utf-8")).substitute(
        # With no "<", no name can close the element that holds the data.
        data=json.dumps(data, separators=(",", ":")).replace("<", r"\u003c"),
        plotly=plotly,
        script=script,
        allowed_scripts=f"'{_hash_of(plotly)}' '{_hash_of(script)}'",
    )
    return page.encode()


def _points_per_curve(records: Sequence[RunRecord]) -> int:
    """How many points a curve may keep. Short curves leave their share to the long ones."""
    lengths = [len(curve.values) for record in records for curve in record.curves.values()]
    points = MOST_POINTS
    while points > FEWEST_POINTS and np.minimum(lengths, points).sum() > POINTS_OF_PAGE:
        points = max(points // 2, FEWEST_POINTS)
    return points


def _describe_run(record: RunRecord, points: int) -> dict[str, Any]:
    curves = {name: _thinned(curve, points) for name, curve in record.curves.items()}
    steps = np.unique(np.concatenate([curve["steps"] for curve in curves.values()]))
    counters = {axis: _rounded(record.positions(steps, axis)) for axis in record.counters}
    return {
        "name": record.name,
        "curves": list(curves.items()),
        "counters": counters | {"steps": steps.tolist()},
        "scores": sorted(record.scores),
        "notices": record.notices,
    }


def _thinned(curve: Curve, points: int) -> dict[str, list[Any]]:
    """A curve's steps and values, with each stretch of a long one merged into one point.

    A merged point has the stretch's mean, and its lowest and highest values, so no spike is lost.
    """
    steps = curve.iterations.astype(np.int64)
    stretch = math.ceil(len(steps) / points)
    if stretch == 1:
        return {"steps": steps.tolist(), "values": _rounded(curve.values)}
    starts = np.arange(0, len(steps), stretch)
    counts = np.diff(starts, append=len(steps))
    return {
        "steps": steps[starts + counts // 2].tolist(),
        "values": _rounded(np.add.reduceat(curve.values, starts) / counts),
        "lows": _rounded(np.fmin.reduceat(curve.values, starts)),
        "highs": _rounded(np.fmax.reduceat(curve.values, starts)),
    }


def _rounded(values: np.ndarray) -> list[float | None]:
    """Each value to six digits, or None if it is not finite, which JSON cannot hold."""
    return [float(f"{x:.6g}") if math.isfinite(x) else None for x in values.tolist()]


def _hash_of(script: str) -> str:
    """A script's hash, by which the page's Content-Security-Policy lets only that script run."""
    digest = hashlib.sha256(script.encode()).digest()
    return f"sha256-{base64.b64encode(digest).decode()}"
