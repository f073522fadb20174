"""Saying which flags have no effect in this run, and which are met in another way."""

import re
from typing import Any

from megatron_lite.flags.flag import flags_of, names_of
from megatron_lite.flags.sections import TRAINING_SECTIONS
from megatron_lite.messages import log
from megatron_lite.settings.frozen import Settings

OPTIONS = {item.name: names_of(item)[0] for each in TRAINING_SECTIONS for item in flags_of(each)}


def report_idle_flags(settings: Settings) -> None:
    """Flags that tune something which this run does not use."""
    architecture, precision = settings.architecture, settings.precision
    parallel, optimizer, fp8 = settings.parallel, settings.optimizer, settings.model.fp8
    kinds = "rope_type", "position_embedding_type"
    asks_for_yarn = [name for name in kinds if settings.given.get(name) == "yarn"]
    needs = {
        "--recompute-granularity full": (
            settings.model.recompute_granularity == "full",
            "recompute_(method|num_layers)",
        ),
        "--fp16": (precision.fp16, "(initial_|min_)?loss_scale.*|hysteresis"),
        "--bf16": (precision.bf16, "grad_reduce_in_bf16"),
        "--optimizer muon": (optimizer.optimizer == "muon", "muon_.*"),
        "--use-mup": ("use_mup" in settings.given, "mup_.*"),
        "--multiple-validation-sets": (settings.data.multiple_validation_sets, "validation_set_.*"),
        "a pipeline": (settings.layout.pipeline > 1, ".*virtual.*|pipeline_(schedule|.*_layout)"),
        "--use-megatron-fsdp": (parallel.use_megatron_fsdp, ".*_sharding_strategy"),
        "--use-torch-fsdp2": (False, "torch_fsdp2_.*"),
        "a distributed optimizer": (parallel.zero_stage, ".*_optimizer_instances"),
        "--fp8-format": (fp8.fp8_format, "fp8_.*|.*_layers_.*bf16"),
        "--first-last-layers-bf16": (
            fp8.first_last_layers_bf16 or not fp8.fp8_format,
            ".*_at_.*_bf16",
        ),
        "--use-precision-aware-optimizer": (optimizer.use_precision_aware_optimizer, "exp_avg_.*"),
        "bf16 for --exp-avg-dtype or --exp-avg-sq-dtype": (
            optimizer.bf16_states,
            "use_precision_.*",
        ),
        "--group-query-attention": (
            "group_query_attention" in settings.given or settings.hub_model,
            "num_query_groups",
        ),
        "rotary positions": (
            architecture.is_rotary or settings.given.get("position_embedding_type") == "rope",
            ".*rotary_(?!scaling).*|.*rope_scaling.*|no_rope_freq",
        ),
        "a layer with a --window-size": (architecture.window_size, "window_(?!size).*"),
        "--num-experts": (architecture.num_experts, "moe_.*|expert_tensor.*"),
        "--multi-latent-attention": (
            architecture.multi_latent_attention,
            ".*_lora_rank|.*_head_dim",
        ),
        "the usual attention": (
            not architecture.multi_latent_attention,
            "kv_channels|add_qkv_bias",
        ),
        "YaRN, which is --rope-type yarn with a --rotary-scaling-factor above 1": (
            architecture.rotary_scaling_factor > 1,
            "|".join(["rotary_scaling_factor|mscale.*|yarn_.*", *asks_for_yarn]),
        ),
        "--mtp-num-layers": (architecture.mtp_num_layers, "mtp_loss_.*"),
        "--dataloader-type cyclic": (settings.data.dataloader_type == "cyclic", "data_sharding"),
        "--sft": (settings.data.sft, "sft_packing"),
        "--rollback-on-spike": (settings.guards.rollback_on_spike, "max_rollbacks"),
        "--lr-decay-style WSD": (settings.schedule.lr_decay_style == "WSD", "lr_wsd_.*"),
        "data files, which the recipe's dataset replaces": (
            not settings.recipe.dataset,
            ".*data_(args_|cache_)?path|split|mock_data|multiple_validation_sets|dataloader_type",
        ),
    }
    if architecture.num_experts:
        needs |= _needs_of_experts(settings)
    for need, (is_met, pattern) in needs.items():
        idle = [OPTIONS[name] for name in settings.given if re.fullmatch(pattern, name)]
        if idle and not is_met:
            log.warning("these flags have no effect without %s: %s", need, " ".join(idle))


def report_substitutes(settings: Settings) -> None:
    """What is asked for and met in another way."""
    parallel, optimizer, fp8 = settings.parallel, settings.optimizer, settings.model.fp8
    is_piped, instances = settings.layout.pipeline > 1, settings.layout.instances
    moments = {optimizer.exp_avg_dtype, optimizer.exp_avg_sq_dtype}
    notices = {
        "FP8's scales come from each tensor's current values, and are not delayed; "
        "--fp8-recipe tensorwise says so": fp8.fp8_format and fp8.fp8_recipe == "delayed",
        "--first-last-layers-bf16 leaves no layer with FP8": fp8.fp8_format
        and not fp8.layers(settings.architecture.num_layers),
        "in a pipeline a stage's weights stay gathered, as with optim_grads": is_piped
        and parallel.use_megatron_fsdp
        and parallel.data_parallel_sharding_strategy == "optim_grads_params",
        f"--num-distributed-optimizer-instances must divide the data ranks, so it is {instances}": (
            parallel.zero_stage and instances != parallel.num_distributed_optimizer_instances
        ),
        "multi-token prediction runs in the last chunk, with the loss": is_piped
        and re.search(r"m.*\|", parallel.pipeline_model_parallel_layout or ""),
        "a moment that is asked for in fp16 or fp8 is kept in fp32; bf16 would halve it": (
            optimizer.use_precision_aware_optimizer and moments & {"fp16", "fp8"}
        ),
        "--adam-impl apex has no effect on moments in bf16": optimizer.bf16_states
        and optimizer.adam_impl == "apex",
    }
    for notice in filter(notices.get, notices):
        log.warning("%s", notice)


def _needs_of_experts(settings: Settings) -> dict[str, tuple[Any, str]]:
    model, routing, given = settings.architecture, settings.model.routing, settings.given
    kinds = set(routing.moe_router_load_balancing_type)
    return {
        "a shared expert": (model.moe_shared_expert_intermediate_size, "moe_shared_expert_gate"),
        "a softmax": (model.moe_router_score_function == "softmax", "moe_router_pre_softmax"),
        "--moe-router-group-topk": (
            given.get("moe_router_group_topk") or settings.hub_model,
            ".*_num_groups",
        ),
        "--moe-router-enable-expert-bias": (model.moe_router_enable_expert_bias, ".*_update_rate"),
        "--moe-expert-capacity-factor": (routing.moe_expert_capacity_factor > 0, ".*_drop_policy"),
        "--moe-use-upcycling": (routing.moe_use_upcycling, "moe_upcycling_granularity"),
        "--moe-aux-loss-coeff": (
            routing.moe_aux_loss_coeff or kinds == {"none"},
            ".*balancing_type",
        ),
        "a balancing loss": (kinds != {"none"}, "moe_aux_loss_coeff"),
    }
