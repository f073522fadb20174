"""Multi-head latent attention (MLA), whose keys and values come from one small latent a token.

DeepSeek-AI, "DeepSeek-V2" (2024), https://arxiv.org/abs/2405.04434, section 2.1
"""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.config.model import LatentAttentionSpec, yarn_gain
from megatron_lite.messages import UserError
from megatron_lite.model.context import ForwardContext
from megatron_lite.model.layer import LayerConfig
from megatron_lite.model.norm import Norm
from megatron_lite.parallel.tensor.layers import ColumnParallelLinear, Linear, RowParallelLinear
from megatron_lite.parallel.tensor.region import f


class LatentAttention(nn.Module):
    """MLA. Every tensor rank computes the latents, and from them its own heads.

    A query or key has a part that RoPE rotates and a part that it leaves alone. The key's rotated
    part bypasses the latent, and all heads share it.
    """

    takes_context = True

    def __init__(self, layer: LayerConfig) -> None:
        super().__init__()
        spec = layer.spec.mixer
        if not isinstance(spec, LatentAttentionSpec):
            raise UserError(f"layer {layer.number} has no latent attention; use usual_attention")
        groups = layer.groups
        hidden = layer.model.hidden_size
        self.heads = spec.heads // groups.tensor_size
        self.unrotated_size = spec.unrotated_size
        self.rotated_size = spec.rotated_size
        self.value_size = spec.value_size
        self.kv_rank = spec.kv_rank
        self.score_scale = yarn_gain(spec.context_factor, spec.mscale_all_dim) ** 2

        self.query = _query_projection(layer, spec)
        self.latent_down = Linear(
            hidden, spec.kv_rank + spec.rotated_size, groups, std=layer.init_std
        )
        self.latent_norm = _latent_norm(layer, spec, spec.kv_rank)
        kv_width = spec.heads * (spec.unrotated_size + spec.value_size)
        self.latent_up = ColumnParallelLinear(
            spec.kv_rank, kv_width, groups, bias=False, std=layer.init_std
        )
        self.sinks: Tensor | None = None
        if spec.sinks == "learnable":
            self.sinks = layer.parameter(spec.heads, std=layer.init_std, split=True)
        self.output = RowParallelLinear(
            spec.heads * spec.value_size,
            hidden,
            groups,
            bias=spec.output_bias,
            std=layer.output_init_std,
        )

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        q = self.query(x).unflatten(-1, (self.heads, -1)) * self.score_scale  # [s, b, heads, d]
        q_unrotated, q_rotated = q.split([self.unrotated_size, self.rotated_size], -1)
        latent, k_rotated = self.latent_down(x).split([self.kv_rank, self.rotated_size], -1)
        latent = self.latent_norm(latent)
        k_rotated = f(k_rotated, self.output.region)  # every rank's heads add to its gradient

        # `attend` rotates a head's first dimensions, so the rotated parts go first.
        has_adapter = getattr(self.latent_up, "adapter", None) is not None  # it cannot be absorbed
        if context.is_generating and not has_adapter:
            y = self._attend_to_latents(q_rotated, q_unrotated, k_rotated, latent, context)
        else:
            kv = self.latent_up(latent).unflatten(-1, (self.heads, -1))
            k_unrotated = kv[..., : self.unrotated_size]
            v = kv[..., self.unrotated_size :]
            k = torch.cat([k_rotated.unsqueeze(2).expand_as(q_rotated), k_unrotated], -1)
            q = torch.cat([q_rotated, q_unrotated], -1)
            if context.is_generating:
                y = self._attend_at_one_width(q, k, v, context)
            else:
                y = context.attend(q, k, v, self.sinks)
        return self.output(y.flatten(2).contiguous())

    def _attend_at_one_width(
        self, q: Tensor, k: Tensor, v: Tensor, context: ForwardContext
    ) -> Tensor:
        """Attend with keys and values padded to one width, since a cache stores them together."""
        value_size = v.shape[-1]
        width = max(k.shape[-1], value_size)
        q = q * (width / q.shape[-1]) ** 0.5  # attention divides by the root of the padded size
        q, k, v = (F.pad(x, (0, width - x.shape[-1])) for x in (q, k, v))
        return context.attend(q, k, v, self.sinks)[..., :value_size]

    def _attend_to_latents(
        self,
        q_rotated: Tensor,
        q_unrotated: Tensor,
        k_rotated: Tensor,
        latent: Tensor,
        context: ForwardContext,
    ) -> Tensor:
        """Attend with the up projection absorbed into the queries and the result.

        The cache then holds only each token's latent and its rotated key.
        """
        up = self.latent_up.weight.unflatten(0, (self.heads, -1))  # [heads, d, latent]
        key_up = up[:, : self.unrotated_size]
        value_up = up[:, self.unrotated_size :]
        q = torch.cat([q_rotated, torch.einsum("sbhd,hdc->sbhc", q_unrotated, key_up)], -1)
        # Attention divides by the root of the query's size, which has just changed.
        q = q * (q.shape[-1] / (self.unrotated_size + self.rotated_size)) ** 0.5
        k = torch.cat([k_rotated, latent], -1).unsqueeze(2)
        y = context.attend(q, k, None, self.sinks)
        return torch.einsum("sbhc,hdc->sbhd", y[..., self.rotated_size :], value_up)


def _query_projection(layer: LayerConfig, spec: LatentAttentionSpec) -> nn.Module:
    """From the hidden state to this rank's queries, directly or through a latent of their own."""
    hidden = layer.model.hidden_size
    width = spec.heads * spec.head_size
    if spec.query_rank is None:
        return ColumnParallelLinear(hidden, width, layer.groups, bias=False, std=layer.init_std)
    up = ColumnParallelLinear(spec.query_rank, width, layer.groups, bias=False, std=layer.init_std)
    down = Linear(hidden, spec.query_rank, layer.groups, std=layer.init_std)
    norm = _latent_norm(layer, spec, spec.query_rank)
    return nn.Sequential(OrderedDict(down=down, norm=norm, up=up))


def _latent_norm(layer: LayerConfig, spec: LatentAttentionSpec, width: int) -> nn.Module:
    if spec.norms_latents:
        return Norm(layer, width=width)
    return nn.Identity()
