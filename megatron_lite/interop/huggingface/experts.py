"""The keys of `config.json` for mixtures of experts (MoE) that stand for no single flag.

Mixtral has experts in every layer. Qwen lists its dense layers in `mlp_only_layers`, and
DeepSeek-V3 counts its leading dense layers in `first_k_dense_replace`.
"""

from typing import Any

from megatron_lite.arguments.flags.hybrid import EXPERTS
from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.model_spec import FlagValues
from megatron_lite.interop.huggingface.family import Config, Family
from megatron_lite.interop.huggingface.layer_types import layer_numbers, symbols_of
from megatron_lite.interop.huggingface.plain_keys import EXPERT_NUMBERS, number_config, number_flags

SCORED_IN_GROUP = 2  # transformers judges a group of experts by so many of its best


def has_one_mlp_width(family: Family) -> bool:
    """Whether the family has no dense layers, and so only one key for the width of an MLP."""
    has_both = family.has("intermediate_size") and family.has("moe_intermediate_size")
    return family.has("num_experts_per_tok") and not has_both


def expert_flags(config: Config, family: Family) -> FlagValues:
    """The flags of the experts and their router. A model of dense layers needs none of the keys."""
    if not family.has("num_experts_per_tok"):
        return {}
    has_experts = _layers_with_experts(config, family)
    if not any(has_experts):
        return {}

    flags = number_flags(config, family, EXPERT_NUMBERS)
    flags["moe_layer_freq"] = [str([int(mark) for mark in has_experts])]
    if not family.has("intermediate_size"):
        flags["ffn_hidden_size"] = flags["moe_ffn_hidden_size"]
    if family.has("n_shared_experts"):
        count = int(config["n_shared_experts"] or 0)
        flags["moe_shared_expert_intermediate_size"] = config["moe_intermediate_size"] * count
    if family.has("n_group"):
        flags |= _sigmoid_router_flags(config)
    return flags


def expert_config(architecture: Architecture, family: Family) -> dict[str, Any]:
    """The keys that say which layers have experts, and how they route and share."""
    layers = range(architecture.num_layers)
    dense_layers = [layer for layer in layers if not architecture.has_experts(layer)]
    expert_width = architecture.moe_ffn_hidden_size or 1

    config = number_config(architecture, family, EXPERT_NUMBERS)
    if has_one_mlp_width(family) and family.has("intermediate_size"):
        config["intermediate_size"] = expert_width
    if family.has("mlp_only_layers"):
        config["mlp_only_layers"] = dense_layers
    if family.has("first_k_dense_replace"):
        config["first_k_dense_replace"] = len(dense_layers)
    if family.has("n_routed_experts"):  # even a dense model needs as many as a token would choose
        config["n_routed_experts"] = architecture.num_experts or architecture.moe_router_topk
    if family.has("n_shared_experts"):
        shared_width = architecture.moe_shared_expert_intermediate_size
        config["n_shared_experts"] = shared_width // expert_width
    if family.has("moe_shared_expert_intermediate_size"):  # for a model with none, it holds zeros
        shared_width = architecture.moe_shared_expert_intermediate_size
        config["moe_shared_expert_intermediate_size"] = shared_width or expert_width
    if family.has("n_group"):
        has_several = architecture.moe_router_topk > 1
        config["norm_topk_prob"] = has_several and architecture.moe_router_normalization
    return config


def _layers_with_experts(config: Config, family: Family) -> list[bool]:
    """For each layer, whether config.json gives it experts."""
    if family.has("layers_block_type"):
        return [symbol == EXPERTS for symbol in symbols_of(config, "layers_block_type")]
    return [_has_experts(config, family, layer) for layer in layer_numbers(config)]


def _has_experts(config: Config, family: Family, layer: int) -> bool:
    """Whether config.json gives experts to this layer of two branches, counted from 0."""
    if family.has("first_k_dense_replace"):
        return layer >= config["first_k_dense_replace"]
    if not family.has("mlp_only_layers"):
        return True
    if config["num_experts"] == 0 or layer in (config["mlp_only_layers"] or ()):
        return False
    return (layer + 1) % config["decoder_sparse_step"] == 0


def _sigmoid_router_flags(config: Config) -> FlagValues:
    """The flags that make our sigmoid router weigh experts, and judge groups, as transformers'."""
    if config["norm_topk_prob"] and config["num_experts_per_tok"] == 1:
        raise ValueError(
            "its norm_topk_prob makes the weight of a token's only expert 1, so that the router "
            "could not learn"
        )
    return {
        "moe_router_normalization": bool(config["norm_topk_prob"]),
        "moe_router_group_score_topk": SCORED_IN_GROUP,
    }
