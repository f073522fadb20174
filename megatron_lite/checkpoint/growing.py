"""The weights of a model, for one with a larger vocabulary."""

import torch
from torch import Tensor

from megatron_lite.parallel.parameters import TABLES
from megatron_lite.parallel.pieces import Piece, WeightSource


class Grown(WeightSource):
    """A new row at the mean of the others leaves their probabilities much alike."""

    def __init__(self, source: WeightSource, rows: int) -> None:
        self._source, self._rows, self.names = source, rows, source.names

    def fill(self, piece: Piece) -> None:
        if piece.name in TABLES:
            return super().fill(piece)
        self._source.fill(piece)

    def unsharded(self, piece: Piece, expert: int | None) -> Tensor:
        table = torch.empty(piece.global_shape)
        self._source.fill(Piece.unsharded(piece.name, table[: self._rows]))
        table[self._rows :] = table[: self._rows].mean(0, dtype=torch.float64)
        return table
