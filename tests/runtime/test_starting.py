"""Ranks that cannot meet, or that do not belong together."""

import os
import socket
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import megatron_lite.runtime.supervisor
import pretrain_gpt
from megatron_lite.arguments.flags.parallel import ParallelConfig
from megatron_lite.runtime.device import choose_device
from megatron_lite.runtime.supervisor import Supervisor
from tests.faults import replace
from tests.ranks import GPT2, Job, free_port

BRIEFLY = "--distributed-timeout-minutes 0.04"


def _run(flags, differences):
    variables, more = differences.get(int(os.environ["RANK"]), ({}, ""))
    os.environ.update(variables)
    replace(megatron_lite.runtime.supervisor, "GRACE_SECONDS", 1.5)
    if "HOST" in variables:
        socket.gethostname = lambda: variables["HOST"]
    pretrain_gpt.main(f"{flags} {more}".split(), owns_process=True)


@pytest.fixture
def run(tmp_path):
    def run(ranks, flags="", differences=None, **variables):
        flags = f"{GPT2} --no-compile --no-save --device cpu --data-cache-path {tmp_path} {flags}"
        return Job(ranks, _run, flags, differences or {}, environment=variables).wait(90)

    return run


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--lr 0.1", ["rank 1 was started with --lr 0.1, but rank 0 with --lr 0.003"]),
        ("--eod-mask-loss", ["--eod-mask-loss, but rank 0 with no --eod-mask-loss"]),
        ("--data-path b_text_document", ["rank 1 reads other data"]),
        ("--lrr 0.1", ["unknown flag --lrr"]),
    ],
)
def test_one_rank_with_other_flags_or_data_ends_all(run, flags, words):
    run(2, differences={1: ({}, flags)}).refused(*words)


def test_a_world_that_does_not_fit_the_layout_is_refused_once(run):
    run(3, "--tensor-model-parallel-size 2").refused("3", "--tensor-model-parallel-size 2")


def test_ranks_that_disagree_on_the_world_size_do_not_wait_for_the_timeout(run):
    run(2, differences={0: ({"WORLD_SIZE": "4"}, "")}).refused("rank 1 of 2", "world size of 4")


def test_a_rank_that_is_started_twice_is_named(run):
    run(3, differences={2: ({"RANK": "1"}, "")}, WORLD_SIZE=4).refused("rank 1 of 4", "twice")


def test_ranks_that_never_come_are_named(run):
    run(2, BRIEFLY, WORLD_SIZE=4).refused("rank 2, rank 3 did not join")


@pytest.mark.parametrize("variable", [{"MASTER_ADDR": ""}, {"MASTER_PORT": "99999"}])
def test_a_missing_or_impossible_address_is_named(run, variable):
    run(1, WORLD_SIZE=2, **variable).refused(*variable)


def test_a_master_that_is_not_there_is_named(run):
    port = free_port()
    failed = run(1, BRIEFLY, RANK=1, WORLD_SIZE=2, MASTER_PORT=port)
    failed.refused(f"rank 0 does not answer at 127.0.0.1:{port}")


def test_a_port_taken_by_a_silent_program_ends_both_ranks(run):
    with socket.create_server(("", 0)) as squatter:
        port = squatter.getsockname()[1]
        failed = run(2, BRIEFLY, MASTER_PORT=port)
    assert failed.codes == [1, 1]
    assert f"port {port} is taken" in failed.stderr and "does not answer" in failed.stderr
    assert "Traceback" not in failed.stderr


def test_a_host_name_that_means_loopback_is_refused_in_a_job_of_two_hosts(run):
    hosts = {0: ({"HOST": "localhost"}, ""), 1: ({"HOST": "127.0.0.2"}, "")}
    run(2, differences=hosts, GLOO_SOCKET_IFNAME="").refused("GLOO_SOCKET_IFNAME")


def _choose_among_made_up_gpus(seen_by_rank, backend):
    host, *gpus = seen_by_rank[int(os.environ["RANK"])].split()
    del os.environ["LOCAL_RANK"]
    socket.gethostname = lambda: host
    torch.cuda.is_available = lambda: True
    torch.cuda.device_count = partial(len, gpus)
    torch.cuda.get_device_properties = lambda index: SimpleNamespace(uuid=gpus[index])
    with Supervisor(owns_process=True) as supervisor:
        supervisor.meet(60)
        device, backend = choose_device(ParallelConfig(distributed_backend=backend), supervisor)
        supervisor.stop_watching()
        supervisor.store.set(f"done {supervisor.job.rank}", "")
        if supervisor.job.rank == 0:  # it serves the store
            supervisor.store.wait(["done 1"])
    return f"{device} {backend}"


@pytest.mark.parametrize(
    ("seen_by_rank", "backend", "chosen"),
    [
        (["a gpu0 gpu1", "a gpu0 gpu1"], None, ["cuda:0 nccl", "cuda:1 nccl"]),
        (["a gpu0", "b gpu1"], None, ["cuda:0 nccl", "cuda:0 nccl"]),
        (["a gpu0", "a gpu1"], None, ["cuda:0 nccl", "cuda:0 nccl"]),
        (["a gpu0", "a gpu0"], "gloo", ["cuda:0 gloo", "cuda:0 gloo"]),
    ],
    ids=["one node", "one GPU on each node", "one GPU bound to each task", "shared on request"],
)
def test_each_rank_needs_a_gpu_of_its_own_node(seen_by_rank, backend, chosen):
    run = Job(2, _choose_among_made_up_gpus, seen_by_rank, backend).wait(90)
    assert run.succeeded().results == chosen


def test_more_local_ranks_than_gpus_are_refused():
    run = Job(2, _choose_among_made_up_gpus, ["a gpu0", "a gpu0"], None).wait(90)
    run.refused("a has 2 ranks, which see 1 GPU", "--distributed-backend gloo")
