"""A bucket: some parameters back to back, so that one collective or kernel serves them all."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from megatron_lite.config.optimizer import ParameterGroup, ParameterOptions
from megatron_lite.config.parallel import SHARDS_GRADIENTS, SHARDS_WEIGHTS
from megatron_lite.parallel.collectives import Group, Work
from megatron_lite.parallel.groups import Groups
from megatron_lite.parallel.parameters import Parameter, move_into, options_of, parameters_of
from megatron_lite.parallel.specs import ParameterSpec

ALIGNMENT = 128  # elements, so at least 256 bytes
WEIGHT, GRADIENT = "weight", "gradient"  # the states of every rule, always in fp32

Member = tuple[Parameter, ParameterOptions | None]


@dataclass(frozen=True)
class Span:
    """Consecutive elements of one parameter."""

    spec: ParameterSpec
    first: int  # within the parameter
    place: slice  # within the bucket


@dataclass(frozen=True)
class FlatShard:
    """What this rank owns of neighbouring parameters that are treated alike, as [rows, 128]."""

    treatment: ParameterOptions | None
    start: int  # within the bucket
    states: dict[str, Tensor]
    published: Tensor  # the model's weights; in fp32, the masters themselves


def divide(
    model: nn.Module, blocks: Sequence[nn.Module], groups: Sequence[ParameterGroup], rule: Any
) -> Iterator[tuple[nn.Module | None, list[Member]]]:
    """Each bucket's block, if any, and its parameters."""
    in_blocks = {parameter for block in blocks for parameter in block.parameters()}
    # With a bucket of its own, a tied embedding is cut the same way on both of its stages.
    loose = [(None, [p]) for p in parameters_of(model) if p not in in_blocks]
    for block, parameters in [*loose, *((block, parameters_of(block)) for block in blocks)]:
        kinds: dict[tuple[str, bool], list[Member]] = {}
        # Matrices first, so that the optimizer can step each kind in one piece.
        for p in sorted(parameters, key=lambda parameter: parameter.dim() < 2):
            found = options_of(p.spec, groups, rule) if p.requires_grad else None
            kinds.setdefault((p.spec.trained_over, found is None), []).append((p, found))
        yield from ((block, members) for members in kinds.values())


class DoubleBuffer:
    """Memory in which blocks take turns. Their views of it never change."""

    def __init__(self) -> None:
        self.holder: Bucket | None = None
        self.work = Work()  # the latest collective that uses this memory
        self._memory: Tensor | None = None

    def view(self, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        if self._memory is None:
            self._memory = torch.empty(size, dtype=dtype, device=device)
        return self._memory.resize_(max(size, len(self._memory)))[:size]

    def give_to(self, bucket: "Bucket | None") -> bool:
        """Whether it held something else."""
        if is_new := self.holder is not bucket:
            self.work.wait()
            self.holder = bucket
        return is_new


class Bucket:
    """ZeRO's three stages. A rank owns its share of the optimizer's states. From the second stage
    that goes for a block's gradient too, which is whole only in a slot, for its backward pass; and
    from the third for its weights, while it runs."""

    def __init__(
        self,
        block: nn.Module | None,
        members: list[Member],
        dtype: torch.dtype,
        groups: Groups,
        zero_stage: int,
        bf16_states: Sequence[str],
        slots: defaultdict[Any, DoubleBuffer],
        turn: int | None,
    ) -> None:
        self.block, self.specs = block, {p.spec.name: p.spec for p, _ in members}
        self.treatments = {p.spec.name: treatment for p, treatment in members}
        self.axis, self._bf16_states = members[0][0].spec.trained_over, bf16_states
        self.group: Group = groups.within_instance(self.axis)
        self.copies: Group = groups.across_instances(self.axis)
        self.is_trained = members[0][1] is not None
        self.gathering, self.summing_copies = Work(), Work()
        takes_turns = block is not None and self.group.handle is not None
        self.shards_gradients = takes_turns and self.is_trained and zero_stage >= SHARDS_GRADIENTS
        self.shards_weights = takes_turns and zero_stage >= SHARDS_WEIGHTS
        self.weight_slot, self._gradient_slot = (
            slots[turn, self.axis, self.is_trained, state] for state in (WEIGHT, GRADIENT)
        )
        # gloo needs room for the other ranks' terms. Allocated each time, it breaks up the heap.
        self._terms_slot = (
            slots[self.axis] if self.shards_gradients and self.group.is_gloo else None
        )
        ranks, rank = self.group.size, self.group.index
        size = round_up(sum(round_up(p.numel()) for p, _ in members), ALIGNMENT * ranks)
        # A rank measures and saves its share, and steps what it owns.
        self.share = slice(rank * size // ranks, (rank + 1) * size // ranks)
        self.owned = self.share if zero_stage else slice(0, size)

        def memory(
            slot: DoubleBuffer | None, size: int, dtype: torch.dtype
        ) -> tuple[Tensor, Tensor]:
            """The whole, and the part that this rank owns."""
            own = torch.zeros(size // (ranks if slot else 1), dtype=dtype, device=groups.device)
            return (slot.view(size, dtype, groups.device), own) if slot else (own, own[self.owned])

        self.weights, self.own_weights = memory(
            self.weight_slot if self.shards_weights else None, size, dtype
        )
        self.gradients, self.own_gradients = memory(
            self._gradient_slot if self.shards_gradients else None,
            size * self.is_trained,
            torch.float32,
        )
        self.spans = self._move_in([p for p, _ in members])
        self.masters = self.own_weights.float()  # in fp32, the weights themselves
        # A step writes its first term over the matrices' gradients, and zeroes the rest.
        matrices = [p for p, _ in members if p.dim() > 1]
        self.matrix_gradients: list[Any] = [p.main_grad for p in matrices]
        self.zeroed = self.gradients[sum(round_up(p.numel()) for p in matrices) :]
        if self.shards_gradients:
            self.matrix_gradients, self.zeroed = [], self.own_gradients
        self.runs = self._cut_into_runs()  # by the name of each parameter in them

    def views(self, state: str, within: slice) -> Iterator[tuple[Span, Tensor]]:
        for span in self._within(within):
            if state in (run := self.runs[span.spec.name]).states:
                start, stop = span.place.start - run.start, span.place.stop - run.start
                yield span, run.states[state].view(-1)[start:stop]

    def gather_weights(self) -> None:
        if not self.shards_weights:
            self.gathering = self.group.all_gather(self.weights, self.own_weights)
        elif self.weight_slot.give_to(self):
            self.gathering = self.group.all_gather(self.weights, self.own_weights)
            self.weight_slot.work = self.gathering

    def abandon_work(self) -> None:
        """Forget its collectives, without waiting for them."""
        self.gathering = Work()
        self.summing_copies = Work()
        for slot in (self.weight_slot, self._gradient_slot):
            slot.holder = None
            slot.work = Work()

    def open_gradients(self) -> None:
        """Before a backward pass adds to them."""
        if self.shards_gradients and self._gradient_slot.give_to(self):
            self.gradients.zero_()

    def reduce(self, sent_as: torch.dtype, is_last: bool) -> Work:
        """Start to sum the gradients into what each rank owns: over the group, and after a step's
        last term over the instances."""
        summing = self._sum(sent_as)

        def finish() -> None:
            summing.wait()
            if self.shards_gradients:
                self.own_gradients += self.gradients[self.share]
            if is_last:
                self.summing_copies = self.copies.all_reduce(self.own_gradients)

        work = Work(then=finish)
        if self.shards_gradients:
            self._gradient_slot.holder, self._gradient_slot.work = None, work
        return work

    def _sum(self, sent_as: torch.dtype) -> Work:
        """In fp32, whatever type travels."""
        group, gradients, is_sharded = self.group, self.gradients, self.owned is self.share
        if (sent_as == gradients.dtype and not self._terms_slot) or group.handle is None:
            if is_sharded:
                return group.reduce_scatter(gradients[self.share], gradients)
            return group.all_reduce(gradients)
        sent = gradients.to(sent_as)
        slot = self._terms_slot or DoubleBuffer()
        slot.work.wait()
        terms = slot.view(len(sent), sent_as, sent.device)

        def add_up() -> None:
            share = gradients[self.share]
            torch.sum(terms.view(group.size, -1), 0, dtype=torch.float32, out=share)
            if not is_sharded:
                group.all_gather(terms, sent[self.share].copy_(share)).wait()
                gradients.copy_(terms)

        slot.work = Work(group.all_to_all(terms, sent), then=add_up)
        return slot.work

    def _within(self, part: slice) -> Iterator[Span]:
        for span in self.spans:
            start, stop = max(span.place.start, part.start), min(span.place.stop, part.stop)
            if start < stop:
                yield Span(span.spec, start - span.place.start, slice(start, stop))

    def _move_in(self, parameters: list[Parameter]) -> list[Span]:
        spans, start = [], 0
        for p in parameters:
            place, shape = slice(start, start + p.numel()), p.shape
            spans.append(Span(p.spec, 0, place))
            start += round_up(p.numel())
            move_into(p.requires_grad_(self.is_trained), self.weights[place].view(shape))
            p.main_grad = self.gradients[place].view(shape).data if self.is_trained else None
        return spans

    def _cut_into_runs(self) -> dict[str, FlatShard]:
        runs: dict[str, FlatShard] = {}
        for treatment, alike in groupby(self.spans, lambda span: self.treatments[span.spec.name]):
            spans = list(alike)
            start = spans[0].place.start
            # The last run takes the bucket's padding too.
            stop = len(self.weights) if spans[-1] is self.spans[-1] else spans[-1].place.stop
            start, stop = max(start, self.owned.start), min(round_up(stop), self.owned.stop)
            if start < stop:
                run = self._new_run(treatment, start, stop)
                runs |= {span.spec.name: run for span in spans}
        return runs

    def _new_run(self, treatment: ParameterOptions | None, start: int, stop: int) -> FlatShard:
        def rows(own: Tensor) -> Tensor:
            return own[start - self.owned.start : stop - self.owned.start].view(-1, ALIGNMENT).data

        states = {WEIGHT: rows(self.masters)}
        if treatment:
            states[GRADIENT] = rows(self.own_gradients)
            for name, dtype in state_types(treatment.rule, self._bf16_states).items():
                states[name] = torch.zeros_like(states[WEIGHT], dtype=dtype)
        return FlatShard(treatment, start, states, rows(self.own_weights))


def state_types(rule: Any, bf16_states: Sequence[str]) -> dict[str, torch.dtype]:
    narrow = () if rule.needs_whole_matrices else bf16_states
    return {name: torch.bfloat16 if name in narrow else torch.float32 for name in rule.states}


def round_up(value: int, multiple: int = ALIGNMENT) -> int:
    return math.ceil(value / multiple) * multiple
