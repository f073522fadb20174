import pytest

from megatron_lite.launch.job import Job
from megatron_lite.messages import UserError

SRUN = "SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=0"
TORCHRUN = "RANK=11 WORLD_SIZE=16 LOCAL_RANK=3 GROUP_WORLD_SIZE=2"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1"


def find(variables):
    return Job.find(dict(word.split("=") for word in variables.split()))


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
    ],
)
def test_missing_and_contradictory_variables_are_named(variables, message):
    with pytest.raises(UserError, match=message):
        find(variables)
