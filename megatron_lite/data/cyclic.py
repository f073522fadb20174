"""`--dataloader-type cyclic`: Megatron's second shuffle of a split, among the samples it plans.

This shuffle depends on the number of data-parallel ranks and on the microbatch size. A plan keeps
those of its first start, so a run resumes on any layout with the same samples in each step. A run
that is made longer goes on to as many fresh samples again.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from megatron_lite.allocation import guarding_allocation


class Cycle(NamedTuple):
    """The order of Megatron's `MegatronPretrainingRandomSampler`, as a function of the position."""

    samples: int  # that are shuffled together, in each epoch of the sampler
    micro_batch: int
    ranks: int  # data-parallel
    is_sharded: int  # 1 if each rank shuffles a shard of its own, and else 0

    @property
    def positions_per_epoch(self) -> int:
        """An epoch's length. Samples that would not fill every rank's microbatch are dropped."""
        return self.samples - self.samples % (self.micro_batch * self.ranks)

    def sample_at(self, position: int) -> int:
        """The number of the sample that the sampler puts at a position."""
        epoch, position_in_epoch = divmod(int(position), self.positions_per_epoch)
        microbatch, row = divmod(position_in_epoch, self.micro_batch)
        microbatch_of_rank, rank = divmod(microbatch, self.ranks)
        position_of_rank = microbatch_of_rank * self.micro_batch + row
        if self.is_sharded:
            shard_size = self.positions_per_epoch // self.ranks
            number = rank * shard_size + _permutation(shard_size, epoch)[position_of_rank]
        else:
            shuffled = self.samples - self.samples % self.micro_batch
            number = _permutation(shuffled, epoch)[position_of_rank * self.ranks + rank]
        return epoch * self.samples + int(number)

    def reach(self, positions: int) -> int:
        """The number of samples from which the first `positions` positions are drawn."""
        epochs = -(-positions // self.positions_per_epoch)
        return epochs * self.samples


@lru_cache(maxsize=4)
def _permutation(count: int, epoch: int) -> np.ndarray:
    """The permutation that Megatron's sampler draws for an epoch, from torch's generator."""
    import torch  # no other data needs it, and the data tools start without it

    with guarding_allocation("the cyclic order", 8 * count, "use --dataloader-type single"):
        generator = torch.Generator().manual_seed(epoch)
        return torch.randperm(count, generator=generator, device="cpu").numpy()
