"""A model's weights with its adapters merged into their linear layers, for an export."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from megatron_lite.config.model import ModelSpec
from megatron_lite.config.model_options import ModelOptions
from megatron_lite.messages import UserError
from megatron_lite.model.gpt import GPTModel
from megatron_lite.model.recipe import Recipe
from megatron_lite.model.seed import SeedWeights
from megatron_lite.parallel.groups import Groups
from megatron_lite.parallel.parameters import move_into, tensors_of
from megatron_lite.parallel.pieces import Piece, WeightSource
from megatron_lite.parallel.tensor.layers import LinearLayer

PROBED_TOKENS = 8
TOLERANCE = 1e-4  # between an adapter's output and that of its merged weight, relative to the norm


class Merged(WeightSource):
    """The weights of a model whose `recipe` has adapters, as those of the usual model.

    `seed` is the run's, for any buffers of an adapter that are not saved.
    """

    def __init__(self, source: WeightSource, spec: ModelSpec, recipe: Recipe, seed: int) -> None:
        self.names = source.names
        self._source = source
        self._recipe = recipe
        model = GPTModel(spec, ModelOptions(), Groups(), recipe=recipe).eval()
        self._drawn = SeedWeights(model, seed)
        self._linears = {  # those with an adapter, by the name of their weight
            f"{name}.weight": module
            for name, module in model.named_modules()
            if isinstance(module, LinearLayer) and module.adapter is not None
        }
        differing = _of_adapters(model.state_dict()) ^ _of_adapters(source.names)
        if differing:
            raise UserError(
                f"the recipe {recipe.title} and the checkpoint differ in {min(differing)}; give "
                "the recipe as it was"
            )

    def fill(self, piece: Piece) -> None:
        if piece.name in self._linears:
            super().fill(piece)  # from `unsharded`
        else:
            self._source.fill(piece)

    def reading_ahead(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        return self._source.reading_ahead(pieces)

    @torch.no_grad()
    def unsharded(self, piece: Piece, expert: int | None) -> Tensor:
        """Merge one adapter, and refuse the result unless it computes what the adapter does."""
        prefix = piece.name.removesuffix(".weight")
        linear = self._linears[piece.name]
        adapter = self._loaded(linear.get_submodule("adapter"), f"{prefix}.adapter")
        weight = self._read(piece.name, linear.weight)
        bias = 0.0 if linear.bias is None else self._read(f"{prefix}.bias", linear.bias)
        if not hasattr(adapter, "merged"):
            raise UserError(f"the adapter of {prefix} has no method merged(weight); give it one")

        x = torch.randn(PROBED_TOKENS, 1, linear.inputs, generator=torch.Generator().manual_seed(0))
        with self._recipe.taking_blame():
            expected = adapter(x, x @ weight.T + bias)
            merged: Tensor = adapter.merged(weight)  # type: ignore[operator]
            error = (x @ merged.T + bias - expected).norm()
        if error > TOLERANCE * expected.norm():
            raise UserError(
                f"merged(weight) of the adapter of {prefix} gives other outputs than its forward; "
                "make them agree. An adapter that is not linear in x cannot be exported"
            )
        return merged

    def _loaded(self, adapter: nn.Module, prefix: str) -> nn.Module:
        """Give an adapter that is on the meta device its values."""
        for name, tensor in tensors_of(adapter).items():
            if tensor.is_meta:
                move_into(tensor, self._read(f"{prefix}.{name}", tensor))
        return adapter

    def _read(self, name: str, like: Tensor) -> Tensor:
        values = torch.empty(like.shape, dtype=like.dtype)
        source = self._source if name in self.names else self._drawn
        source.fill(Piece.unsharded(name, values))
        return values


def _of_adapters(names: Iterable[str]) -> set[str]:
    return {name for name in names if ".adapter." in name}
