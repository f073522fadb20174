"""Comparing runs' folders: the table, the axes, the picture, and the page in a real browser."""

import html
import json
import re
import shutil
import subprocess

import numpy as np
import pytest

from megatron_lite.tools import plot_run
from megatron_lite.tools.plot_run.records import Curve, read_records
from tests.models import TINY
from tests.ranks import train

MARKUP = ["<script>", "<img src=x onerror=alert(1)>", "<!--", "$\\a$ & <b>"]


def write_run(folder, losses, settings=(), **metrics):
    """A run of 100 tokens, 1e6 FLOPs and 2 seconds a step. `metrics` are those of every step."""
    folder.mkdir(parents=True)
    lines = [{"kind": "start", "iteration": 0, "parameters": 1500, "settings": dict(settings)}]
    for step, loss in enumerate(losses, 1):
        lines.append({"kind": "step", "iteration": step, "lm loss": loss, **metrics})
    with open(folder / "metrics.jsonl", "w") as file:
        for line in lines:
            step = line["iteration"]
            counts = {"samples": step, "tokens": 100 * step, "flops": 1e6 * step}
            print(json.dumps({"version": 1, **line, **counts, "seconds": 2 * step}), file=file)
    return folder


@pytest.fixture
def plot(tmp_path, capsys, monkeypatch):
    """Runs the tool in the test's folder, and returns its table as a dict for each run's name."""
    pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)

    def run(*words):
        capsys.readouterr()
        assert plot_run.main([*words, "--overwrite"]) == 0
        *lines, _ = capsys.readouterr().out.splitlines()
        headings, *rows = (re.split(r"  +", x) for x in lines if not x.startswith("notice"))
        return {row[0]: dict(zip(headings[1:], row[1:], strict=True)) for row in rows}

    return run


def data_of(page):
    return json.loads(re.search(r'id="data">(.*?)</script>', page.read_text())[1])


def test_the_table_has_real_runs_results_and_only_the_settings_that_differ(plot, tmp_path):
    flags = f"{TINY} --eval-iters 1 --save {tmp_path}/runs"
    [result] = train(f"{flags}/a --seed 1234").succeeded().results
    train(f"{flags}/b --swiglu --exit-interval 2").succeeded()
    train(f"{flags}/b --load {tmp_path}/runs/b --clip-grad 2").succeeded()

    table = plot("runs", "--metric", "learning rate")
    assert list(table["a"])[7:] == ["learning rate", "clip-grad", "exit-interval", "swiglu"]
    assert float(table["a"]["lm loss"]) == pytest.approx(result.loss, rel=1e-4)
    assert float(table["a"]["lm loss validation"]) == pytest.approx(result.validation_loss, 1e-4)
    assert float(table["a"]["FLOPs"]) == pytest.approx(result.flops, rel=1e-2)
    assert (table["a"]["swiglu"], table["b"]["swiglu"]) == ("no", "yes")
    assert (table["a"]["clip-grad"], table["b"]["clip-grad"]) == ("1.0", "1.0 -> 2.0")
    assert table["b"]["steps"] == "4"


def test_a_precision_that_a_later_start_left_out_shows_as_a_change(plot, tmp_path):
    flags = f"{TINY} --save {tmp_path}/runs"
    train(f"{flags}/a --bf16").succeeded()
    train(f"{flags}/b --bf16 --exit-interval 2").succeeded()
    train(f"{flags}/b --load {tmp_path}/runs/b").succeeded()
    assert [row["bf16"] for row in plot("runs").values()] == ["yes", "yes -> no"]


def test_a_training_metric_is_the_mean_of_the_last_steps_and_a_diverged_run_says_so(plot, tmp_path):
    write_run(tmp_path / "sound", [9] * 37 + [1, 2, 3])
    write_run(tmp_path / "diverged", [9, 1, None])
    table = plot("sound", "diverged/metrics.jsonl", "--log-y", "--smooth", "3")
    assert list(table["sound"].values()) == ["1.5k", "40", "4k", "4.00e+07", "80.0 s", "2.0000"]
    assert table["diverged"]["lm loss"] == "nan"


@pytest.mark.parametrize(
    ("axis", "per_step"), [("steps", 1), ("tokens", 100), ("flops", 1e6), ("time", 2)]
)
def test_a_picture_draws_the_metric_against_the_axis(plot, tmp_path, monkeypatch, axis, per_step):
    from matplotlib.figure import Figure

    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    layers = {f"size/layer {number}": number for number in (10, 2)}
    write_run(tmp_path / "a", [5, 4, 3], **layers)
    plot("a", "--against", axis, "--metric", "lm loss", "--metric", "size/*")
    loss, sizes = figures[0].axes
    [line] = loss.lines
    assert line.get_xydata().tolist() == [[per_step, 5], [2 * per_step, 4], [3 * per_step, 3]]
    assert [text.get_text() for text in sizes.get_legend().texts] == ["layer 2", "layer 10"]


def test_smoothing_keeps_a_straight_start_and_a_nan_spoils_only_its_neighbours():
    curve = Curve(np.arange(1, 9), np.array([9, 8, 7, 3, np.nan, 2, 2, 5]))
    expected = [9, 8, 6, np.nan, np.nan, np.nan, 3, 3.5]
    np.testing.assert_allclose(curve.smoothed(3).values, expected)


def test_a_run_that_has_just_begun_or_is_in_the_middle_of_a_line_stops_nothing(plot, tmp_path):
    write_run(tmp_path / "runs/new", [])
    going = write_run(tmp_path / "runs/going", [3, 2], odd=[1], huge=10**400) / "metrics.jsonl"
    going.write_text(going.read_text() + '{"version": 1, "kind": "st')
    assert list(plot("runs")) == ["going"]
    assert list(read_records([going])[0].curves) == ["lm loss"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a --metric lm_loss", "the nearest are lm loss"),
        ("a b.log --against tokens", "b.log is a log, which counts only steps"),
        ("empty", "empty has no metrics.jsonl"),
        ("missing", "missing: No such file"),
        ("new", "no run has taken a step"),
        ("a b.log --metric size/*", "asks for 40 panels"),
        ("a --smooth 0", "--smooth 0 must be"),
        ("a --output a.pdf", "must end in .png or .html"),
    ],
)
def test_bad_input_gets_one_message_and_no_file(plot, tmp_path, capsys, words, message):
    write_run(tmp_path / "a", [3, 2], **{f"size/{number}": 1 for number in range(40)})
    write_run(tmp_path / "new", [])
    (tmp_path / "empty").mkdir()
    (tmp_path / "b.log").write_text(" iteration 1/ 9 | lm loss: 1.5E+00 |\n")
    assert plot_run.main(words.split()) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run.png").exists()


def test_a_name_cannot_act_on_the_terminal(plot, tmp_path):
    write_run(tmp_path / "\x1b[2J", [3], {"recipe": "a\nb"})
    write_run(tmp_path / "plain", [3])
    assert plot(".")["\\x1b[2J"]["recipe"] == "a\\nb"


def test_a_page_thins_a_long_run_and_keeps_its_spike(plot, tmp_path):
    pytest.importorskip("plotly")
    write_run(tmp_path / "long", [2] * 7001 + [50] + [2] * 2998)
    plot("long", "--output", "a.html")
    [run] = data_of(tmp_path / "a.html")["runs"]
    curve = dict(run["curves"])["lm loss"]
    assert len(curve["steps"]) == 2000
    assert curve["steps"][curve["highs"].index(50)] == pytest.approx(7002, abs=2)
    assert run["counters"]["tokens"] == [100 * step for step in curve["steps"]]


@pytest.fixture
def page_of_18_runs(plot, tmp_path):
    pytest.importorskip("plotly")
    for number, name in enumerate([*MARKUP, *"abcdefghijklmn"]):
        settings = {"lr": number, "recipe": f"</script>{name}"}
        write_run(tmp_path / "runs" / name, [5, number], settings, notices=[f"</script>{name}"])
    plot("runs", "--output", "a.html")
    return tmp_path / "a.html"


def test_markup_in_a_name_or_a_setting_reaches_the_page_only_as_data(page_of_18_runs):
    names = [run["name"] for run in data_of(page_of_18_runs)["runs"]]
    assert len(names) == 18 and set(MARKUP) < set(names)
    assert "<img src=x" not in page_of_18_runs.read_text()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_draws_18_runs_and_shows_markup_as_text(page_of_18_runs, tmp_path):
    # Chromium's sandbox does not start for root, as in a container. It may look up no host.
    options = ["--headless", "--no-sandbox", "--host-resolver-rules=MAP * ~NOTFOUND"]
    options += [f"--user-data-dir={tmp_path}/browser", "--enable-logging=stderr", "--dump-dom"]
    done = subprocess.run(
        ["chromium", *options, page_of_18_runs.as_uri()], capture_output=True, text=True, timeout=90
    )
    assert "CONSOLE" not in done.stderr
    shown = done.stdout.partition('<script type="application/json"')[0]
    assert shown.count('class="js-line"') == 18
    for name in MARKUP:
        assert f"</span>{html.escape(name)}</label>" in shown
        assert f": {html.escape('</script>' + name)}</li>" in shown
