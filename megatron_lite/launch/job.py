"""This process's place in its job, from the launcher's environment variables."""

from collections.abc import Mapping
from dataclasses import dataclass

from megatron_lite.messages import UserError


@dataclass(frozen=True)
class Job:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> "Job":
        if "RANK" not in environment and "WORLD_SIZE" not in environment:
            return cls()
        rank, world_size = _number(environment, "RANK"), _number(environment, "WORLD_SIZE")
        local_rank = _number(environment, "LOCAL_RANK", rank)
        return cls(
            rank, world_size, local_rank, _number(environment, "LOCAL_WORLD_SIZE", world_size)
        )


def _number(environment: Mapping[str, str], name: str, default: int | None = None) -> int:
    text = environment.get(name, str(default))
    if not text.isdecimal():
        raise UserError(f"the launcher must set {name} to a whole number; start with torchrun")
    return int(text)
