"""Buckets: parameters back to back in flat buffers, so that one collective or kernel serves all.

This file has plain data parallelism, ZeRO stage 1 and HSDP. `fully_sharded.py` adds stages 2 and 3.
Under HSDP the data ranks form several instances, each with all shards. Without it they are one.

Rajbhandari et al., "ZeRO" (2019), https://arxiv.org/abs/1910.02054
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megatron_lite.config.optimizer import ParameterGroup, ParameterOptions
from megatron_lite.config.parallel import SHARDS_OPTIMIZER
from megatron_lite.parallel.collectives import Work
from megatron_lite.parallel.groups import Groups
from megatron_lite.parallel.parameters import Parameter, move_into, options_of, parameters_of
from megatron_lite.parallel.specs import ParameterSpec

ALIGNMENT = 128  # elements, so at least 256 bytes

# The two states that every update rule has, both in fp32. Frozen weights keep the model's type.
WEIGHT = "weight"  # the master weights
GRADIENT = "gradient"


class Member(NamedTuple):
    """A parameter of a bucket, with its options for the optimizer."""

    parameter: Parameter
    options: ParameterOptions | None  # None if it is frozen


@dataclass(frozen=True)
class Span:
    """A range of one parameter's local elements, and where it lies in a bucket."""

    spec: ParameterSpec
    first: int  # within the parameter
    place: slice  # within the bucket


@dataclass(frozen=True)
class FlatShard:
    """This rank's slice of neighbouring parameters with equal options, which a rule steps at once.

    Every tensor has the shape [rows, ALIGNMENT].
    """

    options: ParameterOptions | None
    start: int  # within the bucket
    states: dict[str, Tensor]  # WEIGHT, GRADIENT and the update rule's own
    model_weights: Tensor  # the weights that the model computes with; in fp32, the master weights


class Bucket:
    """Flat buffers for some parameters, with the collectives that keep data-parallel ranks in step.

    The buffers are cut into one equal shard for each rank of `group`. With no ZeRO, gradients are
    all-reduced and every rank updates everything. From stage 1 on they are reduce-scattered, each
    rank updates its shard, and the new weights are all-gathered.
    """

    # Only a `FullyShardedBucket` sets these.
    shards_gradients = False
    shards_weights = False

    def __init__(
        self,
        block: nn.Module | None,
        members: list[Member],
        dtype: torch.dtype,
        groups: Groups,
        zero_stage: int,
        bf16_states: Sequence[str],
    ) -> None:
        parameters = [member.parameter for member in members]
        self.block = block  # None for a parameter outside the blocks
        self.specs = {parameter.spec.name: parameter.spec for parameter in parameters}
        self.options_by_name = {parameter.spec.name: chosen for parameter, chosen in members}
        self.is_trained = members[0].options is not None
        self._bf16_states = bf16_states

        self.axis = parameters[0].spec.trained_over
        self.group = groups.within_instance(self.axis)
        self.hsdp_group = groups.across_instances(self.axis)  # the ranks with the same shard
        self.weight_gather = Work()
        self.hsdp_reduction = Work()

        size = round_up(_aligned_size(parameters), ALIGNMENT * self.group.size)
        shard_size = size // self.group.size
        self._shards_optimizer = zero_stage >= SHARDS_OPTIMIZER
        # A rank counts its shard in norms and checkpoints, and updates the elements that it owns.
        self.shard = slice(self.group.index * shard_size, (self.group.index + 1) * shard_size)
        self.owned = self.shard if self._shards_optimizer else slice(0, size)

        self.weights, self.own_weights = self._allocate(WEIGHT, size, dtype, groups.device)
        self.gradients, self.own_gradients = self._allocate(
            GRADIENT, size if self.is_trained else 0, torch.float32, groups.device
        )
        self.spans = self._move_in(parameters)
        # Weights that are in fp32, or that no update changes, are their own masters.
        self.masters = self.own_weights.float() if self.is_trained else self.own_weights

        # A step writes its first term over the matrices' gradients. Only the rest needs zeroing.
        matrices = [parameter for parameter in parameters if parameter.dim() > 1]
        self.overwritten_gradients = [x.main_grad for x in matrices if x.main_grad is not None]
        self.zeroed_gradients = self.gradients[_aligned_size(matrices) :]

        self.flat_shards = self._make_flat_shards()  # by the name of each parameter in them

    def views(self, state: str, within: slice) -> Iterator[tuple[Span, Tensor]]:
        """Yield each parameter's span inside the range `within`, with a flat view of its state."""
        for span in self._spans_within(within):
            flat_shard = self.flat_shards[span.spec.name]
            if state in flat_shard.states:
                start = span.place.start - flat_shard.start
                stop = span.place.stop - flat_shard.start
                yield span, flat_shard.states[state].view(-1)[start:stop]

    def gather_weights(self) -> None:
        """Start the all-gather of the weights' shards. Wait for `weight_gather` before any use."""
        self.weight_gather = self.group.all_gather(self.weights, self.own_weights)

    def invalidate_gathered_weights(self) -> None:
        """Note that the weights' shards are about to change. Only ZeRO stage 3 needs to know."""

    def prepare_gradients(self) -> None:
        """Get the gradient buffer ready for a backward pass. Only ZeRO stages 2 and 3 need to."""

    def reduce(self, sent_as: torch.dtype, is_last: bool) -> Work:
        """Start to sum the gradients over the ranks, into the elements that each rank owns.

        If it `is_last` in its step, waiting for it starts HSDP's all-reduce, `hsdp_reduction`.
        """
        reduction = self._reduce_within_instance(sent_as)

        def finish() -> None:
            reduction.wait()
            self._accumulate_reduced_shard()
            if is_last:
                self.hsdp_reduction = self.hsdp_group.all_reduce(self.own_gradients)

        return Work(then=finish)

    def abandon_work(self) -> None:
        """Forget the collectives in flight, without waiting for them."""
        self.weight_gather = Work()
        self.hsdp_reduction = Work()

    def _allocate(
        self, state: str, size: int, dtype: torch.dtype, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        """Return the unsharded buffer of the weights or gradients, and the part this rank owns."""
        buffer = torch.zeros(size, dtype=dtype, device=device)
        return buffer, buffer[self.owned]

    def _accumulate_reduced_shard(self) -> None:
        """Bring a reduction's result into `own_gradients`, which here is where it already lies."""

    def _reduce_within_instance(self, sent_as: torch.dtype) -> Work:
        """Start the sum of the gradients over `group`. It is in fp32, whatever type is sent."""
        if sent_as != self.gradients.dtype and self.group.handle is not None:
            sent = self.gradients.to(sent_as)
            return self._reduce_by_all_to_all(sent, torch.empty_like(sent))
        if self._shards_optimizer:
            return self.group.reduce_scatter(self.gradients[self.shard], self.gradients)
        return self.group.all_reduce(self.gradients)

    def _reduce_by_all_to_all(self, sent: Tensor, received: Tensor) -> Work:
        """Start a reduction in which each rank receives its shard's terms, and adds in fp32."""

        def add_terms() -> None:
            total = self.gradients[self.shard]
            torch.sum(received.view(self.group.size, -1), 0, dtype=torch.float32, out=total)
            if not self._shards_optimizer:  # every rank needs all of the sum
                self.group.all_gather(received, sent[self.shard].copy_(total)).wait()
                self.gradients.copy_(received)

        return Work(self.group.all_to_all(received, sent), then=add_terms)

    def _spans_within(self, part: slice) -> Iterator[Span]:
        """Yield the parameters' spans, clipped to a range of the bucket."""
        for span in self.spans:
            start = max(span.place.start, part.start)
            stop = min(span.place.stop, part.stop)
            if start < stop:
                yield Span(span.spec, start - span.place.start, slice(start, stop))

    def _move_in(self, parameters: list[Parameter]) -> list[Span]:
        """Make each parameter and its `main_grad` views of the buffers, and return their spans."""
        spans = []
        start = 0
        for parameter in parameters:
            place = slice(start, start + parameter.numel())
            spans.append(Span(parameter.spec, 0, place))
            start += round_up(parameter.numel())

            parameter.requires_grad_(self.is_trained)
            move_into(parameter, self.weights[place].view(parameter.shape))
            if self.is_trained:
                parameter.main_grad = self.gradients[place].view(parameter.shape).data
            else:
                parameter.main_grad = None
        return spans

    def _make_flat_shards(self) -> dict[str, FlatShard]:
        """Cut the elements that this rank owns into flat shards, wherever the options change."""
        by_name: dict[str, FlatShard] = {}
        for options, neighbours in groupby(self.spans, lambda x: self.options_by_name[x.spec.name]):
            spans = list(neighbours)
            stop = round_up(spans[-1].place.stop)
            if spans[-1] is self.spans[-1]:  # the last one takes the bucket's padding too
                stop = len(self.weights)
            start = max(spans[0].place.start, self.owned.start)
            stop = min(stop, self.owned.stop)
            if start < stop:
                flat_shard = self._new_flat_shard(options, start, stop)
                for span in spans:
                    by_name[span.spec.name] = flat_shard
        return by_name

    def _new_flat_shard(self, options: ParameterOptions | None, start: int, stop: int) -> FlatShard:
        """Make the flat shard of a range of the bucket, and allocate its optimizer states."""
        within_owned = slice(start - self.owned.start, stop - self.owned.start)

        def rows_of(buffer: Tensor) -> Tensor:
            return buffer[within_owned].view(-1, ALIGNMENT).data

        states = {WEIGHT: rows_of(self.masters)}
        if options:
            states[GRADIENT] = rows_of(self.own_gradients)
            for name, dtype in state_types(options.rule, self._bf16_states).items():
                states[name] = torch.zeros_like(states[WEIGHT], dtype=dtype)
        return FlatShard(options, start, states, rows_of(self.own_weights))


def divide(
    model: nn.Module, blocks: Sequence[nn.Module], groups: Sequence[ParameterGroup], rule: Any
) -> Iterator[tuple[nn.Module | None, list[Member]]]:
    """Divide a model's parameters into buckets. Yields each one's block, if any, and its members.

    `groups` and the usual update `rule` decide each parameter's options.
    """
    in_blocks = {parameter for block in blocks for parameter in block.parameters()}
    for parameter in parameters_of(model):
        # With a bucket of its own, a tied embedding is sharded alike on both of its stages.
        if parameter not in in_blocks:
            yield None, [_member(parameter, groups, rule)]

    for block in blocks:
        # A block has several buckets if it has experts, or parameters that are frozen or in fp32.
        buckets: dict[tuple[str, bool, bool], list[Member]] = {}
        # Matrices first, so that they and the vectors each make one flat shard.
        for parameter in sorted(parameters_of(block), key=lambda x: x.dim() < 2):
            member = _member(parameter, groups, rule)
            is_frozen = member.options is None
            kind = (parameter.spec.trained_over, is_frozen, parameter.spec.keeps_fp32)
            buckets.setdefault(kind, []).append(member)
        for members in buckets.values():
            yield block, members


def state_types(rule: Any, bf16_states: Sequence[str]) -> dict[str, torch.dtype]:
    """Return the type of each of an update rule's own states. Rules on matrices keep fp32."""
    types = dict.fromkeys(rule.states, torch.float32)
    if not rule.needs_whole_matrices:
        for name in types.keys() & set(bf16_states):
            types[name] = torch.bfloat16
    return types


def round_up(value: int, multiple: int = ALIGNMENT) -> int:
    return math.ceil(value / multiple) * multiple


def _member(parameter: Parameter, groups: Sequence[ParameterGroup], rule: Any) -> Member:
    if not parameter.requires_grad:
        return Member(parameter, None)
    return Member(parameter, options_of(parameter.spec, groups, rule))


def _aligned_size(parameters: Sequence[Parameter]) -> int:
    """Return the elements that these parameters take in a bucket, where each starts aligned."""
    return sum(round_up(parameter.numel()) for parameter in parameters)
