"""Loading some of a model's layers into another model, as a student takes its teacher's."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from megatron_lite.parallel.pieces import Piece, WeightSource
from megatron_lite.parallel.specs import Box


class Excerpt(WeightSource):
    """Another source's weights, with only these `layers` of its blocks, numbered again from 0.

    Its `tables` have `rows` rows. They also fill a table of another size: one with fewer rows gets
    the first, and one with more gets zeros in the rest.
    """

    def __init__(
        self, source: WeightSource, layers: Sequence[int], tables: Collection[str], rows: int
    ) -> None:
        self._source = source
        self._tables = tables
        self._rows = rows
        # Each tensor's name in the source, by its name here.
        self.names = {name: name for name in source.names if not name.startswith("blocks.")}
        for number, layer in enumerate(layers):
            prefix = f"blocks.{layer}."
            for name in source.names:
                if name.startswith(prefix):
                    self.names[f"blocks.{number}.{name.removeprefix(prefix)}"] = name

    def fill(self, piece: Piece) -> None:
        stored = replace(piece, name=self.names[piece.name])
        if stored.name not in self._tables:
            self._source.fill(stored)
            return
        shape = (self._rows, *piece.global_shape[1:])
        piece.tensor.zero_()
        overlap = piece.box.overlap(Box.unsharded(shape))
        if overlap:
            part = piece.tensor[overlap.index(piece.box)]
            self._source.fill(replace(stored, global_shape=shape, box=overlap, tensor=part))
