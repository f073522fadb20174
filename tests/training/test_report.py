import fcntl
import functools
import json
import os
import pty
import re
import struct
import sys
import termios
import threading

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import megatron_lite.training.logging.bar
from megatron_lite.tools import plot_run
from megatron_lite.tools.plot_run.logs import read_curves
from tests.faults import replace
from tests.ranks import GPT2, recorded, train

NUMBER = r"\d\.\d{6}E[+-]\d\d"
LINE = (
    r" \[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{6}\] iteration [ \d]{8}/      20 \| consumed samples: "
    rf"[ \d]{{12}} \| elapsed time per iteration \(ms\): \d+\.\d \| learning rate: {NUMBER} \| "
    rf"global batch size:     8 \| lm loss: {NUMBER} \| loss scale: 1\.0 \| grad norm: "
    r"\d+\.\d{3} \| number of skipped iterations:   0 \| number of nan iterations:   0 \|"
)
STEPS = recorded("gpt2")["steps"]
LOSSES = [step["lm_loss"] for step in STEPS]
THREE_STEPS = f"{GPT2} --train-iters 3 --eval-interval 3"


def charts(folder):
    events = EventAccumulator(str(folder)).Reload()
    return {tag: {e.step: e.value for e in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("events")
    return train(f"{GPT2} --log-interval 5 --tensorboard-dir {folder}", 2).succeeded(), folder


def test_a_file_gets_megatrons_lines_once_and_no_bar(watched):
    run = watched[0]
    lines = [line for line in run.stdout.split("\n") if "consumed samples" in line]
    assert len(lines) == 5 and all(re.fullmatch(LINE, line) for line in lines), lines
    means = {1: LOSSES[0]} | {n: sum(LOSSES[n - 5 : n]) / 5 for n in (5, 10, 15, 20)}
    assert run.losses == pytest.approx(means, abs=1e-4)
    assert list(run.evaluations) == ["10", "20", "20 on validation set", "20 on test set"]
    assert re.search(rf"^ validation .* 10 \| .* \| lm loss PPL: {NUMBER} \|$", run.stdout, re.M)
    assert "%|" not in run.stdout + run.stderr


def test_tensorboard_gets_each_steps_own_values_under_megatrons_tags(watched):
    found = charts(watched[1])
    tags = {"lm loss", "learning-rate", "grad-norm", "loss-scale", "batch-size"}
    tags |= {"lm loss validation", "lm loss test", "bits per byte validation", "bits per byte test"}
    assert set(found) == tags | {f"{tag} vs samples" for tag in tags}
    assert found["lm loss"] == pytest.approx(dict(enumerate(LOSSES, 1)), abs=1e-4)
    assert found["lm loss vs samples"] == {8 * n: x for n, x in found["lm loss"].items()}
    expected = {int(n): loss for n, loss in recorded("gpt2")["validation_loss"].items()}
    assert found["lm loss validation"] == pytest.approx(expected, abs=1e-4)


def test_flags_add_throughput_memory_and_a_trace(tmp_path):
    run = train(
        f"{THREE_STEPS} --tensorboard-dir {tmp_path} --log-throughput --log-memory-to-tensorboard "
        "--log-timers-to-tensorboard --log-params-norm --log-validation-ppl-to-tensorboard "
        "--profile --profile-step-start 1 --profile-step-end 2"
    ).succeeded()
    assert re.search(r"\(ms\): \S+ \| throughput per GPU \(TFLOP/s/GPU\): \S+ \| learn", run.stdout)
    found = charts(tmp_path)
    seconds = found["iteration-time"][3]
    assert run.figures("tokens per second")[3] == pytest.approx(8 * 32 / seconds, abs=1)
    vocabulary = int(re.search(r"(\d+) tokens;", run.stdout)[1])
    flops = 6 * 8 * 32 * (4 * (12 * 32**2 + 32 * 32) + 32 * vocabulary)
    assert found["throughput"][3] == pytest.approx(flops / seconds / 1e12, rel=1e-4)
    assert 5e7 < found["mem-max-allocated-bytes"][3] < 5e9
    assert found["params-norm"] == pytest.approx(run.figures("params norm"), abs=1e-3)
    assert list(found["lm loss validation ppl"]) == [3]
    events = json.loads((tmp_path / "trace_rank0.json").read_text())["traceEvents"]
    linears = sum(
        bool(re.match(r"megatron_lite::_(column|row)_backward", e["name"])) for e in events
    )
    assert linears == 4 * 4 * 4  # of one step: microbatches x layers x linears


def test_each_validation_set_has_its_line_and_chart_even_with_no_training(tmp_path):
    flags = GPT2.replace("--data-path a_text_document --split 90,7,3", "")
    run = train(
        f"{flags} --skip-train --valid-data-path a_text_document b_text_document "
        f"--multiple-validation-sets --tensorboard-dir {tmp_path}"
    ).succeeded()
    for n in range(2):
        logged = re.search(rf" validation-{n} loss at iteration 0 .* value: (\S+)", run.stdout)
        assert charts(tmp_path)[f"lm loss validation-{n}"] == pytest.approx({0: float(logged[1])})


def _attach(terminal):
    descriptor = os.open(terminal, os.O_WRONLY | os.O_NOCTTY)
    os.dup2(descriptor, 1)
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    os.environ.pop("COLUMNS", None)
    replace(megatron_lite.training.logging.bar, "REDRAW_SECONDS", 0)


def test_a_terminal_gets_a_bar_under_whole_log_lines():
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 90, 0, 0))
    shown = bytearray()

    def read():
        while not shown.endswith(b"\0"):
            shown.extend(os.read(screen, 4096))

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    before = functools.partial(_attach, os.ttyname(terminal))
    train(f"{GPT2} --log-interval 5", 2, before=before).succeeded()
    os.write(terminal, b"\0")
    reader.join(10)
    os.close(terminal)
    os.close(screen)

    text = shown[:-1].decode()
    bars = re.findall(r"\r( *\d+%\|[^\r]*)", text)
    assert {len(bar) for bar in bars} == {90}
    halfway = next(bar for bar in bars if bar.startswith(" 50%"))
    loss = re.search(r"\| 10/20, loss (\S+), [\d,]+ tokens/s, \d\d:\d\d left$", halfway)[1]
    assert float(loss) == pytest.approx(LOSSES[9], abs=2e-4)
    lines = [
        functools.reduce(lambda old, new: new + old[len(new) :], line.split("\r")).rstrip()
        for line in text.split("\n")
    ]
    assert sum(bool(re.fullmatch(LINE, line)) for line in lines) == 5
    assert lines[-1] == "" and not any("%|" in line for line in lines)


def test_weights_and_biases_gets_one_run_with_the_same_figures(tmp_path):
    pytest.importorskip("wandb")
    from wandb.proto.wandb_internal_pb2 import Record

    environment = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    environment |= {f"WANDB_{kind}_DIR": tmp_path for kind in ("CACHE", "CONFIG", "DATA")}
    flags = f"--wandb-project tiny --wandb-exp-name first --wandb-save-dir {tmp_path}/new"
    flags += " --wandb-run-id run7"
    run = train(f"{THREE_STEPS} {flags} --wandb-entity us", 2, environment=environment).succeeded()
    (path,) = tmp_path.glob("new/wandb/offline-run-*/*.wandb")
    records = [Record.FromString(entry) for entry in _entries(path.read_bytes())]
    start = next(record.run for record in records if record.HasField("run"))
    assert (start.entity, start.project, start.display_name) == ("us", "tiny", "first")
    assert start.run_id == "run7"
    assert {item.key: item.value_json for item in start.config.update}["hidden_size"] == "32"
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item}
        for r in records
        if r.HasField("history")
    ]
    assert {row["_step"]: row["lm loss"] for row in rows} == pytest.approx(run.losses)
    assert rows[-1]["lm loss validation"] == pytest.approx(run.evaluations["3"])
    assert rows[-1]["samples vs steps"] == 24


def _entries(content, block=2**15):
    """The client's file is a LevelDB log: blocks of fragments, each after 7 bytes of header."""
    at, entry = 7, b""
    while at < len(content):
        at += -at % block if -at % block < 7 else 0
        size, kind = struct.unpack_from("<4xHB", content, at)
        entry, at = entry + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # whole, or the last fragment
            yield entry
            entry = b""


def _hide_wandb():
    sys.modules["wandb"] = None


def test_a_missing_wandb_gives_the_command_that_installs_it():
    run = train(f"{THREE_STEPS} --wandb-project tiny", 2, before=_hide_wandb)
    assert run.succeeded().stdout.count("pip install 'megatron_lite[wandb]'") == 1


def megatrons(iteration, loss):
    return (
        f"[default7]: iteration {iteration:8d}/     500 | consumed samples: 80 | elapsed time per "
        "iteration (ms): 500.0 | learning rate: 1.500E-04 | global batch size:    16 | "
        f"lm loss: {loss:.6E} | loss scale: 1.0 | grad norm: 2.500 |\n"
    )


def test_curves_come_from_megatrons_log_across_a_restart_and_a_cut_line(tmp_path):
    validation = " validation loss at iteration {} | lm loss value: 6.5E+00 | lm loss PPL: 1 |\n"
    log = megatrons(10, 9) + validation.format(10) + megatrons(20, 8) + megatrons(30, 7)
    log += validation.format(30) + "killed\n" + megatrons(20, 6) + megatrons(40, 5.25)[:-47]
    for encoding in ("utf-8", "utf-16"):
        (tmp_path / "log").write_text(log, encoding, newline="\r\n")
        curves = read_curves(tmp_path / "log")
        assert curves["lm loss"] == {10: 9, 20: 6} and curves["lm loss validation"] == {10: 6.5}
        assert (curves["samples per second"][10], curves["learning rate"][10]) == (32, 1.5e-4)


def test_the_final_validation_loss_is_drawn_and_the_test_loss_is_not(tmp_path):
    image = pytest.importorskip("matplotlib.image")
    line = " validation loss at iteration 25 on {} set | lm loss value: {}E+00 | lm loss PPL: 1 |\n"
    steps = megatrons(10, 9) + megatrons(20, 8)

    def drawn(text):
        (tmp_path / "log").write_text(text)
        assert plot_run.main([str(tmp_path / "log"), "--output", str(tmp_path / "a.png")]) == 0
        return image.imread(tmp_path / "a.png").tobytes()

    periodic = line.replace(" on {} set", "").format(7.5)
    final = line.format("validation", 7.5)
    assert drawn(steps + final + line.format("test", 3.5)) == drawn(steps + periodic)
    assert drawn(steps + final) != drawn(steps)
    assert drawn(steps + periodic + line.format("validation", 7.1)) != drawn(steps + periodic)


def test_our_log_and_megatrons_are_drawn_together(watched, tmp_path, capsys):
    image = pytest.importorskip("matplotlib.image")
    ours, theirs, output = tmp_path / "_$\\ours$.log", tmp_path / "theirs.log", tmp_path / "a/b.png"
    ours.write_text(watched[0].stdout)
    theirs.write_text(megatrons(10, 9) + megatrons(20, 8))
    assert read_curves(ours)["lm loss"] == watched[0].losses
    assert plot_run.main([str(ours), "--output", str(output), str(theirs)]) == 0
    pixels = (image.imread(output)[:350, :600, :3] * 255).round().reshape(-1, 3).tolist()
    assert [31, 119, 180] in pixels and [255, 127, 14] in pixels  # each run's colour, in the loss
    theirs.write_text("nothing")
    assert plot_run.main([str(theirs), "--output", str(output)]) == 1
    assert "theirs.log has no line like" in capsys.readouterr().err
