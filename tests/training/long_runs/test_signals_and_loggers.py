"""The save comes first: before a validation, at a signal, and whatever becomes of a logger."""

import os
import shutil
import signal
import sys
import time
from functools import partial

import pytest

import pretrain_gpt
from tests.checkpoint.helpers import ENDLESS, SMALL, at, curve, read, saved
from tests.data.helpers import write_dataset
from tests.faults import at_batch
from tests.models import TINY
from tests.ranks import Job, start, train


def _hang():
    os.write(1, b"hanging\n")
    time.sleep(1000)


@pytest.mark.parametrize("more", ["--eval-interval 3", "--train-iters 3"])
def test_a_signal_within_a_long_validation_saves_the_step_and_ends_the_job(tmp_path, more):
    flags = f"{SMALL} {at(tmp_path)} --exit-signal-handler --eval-iters 10000 {more}"
    before = partial(at_batch, 2, partial(signal.raise_signal, signal.SIGTERM), "for_evaluation")
    run = start(flags, 2, before=before).wait(60).succeeded()
    assert saved(tmp_path) == [3] and "after receiving SIGTERM" in run.stdout
    assert not run.evaluations and not run.results[0].finished


@pytest.mark.parametrize("mode", ["", "--async-save"])
def test_a_bad_id_in_the_validation_split_comes_after_the_steps_save(tmp_path, mode):
    write_dataset(tmp_path / "good", [[1, 2, 3] * 99])
    tokens = [1] * 2**22  # too many for the start to look at them all
    for place in range(2**14, 2**18 - 2**14, 8):
        tokens[place] = 60_000
    write_dataset(tmp_path / "bad", [tokens])
    data = f"--train-data-path {tmp_path}/good --valid-data-path {tmp_path}/bad --eval-iters 200"
    flags = f"{TINY.replace('--mock-data', data).replace('--eval-iters 0', '')} {at(tmp_path)}"
    train(f"{flags} --eval-interval 2 --save-interval 2 {mode}", 2).refused("token id 60000")
    assert saved(tmp_path) == [2] and read(tmp_path, 2)


@pytest.mark.parametrize("ranks", [[0, 1], [1]])
def test_ctrl_c_saves_and_says_which_step_is_safe(tmp_path, ranks):
    job = start(f"{ENDLESS} {at(tmp_path)} --async-save", 2)
    job.wait_for("lm loss")
    for rank in ranks:
        os.kill(job.processes[rank].pid, signal.SIGINT)
    run = job.wait(30)
    assert run.codes == [-signal.SIGINT] * 2 and "error" not in run.stderr, run
    assert saved(tmp_path) == [max(run.losses)]
    assert f"iteration {max(run.losses)} is safe in {tmp_path}" in run.stdout


def test_a_second_ctrl_c_exits_at_once_and_says_so_too(tmp_path):
    job = start(f"{SMALL} {at(tmp_path)} --save-interval 2", 2, before=partial(at_batch, 4, _hang))
    job.wait_for("hanging")
    for _ in range(2):
        time.sleep(0.5)
        for process in job.processes:
            os.kill(process.pid, signal.SIGINT)
    run = job.wait(20)
    assert run.codes == [-signal.SIGINT] * 2 and "error" not in run.stderr, run
    assert run.stderr.count("iteration 2 is safe") == 2


def test_ctrl_c_with_nowhere_to_save_exits_at_once():
    job = start(SMALL, before=partial(at_batch, 2, _hang))
    job.wait_for("hanging")
    os.kill(job.processes[0].pid, signal.SIGINT)
    run = job.wait(20)
    assert run.codes == [-signal.SIGINT] and "this run saves nothing" in run.stderr


def _call_main_and_press_ctrl_c(flags):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    at_batch(3, partial(signal.raise_signal, signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        pretrain_gpt.main(flags.split())
    return signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_program_that_calls_main_gets_its_interrupt_after_the_save(tmp_path):
    flags = f"{SMALL} {at(tmp_path)} --device cpu --no-compile"
    assert Job(1, _call_main_and_press_ctrl_c, flags).wait().succeeded().results == [True]
    assert saved(tmp_path) == [3]


def _replace_by_a_file(folder):
    shutil.rmtree(folder)
    folder.touch()


@pytest.mark.parametrize("spoil", [shutil.rmtree, _replace_by_a_file])
def test_a_lost_tensorboard_folder_costs_one_notice(tmp_path, spoil):
    flags = f"{SMALL} {at(tmp_path)} --save-interval 2 --async-save --tensorboard-dir {tmp_path}/tb"
    run = train(flags, before=partial(at_batch, 4, partial(spoil, tmp_path / "tb"))).succeeded()
    assert run.stdout.count("notice: --tensorboard-dir") == 1 and saved(tmp_path) == [2, 4, 6, 8]
    if spoil is shutil.rmtree:
        assert [step for step, _ in curve(tmp_path / "tb")] == [5, 6, 7, 8]


@pytest.mark.parametrize("flag", ["--wandb-project p --wandb-save-dir", "--tensorboard-dir"])
def test_a_loggers_folder_that_cannot_be_written_costs_one_notice(tmp_path, flag):
    (tmp_path / "file").touch()
    run = train(f"{TINY} {flag} {tmp_path}/file/logs", environment={"WANDB_MODE": "offline"})
    assert run.succeeded().stdout.count("notice: ") == 1 and len(run.losses) == 4


def _break_the_pipe():
    reading, writing = os.pipe()
    os.dup2(writing, 1)
    os.close(reading)


def _close_stdout():
    os.close(1)
    sys.stdout = None


@pytest.mark.parametrize("before", [partial(at_batch, 2, _break_the_pipe), _close_stdout])
def test_a_run_outlives_its_standard_output(tmp_path, before):
    run = train(f"{SMALL} {at(tmp_path)}", before=before).succeeded()
    assert run.stderr.count("\n") == run.stderr.count("standard output fails") == 1
    assert saved(tmp_path) == [8]


def test_a_branch_with_its_parents_tensorboard_folder_has_its_own_curve(tmp_path):
    flags = f"{SMALL} --tensorboard-dir {tmp_path}/tb --load {tmp_path}/trunk --save-interval 4"
    train(f"{flags} --save {tmp_path}/trunk").succeeded()
    for _ in range(2):
        train(f"{flags} --save {tmp_path}/cool --ckpt-step 4 --exit-interval 6").succeeded()
    [own] = tmp_path.glob("tb/cool-*")
    assert [step for step, _ in curve(tmp_path / "tb")] == [*range(1, 9)]
    assert [step for step, _ in curve(own)] == [5, 6, 7, 8]


def test_a_skipped_batch_on_a_logging_step_has_its_line():
    run = train(f"{TINY} --log-interval 2 --iterations-to-skip 3 --log-throughput").succeeded()
    assert run.figures("number of skipped iterations") == {1: 0, 2: 0, 4: 1}
    assert list(run.losses) == [1, 2, 4]
