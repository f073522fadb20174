"""LoRA: the model is frozen, and each chosen linear layer learns a product of two thin matrices.

Hu et al., "LoRA: Low-Rank Adaptation of Large Language Models" (2021),
https://arxiv.org/abs/2106.09685
"""

from fnmatch import fnmatchcase

from torch import Tensor, nn

from megatron_lite.api import LayerConfig, ParameterGroup, Recipe

TARGETS = ["attention.*"]  # globs on the names within a block; "*" takes every linear layer
RANK = 8
ALPHA = 16


class LoRA(nn.Module):
    def __init__(self, layer: LayerConfig, linear: nn.Module) -> None:
        super().__init__()
        # The second starts at zero, so that training starts from the model as it is.
        self.down, self.up = layer.factors(linear, RANK, std=linear.inputs**-0.5)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return y + self.up(self.down(x) * (ALPHA / RANK))

    def merged(self, weight: Tensor) -> Tensor:
        return weight + self.up.weight @ self.down.weight * (ALPHA / RANK)


def adapt(layer: LayerConfig, name: str, linear: nn.Module) -> nn.Module | None:
    if any(fnmatchcase(name, glob) for glob in TARGETS):
        return LoRA(layer, linear)
    return None


all_but_adapters = ParameterGroup(excluding=["*.adapter.*"], frozen=True)
recipe = Recipe(adapter=adapt, parameter_groups=[all_but_adapters])
