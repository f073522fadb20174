"""The launchers that we know, and telling from the environment which started this process."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from megatron_lite.runtime import slurm


@dataclass(frozen=True)
class Launcher:
    """The names of the environment variables that one launcher sets for each process.

    None stands where the launcher has no such variable.
    """

    name: str
    rank: str
    world_size: str | None = None
    local_rank: str | None = None
    local_sizes: tuple[str, ...] = ()  # any of these gives the number of ranks on this node
    job_id: str | None = None  # only for the launchers that one of srun's --mpi plugins imitates


TORCHRUN = Launcher(
    "torchrun",
    rank="RANK",
    world_size="WORLD_SIZE",
    local_rank="LOCAL_RANK",
    local_sizes=("LOCAL_WORLD_SIZE", "LOCAL_SIZE"),  # the second is DeepSpeed's
)
MPICH = Launcher(
    "mpich",
    rank="PMI_RANK",
    world_size="PMI_SIZE",
    local_rank="MPI_LOCALRANKID",
    local_sizes=("MPI_LOCALNRANKS",),
    job_id="PMI_JOBID",
)
OPEN_MPI = Launcher(
    "openmpi",
    rank="OMPI_COMM_WORLD_RANK",
    world_size="OMPI_COMM_WORLD_SIZE",
    local_rank="OMPI_COMM_WORLD_LOCAL_RANK",
    local_sizes=("OMPI_COMM_WORLD_LOCAL_SIZE",),
)
MVAPICH = Launcher(
    "mvapich",
    rank="MV2_COMM_WORLD_RANK",
    world_size="MV2_COMM_WORLD_SIZE",
    local_rank="MV2_COMM_WORLD_LOCAL_RANK",
    local_sizes=("MV2_COMM_WORLD_LOCAL_SIZE",),
)
JSRUN = Launcher(
    "jsrun",
    rank="JSM_NAMESPACE_RANK",
    world_size="JSM_NAMESPACE_SIZE",
    local_rank="JSM_NAMESPACE_LOCAL_RANK",
    local_sizes=("JSM_NAMESPACE_LOCAL_SIZE",),
)
FLUX = Launcher(
    "flux",
    rank="FLUX_TASK_RANK",
    world_size="FLUX_JOB_SIZE",
    local_rank="FLUX_TASK_LOCAL_ID",
)
PMI_PORT = Launcher(
    "pmi-port",
    rank="PMI_ID",
    local_rank="MPI_LOCALRANKID",
    local_sizes=("MPI_LOCALNRANKS",),
)
PALS = Launcher(
    "pals",
    rank="PALS_RANKID",
    local_rank="PALS_LOCAL_RANKID",
    local_sizes=("PALS_LOCAL_SIZE",),
    job_id="PALS_APID",
)
APRUN = Launcher("aprun", rank="ALPS_APP_PE")
PMIX = Launcher("pmix", rank="PMIX_RANK", job_id="PMIX_NAMESPACE")
SRUN = Launcher(
    "srun",
    rank="SLURM_PROCID",
    world_size="SLURM_STEP_NUM_TASKS",
    local_rank="SLURM_LOCALID",
    local_sizes=("SLURM_STEP_TASKS_PER_NODE",),  # it lists every node's count, as in "8(x2)"
)

# In order of precedence. One launcher may run inside another, so the innermost comes first. Many
# also set another's variables, so the one that tells most comes first.
LAUNCHERS = {
    launcher.name: launcher
    for launcher in (
        TORCHRUN,
        MPICH,
        OPEN_MPI,
        MVAPICH,
        JSRUN,
        FLUX,
        PMI_PORT,
        PALS,
        APRUN,
        PMIX,
        SRUN,
    )
}

# How srun's --mpi plugins name a job, as in "7.0" or "slurm.pmix.7.0".
SLURM_JOB_ID = r"(slurm\.pmix\.)?[\d.]+"


def find_launchers(variables: Mapping[str, str]) -> list[Launcher]:
    """Return the launchers that started this process, the innermost first."""
    spurious = _spurious_launchers(variables)
    return [
        launcher
        for launcher in LAUNCHERS.values()
        if launcher.rank in variables and launcher not in spurious
    ]


def _spurious_launchers(variables: Mapping[str, str]) -> set[Launcher]:
    """The launchers whose variables were set by another launcher, or inherited from a shell."""
    spurious = set()
    if OPEN_MPI.world_size in variables:
        spurious.add(PMIX)  # Open MPI sets its variables too
    if variables.get("SLURM_STEP_ID"):
        for launcher in LAUNCHERS.values():
            if _is_imitated_by_srun(launcher, variables):
                spurious.add(launcher)
    if not slurm.is_task_of_step(variables):
        spurious.add(SRUN)
    elif slurm.step_serves_pmi(variables):
        spurious.discard(MPICH)  # the step can be asked for rank 0's address, as mpirun can
    return spurious


def _is_imitated_by_srun(launcher: Launcher, variables: Mapping[str, str]) -> bool:
    """Whether this launcher's variables come from one of srun's --mpi plugins."""
    if launcher.job_id is None:
        return False
    # MPICH's own mpirun leaves PMI_JOBID as it finds it, so that variable cannot tell.
    if launcher is MPICH and (MPICH.local_rank in variables or SRUN.rank not in variables):
        return False
    if launcher.job_id in variables:
        return re.fullmatch(SLURM_JOB_ID, variables[launcher.job_id]) is not None

    # With no job id to go by, the numbers must be srun's own.
    if variables.get(launcher.rank) != variables.get("SLURM_PROCID"):
        return False
    if launcher.world_size is None:
        return True
    return variables.get(launcher.world_size) == variables.get("SLURM_STEP_NUM_TASKS")
