"""Translation between a Hugging Face `config.json` and our architecture flags, both ways.

Most keys stand for one flag, and the tables here serve both directions. `positions.py` and
`experts.py` have the keys that do not. A model is exported only if its `config.json` reads back
as the same model.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from megatron_lite.arguments.flag import spell
from megatron_lite.arguments.flags.model import ACTIVATIONS, Architecture, ModelOptionFlags
from megatron_lite.arguments.flags.mup import MULTIPLIERS
from megatron_lite.arguments.model_spec import (
    FlagValues,
    architecture_of,
    differing_flags,
    model_spec,
)
from megatron_lite.interop.huggingface.experts import (
    expert_config,
    expert_flags,
    shares_mlp_width,
    without_idle_routing,
)
from megatron_lite.interop.huggingface.families import FAMILIES
from megatron_lite.interop.huggingface.family import Config, Family, require_values
from megatron_lite.interop.huggingface.positions import position_config, position_flags
from megatron_lite.messages import UserError

# Each key that holds a positive number, with our flag for it.
NUMBERS = {
    "vocab_size": "vocabulary",
    "num_hidden_layers": "num_layers",
    "n_layer": "num_layers",
    "hidden_size": "hidden_size",
    "n_embd": "hidden_size",
    "num_attention_heads": "num_attention_heads",
    "n_head": "num_attention_heads",
    "num_key_value_heads": "num_query_groups",
    "head_dim": "kv_channels",
    "intermediate_size": "ffn_hidden_size",
    "n_inner": "ffn_hidden_size",
    "max_position_embeddings": "max_position_embeddings",
    "n_positions": "max_position_embeddings",
    "rms_norm_eps": "norm_epsilon",
    "layer_norm_epsilon": "norm_epsilon",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_experts": "num_experts",
    "num_local_experts": "num_experts",
    "n_routed_experts": "num_experts",
    "num_experts_per_tok": "moe_router_topk",
    "moe_intermediate_size": "moe_ffn_hidden_size",
    "shared_expert_intermediate_size": "moe_shared_expert_intermediate_size",
    "n_group": "moe_router_num_groups",
    "topk_group": "moe_router_group_topk",
    "routed_scaling_factor": "moe_router_topk_scaling_factor",
    "q_lora_rank": "q_lora_rank",
    "kv_lora_rank": "kv_lora_rank",
    "qk_nope_head_dim": "qk_head_dim",
    "qk_rope_head_dim": "qk_pos_emb_head_dim",
    "v_head_dim": "v_head_dim",
}
# Those of them that may be null, which leaves our flag at its default.
NULLABLE = {"n_inner", "num_key_value_heads", "head_dim", "q_lora_rank", "final_logit_softcapping"}


class Switch(NamedTuple):
    """Our flag for a boolean key of config.json."""

    flag: str
    is_opposite: bool = False  # the flag is on when the key is false


SWITCHES = {
    "tie_word_embeddings": Switch("untie_embeddings_and_output_weights", is_opposite=True),
    "attention_bias": Switch("add_bias_linear"),
    "mlp_bias": Switch("add_bias_linear"),
    "qkv_bias": Switch("add_qkv_bias"),
    "norm_topk_prob": Switch("moe_router_pre_softmax", is_opposite=True),
}

# Each key that holds a rate of dropout, with our flag. Of two for one flag, import takes the later.
DROPOUT_RATES = {
    "embd_pdrop": "hidden_dropout",
    "resid_pdrop": "hidden_dropout",
    "attn_pdrop": "attention_dropout",
    "attention_dropout": "attention_dropout",
}

ACTIVATION_KEYS = ("hidden_act", "hidden_activation", "activation_function")
# transformers' names for activations, with ours. Export writes the first that fits.
PLAIN_ACTIVATIONS = {
    "gelu_new": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "gelu_fast": "gelu",
    "gelu_accurate": "gelu",
    "gelu_python_tanh": "gelu",
    "gelu": "exact_gelu",
    "gelu_python": "exact_gelu",
    "relu2": "squared_relu",
}
GATED_ACTIVATIONS = {
    "silu": "swiglu",
    "swish": "swiglu",
    "gelu_pytorch_tanh": "geglu",
    "gelu_new": "geglu",
    "gelu_fast": "geglu",
    "gelu_accurate": "geglu",
    "gelu_python_tanh": "geglu",
    "gelu": "exact_geglu",
    "gelu_python": "exact_geglu",
    "quick_gelu": "quick_geglu",
}

# Flags in which an export may differ from its model, since `conversion.py` makes the weights match.
CONVERTED_FLAGS = (
    "apply_layernorm_1p",
    "rotary_interleaved",
    "softmax_scale",
    *MULTIPLIERS,
    "mtp_num_layers",  # multi-token prediction is left out
)
# Flags that add biases. If a family always has those, an export may fill them with zeros.
BIAS_FLAGS = ("add_bias_linear", "moe_router_enable_expert_bias")


def from_config(given: Config) -> tuple[Family, Architecture]:
    """Read a config.json as a family and our flags. Raises ValueError for what we cannot build."""
    family = FAMILIES.get(str(given.get("model_type")))
    if family is None:
        raise ValueError(
            f"its model_type is {given.get('model_type')!r}; use one of {', '.join(FAMILIES)}"
        )
    config = family.completed(given)
    require_values(config, family.required)
    config = without_idle_routing(config, family)

    flags = dict(family.flags)
    flags |= _number_flags(config, family)
    flags |= _switch_flags(config, family)
    flags |= _activation_flags(config, family)
    flags |= position_flags(config, family)
    flags |= expert_flags(config, family)
    if family.has("query_pre_attn_scalar"):
        flags["softmax_scale"] = _positive(config, "query_pre_attn_scalar", float) ** -0.5
    if "num_query_groups" in flags:
        flags["group_query_attention"] = True
        if "num_key_value_heads" not in given:  # the default may be too many for a small model
            flags["num_query_groups"] = min(flags["num_query_groups"], flags["num_attention_heads"])
    return family, Architecture(**flags)


def to_config(
    architecture: Architecture,
    recipe: Mapping[str, Any] | None = None,
    preferred_type: str | None = None,
) -> tuple[Family, dict[str, Any]]:
    """Find the family and config.json that compute this model, or refuse by the flag in the way.

    `recipe` is the record of the run's recipe, as a checkpoint stores it. `preferred_type` is the
    `model_type` that the weights came with, which is kept if it can still express the model.
    """
    if recipe and recipe["changes_model"]:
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
        expressed = _untied_if_needed(architecture, family)
        config = _config_in(family, expressed)
        obstacle = _obstacle(expressed, family, config)
        if obstacle is None:
            return family, config
        if family.suits(architecture):
            refusals.append(f"{family.class_name}, the nearest class, cannot express {obstacle}")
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


def _number_flags(config: Config, family: Family) -> FlagValues:
    """The flags for the family's keys in `NUMBERS`."""
    flags = {}
    for key, flag in NUMBERS.items():
        if not family.has(key):
            continue
        if key in NULLABLE and not config[key]:
            continue
        is_float = isinstance(getattr(Architecture, flag, None), float)
        flags[flag] = _positive(config, key, float if is_float else int)
    return flags


def _positive(config: Config, key: str, kind: type[int] | type[float]) -> float:
    """The value of a key that must hold a positive number. An integer may stand for a float."""
    value = config[key]
    if type(value) not in (int, kind) or not value > 0:
        raise ValueError(f"its {key} is {value!r}, where a positive number belongs")
    return kind(value)


def _switch_flags(config: Config, family: Family) -> FlagValues:
    """The flags for the family's keys in `SWITCHES`."""
    if family.has("mlp_bias") and bool(config["attention_bias"]) != bool(config["mlp_bias"]):
        raise ValueError("its attention_bias and mlp_bias differ; only both or neither is known")
    return {
        switch.flag: bool(config[key]) != switch.is_opposite
        for key, switch in SWITCHES.items()
        if family.has(key)
    }


def _activation_key(family: Family) -> str:
    return next(key for key in ACTIVATION_KEYS if family.has(key))


def _activations_of(family: Family) -> dict[str, str]:
    """The activations that the family's MLP can have: transformers' names, with ours."""
    has_gate = len(family.tensors.modules["mlp.up"]) == 2
    return GATED_ACTIVATIONS if has_gate else PLAIN_ACTIVATIONS


def _activation_flags(config: Config, family: Family) -> FlagValues:
    """The flags that choose the activation which config.json names."""
    key = _activation_key(family)
    known = _activations_of(family)
    if config[key] not in known:
        raise ValueError(f"its {key} is {config[key]!r}; only {', '.join(known)} are known")
    activation = known[config[key]]
    flags = {"tanh_gelu": not activation.startswith("exact_")}
    flag = activation.removeprefix("exact_")
    if flag in ACTIVATIONS:  # the plain GELU has no flag
        flags[flag] = True
    return flags


def _untied_if_needed(architecture: Architecture, family: Family) -> Architecture:
    """The model with an output layer of its own, if muP's multipliers have no other place.

    A tied model's final norm takes their ratio. But where a norm stores its scale minus 1, a small
    scale would lose most of its digits in bf16.
    """
    has_ratio = architecture.mup_output_mult != architecture.mup_embedding_mult
    if has_ratio and family.flags.get("apply_layernorm_1p"):
        return replace(architecture, untie_embeddings_and_output_weights=True)
    return architecture


def _config_in(family: Family, architecture: Architecture) -> dict[str, Any]:
    """The family's config.json that comes nearest to the model. It need not be the same model."""
    config: dict[str, Any] = {"model_type": family.model_type, "architectures": [family.class_name]}
    for key, flag in NUMBERS.items():
        if family.has(key):
            # Our 0 means "none", for which transformers takes null or, where it is unused, a 1.
            placeholder = None if key in NULLABLE else 1
            config[key] = getattr(architecture, flag) or placeholder
    for key, switch in SWITCHES.items():
        if family.has(key):
            config[key] = getattr(architecture, switch.flag) != switch.is_opposite
    config[_activation_key(family)] = _activation_name(architecture, family)
    config |= position_config(architecture, family)
    config |= expert_config(architecture, family)
    if family.has("query_pre_attn_scalar"):
        scale = architecture.softmax_scale or architecture.kv_channels**-0.5
        config["query_pre_attn_scalar"] = max(1, round(max(scale, 1e-9) ** -2))
    if family.has("qk_rope_head_dim"):  # with MLA, head_dim is only the part that RoPE rotates
        config["head_dim"] = architecture.qk_pos_emb_head_dim
    for key, value in family.required.items():
        if family.has(key):
            config[key] = value
    return config | dict(family.for_other_loaders(config))


def _activation_name(architecture: Architecture, family: Family) -> str:
    """transformers' name for the model's activation, or the family's default if it has none."""
    for name, activation in _activations_of(family).items():
        if activation == architecture.activation:
            return name
    return family.keys[_activation_key(family)]


def _obstacle(architecture: Architecture, family: Family, config: Config) -> str | None:
    """Say what keeps `config` from reading back as the model, or return None if nothing does."""
    try:
        flags = _lost_flags(architecture, family, config)
    except (ValueError, UserError) as error:
        return f"this model: {error}"
    if not flags:
        return None
    # Such a model also lacks --swiglu, but this is the flag that its user gave.
    flag = "squared_relu" if "squared_relu" in flags else flags[0]
    return f"a model with {spell(Architecture, flag, getattr(architecture, flag))}"


def _lost_flags(architecture: Architecture, family: Family, config: Config) -> list[str]:
    """The model's flags that an export with this config.json would not keep."""
    heads_divide = architecture.hidden_size % architecture.num_attention_heads == 0
    if family.heads_must_divide_hidden_size and not heads_divide:
        return ["kv_channels"]

    _, read_back = from_config(config)
    may_differ = [*CONVERTED_FLAGS, *(flag for flag in BIAS_FLAGS if family.flags.get(flag))]
    if shares_mlp_width(family):
        may_differ.append("ffn_hidden_size")
    converted = replace(architecture, **{flag: getattr(read_back, flag) for flag in may_differ})
    return differing_flags(converted, read_back)
