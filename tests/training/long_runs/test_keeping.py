"""A good checkpoint is never given up for a worse one, nor for another run's."""

import json
import os
import shutil
import signal
from functools import partial

import pytest

from megatron_lite.checkpoint.find import open_checkpoint
from megatron_lite.checkpoint.format import MANIFEST
from tests.checkpoint.helpers import (
    ENDLESS,
    SMALL,
    WEIGHTS,
    at,
    contents,
    read,
    saved,
    whole_tensor,
)
from tests.faults import mistake, plant
from tests.ranks import start, train
from tests.readers import with_checksum

EVERY_STEP = "--save-interval 1 --keep-last-checkpoints 1"


@pytest.mark.parametrize("is_taken", [True, False])
def test_a_job_whose_folder_was_moved_says_so_and_touches_no_other_run(tmp_path, is_taken):
    folder = tmp_path / "run"
    first = start(f"{ENDLESS} {at(folder)} {EVERY_STEP} --tensorboard-dir {folder}/tb")
    first.wait_for("successfully saved")
    os.kill(first.processes[0].pid, signal.SIGSTOP)
    folder.rename(tmp_path / "moved")
    if is_taken:
        train(f"{SMALL} {at(folder)} --save-interval 1 --seed 7").succeeded()
    before = contents(folder)
    os.kill(first.processes[0].pid, signal.SIGCONT)
    first.wait().refused("no longer this job's folder")
    assert contents(folder) == before and folder.exists() == is_taken
    assert open_checkpoint(tmp_path / "moved", None)


def test_another_runs_checkpoint_in_the_folder_is_never_deleted(trunk, tmp_path):
    flags = f"{SMALL} {at(tmp_path)} {EVERY_STEP} --exit-interval 4"
    train(flags).succeeded()
    shutil.copytree(trunk[0] / "iter_0000002", tmp_path / "iter_0000002")
    train(flags).succeeded()
    assert saved(tmp_path) == [2, 8]


@pytest.mark.parametrize(
    ("flags", "ranks", "kept"),
    [
        ("--lr 1e38", 1, [2, 4]),
        ("--lr 30 --exit-interval 5", 1, [2, 4, 5]),
        ("--lr 30 --async-save --pipeline-model-parallel-size 2", 2, [2, 4, 8]),
    ],
)
def test_ruined_weights_cost_no_good_checkpoint(halfway, after, flags, ranks, kept):
    run = train(f"{SMALL} {at(halfway)} {EVERY_STEP} --override-opt_param-scheduler {flags}", ranks)
    if "1e38" in flags:
        run.refused("not finite")
    else:
        assert "no checkpoint up to iteration 4 is deleted" in run.succeeded().stdout
    assert saved(halfway) == kept
    assert train(f"{SMALL} {at(halfway)} --ckpt-step 4").succeeded().losses == after(4)


def test_a_ruin_after_a_single_step_does_not_become_the_usual(tmp_path):
    flags = f"{SMALL} {at(tmp_path)} {EVERY_STEP} --override-opt_param-scheduler"
    train(f"{flags} --exit-interval 1").succeeded()
    train(f"{flags} --lr 30").succeeded()
    assert saved(tmp_path) == [1, 8]


def test_a_ruin_at_a_transition_is_not_taken_for_the_new_datas_loss(halfway):
    flags = f"{SMALL} {at(halfway)} {EVERY_STEP} --override-opt_param-scheduler --lr 30"
    train(f"{flags} --phase-transition-iterations 5 --phase-data-path b_text_document").succeeded()
    assert saved(halfway) == [2, 4, 5, 8]


def test_a_restart_does_not_take_a_ruin_for_the_usual(halfway):
    flags = f"{SMALL} {at(halfway)} {EVERY_STEP} --override-opt_param-scheduler --lr 30"
    for _ in range(2):
        train(f"{flags} --exit-interval 6").succeeded()
    assert saved(halfway) == [2, 4, 8]


@pytest.mark.parametrize("more", ["", "--no-check-for-nan-in-loss-and-grad --async-save"])
def test_weights_that_are_not_finite_are_an_error_and_no_checkpoint(tmp_path, more):
    flags = f"{SMALL} {at(tmp_path)} --train-iters 1 --adam-eps 1e-50 --lr-warmup-fraction 0 {more}"
    train(f"{flags} --untie-embeddings-and-output-weights").refused("not finite", "--adam-eps")
    assert saved(tmp_path) == []


def test_a_milestone_off_the_interval_is_saved_and_outlives_its_flag(tmp_path):
    flags = f"{SMALL} {at(tmp_path)} --save-interval 4"
    train(f"{flags} --save-retain-interval 6 --exit-interval 7").succeeded()
    assert saved(tmp_path) == [6, 7]
    train(f"{flags} --keep-last-checkpoints 1").succeeded()
    assert saved(tmp_path) == [6, 8]


def test_a_reader_of_a_live_run_gets_a_whole_checkpoint(tmp_path):
    job = start(f"{ENDLESS} {at(tmp_path)} {EVERY_STEP} --exit-signal-handler")
    job.wait_for("successfully saved")
    for _ in range(8):
        checkpoint = open_checkpoint(tmp_path, None)
        job.wait_for(rf"from iteration +{checkpoint.iteration + 3} ")
        assert whole_tensor(checkpoint, "word_embeddings.weight").isfinite().all()
    checkpoint.hold.release()
    job.wait_for(rf"from iteration +{saved(tmp_path)[-1] + 2} ")
    job.processes[0].terminate()
    job.wait().succeeded()
    assert len(saved(tmp_path)) == 1


def test_a_background_save_is_finished_though_the_next_step_fails(tmp_path):
    flags = f"{SMALL} {at(tmp_path)} --save-interval 1 --async-save"
    train(flags, 2, before=partial(plant, mistake, 1)).refused("on fire")
    assert saved(tmp_path) == [1] and read(tmp_path, 1)


def _flip_the_version(folder):
    path = folder / MANIFEST
    path.write_bytes(path.read_bytes().replace(b'"version": 3', b'"version": 4'))


def _drop_a_key(folder):
    fields = json.loads((folder / MANIFEST).read_bytes())
    del fields["progress"]["iteration"]
    (folder / MANIFEST).write_bytes(with_checksum(json.dumps(fields).encode()))


def _grow(name, folder):
    os.truncate(folder / name, 200 * 10**9)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (_flip_the_version, "its checksum differs"),
        (_drop_a_key, "progress.iteration is missing"),
        (partial(_grow, WEIGHTS), "it has 200,000,000,000 bytes"),
        (partial(_grow, MANIFEST), "far too large"),
    ],
)
def test_damage_leads_to_the_checkpoint_before(finished, after, spoil, words):
    spoil(finished / "iter_0000008")
    run = train(f"{SMALL} {at(finished)}").succeeded()
    assert words in run.stdout and run.losses == after(6)
    shutil.rmtree(finished)


def test_a_rollback_with_no_batch_size_takes_that_steps_own(halfway):
    flags = f"{SMALL} {at(halfway)} --use-checkpoint-opt_param-scheduler"
    train(f"{flags} --global-batch-size 8").succeeded()
    flags = flags.replace("--global-batch-size 4", "").replace("--global-batch-size 8", "")
    run = train(f"{flags} --ckpt-step 4 --exit-interval 5").succeeded()
    assert run.figures("global batch size") == {5: 4}
