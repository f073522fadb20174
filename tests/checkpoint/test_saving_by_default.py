"""A run saves without being asked: at a signal, by the clock, and with no --save."""

import os
import shutil
import signal
import time
from functools import partial

import pytest
import torch

from megatron_lite.training import clock
from megatron_lite.training.batches import Batches
from tests.checkpoint.helpers import SMALL, at, read, saved, whole_tensor
from tests.faults import inject, replace
from tests.models import TINY
from tests.ranks import REFERENCE, train

ANYWHERE = f"""{SMALL} --data-path {REFERENCE}/a_text_document --vocab-file {REFERENCE}/vocab.json
    --merge-file {REFERENCE}/merges.txt"""


def _before_each_step(action):
    inject(Batches, "for_training", before=lambda batches, first, *_: action(first // 4 + 1))


def _signal_the_last_rank(number, step, handler=signal.SIG_DFL):
    if number != signal.SIGKILL:
        signal.signal(number, handler)
    if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
        _before_each_step(lambda now: now == step and signal.raise_signal(number))


@pytest.mark.parametrize(("name", "ranks"), [("SIGTERM", 2), ("SIGHUP", 1), ("SIGUSR1", 1)])
def test_a_signal_saves_the_step_and_then_ends_every_rank(tmp_path, after, name, ranks):
    number = signal.Signals[name]
    flags = f"{SMALL} {at(tmp_path)}"
    run = train(flags, ranks, before=partial(_signal_the_last_rank, number, 3))
    assert run.codes == [-number] * ranks and "error" not in run.stderr, run
    assert f"after receiving {name}" in run.stdout and "iteration 3 is safe" in run.stdout
    assert train(flags).succeeded().losses == pytest.approx(after(3), abs=2e-5)


def test_a_run_under_nohup_goes_on_after_a_hangup(tmp_path):
    hang_up = partial(_signal_the_last_rank, signal.SIGHUP, 3, signal.SIG_IGN)
    train(f"{SMALL} {at(tmp_path)}", before=hang_up).succeeded()
    assert saved(tmp_path) == [8]


def test_a_run_can_be_told_not_to_save_on_a_signal(tmp_path):
    terminate = partial(_signal_the_last_rank, signal.SIGTERM, 3)
    run = train(f"{SMALL} {at(tmp_path)} --no-save-on-signal", before=terminate)
    assert run.codes == [-signal.SIGTERM] and saved(tmp_path) == []


class _SlowSteps:
    """Stands in for `time` in the save clock. On the last rank, each step takes six minutes."""

    def __init__(self):
        self.steps = 0

    def monotonic(self):
        return time.monotonic() + 360 * self.steps


def _take_six_minutes_a_step(crash_at=None):
    if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
        slow = _SlowSteps()
        replace(clock, "time", slow)
        _before_each_step(partial(setattr, slow, "steps"))
    _signal_the_last_rank(signal.SIGKILL, crash_at)


def test_a_crash_finds_the_newest_save_by_the_clock_which_the_next_replaces(tmp_path, after):
    flags = f"{SMALL} {at(tmp_path)}"
    crashed = train(flags, before=partial(_take_six_minutes_a_step, 8))
    assert crashed.codes == [-signal.SIGKILL]
    assert crashed.stdout.count("successfully saved") == 3
    assert saved(tmp_path) in ([6], [4, 6])  # the kill may overtake the deletion
    assert train(flags).succeeded().losses == after(6)
    assert saved(tmp_path) == [8]


def test_one_ranks_clock_serves_all_and_replaces_no_planned_save(tmp_path):
    flags = f"{SMALL} {at(tmp_path)} --save-interval 3 --save-interval-in-mins 10 --async-save"
    run = train(flags, 2, before=_take_six_minutes_a_step).succeeded()
    assert run.stdout.count("successfully saved") == 5
    assert saved(tmp_path) == [3, 6, 8]


def test_with_no_save_the_weights_go_to_a_new_folder_that_the_run_names(tmp_path, trunk):
    flags = f"{ANYWHERE} --save-interval 5 --tensor-model-parallel-size 2"
    run = train(flags, 2, cwd=tmp_path, before=_take_six_minutes_a_step).succeeded()
    [folder] = tmp_path.iterdir()
    assert f"iteration       8 to {folder.name}" in run.stdout
    assert saved(folder) == [8] and not read(folder, 8).manifest.has_optimizer_states
    ours = whole_tensor(read(folder, 8), "word_embeddings.weight")
    expected = whole_tensor(read(trunk[0], 8), "word_embeddings.weight")
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4)
    longer = f"{SMALL} --load {folder} --train-iters 9"
    train(longer).refused("weights alone", "--no-load-optim")
    assert list(train(f"{longer} --no-load-optim").succeeded().losses) == [9]


@pytest.mark.parametrize("flags", [f"{ANYWHERE} --no-save", TINY], ids=["told", "mock data"])
def test_a_trial_leaves_nothing(tmp_path, flags):
    assert "weights will be discarded" in train(flags, cwd=tmp_path).succeeded().stdout
    assert not list(tmp_path.iterdir())


def test_a_refused_run_leaves_no_folder(tmp_path):
    train(f"{ANYWHERE} --load absent", cwd=tmp_path).refused("absent")
    assert not list(tmp_path.iterdir())


def _deny_writing_to_the_working_folder():
    """Root may write anywhere, so the system's answer is replaced by an ordinary user's."""
    access = os.access

    def access_of_a_user(path, mode, **options):
        is_denied = mode & os.W_OK and os.path.abspath(path) == os.getcwd()
        return not is_denied and access(path, mode, **options)

    os.access = access_of_a_user


def test_with_no_save_a_working_folder_that_cannot_be_written_is_refused_at_once(tmp_path):
    locked = tmp_path / "locked"
    locked.mkdir(0o555)
    run_there = partial(train, cwd=locked, before=_deny_writing_to_the_working_folder)
    run = run_there(ANYWHERE, 2).refused("cannot be written", "--save", "--no-save")
    assert not run.losses and not list(locked.iterdir())
    run_there(f"{ANYWHERE} --exit-interval 1 --save {tmp_path}/run").succeeded()


def _leave_free(free):
    usage = shutil.disk_usage(os.curdir)._replace(free=free)
    shutil.disk_usage = lambda path: usage


@pytest.mark.parametrize("save", ["", "--save run"])
def test_a_disk_with_no_room_for_a_checkpoint_is_refused_at_once(tmp_path, save):
    run = train(f"{ANYWHERE} {save}", 2, cwd=tmp_path, before=partial(_leave_free, 1000))
    assert not run.refused("a checkpoint needs", "make room").losses
    assert not list(tmp_path.glob("*/iter_*"))


def test_a_disk_with_room_for_only_some_checkpoints_gets_a_notice(tmp_path, trunk):
    files = read(trunk[0], 8).manifest.files.values()
    room_for_two = 2 * sum(file["bytes"] for file in files)
    flags = f"{SMALL} {at(tmp_path)} --save-interval 3 --save-retain-interval 2 --exit-interval 1"
    run = train(f"{flags} --keep-last-checkpoints 9", before=partial(_leave_free, room_for_two))
    assert "this run's 5 checkpoints need" in run.succeeded().stdout
