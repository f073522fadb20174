"""New weights. Each tensor follows from the seed and its name, so every layout starts alike."""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from megatron_lite.model.gpt import NO_LAYERS, GPTModel
from megatron_lite.parallel.groups import Groups
from megatron_lite.parallel.parameters import checksum
from megatron_lite.parallel.pieces import Piece, WeightSource


class SeedWeights(WeightSource):
    """Draws each global tensor from the seed, or takes it from a recipe's constructor."""

    def __init__(self, model: GPTModel, seed: int) -> None:
        self._model = model
        self._seed = seed
        self._unsplit = GPTModel(model.spec, model.options, Groups(), NO_LAYERS, model.recipe)
        self._last_layer: dict[int, nn.Module] = {}  # at most one, by its number

    def unsharded(self, piece: Piece, expert: int | None) -> Tensor:
        tensor: Any = self._from_constructor(piece.name)
        if tensor is not None:
            # A constructor has the last word on what it made or changed.
            if getattr(tensor, "drawn", None) != checksum(tensor):
                return tensor.data if expert is None else tensor.data[expert]
        elif piece.name.endswith(".expert_bias"):  # the usual model's only buffer
            return torch.zeros(piece.global_shape)
        else:
            tensor = self._model.get_parameter(piece.name)

        name = piece.name
        shape = piece.global_shape
        if expert is not None:
            name = f"{name} {expert}"
            shape = shape[1:]
        if tensor.init is not None:
            values = torch.zeros(shape)
            with self._seeded(name):
                tensor.init(values)
            return values
        mean, std = tensor.spec.distribution
        generator = torch.Generator().manual_seed(self._seed_of(name))
        return torch.normal(mean, std, shape, generator=generator)

    def layer(self, number: int) -> nn.Module:
        """One layer as a single process would build it, with the values of its constructor."""
        if number not in self._last_layer:
            self._last_layer.clear()
            with self._seeded(f"layer {number}"):
                self._last_layer[number] = self._unsplit.make_layer(number)
        return self._last_layer[number]

    def _from_constructor(self, name: str) -> Tensor | None:
        """The tensor of this name, freshly built, if it is in a layer that a recipe may change."""
        if not self._model.recipe.changes_model:
            return None
        module, _, path = name.partition(".")
        if module == "blocks":
            number, _, path = path.partition(".")
            layer = self.layer(int(number))
        elif module in self._model.numbers_by_name:
            layer = self.layer(self._model.numbers_by_name[module])
        else:
            return None
        owner, _, attribute = path.rpartition(".")
        return getattr(layer.get_submodule(owner), attribute)

    @contextlib.contextmanager
    def _seeded(self, name: str) -> Iterator[None]:
        """Within the context, make tensors on the CPU, and draw them by the seed of this name."""
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(self._seed_of(name))
            yield

    def _seed_of(self, name: str) -> int:
        digest = hashlib.sha256(f"{self._seed} {name}".encode()).digest()
        return int.from_bytes(digest[:8], "little")
