"""Between a Hugging Face `config.json` and our architecture flags.

Most keys stand for one flag, and the tables here serve both ways. The rule: a model is exported
only if its `config.json` reads back as the same architecture.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megatron_lite import limits
from megatron_lite.arguments.flag import spell
from megatron_lite.arguments.flags.model import ACTIVATIONS, Architecture
from megatron_lite.arguments.model_spec import differing_flags
from megatron_lite.interop.huggingface import families
from megatron_lite.interop.huggingface.families import (
    DEEPSEEK_V3,
    FAMILIES,
    GEMMA3,
    GPT2,
    LLAMA,
    MIXTRAL,
    Family,
)
from megatron_lite.interop.huggingface.positions import position_config, position_flags
from megatron_lite.messages import UserError

# Our flag, with its keys. A family has those for which it has a default.
NUMBERS = {
    "vocabulary": "vocab_size",
    "num_layers": "num_hidden_layers n_layer",
    "hidden_size": "hidden_size n_embd",
    "num_attention_heads": "num_attention_heads n_head",
    "num_query_groups": "num_key_value_heads",
    "kv_channels": "head_dim",
    "ffn_hidden_size": "intermediate_size n_inner",
    "max_position_embeddings": "max_position_embeddings n_positions",
    "norm_epsilon": "rms_norm_eps layer_norm_epsilon",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_experts": "num_experts num_local_experts n_routed_experts",
    "moe_router_topk": "num_experts_per_tok",
    "moe_ffn_hidden_size": "moe_intermediate_size",
    "moe_shared_expert_intermediate_size": "shared_expert_intermediate_size",
    "moe_router_num_groups": "n_group",
    "moe_router_group_topk": "topk_group",
    "moe_router_topk_scaling_factor": "routed_scaling_factor",
    "q_lora_rank": "q_lora_rank",
    "kv_lora_rank": "kv_lora_rank",
    "qk_head_dim": "qk_nope_head_dim",
    "qk_pos_emb_head_dim": "qk_rope_head_dim",
    "v_head_dim": "v_head_dim",
}
MAY_BE_NULL = "n_inner", "num_key_value_heads", "head_dim", "q_lora_rank", "final_logit_softcapping"
WHOLE_HEADS = GPT2, LLAMA, GEMMA3  # where transformers wants the heads to divide the hidden size
# Their key, with our flag and whether that says the opposite.
SWITCHES = {
    "tie_word_embeddings": ("untie_embeddings_and_output_weights", True),
    "attention_bias": ("add_bias_linear", False),
    "mlp_bias": ("add_bias_linear", False),
    "qkv_bias": ("add_qkv_bias", False),
    "norm_topk_prob": ("moe_router_pre_softmax", True),
}
# Their names, with our flags for a plain MLP and for a gated one. Export takes the first that fits.
PLAIN_ACTIVATIONS: dict[str, dict[str, bool]] = {
    "gelu_new": {}, "gelu_pytorch_tanh": {}, "gelu_fast": {}, "gelu": {"tanh_gelu": False},
    "relu2": {"squared_relu": True},
}  # fmt: skip
GATED_ACTIVATIONS = {
    "silu": {"swiglu": True}, "gelu_pytorch_tanh": {"geglu": True}, "gelu_new": {"geglu": True},
    "gelu": {"geglu": True, "tanh_gelu": False}, "quick_gelu": {"quick_geglu": True},
}  # fmt: skip


def from_config(given: Mapping[str, Any]) -> tuple[Family, Architecture]:
    """Raises ValueError with what we cannot follow."""
    family = FAMILIES.get(str(given.get("model_type")))
    if family is None:
        raise ValueError(
            f"its model_type is {given.get('model_type')!r}; use one of {', '.join(FAMILIES)}"
        )
    config = {**family.defaults, **given}
    config |= {key: given[other] for other, key in family.synonyms.items() if other in given}
    if family in (families.QWEN2, families.QWEN3) and "num_key_value_heads" not in given:
        config["num_key_value_heads"] = min(32, config["num_attention_heads"])
    families.require_values(config, family.required)
    if family is LLAMA and bool(config["attention_bias"]) != bool(config["mlp_bias"]):
        raise ValueError("its attention_bias and mlp_bias differ; only both or neither is known")

    if family is DEEPSEEK_V3 and config["first_k_dense_replace"] >= config["num_hidden_layers"]:
        config |= {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1}  # nothing is routed

    values = dict(family.implied)
    for key, flag in _numbers(family).items():
        if config[key] or key not in MAY_BE_NULL:
            kind = float if isinstance(getattr(Architecture, flag, 0), float) else int
            values[flag] = _positive(config, key, kind)
    for key in SWITCHES.keys() & family.defaults:
        flag, is_opposite = SWITCHES[key]
        values[flag] = bool(config[key]) != is_opposite
    key, activations = _activations(family)
    if config[key] not in activations:
        raise ValueError(f"its {key} is {config[key]!r}; only {', '.join(activations)} are known")
    values |= activations[config[key]]
    if family is not GPT2:
        values |= position_flags(config, family)
    if family is GEMMA3:
        values["softmax_scale"] = _positive(config, "query_pre_attn_scalar", float) ** -0.5
    if "moe_intermediate_size" in family.defaults:
        values |= _expert_flags(config, family)
    return family, Architecture(**values, group_query_attention="num_query_groups" in values)


def dropout_flags(config: Mapping[str, Any], family: Family) -> dict[str, Any]:
    """The model's rates of dropout. Of the families, only GPT-2 has any outside attention."""
    if family is GPT2:
        return {
            "hidden_dropout": config.get("resid_pdrop", 0.1),
            "attention_dropout": config.get("attn_pdrop", 0.1),
        }
    return {"hidden_dropout": 0.0, "attention_dropout": config.get("attention_dropout") or 0.0}


def to_config(
    architecture: Architecture, recipe: dict[str, Any] | None = None
) -> tuple[Family, dict[str, Any]]:
    """The family that computes the same function, or a refusal that names the flag in the way."""
    if recipe and recipe["changes_model"]:
        raise UserError(
            f"transformers has no model with the parts of the recipe {recipe['name']}; "
            "tools/generate.py and tools/evaluate.py run it, given --recipe"
        )
    family = _nearest_family(architecture)
    config: dict[str, Any] = {"model_type": family.model_type, "architectures": [family.class_name]}
    for key, flag in _numbers(family).items():
        config[key] = getattr(architecture, flag) or (None if key in MAY_BE_NULL else 1)
    for key, (flag, is_opposite) in SWITCHES.items():
        if key in family.defaults:
            config[key] = getattr(architecture, flag) != is_opposite
    key, activations = _activations(family)
    own = {name: True for name in ACTIVATIONS if getattr(architecture, name)}
    own |= {} if architecture.tanh_gelu else {"tanh_gelu": False}
    config[key] = next((x for x in activations if activations[x] == own), family.defaults[key])
    if family is not GPT2:
        config |= position_config(architecture, family)
    if family is GEMMA3:
        scale = architecture.softmax_scale or architecture.kv_channels**-0.5
        config["query_pre_attn_scalar"] = max(1, round(max(scale, 1e-9) ** -2))
    if "num_experts_per_tok" in family.defaults:
        config |= _expert_config(architecture, family)

    refusal = f"{family.class_name}, the nearest class, cannot express"
    try:
        obstacle = _obstacle(architecture, family, config)
    except (ValueError, UserError) as error:
        raise UserError(f"{refusal} this model: {error}") from None
    if obstacle:
        flag = spell(Architecture, obstacle, getattr(architecture, obstacle))
        raise UserError(f"{refusal} a model with {flag}")
    return family, config


def _numbers(family: Family) -> dict[str, str]:
    """Its keys that hold a number, each with our flag."""
    flags = {key: flag for flag, keys in NUMBERS.items() for key in keys.split()}
    return {key: flag for key, flag in flags.items() if key in family.defaults}


def _positive(config: Mapping[str, Any], key: str, kind: type) -> Any:
    if type(config[key]) not in (int, kind) or not config[key] > 0:
        raise ValueError(f"its {key} is {config[key]!r}, where a positive number belongs")
    return kind(config[key])


def _activations(family: Family) -> tuple[str, dict[str, dict[str, bool]]]:
    if family is GPT2:
        return "activation_function", PLAIN_ACTIVATIONS
    return "hidden_activation" if family is GEMMA3 else "hidden_act", GATED_ACTIVATIONS


def _expert_flags(config: Mapping[str, Any], family: Family) -> dict[str, Any]:
    """Which layers have experts; and DeepSeek's shared ones, which it counts in experts' widths."""
    layers = range(min(config["num_hidden_layers"], limits.LAYERS))
    if family is DEEPSEEK_V3:
        is_sparse = [layer >= config["first_k_dense_replace"] for layer in layers]
    else:
        step, dense = config.get("decoder_sparse_step", 1), config.get("mlp_only_layers") or ()
        is_sparse = [layer not in dense and (layer + 1) % step == 0 for layer in layers]
    if not any(is_sparse):
        return {"num_experts": 0}
    values = {"moe_layer_freq": [str(int(each)) for each in is_sparse]}
    if family is not DEEPSEEK_V3:
        return values
    chosen, groups, best = config["num_experts_per_tok"], config["n_group"], config["topk_group"]
    if bool(config["norm_topk_prob"]) != (chosen > 1):
        raise ValueError("its norm_topk_prob must be true, but for one expert a token")
    if best < groups and chosen // best != 2:
        raise ValueError(
            f"transformers judges a group of experts by its best 2, and Megatron by its best "
            f"{chosen // best}: the experts for a token over the groups for a token"
        )
    shared = config["moe_intermediate_size"] * int(config["n_shared_experts"] or 0)
    return values | {"moe_shared_expert_intermediate_size": shared}


def _expert_config(architecture: Architecture, family: Family) -> dict[str, Any]:
    dense = [n for n in range(architecture.num_layers) if not architecture.has_experts(n)]
    width = architecture.moe_ffn_hidden_size or 1
    if family is MIXTRAL:  # which has no dense layers
        return {"intermediate_size": width}
    if family is not DEEPSEEK_V3:
        return {"mlp_only_layers": dense}
    return {
        "rms_norm_eps": family.required["rms_norm_eps"],
        "head_dim": architecture.qk_pos_emb_head_dim,  # there, only the rotated part
        "first_k_dense_replace": len(dense),
        "n_routed_experts": architecture.num_experts or 2,
        "n_shared_experts": architecture.moe_shared_expert_intermediate_size // width,
        "norm_topk_prob": architecture.moe_router_topk > 1,
        "num_nextn_predict_layers": 0,
    }


def _nearest_family(architecture: Architecture) -> Family:
    if architecture.multi_latent_attention:
        return DEEPSEEK_V3
    if architecture.num_experts:
        if architecture.qk_layernorm:
            return families.QWEN3_MOE
        return families.QWEN2_MOE if architecture.moe_shared_expert_intermediate_size else MIXTRAL
    if architecture.position_embedding_type != "rope":
        return GPT2
    if architecture.norm_placement != "before":
        return GEMMA3 if architecture.norm_placement == "both" else families.OLMO2
    if architecture.qk_layernorm:
        return families.QWEN3
    if architecture.window_size:
        return families.MISTRAL
    has_only_qkv_bias = architecture.add_qkv_bias and not architecture.add_bias_linear
    return families.QWEN2 if has_only_qkv_bias else LLAMA


def _obstacle(architecture: Architecture, family: Family, config: Mapping[str, Any]) -> str | None:
    """The first of the model's fields that would not come back from `config`."""
    if architecture.hidden_size % architecture.num_attention_heads and family in WHOLE_HEADS:
        return "kv_channels"
    theirs = from_config(config)[1]
    # Export shifts gains by 1, reorders interleaved rotary dimensions, fills in biases of zero,
    # and leaves multi-token prediction out.
    converted = ["apply_layernorm_1p", "rotary_interleaved", "mtp_num_layers"]
    converted += ["moe_router_enable_expert_bias"] if family is DEEPSEEK_V3 else []
    converted += ["add_bias_linear"] if family is GPT2 else []
    converted += ["ffn_hidden_size"] if family is MIXTRAL else []
    if math.isclose(architecture.softmax_scale, theirs.softmax_scale, rel_tol=1e-6):
        converted.append("softmax_scale")
    exported = replace(architecture, **{name: getattr(theirs, name) for name in converted})
    names = differing_flags(exported, theirs)
    return "squared_relu" if "squared_relu" in names else next(iter(names), None)
