"""Between a Hugging Face `config.json` and our architecture flags."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megatron_lite.flags.flag import spell
from megatron_lite.flags.model import ACTIVATIONS, Architecture
from megatron_lite.hf.experts import expert_config, expert_flags
from megatron_lite.hf.families import (
    DEEPSEEK_V3,
    FAMILIES,
    GEMMA3,
    GPT2,
    LLAMA,
    MISTRAL,
    MIXTRAL,
    OLMO2,
    QWEN2,
    QWEN2_MOE,
    QWEN3,
    QWEN3_MOE,
    Family,
    require_values,
)
from megatron_lite.hf.positions import position_config, position_flags
from megatron_lite.messages import UserError

# Their names, with our flags for a plain MLP and for a gated one. Export takes the first that fits.
PLAIN_ACTIVATIONS: dict[str, dict[str, bool]] = {
    "gelu_new": {}, "gelu_pytorch_tanh": {}, "gelu_fast": {}, "gelu": {"tanh_gelu": False},
    "relu2": {"squared_relu": True},
}  # fmt: skip
GATED_ACTIVATIONS = {
    "silu": {"swiglu": True}, "gelu_pytorch_tanh": {"geglu": True}, "gelu_new": {"geglu": True},
    "gelu": {"geglu": True, "tanh_gelu": False}, "quick_gelu": {"quick_geglu": True},
}  # fmt: skip
GPT2_SYNONYMS = {
    "hidden_size": "n_embd", "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head", "num_hidden_layers": "n_layer",
}  # fmt: skip
DERIVED = "n_inner", "num_key_value_heads", "head_dim"  # from other sizes, where they are null


def from_config(config: Mapping[str, Any]) -> tuple[Family, Architecture]:
    """Raises ValueError with what we cannot follow."""
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None:
        raise ValueError(
            f"its model_type is {config.get('model_type')!r}; use one of {', '.join(FAMILIES)}"
        )
    config = dict(config)
    if experts := family.sizes.get("num_experts"):  # transformers reads it under any of its names
        for name in config.keys() & {"num_local_experts", "num_experts"}:
            config.setdefault(experts, config[name])
    if family is GPT2:
        config |= {own: config[usual] for usual, own in GPT2_SYNONYMS.items() if usual in config}
    if family in (QWEN2, QWEN3) and config.get("num_attention_heads", 0) > 32:
        config.setdefault("num_key_value_heads", 32)
    config = {**family.defaults, **config}
    require_values(config, family.required)
    values = {
        **family.implied,
        "untie_embeddings_and_output_weights": not config["tie_word_embeddings"],
    }
    for ours, theirs in family.sizes.items():
        value = config.get(theirs)
        if value is None and theirs in DERIVED:
            continue
        if not isinstance(value, float if ours == "norm_epsilon" else int) or value <= 0:
            raise ValueError(f"its {theirs} is {value!r}, where a positive number belongs")
        values[ours] = value
    key, activations = _activations(family)
    if config[key] not in activations:
        raise ValueError(f"its {key} is {config[key]!r}; only {', '.join(activations)} are known")
    values |= activations[config[key]]
    values |= {} if family is GPT2 else _llama_like_flags(config, family)
    values |= expert_flags(config, family) if experts else {}
    return family, Architecture(**values, group_query_attention="num_query_groups" in values)


def _activations(family: Family) -> tuple[str, dict[str, dict[str, bool]]]:
    if family is GPT2:
        return "activation_function", PLAIN_ACTIVATIONS
    return "hidden_activation" if family is GEMMA3 else "hidden_act", GATED_ACTIVATIONS


def _llama_like_flags(config: Mapping[str, Any], family: Family) -> dict[str, Any]:
    reads_bias = family not in (QWEN2, QWEN2_MOE, MISTRAL, MIXTRAL)
    biased = bool(config.get("attention_bias")) and reads_bias
    if biased != (family is LLAMA and bool(config.get("mlp_bias"))):
        raise ValueError(
            "its attention_bias and mlp_bias differ, and only both or neither is known"
        )
    values = position_flags(config, family) | {
        "add_bias_linear": biased,
        "add_qkv_bias": family is QWEN2 or (family is QWEN2_MOE and config.get("qkv_bias", True)),
    }
    if family is GEMMA3:
        if not (scalar := config["query_pre_attn_scalar"]) > 0:
            raise ValueError(f"its query_pre_attn_scalar is {scalar}, and must be positive")
        values["softmax_scale"] = scalar**-0.5
        values["final_logit_softcapping"] = float(config.get("final_logit_softcapping") or 0)
    return values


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
    config = {
        "model_type": family.model_type,
        "architectures": [family.class_name],
        "tie_word_embeddings": not architecture.untie_embeddings_and_output_weights,
        **{theirs: getattr(architecture, ours) for ours, theirs in family.sizes.items()},
    }
    key, activations = _activations(family)
    own = {name: True for name in ACTIVATIONS if getattr(architecture, name)}
    own |= {} if architecture.tanh_gelu else {"tanh_gelu": False}
    config[key] = next((x for x in activations if activations[x] == own), family.defaults[key])
    if family is not GPT2:
        biased = architecture.add_bias_linear and family is LLAMA
        config |= position_config(architecture, family)
        config |= {"attention_bias": biased, "mlp_bias": biased}
    if family is GEMMA3:
        scale = architecture.softmax_scale or architecture.kv_channels**-0.5
        config["query_pre_attn_scalar"] = max(1, round(max(scale, 1e-9) ** -2))
        config["final_logit_softcapping"] = architecture.final_logit_softcapping or None
    config |= expert_config(architecture, family) if "num_experts" in family.sizes else {}
    refusal = f"{family.class_name}, the nearest class, cannot express"
    try:
        obstacle = _obstacle(architecture, family, config)
    except (ValueError, UserError) as error:
        raise UserError(f"{refusal} this model: {error}") from None
    if obstacle:
        flag = spell(Architecture, obstacle, getattr(architecture, obstacle))
        raise UserError(f"{refusal} a model with {flag}")
    return family, config


def _nearest_family(architecture: Architecture) -> Family:
    if architecture.multi_latent_attention:
        return DEEPSEEK_V3
    if architecture.num_experts:
        if architecture.qk_layernorm:
            return QWEN3_MOE
        return QWEN2_MOE if architecture.moe_shared_expert_intermediate_size else MIXTRAL
    if architecture.position_embedding_type != "rope":
        return GPT2
    if architecture.norm_placement != "before":
        return GEMMA3 if architecture.norm_placement == "both" else OLMO2
    if architecture.qk_layernorm:
        return QWEN3
    if architecture.window_size:
        return MISTRAL
    return QWEN2 if architecture.add_qkv_bias and not architecture.add_bias_linear else LLAMA


def _obstacle(architecture: Architecture, family: Family, config: Mapping[str, Any]) -> str | None:
    """The first of the model's fields that would not come back from `config`."""
    share, rest = divmod(architecture.hidden_size, architecture.num_attention_heads)
    if (rest and family in (GPT2, LLAMA, GEMMA3)) or (
        family is GPT2 and architecture.kv_channels != share
    ):
        return "kv_channels"
    # Export shifts gains by 1, reorders interleaved rotary dimensions, fills in biases of zero,
    # and leaves multi-token prediction out.
    theirs = from_config(config)[1]
    stored = replace(
        architecture, apply_layernorm_1p=family is GEMMA3, rotary_interleaved=False,
        mtp_num_layers=0,
    )  # fmt: skip
    if math.isclose(stored.softmax_scale, theirs.softmax_scale, rel_tol=1e-6):
        stored = replace(stored, softmax_scale=theirs.softmax_scale)
    if family is MIXTRAL and not stored.moe_layer_freq:  # no layer has the dense width
        stored = replace(stored, ffn_hidden_size=stored.moe_ffn_hidden_size)
    if stored.moe_router_score_function == "sigmoid":
        stored = replace(stored, moe_router_enable_expert_bias=True)
    if family is GPT2:
        stored = replace(stored, add_bias_linear=True)
    names = stored.differences(theirs)
    return "squared_relu" if "squared_relu" in names else next(iter(names), None)
