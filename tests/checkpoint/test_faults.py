"""Kills, full disks, damage and second jobs."""

import itertools
import os
import pickle
import shutil
import signal
import threading
import zlib
from dataclasses import replace
from functools import partial

import pytest

from megatron_lite.checkpoint import save
from megatron_lite.checkpoint.folder import TRACKER
from megatron_lite.checkpoint.format import MANIFEST
from megatron_lite.optim.optimizer import Optimizer
from tests.checkpoint.helpers import (
    ENDLESS,
    SMALL,
    WEIGHTS,
    assert_same_state,
    at,
    checkpoint_contents,
    contents,
    die_at_rename,
    fail_to_read,
    flip,
    limit_file_size,
    read,
    saved,
    set_aside,
    tracked,
)
from tests.faults import inject
from tests.ranks import start, train
from tests.soak import soak
from tests.training.helpers import metrics_of


def test_random_faults_change_no_bit(tmp_path):
    assert soak(tmp_path, faults=10, ranks=2, steps=16)["faults"] >= 10


def test_a_kill_before_any_rename_of_a_rollback_and_a_save_loses_nothing(trunk, tmp_path):
    for number in itertools.count(1):
        folder = shutil.copytree(trunk[0], tmp_path / str(number))
        flags = f"{SMALL} {at(folder)} --ckpt-step 4 --keep-last-checkpoints 2"
        run = train(flags, before=partial(die_at_rename, number))
        if run.codes != [-signal.SIGKILL]:
            run.succeeded()
            break
        train(flags).succeeded()
        assert (set_aside(folder), tracked(folder)) == ([6, 8], 8)
        assert not list(folder.glob(".unfinished*"))
        assert_same_state(read(folder, 8), read(trunk[0], 8))
        assert [line["iteration"] for line in metrics_of(folder)] == list(range(1, 9))
    assert number == 8  # two set aside, the tracker, the metrics; a save, the tracker, a deletion


def _write_only_after_the_next_step():
    stepped = threading.Event()

    def announce(norm, optimizer, *_, **__):
        if optimizer.steps == 5:
            stepped.set()

    inject(Optimizer, "step", after=announce)
    inject(save, "write_durably", instead=lambda write, *given: stepped.wait(60) and write(*given))


def test_a_background_save_holds_its_own_step_though_training_goes_on(trunk, tmp_path):
    flags = f"{SMALL} {at(tmp_path)} --save-interval 4 --async-save"
    train(flags, before=_write_only_after_the_next_step).succeeded()
    assert_same_state(read(tmp_path, 4), read(trunk[0], 4))


@pytest.mark.parametrize(("mode", "rank"), [("", 0), ("--async-save", 1)])
def test_a_full_disk_stops_every_rank_and_spares_the_last_checkpoint(halfway, after, mode, rank):
    before = checkpoint_contents(halfway)
    flags = f"{SMALL} {at(halfway)} --keep-last-checkpoints 1 {mode}"
    run = train(f"{flags} --save-interval 1", 2, before=partial(limit_file_size, 100_000, rank))
    run.refused(f"rank_{rank:05d}.safetensors", "File too large")
    assert checkpoint_contents(halfway) == before
    assert train(flags).succeeded().losses == after(4)


@pytest.mark.parametrize("name", [MANIFEST, WEIGHTS, "vocab.json"])
def test_a_damaged_file_is_named_and_the_run_goes_on_from_the_step_before(finished, trunk, name):
    flip(finished / "iter_0000008" / name)
    run = train(f"{SMALL} {at(finished)}").succeeded()
    assert f"iter_0000008/{name} is damaged" in run.stdout
    assert list(run.losses) == [7, 8] and set_aside(finished) == [8]
    assert_same_state(read(finished, 8), read(trunk[0], 8))


def test_with_no_whole_checkpoint_every_rank_stops(halfway):
    flip(halfway / "iter_0000004" / "vocab.json")  # in the second rank's share of the checking
    (halfway / "iter_0000002" / WEIGHTS).unlink()
    before = contents(halfway)
    train(f"{SMALL} {at(halfway)}", 2).refused("vocab.json is damaged", f"{WEIGHTS} is missing")
    assert contents(halfway) == before


@pytest.mark.parametrize("name", [f"8/{MANIFEST}", f"8/{WEIGHTS}", TRACKER])
def test_a_read_error_is_not_taken_for_damage(finished, name):
    before = contents(finished)
    run = train(f"{SMALL} {at(finished)}", before=partial(fail_to_read, name))
    run.refused(name, "Input/output error", "no sign of damage")
    assert contents(finished) == before


def test_a_planted_pickle_is_refused_without_running_even_with_a_right_checksum(halfway, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    checkpoint, payload = read(halfway, 4), pickle.dumps(MakesFolder())
    entry = {"bytes": len(payload), "crc32": f"{zlib.crc32(payload):08x}"}
    manifest = replace(checkpoint.manifest, files=checkpoint.manifest.files | {WEIGHTS: entry})
    (checkpoint.folder / WEIGHTS).write_bytes(payload)
    (checkpoint.folder / MANIFEST).write_bytes(manifest.to_bytes())
    train(f"{SMALL} {at(halfway)}").refused(f"{WEIGHTS} is damaged")
    assert not (tmp_path / "ran").exists()


def test_a_second_job_is_kept_out_until_the_first_is_dead(tmp_path):
    flags = f"{ENDLESS} {at(tmp_path)} --save-interval 1 --keep-last-checkpoints 2"
    first = start(flags)
    try:
        first.wait_for("successfully saved")
        os.kill(first.processes[0].pid, signal.SIGSTOP)
        train(flags).refused("another job is saving")
    finally:
        first.processes[0].kill()
    assert "resumed at" in train(f"{flags} --exit-interval 1").succeeded().stdout


def test_an_unwritable_save_fails_before_the_first_step(tmp_path):
    (tmp_path / "file").touch()
    assert not train(f"{SMALL} --save {tmp_path}/file/run", 2).refused("--save", "writable").losses


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ("--keep-last-checkpoints 2 --save-retain-interval 3 --async-save", [3, 6, 7, 8]),
        ("--save-retain-interval 5", [5, 8]),
    ],
)
def test_only_the_newest_and_the_milestones_are_kept(tmp_path, trunk, flags, kept):
    train(f"{SMALL} {at(tmp_path)} --save-interval 1 {flags}").succeeded()
    assert saved(tmp_path) == kept and not list(tmp_path.glob(".unfinished*"))
    for iteration in set(kept) & {6, 8}:
        assert_same_state(read(tmp_path, iteration), read(trunk[0], iteration))
