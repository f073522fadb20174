"""One pre-norm transformer block. Activations are [s, b, h]: sequence, batch, hidden."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.flags.model import Architecture, ModelOptions
from megatron_lite.kernels.attention import Mask, attend
from megatron_lite.kernels.compiler import cheap, compiled, saved_sum
from megatron_lite.kernels.dropout import dropout, fold
from megatron_lite.model.layers import ColumnParallelLinear, Norm, RowParallelLinear
from megatron_lite.model.rotary import rotate
from megatron_lite.parallel.context import ContextRegion
from megatron_lite.parallel.tensor import TensorRegion


class Surroundings(NamedTuple):
    """What the blocks know of a microbatch besides its activations."""

    rotations: Tensor | None = None
    mask: Mask | None = None
    token_keys: Tensor | None = None  # [s / slices, b], for hidden dropout
    head_keys: Tensor | None = None  # [b, heads / ranks, s], for attention dropout


class Attention(nn.Module):
    def __init__(
        self,
        model: Architecture,
        options: ModelOptions,
        tensor: TensorRegion,
        context: ContextRegion,
    ) -> None:
        super().__init__()
        self.model, self.context, self.dropout = model, context, options.attention_dropout
        self.attend: Callable[..., Tensor] = attend  # generation wraps it with a cache
        self.heads = [size // model.kv_channels // tensor.group.size for size in model.qkv_sizes]
        std, hidden = options.init_method_std, model.hidden_size
        self.qkv = ColumnParallelLinear(
            hidden, model.qkv_sizes, tensor, bias=model.add_qkv_bias, std=std
        )
        self.query_norm, self.key_norm = (
            Norm(model.kv_channels, model, summed=True) if model.qk_layernorm else nn.Identity()
            for _ in range(2)
        )
        self.output = RowParallelLinear(
            model.qkv_sizes[0], hidden, tensor, bias=model.add_bias_linear,
            std=std / math.sqrt(2 * model.num_layers),
        )  # fmt: skip

    def forward(self, x: Tensor, around: Surroundings, row_keys: Tensor | None) -> Tensor:
        qkv = self.qkv(x).unflatten(-1, (-1, self.model.kv_channels))
        q, k, v = qkv.split(self.heads, 2)  # [s, b, heads or groups, d]
        q, k = self.query_norm(q), self.key_norm(k)
        if around.rotations is not None:
            q, k = (rotate(t, around.rotations, self.model.rotary_interleaved) for t in (q, k))
        # With too few groups for the context ranks, each gets a copy of the one that it needs.
        copies = self.context.size // math.gcd(self.heads[1], self.context.size)
        if copies > 1:
            k, v = (t.repeat_interleave(copies, 2) for t in (k, v))
        q, k, v = (self.context.enter(t) for t in (q, k, v))
        y = self.attend(q, k, v, around.mask, row_keys, self.dropout)
        return self.output(self.context.leave(y).flatten(2).contiguous())


class MLP(nn.Module):
    def __init__(self, model: Architecture, options: ModelOptions, tensor: TensorRegion) -> None:
        super().__init__()
        self.gated, self.gelu = model.swiglu, "tanh" if model.tanh_gelu else "none"
        hidden, inner, bias = model.hidden_size, model.ffn_hidden_size, model.add_bias_linear
        std = options.init_method_std
        self.up = ColumnParallelLinear(
            hidden, [inner] * (1 + self.gated), tensor, bias=bias, std=std
        )
        self.down = RowParallelLinear(
            inner, hidden, tensor, bias=bias, std=std / math.sqrt(2 * model.num_layers)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.down(cheap(self.activation, self.up(x)))

    def activation(self, x: Tensor) -> Tensor:
        if self.gated:
            gate, x = x.chunk(2, -1)
            return F.silu(gate) * x
        return F.gelu(x, approximate=self.gelu)


class Block(nn.Module):
    layer_key: Tensor

    def __init__(
        self,
        layer: int,
        model: Architecture,
        options: ModelOptions,
        tensor: TensorRegion,
        context: ContextRegion,
    ) -> None:
        super().__init__()
        self.layer, self.dropout = layer, options.hidden_dropout
        # A tensor, since one compiled graph serves every layer.
        key = fold(torch.tensor(layer + 1, dtype=torch.int32), 0)
        self.register_buffer("layer_key", key, persistent=False)
        self.attention_norm = Norm(model.hidden_size, model, summed=tensor.sequence_parallel)
        self.attention = Attention(model, options, tensor, context)
        self.mlp_norm = Norm(model.hidden_size, model, summed=tensor.sequence_parallel)
        self.mlp = MLP(model, options, tensor)

    def compute(self, x: Tensor, around: Surroundings) -> Tensor:
        y = self.attention(cheap(self.attention_norm, x), around, self._keys(around.head_keys, 0))
        x = saved_sum(x, dropout(y, self._keys(around.token_keys, 1), self.dropout))
        y = self.mlp(cheap(self.mlp_norm, x))
        return x + dropout(y, self._keys(around.token_keys, 2), self.dropout)

    def forward(self, x: Tensor, around: Surroundings, seed: int = 0) -> Tensor:
        if x.is_cuda and around.head_keys is not None:
            torch.cuda.manual_seed(seed + self.layer)  # flash attention draws its own masks
        # Evaluation is too small a part of a run to repay a graph of its own.
        return (_compiled_block if torch.is_grad_enabled() else Block.compute)(self, x, around)

    def _keys(self, keys: Tensor | None, site: int) -> Tensor | None:
        return None if keys is None else fold(keys, self.layer_key + site)


_compiled_block = compiled(Block.compute)
