"""A bucket: some parameters back to back, so that one collective or kernel serves them all."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from megatron_lite.layout.shards import ParameterSpec
from megatron_lite.parallel.comm import Group, Work
from megatron_lite.parallel.groups import Groups
from megatron_lite.recipe import ParameterGroup, Treatment, treatment_of
from megatron_lite.state.parameters import Parameter, move_into, parameters_of

ALIGNMENT = 128  # elements, so at least 256 bytes
WEIGHT, GRADIENT = "weight", "gradient"  # the states of every rule, in fp32

Member = tuple[Parameter, Treatment | None]


@dataclass(frozen=True)
class Span:
    """Consecutive elements of one parameter."""

    spec: ParameterSpec
    first: int  # within the parameter
    place: slice  # within the bucket


@dataclass(frozen=True)
class Run:
    """What this rank owns of neighbouring parameters that are treated alike, as [rows, 128]."""

    treatment: Treatment | None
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
            found = treatment_of(p.spec, groups, rule) if p.requires_grad else None
            kinds.setdefault((p.spec.trained_over, found is None), []).append((p, found))
        yield from ((block, members) for members in kinds.values())


class Bucket:
    def __init__(
        self,
        block: nn.Module | None,
        members: list[Member],
        dtype: torch.dtype,
        groups: Groups,
        distributed: bool,
    ) -> None:
        self.block, self.specs = block, {p.spec.name: p.spec for p, _ in members}
        self.treatments = {p.spec.name: treatment for p, treatment in members}
        self.group: Group = getattr(groups, members[0][0].spec.trained_over)
        self.is_trained, self.gathering = members[0][1] is not None, Work()
        ranks, rank = self.group.size, self.group.index
        size = round_up(sum(round_up(p.numel()) for p, _ in members), ALIGNMENT * ranks)
        # A rank measures and saves its share, and steps what it owns.
        self.share = slice(rank * size // ranks, (rank + 1) * size // ranks)
        self.owned = self.share if distributed else slice(0, size)
        self.weights = torch.zeros(size, dtype=dtype, device=groups.device)
        self.gradients = self.weights.new_zeros(size * self.is_trained, dtype=torch.float32)
        self._spans, start = [], 0
        for parameter, _ in members:
            place, shape = slice(start, start + parameter.numel()), parameter.shape
            self._spans.append(Span(parameter.spec, 0, place))
            start += round_up(parameter.numel())
            move_into(parameter.requires_grad_(self.is_trained), self.weights[place].view(shape))
            parameter.main_grad = (
                self.gradients[place].view(shape).data if self.is_trained else None
            )
        self.matrix_gradients: list[Any] = [p.main_grad for p, _ in members if p.dim() > 1]
        matrices = sum(round_up(p.numel()) for p, _ in members if p.dim() > 1)
        self.vector_gradients = self.gradients[matrices:]
        self.masters = self.weights[self.owned].float()  # in fp32, the weights themselves
        self.runs: dict[str, Run] = {}  # by the name of each parameter in it
        edges = [*(span.place.start for span in self._spans), size]
        edges = [min(max(edge, self.owned.start), self.owned.stop) for edge in edges]
        for treatment, alike in groupby(range(len(members)), lambda n: members[n][1]):
            numbers = list(alike)
            if (start := edges[numbers[0]]) < (stop := edges[numbers[-1] + 1]):
                run = self._new_run(treatment, start, stop)
                self.runs |= {members[n][0].spec.name: run for n in numbers}

    def views(self, state: str, within: slice) -> Iterator[tuple[Span, Tensor]]:
        for span in self._within(within):
            if state in (run := self.runs[span.spec.name]).states:
                start, stop = span.place.start - run.start, span.place.stop - run.start
                yield span, run.states[state].view(-1)[start:stop]

    def reduce(self, sent_as: torch.dtype) -> Work:
        """Sum the gradients over the group, in fp32, into what each rank owns."""
        group, gradients, is_sharded = self.group, self.gradients, self.owned is self.share
        if sent_as == gradients.dtype or group.handle is None:
            if is_sharded:
                return group.reduce_scatter(gradients[self.share], gradients)
            return group.all_reduce(gradients)
        sent = gradients.to(sent_as)
        terms = torch.empty_like(sent)

        def add_up() -> None:
            share = gradients[self.share]
            torch.sum(terms.view(group.size, -1), 0, dtype=torch.float32, out=share)
            if not is_sharded:
                group.all_gather(terms, sent[self.share].copy_(share)).wait()
                gradients.copy_(terms)

        return Work(group.all_to_all(terms, sent), then=add_up)

    def _within(self, part: slice) -> Iterator[Span]:
        for span in self._spans:
            start, stop = max(span.place.start, part.start), min(span.place.stop, part.stop)
            if start < stop:
                yield Span(span.spec, start - span.place.start, slice(start, stop))

    def _new_run(self, treatment: Treatment | None, start: int, stop: int) -> Run:
        def rows(flat: Tensor, offset: int = 0) -> Tensor:
            return flat[start - offset : stop - offset].view(-1, ALIGNMENT).data

        states = {WEIGHT: rows(self.masters, self.owned.start)}
        if treatment:
            states[GRADIENT] = rows(self.gradients)
            states |= {name: torch.zeros_like(states[WEIGHT]) for name in treatment.rule.states}
        return Run(treatment, start, states, rows(self.weights))


def round_up(value: int, multiple: int = ALIGNMENT) -> int:
    return math.ceil(value / multiple) * multiple
