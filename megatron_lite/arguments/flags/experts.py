"""The flags of a mixture of experts (MoE): what its layers compute, and how they are trained."""

import math
from dataclasses import dataclass

from megatron_lite import limits
from megatron_lite.arguments.flag import (
    FLOAT32,
    assign,
    defaults_of,
    derive,
    flag,
    on_by_default,
    refuse_all,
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

# The label in the log of each load-balancing loss, by Megatron's name for it.
BALANCING_LOSSES = {
    "aux_loss": MICROBATCH_BALANCE,
    "seq_aux_loss": SEQUENCE_BALANCE,
    "global_aux_loss": GLOBAL_BALANCE,
}
# Fields of `Routing` that a dense model accepts, and that are refused with experts.
UNBUILT_VARIANTS = (
    "moe_input_jitter_eps",
    "moe_apply_probs_on_input",
)


@dataclass(frozen=True, kw_only=True)
class ExpertFlags:
    """Mixture of experts (MoE)."""

    num_experts: int = flag(
        0, "MoE: the number of routed experts that replace a layer's MLP", at_most=limits.EXPERTS
    )
    moe_layer_freq: tuple[str, ...] = flag(
        (),
        "layers that have experts: N for every Nth from the first, or a 0 or 1 for each layer, as "
        "in '[0]*3+[1]*58'; by default all",
    )
    moe_ffn_hidden_size: int = flag(
        0, "width of each routed expert; by default --ffn-hidden-size", at_most=limits.LENGTH
    )
    moe_shared_expert_intermediate_size: int = flag(
        0,
        "width of a shared expert, an MLP that every token passes beside its routed experts",
        at_most=limits.LENGTH,
    )
    moe_shared_expert_gate: bool = flag(
        False, "weigh the shared expert's output by a learned sigmoid gate of the token"
    )
    moe_latent_size: int = flag(
        0,
        "latent experts: project each token down to this width for its routed experts, and their "
        "sum up again",
        at_most=limits.WIDTH,
    )
    routed_linear_biases: bool = on_by_default(
        "give the routed experts and their router biases when the other linear layers have them",
        names=("--moe-disable-bias-linear",),
    )
    moe_router_topk: int = flag(2, "experts that the router chooses for each token")
    moe_router_score_function: str = flag(
        "softmax",
        "function that turns the router's logits into the experts' weights",
        choices=("softmax", "sigmoid"),
    )
    moe_router_pre_softmax: bool = flag(
        False, "take the router's softmax over all experts, and not only over the chosen top k"
    )
    moe_router_normalization: bool = on_by_default(
        "divide the sigmoid scores of a token's chosen experts by their sum",
        names=("--moe-router-no-normalization",),
    )
    moe_router_topk_scaling_factor: float = flag(
        1.0, "factor on the routing weights of a token's chosen experts", **FLOAT32
    )
    moe_router_num_groups: int = flag(
        0, "group-limited routing: divide the experts into this many groups of neighbours"
    )
    moe_router_group_topk: int = flag(
        0, "group-limited routing: a token chooses its experts within this many of the groups"
    )
    moe_router_group_score_topk: int = flag(
        0,
        "group-limited routing: a group's score is the sum of this many of its best experts'; by "
        "default --moe-router-topk over --moe-router-group-topk",
    )
    moe_router_enable_expert_bias: bool = flag(
        False,
        "auxiliary-loss-free balancing, as in DeepSeek-V3: add a bias to each expert's sigmoid "
        "score, which steers the choice of experts and not their weights",
    )

    def has_experts(self, layer: int) -> bool:
        """Whether this layer is an MoE layer, and not a dense one."""
        return self.num_experts > 0 and is_marked(self.moe_layer_freq, layer, if_empty=True)

    # `Architecture.__post_init__` calls `_normalise_experts`.

    def _normalise_experts(self, layers: int, dense_width: int) -> None:
        """Check these flags, fill in the derived sizes, and reset what has no effect."""
        if not self.num_experts:
            reset(self, *defaults_of(ExpertFlags))
            return
        self._normalise_router()
        self._normalise_moe_layers(layers)
        self._normalise_router_groups()
        derive(self, "moe_ffn_hidden_size", dense_width)
        if not self.moe_shared_expert_intermediate_size:
            reset(self, "moe_shared_expert_gate")

    def _normalise_router(self) -> None:
        """Check the router's top k against its score function, and reset what that ignores."""
        top_k = self.moe_router_topk
        if not 1 <= top_k <= self.num_experts:
            raise UserError(
                f"--moe-router-topk {top_k} must be from 1 to --num-experts {self.num_experts}"
            )
        derive(self, "moe_router_topk_scaling_factor", 1.0)
        if self.moe_router_score_function != "sigmoid" or top_k == 1:
            reset(self, "moe_router_normalization")
        if self.moe_router_score_function == "sigmoid":
            reset(self, "moe_router_pre_softmax")
            return
        if top_k == 1 and not self.moe_router_pre_softmax:
            raise UserError(
                "with --moe-router-topk 1 each weight would be 1, and the router could not learn; "
                "add --moe-router-pre-softmax"
            )
        if self.moe_router_enable_expert_bias:
            raise UserError(
                "--moe-router-enable-expert-bias needs --moe-router-score-function sigmoid"
            )

    def _normalise_moe_layers(self, layers: int) -> None:
        """Spell the MoE layers as a 0 or 1 for each layer, or as () if all have experts."""
        if not self.moe_layer_freq:
            return
        pattern = layer_pattern(
            "--moe-layer-freq", self.moe_layer_freq, layers, lambda layer, n: layer % n == 0
        )
        if "1" not in pattern:
            raise UserError(
                f"--moe-layer-freq gives experts to none of --num-layers {layers}; give a 1 for "
                "each layer that has them"
            )
        assign(self, moe_layer_freq=pattern if "0" in pattern else ())

    def _normalise_router_groups(self) -> None:
        """Check group-limited routing, or reset its flags if they leave every group open."""
        groups = self.moe_router_num_groups
        chosen_groups = self.moe_router_group_topk
        if chosen_groups in (0, groups):
            reset(self, "moe_router_num_groups", "moe_router_group_topk")
            reset(self, "moe_router_group_score_topk")
            return
        require_order(self, "moe_router_group_topk", "moe_router_num_groups")
        require_divisible("--num-experts", self.num_experts, "--moe-router-num-groups", groups)
        open_experts = chosen_groups * self.num_experts // groups
        if not chosen_groups <= self.moe_router_topk <= open_experts:
            raise UserError(
                f"with --moe-router-group-topk {chosen_groups}, give --moe-router-topk from "
                f"{chosen_groups} to {open_experts}"
            )
        group_size = self.num_experts // groups
        if self.moe_router_group_score_topk > group_size:
            raise UserError(
                f"a group has {group_size} experts; give no larger --moe-router-group-score-topk"
            )
        if self.moe_router_group_score_topk == self.moe_router_topk // chosen_groups:
            reset(self, "moe_router_group_score_topk")


@dataclass(frozen=True, kw_only=True)
class Routing:
    """Training an MoE: load balancing, token dropping and upcycling."""

    moe_router_load_balancing_type: tuple[str, ...] = flag(
        (),
        "auxiliary losses that balance the experts' load: aux_loss (the default) over a "
        "microbatch, seq_aux_loss over each sample, and global_aux_loss over the step; sinkhorn "
        "is refused",
        choices=(*BALANCING_LOSSES, "none", "sinkhorn"),
    )
    moe_aux_loss_coeff: tuple[float, ...] = flag(
        (), "weight of each loss in --moe-router-load-balancing-type; by default 0", **FLOAT32
    )
    moe_z_loss_coeff: float = flag(
        0.0, "weight of the router's z-loss, which keeps its logits small", **FLOAT32
    )
    moe_router_bias_update_rate: float = flag(
        0.001, "how far each bias of --moe-router-enable-expert-bias moves in a step", **FLOAT32
    )
    moe_expert_capacity_factor: float = flag(
        -1.0,
        "an expert drops the tokens past this multiple of an even share; below 0, it drops none",
        at_least=-math.inf,
        at_most=limits.EXPERTS,
    )
    moe_token_drop_policy: str = flag(
        "probs",
        "tokens that a full expert drops: probs those of least routing weight, and position the "
        "latest",
        choices=("probs", "position"),
    )
    moe_router_dtype: str | None = flag(
        None, "dtype of the router's logits; by default the model's", choices=("fp32", "fp64")
    )
    moe_per_layer_logging: bool = flag(False, "also chart the router's losses for each MoE layer")
    moe_use_upcycling: bool = flag(
        False, "upcycling: begin a new run with experts that are made from a dense model's MLPs"
    )
    moe_upcycling_granularity: int = flag(
        0,
        "experts that upcycling cuts one dense MLP into; by default --ffn-hidden-size over "
        "--moe-ffn-hidden-size",
    )
    moe_input_jitter_eps: float = flag(
        0.0, "noise on the router's input; not built, and refused with experts"
    )
    moe_apply_probs_on_input: bool = flag(
        False, "weigh the experts' inputs, not their outputs; not built, and refused with experts"
    )
    moe_router_force_load_balancing: bool = flag(
        False, "for benchmarks: replace the router's logits by noise, which balances the experts"
    )

    @property
    def losses(self) -> dict[str, float]:
        """The weight of each of the router's losses that is on, by its label in the log."""
        kinds = self.moe_router_load_balancing_type or ("aux_loss",)
        losses = {}
        # With no weights given, no balancing loss is on.
        for kind, weight in zip(kinds, self.moe_aux_loss_coeff, strict=False):
            if kind in BALANCING_LOSSES and weight:
                losses[BALANCING_LOSSES[kind]] = weight
        if self.moe_z_loss_coeff:
            losses[ROUTER_Z_LOSS] = self.moe_z_loss_coeff
        return losses

    def refusals(self) -> list[str]:
        """A line for each of these flags that asks for a variant of the MoE which is not built."""
        names = [name for name in UNBUILT_VARIANTS if getattr(self, name)]
        if "sinkhorn" in self.moe_router_load_balancing_type:
            names.append("moe_router_load_balancing_type")
        given = [spell(Routing, name, getattr(self, name)) for name in names]
        return [f"{words} is refused: this variant is not built; remove it" for words in given]

    def check(self) -> None:
        """Refuse flags that an MoE cannot train with. In a dense model they have no effect."""
        refuse_all(self.refusals())
        kinds = self.moe_router_load_balancing_type
        weights = self.moe_aux_loss_coeff
        repeats_a_kind = len(set(kinds)) < len(kinds)
        weights_match = not weights or len(weights) == max(1, len(kinds))
        if repeats_a_kind or not weights_match:
            raise UserError(
                "name each --moe-router-load-balancing-type once, and give one "
                "--moe-aux-loss-coeff for each"
            )
        if self.moe_expert_capacity_factor == 0:
            raise UserError("--moe-expert-capacity-factor 0 would drop every token; remove it")
