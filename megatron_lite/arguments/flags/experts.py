"""Mixtures of experts: what they compute, and how they are trained."""

import math
from dataclasses import dataclass

from megatron_lite import limits
from megatron_lite.arguments.flag import (
    FLOAT32,
    assign,
    defaults_of,
    derive,
    flag,
    require_order,
    reset,
    spell,
)
from megatron_lite.arguments.patterns import is_marked, layer_pattern
from megatron_lite.config.model_options import (
    GLOBAL_BALANCE,
    MICROBATCH_BALANCE,
    ROUTER_Z_LOSS,
    SEQUENCE_BALANCE,
)
from megatron_lite.messages import UserError, require_divisible

BALANCING_LOSSES = {
    "aux_loss": MICROBATCH_BALANCE,
    "seq_aux_loss": SEQUENCE_BALANCE,
    "global_aux_loss": GLOBAL_BALANCE,
}
NOT_BUILT = (
    "moe_input_jitter_eps", "moe_latent_size", "moe_apply_probs_on_input",
    "moe_router_force_load_balancing",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class ExpertFlags:
    """Experts."""

    num_experts: int = flag(0, "experts in place of each MLP", at_most=limits.EXPERTS)
    moe_layer_freq: tuple[str, ...] = flag(
        (), "N for every Nth layer, or a 0 or 1 for each, as in '[0]*3+[1]*58'; by default all"
    )
    moe_ffn_hidden_size: int = flag(
        0, "width of an expert; by default --ffn-hidden-size", at_most=limits.LENGTH
    )
    moe_shared_expert_intermediate_size: int = flag(
        0, "width of an MLP beside the experts, for all tokens", at_most=limits.LENGTH
    )
    moe_shared_expert_gate: bool = flag(False, "weigh that MLP by a sigmoid of the token")
    moe_router_topk: int = flag(2, "experts for each token")
    moe_router_score_function: str = flag(
        "softmax", "from the router's logits to weights", choices=("softmax", "sigmoid")
    )
    moe_router_pre_softmax: bool = flag(False, "take the softmax over all experts, not the chosen")
    moe_router_topk_scaling_factor: float = flag(
        1.0, "multiplies the chosen experts' weights", **FLOAT32
    )
    moe_router_num_groups: int = flag(0, "groups of neighbouring experts")
    moe_router_group_topk: int = flag(0, "a token chooses within this many of them")
    moe_router_enable_expert_bias: bool = flag(
        False, "balance by a bias on the sigmoids, which steers only the choice"
    )

    def has_experts(self, layer: int) -> bool:
        return bool(self.num_experts) and is_marked(self.moe_layer_freq, layer, True)

    def _normalise_experts(self, layers: int, dense_width: int) -> None:
        if not self.num_experts:
            return reset(self, *defaults_of(ExpertFlags))
        experts, chosen = self.num_experts, self.moe_router_topk
        if not 1 <= chosen <= experts:
            raise UserError(f"--moe-router-topk {chosen} must be from 1 to --num-experts {experts}")
        is_softmax = self.moe_router_score_function == "softmax"
        if is_softmax and chosen == 1 and not self.moe_router_pre_softmax:
            raise UserError(
                "with --moe-router-topk 1 each weight would be 1, and the router could not learn; "
                "add --moe-router-pre-softmax"
            )
        if is_softmax and self.moe_router_enable_expert_bias:
            raise UserError(
                "--moe-router-enable-expert-bias needs --moe-router-score-function sigmoid"
            )
        words = self.moe_layer_freq or ("1",)
        pattern = layer_pattern("--moe-layer-freq", words, layers, lambda layer, n: layer % n == 0)
        if "1" not in pattern:
            raise UserError(
                f"--moe-layer-freq gives experts to none of --num-layers {layers}; give a 1 for "
                "each layer that has them"
            )
        assign(self, moe_layer_freq=pattern if "0" in pattern else ())
        derive(self, "moe_ffn_hidden_size", dense_width)
        derive(self, "moe_router_topk_scaling_factor", 1.0)
        if not self.moe_shared_expert_intermediate_size:
            reset(self, "moe_shared_expert_gate")
        if not is_softmax:
            reset(self, "moe_router_pre_softmax")

        groups, best = self.moe_router_num_groups, self.moe_router_group_topk
        if best in (0, groups):  # every group may be chosen
            return reset(self, "moe_router_num_groups", "moe_router_group_topk")
        require_order(self, "moe_router_group_topk", "moe_router_num_groups")
        require_divisible("--num-experts", experts, "--moe-router-num-groups", groups)
        most = best * experts // groups
        if not best <= chosen <= most:
            raise UserError(
                f"with --moe-router-group-topk {best}, give --moe-router-topk from {best} to {most}"
            )


@dataclass(frozen=True, kw_only=True)
class Routing:
    """Training experts."""

    moe_router_load_balancing_type: tuple[str, ...] = flag(
        (),
        "balancing losses, over a microbatch (the default), a sample or the step",
        choices=(*BALANCING_LOSSES, "none", "sinkhorn"),
    )
    moe_aux_loss_coeff: tuple[float, ...] = flag((), "the weight of each; by default 0", **FLOAT32)
    moe_z_loss_coeff: float = flag(
        0.0, "weight of the loss on large logits of the router", **FLOAT32
    )
    moe_router_bias_update_rate: float = flag(
        0.001, "how far an expert's bias moves in a step", **FLOAT32
    )
    moe_expert_capacity_factor: float = flag(
        -1.0,
        "an expert drops tokens past this multiple of an even share; below 0, none",
        at_least=-math.inf,
        at_most=limits.EXPERTS,
    )
    moe_token_drop_policy: str = flag(
        "probs", "drop those of least weight, or the latest", choices=("probs", "position")
    )
    moe_router_dtype: str | None = flag(
        None, "type of the router's logits; by default the model's", choices=("fp32", "fp64")
    )
    moe_per_layer_logging: bool = flag(False, "also chart each layer's router losses")
    moe_use_upcycling: bool = flag(False, "begin a new run with experts made from a dense model")
    moe_upcycling_granularity: int = flag(
        0, "experts that one MLP is cut into; by default as their widths say"
    )
    moe_input_jitter_eps: float = flag(0.0, "not built, and refused with experts")
    moe_latent_size: int = flag(0, "likewise")
    moe_apply_probs_on_input: bool = flag(False, "likewise")
    moe_router_force_load_balancing: bool = flag(False, "likewise")

    @property
    def losses(self) -> dict[str, float]:
        """The coefficient of each that is on, by its label in the log."""
        kinds = self.moe_router_load_balancing_type or ("aux_loss",)
        pairs = zip(map(BALANCING_LOSSES.get, kinds), self.moe_aux_loss_coeff, strict=False)
        return {
            name: x for name, x in [*pairs, (ROUTER_Z_LOSS, self.moe_z_loss_coeff)] if name and x
        }

    def check(self) -> None:
        """For a model with experts. Any other takes these flags as having no effect."""
        kinds, weights = self.moe_router_load_balancing_type, self.moe_aux_loss_coeff
        for name in ["moe_router_load_balancing_type"] if "sinkhorn" in kinds else NOT_BUILT:
            if value := getattr(self, name):
                given = spell(Routing, name, value)
                raise UserError(f"{given} is refused: this variant is not built; remove it")
        if len(set(kinds)) < len(kinds) or (weights and len(weights) != max(1, len(kinds))):
            raise UserError(
                "name each --moe-router-load-balancing-type once, and give one "
                "--moe-aux-loss-coeff for each"
            )
        if not self.moe_expert_capacity_factor:
            raise UserError("--moe-expert-capacity-factor 0 would drop every token; remove it")
