import ctypes
import os
import re
import signal
import socket
import time
from functools import partial

import pytest

import megatron_lite.runtime.supervisor
from megatron_lite.checkpoint import save
from megatron_lite.parallel.collectives import Group
from megatron_lite.parallel.groups import Groups
from megatron_lite.runtime import process
from megatron_lite.runtime.supervisor import Supervisor
from megatron_lite.training.settings import read_settings
from megatron_lite.training.setup import connect
from tests.faults import inject, mistake, plant, replace
from tests.model.experts.helpers import slowly
from tests.ranks import GPT2, Job, start
from tests.runtime.commands import slow

HOST = socket.gethostname()
BRIEFLY = "--distributed-timeout-minutes 0.07"


def said(run):
    """Without torch's C++ warnings: forked ranks load torch before the run can turn those off."""
    return re.sub(r"(?m)^\[W.*\n", "", run.stderr)


def bug():
    return 1 // 0


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def hang():
    time.sleep(1000)


@pytest.fixture
def flags(tmp_path):
    return f"{GPT2} --global-batch-size 6 --data-cache-path {tmp_path}"


def test_a_mistake_on_one_rank_ends_all_with_one_message(flags):
    run = start(flags, 3, before=partial(plant, mistake, 1)).wait(90)
    assert said(run.refused()) == "error: the disk is on fire\n"


def test_a_bug_on_one_rank_ends_all_with_one_traceback(flags):
    run = start(flags, 3, before=partial(plant, bug, 2)).wait(90)
    assert run.codes == [1, 1, 1]
    assert said(run).startswith(f"error: rank 2 on {HOST}: Traceback")
    assert run.stderr.count("error: ") == run.stderr.count("ZeroDivisionError") == 1


@pytest.mark.parametrize("rank", [pytest.param(0, marks=slow), 1])
def test_a_killed_rank_ends_all_and_is_named(flags, rank):
    run = start(flags, 3, before=partial(plant, die, rank)).wait(90)
    run.refused(f"\n  rank {rank} on {HOST}: does not answer")


def test_a_timeout_says_where_each_rank_stood_with_the_one_that_hangs_first(flags):
    run = start(f"{flags} {BRIEFLY}", 3, before=partial(plant, hang, 1)).wait(90)
    lines = said(run.refused("--distributed-timeout-minutes")).splitlines()
    assert re.match(rf"  rank 1 on {HOST}: hangs in \w+ \(pretrain_gpt.py:\d+\)", lines[1])
    assert re.fullmatch(r" +\S+/test_failing_together.py:\d+ in hang", lines[2])
    assert lines[-1].startswith(f"  rank 0 on {HOST}, rank 2 on {HOST}: waits for another rank in")


def hang_with_pythons_lock():
    ctypes.PyDLL(None).sleep(1000)


@slow
def test_a_rank_that_cannot_answer_prints_its_own_stack(flags):
    flags += f" {BRIEFLY} --global-batch-size 4"
    job = start(flags, 2, before=partial(plant, hang_with_pythons_lock, 1))
    job.processes[0].join(90)
    job.processes[1].kill()
    job.wait(1).refused(f"rank 1 on {HOST}: does not answer", "in hang_with_pythons_lock")


def _hang_on_meeting():
    with Supervisor(owns_process=True) as supervisor:
        supervisor.meet(4)
        if supervisor.job.rank == 0:
            hang()
        else:
            hang_with_pythons_lock()


def test_a_rank_prints_its_own_stack_even_if_it_hangs_as_soon_as_the_ranks_have_met():
    job = Job(2, _hang_on_meeting)
    job.processes[0].join(90)
    job.processes[1].kill()
    job.wait(1).refused(f"rank 1 on {HOST}: does not answer", "in hang_with_pythons_lock")


@pytest.mark.parametrize("rank", [pytest.param(0, marks=slow), 1])
def test_a_frozen_rank_is_named_even_if_it_serves_the_store(flags, rank):
    job = start(f"{flags} {BRIEFLY}", 3, before=partial(plant, freeze, rank))
    for other in job.processes[:rank] + job.processes[rank + 1 :]:
        other.join(90)
    job.processes[rank].kill()
    job.wait(1).refused(f"\n  rank {rank} on {HOST}: does not answer")


def _stand_outside_any_collective():
    with Supervisor(owns_process=True) as supervisor:
        supervisor.meet(60)
        supervisor.longest_stall = 1
        hang()


def test_a_stall_is_reported_with_no_help_from_the_backend_as_nccl_needs():
    run = Job(2, _stand_outside_any_collective).wait(60)
    run.refused("--distributed-timeout-minutes", f"rank 0 on {HOST}, rank 1 on {HOST}: stands")


def _take_turns_to_be_slow(flags):
    with Supervisor(owns_process=True) as supervisor:
        settings = read_settings(flags.split(), 2)
        groups = connect(settings, supervisor)
        with process.long_timeout(settings.parallel, groups, supervisor):
            time.sleep(4 * supervisor.job.rank)
            print(groups.host.all_gather_object(supervisor.job.rank), flush=True)
        if supervisor.job.rank == 0:
            groups.host.all_gather_object(None)
        else:
            hang()


def test_a_long_start_on_one_node_is_waited_for_and_then_the_timeout_holds_again():
    job = Job(2, _take_turns_to_be_slow, f"{GPT2} --distributed-timeout-minutes 0.04")
    run = job.wait(40).refused(f"rank 1 on {HOST}: hangs")
    assert run.stdout.count("[0, 1]") == 2


def test_every_group_is_waited_for_and_closed_once():
    """A stage has a group of its own when it is split by both tensor and data."""
    tensor, stage = Group(handle="tensor"), Group(handle="stage")
    assert Groups(tensor=tensor, stage=stage).connected() == [tensor, stage]
    assert Groups(tensor=tensor, stage=tensor).connected() == [tensor]


def _write_slowly_on_rank_1():
    inject(save, "write_durably", before=lambda *_: time.sleep(7 * int(os.environ["RANK"])))


@pytest.mark.parametrize("mode", ["", slowly("--async-save")])
def test_a_save_that_outlasts_the_timeout_is_waited_for(flags, mode, tmp_path):
    flags += f" --global-batch-size 4 --exit-interval 1 --save {tmp_path}/run {mode} {BRIEFLY}"
    run = start(flags, 2, before=_write_slowly_on_rank_1).wait(90)
    assert "successfully saved" in run.succeeded().stdout


def _fail_while_a_rank_cannot_reach_the_store(stalled, its_world_size):
    if int(os.environ["RANK"]) == stalled:
        os.environ["WORLD_SIZE"] = str(its_world_size)
        replace(megatron_lite.runtime.supervisor, "GRACE_SECONDS", 0.5)
        replace(Supervisor, "_agree_on_cause", lambda *_: hang())
    with Supervisor(owns_process=True) as supervisor:
        supervisor.meet(60)
        if supervisor.job.rank == stalled:
            hang()
        else:
            mistake()


@pytest.mark.parametrize(("rank", "size", "words"), [(0, 4, "world size of 4"), (1, 2, "on fire")])
def test_a_rank_that_has_seen_the_cause_adds_no_message_when_the_store_stalls(rank, size, words):
    Job(2, _fail_while_a_rank_cannot_reach_the_store, rank, size).wait(60).refused(words)
