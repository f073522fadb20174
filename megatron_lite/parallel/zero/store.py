"""The store owns the model's weights, gradients, masters, optimizer states and buffers.

Parameters live in flat buckets, one for each block. A block's gradients are reduced while the
blocks before it run their last backward pass. With the distributed optimizer a rank keeps only its
share of that sum, and the shares of the updated weights are gathered while the next forward pass
runs. Fully sharded, a block's weights are gathered while the block before it runs, and its
gradients are reduced after each backward pass. Which rank owns which elements is decided here
alone.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from megatron_lite.config.optimizer import ParameterGroup
from megatron_lite.config.parallel import SHARDS_GRADIENTS, SHARDS_WEIGHTS
from megatron_lite.kernels.gradients import Accumulator, current, mark_stale, now_or_later
from megatron_lite.parallel.collectives import Group, Work
from megatron_lite.parallel.groups import REPLICA_AXES, Groups
from megatron_lite.parallel.parameters import Piece, move_into, parameters_of, pieces_of
from megatron_lite.parallel.zero.bucket import GRADIENT, WEIGHT, Bucket, DoubleBuffer, Span, divide
from megatron_lite.torch_internals import foreach_copy_, foreach_zero_

REDUCTIONS_IN_FLIGHT = 2  # each may hold a temporary of its bucket's size
BACKWARD_MOMENT = 2**20  # later than any forward pass, in the order that `watch` keeps
_HOOKS = WeakTensorKeyDictionary()


class ParameterStore:
    """Gives memory to a model with named specs. `blocks` are its repeated parts, in their order."""

    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        groups: Groups,
        rule: Any,
        parameter_groups: Sequence[ParameterGroup] = (),
        *,
        dtype: torch.dtype = torch.float32,
        zero_stage: int = 0,
        bf16_states: Sequence[str] = (),
        overlap: bool = True,
        reduce_dtype: torch.dtype = torch.float32,
    ) -> None:
        self.groups, self.zero_stage, self._overlap = groups, zero_stage, overlap
        self._reduce_dtype, self._accumulator = reduce_dtype, Accumulator()
        self.in_last_backward = False  # set by whoever runs the backward passes
        slots, turns = (
            defaultdict[Any, DoubleBuffer](DoubleBuffer),
            dict(zip(blocks, cycle([0, 1]))),
        )
        self.buckets = [
            Bucket(block, members, dtype, groups, zero_stage, bf16_states, slots, turns.get(block))  # type: ignore[arg-type]
            for block, members in divide(model, blocks, parameter_groups, rule)
        ]
        self._trained = [bucket for bucket in self.buckets if bucket.is_trained]
        self._by_block = {block: [b for b in self.buckets if b.block is block] for block in blocks}
        self._by_name = {name: bucket for bucket in self.buckets for name in bucket.specs}
        self.treatments = {n: t for b in self.buckets for n, t in b.treatments.items() if t}
        for p in filter(lambda each: each.requires_grad, parameters_of(model)):
            if earlier := _HOOKS.get(p):  # another store's would keep the gradient
                earlier.remove()
            _HOOKS[p] = p.register_post_accumulate_grad_hook(self._accumulator.take)
        self._model = model
        for buffer in filter(lambda each: each.is_meta, model.buffers()):
            move_into(buffer, torch.zeros(buffer.shape, dtype=buffer.dtype, device=groups.device))
        self._summed = {
            axis: [view for span, view in self.views(GRADIENT) if axis in span.spec.summed_over]
            for axis in ("tensor", "ends")
        }
        # Without sequence parallelism, each tensor rank computes these gradients whole. Kernels
        # that sum in different orders would let the copies of the weights drift apart.
        self._averaged = [
            view
            for span, view in self.views(GRADIENT)
            if "tensor" in span.spec.replicated_over and "tensor" not in span.spec.summed_over
        ]
        self._blocks, self._in_backward = list(blocks), None  # the block whose turn it is
        self._reductions: deque[Work] = deque()
        self._finished: set[Bucket] = set()  # the last reduction of the step has begun
        self._gather_is_due = False
        self.first_fault = torch.full((), torch.inf, device=groups.device)  # changed in place

    def acquire(self, block: nn.Module) -> None:
        """Before a block runs. Where weights are sharded, a rank holds its and the next one's."""
        if self.zero_stage >= SHARDS_WEIGHTS:
            number, step = self._blocks.index(block), -1 if block is self._in_backward else 1
            ahead = number + step if 0 <= number + step < len(self._blocks) else number - step
            prefetched = self._blocks[ahead : ahead + 1] if self._overlap else []
            for each in [block, *prefetched]:
                for bucket in filter(lambda each: each.shards_weights, self._by_block[each]):
                    bucket.gather_weights()
        for bucket in self._by_block[block]:
            bucket.gathering.wait()

    def release(self, block: nn.Module, *results: Tensor) -> Sequence[Tensor]:
        """After a block runs. Returns its output and losses, marked so that backward calls us."""
        is_shared = self.groups.replicas.handle or self.groups.expert_replicas.handle
        if not (is_shared and torch.is_grad_enabled()):
            return results
        return _BeforeBackward.apply(partial(now_or_later, self._turn_to, block), *results)

    def end_backward(self) -> None:
        now_or_later(self._turn_to, None)

    def watch(self, values: Tensor, moment: int) -> None:
        """Note the earliest moment of a step with a value that is not finite, before it spreads."""
        if self.groups.world.size > 1:
            is_fine = values.sum(dtype=torch.float32).isfinite()
            earliest = self.first_fault.clamp(max=moment)
            torch.where(is_fine, self.first_fault, earliest, out=self.first_fault)

    def zero_gradients(self) -> None:
        self._accumulator.flush()
        self._await_reductions(0)
        self.first_fault.fill_(torch.inf)
        mark_stale(x for bucket in self._trained for x in bucket.matrix_gradients)
        if zeroed := [bucket.zeroed for bucket in self._trained]:
            foreach_zero_(zeroed)

    def finish_gradients(self) -> None:
        """Leave, in what this rank owns, the gradient summed over everything that adds to it."""
        self._forget_gathered()
        self.in_last_backward = True
        for bucket in reversed(self._trained):
            if bucket not in self._finished:
                bucket.open_gradients()  # if no gradient has reached its block
                self._start_reduction(bucket)
        self._await_reductions(0)
        for bucket in self._trained:
            bucket.summing_copies.wait()
        self.in_last_backward, self._finished = False, set()
        _all_reduce_together(self._summed["tensor"], self.groups.tensor)
        _all_reduce_together(self._averaged, self.groups.tensor, average=True)
        _all_reduce_together(self._summed["ends"], self.groups.ends)

    def copy_master_weights(self) -> None:
        """Make the model's weights those of the masters, after a load."""
        for bucket in self.buckets:
            if bucket.weights.dtype != bucket.masters.dtype:
                bucket.own_weights.copy_(bucket.masters)
        self.gather_weights(self.buckets)

    def take_changed_weights(self) -> None:
        """Where something else has written the model's weights, make them the masters."""
        for bucket in self.buckets:
            masters, weights = bucket.masters, bucket.own_weights
            masters.copy_(masters.where(masters.to(weights.dtype) == weights, weights))

    def gather_weights(self, buckets: Sequence[Bucket] = ()) -> None:
        """Start to spread each rank's share of the weights. A block waits for its own."""
        self._forget_gathered()
        for bucket in (buckets or self._trained) if self.zero_stage else ():
            if not bucket.shards_weights:
                bucket.gather_weights()
        for bucket in self.buckets:
            if bucket.block is None or not self._overlap:
                bucket.gathering.wait()

    def postpone_gather(self) -> None:
        """In place of `gather_weights`, where the next step's CUDA graph begins with that."""
        self._gather_is_due = True

    def start_postponed_gather(self) -> None:
        """Before anything else than such a graph reads the weights."""
        if self._gather_is_due:
            self._gather_is_due = False
            self.gather_weights()

    def finish_weights(self) -> None:
        self.start_postponed_gather()
        for bucket in self.buckets:
            bucket.gathering.wait()

    def settle(self) -> None:
        """At a CUDA graph's border: leave nothing in flight, and nothing for the host to track."""
        self._accumulator.flush()
        self._await_reductions(0)
        self._forget_gathered()
        for bucket in self.buckets:
            bucket.gathering.wait()
            for gradient in bucket.matrix_gradients if bucket.is_trained else ():
                current(gradient)

    def abandon_step(self) -> None:
        """After a failed capture, forget the work that was recorded and so never began."""
        self._accumulator.discard()
        self._reductions.clear()
        self._finished.clear()
        self._in_backward = None
        self.in_last_backward = False
        for bucket in self.buckets:
            bucket.abandon_work()

    def whole_buckets(self) -> Iterator[Bucket]:
        """Each in turn, with all its weights. Every rank goes through all of them."""
        self.start_postponed_gather()
        for bucket in self.buckets:
            if bucket.shards_weights:
                bucket.gather_weights()
            bucket.gathering.wait()
            yield bucket

    def views(
        self, state: str, *, once: bool = False, name: str | None = None
    ) -> Iterator[tuple[Span, Tensor]]:
        """All that this rank holds of a state; or with `once`, a part that no other rank gives."""
        for bucket in [self._by_name[name]] if name else self.buckets:
            for span, view in bucket.views(state, bucket.share if once else bucket.owned):
                axes = span.spec.replicated_over
                is_copy = bucket.copies.index or any(getattr(self.groups, a).index for a in axes)
                if name in (None, span.spec.name) and not (once and is_copy):
                    yield span, view

    def pieces(self, state: str, *, once: bool = False, name: str | None = None) -> Iterator[Piece]:
        """The same as boxes, with no padding. Buffers count as weights."""
        for span, view in self.views(state, once=once, name=name):
            yield from pieces_of(span.spec, view, span.first)
        if state == WEIGHT and not name:
            yield from self._buffers(once)

    def pieces_to_draw(self) -> Iterator[Piece]:
        """The weights, for a source that has to make a whole tensor to give any of it. With sharded
        gradients, each rank fills some buckets whole, at the same time, and deals them out."""
        if self.zero_stage < SHARDS_GRADIENTS:
            yield from self.pieces(WEIGHT)
            return
        for axis in REPLICA_AXES:
            group = self.groups.within_instance(axis)
            buckets = [bucket for bucket in self.buckets if bucket.axis == axis]
            for turn in (buckets[n : n + group.size] for n in range(0, len(buckets), group.size)):
                for own in turn[group.index :][:1]:
                    drawn = torch.zeros(len(own.weights))
                    for span in own.spans:
                        yield from pieces_of(span.spec, drawn[span.place])
                for owner, bucket in enumerate(turn):
                    term = bucket.masters.new_zeros(len(bucket.weights))
                    if owner == group.index:
                        term.copy_(drawn)
                    group.reduce_scatter(bucket.masters, term).wait()
        yield from self._buffers(once=False)

    def whole(self, state: str, name: str) -> Tensor:
        """A copy of a global tensor. Each rank with a part of it calls this."""
        bucket = self._by_name[name]
        spec = bucket.specs[name]
        whole = bucket.masters.new_zeros(spec.global_shape)
        for piece in self.pieces(state, once=True, name=name):
            whole[piece.box.index()] = piece.tensor
        for axis in dict.fromkeys([spec.trained_over, spec.split_over, *spec.replicated_over]):
            getattr(self.groups, axis).all_reduce(whole).wait()
        return whole

    def _buffers(self, once: bool) -> Iterator[Piece]:
        is_copy = self.groups.replicas.index or self.groups.tensor.index
        saved = {} if is_copy else self._model.state_dict()
        for key, buffer in self._model.named_buffers():
            if key in saved or not once:
                yield Piece.whole(key, buffer.data)

    def _forget_gathered(self) -> None:
        """A slot's copy of the weights is stale once the optimizer or a load changes them."""
        for bucket in self.buckets:
            bucket.weight_slot.give_to(None)

    def _turn_to(self, block: Any) -> None:
        """Autograd runs the latest operators first, so the block after this one is done."""
        done, self._in_backward = self._in_backward, block
        if block is not None:
            self.acquire(block)
        if self.zero_stage >= SHARDS_GRADIENTS:  # its slot is needed now in any case
            self._await_reductions(0)
        for bucket in self._by_block.get(done, ()):  # type: ignore[call-overload]
            is_due = bucket.shards_gradients or (self.in_last_backward and self._overlap)
            if is_due and bucket.is_trained:
                self._start_reduction(bucket)
        for bucket in self._by_block.get(block, ()):
            bucket.open_gradients()

    def _start_reduction(self, bucket: Bucket) -> None:
        self._await_reductions(REDUCTIONS_IN_FLIGHT - 1)
        self._accumulator.flush()
        for gradient in bucket.matrix_gradients:
            current(gradient)
        self.watch(bucket.gradients, BACKWARD_MOMENT - self.groups.pipeline.index)
        self._reductions.append(bucket.reduce(self._reduce_dtype, self.in_last_backward))
        if self.in_last_backward:
            self._finished.add(bucket)
        if not self._overlap:
            self._await_reductions(0)

    def _await_reductions(self, left: int) -> None:
        while len(self._reductions) > left:
            self._reductions.popleft().wait()


def _all_reduce_together(parts: list[Tensor], group: Group, *, average: bool = False) -> None:
    """Sum or average these vectors in place, with one collective."""
    if not parts or group.handle is None:
        return
    joined = torch.cat(parts) if len(parts) > 1 else parts[0]
    group.all_reduce(joined).wait()
    if average:
        joined.div_(group.size)
    if len(parts) > 1:
        foreach_copy_(parts, joined.split([len(part) for part in parts]))


class _BeforeBackward(torch.autograd.Function):
    """Calls back before any gradient enters a block, by its output or by one of its losses."""

    @staticmethod
    def forward(ctx: Any, callback: Callable[[], None], *results: Tensor) -> tuple[Tensor, ...]:
        ctx.callback = callback
        ctx.set_materialize_grads(False)
        return tuple(x.data for x in results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.callback()
        return None, *grads
