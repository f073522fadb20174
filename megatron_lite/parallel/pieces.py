"""Pieces of the global model's tensors, and the sources of weights that fill them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from megatron_lite.parallel.specs import Box, ParameterSpec


@dataclass(frozen=True)
class Piece:
    """One box of a global tensor, and the memory on this rank that holds it."""

    name: str
    global_shape: tuple[int, ...]
    box: Box
    tensor: Tensor
    is_stacked: bool = False  # whether its first dimension counts experts

    @classmethod
    def unsharded(cls, name: str, tensor: Tensor) -> "Piece":
        """Make the piece that covers all of an unsharded tensor."""
        return cls(name, tuple(tensor.shape), Box.unsharded(tensor.shape), tensor)


def pieces_of(spec: ParameterSpec, flat: Tensor, first: int = 0) -> Iterator[Piece]:
    """View a flat range of a parameter's local elements as pieces of the global tensor.

    `flat` holds the elements from number `first` on. Padding is in no piece.
    """
    for offset, box in spec.pieces(first, first + len(flat)):
        start = offset - first
        view = flat[start : start + box.size].view(box.shape)
        yield Piece(spec.name, spec.global_shape, box, view, spec.is_stacked)


class WeightSource:
    """A source of weights that can fill any piece: a seed, a checkpoint, another library's files.

    A source that can read a box overrides `fill`. Any other makes unsharded tensors, one at a time.
    """

    names: Any = ()  # of the tensors that it holds: a set, or a dict by name
    _cached_key: tuple[str, int | None] | None = None  # a tensor's name, and the expert if any
    _cached: Tensor | None = None

    def fill(self, piece: Piece) -> None:
        """Write this source's values into the memory of `piece`."""
        index = piece.box.index()
        if not piece.is_stacked:
            piece.tensor.copy_(self._cached_tensor(piece, None)[index])
            return
        for expert, target in enumerate(piece.tensor, start=piece.box.start[0]):
            target.copy_(self._cached_tensor(piece, expert)[index[1:]])

    def reading_ahead(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        """Yield the pieces that are to be filled. A remote source fetches many of them at once."""
        yield from pieces

    def unsharded(self, piece: Piece, expert: int | None) -> Tensor:
        """Return the unsharded tensor that `piece` belongs to, or one expert's slice of it."""
        raise NotImplementedError

    def _cached_tensor(self, piece: Piece, expert: int | None) -> Tensor:
        """Return the unsharded tensor, which is made only once for consecutive pieces of it."""
        key = (piece.name, expert)
        if self._cached is None or self._cached_key != key:
            self._cached = None  # free it first, so that only one exists at a time
            self._cached = self.unsharded(piece, expert)
            self._cached_key = key
        return self._cached
