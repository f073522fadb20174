"""This process's place in its job: from the caller's process group, or the launcher's variables."""

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from megatron_lite.messages import UserError

# Rank, world size and local rank. One launcher may run inside another, so the innermost is first.
LAUNCHERS = {
    "torchrun": ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    "mpich": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    "openmpi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "srun": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
}
REAL_STEP = r"\d{1,9}"  # a batch script has no step, and an interactive shell has 4294967290


@dataclass(frozen=True)
class Job:
    rank: int = 0
    world_size: int = 1
    local_rank: int | None = None  # where the launcher gives one
    local_size: int = 1  # counted from the ranks' hosts, once they have met
    launcher: str = "python"

    @classmethod
    def find(cls, variables: Mapping[str, str]) -> "Job":
        if (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
            return cls(dist.get_rank(), dist.get_world_size(), launcher="caller")
        found = [launcher for launcher, names in LAUNCHERS.items() if names[0] in variables]
        if "srun" in found and not re.fullmatch(REAL_STEP, variables.get("SLURM_STEP_ID", "")):
            found.remove("srun")
        if not found and variables.get("WORLD_SIZE", "1") == "1":
            return cls()
        launcher = found[0] if found else "torchrun"
        names = LAUNCHERS[launcher]
        size = _number(variables, names[1], range(1, 2**20))
        rank = _number(variables, names[0], range(size))
        local_rank = _number(variables, names[2], range(2**20)) if names[2] in variables else None
        if variables.get("WORLD_SIZE", str(size)) != str(size):
            raise UserError(f"WORLD_SIZE={variables['WORLD_SIZE']} but {names[1]}={size}; unset it")
        tasks_joined = variables.get("GROUP_WORLD_SIZE", str(size))  # torchrun's number of nodes
        for outer_rank, outer_size, _ in (LAUNCHERS[outer] for outer in found[1:]):
            if tasks_joined == "1" and variables.get(outer_size, "1") != "1":
                raise UserError(
                    f"{outer_size}={variables[outer_size]}, but each task would train alone; unset "
                    f"{names[0]}, give torchrun --nnodes, or for separate runs unset {outer_rank}"
                )
        return cls(rank, size, local_rank, launcher=launcher)


def _number(variables: Mapping[str, str], name: str, allowed: range) -> int:
    if not variables.get(name, "").isdecimal() or int(variables[name]) not in allowed:
        state = repr(variables[name]) if name in variables else "not set"
        raise UserError(f"{name} is {state}; it must be from {allowed[0]} to {allowed[-1]}")
    return int(variables[name])
