"""Hyper-connections: several residual streams, which each branch reads, mixes and writes.

Zhu et al., "Hyper-Connections" (2024), https://arxiv.org/abs/2409.19606, in its static form.
"""

import torch
from torch import nn

from megatron_lite.api import Block, Recipe

STREAMS = 4


class Connection(nn.Module):  # in the place of x + branch(x)
    def __init__(self, number):
        super().__init__()
        self.read = nn.Parameter(torch.eye(STREAMS)[number % STREAMS])
        self.write = nn.Parameter(torch.ones(STREAMS))
        self.mix = nn.Parameter(torch.eye(STREAMS).flatten())  # a vector has no weight decay

    def forward(self, x, branch, context):  # [s, b, streams, hidden]
        y = branch(self.read @ x, context)  # [s, b, hidden]
        mixed = self.mix.view(STREAMS, STREAMS) @ x
        return mixed + self.write.unsqueeze(1) * y.unsqueeze(2)


class HyperBlock(Block):
    def __init__(self, layer):
        super().__init__(layer)
        count = len(self.residual_branches)  # two, or in a hybrid perhaps one
        self.connections = nn.ModuleList(Connection(count * layer.number + n) for n in range(count))

    def forward(self, x, context):
        for connection, branch in zip(self.connections, self.residual_branches, strict=True):
            x = connection(x, branch, context)
        return x


recipe = Recipe(block=HyperBlock, streams=STREAMS)
