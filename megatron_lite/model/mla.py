"""DeepSeek's attention, whose keys and values all come from one small latent for each token."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from megatron_lite.model.context import ForwardContext
from megatron_lite.model.parts import LayerConfig, Norm
from megatron_lite.parallel.tensor.layers import ColumnParallelLinear, Linear, RowParallelLinear
from megatron_lite.parallel.tensor.region import f


class LatentAttention(nn.Module):
    """Each tensor rank makes the latents whole, and from them its own heads."""

    def __init__(self, layer: LayerConfig) -> None:
        super().__init__()
        architecture, groups, std = layer.architecture, layer.groups, layer.init_std
        hidden, heads = architecture.hidden_size, architecture.num_attention_heads
        self.plain, self.rotated = architecture.qk_head_dim, architecture.qk_pos_emb_head_dim
        self.rank, query_rank = architecture.kv_lora_rank, architecture.q_lora_rank
        self.heads, value = heads // groups.tensor_size, architecture.v_head_dim
        self.gain = architecture.yarn_gain(architecture.mscale_all_dim) ** 2

        def norm(width: int) -> nn.Module:
            return Norm(layer, _width=width) if architecture.qk_layernorm else nn.Identity()

        query = ColumnParallelLinear(
            query_rank or hidden, heads * (self.plain + self.rotated), groups, bias=False, std=std
        )
        self.query: nn.Module = query
        if query_rank:
            down = Linear(hidden, query_rank, groups, std=std)
            self.query = nn.Sequential(OrderedDict(down=down, norm=norm(query_rank), up=query))
        self.latent_down = Linear(hidden, self.rank + self.rotated, groups, std=std)
        self.latent_norm = norm(self.rank)
        self.latent_up = ColumnParallelLinear(
            self.rank, heads * (self.plain + value), groups, bias=False, std=std
        )
        bias, std = architecture.add_bias_linear, layer.output_init_std
        self.output = RowParallelLinear(heads * value, hidden, groups, bias=bias, std=std)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        q = self.query(x).unflatten(-1, (self.heads, -1))
        q_plain, q_rotated = (q * self.gain).split([self.plain, self.rotated], -1)
        latent, k_rotated = self.latent_down(x).split([self.rank, self.rotated], -1)
        latent = self.latent_norm(latent)
        k_rotated = f(k_rotated, self.output.region)  # all heads share it
        # The context rotates a head's first dimensions.
        if context._inputs.cache is None:
            kv = self.latent_up(latent).unflatten(-1, (self.heads, -1))  # [s, b, heads, d]
            k = torch.cat([k_rotated.unsqueeze(2).expand_as(q_rotated), kv[..., : self.plain]], -1)
            y = context.attend(torch.cat([q_rotated, q_plain], -1), k, kv[..., self.plain :])
        else:
            y = self._from_cache(q_rotated, q_plain, torch.cat([k_rotated, latent], -1), context)
        return self.output(y.flatten(2).contiguous())

    def _from_cache(
        self, q_rotated: Tensor, q_plain: Tensor, latent: Tensor, context: ForwardContext
    ) -> Tensor:
        """The up projection moves to the queries and the result, so only latents are kept."""
        up = self.latent_up.weight.unflatten(0, (self.heads, -1))
        q = torch.cat([q_rotated, torch.einsum("sbhd,hdc->sbhc", q_plain, up[:, : self.plain])], -1)
        q = q * (q.shape[-1] / (self.plain + self.rotated)) ** 0.5  # attention scales by its size
        q, latent = context._rotate(q), context._rotate(latent.unsqueeze(2))
        y = context._inputs.cache(q, latent, None, context._inputs.window)  # type: ignore[misc]
        return torch.einsum("sbhc,hdc->sbhd", y[..., self.rotated :], up[:, self.plain :])
