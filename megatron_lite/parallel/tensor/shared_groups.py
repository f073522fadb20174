"""Grouped-query attention with fewer query groups than tensor ranks, which then share a group.

The rows of the key and value projections stay split evenly over all ranks, so no weight has a copy.
A rank computes a slice of one group's features, and gathers the rest from its neighbours.
"""

from torch import Tensor

from megatron_lite.parallel.collectives import Group
from megatron_lite.parallel.tensor.region import TensorRegion, f


class SharedGroups:
    """The exchange of keys and values among the tensor ranks that share a query group."""

    def __init__(self, tensor: Group, query_groups: int) -> None:
        self.ranks = max(1, tensor.size // query_groups)  # that share each group
        self._first_rank = tensor.index // self.ranks * self.ranks
        # With sequence parallelism f is an all-gather, whose backward pass sums the gradients.
        self._region = TensorRegion(tensor, sequence_parallel=self.ranks > 1)

    def __repr__(self) -> str:
        return f"SharedGroups(ranks={self.ranks})"

    def gather(self, x: Tensor) -> Tensor:
        """Complete this rank's group: [s, b, 1, d / ranks] -> [s, b, 1, d]."""
        if self.ranks == 1:
            return x
        by_rank = f(x.unsqueeze(0), self._region)
        of_own_group = by_rank.narrow(0, self._first_rank, self.ranks)
        return of_own_group.movedim(0, 3).flatten(3)
