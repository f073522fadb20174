"""Gathering a finding from every rank, with the names by which a message points to the ranks."""

import socket
from dataclasses import dataclass
from typing import Generic, TypeVar

from megatron_lite.parallel.collectives import Group

T = TypeVar("T")


@dataclass(frozen=True)
class RankReport(Generic[T]):
    """The value that one rank gave to `gather_with_names`, and that rank's name."""

    value: T
    rank_name: str  # as in "rank 3 on node1"


def gather_with_names(host: Group, value: T) -> list[RankReport[T]]:
    """All-gather a plain Python value, and pair each rank's with its number and its host's name."""
    name = f"rank {host.index} on {socket.gethostname()}"
    return [RankReport(*pair) for pair in host.all_gather_object((value, name))]
