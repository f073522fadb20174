"""The model of a checkpoint of format 1 or 2, which stored Megatron's flags in place of a spec.

This says what those stored values meant, and so it must not follow the flags when they change. Both
formats wrote each value normalised, with derived sizes filled in.
"""

from typing import Any

import msgspec

from megatron_lite import limits
from megatron_lite.config.model import ModelSpec

Stored = dict[str, Any]

# The keys of format 2, by the type of their values. A switch counts as a number.
TEXTS = {
    "position_embedding_type",
    "rope_type",
    "normalization",
    "norm_placement",
    "moe_router_score_function",
}
PATTERNS = {"no_rope_freq", "window_size", "window_attn_skip_freq", "moe_layer_freq"}
NUMBERS = {
    "rotary_base",
    "rotary_percent",
    "rotary_interleaved",
    "rotary_seq_len_interpolation_factor",
    "use_rope_scaling",
    "rope_scaling_factor",
    "rotary_scaling_factor",
    "mscale",
    "mscale_all_dim",
    "yarn_original_max_position_embeddings",
    "yarn_beta_fast",
    "yarn_beta_slow",
    "yarn_correction_range_round_to_int",
    "window_rotary_base",
    "num_layers",
    "hidden_size",
    "num_attention_heads",
    "max_position_embeddings",
    "ffn_hidden_size",
    "kv_channels",
    "group_query_attention",
    "num_query_groups",
    "qk_layernorm",
    "qk_norm_across_heads",
    "softmax_scale",
    "norm_epsilon",
    "apply_layernorm_1p",
    "embedding_norm",
    "scale_embeddings",
    "mup_embedding_mult",
    "mup_output_mult",
    "final_logit_softcapping",
    "swiglu",
    "geglu",
    "quick_geglu",
    "squared_relu",
    "tanh_gelu",
    "add_bias_linear",
    "use_te_activation_func",
    "add_qkv_bias",
    "untie_embeddings_and_output_weights",
    "mtp_num_layers",
    "num_experts",
    "moe_ffn_hidden_size",
    "moe_shared_expert_intermediate_size",
    "moe_shared_expert_gate",
    "moe_router_topk",
    "moe_router_pre_softmax",
    "moe_router_topk_scaling_factor",
    "moe_router_num_groups",
    "moe_router_group_topk",
    "moe_router_enable_expert_bias",
    "multi_latent_attention",
    "q_lora_rank",
    "kv_lora_rank",
    "qk_head_dim",
    "qk_pos_emb_head_dim",
    "v_head_dim",
    "vocabulary",
}

# What format 1, which lacks these keys, computed.
FORMAT_1_DEFAULTS: Stored = {
    "no_rope_freq": [],
    "rotary_seq_len_interpolation_factor": 1.0,
    "rope_type": None,
    "rotary_scaling_factor": 1.0,
    "mscale_all_dim": 0.0,
    "window_size": [],
    "window_attn_skip_freq": [],
    "window_rotary_base": 0.0,
    "qk_norm_across_heads": False,
    "softmax_scale": 0.0,
    "norm_placement": "before",
    "embedding_norm": False,
    "scale_embeddings": False,
    "mup_embedding_mult": 1.0,
    "mup_output_mult": 1.0,
    "final_logit_softcapping": 0.0,
    "geglu": False,
    "quick_geglu": False,
    "squared_relu": False,
    "use_te_activation_func": False,
    "mtp_num_layers": 0,
    "num_experts": 0,
    "multi_latent_attention": False,
}


def spec_of_stored_flags(stored: Stored) -> ModelSpec:
    """The spec of a manifest's `architecture`. Values that make no model raise a ValueError."""
    flags = FORMAT_1_DEFAULTS | stored
    _require_known(flags)
    if flags["num_layers"] + flags["mtp_num_layers"] > 2 * limits.LAYERS:
        raise ValueError("it has too many layers")
    norm = {
        "kind": flags["normalization"],
        "epsilon": flags["norm_epsilon"],
        "zero_centered": bool(flags["apply_layernorm_1p"]),
    }
    layers = [
        {
            "mixer": _mixer(flags, layer),
            "feed_forward": _feed_forward(flags, layer),
            "norm": norm,
            "norm_placement": flags["norm_placement"],
        }
        for layer in range(flags["num_layers"])
    ]
    model = {
        "vocab_size": flags["vocabulary"],
        "hidden_size": flags["hidden_size"],
        "context_length": flags["max_position_embeddings"],
        "learned_positions": flags["position_embedding_type"] == "learned_absolute",
        "scale_embeddings": bool(flags["scale_embeddings"]),
        "embedding_multiplier": flags["mup_embedding_mult"],
        "embedding_norm": norm if flags["embedding_norm"] else None,
        "layers": layers,
        "mtp_layers": layers[-1:] * flags["mtp_num_layers"],
        "final_norm": norm,
        "tied_embeddings": not flags["untie_embeddings_and_output_weights"],
        "output_multiplier": flags["mup_output_mult"],
        "logit_cap": flags["final_logit_softcapping"] or None,
    }
    return msgspec.convert(model, ModelSpec)


def _require_known(flags: Stored) -> None:
    """Refuse a key that neither format had, and a value of the wrong type."""
    for name, value in flags.items():
        if name in TEXTS:
            kind: Any = str | None
        elif name in PATTERNS:
            kind = list[str]
        elif name in NUMBERS:
            kind = bool | float
        else:
            raise ValueError(f"there is no flag {name:.40}")
        msgspec.convert(value, kind)


def _mixer(flags: Stored, layer: int) -> Stored:
    """One layer's attention, ordinary or latent (MLA), as the fields of its spec."""
    window = None
    if flags["window_size"] and _is_marked(flags["window_attn_skip_freq"], layer, if_empty=True):
        window = int(flags["window_size"][0]) + 1
    mixer = {
        "heads": flags["num_attention_heads"],
        "output_bias": bool(flags["add_bias_linear"]),
        "window": window,
    }
    if flags["multi_latent_attention"]:
        scales_scores = flags["rotary_scaling_factor"] > 1 and flags["mscale_all_dim"] > 0
        return mixer | {
            "type": "latent_attention",
            "query_rank": flags["q_lora_rank"] or None,
            "kv_rank": flags["kv_lora_rank"],
            "unrotated_size": flags["qk_head_dim"],
            "rotated_size": flags["qk_pos_emb_head_dim"],
            "value_size": flags["v_head_dim"],
            "norms_latents": bool(flags["qk_layernorm"]),
            "rope": _rope(flags, window),
            "context_factor": flags["rotary_scaling_factor"] if scales_scores else 1.0,
            "mscale_all_dim": flags["mscale_all_dim"] if scales_scores else 0.0,
        }
    qk_norm = None
    if flags["qk_norm_across_heads"]:
        qk_norm = "across_heads"
    elif flags["qk_layernorm"]:
        qk_norm = "per_head"
    skips_rope = _is_marked(flags["no_rope_freq"], layer, if_empty=False)
    has_rope = flags["position_embedding_type"] == "rope" and not skips_rope
    return mixer | {
        "type": "attention",
        "query_groups": flags["num_query_groups"],
        "head_size": flags["kv_channels"],
        "qkv_bias": bool(flags["add_qkv_bias"]),
        "qk_norm": qk_norm,
        "softmax_scale": flags["softmax_scale"] or None,
        "rope": _rope(flags, window) if has_rope else None,
    }


def _rope(flags: Stored, window: int | None) -> Stored:
    """The fields of a layer's `RopeSpec`. A sliding window with its own base is never scaled."""
    rope = {
        "base": flags["rotary_base"],
        "fraction": flags["rotary_percent"],
        "interleaved": bool(flags["rotary_interleaved"] or flags["multi_latent_attention"]),
    }
    if window and flags["window_rotary_base"]:
        return rope | {"base": flags["window_rotary_base"]}
    rope["linear_factor"] = flags["rotary_seq_len_interpolation_factor"]
    if flags["use_rope_scaling"]:
        rope["llama3_factor"] = flags["rope_scaling_factor"]
    if flags["rotary_scaling_factor"] > 1 and flags["rope_type"] != "rope":
        rope["yarn"] = {
            "factor": flags["rotary_scaling_factor"],
            "original_context": flags["yarn_original_max_position_embeddings"],
            "beta_fast": flags["yarn_beta_fast"],
            "beta_slow": flags["yarn_beta_slow"],
            "rounds_ramp": bool(flags["yarn_correction_range_round_to_int"]),
            "mscale": flags["mscale"],
            "mscale_all_dim": flags["mscale_all_dim"],
        }
    return rope


def _feed_forward(flags: Stored, layer: int) -> Stored:
    """One layer's MLP or mixture of experts, as the fields of its spec."""
    dense = _mlp(flags, flags["ffn_hidden_size"])
    if not flags["num_experts"] or not _is_marked(flags["moe_layer_freq"], layer, if_empty=True):
        return dense
    shared_width = flags["moe_shared_expert_intermediate_size"]
    return {
        "type": "moe",
        "experts": flags["num_experts"],
        "expert": _mlp(flags, flags["moe_ffn_hidden_size"]),
        "router": {
            "top_k": flags["moe_router_topk"],
            "score": flags["moe_router_score_function"],
            "pre_softmax": bool(flags["moe_router_pre_softmax"]),
            "weight_scale": flags["moe_router_topk_scaling_factor"],
            "groups": flags["moe_router_num_groups"] or None,
            "group_top_k": flags["moe_router_group_topk"] or None,
            "has_balancing_bias": bool(flags["moe_router_enable_expert_bias"]),
        },
        "shared": _mlp(flags, shared_width) if shared_width else None,
        "shared_gate": bool(flags["moe_shared_expert_gate"]),
        "dense": dense,
    }


def _mlp(flags: Stored, width: int) -> Stored:
    """The fields of an `MLPSpec` of this width, with the activation that the switches select."""
    activation = "gelu"
    for name in ("swiglu", "geglu", "quick_geglu", "squared_relu"):
        if flags[name]:
            activation = name
    # The tanh form of the plain GELU needs a bias, or that flag.
    lacks_bias = not (flags["add_bias_linear"] or flags["use_te_activation_func"])
    if activation == "gelu" and (lacks_bias or not flags["tanh_gelu"]):
        activation = "exact_gelu"
    if activation == "geglu" and not flags["tanh_gelu"]:
        activation = "exact_geglu"
    bias = bool(flags["add_bias_linear"])
    return {"type": "mlp", "width": width, "activation": activation, "bias": bias}


def _is_marked(pattern: list[str], layer: int, *, if_empty: bool) -> bool:
    """Whether a stored pattern, which has a "0" or a "1" for each layer, marks this layer."""
    if not pattern:
        return if_empty
    return pattern[layer] == "1"
