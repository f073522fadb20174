"""Hyper-connections: several residual streams, which each branch reads, mixes and writes.

Zhu et al., "Hyper-Connections" (2024), https://arxiv.org/abs/2409.19606, in its static form.
"""

import torch
from torch import nn

from megatron_lite.api import Block, Recipe

STREAMS = 4


class Connection(nn.Module):
    """Takes the place of one residual connection, x + branch(x)."""

    def __init__(self, number):
        super().__init__()
        self.read = nn.Parameter(torch.eye(STREAMS)[number % STREAMS])
        self.write = nn.Parameter(torch.ones(STREAMS))
        self.mix = nn.Parameter(torch.eye(STREAMS).flatten())  # a vector has no weight decay

    def forward(self, x, branch):  # [s, b, streams, hidden]
        y = branch(self.read @ x)  # [s, b, hidden]
        mixed = self.mix.view(STREAMS, STREAMS) @ x
        return mixed + self.write.unsqueeze(1) * y.unsqueeze(2)


class HyperBlock(Block):
    def __init__(self, layer):
        super().__init__(layer)
        first = layer.spec.branches * layer.number  # a hybrid's layer may have only one branch
        if self.has_attention:
            self.around_attention = Connection(first)
        if self.has_mlp:
            self.around_mlp = Connection(first + layer.spec.branches - 1)

    def forward(self, x, context):
        if self.has_attention:
            x = self.around_attention(x, lambda x: self.attention_branch(x, context))
        if self.has_mlp:
            x = self.around_mlp(x, lambda x: self.mlp_branch(x, context))
        return x


recipe = Recipe(block=HyperBlock, streams=STREAMS)
