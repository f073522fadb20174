"""Gated DeltaNet: linear attention whose state decays, and in which a key's value is overwritten.

Yang et al., "Gated Delta Networks" (2024), https://arxiv.org/abs/2412.06464
Grazzi et al., "Unlocking State-Tracking in Linear RNNs Through Negative Eigenvalues" (2024),
https://arxiv.org/abs/2411.12537
"""

import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.config.model import GatedDeltaNetSpec
from megatron_lite.kernels.recurrent import gated_delta_rule
from megatron_lite.messages import UserError
from megatron_lite.model.context import ForwardContext
from megatron_lite.model.convolution import ShortConvolution
from megatron_lite.model.decay import Decay
from megatron_lite.model.layer import LayerConfig
from megatron_lite.model.norm import Norm
from megatron_lite.parallel.tensor.layers import ColumnParallelLinear, RowParallelLinear

L2_EPSILON = 1e-6


class GatedDeltaNet(nn.Module):
    """A Gated DeltaNet token mixer. Each tensor rank computes its own heads."""

    takes_context = True

    def __init__(self, layer: LayerConfig) -> None:
        super().__init__()
        spec = layer.spec.mixer
        if not isinstance(spec, GatedDeltaNetSpec):
            raise UserError(f"layer {layer.number} has no Gated DeltaNet; use usual_attention")
        hidden = layer.model.hidden_size
        ranks = layer.groups.tensor_size
        key_width = spec.key_heads * spec.key_size
        value_width = spec.heads * spec.value_size
        qkv_widths = [key_width, key_width, value_width]
        other_widths = [value_width, spec.heads, spec.heads]  # the gate, beta and the time step

        self.key_size = spec.key_size
        self.value_size = spec.value_size
        self.largest_beta = 2.0 if spec.negative_eigenvalues else 1.0
        self.qkv_widths = [width // ranks for width in qkv_widths]
        self.input_widths = [sum(self.qkv_widths), *(width // ranks for width in other_widths)]
        self.input = ColumnParallelLinear(
            hidden, qkv_widths + other_widths, layer.groups, bias=False, std=layer.init_std
        )
        self.convolution = ShortConvolution(layer, qkv_widths, spec.convolution_size, bias=False)
        self.decay = Decay(layer, spec.heads, draws_steps=False)
        self.output_norm = Norm(layer, of_heads=True, width=spec.value_size, spec=spec.output_norm)
        self.output = RowParallelLinear(
            value_width, hidden, layer.groups, bias=False, std=layer.output_init_std
        )

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        qkv, gate, beta, step = self.input(x).split(self.input_widths, 2)
        q, k, v = F.silu(self.convolution(qkv, context)).split(self.qkv_widths, 2)
        q = _unit_heads(q, self.key_size) * self.key_size**-0.5  # [s, b, key heads, key size]
        k = _unit_heads(k, self.key_size)
        v = v.unflatten(2, (-1, self.value_size))  # [s, b, heads, value size]
        beta = self.largest_beta * beta.float().sigmoid()
        log_decay = self.decay(self.decay.time_step(step))

        dtype = gate.dtype
        y = context.scan(gated_delta_rule, q.to(dtype), k.to(dtype), v.to(dtype), log_decay, beta)
        y = self.output_norm(y).flatten(2) * F.silu(gate)
        return self.output(y.contiguous())


def _unit_heads(x: Tensor, size: int) -> Tensor:
    """Cut x [s, b, features] into heads of this size, and scale each to a length of 1."""
    heads = x.unflatten(2, (-1, size))
    return heads * (heads.square().sum(3, keepdim=True) + L2_EPSILON).rsqrt()
