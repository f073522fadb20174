"""This process's place in its job: from the caller's process group, or the launcher's variables."""

import contextlib
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from megatron_lite.messages import UserError
from megatron_lite.runtime.mpi import size_from_pmi_port

# Rank, world size and local rank, or "" where a launcher has no such variable. One launcher may run
# inside another, so the innermost is first. Many set several rows, so the fullest is first.
LAUNCHERS = {
    "torchrun": ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    "mpich": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    "openmpi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "mvapich": ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK"),
    "jsrun": ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_RANK"),
    "flux": ("FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID"),
    "pmi-port": ("PMI_ID", "", "MPI_LOCALRANKID"),
    "pals": ("PALS_RANKID", "", "PALS_LOCAL_RANKID"),
    "aprun": ("ALPS_APP_PE", "", ""),
    "pmix": ("PMIX_RANK", "", ""),
    "srun": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
}
# How many of its ranks a launcher has put on this node. Slurm's lists each node's, as in "8(x2)".
LOCAL_SIZES = {
    "torchrun": ("LOCAL_WORLD_SIZE", "LOCAL_SIZE"),  # the second is DeepSpeed's
    "mpich": ("MPI_LOCALNRANKS",),
    "openmpi": ("OMPI_COMM_WORLD_LOCAL_SIZE",),
    "mvapich": ("MV2_COMM_WORLD_LOCAL_SIZE",),
    "jsrun": ("JSM_NAMESPACE_LOCAL_SIZE",),
    "pmi-port": ("MPI_LOCALNRANKS",),
    "pals": ("PALS_LOCAL_SIZE",),
    "srun": ("SLURM_STEP_TASKS_PER_NODE",),
}
# The rows that srun's --mpi plugins set too, and the variable in which each names its job.
SLURM_PLUGINS = {"mpich": "PMI_JOBID", "pals": "PALS_APID", "pmix": "PMIX_NAMESPACE"}
SLURM_JOB = r"(slurm\.pmix\.)?[\d.]+"
REAL_STEP = r"\d{1,9}"  # a batch script has no step, and salloc's shell has 4294967290
# The command line of a shell, or of Python, that has no script and so reads what is typed.
PROMPT = (
    r"-?(\S*/)?((ba|da|z|k|t?c|fi)?sh( --(rcfile|init-file) \S+| -[-a-z]+)*"
    r"|python[\d.]*( -[iqu])*( \S*/ipython3?)?) "
)


@dataclass(frozen=True)
class Job:
    rank: int = 0
    world_size: int = 1
    local_rank: int | None = None  # where the launcher gives one
    local_size: int = 1  # counted from the ranks' hosts, once they have met
    launcher: str = "python"
    is_on_one_node: bool | None = None  # None where the launcher does not say

    @classmethod
    def find(cls, variables: Mapping[str, str]) -> "Job":
        if (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
            return cls(dist.get_rank(), dist.get_world_size(), launcher="caller")
        found = _launchers(variables)
        if not found and variables.get("WORLD_SIZE", "1") == "1":
            return cls()
        launcher = found[0] if found else "torchrun"
        names = LAUNCHERS[launcher]
        size = _world_size(variables, launcher)
        rank = _number(variables, names[0], range(size))
        local_rank = _number(variables, names[2], range(2**20)) if names[2] in variables else None
        if variables.get("WORLD_SIZE", str(size)) != str(size):
            given = f"{names[1]}={size}" if names[1] else f"mpirun started {size}"
            raise UserError(f"WORLD_SIZE={variables['WORLD_SIZE']} but {given}; unset it")
        tasks_joined = variables.get("GROUP_WORLD_SIZE", str(size))  # torchrun's number of nodes
        outers = [LAUNCHERS[outer] for outer in found[1:]]
        for outer_rank, outer_size, _ in outers:
            name, alone = (outer_size, "1") if outer_size else (outer_rank, "0")
            if tasks_joined == "1" and variables.get(name, alone) != alone:
                raise UserError(
                    f"{name}={variables[name]}, but each task would train alone; unset {names[0]}, "
                    "give torchrun --nnodes, or for separate runs unset "
                    + " and ".join(outer[0] for outer in outers)
                )
        is_on_one_node = _is_on_one_node(variables, found, size)
        return cls(rank, size, local_rank, launcher=launcher, is_on_one_node=is_on_one_node)


def was_restarted() -> bool:
    """By Slurm or an elastic launcher, with no one to look at the command."""
    names = "SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"
    return any(os.environ.get(name, "").strip("0") for name in names)


def _launchers(variables: Mapping[str, str]) -> list[str]:
    """Those that started this process, the innermost first. An echo is a launcher's variable
    that another launcher has set, or that a shell has inherited."""
    found = [launcher for launcher, names in LAUNCHERS.items() if names[0] in variables]
    echoes = {"pmix"} if "OMPI_COMM_WORLD_SIZE" in variables else set()  # Open MPI sets both
    if step := variables.get("SLURM_STEP_ID", ""):
        echoes |= {plugin for plugin in SLURM_PLUGINS if _is_set_by_srun(variables, plugin)}
    if not re.fullmatch(REAL_STEP, step) or _is_typed_at_a_prompt(variables):
        echoes.add("srun")
    elif "PMI_FD" in variables and variables.get("PMI_JOBID", f".{step}").endswith(f".{step}"):
        echoes.discard("mpich")  # --mpi=pmi2, and of this step: an inner srun inherits the names
    return [launcher for launcher in found if launcher not in echoes]


def _is_on_one_node(
    variables: Mapping[str, str], launchers: list[str], world_size: int
) -> bool | None:
    """Whether all ranks are on this node, by the innermost launcher that says."""
    for launcher in launchers:
        size_name = LAUNCHERS[launcher][1]
        if size_name and variables.get(size_name) != str(world_size):
            continue  # its tasks are not the ranks, but have started them
        for name in LOCAL_SIZES.get(launcher, ()):
            if name in variables:
                return variables[name] == str(world_size)
    return None


def _is_set_by_srun(variables: Mapping[str, str], launcher: str) -> bool:
    if launcher == "mpich" and ("MPI_LOCALRANKID" in variables or "SLURM_PROCID" not in variables):
        return False  # MPICH's own mpirun leaves PMI_JOBID as it finds it
    if SLURM_PLUGINS[launcher] in variables:
        return bool(re.fullmatch(SLURM_JOB, variables[SLURM_PLUGINS[launcher]]))
    pairs = zip(LAUNCHERS[launcher][:2], LAUNCHERS["srun"], strict=False)
    return all(variables.get(own) == variables.get(slurms) for own, slurms in pairs if own)


def _is_typed_at_a_prompt(variables: Mapping[str, str]) -> bool:
    """`srun --pty` gives task 0 the terminal and the others /dev/null, on which a shell ends at
    once and a command runs. The variables are the same, so the task's processes have to tell."""
    if "SLURM_PTY_PORT" not in variables or variables.get("SLURM_PROCID") != "0":
        return False
    if not (task := variables.get("SLURM_TASK_PID")):
        return True  # the usual case; if not, the other tasks say that rank 0 is missing
    lineage = [str(os.getpid())]
    with contextlib.suppress(OSError):  # the first process has no parent
        while lineage[-1] != task:
            stat = Path(f"/proc/{lineage[-1]}/stat").read_bytes()
            lineage.append(stat.rpartition(b")")[2].split()[1].decode())
    for process in {*lineage, task}:
        with contextlib.suppress(OSError):
            words = os.fsdecode(Path(f"/proc/{process}/cmdline").read_bytes()).replace("\0", " ")
            if re.fullmatch(PROMPT, words) and "/pts/" in os.readlink(f"/proc/{process}/fd/0"):
                return True
    return False


def _world_size(variables: Mapping[str, str], launcher: str) -> int:
    rank, size, _ = LAUNCHERS[launcher]
    if launcher == "pmi-port" and (told := size_from_pmi_port(variables)):
        return told
    is_alone = variables.get("WORLD_SIZE") == "1" and variables.get(rank) != "0"
    if not size and ("WORLD_SIZE" not in variables or is_alone):
        raise UserError(
            f"{rank}={variables[rank]}, but its launcher does not say how many ranks there are; "
            f"set WORLD_SIZE, MASTER_ADDR and MASTER_PORT, or for separate runs unset {rank}"
        )
    return _number(variables, size or "WORLD_SIZE", range(1, 2**20))


def _number(variables: Mapping[str, str], name: str, allowed: range) -> int:
    if not variables.get(name, "").isdecimal() or int(variables[name]) not in allowed:
        state = repr(variables[name]) if name in variables else "not set"
        raise UserError(f"{name} is {state}; it must be from {allowed[0]} to {allowed[-1]}")
    return int(variables[name])
