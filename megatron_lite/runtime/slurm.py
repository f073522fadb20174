"""Reading a Slurm step from the environment: whether this process is a task, and where to meet."""

import os
import re
from collections.abc import Mapping

from megatron_lite.runtime.ancestors import ancestors_up_to, command_of

# A batch script has no step id, and salloc's shell has 4294967290, which is no step.
STEP_ID = r"\d{1,9}"

# The command line of a shell, or of Python, that has no script and so reads what is typed.
_SHELL = r"(ba|da|z|k|t?c|fi)?sh( --(rcfile|init-file) \S+| -[-a-z]+)*"
_PYTHON = r"python[\d.]*( -[iqu])*( \S*/ipython3?)?"
INTERACTIVE_COMMAND = rf"-?(\S*/)?({_SHELL}|{_PYTHON})"

FIRST_PORT = 20_000
PORT_COUNT = 9_000


def is_task_of_step(variables: Mapping[str, str]) -> bool:
    """Whether srun started this process as one of a step's tasks.

    A batch script and an interactive shell have many of a task's variables, but are one process.
    """
    if not re.fullmatch(STEP_ID, variables.get("SLURM_STEP_ID", "")):
        return False
    return not _is_typed_at_a_prompt(variables)


def step_serves_pmi(variables: Mapping[str, str]) -> bool:
    """Whether this very step was started with --mpi=pmi2. An inner srun inherits the variables."""
    if "PMI_FD" not in variables:
        return False
    if "PMI_JOBID" not in variables:
        return True
    return variables["PMI_JOBID"].endswith(f".{variables['SLURM_STEP_ID']}")


def first_node(variables: Mapping[str, str]) -> str:
    """The host name of the step's first node: "nid01" for the list "nid[01-04],gpu7"."""
    nodes = re.sub(r"\[(\d+).*?\]", r"\1", variables.get("SLURM_STEP_NODELIST", ""))
    return nodes.split(",")[0]


def port_of_step(variables: Mapping[str, str]) -> int:
    """A port on which all tasks of a step agree, and which differs from one step to the next."""
    job_id = int(variables.get("SLURM_JOB_ID", 0))
    step_id = int(variables["SLURM_STEP_ID"])
    return FIRST_PORT + (job_id * 97 + step_id) % PORT_COUNT


def _is_typed_at_a_prompt(variables: Mapping[str, str]) -> bool:
    """Whether this process was started from an interactive shell that `srun --pty` opened.

    `srun --pty` gives task 0 the terminal and the other tasks /dev/null, on which a shell ends at
    once, while a command runs. The variables are the same in both cases, so only the task's
    processes can tell.
    """
    if "SLURM_PTY_PORT" not in variables or variables.get("SLURM_PROCID") != "0":
        return False
    task_pid = variables.get("SLURM_TASK_PID")
    if not task_pid:
        return True  # the usual case; if it is wrong, the other tasks say that rank 0 is missing
    pids = {*ancestors_up_to(task_pid), task_pid}
    return any(_is_interactive(pid) for pid in pids)


def _is_interactive(pid: str) -> bool:
    """Whether a process is a shell, or Python, that reads its commands from a terminal."""
    if not re.fullmatch(INTERACTIVE_COMMAND, " ".join(command_of(pid))):
        return False
    try:
        return "/pts/" in os.readlink(f"/proc/{pid}/fd/0")
    except OSError:
        return False
