"""Where a job listens on a host whose name resolves to its network's address."""

import json

import pytest

from tests.ranks import ROOT
from tests.runtime.commands import OPEN_MPI, PYTHON, launch


def addresses(launcher, **variables):
    run = launch(f"{launcher} -m tests.runtime.listeners", cwd=ROOT, **variables)
    found = set()
    for report in json.loads(run.succeeded().stdout):
        found.update(report["rank"], report.get("torchrun", []))
    return found


@pytest.mark.parametrize(
    "launcher",
    [
        pytest.param(f"srun -N 1 -n 2 {PYTHON}", id="srun"),
        pytest.param(f"srun -N 1 -n 2 --mpi=pmi2 {PYTHON}", id="srun with pmi2"),
        pytest.param(f"mpirun.mpich -n 2 {PYTHON}", id="mpich"),
        pytest.param(f"mpirun.mpich -pmi-port -n 2 {PYTHON}", id="mpich with a port"),
        pytest.param(f"{OPEN_MPI} -n 2 {PYTHON}", id="openmpi"),
        pytest.param(f"{PYTHON} tools/torchrun.py --nproc-per-node 2", id="torchrun"),
    ],
)
def test_a_job_on_one_node_listens_on_loopback_only(launcher):
    assert addresses(launcher) == {"127.0.0.1"}


def test_gloo_listens_on_the_interface_that_the_user_names():
    found = addresses(f"srun -w node1 -n 2 {PYTHON}", GLOO_SOCKET_IFNAME="eth0")
    assert found == {"127.0.0.1", "10.77.0.1"}  # the store, and gloo
