"""Maximal update parametrisation, as Megatron has it: a narrow model's rates serve a wide one."""

from dataclasses import dataclass, replace

from megatron_lite import limits
from megatron_lite.arguments.flag import WIDTH, flag
from megatron_lite.arguments.flags.model import Architecture, ModelOptionFlags
from megatron_lite.messages import UserError

MULTIPLIERS = "mup_embedding_mult", "mup_output_mult"


@dataclass(frozen=True, kw_only=True)
class Mup:
    """Maximal update parametrisation.

    With m the width over the base's, matrices start at 1 / sqrt(m) of their size, Adam's rate and
    epsilon for them are 1 / m of the flags', and logits are divided by m.
    """

    use_mup: bool = flag(False, "scale first weights, rates, attention and logits with the width")
    mup_base_hidden_size: int = flag(
        0, "the width that was tuned; by default this model's", **WIDTH
    )
    mup_base_head_dim: float = flag(
        1.0, "attention's scores are multiplied by its root", at_least=1e-6, at_most=limits.WIDTH
    )
    mup_attn_scale_power: float = flag(1.0, "and divided by a head's size to this power", at_most=2)

    def width(self, model: Architecture) -> float:
        has_base = self.use_mup and self.mup_base_hidden_size
        return model.hidden_size / self.mup_base_hidden_size if has_base else 1.0

    def scale(
        self, model: Architecture, options: ModelOptionFlags
    ) -> tuple[Architecture, ModelOptionFlags]:
        if not self.use_mup:
            return model, options
        if model.multi_latent_attention:
            raise UserError("--use-mup does not go with --multi-latent-attention; remove one")
        scores = self.mup_base_head_dim**0.5 / model.kv_channels**self.mup_attn_scale_power
        logits = 1 / self.width(model) if model.mup_output_mult == 1 else model.mup_output_mult
        std, tables = options.init_method_std, options.embedding_init_method_std
        tables = std if tables is None else tables
        return (
            replace(model, softmax_scale=model.softmax_scale or scores, mup_output_mult=logits),
            replace(
                options, init_method_std=std / self.width(model) ** 0.5,
                embedding_init_method_std=tables, output_layer_std=tables,
            ),
        )  # fmt: skip
