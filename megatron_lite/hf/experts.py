"""What the families with experts say in `config.json` beyond their sizes, both ways."""

from collections.abc import Mapping
from typing import Any

from megatron_lite import limits
from megatron_lite.flags.model import Architecture
from megatron_lite.hf.families import DEEPSEEK_V3, MIXTRAL, Family


def expert_flags(config: Mapping[str, Any], family: Family) -> dict[str, Any]:
    if family is MIXTRAL:
        return {}
    layers = range(min(config["num_hidden_layers"], limits.LAYERS))
    if family is DEEPSEEK_V3:
        is_sparse = [layer >= config["first_k_dense_replace"] for layer in layers]
        values = _deepseek_flags(config) if any(is_sparse) else {}
        values["q_lora_rank"] = config["q_lora_rank"] or 0
    else:
        step, dense = config.get("decoder_sparse_step", 1), config.get("mlp_only_layers") or ()
        is_sparse = [layer not in dense and (layer + 1) % step == 0 for layer in layers]
        values = {"moe_router_pre_softmax": not config.get("norm_topk_prob")}
    values["moe_layer_freq"] = tuple(str(int(each)) for each in is_sparse)
    return values if any(is_sparse) else values | {"num_experts": 0}


def _deepseek_flags(config: Mapping[str, Any]) -> dict[str, Any]:
    chosen, groups, best = config["num_experts_per_tok"], config["n_group"], config["topk_group"]
    if bool(config["norm_topk_prob"]) != (chosen > 1):
        raise ValueError("its norm_topk_prob must be true, but for one expert a token")
    if best < groups and chosen // best != 2:
        raise ValueError(
            f"transformers judges a group of experts by its best 2, and Megatron by its best "
            f"{chosen // best}: the experts for a token over the groups for a token"
        )
    shared = config["moe_intermediate_size"] * int(config["n_shared_experts"] or 0)
    return {
        "moe_router_num_groups": groups,
        "moe_router_group_topk": best,
        "moe_router_topk_scaling_factor": float(config["routed_scaling_factor"]),
        "moe_shared_expert_intermediate_size": shared,
    }


def expert_config(architecture: Architecture, family: Family) -> dict[str, Any]:
    dense = [n for n in range(architecture.num_layers) if not architecture.has_experts(n)]
    if family is MIXTRAL:
        return {} if dense else {"intermediate_size": architecture.moe_ffn_hidden_size}
    if family is not DEEPSEEK_V3:
        return {
            "mlp_only_layers": dense,
            "norm_topk_prob": not architecture.moe_router_pre_softmax,
            "qkv_bias": architecture.add_qkv_bias and not architecture.qk_layernorm,
        }
    width = architecture.moe_ffn_hidden_size or 1
    return {
        "rms_norm_eps": DEEPSEEK_V3.required["rms_norm_eps"],
        "q_lora_rank": architecture.q_lora_rank or None,
        "first_k_dense_replace": len(dense),
        "n_routed_experts": architecture.num_experts or 2,
        "moe_intermediate_size": width,
        "n_shared_experts": architecture.moe_shared_expert_intermediate_size // width,
        "n_group": architecture.moe_router_num_groups or 1,
        "topk_group": architecture.moe_router_group_topk or 1,
        "norm_topk_prob": architecture.moe_router_topk > 1,
        "routed_scaling_factor": architecture.moe_router_topk_scaling_factor,
        "num_nextn_predict_layers": 0,
    }
