"""Gives each whole matrix one owner among a stage's ranks, for rules that cannot work on a slice.

States stay where the store keeps them. In a step, the parts of a matrix travel to its owner, and
the result goes back to every rank that holds them. This happens in rounds, which bound the memory.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_lite.parallel.specs import Box, Matrix
from megatron_lite.parallel.zero.bucket import WEIGHT
from megatron_lite.parallel.zero.store import ParameterStore
from megatron_lite.torch_internals import foreach_copy_

ROUND_ELEMENTS = 2**25  # for each owner; a larger matrix still travels at once


class Part(NamedTuple):
    matrix: Matrix
    box: Box

    def to_plain(self) -> list[Any]:
        """As strings, numbers and lists, which ranks can send each other."""
        boxes = [[list(box.start), list(box.shape)] for box in (self.box, *self.matrix.boxes)]
        return [self.matrix.name, list(self.matrix.shape), boxes]

    @classmethod
    def from_plain(cls, plain: list[Any]) -> "Part":
        name, matrix_shape, boxes = plain
        box, *matrix_boxes = (Box(tuple(start), tuple(shape)) for start, shape in boxes)
        return cls(Matrix(name, tuple(matrix_boxes), tuple(matrix_shape)), box)


@dataclass
class _Round:
    """This rank's share of it. A route is a peer in the stage, and a part."""

    stacks: list[list[Matrix]] = field(default_factory=list)  # what it owns, by shape
    given: list[tuple[int, Part]] = field(default_factory=list)
    gathered: list[tuple[int, Part]] = field(default_factory=list)
    returned: list[tuple[int, Part]] = field(default_factory=list)
    taken: list[tuple[int, Part]] = field(default_factory=list)
    has_traffic: bool = False  # between any two ranks


def held_parts(store: ParameterStore, state: str, matrices: Sequence[Matrix]) -> dict[Part, Tensor]:
    return {
        Part(matrix, overlap): piece.tensor[overlap.index(piece.box) or ...]
        for name, alike in groupby(matrices, lambda matrix: matrix.name)
        for pieces in [list(store.pieces(state, name=name))]
        for matrix in alike
        for piece in pieces
        for box in matrix.boxes
        if (overlap := box.overlap(piece.box))
    }


def deal(holders: Mapping[Matrix, set[int]], ranks: int) -> dict[Matrix, int]:
    """Costliest first, each to a rank that holds some of it, unless that has its share already."""
    loads, owners = [0] * ranks, {}
    fair = sum(matrix.cost for matrix in holders) / ranks
    for matrix in sorted(holders, key=lambda each: (-each.cost, each.shape)):
        owner = min(sorted(holders[matrix]), key=loads.__getitem__)
        if loads[owner] and loads[owner] + matrix.cost > fair:
            owner = min([owner, *range(ranks)], key=loads.__getitem__)
        owners[matrix] = owner
        loads[owner] += matrix.cost
    return owners


class MatrixOwners:
    def __init__(
        self, store: ParameterStore, matrices: Sequence[Matrix], held: Mapping[int, Sequence[Part]]
    ) -> None:
        """`matrices` are this rank's, and `held` has the parts on each rank of the stage."""
        self._store, self._group, self.matrices_of = store, store.groups.stage, matrices
        self.device = store.groups.device
        self._views: dict[str, dict[Part, Tensor]] = {}
        self._places: dict[Part, Any] = {}  # in a round's buffer, as `as_strided` takes them
        holders: dict[Matrix, dict[Part, list[int]]] = defaultdict(lambda: defaultdict(list))
        for rank, parts in held.items():
            for part in parts:
                holders[part.matrix][part].append(rank)
        ranks = {matrix: set[int]().union(*parts.values()) for matrix, parts in holders.items()}
        rounds: dict[int, _Round] = defaultdict(_Round)
        for number, owner, matrix in _in_rounds(deal(ranks, self._group.size)):
            self._route(rounds[number], owner, matrix, holders[matrix])
        self._rounds = [rounds[number] for number in sorted(rounds)]

    def apply(
        self,
        function: Callable[[list[Any], dict[str, Tensor]], None],
        read: Sequence[str],
        written: Sequence[str],
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """`function` gets the treatments of some matrices of one shape, and a stack of each state
        that is read. It changes those that are written, in place."""
        for state in read:
            if state not in self._views:
                self._views[state] = held_parts(self._store, state, self.matrices_of)
        for each in self._rounds:
            self._play(each, function, read, written, dtype)

    def _play(
        self, plan: _Round, function: Any, read: Sequence[str], written: Sequence[str], dtype: Any
    ) -> None:
        ends = list(accumulate(len(stack) * stack[0].size for stack in plan.stacks))
        like = torch.empty(0, dtype=dtype, device=self.device)
        buffers = {state: like.new_empty(max(ends, default=0)) for state in read}

        def held(routes: list[tuple[int, Part]], states: Sequence[str]) -> Any:
            return [(peer, self._views[s][part]) for peer, part in routes for s in states]

        def owned(routes: list[tuple[int, Part]], states: Sequence[str]) -> Any:
            places = ((peer, self._places[part]) for peer, part in routes)
            return [(peer, buffers[s].as_strided(*place)) for peer, place in places for s in states]

        self._move(held(plan.given, read), owned(plan.gathered, read), plan.has_traffic, like)
        for stack, (start, end) in zip(plan.stacks, pairwise([0, *ends]), strict=True):
            states = {s: x[start:end].view(-1, *stack[0].shape) for s, x in buffers.items()}
            function([self._store.treatments[matrix.name] for matrix in stack], states)
        self._move(owned(plan.returned, written), held(plan.taken, written), plan.has_traffic, like)

    def _route(
        self, plan: _Round, owner: int, matrix: Matrix, holders: Mapping[Part, list[int]]
    ) -> None:
        me = self._group.index
        if owner == me:
            start = sum(len(stack) * stack[0].size for stack in plan.stacks)
            self._places |= {part: _place_of(part, start) for part in holders}
            if not plan.stacks or plan.stacks[-1][0].shape != matrix.shape:
                plan.stacks.append([])
            plan.stacks[-1].append(matrix)
        for part, ranks in holders.items():
            source = owner if owner in ranks else ranks[owner % len(ranks)]
            plan.has_traffic |= ranks != [owner]
            plan.given += [(owner, part)] * (source == me)
            plan.taken += [(owner, part)] * (me in ranks)
            if owner == me:
                plan.gathered.append((source, part))
                plan.returned += [(rank, part) for rank in ranks]

    def _move(self, sources: Any, targets: Any, has_traffic: bool, like: Tensor) -> None:
        """Each is a list of (peer, tensor). Between two ranks, both list them in one order."""
        (own_sources, leaving, sent_rows), (own_targets, landing, received_rows) = (
            self._by_peer(each) for each in (sources, targets)
        )
        _copy(own_targets, own_sources)
        if has_traffic:
            sent, received = like.new_empty(sum(sent_rows)), like.new_empty(sum(received_rows))
            _copy(_cut_like(sent, leaving), leaving)
            self._group.all_to_all(received, sent, received_rows, sent_rows).wait()
            _copy(landing, _cut_like(received, landing))

    def _by_peer(self, routes: Any) -> tuple[list[Tensor], list[Tensor], list[int]]:
        """This rank's own tensors, the others' in order, and the elements for each of those."""
        own, others, rows = [], [], [0] * self._group.size
        for peer, x in sorted(routes, key=lambda route: route[0]):
            if peer == self._group.index:
                own.append(x)
            else:
                others.append(x)
                rows[peer] += x.numel()
        return own, others, rows


def owners_of(store: ParameterStore, sets: Sequence[Sequence[Matrix]]) -> list[MatrixOwners]:
    """For each set of this rank's matrices. Every rank of the job calls it, once."""
    groups = store.groups
    own_sets = []
    for matrices in sets:
        own_sets.append([part.to_plain() for part in held_parts(store, WEIGHT, matrices)])
    reports = groups.host.all_gather_object((groups.pipeline.index, groups.stage.index, own_sets))
    held: list[dict[int, list[Part]]] = [{} for _ in sets]  # for each set, by rank in the stage
    for stage, rank, its_sets in reports:
        if stage == groups.pipeline.index:
            for by_rank, parts in zip(held, its_sets, strict=True):
                by_rank[rank] = [Part.from_plain(part) for part in parts]
    return [
        MatrixOwners(store, matrices, by_rank) for matrices, by_rank in zip(sets, held, strict=True)
    ]


def _in_rounds(owners: Mapping[Matrix, int]) -> Iterator[tuple[int, int, Matrix]]:
    """Rounds are cut by cost, so that the owners of one finish together."""
    costs, sizes, done = (defaultdict[int, int](int) for _ in range(3))
    for matrix, owner in owners.items():
        costs[owner] += matrix.cost
        sizes[owner] += matrix.size
    rounds = math.ceil(max(sizes.values(), default=0) / ROUND_ELEMENTS)
    longest = max(costs.values(), default=1)
    for matrix, owner in owners.items():
        yield done[owner] * rounds // longest, owner, matrix
        done[owner] += matrix.cost


def _place_of(part: Part, start: int) -> tuple[Any, ...]:
    for box in part.matrix.boxes:
        if box.overlap(part.box):
            view = torch.empty(box.shape, device="meta")[part.box.index(box) or ...]
            return view.shape, view.stride(), start + view.storage_offset()
        start += box.size
    raise AssertionError(part)


def _cut_like(flat: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    pieces = flat.split([x.numel() for x in tensors]) if tensors else []
    return [piece.view(x.shape) for piece, x in zip(pieces, tensors, strict=True)]


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        foreach_copy_(targets, sources)
