"""Translation between a Hugging Face `config.json` and our architecture flags, both ways.

`plain_keys.py` has the keys that stand for one flag. `positions.py`, `experts.py`, `recurrent.py`
and `mtp.py` have the others. A model is exported only if its `config.json` reads back as the same
model.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megatron_lite.arguments.flag import spell
from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.flags.model_options import ModelOptionFlags
from megatron_lite.arguments.flags.mup import MULTIPLIERS
from megatron_lite.arguments.model_spec import (
    FlagValues,
    architecture_of,
    differing_flags,
    model_spec,
)
from megatron_lite.interop.huggingface.experts import (
    SCORED_IN_GROUP,
    expert_config,
    expert_flags,
    has_one_mlp_width,
)
from megatron_lite.interop.huggingface.families import FAMILIES
from megatron_lite.interop.huggingface.family import Config, Family, require_values
from megatron_lite.interop.huggingface.mtp import mtp_config, storable_depths, with_stated_mtp
from megatron_lite.interop.huggingface.plain_keys import plain_config, plain_flags, positive
from megatron_lite.interop.huggingface.positions import position_config, position_flags
from megatron_lite.interop.huggingface.recurrent import recurrent_config, recurrent_flags
from megatron_lite.messages import UserError

# Each key that holds a rate of dropout, with our flag. Of two for one flag, import takes the later.
DROPOUT_RATES = {
    "embd_pdrop": "hidden_dropout",
    "resid_pdrop": "hidden_dropout",
    "attn_pdrop": "attention_dropout",
    "attention_dropout": "attention_dropout",
}

# Keys with which transformers changes a model of any family, each with its only value here.
_REQUIRED_OF_ALL = {"is_causal": True, "per_layer_config": {}}

# Flags in which an export may differ from its model, since `conversion.py` makes the weights match.
CONVERTED_FLAGS = ("apply_layernorm_1p", "rotary_interleaved", "softmax_scale", *MULTIPLIERS)
# Flags that add biases, each with all the flags that it settles. If a family always has those
# biases, an export may fill them with zeros.
BIAS_FLAGS = {
    "add_bias_linear": (
        "add_bias_linear",
        "add_qkv_bias",
        "attention_biases",
        "routed_linear_biases",
    ),
    "moe_router_enable_expert_bias": ("moe_router_enable_expert_bias",),
}


class _Inexpressible(Exception):
    """No config.json of a family gives the model. The text follows "cannot express"."""


def text_config_of(given: Config) -> Config:
    """The text model's part of a vision-language model's config.json, or else all of it."""
    wrapped = {family.wrapper_type: family for family in FAMILIES.values() if family.wrapper_type}
    family = wrapped.get(str(given.get("model_type")))
    if family is None:
        return given
    text = {**given["text_config"], "model_type": family.model_type}
    for key in ("tie_word_embeddings", "quantization_config"):  # which may stand only outside
        if given.get(key):
            text[key] = given[key]
    return text


def from_config(given: Config) -> tuple[Family, Architecture]:
    """Read a config.json as a family and our flags. Raises ValueError for what we cannot build."""
    family = FAMILIES.get(str(given.get("model_type")))
    if family is None:
        raise ValueError(
            f"its model_type is {given.get('model_type')!r}; use one of {', '.join(FAMILIES)}"
        )
    config = family.completed(given)
    require_values(config, {**_REQUIRED_OF_ALL, **family.required})

    flags = dict(family.flags)
    flags |= plain_flags(config, family)
    flags |= recurrent_flags(config, family)
    flags |= position_flags(config, family)
    flags |= expert_flags(config, family)
    if family.has("query_pre_attn_scalar"):
        flags["softmax_scale"] = positive(config, "query_pre_attn_scalar", float) ** -0.5
    if "num_query_groups" in flags:
        flags["group_query_attention"] = True
        if "num_key_value_heads" not in given:  # the default may be too many for a small model
            flags["num_query_groups"] = min(flags["num_query_groups"], flags["num_attention_heads"])
    return family, Architecture(**flags)


def exported_model(config: Config) -> tuple[Family, Architecture]:
    """Read an export's config.json as its family and its model, multi-token prediction included."""
    family, architecture = from_config(config)
    return family, with_stated_mtp(architecture, config, family)


def to_config(
    architecture: Architecture,
    recipe: Mapping[str, Any] | None = None,
    preferred_type: str | None = None,
) -> tuple[Family, dict[str, Any]]:
    """Find the family and config.json that compute this model, or refuse by the flag in the way.

    `recipe` is the record of the run's recipe, as a checkpoint stores it. `preferred_type` is the
    `model_type` that the weights came with, which is kept if it can still express the model.
    """
    if recipe and recipe["changes_model"] and not recipe.get("has_only_adapters"):
        raise UserError(
            f"transformers has no model with the parts of the recipe {recipe['name']}; "
            "tools/generate.py and tools/evaluate.py run it, given --recipe"
        )
    # By way of the spec, so that a run's flags and its checkpoint get the same answer.
    architecture = architecture_of(model_spec(architecture))

    families = [family for family in reversed(FAMILIES.values()) if family.suits(architecture)]
    if preferred_type in FAMILIES:
        families.insert(0, FAMILIES[preferred_type])

    refusals = []
    for family in families:
        # Multi-token prediction is left out where it cannot go, and never bars a class.
        for depths in sorted({storable_depths(architecture, family), 0}, reverse=True):
            try:
                return family, _config_of(replace(architecture, mtp_num_layers=depths), family)
            except _Inexpressible as error:
                obstacle = error
        if family.suits(architecture):
            refusals.append(f"{family.class_name}, the nearest class, cannot express {obstacle}")
    if _has_embeddings_of_fast_preset(architecture):
        raise UserError(
            f"{refusals[0]}; no class has the embeddings of --preset fast, so train with "
            "--preset fast-llama for a model that exports"
        )
    raise UserError(refusals[0])


def dropout_flags(config: Config, family: Family) -> FlagValues:
    """A config.json's rates of dropout, as our flags. A rate that the family lacks is 0."""
    flags = {"hidden_dropout": 0.0, "attention_dropout": 0.0}
    for key, flag in DROPOUT_RATES.items():
        if family.has(key):
            flags[flag] = config.get(key, family.keys[key]) or 0.0
    return flags


def dropout_config(run_flags: Mapping[str, Any], family: Family) -> dict[str, float]:
    """A run's rates of dropout, under the keys that the family has for them."""
    return {
        key: run_flags.get(flag, getattr(ModelOptionFlags, flag))
        for key, flag in DROPOUT_RATES.items()
        if family.has(key)
    }


def _has_embeddings_of_fast_preset(architecture: Architecture) -> bool:
    """Whether the model has induction, bigram or value embeddings."""
    has_ngrams = architecture.induction_embeddings or architecture.bigram_embeddings
    return bool(has_ngrams or architecture.value_embedding_freq)


def _config_of(architecture: Architecture, family: Family) -> dict[str, Any]:
    """The family's config.json that reads back as the model, or else `_Inexpressible`."""
    architecture = _untied_if_needed(architecture, family)
    try:
        config = _nearest_config(architecture, family)
        lost = _lost_flags(architecture, family, config)
    except (ValueError, UserError) as error:
        raise _Inexpressible(f"this model: {error}") from None
    if lost:
        raise _Inexpressible(_describe_lost(lost, architecture))
    return config


def _untied_if_needed(architecture: Architecture, family: Family) -> Architecture:
    """The model with an output layer of its own, if the family or muP's multipliers need one.

    A tied model's final norm takes the multipliers' ratio. But where a norm stores its scale minus
    1, a small scale would lose most of its digits in bf16. And multi-token prediction reads that
    norm's result.
    """
    has_ratio = architecture.mup_output_mult != architecture.mup_embedding_mult
    spares_norm = family.flags.get("apply_layernorm_1p") or architecture.mtp_num_layers
    if (has_ratio and spares_norm) or not family.has("tie_word_embeddings"):
        return replace(architecture, untie_embeddings_and_output_weights=True)
    return architecture


def _nearest_config(architecture: Architecture, family: Family) -> dict[str, Any]:
    """The family's config.json that comes nearest to the model. It need not be the same model."""
    config: dict[str, Any] = {"model_type": family.model_type, "architectures": [family.class_name]}
    config |= plain_config(architecture, family)
    config |= recurrent_config(architecture, family)
    config |= position_config(architecture, family)
    config |= expert_config(architecture, family)
    config |= mtp_config(architecture, family)
    if family.has("query_pre_attn_scalar"):
        scale = architecture.softmax_scale or architecture.kv_channels**-0.5
        config["query_pre_attn_scalar"] = max(1, round(max(scale, 1e-9) ** -2))
    if family.has("qk_rope_head_dim"):  # with MLA, head_dim is only the part that RoPE rotates
        config["head_dim"] = architecture.qk_pos_emb_head_dim
    for key, value in family.required.items():
        if family.has(key):
            config[key] = value
    return config | dict(family.for_other_loaders(config))


def _lost_flags(architecture: Architecture, family: Family, config: Config) -> list[str]:
    """The model's flags that an export with this config.json would not keep."""
    heads_divide = architecture.hidden_size % architecture.num_attention_heads == 0
    if family.heads_must_divide_hidden_size and not heads_divide:
        return ["kv_channels"]

    _, read_back = exported_model(config)
    may_differ = list(CONVERTED_FLAGS)
    for flag, settled in BIAS_FLAGS.items():
        if family.flags.get(flag):
            may_differ += settled
    if has_one_mlp_width(family):
        may_differ.append("ffn_hidden_size")
    if not architecture.moe_shared_expert_intermediate_size:  # one of zeros adds nothing
        may_differ.append("moe_shared_expert_intermediate_size")
    converted = replace(architecture, **{flag: getattr(read_back, flag) for flag in may_differ})
    return differing_flags(converted, read_back)


def _describe_lost(flags: list[str], architecture: Architecture) -> str:
    """Name the model by the one of its lost flags that its user will know."""
    # Such a model also lacks --swiglu, but this is the flag that its user gave.
    flag = "squared_relu" if "squared_relu" in flags else flags[0]
    if flag == "attention_biases" and not architecture.attention_biases:
        flag = "add_qkv_bias" if architecture.add_qkv_bias else "add_bias_linear"
    if flag == "moe_router_group_score_topk":
        return (
            f"this router: transformers judges a group of experts by its best {SCORED_IN_GROUP}, "
            f"as {spell(Architecture, flag, SCORED_IN_GROUP)} does"
        )
    return f"a model with {spell(Architecture, flag, getattr(architecture, flag))}"
