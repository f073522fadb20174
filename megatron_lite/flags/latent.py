"""Latent attention, as DeepSeek-V3 has it."""

from dataclasses import dataclass
from typing import Any

from megatron_lite import limits
from megatron_lite.flags.flag import defaults_of, flag
from megatron_lite.messages import UserError


def _size(default: int, help: str) -> Any:
    return flag(default, help, at_least=0, at_most=limits.WIDTH)


@dataclass(frozen=True, kw_only=True)
class Latent:
    """Latent attention."""

    multi_latent_attention: bool = flag(False, "make keys and values from one small latent")
    q_lora_rank: int = _size(0, "size of a latent for the queries; by default they have none")
    kv_lora_rank: int = _size(32, "size of the latent of keys and values")
    qk_head_dim: int = _size(128, "dimensions of a query or key that are not rotated")
    qk_pos_emb_head_dim: int = _size(64, "those that are; all heads share these of the key")
    v_head_dim: int = _size(128, "size of a value")

    def _canonical_latent(self) -> dict[str, Any]:
        if not self.multi_latent_attention:
            return defaults_of(Latent)
        for name in ("kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim"):
            if not getattr(self, name):
                raise UserError(f"--{name.replace('_', '-')} must be at least 1")
        if self.qk_pos_emb_head_dim % 2:
            raise UserError("give an even --qk-pos-emb-head-dim")
        return {"kv_channels": self.qk_head_dim + self.qk_pos_emb_head_dim, "add_qkv_bias": False}
