"""A job on one node listens on loopback only. tests/launchers has Slurm, and hosts whose names
resolve to a network's address."""

import json
import os
import re
import shutil
import signal
import socket

import pytest

from megatron_lite.runtime.job import Job as Place
from tests.model.experts.helpers import slowly
from tests.ranks import ROOT, Job
from tests.runtime.commands import OPEN_MPI, PYTHON, launch
from tests.runtime.listeners import report
from tests.runtime.sockets import needs_proc

pytestmark = needs_proc

UNSET = {"GLOO_SOCKET_IFNAME": "", "NCCL_SOCKET_IFNAME": ""}
SRUN = "SLURM_PROCID=0 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4"
OUR_TORCHRUN = f"{PYTHON} tools/torchrun.py"


def assert_on_loopback(reports):
    assert len(reports) == 2
    for each in reports:
        assert set(each["rank"]) == {"127.0.0.1"}
        assert each["nccl"] == "lo"


def _report(hostname=None, without=()):
    if hostname:
        socket.gethostname = lambda: f"{hostname}{os.environ['RANK']}"
    for name in without:
        del os.environ[name]
    return report(), os.environ.get("NCCL_SOCKET_IFNAME")


def reports_of(*arguments, **variables):
    run = Job(2, _report, *arguments, environment=UNSET | variables).wait(90)
    return run.succeeded().results[0]


def test_ranks_that_the_launcher_puts_on_one_node_use_loopback_whatever_master_addr_says():
    reports, afterwards = reports_of(MASTER_ADDR="node1.invalid")
    assert_on_loopback(reports)
    assert not afterwards


def test_ranks_that_are_started_by_hand_with_a_loopback_address_use_loopback():
    reports, _ = reports_of(None, ["LOCAL_WORLD_SIZE"], MASTER_ADDR="localhost")
    assert_on_loopback(reports)


def test_an_interface_that_the_user_names_is_kept():
    reports, afterwards = reports_of(NCCL_SOCKET_IFNAME="ib0")
    assert [each["nccl"] for each in reports] == ["ib0", "ib0"]
    assert afterwards == "ib0"


def test_a_job_on_two_nodes_stays_open_to_the_other_node():
    reports, _ = reports_of("node", LOCAL_WORLD_SIZE=1, GLOO_SOCKET_IFNAME="lo")
    assert {"::", "0.0.0.0"} & set(reports[0]["rank"])
    assert not reports[0]["nccl"]


@pytest.mark.parametrize("mpirun", ["mpirun.mpich", slowly(OPEN_MPI)], ids=["mpich", "openmpi"])
def test_ranks_under_mpi_use_loopback(mpirun):
    if not shutil.which(mpirun.split()[0]):
        pytest.skip("this MPI is not installed")
    run = launch(f"{mpirun} -n 2 {PYTHON} -m tests.runtime.listeners", cwd=ROOT, **UNSET)
    assert_on_loopback(json.loads(run.succeeded().stdout))


def test_our_torchrun_and_its_ranks_use_loopback():
    command = f"{OUR_TORCHRUN} --standalone --nproc-per-node 2 -m tests.runtime.listeners"
    run = launch(command, cwd=ROOT, **UNSET).succeeded()
    reports = json.loads(run.stdout)
    assert_on_loopback(reports)
    assert reports[0]["torchrun"] == ["127.0.0.1"]
    assert run.stderr == ""


def test_our_torchrun_restarts_a_failed_rank_and_reports_a_signal_with_no_traceback():
    script = "[ $TORCHELASTIC_RESTART_COUNT = 1 ] || exit 1; kill -TERM $PPID; exec sleep 60"
    run = launch(f"{OUR_TORCHRUN} --max-restarts 1 --no-python sh -c '{script}'", cwd=ROOT)
    assert run.codes == [128 + signal.SIGTERM]
    assert "Traceback" not in run.stderr


@pytest.mark.slow
def test_our_torchrun_lets_a_rank_save_for_longer_than_torchruns_30_seconds():
    script = 'trap "" TERM; kill -TERM $PPID; sleep 33; echo saved'
    run = launch(f"{OUR_TORCHRUN} --no-python sh -c '{script}'", cwd=ROOT)
    assert run.stdout == "saved\n"


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("--node-rank 1 pretrain_gpt.py", "--nnodes"),
        ("--nproc-per-node many pretrain_gpt.py", "nproc_per_node"),
        ("pretrain_gpt.py --lrr 1", "unknown flag --lrr"),
    ],
)
def test_our_torchrun_answers_bad_input_with_one_message(words, named):
    launch(f"{OUR_TORCHRUN} {words}", cwd=ROOT).refused(named)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("RANK=0 WORLD_SIZE=4", None),
        ("RANK=0 WORLD_SIZE=4 LOCAL_SIZE=4", True),
        ("RANK=0 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2", False),
        (f"{SRUN} SLURM_STEP_TASKS_PER_NODE=4", True),
        (f"{SRUN} SLURM_STEP_TASKS_PER_NODE=2(x2)", False),
        (f"{SRUN} SLURM_STEP_TASKS_PER_NODE=4 RANK=0 WORLD_SIZE=4", True),
        (f"{SRUN} SLURM_STEP_TASKS_PER_NODE=4 RANK=0 WORLD_SIZE=8", None),
        (f"{SRUN} SLURM_STEP_TASKS_PER_NODE=4 PMI_RANK=0 PMI_SIZE=4 PMI_FD=9", True),
    ],
)
def test_the_innermost_launcher_that_knows_says_whether_there_is_one_node(variables, expected):
    place = Place.find(dict(word.split("=") for word in variables.split()))
    assert place.is_on_one_node is expected


def test_no_page_or_example_starts_a_job_with_plain_torchrun_whose_store_is_open():
    examples = [
        path for path in ROOT.glob("examples/**/*") if path.suffix in (".sh", ".py", ".toml")
    ]
    bare = r"(?<![\w/-])(?:torchrun|torch\.distributed\.run) +-.*"
    found = []
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *examples]:
        commands = re.findall(bare, path.read_text().replace("\\\n", ""))
        found += [(path.name, each) for each in commands if "--nproc" in each]
    assert found == []
