"""The store owns the model's weights, gradients, masters, optimizer states and buffers.

Parameters live in flat buckets, one for each block. A block's gradients are reduced while the
blocks before it run their last backward pass. With the distributed optimizer a rank keeps only its
share of that sum, and the shares of the updated weights are gathered while the next forward pass
runs. Which rank owns which elements is decided here alone.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from megatron_lite.parallel.comm import Work
from megatron_lite.parallel.groups import Groups
from megatron_lite.recipe import ParameterGroup
from megatron_lite.state.bucket import GRADIENT, WEIGHT, Bucket, Span, divide
from megatron_lite.state.gradients import Accumulator, current, mark_stale
from megatron_lite.state.parameters import Piece, move_into, parameters_of, pieces_of
from megatron_lite.torch_internals import foreach_copy_, foreach_zero_

REDUCTIONS_IN_FLIGHT = 2  # each may hold a temporary of its bucket's size
BACKWARD_MOMENT = 2**20  # after that of every forward pass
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
        distributed: bool = False,
        overlap: bool = True,
        reduce_dtype: torch.dtype = torch.float32,
    ) -> None:
        self.groups, self._distributed, self._overlap = groups, distributed, overlap
        self._reduce_dtype, self._accumulator = reduce_dtype, Accumulator()
        self.in_last_backward = False  # set by whoever runs the backward passes
        self.buckets = [
            Bucket(block, members, dtype, groups, distributed)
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
        self._reductions: dict[Bucket, Work] = {}
        self.first_fault = torch.full((), torch.inf, device=groups.device)

    def acquire(self, block: nn.Module, x: Tensor) -> None:
        """Before a block runs on `x`: wait for its weights, and arrange for its gradients."""
        for bucket in self._by_block[block]:
            bucket.gathering.wait()
        # A block is done once its input has a gradient. A leaf's hook may run before those of the
        # block's parameters, so the first block of a later stage waits for `finish_gradients`.
        is_shared = self.groups.replicas.handle or self.groups.expert_replicas.handle
        if self._overlap and is_shared and x.grad_fn is not None:
            x.register_hook(lambda _: self._gradients_are_ready(block))

    def watch(self, values: Tensor, moment: int) -> None:
        """Note the earliest moment of a step with a value that is not finite, before it spreads."""
        if self.groups.world.size > 1:
            is_fine = values.sum(dtype=torch.float32).isfinite()
            self.first_fault = self.first_fault.where(is_fine, self.first_fault.clamp(max=moment))

    def zero_gradients(self) -> None:
        self._accumulator.flush()
        self.first_fault = torch.full((), torch.inf, device=self.groups.device)
        mark_stale(x for bucket in self._trained for x in bucket.matrix_gradients)
        if vectors := [bucket.vector_gradients for bucket in self._trained]:
            foreach_zero_(vectors)

    def finish_gradients(self) -> None:
        """Leave, in what this rank owns, the gradient summed over everything that adds to it."""
        for bucket in reversed(self._trained):
            self._start_reduction(bucket)
        while self._reductions:
            self._reductions.popitem()[1].wait()
        self.in_last_backward = False
        for axis, parts in self._summed.items():
            if len(parts) == 1:
                getattr(self.groups, axis).all_reduce(parts[0]).wait()
            elif parts:
                joined = torch.cat(parts)
                getattr(self.groups, axis).all_reduce(joined).wait()
                foreach_copy_(parts, joined.split([len(part) for part in parts]))

    def publish_weights(self) -> None:
        """Make the model's weights those of the masters, after a load."""
        for bucket in self.buckets:
            if bucket.weights.dtype != bucket.masters.dtype:
                bucket.weights[bucket.owned] = bucket.masters
        self.gather_weights(self.buckets)

    def take_changed_weights(self) -> None:
        """Where something else has written the model's weights, make them the masters."""
        for bucket in self.buckets:
            masters, weights = bucket.masters, bucket.weights[bucket.owned]
            masters.copy_(masters.where(masters.to(weights.dtype) == weights, weights))

    def gather_weights(self, buckets: Sequence[Bucket] = ()) -> None:
        """Start to spread each rank's share of the weights. A block waits for its own."""
        for bucket in (buckets or self._trained) if self._distributed else ():
            bucket.gathering = bucket.group.all_gather(bucket.weights, bucket.weights[bucket.share])
        for bucket in self.buckets:
            if bucket.block is None or not self._overlap:
                bucket.gathering.wait()

    def finish_weights(self) -> None:
        for bucket in self.buckets:
            bucket.gathering.wait()

    def views(
        self, state: str, *, once: bool = False, name: str | None = None
    ) -> Iterator[tuple[Span, Tensor]]:
        """All that this rank holds of a state; or with `once`, a part that no other rank gives."""
        for bucket in [self._by_name[name]] if name else self.buckets:
            for span, view in bucket.views(state, bucket.share if once else bucket.owned):
                is_copy = any(getattr(self.groups, a).index for a in span.spec.replicated_over)
                if not (once and is_copy) and name in (None, span.spec.name):
                    yield span, view

    def pieces(self, state: str, *, once: bool = False, name: str | None = None) -> Iterator[Piece]:
        """The same as boxes, with no padding. Buffers count as weights."""
        for span, view in self.views(state, once=once, name=name):
            yield from pieces_of(span.spec, view, span.first)
        if state == WEIGHT and not name:
            is_copy = self.groups.replicas.index or self.groups.tensor.index
            saved = {} if is_copy else self._model.state_dict()
            for key, buffer in self._model.named_buffers():
                if key in saved or not once:
                    yield Piece.whole(key, buffer.data)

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

    def _gradients_are_ready(self, block: nn.Module) -> None:
        for bucket in self._by_block[block]:
            if self.in_last_backward and bucket.is_trained:
                self._start_reduction(bucket)

    def _start_reduction(self, bucket: Bucket) -> None:
        if bucket in self._reductions:
            return
        if len(self._reductions) >= REDUCTIONS_IN_FLIGHT:
            list(self._reductions.values())[-REDUCTIONS_IN_FLIGHT].wait()
        self._accumulator.flush()
        for gradient in bucket.matrix_gradients:
            current(gradient)
        self.watch(bucket.gradients, BACKWARD_MOMENT - self.groups.pipeline.index)
        self._reductions[bucket] = bucket.reduce(self._reduce_dtype)
