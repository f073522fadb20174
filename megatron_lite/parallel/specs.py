"""Parameter specs: which boxes of a global tensor a rank holds, and who else holds or adds to them.

Initialisation, the gradient norm, the extra reductions, checkpoints and imports all follow from
these, so none of them knows the layout.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple


@dataclass(frozen=True)
class Box:
    start: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def overlap(self, other: "Box") -> "Box | None":
        start = tuple(map(max, self.start, other.start))
        stop = map(min, self._stop, other._stop)
        shape = tuple(high - low for low, high in zip(start, stop, strict=True))
        return Box(start, shape) if all(size > 0 for size in shape) else None

    def index(self, within: "Box | None" = None) -> tuple[slice, ...]:
        """Picks this box out of the tensor that holds `within`, or out of the global one."""
        origin = within.start if within else (0,) * len(self.start)
        bounds = zip(self.start, self._stop, origin, strict=True)
        return tuple(slice(low - zero, high - zero) for low, high, zero in bounds)

    def cut(self, first: int, stop: int) -> Iterator["Box"]:
        """Elements `first` to `stop` in row order, as boxes: a matrix gives at most three."""
        if stop - first == self.size:
            yield self
            return
        one_row = Box(self.start[1:], self.shape[1:])
        while first < stop:
            row, column = divmod(first, one_row.size)
            rows, top = 0 if column else (stop - first) // one_row.size, self.start[0] + row
            count = rows * one_row.size or min(one_row.size - column, stop - first)
            for part in one_row.cut(column, column + min(count, one_row.size)):
                yield Box((top, *part.start), (rows or 1, *part.shape))
            first += count

    @property
    def _stop(self) -> tuple[int, ...]:
        return tuple(map(sum, zip(self.start, self.shape, strict=True)))


class Matrix(NamedTuple):
    """What a rule steps as a whole: boxes of one global tensor, stacked by rows."""

    name: str
    boxes: tuple[Box, ...]
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def cost(self) -> int:
        """In proportion to the arithmetic that makes it orthogonal."""
        side = min(self.shape, default=1)
        return side * (2 * self.size + side**2)


@dataclass(frozen=True)
class ParameterSpec:
    global_shape: tuple[int, ...]
    local_shape: tuple[int, ...]
    boxes: tuple[Box, ...]  # back to back in the local tensor; any rows after them are padding
    replicated_over: tuple[str, ...] = ()  # axes whose ranks hold the same boxes
    summed_over: tuple[str, ...] = ()  # those of them whose ranks each compute part of the gradient
    trained_over: str = "replicas"  # the axis whose ranks hold it alike, and see other samples
    split_over: str = "tensor"  # the axis whose ranks hold all of it between them
    sections: tuple[int, ...] = ()  # the rows of each matrix inside it, as of Q, K and V
    distribution: tuple[float, float] = (0.0, 0.0)  # the mean and deviation of new values
    role: str = ""  # set with the name, once the whole model is built
    name: str = ""

    @property
    def is_stacked(self) -> bool:
        """Whether its first dimension counts experts."""
        return self.split_over == "experts"

    def matrices(self, *, by_section: bool = True, by_shard: bool = False) -> list[Matrix]:
        """Those that this rank has a part of. Each expert is one, and so may each section or each
        tensor rank's shard be."""
        shape = self.global_shape
        wholes, zeros = [Box.whole(shape)], (0,) * (len(shape) - 1)
        if self.is_stacked:
            experts = range(first := self.boxes[0].start[0], first + self.local_shape[0])
            wholes = [Box((expert, *zeros), (1, *shape[1:])) for expert in experts]
        elif by_section and self.sections:
            ends = pairwise([0, *accumulate(self.sections)])
            wholes = [Box((top, *zeros), (end - top, *shape[1:])) for top, end in ends]
        found = []
        for whole in wholes:
            boxes = tuple(filter(None, map(whole.overlap, self.boxes))) if by_shard else (whole,)
            shapes = [box.shape[self.is_stacked :] for box in boxes] or [(0,)]
            rows = [sum(each[0] for each in shapes)] if shapes[0] else []
            found.append(Matrix(self.name, boxes, (*rows, *shapes[0][1:])))
        return found

    def pieces(self, first: int, stop: int) -> Iterator[tuple[int, Box]]:
        """The boxes that make up local elements `first` to `stop`, each with its flat offset."""
        offset = 0
        for box in self.boxes:
            low, high = max(first, offset), min(stop, offset + box.size)
            if low < high:
                for piece in box.cut(low - offset, high - offset):
                    yield low, piece
                    low += piece.size
            offset += box.size


def replicated(shape: tuple[int, ...], *, summed: bool) -> ParameterSpec:
    """The whole tensor on each tensor rank."""
    return ParameterSpec(shape, shape, (Box.whole(shape),), ("tensor",), ("tensor",) * summed)


def split_rows(
    sections: Sequence[int], rest: tuple[int, ...], rank: int, ranks: int
) -> ParameterSpec:
    """A slice of each section of rows; a fused QKV matrix has three sections."""
    boxes, top = [], 0
    for rows in sections:
        boxes.append(Box((top + rank * rows // ranks, *(0,) * len(rest)), (rows // ranks, *rest)))
        top += rows
    return ParameterSpec((top, *rest), (top // ranks, *rest), tuple(boxes), sections=(*sections,))


def split_columns(rows: int, columns: int, rank: int, ranks: int) -> ParameterSpec:
    box = Box((0, rank * columns // ranks), (rows, columns // ranks))
    return ParameterSpec((rows, columns), box.shape, (box,))


def stacked(one: ParameterSpec, experts: int, rank: int, ranks: int) -> ParameterSpec:
    """A run of consecutive experts, each of them split like `one`."""
    count = experts // ranks
    step = count if len(one.boxes) == 1 else 1
    boxes = tuple(
        Box((first, *box.start), (step, *box.shape))
        for first in range(rank * count, (rank + 1) * count, step)
        for box in one.boxes
    )
    return ParameterSpec(
        (experts, *one.global_shape), (count, *one.local_shape), boxes,
        trained_over="expert_replicas", split_over="experts",
        role="matrix" if len(one.global_shape) > 1 else "vector",
    )  # fmt: skip


def split_vocabulary(
    tokens: int, width: int, multiple: int, rank: int, ranks: int
) -> ParameterSpec:
    """Rows padded to `multiple` on each rank. The last ranks may hold only padding."""
    rows = math.ceil(tokens / (multiple * ranks)) * multiple
    real = min(rows, max(0, tokens - rank * rows))
    return ParameterSpec((tokens, width), (rows, width), (Box((rank * rows, 0), (real, width)),))
