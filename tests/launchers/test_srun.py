"""srun's MPI plugins, and its terminal."""

import os
import shlex

import pytest

from tests.ranks import assert_follows
from tests.runtime.commands import OPEN_MPI, PYTHON, TORCHRUN, launch, script

SCRIPT = script(f"{os.environ['TEST_CLUSTER']}/local/cache")
SCRIPT += " --exit-interval 2 --distributed-timeout-minutes 1"
ALONE = f"{SCRIPT} --tensor-model-parallel-size 1"
# Debian 12's cray_shasta sets only PALS's variables. Later ones add these.
LATER_CRAY = "PMI_RANK=$PALS_RANKID PMI_SIZE=$SLURM_NTASKS PMI_JOBID=$SLURM_JOB_ID"
WITHOUT_SLURM = "unset ${!SLURM_*};"


def trains(run):
    assert_follows(run, "gpt2", steps=range(1, 3))
    assert run.stdout.count("lm loss:") == 2, "the ranks trained apart"


def bash(line):
    return f"bash -c {shlex.quote(line)}"


def at_a_terminal(command, typed=""):
    keys = f"printf '%s\\n' {shlex.quote(typed)}"
    return launch(bash(f"{keys} | script -qec {shlex.quote(command)} /dev/null"))


@pytest.mark.parametrize(
    ("plugin", "added"),
    [("pmix", ""), ("cray_shasta", ""), ("cray_shasta", LATER_CRAY)],
    ids=["pmix", "cray_shasta", "cray_shasta with PMI_RANK"],
)
def test_a_step_trains_whatever_its_mpi_plugin(plugin, added):
    trains(launch(f"srun -N 2 --mpi={plugin} {bash(f'{added} {PYTHON} {SCRIPT}')}"))


@pytest.mark.parametrize(
    ("plugin", "name"), [("pmix", "PMIX_RANK"), ("cray_shasta", "PALS_RANKID")]
)
def test_tasks_that_know_only_their_rank_are_refused(plugin, name):
    run = launch(f"srun -N 2 --mpi={plugin} {bash(f'{WITHOUT_SLURM} {PYTHON} {ALONE}')}")
    assert run.codes == [1] and not run.losses and "Traceback" not in run.stderr
    assert f"error: {name}=0" in run.stderr and "set WORLD_SIZE" in run.stderr


def test_tasks_that_know_only_their_rank_join_as_the_message_says():
    line = f"{WITHOUT_SLURM} WORLD_SIZE=2 MASTER_ADDR=node1 MASTER_PORT=29501 {PYTHON} {SCRIPT}"
    trains(launch(f"srun -N 2 --mpi=pmix {bash(line)}"))


@pytest.mark.parametrize(
    "command",
    [f"{PYTHON} {SCRIPT}", bash(f"{PYTHON} {SCRIPT} && true")],
    ids=["python", "bash -c"],
)
def test_a_command_under_pty_runs_in_every_task(command):
    trains(at_a_terminal(f"srun -N 2 --pty {command}"))


@pytest.mark.parametrize(
    ("plugin", "typed"),
    [
        pytest.param("none", f"{PYTHON} {ALONE}", id="python"),
        pytest.param("pmi2", f"{PYTHON} {ALONE}", id="python with pmi2"),
        pytest.param("pmix", f"{PYTHON} {ALONE}", id="python with pmix"),
        pytest.param("none", f"{TORCHRUN} --standalone --nproc-per-node 2 {SCRIPT}", id="torchrun"),
        pytest.param("pmi2", f"mpirun.mpich -n 2 -ppn 1 {PYTHON} {SCRIPT}", id="mpich"),
        pytest.param("none", f"{OPEN_MPI} -n 1 {PYTHON} {ALONE}", id="openmpi"),
        pytest.param("none", f"srun -n 2 {PYTHON} {SCRIPT}", id="srun"),
        pytest.param("pmi2", f"srun -n 2 --mpi=none {PYTHON} {SCRIPT}", id="srun inside pmi2"),
    ],
)
def test_a_shell_under_pty_runs_what_is_typed(plugin, typed):
    # The shell's step holds the job's CPUs, so an inner step has to overlap it.
    line = f"SLURM_OVERLAP=1 {typed}; exit"
    trains(at_a_terminal(f"srun -n 4 --mpi={plugin} --pty bash", line))
