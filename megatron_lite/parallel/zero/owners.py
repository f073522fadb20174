"""Gives each matrix one owner among a stage's ranks, for rules such as Muon that need it unsharded.

Optimizer states stay where the store keeps them. In a step, the parts of a matrix travel to its
owner, which updates it, and the result goes back to every rank that holds a part. This happens in
rounds, which bound the memory.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_lite.config.optimizer import ParameterOptions
from megatron_lite.parallel.collectives import Messages
from megatron_lite.parallel.specs import Box, BoxIndex, Matrix
from megatron_lite.parallel.zero.bucket import WEIGHT
from megatron_lite.parallel.zero.store import ParameterStore
from megatron_lite.torch_internals import foreach_copy_

ROUND_ELEMENTS = 2**25  # for each owner; a larger matrix still travels at once

# Takes the options of some matrices of one shape, and a stack of each state, which it changes.
StackUpdate = Callable[[list[ParameterOptions], dict[str, Tensor]], None]


class Part(NamedTuple):
    """A box of a matrix that some rank holds."""

    matrix: Matrix
    box: Box

    def to_plain(self) -> list[Any]:
        """Convert it to strings, numbers and lists, which ranks can send each other."""
        boxes = [[list(box.start), list(box.shape)] for box in (self.box, *self.matrix.boxes)]
        return [self.matrix.name, list(self.matrix.shape), boxes]

    @classmethod
    def from_plain(cls, plain: list[Any]) -> "Part":
        """Restore the part that `to_plain` converted."""
        name, matrix_shape, boxes = plain
        box, *matrix_boxes = (Box(tuple(start), tuple(shape)) for start, shape in boxes)
        return cls(Matrix(name, tuple(matrix_boxes), tuple(matrix_shape)), box)


class _Transfer(NamedTuple):
    """A part that goes to or comes from a rank of the stage, which may be this one."""

    peer: int
    part: Part


class _Placement(NamedTuple):
    """Where a part lies in its owner's flat buffer, as the arguments of `as_strided`."""

    shape: Sequence[int]
    strides: Sequence[int]
    offset: int


class _SortedByPeer(NamedTuple):
    """One side of an all-to-all: the tensors that stay on this rank, and those that travel."""

    local: list[Tensor]
    remote: list[Tensor]  # in the order of their peers
    splits: list[int]  # the elements of `remote` for each rank


@dataclass
class _Round:
    """This rank's work in one round: the matrices that it owns, and the parts that it moves."""

    stacks: list[list[Matrix]] = field(default_factory=list)  # each has matrices of one shape
    to_owners: list[_Transfer] = field(default_factory=list)
    from_holders: list[_Transfer] = field(default_factory=list)
    to_holders: list[_Transfer] = field(default_factory=list)
    from_owners: list[_Transfer] = field(default_factory=list)
    has_traffic: bool = False  # between any two ranks, so that all must join the all-to-all

    @property
    def size(self) -> int:
        """The elements of all matrices that this rank owns in it."""
        return sum(len(stack) * stack[0].size for stack in self.stacks)


class MatrixOwners:
    """Applies an update to unsharded matrices, each on the one rank that owns it.

    `matrices` are those of which this rank holds a part, and `held` has every stage rank's parts.
    """

    def __init__(
        self, store: ParameterStore, matrices: Sequence[Matrix], held: Mapping[int, Sequence[Part]]
    ) -> None:
        self.device = store.groups.device
        self._store = store
        self._group = store.groups.stage
        self._matrices = matrices
        self._held_views: dict[str, dict[Part, Tensor]] = {}  # by state
        self._placements: dict[Part, _Placement] = {}
        self._rounds = self._plan_rounds(held)

    def apply(
        self,
        function: StackUpdate,
        read: Sequence[str],
        written: Sequence[str],
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """Gather the states `read` on the owners, call `function`, and send back those `written`.

        `function` changes its stacks in place. The states travel, and reach it, in `dtype`.
        """
        for state in read:
            if state not in self._held_views:
                self._held_views[state] = _held_parts(self._store, state, self._matrices)
        for plan in self._rounds:
            self._apply_in_round(plan, function, read, written, dtype)

    def _apply_in_round(
        self,
        plan: _Round,
        function: StackUpdate,
        read: Sequence[str],
        written: Sequence[str],
        dtype: torch.dtype,
    ) -> None:
        """Gather, update and send back the matrices of one round."""
        buffers = {state: torch.empty(plan.size, dtype=dtype, device=self.device) for state in read}

        def in_store(transfers: list[_Transfer], states: Sequence[str]) -> Messages:
            return [
                (peer, self._held_views[state][part])
                for peer, part in transfers
                for state in states
            ]

        def in_buffers(transfers: list[_Transfer], states: Sequence[str]) -> Messages:
            return [
                (peer, buffers[state].as_strided(*self._placements[part]))
                for peer, part in transfers
                for state in states
            ]

        self._move(in_store(plan.to_owners, read), in_buffers(plan.from_holders, read), plan, dtype)
        start = 0
        for stack in plan.stacks:
            stop = start + len(stack) * stack[0].size
            stacked_states = {
                state: buffer[start:stop].view(-1, *stack[0].shape)
                for state, buffer in buffers.items()
            }
            function([self._store.options_by_name[matrix.name] for matrix in stack], stacked_states)
            start = stop
        self._move(
            in_buffers(plan.to_holders, written), in_store(plan.from_owners, written), plan, dtype
        )

    def _plan_rounds(self, held: Mapping[int, Sequence[Part]]) -> list[_Round]:
        """Choose each matrix's owner and round, alike on every rank, and list our transfers."""
        holders: dict[Matrix, dict[Part, list[int]]] = defaultdict(lambda: defaultdict(list))
        ranks_of: dict[Matrix, set[int]] = defaultdict(set)
        for rank, parts in held.items():
            for part in parts:
                holders[part.matrix][part].append(rank)
                ranks_of[part.matrix].add(rank)
        owners = deal(ranks_of, self._group.size)
        rounds: dict[int, _Round] = defaultdict(_Round)
        for matrix, number in _round_numbers(owners):
            self._add_to_round(rounds[number], matrix, owners[matrix], holders[matrix])
        return [rounds[number] for number in sorted(rounds)]

    def _add_to_round(
        self, plan: _Round, matrix: Matrix, owner: int, holders: Mapping[Part, list[int]]
    ) -> None:
        """Add this rank's transfers for one matrix. `holders` has the ranks with each part."""
        this_rank = self._group.index
        if owner == this_rank:
            start = plan.size
            for part in holders:
                self._placements[part] = _placement_of(part, start)
            if not plan.stacks or plan.stacks[-1][0].shape != matrix.shape:
                plan.stacks.append([])
            plan.stacks[-1].append(matrix)

        for part, ranks in holders.items():
            # One holder sends the part, and different owners ask different holders.
            sender = owner if owner in ranks else ranks[owner % len(ranks)]
            if ranks != [owner]:
                plan.has_traffic = True
            if this_rank == sender:
                plan.to_owners.append(_Transfer(owner, part))
            if this_rank in ranks:
                plan.from_owners.append(_Transfer(owner, part))
            if this_rank == owner:
                plan.from_holders.append(_Transfer(sender, part))
                plan.to_holders.extend(_Transfer(rank, part) for rank in ranks)

    def _move(self, sends: Messages, receives: Messages, plan: _Round, dtype: torch.dtype) -> None:
        """Deliver tensors with one all-to-all. Two ranks list their common ones in one order."""
        sources = self._sort_by_peer(sends)
        targets = self._sort_by_peer(receives)
        _copy(targets.local, sources.local)
        if plan.has_traffic:
            sent = torch.empty(sum(sources.splits), dtype=dtype, device=self.device)
            received = torch.empty(sum(targets.splits), dtype=dtype, device=self.device)
            _copy(_split_like(sent, sources.remote), sources.remote)
            self._group.all_to_all(received, sent, targets.splits, sources.splits).wait()
            _copy(targets.remote, _split_like(received, targets.remote))

    def _sort_by_peer(self, messages: Messages) -> _SortedByPeer:
        """Separate the tensors that stay on this rank from the others, and sort those by peer."""
        result = _SortedByPeer(local=[], remote=[], splits=[0] * self._group.size)
        for peer, tensor in sorted(messages, key=lambda message: message[0]):
            if peer == self._group.index:
                result.local.append(tensor)
            else:
                result.remote.append(tensor)
                result.splits[peer] += tensor.numel()
        return result


def owners_of(store: ParameterStore, sets: Sequence[Sequence[Matrix]]) -> list[MatrixOwners]:
    """Make a `MatrixOwners` for each set of this rank's matrices. Every rank must call this."""
    groups = store.groups
    own_parts = [
        [part.to_plain() for part in _held_parts(store, WEIGHT, matrices)] for matrices in sets
    ]
    reports = groups.host.all_gather_object((groups.pipeline.index, groups.stage.index, own_parts))
    held: list[dict[int, list[Part]]] = [{} for _ in sets]  # for each set, by rank in the stage
    for stage, rank, parts_by_set in reports:
        if stage == groups.pipeline.index:
            for by_rank, parts in zip(held, parts_by_set, strict=True):
                by_rank[rank] = [Part.from_plain(part) for part in parts]
    return [
        MatrixOwners(store, matrices, by_rank) for matrices, by_rank in zip(sets, held, strict=True)
    ]


def deal(holders: Mapping[Matrix, set[int]], ranks: int) -> dict[Matrix, int]:
    """Choose each matrix's owner greedily, so that the ranks get about equal costs.

    The costliest goes first. Each goes to the least loaded of the ranks that hold a part of it, or
    to the least loaded of all ranks if that one would get more than the mean.
    """
    mean_load = sum(matrix.cost for matrix in holders) / ranks
    loads = [0] * ranks
    owners = {}
    for matrix in sorted(holders, key=lambda matrix: (-matrix.cost, matrix.shape)):
        owner = min(sorted(holders[matrix]), key=lambda rank: loads[rank])
        if loads[owner] > 0 and loads[owner] + matrix.cost > mean_load:
            owner = min([owner, *range(ranks)], key=lambda rank: loads[rank])  # a tie keeps it
        owners[matrix] = owner
        loads[owner] += matrix.cost
    return owners


def _round_numbers(owners: Mapping[Matrix, int]) -> Iterator[tuple[Matrix, int]]:
    """Yield each matrix and its round. Rounds are cut by cost, so that owners finish together."""
    costs: Counter[int] = Counter()
    sizes: Counter[int] = Counter()
    for matrix, owner in owners.items():
        costs[owner] += matrix.cost
        sizes[owner] += matrix.size
    rounds = math.ceil(max(sizes.values(), default=0) / ROUND_ELEMENTS)
    highest_cost = max(costs.values(), default=1)

    cost_so_far: Counter[int] = Counter()
    for matrix, owner in owners.items():
        yield matrix, cost_so_far[owner] * rounds // highest_cost
        cost_so_far[owner] += matrix.cost


def _held_parts(
    store: ParameterStore, state: str, matrices: Sequence[Matrix]
) -> dict[Part, Tensor]:
    """Return the parts of these matrices that this rank holds, each with a view of its state."""
    views = {}
    for name, of_parameter in groupby(matrices, lambda matrix: matrix.name):
        pieces = list(store.pieces(state, name=name))
        held_boxes = BoxIndex([piece.box for piece in pieces])
        for matrix in of_parameter:
            for box in matrix.boxes:
                for number, overlap in held_boxes.overlaps(box):
                    piece = pieces[number]
                    views[Part(matrix, overlap)] = _select(piece.tensor, piece.box, overlap)
    return views


def _placement_of(part: Part, start: int) -> _Placement:
    """Return where a part lies in a flat buffer that has its matrix from element `start` on."""
    for box in part.matrix.boxes:
        if box.overlap(part.box):
            view = _select(torch.empty(box.shape, device="meta"), box, part.box)
            return _Placement(view.shape, view.stride(), start + int(view.storage_offset()))
        start += box.size
    raise AssertionError(part)


def _select(tensor: Tensor, held: Box, wanted: Box) -> Tensor:
    """Return a view of the box `wanted`, in a tensor that holds the box `held`."""
    if tensor.dim() == 0:
        return tensor
    return tensor[wanted.index(held)]


def _split_like(flat: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    """Cut a flat tensor into consecutive views with the shapes of `tensors`."""
    if not tensors:
        return []
    chunks = flat.split([tensor.numel() for tensor in tensors])
    return [chunk.view(tensor.shape) for chunk, tensor in zip(chunks, tensors, strict=True)]


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        foreach_copy_(targets, sources)
