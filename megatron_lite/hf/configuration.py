"""Between a Hugging Face `config.json` and our architecture flags."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megatron_lite.flags.flag import spell
from megatron_lite.flags.model import Architecture
from megatron_lite.hf.experts import YARN, expert_config, expert_flags, yarn_flags
from megatron_lite.hf.families import (
    DEEPSEEK_V3,
    FAMILIES,
    GPT2,
    LLAMA,
    MIXTRAL,
    QWEN2,
    QWEN2_MOE,
    QWEN3,
    QWEN3_MOE,
    Family,
)
from megatron_lite.messages import UserError

TANH_GELU = {"gelu_new": True, "gelu_pytorch_tanh": True, "gelu_fast": True, "gelu": False}
LLAMA3_ROPE = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def from_config(config: Mapping[str, Any]) -> tuple[Family, Architecture]:
    """Raises ValueError with what we cannot follow."""
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None:
        raise ValueError(
            f"its model_type is {config.get('model_type')!r}; use one of {', '.join(FAMILIES)}"
        )
    config = {**family.defaults, **config}
    if experts := family.sizes.get("num_experts"):  # transformers reads it under any of its names
        config.setdefault(experts, config.get("num_local_experts") or config.get("num_experts"))
    _require(config, family.required)
    values = {
        **family.implied,
        "untie_embeddings_and_output_weights": not config["tie_word_embeddings"],
    }
    for ours, theirs in family.sizes.items():
        value = config.get(theirs)
        if value is None and theirs in family.defaults:
            continue
        if not isinstance(value, float if ours == "norm_epsilon" else int) or value <= 0:
            raise ValueError(f"its {theirs} is {value!r}, where a positive number belongs")
        values[ours] = value
    values |= _gpt2_flags(config) if family is GPT2 else _llama_like_flags(config, family)
    values |= expert_flags(config, family) if experts else {}
    return family, Architecture(**values, group_query_attention="num_query_groups" in values)


def _gpt2_flags(config: Mapping[str, Any]) -> dict[str, Any]:
    activation = config.get("activation_function", "gelu_new")
    if activation not in TANH_GELU:
        raise ValueError(f"its activation_function is {activation!r}, and only GELU is known")
    return {"tanh_gelu": TANH_GELU[activation]}


def _llama_like_flags(config: Mapping[str, Any], family: Family) -> dict[str, Any]:
    biased = bool(config.get("attention_bias")) and family not in (QWEN2, QWEN2_MOE, MIXTRAL)
    if biased != (family is LLAMA and bool(config.get("mlp_bias"))):
        raise ValueError(
            "its attention_bias and mlp_bias differ, and only both or neither is known"
        )
    rope = {**config, **(config.get("rope_parameters") or config.get("rope_scaling") or {})}
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind not in ("default", scaled := "yarn" if family is DEEPSEEK_V3 else "llama3"):
        raise ValueError(f"its rope_type is {kind!r}, and only default and {scaled} are known")
    _require(rope, {"partial_rotary_factor": 1.0})
    values = {
        "add_bias_linear": biased,
        "add_qkv_bias": family is QWEN2 or (family is QWEN2_MOE and config.get("qkv_bias", True)),
        "rotary_base": float(rope.get("rope_theta", 10_000)),
    }
    if kind == "llama3":
        _require(rope, LLAMA3_ROPE)
        values |= {"use_rope_scaling": True, "rope_scaling_factor": float(rope["factor"])}
    if kind == "yarn":
        rope.setdefault("original_max_position_embeddings", config["max_position_embeddings"])
        _require(rope, YARN | {"attention_factor": None, "truncate": True})
        values |= yarn_flags(rope)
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
    if family is GPT2:
        config["activation_function"] = "gelu_new" if architecture.tanh_gelu else "gelu"
    else:
        scaling = {"rope_type": "llama3", "factor": architecture.rope_scaling_factor, **LLAMA3_ROPE}
        biased = architecture.add_bias_linear and family is LLAMA
        config |= {  # the spelling that transformers 4 and 5, and vLLM, all read
            "rope_theta": architecture.rotary_base,
            "hidden_act": "silu",
            "rope_scaling": scaling if architecture.use_rope_scaling else None,
            "attention_bias": biased,
            "mlp_bias": biased,
        }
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
    if architecture.qk_layernorm:
        return QWEN3
    return QWEN2 if architecture.add_qkv_bias and not architecture.add_bias_linear else LLAMA


def _obstacle(architecture: Architecture, family: Family, config: Mapping[str, Any]) -> str | None:
    """The first of the model's fields that would not come back from `config`."""
    share, rest = divmod(architecture.hidden_size, architecture.num_attention_heads)
    if (rest and family in (GPT2, LLAMA)) or (family is GPT2 and architecture.kv_channels != share):
        return "kv_channels"
    # Export adds 1 to gains, reorders interleaved rotary dimensions, fills in biases of zero, and
    # leaves multi-token prediction out.
    stored = replace(
        architecture, apply_layernorm_1p=False, rotary_interleaved=False, mtp_num_layers=0
    )
    if family is MIXTRAL and not stored.moe_layer_freq:  # no layer has the dense width
        stored = replace(stored, ffn_hidden_size=stored.moe_ffn_hidden_size)
    if stored.moe_router_score_function == "sigmoid":
        stored = replace(stored, moe_router_enable_expert_bias=True)
    if family is GPT2:
        stored = replace(stored, add_bias_linear=True)
    return next(iter(stored.differences(from_config(config)[1])), None)


def _require(config: Mapping[str, Any], required: Mapping[str, Any]) -> None:
    for key, value in required.items():
        if config.get(key, value) != value:
            raise ValueError(f"its {key} is {config[key]!r}, and only {value!r} is supported")
