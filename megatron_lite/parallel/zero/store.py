"""The parameter store, which owns a model's weights, gradients, optimizer states and buffers.

Parameters live in flat buckets, usually one for each block, and the store overlaps the buckets'
collectives with arithmetic. A block's gradients are reduced while the blocks before it do their
last backward pass. From ZeRO stage 1 on, the updated weights are all-gathered during the next
forward pass. Which rank owns which elements is decided in this package alone.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from megatron_lite.config.optimizer import ParameterGroup, ParameterOptions
from megatron_lite.config.parallel import SHARDS_GRADIENTS, SHARDS_OPTIMIZER, SHARDS_WEIGHTS
from megatron_lite.kernels.gradients import Accumulator, current, mark_stale, now_or_later
from megatron_lite.parallel.collectives import Group, Work
from megatron_lite.parallel.groups import REPLICA_AXES, Groups
from megatron_lite.parallel.parameters import dtype_of, move_into, parameters_of
from megatron_lite.parallel.pieces import Piece, pieces_of
from megatron_lite.parallel.specs import ParameterSpec
from megatron_lite.parallel.zero.bucket import GRADIENT, WEIGHT, Bucket, Span, divide
from megatron_lite.parallel.zero.fully_sharded import (
    BufferPool,
    FullyShardedBucket,
    block_to_prefetch,
    fill_and_scatter,
)
from megatron_lite.torch_internals import foreach_copy_, foreach_zero_

REDUCTIONS_IN_FLIGHT = 2  # each may hold a temporary of its bucket's size


class StepObserver(Protocol):
    """A hook that sees a step's tensors before they leave this rank, for diagnostics.

    A CUDA graph captures its calls, so it must keep its state in tensors and change them in place.
    """

    def begin_step(self) -> None:
        """Called when the gradients are zeroed."""

    def see_activations(self, activations: Tensor, depth: int) -> None:
        """Called with the output of a chunk of layers, and the chunk's number in the model."""

    def see_gradients(self, gradients: Tensor) -> None:
        """Called with a bucket's gradients, before they are reduced."""


class ParameterStore:
    """Gives a model its memory, and reduces its gradients and gathers its weights over the ranks.

    The model's parameters need named specs, and may be on the meta device. `blocks` are its
    repeated parts in their order, and `rule` is the usual `UpdateRule`. A step calls:

        zero_gradients()
        acquire(block), release(block, ...)    around each block's forward pass
        end_backward()                         after each backward pass
        finish_gradients()
        gather_weights()                       after the optimizer's update
    """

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
        self.groups = groups
        self.zero_stage = zero_stage
        self.observer: StepObserver | None = None
        self._model = model
        self._blocks = list(blocks)
        self._overlap = overlap
        self._reduce_dtype = reduce_dtype

        self.buckets = self._make_buckets(rule, parameter_groups, dtype, bf16_states)
        self._trained_buckets = [bucket for bucket in self.buckets if bucket.is_trained]
        self._buckets_of_block = {
            block: [bucket for bucket in self.buckets if bucket.block is block] for block in blocks
        }
        self._bucket_of_name = {name: bucket for bucket in self.buckets for name in bucket.specs}
        self.options_by_name: dict[str, ParameterOptions] = {  # of the parameters that are trained
            name: options
            for bucket in self.buckets
            for name, options in bucket.options_by_name.items()
            if options is not None
        }
        self.frozen_names = self._bucket_of_name.keys() - self.options_by_name.keys()
        self._accumulator = Accumulator()
        self._hook_gradients()
        self._materialize_buffers()

        # Gradients that need a reduction besides the data-parallel one.
        self._summed_over_tensor = self._gradients_where(lambda spec: "tensor" in spec.summed_over)
        self._summed_over_ends = self._gradients_where(lambda spec: "ends" in spec.summed_over)
        # Without sequence parallelism, each tensor rank computes all of these gradients. Kernels
        # that sum in different orders would let the copies of the weights drift apart.
        self._averaged_over_tensor = self._gradients_where(
            lambda spec: "tensor" in spec.replicated_over and "tensor" not in spec.summed_over
        )

        # The progress of the current step.
        self.in_last_backward = False  # set by whoever calls the backward passes
        self._block_in_backward: nn.Module | None = None
        self._reductions: deque[Work] = deque()
        self._finished_buckets: set[Bucket] = set()  # their last reduction of the step has begun
        self._gather_is_postponed = False

    # Forward and backward

    def zero_gradients(self) -> None:
        """Begin a step: zero the gradients, or mark them to be overwritten by their first term."""
        self._accumulator.flush()
        self._await_reductions()
        if self.observer:
            self.observer.begin_step()
        mark_stale(x for bucket in self._trained_buckets for x in bucket.overwritten_gradients)
        if self._trained_buckets:
            foreach_zero_([bucket.zeroed_gradients for bucket in self._trained_buckets])

    def acquire(self, block: nn.Module) -> None:
        """Wait until a block's weights are gathered. Call it before the block computes."""
        if self.zero_stage >= SHARDS_WEIGHTS:
            self._gather_and_prefetch(block)
        for bucket in self._buckets_of_block[block]:
            bucket.weight_gather.wait()

    def release(self, block: nn.Module, *results: Tensor) -> Sequence[Tensor]:
        """Return a block's output and losses, hooked so that the store learns of its backward."""
        has_replicas = self.groups.replicas.handle or self.groups.expert_replicas.handle
        if not (has_replicas and torch.is_grad_enabled()):
            return results
        return _BeforeBackward.apply(partial(now_or_later, self._advance_backward, block), *results)

    def watch(self, activations: Tensor, depth: int) -> None:
        """Show the observer, if there is one, the output of the model's chunk number `depth`."""
        if self.observer:
            self.observer.see_activations(activations, depth)

    def end_backward(self) -> None:
        """Note that a backward pass has ended, so that its last block's reduction can start."""
        now_or_later(self._advance_backward, None)

    def finish_gradients(self) -> None:
        """Complete all reductions, so that the elements this rank owns hold the step's gradient."""
        self._invalidate_gathered_weights()
        self.in_last_backward = True
        for bucket in reversed(self._trained_buckets):
            if bucket not in self._finished_buckets:
                bucket.prepare_gradients()  # in case no gradient has reached its block
                self._start_reduction(bucket)
        self._await_reductions()
        for bucket in self._trained_buckets:
            bucket.hsdp_reduction.wait()
        self.in_last_backward = False
        self._finished_buckets.clear()

        _all_reduce_together(self._summed_over_tensor, self.groups.tensor)
        _all_reduce_together(self._averaged_over_tensor, self.groups.tensor, average=True)
        _all_reduce_together(self._summed_over_ends, self.groups.ends)

    # The weights

    def gather_weights(self) -> None:
        """Start to all-gather the weights after an update. `acquire` waits for each block's."""
        self._start_gathers(self._trained_buckets)

    def finish_weights(self) -> None:
        """Wait until every all-gather of the weights is done."""
        self.start_postponed_gather()
        for bucket in self.buckets:
            bucket.weight_gather.wait()

    def copy_master_weights(self) -> None:
        """Set the model's weights to the master weights, as is needed after a load."""
        for bucket in self.buckets:
            if bucket.weights.dtype != bucket.masters.dtype:
                bucket.own_weights.copy_(bucket.masters)
        self._start_gathers(self.buckets)

    def scale_rows(self, name: str, factors: Tensor) -> None:
        """Multiply each row of a global matrix by its factor, between an update and its gather."""
        is_sharded = self.zero_stage >= SHARDS_OPTIMIZER
        assert self._gather_is_postponed or not is_sharded, "other ranks would keep the old rows"
        for piece in self.pieces(WEIGHT, name=name):
            rows, _ = piece.box.index()
            piece.tensor.mul_(factors[rows].unsqueeze(1))
        bucket = self._bucket_of_name[name]
        if bucket.weights.dtype == bucket.masters.dtype:
            return
        for span, masters in self.views(WEIGHT, name=name):
            start = span.place.start - bucket.owned.start
            bucket.own_weights[start : start + len(masters)].copy_(masters)

    def take_changed_weights(self) -> None:
        """Update the master weights wherever other code has overwritten the model's weights."""
        for bucket in self.buckets:
            weights = bucket.own_weights
            is_unchanged = bucket.masters.to(weights.dtype) == weights
            bucket.masters.copy_(bucket.masters.where(is_unchanged, weights))

    # CUDA graphs

    def postpone_gather(self) -> None:
        """Leave `gather_weights` for later: to the next step's CUDA graph, or after QK-Clip."""
        self._gather_is_postponed = True

    def start_postponed_gather(self) -> None:
        """Start a gather that was postponed. Call it before code outside a graph reads weights."""
        if self._gather_is_postponed:
            self._gather_is_postponed = False
            self.gather_weights()

    def settle(self) -> None:
        """Leave nothing in flight and nothing for the host to track, at a CUDA graph's border."""
        self._accumulator.flush()
        self._await_reductions()
        self._invalidate_gathered_weights()
        for bucket in self.buckets:
            bucket.weight_gather.wait()
            _zero_unwritten_gradients(bucket)

    def abandon_step(self) -> None:
        """Forget the work that a failed capture recorded, and that therefore never began."""
        self._accumulator.discard()
        self._reductions.clear()
        self._finished_buckets.clear()
        self._block_in_backward = None
        self.in_last_backward = False
        for bucket in self.buckets:
            bucket.abandon_work()

    # Reading and writing the states: WEIGHT, GRADIENT, or one that an update rule names

    def views(
        self, state: str, *, once: bool = False, name: str | None = None
    ) -> Iterator[tuple[Span, Tensor]]:
        """Yield flat views of all that this rank owns of a state, each after its span.

        With `once`, no other rank yields the same elements. With `name`, only that parameter's.
        """
        buckets = [self._bucket_of_name[name]] if name else self.buckets
        for bucket in buckets:
            within = bucket.shard if once else bucket.owned
            for span, view in bucket.views(state, within):
                if name is not None and span.spec.name != name:
                    continue
                if once and not self._holds_first_copy(bucket, span.spec):
                    continue
                yield span, view

    def pieces(self, state: str, *, once: bool = False, name: str | None = None) -> Iterator[Piece]:
        """Yield what this rank owns of a state as pieces of global tensors, with no padding.

        The model's buffers count as weights. `once` and `name` are as in `views`.
        """
        for span, view in self.views(state, once=once, name=name):
            yield from pieces_of(span.spec, view, span.first)
        if state == WEIGHT and not name:
            yield from self._buffer_pieces(once)

    def pieces_to_draw(self) -> Iterator[Piece]:
        """Yield the weights' pieces for a source that has to make each tensor unsharded, as a seed.

        From ZeRO stage 2 on the ranks divide that work, so every rank must go through all pieces.
        """
        if self.zero_stage < SHARDS_GRADIENTS:
            yield from self.pieces(WEIGHT)
            return
        for axis in REPLICA_AXES:
            buckets = [bucket for bucket in self.buckets if bucket.axis == axis]
            yield from fill_and_scatter(buckets, self.groups.within_instance(axis))
        yield from self._buffer_pieces(once=False)

    def unsharded(self, state: str, name: str) -> Tensor:
        """Return an unsharded copy of one parameter's state. All ranks with a part must call it."""
        bucket = self._bucket_of_name[name]
        spec = bucket.specs[name]
        tensor = bucket.masters.new_zeros(spec.global_shape)
        for piece in self.pieces(state, once=True, name=name):
            tensor[piece.box.index()] = piece.tensor
        for axis in dict.fromkeys([spec.trained_over, spec.split_over, *spec.replicated_over]):
            getattr(self.groups, axis).all_reduce(tensor).wait()
        return tensor

    def gathered_buckets(self) -> Iterator[Bucket]:
        """Yield each bucket while its weights are unsharded. Every rank must go through all."""
        self.start_postponed_gather()
        for bucket in self.buckets:
            if bucket.shards_weights:
                bucket.gather_weights()
            bucket.weight_gather.wait()
            yield bucket

    def _make_buckets(
        self,
        rule: Any,
        parameter_groups: Sequence[ParameterGroup],
        dtype: torch.dtype,
        bf16_states: Sequence[str],
    ) -> list[Bucket]:
        """Divide the model's parameters into buckets, of the kind that the ZeRO stage asks for."""
        pool = BufferPool()
        buckets: list[Bucket] = []
        for block, members in divide(self._model, self._blocks, parameter_groups, rule):
            own_dtype = dtype_of(members[0].parameter, dtype)
            common = (members, own_dtype, self.groups, self.zero_stage, bf16_states)
            group = self.groups.within_instance(members[0].parameter.spec.trained_over)
            if self.zero_stage < SHARDS_GRADIENTS or block is None or group.handle is None:
                buckets.append(Bucket(block, *common))
            else:
                buckets.append(FullyShardedBucket(block, *common, pool, self._blocks.index(block)))
        return buckets

    def _hook_gradients(self) -> None:
        """Have each gradient that autograd leaves in `.grad` moved into its bucket."""
        for parameter in parameters_of(self._model):
            if not parameter.requires_grad:
                continue
            # A parameter can outlive its store, whose hook would keep the gradient from this one.
            if hasattr(parameter, "gradient_hook"):
                parameter.gradient_hook.remove()
            hook = parameter.register_post_accumulate_grad_hook(self._accumulator.take)
            parameter.gradient_hook = hook

    def _materialize_buffers(self) -> None:
        """Give zeroed memory to the model's buffers that are on the meta device."""
        for buffer in self._model.buffers():
            if buffer.is_meta:
                memory = torch.zeros(buffer.shape, dtype=buffer.dtype, device=self.groups.device)
                move_into(buffer, memory)

    def _gradients_where(self, condition: Callable[[ParameterSpec], bool]) -> list[Tensor]:
        return [view for span, view in self.views(GRADIENT) if condition(span.spec)]

    def _holds_first_copy(self, bucket: Bucket, spec: ParameterSpec) -> bool:
        """Whether this rank is the first of those that hold the same shard of a parameter."""
        if bucket.hsdp_group.index != 0:
            return False
        return all(getattr(self.groups, axis).index == 0 for axis in spec.replicated_over)

    def _buffer_pieces(self, once: bool) -> Iterator[Piece]:
        """Yield the model's buffers. With `once`, only the persistent ones, and on one replica."""
        is_first_copy = self.groups.replicas.index == 0 and self.groups.tensor.index == 0
        saved = self._model.state_dict() if is_first_copy else {}
        for name, buffer in self._model.named_buffers():
            if name in saved or not once:
                yield Piece.unsharded(name, buffer.data)

    def _start_gathers(self, buckets: Sequence[Bucket]) -> None:
        """Start to all-gather these buckets' weights, but for those that `acquire` gathers."""
        self._invalidate_gathered_weights()
        if self.zero_stage >= SHARDS_OPTIMIZER:
            for bucket in buckets:
                if not bucket.shards_weights:
                    bucket.gather_weights()
        for bucket in self.buckets:
            if bucket.block is None or not self._overlap:  # outside blocks, nothing else waits
                bucket.weight_gather.wait()

    def _gather_and_prefetch(self, block: nn.Module) -> None:
        """ZeRO stage 3: start to all-gather a block's weights, and those of the block after it."""
        blocks = [block]
        if self._overlap:
            neighbour = block_to_prefetch(self._blocks, block, block is self._block_in_backward)
            if neighbour is not None:
                blocks.append(neighbour)
        for needed in blocks:
            for bucket in self._buckets_of_block[needed]:
                if bucket.shards_weights:
                    bucket.gather_weights()

    def _invalidate_gathered_weights(self) -> None:
        for bucket in self.buckets:
            bucket.invalidate_gathered_weights()

    def _advance_backward(self, block: nn.Module | None) -> None:
        """Prepare `block` for its backward pass, and reduce the gradients of the block just done.

        Autograd takes the latest operators first, so one block is done when the next one begins.
        """
        done = self._block_in_backward
        self._block_in_backward = block
        if block is not None:
            self.acquire(block)
        if self.zero_stage >= SHARDS_GRADIENTS:  # `block` needs the buffer of the one in flight
            self._await_reductions()
        if done is not None:
            for bucket in self._buckets_of_block[done]:
                is_due = bucket.shards_gradients or (self.in_last_backward and self._overlap)
                if is_due and bucket.is_trained:
                    self._start_reduction(bucket)
        if block is not None:
            for bucket in self._buckets_of_block[block]:
                bucket.prepare_gradients()

    def _start_reduction(self, bucket: Bucket) -> None:
        """Start to reduce a bucket's gradients, once few enough other reductions are in flight."""
        self._await_reductions(leaving=REDUCTIONS_IN_FLIGHT - 1)
        self._accumulator.flush()
        _zero_unwritten_gradients(bucket)
        if self.observer:
            self.observer.see_gradients(bucket.gradients)
        self._reductions.append(bucket.reduce(self._reduce_dtype, self.in_last_backward))
        if self.in_last_backward:
            self._finished_buckets.add(bucket)
        if not self._overlap:
            self._await_reductions()

    def _await_reductions(self, leaving: int = 0) -> None:
        """Wait for the oldest reductions, until at most `leaving` are in flight."""
        while len(self._reductions) > leaving:
            self._reductions.popleft().wait()


def _zero_unwritten_gradients(bucket: Bucket) -> None:
    """Zero the gradients that were marked to be overwritten, and that no pass has written since."""
    for gradient in bucket.overwritten_gradients:
        current(gradient)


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
    """An identity that calls back before any gradient enters a block, by its output or a loss."""

    @staticmethod
    def forward(ctx: Any, callback: Callable[[], None], *results: Tensor) -> tuple[Tensor, ...]:
        ctx.callback = callback
        ctx.set_materialize_grads(False)
        return tuple(x.data for x in results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.callback()
        return None, *grads
