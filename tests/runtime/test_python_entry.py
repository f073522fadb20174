"""`pretrain_gpt.main` as DLRover and Ray Train call it: on a thread, in their process group."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch.distributed as dist

import pretrain_gpt
from megatron_lite.messages import UserError
from tests.faults import mistake, plant
from tests.ranks import Job, assert_follows, recorded
from tests.runtime.commands import reference_flags, slow


def _on_a_thread(flags):
    return ThreadPoolExecutor(1).submit(pretrain_gpt.main, flags.split()).result()


def _stop_and_go_on(flags, makes_group):
    if makes_group:
        dist.init_process_group("gloo")
        del os.environ["MASTER_ADDR"], os.environ["WORLD_SIZE"]
    results = [_on_a_thread(f"{flags} --exit-interval 12") for _ in range(2)]
    assert dist.is_initialized() == makes_group
    if makes_group:
        dist.barrier()
    return results


@pytest.mark.parametrize("makes_group", [True, pytest.param(False, marks=slow)])
def test_main_returns_the_result_and_can_be_called_again(tmp_path, makes_group):
    flags = f"{reference_flags(tmp_path)} --save {tmp_path}/run --load {tmp_path}/run"
    run = Job(2, _stop_and_go_on, flags, makes_group).wait()
    assert_follows(run, "gpt2")
    for stopped, done in run.results:
        assert (stopped.iteration, stopped.finished) == (12, False)
        assert (done.iteration, done.finished) == (20, True)
        assert done.test_loss == pytest.approx(recorded("gpt2")["test_loss"], abs=1e-4)


def _catch_and_live_on(flags, folder, is_early):
    dist.init_process_group("gloo")
    plant(mistake, 1)
    try:
        _on_a_thread(flags + " --lrr 1" * (is_early and dist.get_rank()))
    except UserError as error:
        (folder / f"raised{dist.get_rank()}").touch()
        while len(list(folder.glob("raised*"))) < 2:
            time.sleep(0.05)
        return str(error)


@pytest.mark.parametrize(("is_early", "cause"), [(True, "--lrr"), (False, "the disk is on fire")])
def test_every_rank_raises_the_cause_while_the_one_that_failed_lives_on(tmp_path, is_early, cause):
    run = Job(2, _catch_and_live_on, reference_flags(tmp_path), tmp_path, is_early).wait(60)
    assert [cause in message for message in run.succeeded().results] == [True, True]


def _threads_after(flags):
    pretrain_gpt.main(flags.split(), owns_process=True)
    return [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="needs Linux's /proc")
def test_no_thread_of_gloo_is_left_to_abort_pythons_exit(tmp_path):
    flags = f"{reference_flags(tmp_path)} --exit-interval 1 --tensor-model-parallel-size 2"
    run = Job(2, _threads_after, f"{flags} --save {tmp_path}/run --async-save").wait().succeeded()
    assert [name for names in run.results for name in names if "gloo" in name] == []
