"""The keys of `config.json` for mixtures of experts (MoE) that stand for no single flag.

Mixtral has experts in every layer. Qwen lists its dense layers in `mlp_only_layers`, and
DeepSeek-V3 counts its leading dense layers in `first_k_dense_replace`.
"""

from typing import Any

from megatron_lite import limits
from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.model_spec import FlagValues
from megatron_lite.interop.huggingface.family import Config, Family


def shares_mlp_width(family: Family) -> bool:
    """Whether the family has no dense layers, so that `intermediate_size` is an expert's width."""
    return family.has("num_experts_per_tok") and not family.has("moe_intermediate_size")


def without_idle_routing(config: dict[str, Any], family: Family) -> dict[str, Any]:
    """The config with neutral keys of routing, which may be null, if all its layers are dense."""
    if not family.has("first_k_dense_replace"):
        return config
    if config["first_k_dense_replace"] < config["num_hidden_layers"]:
        return config
    return config | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1}


def expert_flags(config: Config, family: Family) -> FlagValues:
    """The flags that say which layers have experts, and how wide a shared expert is."""
    if not family.has("moe_intermediate_size"):
        return {}
    layers = range(min(config["num_hidden_layers"], limits.LAYERS))
    has_experts = [_has_experts(config, family, layer) for layer in layers]
    if not any(has_experts):
        return {"num_experts": 0}

    flags: FlagValues = {"moe_layer_freq": [str(int(mark)) for mark in has_experts]}
    if family.has("n_group"):
        _require_megatrons_routing(config)
    if family.has("n_shared_experts"):
        count = int(config["n_shared_experts"] or 0)
        flags["moe_shared_expert_intermediate_size"] = config["moe_intermediate_size"] * count
    return flags


def expert_config(architecture: Architecture, family: Family) -> dict[str, Any]:
    """The keys that say which layers have experts, and how they route and share."""
    layers = range(architecture.num_layers)
    dense_layers = [layer for layer in layers if not architecture.has_experts(layer)]
    expert_width = architecture.moe_ffn_hidden_size or 1

    config: dict[str, Any] = {}
    if shares_mlp_width(family):
        config["intermediate_size"] = expert_width
    if family.has("mlp_only_layers"):
        config["mlp_only_layers"] = dense_layers
    if family.has("first_k_dense_replace"):
        config["first_k_dense_replace"] = len(dense_layers)
        config["num_nextn_predict_layers"] = 0  # multi-token prediction is not exported
    if family.has("n_routed_experts"):  # even a dense model needs as many as a token would choose
        config["n_routed_experts"] = architecture.num_experts or architecture.moe_router_topk
    if family.has("n_shared_experts"):
        shared_width = architecture.moe_shared_expert_intermediate_size
        config["n_shared_experts"] = shared_width // expert_width
    if family.has("n_group"):
        config["norm_topk_prob"] = architecture.moe_router_topk > 1
    return config


def _has_experts(config: Config, family: Family, layer: int) -> bool:
    """Whether config.json gives experts to this layer, counted from 0."""
    if family.has("first_k_dense_replace"):
        return layer >= config["first_k_dense_replace"]
    if not family.has("mlp_only_layers"):
        return True
    if layer in (config["mlp_only_layers"] or ()):
        return False
    return (layer + 1) % config["decoder_sparse_step"] == 0


def _require_megatrons_routing(config: Config) -> None:
    """Refuse a group-limited sigmoid router that transformers and Megatron compute differently."""
    top_k = config["num_experts_per_tok"]
    if bool(config["norm_topk_prob"]) != (top_k > 1):
        raise ValueError("its norm_topk_prob must be true, but for one expert a token")
    scored_per_group = top_k // config["topk_group"]
    if config["topk_group"] < config["n_group"] and scored_per_group != 2:
        raise ValueError(
            f"transformers judges a group of experts by its best 2, and Megatron by its best "
            f"{scored_per_group}: the experts for a token over the groups for a token"
        )
