"""Loading a model's weights into a model with a larger vocabulary."""

from collections.abc import Collection

import torch
from torch import Tensor

from megatron_lite.parallel.pieces import Piece, WeightSource


class Grown(WeightSource):
    """Another source's weights, with rows for new tokens added to the `tables` of these names.

    Each new row is the mean of the old ones, which leaves the old tokens' probabilities much alike.
    """

    def __init__(self, source: WeightSource, tables: Collection[str], old_rows: int) -> None:
        self.names = source.names
        self._source = source
        self._tables = tables
        self._old_rows = old_rows

    def fill(self, piece: Piece) -> None:
        if piece.name in self._tables:
            super().fill(piece)  # from `unsharded`
        else:
            self._source.fill(piece)

    def unsharded(self, piece: Piece, expert: int | None) -> Tensor:
        """Build a table at its new size: the source's rows, and then their mean in each new row."""
        table = torch.empty(piece.global_shape)
        old = table[: self._old_rows]
        self._source.fill(Piece.unsharded(piece.name, old))
        table[self._old_rows :] = old.mean(0, dtype=torch.float64)
        return table
