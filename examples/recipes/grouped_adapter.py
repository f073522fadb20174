"""Every second block ends in an adapter of plain PyTorch, with a matrix for each group."""

import torch
from torch import nn

from megatron_lite.api import Block, Recipe

GROUPS = 4
WIDTH = 8  # of each group's bottleneck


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


def every_second_block(layer):
    if layer.number % 2 == 1:
        return AdaptedBlock(layer)
    return None  # the usual block


recipe = Recipe(block=every_second_block)
