"""Every second block ends in an adapter of plain PyTorch, with a map for each group."""

import torch
from torch import nn

from megatron_lite.api import Block, Recipe

GROUPS, WIDTH = 4, 8


class AdaptedBlock(Block):
    def __init__(self, layer):
        super().__init__(layer)
        hidden = layer.architecture.hidden_size
        self.register_buffer("signs", torch.randn(hidden).sign())
        self.narrow = nn.Linear(hidden, GROUPS * WIDTH)
        self.widen = nn.Parameter(torch.randn(GROUPS, WIDTH, hidden // GROUPS) * layer.init_std)

    def forward(self, x, context):  # [s, b, hidden]
        x = super().forward(x, context)
        groups = self.narrow(x * self.signs.to(x.dtype)).tanh().unflatten(-1, (GROUPS, WIDTH))
        return x + torch.einsum("sbgw,gwh->sbgh", groups, self.widen).flatten(2)


recipe = Recipe(block=lambda layer: AdaptedBlock(layer) if layer.number % 2 else None)
