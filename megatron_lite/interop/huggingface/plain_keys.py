"""The keys of `config.json` that each stand for one flag: numbers, switches and the activation.

The tables here serve both directions.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from megatron_lite.arguments.flags.model import ACTIVATIONS, Architecture
from megatron_lite.arguments.model_spec import FlagValues
from megatron_lite.interop.huggingface.family import Config, Family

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
    "q_lora_rank": "q_lora_rank",
    "kv_lora_rank": "kv_lora_rank",
    "qk_nope_head_dim": "qk_head_dim",
    "qk_rope_head_dim": "qk_pos_emb_head_dim",
    "v_head_dim": "v_head_dim",
    "swiglu_alpha": "quick_geglu_alpha",
    "swiglu_limit": "activation_func_clamp_value",
    "linear_num_key_heads": "linear_num_key_heads",
    "linear_num_value_heads": "linear_num_value_heads",
    "linear_key_head_dim": "linear_key_head_dim",
    "linear_value_head_dim": "linear_value_head_dim",
    "linear_conv_kernel_dim": "linear_conv_kernel_dim",
    "mamba_num_heads": "mamba_num_heads",
    "mamba_head_dim": "mamba_head_dim",
    "n_groups": "mamba_num_groups",
    "ssm_state_size": "mamba_state_dim",
    "conv_kernel": "mamba_conv_kernel_dim",
}
# Likewise, the keys that are read only if some layer has experts.
EXPERT_NUMBERS = {
    "num_experts": "num_experts",
    "num_local_experts": "num_experts",
    "n_routed_experts": "num_experts",
    "num_experts_per_tok": "moe_router_topk",
    "moe_intermediate_size": "moe_ffn_hidden_size",
    "shared_expert_intermediate_size": "moe_shared_expert_intermediate_size",
    "n_group": "moe_router_num_groups",
    "topk_group": "moe_router_group_topk",
    "routed_scaling_factor": "moe_router_topk_scaling_factor",
    "moe_shared_expert_intermediate_size": "moe_shared_expert_intermediate_size",
    "moe_latent_size": "moe_latent_size",
}
# The keys that may be null or 0, which leaves our flag at its default, with what export writes.
OPTIONAL_NUMBERS = {
    "n_inner": None,
    "num_key_value_heads": None,
    "head_dim": None,
    "q_lora_rank": None,
    "final_logit_softcapping": None,
    "moe_latent_size": None,
    "shared_expert_intermediate_size": 0,
}


class Switch(NamedTuple):
    """Our flag for a boolean key of config.json."""

    flag: str
    is_opposite: bool = False  # the flag is on when the key is false


SWITCHES = {
    "tie_word_embeddings": Switch("untie_embeddings_and_output_weights", is_opposite=True),
    "mlp_bias": Switch("add_bias_linear"),
    "qkv_bias": Switch("add_qkv_bias"),
    "norm_topk_prob": Switch("moe_router_pre_softmax", is_opposite=True),
    "use_qk_norm": Switch("qk_layernorm"),
    "linear_allow_neg_eigval": Switch("linear_allow_neg_eigval"),
    "use_conv_bias": Switch("mamba_conv_bias"),
    "use_bias": Switch("mamba_proj_bias"),
}

ACTIVATION_KEYS = ("hidden_act", "hidden_activation", "activation_function", "mlp_hidden_act")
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


def plain_flags(config: Config, family: Family) -> FlagValues:
    """The flags for the family's numbers, switches and activation."""
    flags = number_flags(config, family, NUMBERS)
    for key, switch in SWITCHES.items():
        if family.has(key):
            flags[switch.flag] = bool(config[key]) != switch.is_opposite
    if family.has("attention_bias"):
        flags["attention_biases"] = (
            family.biased_projections if config["attention_bias"] else "none"
        )
    for key in filter(family.has, ACTIVATION_KEYS):
        flags |= _activation_flags(config, family, key)
    return flags


def plain_config(architecture: Architecture, family: Family) -> dict[str, Any]:
    """The family's numbers, switches and activation, as near to the model's as they come."""
    config = number_config(architecture, family, NUMBERS)
    for key, switch in SWITCHES.items():
        if family.has(key):
            config[key] = getattr(architecture, switch.flag) != switch.is_opposite
    if family.has("attention_bias"):
        config["attention_bias"] = architecture.add_qkv_bias
    for key in filter(family.has, ACTIVATION_KEYS):
        config[key] = _activation_name(architecture, family) or family.keys[key]
    return config


def number_flags(config: Config, family: Family, table: Mapping[str, str]) -> FlagValues:
    """The flags for the family's keys in a table of numbers."""
    flags = {}
    for key, flag in table.items():
        if not family.has(key):
            continue
        if key in OPTIONAL_NUMBERS and not config[key]:
            continue
        is_integer = isinstance(getattr(Architecture, flag, 0), int)
        flags[flag] = positive(config, key, int if is_integer else float)
    return flags


def number_config(
    architecture: Architecture, family: Family, table: Mapping[str, str]
) -> dict[str, Any]:
    """The family's keys in a table of numbers. One that must be positive is at least 1."""
    return {
        key: getattr(architecture, flag) or OPTIONAL_NUMBERS.get(key, 1)
        for key, flag in table.items()
        if family.has(key)
    }


def positive(config: Config, key: str, kind: type[int] | type[float]) -> float:
    """The value of a key that must hold a positive number. An integer may stand for a float."""
    value = config[key]
    if type(value) not in (int, kind) or not value > 0:
        raise ValueError(f"its {key} is {value!r}, where a positive number belongs")
    return kind(value)


def _activations_of(family: Family) -> dict[str, str]:
    """The activations that the family's MLP can have: transformers' names, with ours."""
    has_gate = len(family.tensors.modules["mlp.up"]) == 2
    return GATED_ACTIVATIONS if has_gate else PLAIN_ACTIVATIONS


def _activation_flags(config: Config, family: Family, key: str) -> FlagValues:
    """The flags that choose the activation which config.json names."""
    known = _activations_of(family)
    if config[key] not in known:
        raise ValueError(f"its {key} is {config[key]!r}; only {', '.join(known)} are known")
    activation = known[config[key]]
    flags = {"tanh_gelu": not activation.startswith("exact_")}
    flag = activation.removeprefix("exact_")
    if activation == "gelu":  # without this, an MLP with no biases would get the exact one
        flags["use_te_activation_func"] = True
    if flag in ACTIVATIONS:  # the plain GELU has no flag
        flags[flag] = True
    return flags


def _activation_name(architecture: Architecture, family: Family) -> str | None:
    """transformers' name for the model's activation, if the family can have it."""
    for name, activation in _activations_of(family).items():
        if activation == architecture.activation:
            return name
    return None
