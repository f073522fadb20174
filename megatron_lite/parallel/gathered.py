"""An unsharded copy of a running model's weights, in the first rank's host memory."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from megatron_lite.parallel.groups import Groups
from megatron_lite.parallel.pieces import Piece, WeightSource


class GatheredWeights(WeightSource):
    """The global tensors that the ranks' pieces make up. Only the first rank's holds any.

    Every rank makes one together, from pieces of which no two overlap.
    """

    def __init__(self, pieces: Iterable[Piece], groups: Groups) -> None:
        own = defaultdict(list)
        described = {}
        for piece in pieces:
            own[piece.name].append(piece)
            dtype = str(piece.tensor.dtype).removeprefix("torch.")
            described[piece.name] = [piece.global_shape, dtype]
        everyones = {}
        for of_rank in groups.host.all_gather_object(described):
            everyones.update(of_rank)

        self._tensors: dict[str, Tensor] = {}
        for name, (shape, dtype) in everyones.items():
            tensor = torch.zeros(shape, dtype=getattr(torch, dtype), device=groups.device)
            for piece in own[name]:
                tensor[piece.box.index()] = piece.tensor
            groups.world.all_reduce(tensor).wait()
            if groups.host.index == 0:
                self._tensors[name] = tensor.cpu()
        self.names = set(self._tensors)

    def fill(self, piece: Piece) -> None:
        piece.tensor.copy_(self._tensors[piece.name][piece.box.index()])
