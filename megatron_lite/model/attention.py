"""Causal self-attention, split by heads over the tensor ranks.

Shoeybi et al., "Megatron-LM" (2019), https://arxiv.org/abs/1909.08053, figure 3b
Ainslie et al., "GQA" (2023), https://arxiv.org/abs/2305.13245
"""

from torch import Tensor, nn

from megatron_lite.config.model import AttentionSpec
from megatron_lite.messages import UserError
from megatron_lite.model.context import ForwardContext
from megatron_lite.model.layer import LayerConfig
from megatron_lite.model.norm import Norm, NormAcrossHeads
from megatron_lite.parallel.tensor.layers import ColumnParallelLinear, RowParallelLinear


class Attention(nn.Module):
    """Multi-head or grouped-query attention (GQA). Each tensor rank computes its own heads."""

    takes_context = True

    def __init__(self, layer: LayerConfig) -> None:
        super().__init__()
        spec = layer.spec.mixer
        if not isinstance(spec, AttentionSpec):
            raise UserError(f"layer {layer.number} has no such attention; use usual_attention")
        hidden = layer.model.hidden_size
        query_width = spec.heads * spec.head_size
        key_width = spec.query_groups * spec.head_size
        own_heads = spec.heads // layer.groups.tensor_size
        own_groups = spec.query_groups // layer.groups.tensor_size

        self.head_size = spec.head_size
        self.heads = [own_heads, own_groups, own_groups]  # of Q, K and V
        self.qkv = ColumnParallelLinear(
            hidden,
            [query_width, key_width, key_width],
            layer.groups,
            bias=spec.qkv_bias,
            std=layer.init_std,
        )
        self.query_norm = _qk_norm(layer, spec, query_width)
        self.key_norm = _qk_norm(layer, spec, key_width)
        self.output = RowParallelLinear(
            query_width, hidden, layer.groups, bias=spec.output_bias, std=layer.output_init_std
        )

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        qkv = self.qkv(x).unflatten(-1, (-1, self.head_size))
        q, k, v = qkv.split(self.heads, 2)  # each [s, b, heads or groups, d]
        y = context.attend(self.query_norm(q), self.key_norm(k), v)
        return self.output(y.flatten(2).contiguous())


def _qk_norm(layer: LayerConfig, spec: AttentionSpec, width: int) -> nn.Module:
    """The norm of the queries or of the keys, whose heads have `width` features in all."""
    if spec.qk_norm == "across_heads":
        return NormAcrossHeads(layer, width)
    if spec.qk_norm == "per_head":
        return Norm(layer, of_heads=True)
    return nn.Identity()
