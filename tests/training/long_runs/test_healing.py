"""A run recovers by itself: `--rollback-on-spike` and `--rerun-mode`."""

import os
import re
import signal
from functools import partial

import numpy as np
import pytest
import torch

from megatron_lite.data.samples import Samples
from megatron_lite.parallel.tensor import linear
from megatron_lite.training.batches import Batches
from megatron_lite.training.checkpoints import Checkpoints
from tests.checkpoint.helpers import assert_same_state, at, curve, read, set_aside
from tests.faults import inject, ruin_after
from tests.model.experts.helpers import slowly
from tests.models import TINY
from tests.ranks import train
from tests.training.helpers import HOST, metrics_of

LEARNS = f"{TINY} --train-iters 30 --global-batch-size 4 --lr 0.02 --hidden-dropout 0.1"
HEALS = f"{LEARNS} --rollback-on-spike"
SPLIT = "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --sequence-parallel"


def _poison(*batches):
    """Their tokens are garbage."""

    def poison(rows, samples, positions):
        for row, position in zip(rows, positions, strict=True):
            if position // 4 in batches:
                row[:] = np.random.default_rng(position).integers(0, 99, len(row))

    inject(Samples, "read", after=poison)


@pytest.mark.parametrize(
    ("fault", "skipped", "more", "ranks"),
    [
        (partial(_poison, 22), [22], "", 1),
        (partial(_poison, 21, 22, 23), [21, 22, 23], "--fp16 --initial-loss-scale 256", 1),
        (partial(ruin_after, 22), [22], "--async-save --use-distributed-optimizer", 2),
        (partial(ruin_after, 19), [19], "--keep-last-checkpoints 1", 1),
        (partial(ruin_after, 9, 1e30), [9], "", 1),
        slowly(partial(ruin_after, 29, 500.0), [29], "", 2),
    ],
)
def test_a_run_ends_by_itself_on_the_curve_of_one_that_was_told_to_skip(
    tmp_path, fault, skipped, more, ranks
):
    healed, told = (
        f"{at(tmp_path / name)} --tensorboard-dir {tmp_path / name}/tb --save-interval 10 {more}"
        for name in ("healed", "told")
    )
    train(f"{HEALS} {healed}", ranks, before=fault).succeeded()
    train(f"{LEARNS} {told} --iterations-to-skip {' '.join(map(str, skipped))}", ranks).succeeded()
    last = read(tmp_path / "healed", 30)
    assert_same_state(last, read(tmp_path / "told", 30))
    assert curve(tmp_path / "healed/tb") == curve(tmp_path / "told/tb")
    healed_steps, told_steps = (
        [(x["iteration"], x["tokens"], x.get("lm loss")) for x in metrics_of(tmp_path / name)]
        for name in ("healed", "told")
    )
    assert healed_steps == told_steps
    assert [n for each in last.manifest.health["rollbacks"] for n in each["skipped"]] == skipped
    assert set_aside(tmp_path / "healed") == [20] * (skipped == [19])


def test_harm_in_the_last_step_of_a_phase_is_healed_before_the_transition(tmp_path):
    phase = "--phase-transition-iterations 23 --save-interval 10"
    train(f"{HEALS} {phase} {at(tmp_path / 'healed')}", before=partial(ruin_after, 22)).succeeded()
    train(f"{LEARNS} {phase} {at(tmp_path / 'told')} --iterations-to-skip 22").succeeded()
    assert_same_state(read(tmp_path / "healed", 23), read(tmp_path / "told", 23))


def test_a_resume_with_more_dropout_trains_though_its_loss_is_higher(tmp_path):
    flags = f"{TINY} --train-iters 70 --global-batch-size 4 --lr 0.02 --lr-decay-style constant"
    first = train(f"{flags} {at(tmp_path)} --exit-interval 60").succeeded()
    resume = f"{flags} --load {tmp_path} --hidden-dropout 0.5"
    unguarded = train(resume).succeeded().losses
    assert unguarded[61] > 1.25 * first.losses[60]
    assert train(f"{resume} --rollback-on-spike").succeeded().losses == unguarded


def _ruin_and_stop_at_the_rollback():
    ruin_after(22)
    inject(Checkpoints, "start_again", before=lambda *_: signal.raise_signal(signal.SIGTERM))


def test_a_recorded_skip_holds_after_a_restart_without_the_flag(tmp_path):
    flags = f"{at(tmp_path)} --save-interval 10 --exit-signal-handler"
    first = train(f"{HEALS} {flags}", before=_ruin_and_stop_at_the_rollback).succeeded()
    assert "Rollback 1 of at most 10: going on from iteration 20" in first.stdout
    told = train(f"{LEARNS} --iterations-to-skip 22").succeeded().losses
    assert train(f"{LEARNS} {flags}").succeeded().losses == {n: told[n] for n in told if n > 21}


def test_past_the_stated_number_of_times_the_run_stops(tmp_path):
    run = train(f"{HEALS} {at(tmp_path)} --max-rollbacks 2", before=partial(_poison, 21, 23, 25))
    run.refused("iteration 26", "--max-rollbacks 2 is used up")


def _fail_once(rank, name, factor):
    """One product of the 25th step comes out wrong."""
    steps = []

    def failing(real, *given):
        y = real(*given)
        if len(steps) == 25 and os.environ["RANK"] == str(rank):
            steps.append(None)
            return y * factor if name == "linear" else given[0].mul_(factor)
        return y

    inject(Batches, "for_training", before=lambda *_: steps.append(None))
    inject(linear, name, instead=failing)


@pytest.mark.parametrize(
    ("layout", "ranks", "rank", "name", "factor"),
    [
        ("", 1, 0, "linear", torch.nan),
        ("--use-distributed-optimizer", 2, 1, "add_matmul", 1e6),
        slowly(SPLIT, 4, 1, "linear", torch.inf),
    ],
)
def test_a_rank_whose_arithmetic_fails_once_is_named_and_costs_nothing(
    layout, ranks, rank, name, factor
):
    flags = f"{LEARNS} {layout} --train-iters 26"
    before = partial(_fail_once, rank, name, factor)
    run = train(f"{flags} --rerun-mode validate_results", ranks, before=before).succeeded()
    named = re.findall(r"at iteration (\d+) .* the device of (.*) is faulty", run.stdout)
    assert named == [("25", f"rank {rank} on {HOST}")]
    assert run.losses == train(flags, ranks).succeeded().losses


def test_a_step_that_repeats_blames_no_device():
    run = train(f"{LEARNS} --rerun-mode validate_results", 2, before=partial(_poison, 22))
    assert re.search("iteration 23 .* the same in a repeat", run.succeeded().stdout)
    assert "faulty" not in run.stdout


def ruin_after_each(*batches):
    for batch in batches:
        ruin_after(batch)


def test_a_rollback_that_widens_stays_within_the_checkpoints_that_are_kept(tmp_path):
    flags = f"{HEALS} {at(tmp_path)} --save-interval 20 --keep-last-checkpoints 1"
    run = train(flags, before=partial(ruin_after_each, 20, 21)).succeeded()
    assert re.findall(r"going on from iteration (\d+)", run.stdout) == ["20", "20"]


def test_a_branch_rolls_back_to_where_it_began(tmp_path):
    train(f"{LEARNS} {at(tmp_path / 'trunk')} --exit-interval 20").succeeded()
    flags = f"--load {tmp_path}/trunk --save-interval 2 --save {tmp_path}"
    train(f"{HEALS} {flags}/healed", before=partial(ruin_after, 21)).succeeded()
    train(f"{LEARNS} {flags}/told --iterations-to-skip 21").succeeded()
    assert_same_state(read(tmp_path / "healed", 30), read(tmp_path / "told", 30))
