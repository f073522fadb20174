import os
import subprocess
import sys

import pytest

from megatron_lite.messages import UserError
from megatron_lite.runtime.job import Job
from megatron_lite.runtime.tcp_store import master_address
from tests.ranks import ROOT
from tests.runtime.commands import PYTHON

SRUN = "SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=0"
TORCHRUN = "RANK=11 WORLD_SIZE=16 LOCAL_RANK=3 GROUP_WORLD_SIZE=2"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1"
CRAY_SHASTA = "PMI_RANK=1 PMI_SIZE=2 PMI_JOBID=7 PALS_RANKID=1 PALS_APID=7.0"
FLUX = "FLUX_TASK_RANK=3 FLUX_JOB_SIZE=4 FLUX_TASK_LOCAL_ID=1"
PTY = "SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_PTY_PORT=40000"
# What each of srun's plugins adds for task 0 of PTY.
PLUGINS = {
    "none": "",
    "pmi2": "PMI_RANK=0 PMI_SIZE=4 PMI_FD=11 PMI_JOBID=7.0",
    "pmix": "PMIX_RANK=0 PMIX_NAMESPACE=slurm.pmix.7.0",
    "cray_shasta": "PMI_RANK=0 PMI_SIZE=4 PMI_JOBID=7 PALS_RANKID=0 PALS_APID=7.0",
}


def parse(variables):
    return dict(word.split("=") for word in variables.split())


def find(variables):
    return Job.find(parse(variables))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", ("python", 0, 1, None)),
        (TORCHRUN, ("torchrun", 11, 16, 3)),
        (f"{SRUN} {TORCHRUN}", ("torchrun", 11, 16, 3)),
        ("RANK=1 WORLD_SIZE=4", ("torchrun", 1, 4, None)),
        ("PMI_RANK=2 PMI_SIZE=4 MPI_LOCALRANKID=0", ("mpich", 2, 4, 0)),
        (f"{SRUN} {OPEN_MPI}", ("openmpi", 5, 8, 1)),
        (SRUN, ("srun", 1, 2, 0)),
        (f"{SRUN} WORLD_SIZE=2", ("srun", 1, 2, 0)),
        ("SLURM_PROCID=0 SLURM_NTASKS=2", ("python", 0, 1, None)),
        (f"{SRUN} SLURM_STEP_ID=4294967290", ("python", 0, 1, None)),
        (f"{SRUN} {CRAY_SHASTA}", ("srun", 1, 2, 0)),
        (f"{SRUN} PMI_RANK=1 PMI_SIZE=2", ("srun", 1, 2, 0)),
        (f"{SRUN} PMI_RANK=1 PMI_SIZE=2 PMI_FD=11 PMI_JOBID=7.0", ("mpich", 1, 2, None)),
        (f"{SRUN} PMI_RANK=1 PMI_SIZE=8", ("mpich", 1, 8, None)),
        (f"{SRUN} PMIX_RANK=1 PMIX_NAMESPACE=slurm.pmix.7.0", ("srun", 1, 2, 0)),
        (f"{SRUN} PMIX_RANK=1 PMIX_NAMESPACE=prterun-a-9@1 WORLD_SIZE=4", ("pmix", 1, 4, None)),
        (f"{OPEN_MPI} PMIX_RANK=5", ("openmpi", 5, 8, 1)),
        ("MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=2 PMI_ID=1", ("mvapich", 1, 2, None)),
        ("JSM_NAMESPACE_RANK=1 JSM_NAMESPACE_SIZE=2 PMIX_RANK=1", ("jsrun", 1, 2, None)),
        (f"{FLUX} PALS_RANKID=3", ("flux", 3, 4, 1)),
        ("PALS_RANKID=3 PALS_LOCAL_RANKID=1 PMIX_RANK=3 WORLD_SIZE=4", ("pals", 3, 4, 1)),
        ("ALPS_APP_PE=1 WORLD_SIZE=2", ("aprun", 1, 2, None)),
        ("PMIX_RANK=0 WORLD_SIZE=1", ("pmix", 0, 1, None)),
        (f"PMIX_RANK=1 {TORCHRUN}", ("torchrun", 11, 16, 3)),
    ],
)
def test_all_numbers_come_from_the_innermost_launcher(variables, expected):
    job = find(variables)
    assert (job.launcher, job.rank, job.world_size, job.local_rank) == expected


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("RANK=0", "WORLD_SIZE is not set"),
        ("WORLD_SIZE=2", "RANK is not set"),
        ("RANK= WORLD_SIZE=2", "RANK is ''"),
        ("RANK=2 WORLD_SIZE=2", "RANK is '2'; it must be from 0 to 1"),
        ("RANK=0 WORLD_SIZE=0", "WORLD_SIZE is '0'"),
        ("RANK=0 WORLD_SIZE=2 LOCAL_RANK=-1", "LOCAL_RANK is '-1'"),
        (f"{SRUN} WORLD_SIZE=16", "WORLD_SIZE=16 but SLURM_STEP_NUM_TASKS=2"),
        (f"{OPEN_MPI} RANK=0 WORLD_SIZE=1", "OMPI_COMM_WORLD_SIZE=8, but each task would train"),
        (f"{SRUN} {TORCHRUN} GROUP_WORLD_SIZE=1", "each task would train alone.*--nnodes"),
        ("PMIX_RANK=0", "PMIX_RANK=0.*set WORLD_SIZE, MASTER_ADDR and MASTER_PORT"),
        ("PMIX_RANK=1 WORLD_SIZE=1", "PMIX_RANK=1.*set WORLD_SIZE.*unset PMIX_RANK"),
        ("PMIX_RANK=0 PMIX_NAMESPACE=slurm.pmix.7.0", "PMIX_RANK=0.*set WORLD_SIZE"),
        (f"{PTY} PMIX_RANK=0 PMIX_NAMESPACE=prterun-a-9@1", "PMIX_RANK=0.*set WORLD_SIZE"),
        ("PALS_RANKID=0", "PALS_RANKID=0.*set WORLD_SIZE"),
        ("ALPS_APP_PE=0", "ALPS_APP_PE=0.*set WORLD_SIZE"),
        ("PMI_ID=0 PMI_PORT=nonsense", "PMI_ID=0.*set WORLD_SIZE"),
        ("JSM_NAMESPACE_RANK=0", "JSM_NAMESPACE_SIZE is not set"),
        (f"PMIX_RANK=1 {TORCHRUN} GROUP_WORLD_SIZE=1", "PMIX_RANK=1, but each task would train"),
        (f"{FLUX} {TORCHRUN} GROUP_WORLD_SIZE=1", "FLUX_JOB_SIZE=4, but each task would train"),
    ],
)
def test_missing_and_contradictory_variables_are_named(variables, message):
    with pytest.raises(UserError, match=message):
        find(variables)


@pytest.mark.parametrize(
    "variables",
    [
        "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 PMIX_RANK=1 PMIX_NAMESPACE=slurm.pmix.7.0",
        "OMPI_COMM_WORLD_SIZE=2 PMIX_RANK=1",
    ],
)
def test_unsetting_the_launchers_own_rank_gives_separate_runs(variables):
    assert find(variables) == Job()


def address(monkeypatch, variables):
    monkeypatch.setattr(os, "environ", parse(variables))
    return master_address(find(variables), 1)


@pytest.mark.parametrize(("given", "host"), [("", "nid01"), ("MASTER_ADDR=other", "other")])
def test_cray_shasta_meets_where_srun_does(monkeypatch, given, host):
    variables = f"{SRUN} {CRAY_SHASTA} SLURM_STEP_NODELIST=nid[01-02] {given}"
    assert address(monkeypatch, variables) == (host, 20_000)


@pytest.mark.parametrize("variables", ["PMI_RANK=1 PMI_SIZE=2", FLUX, "PMIX_RANK=1 WORLD_SIZE=2"])
def test_a_launcher_that_cannot_be_asked_needs_the_address(monkeypatch, variables):
    assert address(monkeypatch, f"{variables} MASTER_ADDR=a MASTER_PORT=9") == ("a", 9)
    with pytest.raises(UserError, match=f"^{variables.split('=')[0]} .*MASTER_ADDR.*MASTER_PORT"):
        address(monkeypatch, variables)


@pytest.fixture
def task(tmp_path):
    """Run a command as srun --pty runs task 0, and give the job that `report.py` finds in it."""
    if sys.platform != "linux":
        pytest.skip("Slurm's tasks run on Linux")
    (tmp_path / "report.py").write_text(
        "import os\nfrom megatron_lite.runtime.job import Job\njob = Job.find(os.environ)\n"
        "print(job.launcher, job.world_size, file=open('job', 'w'), flush=True)\n"
    )
    (tmp_path / "script.sh").write_text(f"{PYTHON} report.py\nexit\n")

    def run(command, typed, variables):
        keyboard, terminal = os.openpty()
        os.write(keyboard, f"{typed}\n\x04".encode())
        home = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "PYTHONPATH": str(ROOT)}
        words = ["sh", "-c", f"export SLURM_TASK_PID=$$; exec {command}"]
        options = {"cwd": tmp_path, "stdin": terminal, "start_new_session": True, "timeout": 60}
        try:
            subprocess.run(words, env=home | parse(variables), **options)
        finally:
            os.close(keyboard)
            os.close(terminal)
        return (tmp_path / "job").read_text().strip()

    return run


@pytest.mark.parametrize(
    ("command", "typed", "expected"),
    [
        ("bash", f"{PYTHON} report.py; exit", "python 1"),
        ("bash --rcfile /dev/null -i", "sh script.sh; exit", "python 1"),
        ("sh -c 'sh; true'", f"{PYTHON} report.py; exit", "python 1"),
        (PYTHON, "import os, report; os._exit(0)", "python 1"),
        (f"{PYTHON} report.py", "", "srun 4"),
        ("bash script.sh", "", "srun 4"),
        ("bash -ic 'sh script.sh; true'", "", "srun 4"),
        ("bash <script.sh", "", "srun 4"),
    ],
    ids=lambda text: text.replace(PYTHON, "python"),
)
def test_under_pty_a_prompt_is_one_process_and_a_command_is_a_task(task, command, typed, expected):
    assert task(command, typed, PTY) == expected


@pytest.mark.parametrize("plugin", PLUGINS)
@pytest.mark.parametrize(
    ("inner", "expected"),
    [
        ("", "python 1"),
        ("RANK=1 WORLD_SIZE=2 GROUP_WORLD_SIZE=1", "torchrun 2"),
        ("PMI_RANK=0 PMI_SIZE=4 PMI_FD=11 MPI_LOCALRANKID=0", "mpich 4"),
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1", "openmpi 1"),
        ("SLURM_STEP_ID=1 SLURM_STEP_NUM_TASKS=2 sh -c 'SLURM_TASK_PID=$$ exec $0 $1'", "srun 2"),
    ],
    ids=["alone", "torchrun", "mpich", "openmpi", "srun"],
)
def test_a_shell_from_srun_leaves_the_job_to_the_launcher_inside(task, plugin, inner, expected):
    assert task("bash", f"{inner} {PYTHON} report.py; exit", f"{PTY} {PLUGINS[plugin]}") == expected
