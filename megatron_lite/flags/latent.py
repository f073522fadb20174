"""Latent attention and multi-token prediction, as DeepSeek-V3 has them."""

import math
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
    rope_type: str | None = flag(
        None, "by default yarn, which stretches the long wavelengths", choices=("rope", "yarn")
    )
    rotary_scaling_factor: float = flag(1.0, "by this factor, s", at_least=0, at_most=2**31)
    mscale: float = flag(
        1.0, "rotated dimensions grow by 1 + ln(s) / 10 times this", at_least=0, at_most=100
    )
    mscale_all_dim: float = flag(0.0, "the same for the other dimensions", at_least=0, at_most=100)

    def yarn_gain(self, mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(self.rotary_scaling_factor)

    def _canonical_latent(self) -> dict[str, Any]:
        if not self.multi_latent_attention:
            if self.rope_type == "yarn":
                raise UserError("--rope-type yarn needs --multi-latent-attention; remove it")
            return defaults_of(Latent)
        for name in ("kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim"):
            if not getattr(self, name):
                raise UserError(f"--{name.replace('_', '-')} must be at least 1")
        if self.qk_pos_emb_head_dim % 2 or self.rotary_scaling_factor < 1:
            raise UserError(
                "give an even --qk-pos-emb-head-dim, and a --rotary-scaling-factor from 1 up"
            )
        canonical: dict[str, Any] = {"rope_type": "rope" if self.rope_type == "rope" else None}
        if self.rotary_scaling_factor == 1 or (canonical["rope_type"] and not self.mscale_all_dim):
            names = "rope_type", "rotary_scaling_factor", "mscale", "mscale_all_dim"
            canonical = {name: getattr(Latent, name) for name in names}
        return canonical
