"""One transformer block, and the one that looks a token further ahead."""

import torch
from torch import Tensor, nn

from megatron_lite.kernels.compiler import saved_sum
from megatron_lite.model.context import ForwardContext, call
from megatron_lite.model.mla import LatentAttention
from megatron_lite.model.moe import MixtureOfExperts
from megatron_lite.model.parts import MLP, Attention, LayerConfig, Norm
from megatron_lite.parallel.tensor.layers import Linear


class Block(nn.Module):
    def __init__(self, layer: LayerConfig) -> None:
        super().__init__()
        is_latent = layer.architecture.multi_latent_attention
        is_sparse = layer.architecture.has_experts(layer.number)

        def norm(unless: str) -> nn.Module:
            is_left_out = layer.architecture.norm_placement == unless
            return nn.Identity() if is_left_out else layer._make("norm", Norm)

        self.attention_norm = norm(unless="after")
        self.attention = layer._make("attention", LatentAttention if is_latent else Attention)
        self.attention_post_norm, self.mlp_norm = norm(unless="before"), norm(unless="after")
        self.mlp = layer._make("mlp", MixtureOfExperts if is_sparse else MLP)
        self.mlp_post_norm = norm(unless="before")

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        y = _branch(x, context, self.attention_norm, self.attention, self.attention_post_norm)
        x = saved_sum(x, y)
        return x + _branch(x, context, self.mlp_norm, self.mlp, self.mlp_post_norm)


def _branch(x: Tensor, context: ForwardContext, *parts: nn.Module) -> Tensor:
    for part in parts:
        x = call(part, x, context)
    return context.dropout(x)


class Prediction(nn.Module):
    """One depth of multi-token prediction. It takes and gives what the output layer reads."""

    def __init__(self, layer: LayerConfig) -> None:
        super().__init__()
        hidden = layer.architecture.hidden_size
        self.hidden_norm, self.embedding_norm = (layer._make("norm", Norm) for _ in range(2))
        self.join = Linear(2 * hidden, hidden, layer.groups, std=layer.init_std)
        self.block, self.final_norm = layer._make("block", Block), layer._make("norm", Norm)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        ahead = context._inputs.ahead  # a trial or an estimate has no tokens
        hidden = call(self.hidden_norm, x, context)
        ahead = call(self.embedding_norm, x if ahead is None else ahead, context)
        x = call(self.block, self.join(torch.cat([ahead, hidden], -1)), context)
        return call(self.final_norm, x, context)
