"""This process's rank and world size, from the caller's process group or from its launcher."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from megatron_lite import limits
from megatron_lite.messages import UserError
from megatron_lite.runtime import elastic, mpi
from megatron_lite.runtime.launchers import PMI_PORT, TORCHRUN, Launcher, find_launchers


@dataclass(frozen=True)
class Job:
    """Where this process stands among the ranks that were launched together."""

    rank: int = 0
    world_size: int = 1
    local_rank: int | None = None  # None where the launcher gives none
    local_size: int = 1  # the ranks on this host, counted once the ranks have met
    # A key of LAUNCHERS; or "python" for none, or "caller" for the program's own process group.
    launcher: str = "python"
    is_on_one_node: bool | None = None  # None where the launcher does not say
    full_world_size: int | None = None  # of an elastic job with all its nodes; None for any other

    @property
    def is_elastic(self) -> bool:
        """Whether torchrun starts the job again, on other ranks, when a node leaves or joins."""
        return self.full_world_size is not None

    @property
    def may_be_restarted(self) -> bool:
        """Whether Slurm or torchrun may have made this start, with no user watching it."""
        names = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")
        # torchrun does not count an elastic job's restarts for a node that joins.
        return self.is_elastic or any(os.environ.get(name, "").strip("0") for name in names)

    @classmethod
    def find(cls, variables: Mapping[str, str]) -> "Job":
        """Read the job from these environment variables, and refuse ones that disagree.

        A process group that the calling program has already made takes precedence.
        """
        dist = sys.modules.get("torch.distributed")  # importing it here would slow --help
        if dist and dist.is_initialized():
            return cls(dist.get_rank(), dist.get_world_size(), launcher="caller")

        launchers = find_launchers(variables)
        if not launchers and variables.get("WORLD_SIZE", "1") == "1":
            return cls()

        # All numbers come from one launcher, since those of nested launchers count other things.
        launcher = launchers[0] if launchers else TORCHRUN
        world_size = _world_size(variables, launcher)
        rank = _read_integer(variables, launcher.rank, range(world_size))
        local_rank = None
        if launcher.local_rank and launcher.local_rank in variables:
            local_rank = _read_integer(variables, launcher.local_rank, range(limits.RANKS))

        _require_same_world_size(variables, launcher, world_size)
        _require_outer_tasks_joined(variables, launchers, world_size)
        return cls(
            rank=rank,
            world_size=world_size,
            local_rank=local_rank,
            launcher=launcher.name,
            is_on_one_node=_is_on_one_node(variables, launchers, world_size),
            full_world_size=_full_world_size(variables, world_size),
        )


def _full_world_size(variables: Mapping[str, str], world_size: int) -> int | None:
    """The ranks of an elastic job if it had its most nodes, each like the mean of those it has."""
    most_nodes = elastic.find_most_nodes(variables)
    if most_nodes is None:
        return None
    nodes = _read_integer(variables, "GROUP_WORLD_SIZE", range(1, most_nodes + 1))
    return world_size * most_nodes // nodes


def _world_size(variables: Mapping[str, str], launcher: Launcher) -> int:
    """The number of ranks, from the launcher if it tells, and otherwise from WORLD_SIZE."""
    allowed = range(1, limits.RANKS)
    if launcher.world_size:
        return _read_integer(variables, launcher.world_size, allowed)
    if launcher is PMI_PORT:
        world_size = mpi.world_size_from_pmi_port(variables)
        if world_size:
            return world_size

    rank = variables[launcher.rank]
    if "WORLD_SIZE" not in variables or (variables["WORLD_SIZE"] == "1" and rank != "0"):
        raise UserError(
            f"{launcher.rank}={rank}, but its launcher does not say how many ranks there are; set "
            f"WORLD_SIZE, MASTER_ADDR and MASTER_PORT, or for separate runs unset {launcher.rank}"
        )
    return _read_integer(variables, "WORLD_SIZE", allowed)


def _require_same_world_size(
    variables: Mapping[str, str], launcher: Launcher, world_size: int
) -> None:
    """Refuse a WORLD_SIZE that contradicts the launcher's own count."""
    if variables.get("WORLD_SIZE", str(world_size)) == str(world_size):
        return
    if launcher.world_size:
        contradiction = f"{launcher.world_size}={world_size}"
    else:
        contradiction = f"mpirun started {world_size}"
    raise UserError(f"WORLD_SIZE={variables['WORLD_SIZE']} but {contradiction}; unset it")


def _require_outer_tasks_joined(
    variables: Mapping[str, str], launchers: Sequence[Launcher], world_size: int
) -> None:
    """Refuse nested launchers where each task of the outer one would train a model of its own.

    That happens, for one, when srun starts torchrun on several nodes without --nnodes.
    """
    joined_tasks = variables.get("GROUP_WORLD_SIZE", str(world_size))  # torchrun's count of nodes
    if joined_tasks != "1":
        return
    outer_launchers = launchers[1:]
    for outer in outer_launchers:
        if outer.world_size:
            name = outer.world_size
            has_several_tasks = variables.get(name, "1") != "1"
        else:
            name = outer.rank
            has_several_tasks = variables[name] != "0"
        if has_several_tasks:
            outer_ranks = " and ".join(launcher.rank for launcher in outer_launchers)
            raise UserError(
                f"{name}={variables[name]}, but each task would train alone; unset "
                f"{launchers[0].rank}, give torchrun --nnodes, or for separate runs unset "
                f"{outer_ranks}"
            )


def _is_on_one_node(
    variables: Mapping[str, str], launchers: Sequence[Launcher], world_size: int
) -> bool | None:
    """Whether all ranks are on this node, according to the innermost launcher that says."""
    for launcher in launchers:
        if launcher.world_size and variables.get(launcher.world_size) != str(world_size):
            continue  # its tasks are not the ranks, but have started them
        for name in launcher.local_sizes:
            if name in variables:
                return variables[name] == str(world_size)
    return None


def _read_integer(variables: Mapping[str, str], name: str, allowed: range) -> int:
    """The value of an environment variable, which must be set and be within `allowed`."""
    text = variables.get(name)
    if text is not None and text.isdecimal() and int(text) in allowed:
        return int(text)
    state = "not set" if text is None else repr(text)
    raise UserError(f"{name} is {state}; it must be from {allowed[0]} to {allowed[-1]}")
