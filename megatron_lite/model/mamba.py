"""Mamba-2: a state space model, which is linear attention with a decay for each head and token.

Dao and Gu, "Transformers are SSMs" (2024), https://arxiv.org/abs/2405.21060. Section 8.1 has its
tensor parallelism. In the terms of attention, C is the query, B the key, and x the value.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.config.model import Mamba2Spec
from megatron_lite.kernels.recurrent import gated_linear_attention
from megatron_lite.messages import UserError
from megatron_lite.model.context import ForwardContext
from megatron_lite.model.convolution import ShortConvolution
from megatron_lite.model.decay import Decay
from megatron_lite.model.layer import LayerConfig
from megatron_lite.parallel.tensor.layers import ColumnParallelLinear, RowParallelLinear


class Mamba2(nn.Module):
    """A Mamba-2 token mixer. Each tensor rank computes its own groups of heads."""

    takes_context = True

    def __init__(self, layer: LayerConfig) -> None:
        super().__init__()
        spec = layer.spec.mixer
        if not isinstance(spec, Mamba2Spec):
            raise UserError(f"layer {layer.number} has no Mamba-2; use usual_attention")
        hidden = layer.model.hidden_size
        ranks = layer.groups.tensor_size
        width = spec.heads * spec.head_size
        state_width = spec.groups * spec.state_size
        xbc_widths = [width, state_width, state_width]

        self.head_size = spec.head_size
        self.state_size = spec.state_size
        self.min_time_step = spec.min_time_step
        self.max_time_step = spec.max_time_step
        self.xbc_widths = [each // ranks for each in xbc_widths]
        self.input_widths = [width // ranks, sum(self.xbc_widths), spec.heads // ranks]
        self.input = ColumnParallelLinear(
            hidden,
            [width, *xbc_widths, spec.heads],  # the gate; x, B and C; the time step
            layer.groups,
            bias=spec.bias,
            std=layer.init_std,
        )
        self.input.weight.spec = replace(self.input.weight.spec, skips_muon=True)  # as in Megatron
        self.convolution = ShortConvolution(
            layer, xbc_widths, spec.convolution_size, bias=spec.convolution_bias
        )
        self.decay = Decay(layer, spec.heads, draws_steps=True)
        self.D = layer.parameter(spec.heads, mean=1.0, split=True, fp32=True)  # weighs a skip
        self.output_norm = GroupedRMSNorm(layer, spec)
        self.output = RowParallelLinear(
            width, hidden, layer.groups, bias=spec.bias, std=layer.output_init_std
        )

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        gate, xbc, step = self.input(x).split(self.input_widths, 2)
        dtype = gate.dtype
        x, b, c = F.silu(self.convolution(xbc, context)).split(self.xbc_widths, 2)
        x = x.unflatten(2, (-1, self.head_size))  # [s, b, heads, head size]
        b = b.unflatten(2, (-1, self.state_size)).to(dtype)  # [s, b, groups, state size]
        c = c.unflatten(2, (-1, self.state_size)).to(dtype)
        step = self.decay.time_step(step)
        if self.min_time_step or self.max_time_step:
            step = step.clamp(self.min_time_step, self.max_time_step)

        written = (step.unsqueeze(3) * x).to(dtype)
        y = context.scan(gated_linear_attention, c, b, written, self.decay(step))
        y = y + self.D.unsqueeze(1) * x
        y = self.output_norm(y.flatten(2) * F.silu(gate.float()))
        return self.output(y.to(dtype).contiguous())


class GroupedRMSNorm(nn.Module):
    """RMSNorm over each group of heads, in fp32. A tensor rank has whole groups."""

    def __init__(self, layer: LayerConfig, spec: Mamba2Spec) -> None:
        super().__init__()
        width = spec.heads * spec.head_size
        self.group_width = width // spec.groups
        self.epsilon = spec.norm_epsilon
        self.weight = layer.parameter(width, mean=1.0, split=True)

    def forward(self, x: Tensor) -> Tensor:
        groups = x.unflatten(2, (-1, self.group_width))
        normalised = groups * torch.rsqrt(groups.square().mean(3, keepdim=True) + self.epsilon)
        return normalised.flatten(2) * self.weight
