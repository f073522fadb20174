"""Translation from the flags of how a model is trained to the core's `ModelOptions`."""

from functools import lru_cache

from megatron_lite.arguments.flags.experts import Routing
from megatron_lite.arguments.flags.fp8 import Fp8Config
from megatron_lite.arguments.flags.model_options import RECOMPUTED_MODULES, ModelOptionFlags
from megatron_lite.config.model_options import (
    Fp8Options,
    Initialisation,
    ModelOptions,
    QkClipOptions,
    Recomputation,
    RoutingOptions,
)


@lru_cache(maxsize=16)
def model_options(flags: ModelOptionFlags) -> ModelOptions:
    """The options that the flags describe."""
    return ModelOptions(
        initialisation=_initialisation(flags),
        hidden_dropout=flags.hidden_dropout,
        attention_dropout=flags.attention_dropout,
        z_loss_weight=flags.z_loss_coeff,
        mtp_loss_weight=flags.mtp_loss_scaling_factor,
        vocab_multiple=flags.make_vocab_size_divisible_by,
        watches_logits=flags.qk_clip or flags.log_max_attention_logit,
        qk_clip=_qk_clip(flags),
        routing=_routing(flags.routing),
        recomputation=_recomputation(flags),
        fp8=_fp8(flags.fp8),
    )


def _initialisation(flags: ModelOptionFlags) -> Initialisation:
    embedding_std = flags.embedding_init_method_std
    if embedding_std is None:
        embedding_std = flags.init_method_std
    output_layer_std = flags.output_layer_std
    if output_layer_std is None:
        output_layer_std = flags.init_method_std
    if flags.zero_init_projections:
        output_layer_std = 0.0
    return Initialisation(
        std=flags.init_method_std,
        embedding_std=embedding_std,
        output_layer_std=output_layer_std,
        zeroes_projections=flags.zero_init_projections,
        counts_one_branch=flags.is_hybrid_model,
    )


def _qk_clip(flags: ModelOptionFlags) -> QkClipOptions | None:
    if not flags.qk_clip:
        return None
    return QkClipOptions(threshold=flags.qk_clip_threshold, alpha=flags.qk_clip_alpha)


def _routing(flags: Routing) -> RoutingOptions:
    capacity_factor = flags.moe_expert_capacity_factor
    return RoutingOptions(
        losses=tuple(flags.losses.items()),
        bias_update_rate=flags.moe_router_bias_update_rate,
        capacity_factor=capacity_factor if capacity_factor > 0 else None,
        drop_policy=flags.moe_token_drop_policy,
        logits_dtype=flags.moe_router_dtype,
        is_random=flags.moe_router_force_load_balancing,
    )


def _recomputation(flags: ModelOptionFlags) -> Recomputation:
    if not flags.recompute_granularity:
        return Recomputation()
    if flags.recompute_granularity == "selective":
        return Recomputation(modules=_recomputed_modules(flags.recompute_modules))
    if flags.recompute_method == "block":
        return Recomputation(method="block", layers=flags.recompute_num_layers)
    return Recomputation(method="uniform", layers=flags.recompute_num_layers)


def _recomputed_modules(names: tuple[str, ...]) -> frozenset[str]:
    """The parts to recompute, without those that lie within another of them."""
    modules = set(names) & set(RECOMPUTED_MODULES)
    if "moe" in modules:
        modules -= {"moe_act", "shared_experts"}
    return frozenset(modules)


def _fp8(flags: Fp8Config) -> Fp8Options:
    if not flags.fp8_format:
        return Fp8Options()
    mode = f"{flags.fp8_format} {flags.fp8_recipe}"
    if flags.fp8_wgrad:
        mode += " wgrad"
    if not flags.first_last_layers_bf16:
        return Fp8Options(mode=mode, skips_mtp=flags.keep_mtp_in_bf16)
    return Fp8Options(
        mode=mode,
        skip_first=flags.num_layers_at_start_in_bf16,
        skip_last=flags.num_layers_at_end_in_bf16,
        skips_mtp=flags.keep_mtp_in_bf16,
    )
