"""New weights. Each follows from the seed and its name, so that every layout starts alike."""

import hashlib
from typing import Any

import torch
from torch import Tensor, nn

from megatron_lite.model.gpt import NO_LAYERS, GPTModel
from megatron_lite.parallel.groups import Groups
from megatron_lite.parallel.parameters import Piece, WeightSource, checksum


class SeedWeights(WeightSource):
    def __init__(self, model: GPTModel, seed: int) -> None:
        self._model, self._seed = model, seed
        self._maker = GPTModel(model.architecture, model.options, Groups(), NO_LAYERS, model.recipe)
        self._layer: tuple[int, nn.Module] | None = None

    def whole(self, piece: Piece, expert: int | None) -> Tensor:
        prefix, _, rest = piece.name.partition(".")
        tensor: Any
        if self._model.recipe.changes_model and prefix in ("blocks", "final_norm"):
            number = str(self._model.architecture.num_blocks)
            if prefix == "blocks":
                number, _, rest = rest.partition(".")
            owner, _, leaf = rest.rpartition(".")
            tensor = getattr(self.layer(int(number)).get_submodule(owner), leaf)
            # A recipe's constructor has the last word.
            if getattr(tensor, "drawn", None) != checksum(tensor):
                return tensor.data if expert is None else tensor.data[expert]
        elif piece.name.endswith(".expert_bias"):
            return torch.zeros(piece.global_shape)
        else:
            tensor = self._model.get_parameter(piece.name)
        name = piece.name if expert is None else f"{piece.name} {expert}"
        generator = torch.Generator().manual_seed(self._seed_of(name))
        mean, std = tensor.spec.distribution
        return torch.normal(mean, std, piece.global_shape[piece.is_stacked :], generator=generator)

    def layer(self, number: int) -> nn.Module:
        """One layer as a single process would make it, with the values of its constructor."""
        if not self._layer or self._layer[0] != number:
            self._layer = None
            with torch.random.fork_rng(devices=[]), torch.device("cpu"):
                torch.default_generator.manual_seed(self._seed_of(f"layer {number}"))
                self._layer = number, self._maker.make_layer(number)
        return self._layer[1]

    def _seed_of(self, name: str) -> int:
        return int.from_bytes(
            hashlib.sha256(f"{self._seed} {name}".encode()).digest()[:8], "little"
        )
