"""The slices of a sequence that ranks hold, and the exchange of a few tokens across their borders.

Context parallelism cuts a sequence into one slice for each context rank. Outside a tensor-parallel
region, sequence parallelism cuts each of those again. A tensor's length tells which cut it has.
"""

import torch
from torch import Tensor

from megatron_lite.parallel.context import ContextRegion
from megatron_lite.parallel.groups import Groups
from megatron_lite.parallel.tensor.region import TensorRegion, f


class SequenceSlices:
    """Where this rank's tokens stand in their sequences. Each method is told their length.

    The rank's place is a tensor, so that every rank compiles the same graph. Otherwise the first
    rank's would drop an exchange whose result it does not need, and the others would wait for it.
    """

    def __init__(self, groups: Groups) -> None:
        self._context = ContextRegion(groups.context)
        self._tensor = TensorRegion(groups.tensor, groups.sequence_parallel)
        self._context_slice = torch.tensor(groups.context.index, device=groups.device)
        # In Python, since arithmetic on the meta device would import torch's compiler.
        own_slice = groups.context.index * self._tensor.sequence_slices
        if groups.sequence_parallel:
            own_slice += groups.tensor.index
        self._own_slice = torch.tensor(own_slice, device=groups.device)

    def places(self, x: Tensor, length: int) -> Tensor:
        """The place in the sequence of each row of x."""
        return self._slice_of(x, length) * len(x) + torch.arange(len(x), device=x.device)

    def rows_before(self, x: Tensor, count: int, length: int) -> Tensor:
        """The `count` rows before this rank's slice x (its halo), with zeros before the first."""
        zeros = x.new_zeros(count, *x.shape[1:])
        if len(x) == length:
            return zeros
        tail = x[-count:]  # all of a slice that is shorter than the halo
        tails = tail
        if self._is_cut_twice(x, length):
            tails = f(tails, self._tensor)  # an all-gather
        tails = self._context.gather(tails)
        rows = self._slice_of(x, length) * len(tail) + torch.arange(count, device=x.device)
        return torch.cat([zeros, tails]).index_select(0, rows)

    def _is_cut_twice(self, x: Tensor, length: int) -> bool:
        return len(x) * self._context.size < length

    def _slice_of(self, x: Tensor, length: int) -> Tensor:
        """The number of this rank's slice, among those of the length of x."""
        if self._is_cut_twice(x, length):
            return self._own_slice
        return self._context_slice
