"""Signals, deadlines and hangs, and restarts by the real torchrun."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time

import pytest

from megatron_lite.checkpoint import save
from megatron_lite.training.logging.events import EventWriter
from tests.checkpoint.helpers import ENDLESS, SMALL, at, curve, read, saved
from tests.faults import replace
from tests.ranks import REFERENCE, ROOT, Run, free_port, start, train


@pytest.mark.parametrize(("name", "mode"), [("SIGTERM", ""), ("SIGUSR1", "--async-save")])
def test_a_signal_to_one_rank_makes_all_save_the_same_step_and_leave(tmp_path, name, mode):
    job = start(f"{ENDLESS} {at(tmp_path)} --exit-signal-handler --exit-signal {name} {mode}", 2)
    job.wait_for("lm loss")
    os.kill(job.processes[1].pid, signal.Signals[name])
    run = job.wait().succeeded()
    assert f"after receiving {name}" in run.stdout
    assert saved(tmp_path) == [max(run.losses)] and read(tmp_path, max(run.losses))


def test_a_run_past_its_duration_saves_and_skips_the_final_evaluations(tmp_path):
    run = train(f"{SMALL} {at(tmp_path)} --eval-iters 1 --exit-duration-in-mins 1e-6", 2)
    assert not run.succeeded().evaluations and saved(tmp_path) == [1]


@pytest.mark.slow
def test_a_hung_rank_ends_the_job_with_a_message(tmp_path):
    job = start(f"{ENDLESS} {at(tmp_path)} --distributed-timeout-minutes 0.1", 2)
    job.wait_for("lm loss")
    os.kill(job.processes[1].pid, signal.SIGSTOP)
    job.processes[0].join(60)
    job.processes[1].kill()
    job.wait(1).refused("--distributed-timeout-minutes")


@contextlib.contextmanager
def torchrun(folder, options, flags):
    """Each rank leaves its process id in the folder. torchrun reads `$$` as `$`."""
    launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-port {free_port()} {options}"
    rank = ["sh", "-c", 'echo $$$$ > "$0/pid$RANK"; exec "$@"', folder, sys.executable]
    script = [ROOT / "pretrain_gpt.py", "--device", "cpu", "--no-compile", *flags.split()]
    command = [sys.executable, *launcher.split(), "--no-python", *rank, *script]
    with subprocess.Popen(
        command, cwd=REFERENCE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def read_until(process, pattern):
    text = ""
    for line in process.stdout:
        text += line
        if re.search(pattern, line):
            return text
    raise AssertionError(text)


@pytest.mark.slow
def test_torchrun_restarts_a_killed_job_saves_on_sigterm_and_leaves_one_curve(tmp_path):
    flags = f"{ENDLESS} {at(tmp_path)} --save-interval 5 --exit-signal-handler"
    with torchrun(tmp_path, "--max-restarts 1", f"{flags} --tensorboard-dir {tmp_path}/tb") as job:
        text = read_until(job, "iteration +7/")
        os.kill(int((tmp_path / "pid1").read_text()), signal.SIGKILL)
        text += read_until(job, "resumed at iteration") + read_until(job, "lm loss")
        job.terminate()
        text += job.stdout.read()
    losses = Run(text, "", [], []).losses
    steps = list(range(1, saved(tmp_path)[-1] + 1))
    assert "after receiving SIGTERM" in text and "error: " not in text.split("resumed at")[1]
    assert curve(tmp_path / "tb") == [(n, pytest.approx(losses[n])) for n in steps]
    assert [n for n, _ in curve(tmp_path / "tb", "lm loss vs samples")] == [4 * n for n in steps]


def test_tensorboard_shows_one_curve_after_a_rollback(tmp_path):
    flags = f"{SMALL} {at(tmp_path)} --tensorboard-dir {tmp_path}/tb --save-interval 2"
    train(flags).succeeded()
    train(f"{flags} --ckpt-step 4 --iterations-to-skip 5 --exit-interval 7").succeeded()
    assert [step for step, _ in curve(tmp_path / "tb")] == [1, 2, 3, 4, 5, 7]


def test_another_run_in_the_same_tensorboard_folder_hides_nothing(tmp_path):
    trunk = EventWriter(tmp_path, 0, True, tmp_path / "trunk")
    trunk.add({"lm loss": 2.0}, 1, 4)
    trunk.close()
    EventWriter(tmp_path, 0, True, tmp_path / "branch").close()
    assert curve(tmp_path) == [(1, 2.0)]


def _exit_by_a_signal_within_a_save():
    signal.signal(signal.SIGUSR2, lambda *_: sys.exit(143))
    write = save.write_durably

    def interrupted(*arguments):
        replace(save, "write_durably", write)
        time.sleep(1)  # until the training thread waits for this one
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR2)
        time.sleep(0.2)
        return write(*arguments)

    replace(save, "write_durably", interrupted)


def test_a_save_outlasts_the_exit_of_a_programs_own_signal_handler(tmp_path):
    flags = f"{SMALL} {at(tmp_path)} --save-interval 2"
    run = train(flags, before=_exit_by_a_signal_within_a_save)
    assert max(run.losses) == 2 and saved(tmp_path) == [2] and read(tmp_path, 2)
