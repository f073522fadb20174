"""The parts of a dense block. Activations are [s, b, h]: sequence, batch, hidden.

Each part is made from a `LayerConfig`, exactly as a recipe's own parts are.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.arguments.flags.model import Architecture, ModelOptions
from megatron_lite.kernels.compiler import recomputed_on_cpu
from megatron_lite.messages import require
from megatron_lite.model.context import ForwardContext
from megatron_lite.model.recipe import Recipe
from megatron_lite.parallel.groups import Groups
from megatron_lite.parallel.parameters import sharded_parameter
from megatron_lite.parallel.specs import replicated, split_rows
from megatron_lite.parallel.tensor.layers import ColumnParallelLinear, RowParallelLinear
from megatron_lite.parallel.tensor.region import TensorRegion, f, g


@dataclass(frozen=True)
class LayerConfig:
    number: int  # from 0; the final norm's is the number of blocks
    architecture: Architecture
    groups: Groups
    _options: ModelOptions
    _recipe: Recipe

    @property
    def init_std(self) -> float:
        return self._options.init_method_std

    @property
    def output_init_std(self) -> float:
        """For a matrix that writes to the residual stream."""
        if self._options.zero_init_projections:
            return 0.0
        return self.init_std / math.sqrt(2 * self.architecture.num_layers)

    def _make(self, part: str, usual: Callable[["LayerConfig"], nn.Module]) -> nn.Module:
        with self._recipe.taking_blame():
            made = (getattr(self._recipe, part) or usual)(self)
            made = usual(self) if made is None else made
            is_module = isinstance(made, nn.Module)
            require(is_module, f"the recipe's {part}", made, "an nn.Module, or None")
        return made


class Norm(nn.Module):
    """LayerNorm or RMSNorm, of the residual stream or of each head."""

    def __init__(self, layer: LayerConfig, *, of_heads: bool = False, _width: int = 0) -> None:
        super().__init__()
        architecture = layer.architecture
        width = _width or (architecture.kv_channels if of_heads else architecture.hidden_size)
        spec = replicated((width,), summed=of_heads or layer.groups.sequence_parallel)
        self.epsilon = architecture.norm_epsilon
        self.zero_centered = architecture.apply_layernorm_1p
        self.weight = sharded_parameter(spec, mean=0.0 if self.zero_centered else 1.0)
        self.bias = sharded_parameter(spec) if architecture.normalization == "LayerNorm" else None

    def forward(self, x: Tensor) -> Tensor:
        return recomputed_on_cpu(self._normalise, x)

    def _normalise(self, x: Tensor) -> Tensor:
        weight: Tensor = self.weight
        bias, y = self.bias, x
        # In half precision, 1 + weight would lose the digits that storing it so is meant to keep,
        # and CPUs would add up the parameters' gradients in that precision.
        if self.zero_centered or x.is_cpu:
            y, weight = x.float(), weight.float() + self.zero_centered
        if bias is None:
            return torch.rms_norm(y, weight.shape, weight, self.epsilon).to(x.dtype)
        return F.layer_norm(y, weight.shape, weight, bias.to(y.dtype), self.epsilon).to(x.dtype)


class NormAcrossHeads(Norm):
    """RMSNorm of all of a token's heads together, of which each tensor rank has some."""

    def __init__(self, layer: LayerConfig, width: int) -> None:
        super().__init__(layer, _width=width)
        groups = layer.groups
        spec = split_rows([width], (), groups.tensor_rank, groups.tensor_size)
        self.weight = sharded_parameter(spec, mean=0.0 if self.zero_centered else 1.0)
        self.width, self.region = width, TensorRegion(groups.tensor)

    def forward(self, x: Tensor) -> Tensor:
        y, weight = x.flatten(2).float(), self.weight.float() + self.zero_centered
        squares = y.square().sum(2, keepdim=True)
        mean_square = f(g(squares, self.region), self.region) / self.width  # over all ranks
        return (y * (mean_square + self.epsilon).rsqrt() * weight).to(x.dtype).view(x.shape)


class Attention(nn.Module):
    def __init__(self, layer: LayerConfig) -> None:
        super().__init__()
        architecture, groups, sizes = layer.architecture, layer.groups, layer.architecture.qkv_sizes
        hidden, self.head_size = architecture.hidden_size, architecture.kv_channels
        self.heads = [size // self.head_size // groups.tensor_size for size in sizes]
        self.qkv = ColumnParallelLinear(
            hidden, sizes, groups, bias=architecture.add_qkv_bias, std=layer.init_std
        )

        def norm(width: int) -> nn.Module:
            if architecture.qk_norm_across_heads:
                return NormAcrossHeads(layer, width)
            return Norm(layer, of_heads=True) if architecture.qk_layernorm else nn.Identity()

        self.query_norm, self.key_norm = map(norm, sizes[:2])
        self.output = RowParallelLinear(
            sizes[0], hidden, groups, bias=architecture.add_bias_linear, std=layer.output_init_std
        )

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        qkv = self.qkv(x).unflatten(-1, (-1, self.head_size))
        q, k, v = qkv.split(self.heads, 2)  # [s, b, heads or groups, d]
        y = context.attend(self.query_norm(q), self.key_norm(k), v)
        return self.output(y.flatten(2).contiguous())


class MLP(nn.Module):
    def __init__(self, layer: LayerConfig, *, _width: int = 0) -> None:
        super().__init__()
        architecture, groups = layer.architecture, layer.groups
        self.gated, self.kind = architecture.is_gated, architecture.activation
        hidden, inner = architecture.hidden_size, _width or architecture.ffn_hidden_size
        bias, outputs = architecture.add_bias_linear, [inner] * (1 + self.gated)
        self.up = ColumnParallelLinear(hidden, outputs, groups, bias=bias, std=layer.init_std)
        self.down = RowParallelLinear(inner, hidden, groups, bias=bias, std=layer.output_init_std)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(recomputed_on_cpu(self.activation, self.up(x)))

    def activation(self, x: Tensor) -> Tensor:
        return activate(x, self.kind)


def activate(x: Tensor, kind: str) -> Tensor:
    """`kind` is an architecture's `activation`."""
    if kind == "squared_relu":
        return F.relu(x).square()
    gelu = "none" if kind.startswith("exact") else "tanh"
    if kind.endswith("gelu"):
        return F.gelu(x, approximate=gelu)
    gate, x = x.chunk(2, -1)
    if kind == "quick_geglu":
        return gate * (1.702 * gate).sigmoid() * x
    return (F.silu(gate) if kind == "swiglu" else F.gelu(gate, approximate=gelu)) * x
