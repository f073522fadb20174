"""Parameter specs: which boxes of a global tensor a rank holds, and who else holds or adds to them.

Initialisation, the gradient norm, the extra reductions, checkpoints and imports all follow from
these, so none of them knows the layout.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple


@dataclass(frozen=True)
class Box:
    """A rectangular region of a global tensor, in any number of dimensions."""

    start: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def unsharded(cls, shape: Sequence[int]) -> "Box":
        """Make the box that covers all of a tensor of this shape."""
        return cls((0,) * len(shape), tuple(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def overlap(self, other: "Box") -> "Box | None":
        """Return the intersection of two boxes, or None if it is empty."""
        start = tuple(map(max, self.start, other.start))
        stop = map(min, self._stop, other._stop)
        shape = tuple(high - low for low, high in zip(start, stop, strict=True))
        if any(size <= 0 for size in shape):
            return None
        return Box(start, shape)

    def index(self, within: "Box | None" = None) -> tuple[slice, ...]:
        """Return the slices that select this box in the global tensor, or in that of `within`."""
        origin = within.start if within else (0,) * len(self.start)
        bounds = zip(self.start, self._stop, origin, strict=True)
        return tuple(slice(low - zero, high - zero) for low, high, zero in bounds)

    def cut(self, first: int, stop: int) -> Iterator["Box"]:
        """Yield the boxes that cover this one's elements `first` to `stop`, in row-major order.

        A matrix gives at most three: the end of a row, full rows, and the start of a row.
        """
        if stop - first == self.size:
            yield self
            return
        one_row = Box(self.start[1:], self.shape[1:])
        while first < stop:
            row, column = divmod(first, one_row.size)
            top = self.start[0] + row
            full_rows = (stop - first) // one_row.size
            if column == 0 and full_rows > 0:
                yield Box((top, *one_row.start), (full_rows, *one_row.shape))
                first += full_rows * one_row.size
            else:
                count = min(one_row.size - column, stop - first)
                for part in one_row.cut(column, column + count):
                    yield Box((top, *part.start), (1, *part.shape))
                first += count

    @property
    def _stop(self) -> tuple[int, ...]:
        return tuple(low + size for low, size in zip(self.start, self.shape, strict=True))


class BoxIndex:
    """Some boxes of one tensor, sorted by their first rows so that a search need not try them all.

    A layer's experts are one tensor, which can have thousands of boxes.
    """

    def __init__(self, boxes: Sequence[Box]) -> None:
        self._boxes = boxes
        rows = [_row_range(box) for box in boxes]
        self._order = sorted(range(len(boxes)), key=lambda number: rows[number].start)
        self._starts = [rows[number].start for number in self._order]
        self._furthest_stops = list(accumulate((rows[number].stop for number in self._order), max))

    def overlaps(self, wanted: Box) -> Iterator[tuple[int, Box]]:
        """Yield the number of each box that overlaps `wanted`, in order, with the intersection."""
        rows = _row_range(wanted)
        first = bisect_right(self._furthest_stops, rows.start)
        stop = bisect_left(self._starts, rows.stop)
        for number in sorted(self._order[first:stop]):
            overlap = self._boxes[number].overlap(wanted)
            if overlap is not None:
                yield number, overlap


class Matrix(NamedTuple):
    """A unit that a rule such as Muon updates unsharded: boxes of a parameter, stacked by rows."""

    name: str
    boxes: tuple[Box, ...]
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def cost(self) -> int:
        """The relative cost of its Newton-Schulz iteration, to balance Muon's work over ranks."""
        side = min(self.shape, default=1)
        return side * (2 * self.size + side**2)


@dataclass(frozen=True)
class ParameterSpec:
    """How a parameter is sharded: the boxes of it on this rank, and the groups that hold the rest.

    An axis is named by its attribute of `Groups`. ZeRO's sharding comes on top, in the store.
    """

    global_shape: tuple[int, ...]
    local_shape: tuple[int, ...]
    boxes: tuple[Box, ...]  # back to back in the local tensor; any rows after them are padding
    replicated_over: tuple[str, ...] = ()  # axes whose ranks hold the same boxes
    summed_over: tuple[str, ...] = ()  # those of them whose ranks each compute part of the gradient
    trained_over: str = "replicas"  # its data-parallel axis: the same boxes, and other samples
    split_over: str = "tensor"  # the axis whose ranks hold all of it between them
    sections: tuple[int, ...] = ()  # the rows of each matrix fused in it, such as Q, K and V
    distribution: tuple[float, float] = (0.0, 0.0)  # the mean and deviation of initial values
    keeps_fp32: bool = False  # the model computes with it in fp32, whatever the run's type
    skips_muon: bool = False  # AdamW trains it where Muon trains the other matrices
    role: str = ""  # such as "matrix", "vector" or "embedding"; see `name_parameters`
    name: str = ""

    @property
    def is_stacked(self) -> bool:
        """Whether its first dimension counts experts."""
        return self.split_over == "experts"

    def matrices(self, *, by_section: bool = True, by_shard: bool = False) -> list[Matrix]:
        """Return the matrices inside this parameter of which this rank holds a part.

        Each expert is a matrix of its own. With `by_section` so is each fused section, and with
        `by_shard` a matrix is only this tensor rank's shard.
        """
        matrices = []
        own_boxes = BoxIndex(self.boxes)
        for region in self._matrix_regions(by_section):
            boxes: tuple[Box, ...] = (region,)
            if by_shard:
                boxes = tuple(overlap for _, overlap in own_boxes.overlaps(region))
            matrices.append(Matrix(self.name, boxes, self._shape_stacked_by_rows(boxes)))
        return matrices

    def pieces(self, first: int, stop: int) -> Iterator[tuple[int, Box]]:
        """Yield the boxes that make up local elements `first` to `stop`, each after its offset."""
        offset = 0
        for box in self.boxes:
            low = max(first, offset)
            high = min(stop, offset + box.size)
            if low < high:
                for piece in box.cut(low - offset, high - offset):
                    yield low, piece
                    low += piece.size
            offset += box.size

    def _matrix_regions(self, by_section: bool) -> list[Box]:
        """Return the global box of each local expert, of each section, or else of the tensor."""
        rest = self.global_shape[1:]
        if self.is_stacked:
            first = self.boxes[0].start[0]
            return [_rows(expert, 1, rest) for expert in range(first, first + self.local_shape[0])]
        if not (by_section and self.sections):
            return [Box.unsharded(self.global_shape)]
        regions = []
        top = 0
        for rows in self.sections:
            regions.append(_rows(top, rows, rest))
            top += rows
        return regions

    def _shape_stacked_by_rows(self, boxes: Sequence[Box]) -> tuple[int, ...]:
        """Return the shape of these boxes one above the other, with no dimension of experts."""
        if not boxes:  # this rank holds only padding
            return (0,)
        shapes = [box.shape[1:] if self.is_stacked else box.shape for box in boxes]
        if shapes[0] == ():  # a scalar
            return ()
        return (sum(shape[0] for shape in shapes), *shapes[0][1:])


def replicated(shape: tuple[int, ...], *, summed: bool) -> ParameterSpec:
    """Return the spec of a parameter that every tensor rank holds unsharded, such as a norm's.

    It is `summed` if each rank computes only a term of its gradient, as with sequence parallelism.
    """
    return ParameterSpec(
        global_shape=shape,
        local_shape=shape,
        boxes=(Box.unsharded(shape),),
        replicated_over=("tensor",),
        summed_over=("tensor",) if summed else (),
    )


def split_rows(
    sections: Sequence[int], rest: tuple[int, ...], rank: int, ranks: int
) -> ParameterSpec:
    """Return the spec of a parameter whose rows are split over ranks, as a column-parallel layer's.

    Each section of rows is split on its own; a fused QKV matrix has three. `rest` is the shape of
    a row.
    """
    boxes = []
    top = 0
    for rows in sections:
        boxes.append(_rows(top + rank * rows // ranks, rows // ranks, rest))
        top += rows
    return ParameterSpec(
        global_shape=(top, *rest),
        local_shape=(top // ranks, *rest),
        boxes=tuple(boxes),
        sections=tuple(sections),
    )


def split_columns(rows: int, columns: int, rank: int, ranks: int) -> ParameterSpec:
    """Return the spec of a matrix whose columns are split over ranks, as a row-parallel layer's."""
    box = Box((0, rank * columns // ranks), (rows, columns // ranks))
    return ParameterSpec(global_shape=(rows, columns), local_shape=box.shape, boxes=(box,))


def stacked(one: ParameterSpec, experts: int, rank: int, ranks: int) -> ParameterSpec:
    """Return the spec of a layer's experts as one tensor, where each expert is split like `one`.

    Each of the `ranks` expert-parallel ranks holds consecutive experts.
    """
    count = experts // ranks
    # Boxes lie back to back in memory, so one can span experts only if each expert has just one.
    experts_per_box = count if len(one.boxes) == 1 else 1
    boxes = tuple(
        Box((first, *box.start), (experts_per_box, *box.shape))
        for first in range(rank * count, (rank + 1) * count, experts_per_box)
        for box in one.boxes
    )
    return ParameterSpec(
        global_shape=(experts, *one.global_shape),
        local_shape=(count, *one.local_shape),
        boxes=boxes,
        trained_over="expert_replicas",
        split_over="experts",
        role="matrix" if len(one.global_shape) > 1 else "vector",
    )


def split_vocabulary(
    tokens: int, width: int, multiple: int, rank: int, ranks: int
) -> ParameterSpec:
    """Return the spec of a vocabulary-parallel table, whose local rows are padded to `multiple`.

    The last ranks may hold only padding.
    """
    rows = math.ceil(tokens / (multiple * ranks)) * multiple
    real_rows = min(rows, max(0, tokens - rank * rows))
    box = _rows(rank * rows, real_rows, (width,))
    return ParameterSpec(global_shape=(tokens, width), local_shape=(rows, width), boxes=(box,))


def _row_range(box: Box) -> range:
    """Return the indices of a box in its first dimension. A scalar counts as one row."""
    if not box.shape:
        return range(1)
    return range(box.start[0], box.start[0] + box.shape[0])


def _rows(top: int, count: int, rest: tuple[int, ...]) -> Box:
    """Return the box of `count` full rows of shape `rest`, from row `top` on."""
    corner = (0,) * len(rest)
    return Box((top, *corner), (count, *rest))
