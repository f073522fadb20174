"""ZeRO stages 2 and 3 (FSDP): a block's gradients, and then its weights too, are kept sharded.

They are unsharded only while the block computes, in double buffers: even blocks use one and odd
blocks the other, so a block's collectives overlap its neighbour's arithmetic. A block's views of
its buffer never change, so what autograd saved is valid again once the buffer is refilled. Freeing
and allocating the memory each time would fragment a CPU's heap.

Rajbhandari et al., "ZeRO" (2019), https://arxiv.org/abs/1910.02054
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from megatron_lite.config.parallel import SHARDS_WEIGHTS
from megatron_lite.parallel.collectives import Group, Work
from megatron_lite.parallel.groups import Groups
from megatron_lite.parallel.pieces import Piece, pieces_of
from megatron_lite.parallel.zero.bucket import GRADIENT, WEIGHT, Bucket, Member


class DoubleBuffer:
    """One half of a double buffer: memory that every second block uses, one block at a time."""

    def __init__(self) -> None:
        self.holder: Bucket | None = None  # the bucket whose values it holds
        self.work = Work()  # the latest collective that uses this memory
        self._memory: Tensor | None = None

    def view(self, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return its first `size` elements. It grows in place, so earlier views stay valid."""
        if self._memory is None:
            self._memory = torch.empty(size, dtype=dtype, device=device)
        self._memory.resize_(max(size, len(self._memory)))
        return self._memory[:size]

    def give_to(self, bucket: Bucket | None) -> bool:
        """Make `bucket` the holder once the memory is free. Returns whether it must refill it."""
        if self.holder is bucket:
            return False
        self.work.wait()
        self.holder = bucket
        return True


class _BufferKey(NamedTuple):
    """What the buckets that use the same buffer have in common."""

    parity: int  # of the block's number
    axis: str
    is_trained: bool
    keeps_fp32: bool
    state: str  # WEIGHT or GRADIENT


class BufferPool:
    """The buffers of one store's fully sharded buckets. Each gets memory when it is first used."""

    def __init__(self) -> None:
        self.unsharded: dict[_BufferKey, DoubleBuffer] = defaultdict(DoubleBuffer)
        self.receiving: dict[str, DoubleBuffer] = defaultdict(DoubleBuffer)  # on gloo, by axis


class FullyShardedBucket(Bucket):
    """A block's bucket under ZeRO stage 2 or 3, whose unsharded tensors live in double buffers.

    The gradients are reduce-scattered after every backward pass, and add up in `own_gradients`.
    In stage 3 the weights are all-gathered from `own_weights` before every pass.
    """

    def __init__(
        self,
        block: nn.Module,
        members: list[Member],
        dtype: torch.dtype,
        groups: Groups,
        zero_stage: int,
        bf16_states: Sequence[str],
        pool: BufferPool,
        block_number: int,
    ) -> None:
        axis = members[0].parameter.spec.trained_over
        is_trained = members[0].options is not None
        parity = block_number % 2
        self.shards_gradients = is_trained
        self.shards_weights = zero_stage >= SHARDS_WEIGHTS
        key = _BufferKey(parity, axis, is_trained, members[0].parameter.spec.keeps_fp32, WEIGHT)
        self._weight_buffer = pool.unsharded[key]
        self._gradient_buffer = pool.unsharded[key._replace(state=GRADIENT)]
        self._receive_buffer = pool.receiving[axis]
        super().__init__(block, members, dtype, groups, zero_stage, bf16_states)
        # `prepare_gradients` zeroes the buffer for each pass, and a step zeroes only the shard.
        self.overwritten_gradients = []
        self.zeroed_gradients = self.own_gradients

    def gather_weights(self) -> None:
        """Start the all-gather of the weights' shards, unless the buffer already holds them."""
        if not self.shards_weights:
            super().gather_weights()
        elif self._weight_buffer.give_to(self):
            super().gather_weights()
            self._weight_buffer.work = self.weight_gather

    def invalidate_gathered_weights(self) -> None:
        """Release the weights' buffer, so that their next use gathers them again."""
        self._weight_buffer.give_to(None)

    def prepare_gradients(self) -> None:
        """Take over the gradients' buffer and zero it, unless this bucket already holds it."""
        if self.shards_gradients and self._gradient_buffer.give_to(self):
            self.gradients.zero_()

    def reduce(self, sent_as: torch.dtype, is_last: bool) -> Work:
        """Start to reduce-scatter the gradients, and release their buffer for when that is done."""
        work = super().reduce(sent_as, is_last)
        self._gradient_buffer.holder = None
        self._gradient_buffer.work = work
        return work

    def abandon_work(self) -> None:
        super().abandon_work()
        for buffer in (self._weight_buffer, self._gradient_buffer):
            buffer.holder = None
            buffer.work = Work()

    def _allocate(
        self, state: str, size: int, dtype: torch.dtype, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        if state == WEIGHT and self.shards_weights:
            buffer = self._weight_buffer
        elif state == GRADIENT and self.shards_gradients:
            buffer = self._gradient_buffer
        else:
            return super()._allocate(state, size, dtype, device)
        shard = torch.zeros(size // self.group.size, dtype=dtype, device=device)
        return buffer.view(size, dtype, device), shard

    def _accumulate_reduced_shard(self) -> None:
        self.own_gradients += self.gradients[self.shard]

    def _reduce_within_instance(self, sent_as: torch.dtype) -> Work:
        if not self.group.is_gloo:
            return super()._reduce_within_instance(sent_as)
        # gloo needs room for the other ranks' terms. Allocated each time, it fragments the heap.
        sent = self.gradients.to(sent_as)
        buffer = self._receive_buffer
        buffer.work.wait()
        buffer.work = self._reduce_by_all_to_all(sent, buffer.view(len(sent), sent_as, sent.device))
        return buffer.work


def block_to_prefetch(
    blocks: list[nn.Module], block: nn.Module, is_backward: bool
) -> nn.Module | None:
    """Return the block whose weights to gather while `block` computes: the next in this direction.

    At the end of the list the passes turn around, so there it is the other neighbour.
    """
    number = blocks.index(block)
    direction = -1 if is_backward else 1
    for neighbour in (number + direction, number - direction):
        if 0 <= neighbour < len(blocks):
            return blocks[neighbour]
    return None


def fill_and_scatter(buckets: Sequence[Bucket], group: Group) -> Iterator[Piece]:
    """Yield unsharded pieces of some buckets for the caller to fill, and scatter them as masters.

    In each round every rank of `group` fills one bucket, so each tensor is made only once.
    """
    for first in range(0, len(buckets), group.size):
        in_round = buckets[first : first + group.size]
        if group.index < len(in_round):
            own_bucket = in_round[group.index]
            filled = torch.zeros(len(own_bucket.weights))
            for span in own_bucket.spans:
                yield from pieces_of(span.spec, filled[span.place])
        for filler, bucket in enumerate(in_round):
            # A scatter, made as a reduce-scatter to which the other ranks add zeros.
            term = bucket.masters.new_zeros(len(bucket.weights))
            if filler == group.index:
                term.copy_(filled)
            group.reduce_scatter(bucket.masters, term).wait()
