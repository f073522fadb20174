"""torchrun and both MPIs on one host. tests/launchers has the cases that need several."""

import shutil

import pytest

from tests.ranks import assert_follows, free_port
from tests.runtime.commands import IS_THOROUGH, OPEN_MPI, PYTHON, TORCHRUN, launch, script, slow


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


@pytest.mark.parametrize(
    "launcher",
    [
        pytest.param(f"{TORCHRUN} --standalone --nproc-per-node 2", id="torchrun"),
        pytest.param(
            f"mpirun.mpich -n 2 {PYTHON}",
            id="mpich",
            marks=[needs("mpirun.mpich"), pytest.mark.slow],
        ),
        pytest.param(f"{OPEN_MPI} -n 2 {PYTHON}", id="openmpi", marks=needs("mpirun.openmpi")),
    ],
)
def test_the_reference_run_matches_with_no_stray_warning(launcher, tmp_path):
    last, stop = (20, "") if IS_THOROUGH else (2, "--exit-interval 2")
    run = launch(f"{launcher} {script(tmp_path)} {stop}")
    assert_follows(run, "gpt2", steps=range(1, last + 1))
    # Where no name server answers, torchrun's own process warns of that.
    own = "socket.cpp" if TORCHRUN in launcher else None
    assert [line for line in run.stderr.splitlines() if not (own and own in line)] == []


@slow
@needs("mpirun.mpich")
def test_the_reference_run_matches_when_mpich_gives_a_port(tmp_path):
    assert_follows(launch(f"mpirun.mpich -pmi-port -n 2 {PYTHON} {script(tmp_path)}"), "gpt2")


@slow
@needs("mpirun.mpich")
def test_the_reference_run_matches_under_deepspeeds_line(tmp_path):
    shared = f"MASTER_ADDR 127.0.0.1,MASTER_PORT {free_port()},WORLD_SIZE 2,LOCAL_SIZE 2".split(",")
    ranks = [
        f"-n 1 -env RANK {n} -env LOCAL_RANK {n} {PYTHON} {script(tmp_path)} --local_rank={n}"
        for n in range(2)
    ]
    assert_follows(
        launch(f"mpirun.mpich -genv {' -genv '.join(shared)} {' : '.join(ranks)}"), "gpt2"
    )
