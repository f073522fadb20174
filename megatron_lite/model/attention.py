"""Causal self-attention, split by heads over the tensor ranks.

Shoeybi et al., "Megatron-LM" (2019), https://arxiv.org/abs/1909.08053, figure 3b
Ainslie et al., "GQA" (2023), https://arxiv.org/abs/2305.13245
Qiu et al., "Gated Attention for Large Language Models" (2025), https://arxiv.org/abs/2505.06708
Zhou et al., "Value Residual Learning" (2024), https://arxiv.org/abs/2410.17897
"""

from typing import NamedTuple

from torch import Tensor, nn

from megatron_lite.config.model import AttentionSpec
from megatron_lite.messages import UserError
from megatron_lite.model.context import ForwardContext
from megatron_lite.model.layer import LayerConfig
from megatron_lite.model.norm import Norm, NormAcrossHeads
from megatron_lite.model.table import Table
from megatron_lite.parallel.tensor.layers import ColumnParallelLinear, RowParallelLinear
from megatron_lite.parallel.tensor.shared_groups import SharedGroups


class Heads(NamedTuple):
    """This rank's inputs of attention, each [s, b, heads or groups, d]."""

    q: Tensor
    k: Tensor
    v: Tensor
    gate: Tensor | None  # the logits of the gate on the output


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
        own_groups = max(1, spec.query_groups // layer.groups.tensor_size)
        sections = [query_width, key_width, key_width]
        if spec.output_gate:
            sections = [query_width, query_width, key_width, key_width]

        self.head_size = spec.head_size
        self.heads = [own_heads, own_groups, own_groups]  # of Q, K and V
        self.own_sections = [width // layer.groups.tensor_size for width in sections]
        self.shared_groups = SharedGroups(layer.groups.tensor, spec.query_groups)
        self.qkv = ColumnParallelLinear(
            hidden, sections, layer.groups, bias=spec.qkv_bias, std=layer.init_std
        )
        self.query_norm = _qk_norm(layer, spec, query_width)
        self.key_norm = _qk_norm(layer, spec, key_width)
        self.key_norm_is_split = spec.qk_norm == "across_heads"  # as the keys' rows are
        self.sinks: Tensor | None = None
        if spec.sinks == "learnable":
            self.sinks = layer.parameter(spec.heads, std=layer.init_std, split=True)
        self.has_value_embeddings = spec.value_embeddings
        if spec.value_embeddings:
            self.value_embeddings = Table(layer, key_width, on_heads=True)
            self.value_gain = layer.parameter(key_width, mean=1.0, split=True)
        self.output = RowParallelLinear(
            query_width, hidden, layer.groups, bias=spec.output_bias, std=layer.output_init_std
        )

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self.attend_heads(self.project_qkv(x), context)

    def project_qkv(self, x: Tensor) -> Heads:
        """From the hidden state to this rank's queries, keys and values, after any QK norm."""
        own_heads, own_groups, _ = self.heads
        q, *gates, k, v = self.qkv(x).split(self.own_sections, -1)
        q = self.query_norm(q.unflatten(-1, (own_heads, -1)))
        gate = gates[0].unflatten(-1, (own_heads, -1)) if gates else None
        k = k.unflatten(-1, (own_groups, -1))
        v = v.unflatten(-1, (own_groups, -1))

        # Ranks that share a query group have computed only a slice of it each.
        gather = self.shared_groups.gather
        if self.key_norm_is_split:
            return Heads(q, gather(self.key_norm(k)), gather(v), gate)
        return Heads(q, self.key_norm(gather(k)), gather(v), gate)

    def attend_heads(self, heads: Heads, context: ForwardContext) -> Tensor:
        """Attend, with any value embeddings and gate, and project back to the hidden size."""
        v = heads.v
        if self.has_value_embeddings:
            _, _, own_groups = self.heads
            embeddings = self.value_gain * self.value_embeddings(context.tokens)
            v = v + self.shared_groups.gather(embeddings.unflatten(-1, (own_groups, -1)))
        y = context.attend(heads.q, heads.k, v, self.sinks)
        if heads.gate is not None:
            y = y * heads.gate.sigmoid()
        return self.output(y.flatten(2).contiguous())


def _qk_norm(layer: LayerConfig, spec: AttentionSpec, width: int) -> nn.Module:
    """The norm of the queries or of the keys, whose heads have `width` features in all."""
    if spec.qk_norm == "across_heads":
        return NormAcrossHeads(layer, width)
    if spec.qk_norm == "per_head":
        return Norm(layer, of_heads=True)
    return nn.Identity()
