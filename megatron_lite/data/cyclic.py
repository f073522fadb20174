"""`--dataloader-type cyclic`: Megatron's second shuffle of a split, among the samples it plans.

It depends on the data ranks and the microbatch. A plan keeps those of its first start, so a run
resumes on any layout with the same samples in each step. One that is made longer goes on to as many
fresh samples again.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from megatron_lite.limits import making_room


class Cycle(NamedTuple):
    samples: int
    micro_batch: int
    ranks: int
    is_sharded: int  # each rank shuffles a part of its own

    def sample_at(self, position: int) -> int:
        samples, size, ranks, is_sharded = self
        rounds = samples // (size * ranks)  # of a microbatch for each rank; the rest is dropped
        epoch, position = divmod(int(position), rounds * size * ranks)
        turn, place = divmod(position, size)
        turn, rank = divmod(turn, ranks)
        if is_sharded:
            number = rank * rounds * size + _shuffled(rounds * size, epoch)[turn * size + place]
        else:
            number = _shuffled(samples // size * size, epoch)[(turn * size + place) * ranks + rank]
        return epoch * samples + int(number)

    def reach(self, positions: int) -> int:
        """How many samples the first `positions` are drawn from."""
        per_epoch = self.samples - self.samples % (self.micro_batch * self.ranks)
        return -(-positions // per_epoch) * self.samples


@lru_cache(maxsize=4)
def _shuffled(count: int, epoch: int) -> np.ndarray:
    import torch  # the order is that of its generator; no other data needs it

    with making_room("the cyclic order", 8 * count, "use --dataloader-type single"):
        generator = torch.Generator().manual_seed(epoch)
        return torch.randperm(count, generator=generator, device="cpu").numpy()
