"""GEGLU, a gated MLP with GELU, split over the tensor ranks like the usual one.

Shazeer, "GLU Variants Improve Transformer" (2020), https://arxiv.org/abs/2002.05202
"""

import torch.nn.functional as F
from torch import nn

from megatron_lite.api import ColumnParallelLinear, Recipe, RowParallelLinear


class GEGLU(nn.Module):
    def __init__(self, layer):
        super().__init__()
        hidden = layer.architecture.hidden_size
        inner = layer.architecture.ffn_hidden_size
        # Two outputs, so that each rank gets its slice of the gate and its slice of the values.
        self.gate_up = ColumnParallelLinear(
            hidden, [inner, inner], layer.groups, std=layer.init_std
        )
        self.down = RowParallelLinear(inner, hidden, layer.groups, std=layer.output_init_std)

    def forward(self, x):  # [s, b, hidden]
        gate, values = self.gate_up(x).chunk(2, -1)
        return self.down(F.gelu(gate) * values)


recipe = Recipe(mlp=GEGLU)
