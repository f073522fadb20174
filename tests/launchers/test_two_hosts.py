"""Each host has its own network, name and data cache."""

import os
import signal

import pytest

from tests.launchers.holds import Holds
from tests.ranks import ROOT, assert_follows
from tests.runtime.commands import OPEN_MPI, PYTHON, TORCHRUN, begin, finish, launch, script

SCRIPT = script(f"{os.environ['TEST_CLUSTER']}/local/cache")
OUR_TORCHRUN = f"{PYTHON} {ROOT}/tools/torchrun.py"
RENDEZVOUS = "--nnodes 2 --rdzv-backend c10d --rdzv-endpoint node1:29400"


def test_torchrun_matches_with_no_shared_data_cache():
    torchrun = f"{TORCHRUN} --nnodes 2 --master-addr node1"
    hosts = [begin(f"on-host node{n + 1} {torchrun} --node-rank {n} {SCRIPT}") for n in range(2)]
    assert_follows(finish(*hosts), "gpt2")
    assert os.listdir(f"{os.environ['TEST_CLUSTER']}/local") == []


@pytest.mark.parametrize(
    "launcher",
    [
        pytest.param(f"srun -N 2 {PYTHON}", id="srun"),
        pytest.param(f"srun -N 2 --mpi=pmi2 {PYTHON}", id="srun with pmi2"),
        pytest.param(f"srun -N 2 {TORCHRUN} {RENDEZVOUS}", id="srun around torchrun"),
        pytest.param(f"srun -N 2 {OUR_TORCHRUN} {RENDEZVOUS}", id="srun around our torchrun"),
        pytest.param(f"salloc -N 2 mpirun.mpich -n 2 -ppn 1 {PYTHON}", id="mpich"),
        pytest.param(f"salloc -N 2 {OPEN_MPI} -n 2 --map-by node {PYTHON}", id="openmpi"),
    ],
)
def test_the_reference_run_matches_on_two_nodes(launcher):
    assert_follows(launch(f"{launcher} {SCRIPT}"), "gpt2")


def test_torchrun_restarts_a_killed_rank_and_the_run_resumes(tmp_path):
    holds, run = Holds(tmp_path), tmp_path / "run"
    holds.at("iteration +8.*lm loss")
    command = f"{TORCHRUN} {RENDEZVOUS} --max-restarts 2 {SCRIPT} --save {run} --load {run}"
    hosts = [
        begin(f"on-host node{n} {command} --save-interval 5", **holds.variables) for n in (1, 2)
    ]
    os.kill(holds.wait(), signal.SIGKILL)
    outcome = finish(*hosts)
    assert "resumed at iteration 5" in outcome.stdout
    outcome.stdout = outcome.stdout.partition("resumed at iteration 5")[2]
    assert_follows(outcome, "gpt2", steps=range(6, 21))
