"""Data parallelism: parameters and their fp32 gradients live in flat buckets, one for each block.

A block's gradients are reduced while the blocks before it run their last backward pass. With the
distributed optimizer a rank keeps only its share of that sum, and the shares of the updated weights
are gathered while the next forward pass runs. Which rank owns which elements is decided here alone.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from megatron_lite.layout.shards import ShardSpec
from megatron_lite.parallel.comm import Work
from megatron_lite.parallel.groups import Groups
from megatron_lite.state.gradients import Accumulator, current, mark_stale
from megatron_lite.state.parameters import spec_of
from megatron_lite.torch_internals import foreach_copy_, foreach_zero_

ALIGNMENT = 128  # elements, so at least 256 bytes
REDUCTIONS_IN_FLIGHT = 2  # each may hold a temporary of its bucket's size
BACKWARD_MOMENT = 2**20  # after that of every forward pass


@dataclass(frozen=True)
class Span:
    """Consecutive elements of one parameter."""

    name: str
    spec: ShardSpec
    first: int  # within the parameter
    place: slice  # within the bucket


class Bucket:
    def __init__(
        self, parameters: dict[str, Any], dtype: torch.dtype, groups: Groups, distributed: bool
    ) -> None:
        # Matrices first, so that the optimizer can step each kind in one piece.
        parameters = dict(sorted(parameters.items(), key=lambda item: item[1].dim() < 2))
        self._spans, size = [], 0
        for name, parameter in parameters.items():
            place = slice(size, size + parameter.numel())
            self._spans.append(Span(name, spec_of(parameter), 0, place))
            size += round_up(parameter.numel(), ALIGNMENT)
        ranks, rank = groups.replicas.size, groups.replicas.index
        size = bucket_size([parameter.numel() for parameter in parameters.values()], ranks)
        # A rank measures and saves its share, and steps what it owns.
        self.share = slice(rank * size // ranks, (rank + 1) * size // ranks)
        self.owned = self.share if distributed else slice(0, size)
        self.weights = torch.zeros(size, dtype=dtype, device=groups.device)
        self.gradients = torch.zeros(size, dtype=torch.float32, device=groups.device)
        self.gathering = Work()
        for span, parameter in zip(self._spans, parameters.values(), strict=True):
            view = self.weights[span.place].view(parameter.shape)
            if not hasattr(parameter, "distribution"):  # it has its values already
                view.copy_(parameter.data)
            # Through `.data`, so that the views do not share one version counter.
            parameter.data = view
            parameter.main_grad = self.gradients[span.place].view(parameter.shape).data
        self.matrix_gradients = [p.main_grad for p in parameters.values() if p.dim() > 1]
        matrices = sum(round_up(x.numel(), ALIGNMENT) for x in self.matrix_gradients)
        self.vector_gradients = self.gradients[matrices:]

    def spans(self, within: slice) -> Iterator[Span]:
        for span in self._spans:
            start, stop = max(span.place.start, within.start), min(span.place.stop, within.stop)
            if start < stop:
                yield Span(span.name, span.spec, start - span.place.start, slice(start, stop))


class DataParallel:
    """Moves a model's parameters into buckets. `blocks` are its repeated parts, in their order."""

    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        groups: Groups,
        dtype: torch.dtype = torch.float32,
        *,
        distributed: bool = False,
        overlap: bool = True,
        reduce_dtype: torch.dtype = torch.float32,
    ) -> None:
        self.groups, self._distributed, self._overlap = groups, distributed, overlap
        self._reduce_dtype = reduce_dtype
        self.in_last_backward = False  # set by whoever runs the backward passes
        names = {parameter: name for name, parameter in model.named_parameters()}
        in_blocks = {parameter for block in blocks for parameter in block.parameters()}
        bucket = partial(Bucket, dtype=dtype, groups=groups, distributed=distributed)
        # With a bucket of its own, a tied embedding is cut the same way on both of its stages.
        self._loose = [bucket({name: p}) for p, name in names.items() if p not in in_blocks]
        self.buckets = list(self._loose)
        for block in blocks:
            self.buckets.append(bucket({names[p]: p for p in block.parameters()}))
            block.register_forward_pre_hook(partial(self._before_block, self.buckets[-1]))
        self._accumulator = Accumulator()
        for parameter in names:
            parameter.register_post_accumulate_grad_hook(self._accumulator.take)
        self._reductions: dict[Bucket, Work] = {}
        self.first_fault = torch.full((), torch.inf, device=groups.device)

    def watch(self, values: Tensor, moment: int) -> None:
        """Note the earliest moment of a step with a value that is not finite, before it spreads."""
        if self.groups.world.size > 1:
            is_fine = values.sum(dtype=torch.float32).isfinite()
            self.first_fault = self.first_fault.where(is_fine, self.first_fault.clamp(max=moment))

    def zero_gradients(self) -> None:
        self._accumulator.flush()
        self.first_fault = torch.full((), torch.inf, device=self.groups.device)
        mark_stale(x for bucket in self.buckets for x in bucket.matrix_gradients)
        foreach_zero_([bucket.vector_gradients for bucket in self.buckets])

    def finish_gradients(self) -> None:
        """Leave, in what this rank owns, the gradient summed over everything that adds to it."""
        for bucket in reversed(self.buckets):
            self._start_reduction(bucket)
        while self._reductions:
            self._reductions.popitem()[1].wait()
        self.in_last_backward = False
        for axis in ("tensor", "ends"):
            parts = [
                bucket.gradients[span.place]
                for bucket in self.buckets
                for span in bucket.spans(bucket.owned)
                if axis in span.spec.summed_over
            ]
            if len(parts) == 1:
                getattr(self.groups, axis).all_reduce(parts[0]).wait()
            elif parts:
                joined = torch.cat(parts)
                getattr(self.groups, axis).all_reduce(joined).wait()
                foreach_copy_(parts, joined.split([len(part) for part in parts]))

    def gather_weights(self) -> None:
        """Start to spread each rank's share of the weights. A block waits for its own."""
        if self._distributed:
            for bucket in self.buckets:
                share = bucket.weights[bucket.share]
                bucket.gathering = self.groups.replicas.all_gather(bucket.weights, share)
        for bucket in self._loose if self._overlap else self.buckets:
            bucket.gathering.wait()

    def finish_weights(self) -> None:
        for bucket in self.buckets:
            bucket.gathering.wait()

    def _before_block(self, bucket: Bucket, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        bucket.gathering.wait()
        # A block is done once its input has a gradient. A leaf's hook may run before those of the
        # block's parameters, so the first block of a later stage waits for `finish_gradients`.
        if self._overlap and self.groups.replicas.handle and inputs[0].grad_fn is not None:
            inputs[0].register_hook(lambda _: self._after_block(bucket))

    def _after_block(self, bucket: Bucket) -> None:
        if self.in_last_backward:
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
        replicas, owned = self.groups.replicas, bucket.owned
        sent = bucket.gradients.to(self._reduce_dtype) if replicas.handle else bucket.gradients
        work = (
            replicas.reduce_scatter(sent[owned], sent)
            if self._distributed
            else replicas.all_reduce(sent)
        )
        if sent is not bucket.gradients:
            work = Work(work, then=lambda: bucket.gradients[owned].copy_(sent[owned]))
        self._reductions[bucket] = work


def bucket_size(parameter_sizes: Sequence[int], ranks: int) -> int:
    return round_up(sum(round_up(size, ALIGNMENT) for size in parameter_sizes), ALIGNMENT * ranks)


def round_up(value: int, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple
