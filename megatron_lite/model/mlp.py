"""The MLP, split by its inner width over the tensor ranks, and its activations.

Shoeybi et al., "Megatron-LM" (2019), https://arxiv.org/abs/1909.08053, figure 3a
"""

import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.config.model import MLPSpec
from megatron_lite.kernels.compiler import recomputed_on_cpu
from megatron_lite.messages import UserError
from megatron_lite.model.context import ForwardContext
from megatron_lite.model.layer import LayerConfig
from megatron_lite.parallel.tensor.layers import ColumnParallelLinear, RowParallelLinear


class MLP(nn.Module):
    """A projection up, an activation, and a projection down. By default it is the layer's own.

    Each tensor rank has a slice of the inner width, so the activation needs no communication.
    """

    def __init__(self, layer: LayerConfig, *, spec: MLPSpec | None = None) -> None:
        super().__init__()
        if spec is None:
            spec = layer.spec.dense_mlp
        if spec is None:
            raise UserError(f"layer {layer.number} has no MLP; check layer.spec.feed_forward first")
        hidden = layer.model.hidden_size
        self._spec = spec
        self.up = ColumnParallelLinear(
            hidden, up_widths(spec), layer.groups, bias=spec.bias, std=layer.init_std
        )
        self.down = RowParallelLinear(
            spec.width, hidden, layer.groups, bias=spec.bias, std=layer.output_init_std
        )

    def forward(self, x: Tensor, context: ForwardContext | None = None) -> Tensor:
        inner = self.up(x)  # [s, b, width / tensor ranks], twice that with a gate
        inner = recomputed_on_cpu(self.activation, inner)
        return self.down(inner)

    def activation(self, x: Tensor) -> Tensor:
        return activate(x, self._spec)


def up_widths(spec: MLPSpec) -> list[int]:
    """The outputs of the projection up: a gate and values, or values alone."""
    if spec.is_gated:
        return [spec.width, spec.width]
    return [spec.width]


def activate(x: Tensor, spec: MLPSpec) -> Tensor:
    """Apply an MLP's activation. A gated one takes the gate and the values, side by side.

    Shazeer, "GLU Variants Improve Transformer" (2020), https://arxiv.org/abs/2002.05202
    """
    kind = spec.activation
    if kind == "gelu":
        return F.gelu(x, approximate="tanh")
    if kind == "exact_gelu":
        return F.gelu(x)
    if kind == "squared_relu":
        return F.relu(x).square()

    gate, values = x.chunk(2, -1)
    if spec.clamp:
        gate = gate.clamp(max=spec.clamp)
        values = values.clamp(-spec.clamp, spec.clamp)
    if spec.offset:
        values = values + spec.offset
    if kind == "swiglu":
        return F.silu(gate) * values
    if kind == "geglu":
        return F.gelu(gate, approximate="tanh") * values
    if kind == "exact_geglu":
        return F.gelu(gate) * values
    if kind == "quick_geglu":
        return gate * (spec.quick_gelu_alpha * gate).sigmoid() * values
    raise ValueError(f"there is no activation {kind}")
