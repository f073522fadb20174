"""The families with recurrent layers: Gated DeltaNet, or Mamba-2."""

import math
from dataclasses import replace

from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.interop.huggingface.families.common import (
    LLAMA_FLAGS,
    LLAMA_KEYS,
    LLAMA_MODULES,
    OLMO_FLAGS,
    OLMO_KEYS,
    QWEN_MOE_KEYS,
    QWEN_SHARED_EXPERT,
    SIGMOID_ROUTER_FLAGS,
    SIGMOID_ROUTER_KEYS,
    STACKED_EXPERTS,
)
from megatron_lite.interop.huggingface.family import ASK_TRANSFORMERS, Config, Family
from megatron_lite.interop.huggingface.forced_rules import ForcedRules
from megatron_lite.interop.huggingface.layer_types import (
    LINEAR,
    full_every_nth,
    symbols_of,
    types_of,
)
from megatron_lite.interop.huggingface.tensor_names import MtpNames, NameTable, Part, TensorNames

# `hidden_act` is also the activation of Gated DeltaNet's convolution, and ours has only SiLU.
DELTA_NET_REQUIRED = {"hidden_act": "silu"}

QWEN_KEYS = {
    **LLAMA_KEYS,
    "head_dim": ASK_TRANSFORMERS,
    "partial_rotary_factor": 0.25,
    "attention_bias": False,
    "layer_types": None,
    "linear_num_key_heads": ASK_TRANSFORMERS,
    "linear_num_value_heads": ASK_TRANSFORMERS,
    "linear_key_head_dim": ASK_TRANSFORMERS,
    "linear_value_head_dim": ASK_TRANSFORMERS,
    "linear_conv_kernel_dim": 4,
}
QWEN_FLAGS = {
    **LLAMA_FLAGS,
    "apply_layernorm_1p": True,
    "qk_layernorm": True,
    "attention_output_gate": True,
}
QWEN_MODULES: NameTable = {
    **LLAMA_MODULES,
    **QWEN_SHARED_EXPERT,
    "attention.qkv": [
        Part("self_attn.q_proj", sections=2, interleaved_by="num_attention_heads"),  # and the gate
        "self_attn.k_proj",
        "self_attn.v_proj",
    ],
}
QWEN3_5_DELTA_NET: NameTable = {
    "attention.input": [
        Part("linear_attn.in_proj_qkv", sections=3),
        "linear_attn.in_proj_z",
        "linear_attn.in_proj_b",
        "linear_attn.in_proj_a",
    ],
    "attention.convolution": ["linear_attn.conv1d"],
    "attention.decay": ["linear_attn"],
    "attention.output_norm": ["linear_attn.norm"],
    "attention.output": ["linear_attn.out_proj"],
}
QWEN_MTP = MtpNames(
    block="mtp.layers.{index}",
    modules={
        "embedding_norm": "mtp.pre_fc_norm_embedding",
        "hidden_norm": "mtp.pre_fc_norm_hidden",
        "join": "mtp.fc",
        "final_norm": "mtp.norm",
    },
    most_depths=1,
)
QWEN3_5_TENSORS = TensorNames(
    QWEN_MODULES,
    recurrent=QWEN3_5_DELTA_NET,
    other_forms=[STACKED_EXPERTS],
    renamed={"model.language_model.": "model."},
    mtp=replace(QWEN_MTP, depths_key="mtp_num_hidden_layers"),
)
# Qwen2's words, but that a combining mark stays with its letter.
QWEN3_5_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _is_like_qwen(model: Architecture) -> bool:
    return model.has_delta_net or (model.attention_output_gate and model.qk_layernorm)


def _qwen_layer_types(config: Config) -> list[str]:
    return full_every_nth(config, config.get("full_attention_interval", 4), LINEAR)


QWEN3_5_TEXT = Family(
    model_type="qwen3_5_text",
    class_name="Qwen3_5ForCausalLM",
    wrapper_type="qwen3_5",
    suits=_is_like_qwen,
    keys=QWEN_KEYS,
    derived={"layer_types": _qwen_layer_types},
    required=DELTA_NET_REQUIRED,
    flags=QWEN_FLAGS,
    tensors=QWEN3_5_TENSORS,
)

QWEN3_5_MOE_TEXT = Family(
    model_type="qwen3_5_moe_text",
    class_name="Qwen3_5MoeForCausalLM",
    wrapper_type="qwen3_5_moe",
    suits=lambda model: _is_like_qwen(model) and model.num_experts > 0,
    keys={
        **{key: value for key, value in QWEN_KEYS.items() if key != "intermediate_size"},
        "num_experts": ASK_TRANSFORMERS,
        "num_experts_per_tok": ASK_TRANSFORMERS,
        "moe_intermediate_size": ASK_TRANSFORMERS,
        "shared_expert_intermediate_size": ASK_TRANSFORMERS,
    },
    derived={"layer_types": _qwen_layer_types},
    required=DELTA_NET_REQUIRED,
    flags={**QWEN_FLAGS, "moe_shared_expert_gate": True},
    tensors=QWEN3_5_TENSORS,
    forced_rules=ForcedRules(QWEN3_5_WORDS, spares_source=True),
)

QWEN3_NEXT = Family(
    model_type="qwen3_next",
    class_name="Qwen3NextForCausalLM",
    suits=lambda model: _is_like_qwen(model) and model.num_experts > 0,
    keys={
        **QWEN_KEYS,
        **QWEN_MOE_KEYS,
        "norm_topk_prob": True,
        "shared_expert_intermediate_size": ASK_TRANSFORMERS,
    },
    derived={"layer_types": _qwen_layer_types},
    required=DELTA_NET_REQUIRED,
    flags={**QWEN_FLAGS, "moe_shared_expert_gate": True},
    tensors=TensorNames(
        QWEN_MODULES,
        recurrent={
            **QWEN3_5_DELTA_NET,
            "attention.input": [
                Part("linear_attn.in_proj_qkvz", sections=4, interleaved_by="linear_num_key_heads"),
                Part("linear_attn.in_proj_ba", sections=2, interleaved_by="linear_num_key_heads"),
            ],
        },
        other_forms=[STACKED_EXPERTS],
        mtp=QWEN_MTP,
    ),
)


def _olmo_layer_types(config: Config) -> list[str]:
    """Attention in every fourth layer, or in the last if there are fewer."""
    return full_every_nth(config, min(4, config["num_hidden_layers"]), LINEAR)


def _olmo_key_size(config: Config) -> int:
    return int(0.75 * config["hidden_size"] / config["linear_num_key_heads"])


OLMO_HYBRID = Family(
    model_type="olmo_hybrid",
    class_name="OlmoHybridForCausalLM",
    suits=lambda model: model.has_delta_net and model.norm_placement == "after",
    keys={
        **OLMO_KEYS,
        "rms_norm_eps": 1e-6,
        "rope_parameters": None,
        "layer_types": None,
        "linear_num_key_heads": None,
        "linear_num_value_heads": None,
        "linear_key_head_dim": None,
        "linear_value_head_dim": None,
        "linear_conv_kernel_dim": 4,
        "linear_allow_neg_eigval": True,
    },
    derived={
        "layer_types": _olmo_layer_types,
        "linear_num_key_heads": lambda config: config["num_attention_heads"],
        "linear_num_value_heads": lambda config: config["num_attention_heads"],
        "linear_key_head_dim": _olmo_key_size,
        "linear_value_head_dim": lambda config: 2 * config["linear_key_head_dim"],
    },
    required=DELTA_NET_REQUIRED,
    flags={**OLMO_FLAGS, "linear_norm_placement": "before", "linear_norm_epsilon": 1e-5},
    tensors=TensorNames(
        {**LLAMA_MODULES, "attention_post_norm": ["feedforward_layer_norm"]},
        recurrent={
            "attention_norm": ["attention_layer_norm"],
            "attention.input": [f"linear_attn.{letter}_proj" for letter in "qkvgba"],
            "attention.convolution": [f"linear_attn.{letter}_conv1d" for letter in "qkv"],
            "attention.decay": ["linear_attn"],
            "attention.output_norm": ["linear_attn.o_norm"],
            "attention.output": ["linear_attn.o_proj"],
            "mlp_norm": ["feedforward_layer_norm"],
        },
        other_forms=[
            {"attention.convolution": ["linear_attn.conv1d"]},
            # The published files cut it by Q, K and V, and `save_pretrained` cuts it in thirds.
            {
                "attention.convolution": [
                    Part(f"linear_attn.{letter}_conv1d", is_even_share=True) for letter in "qkv"
                ]
            },
        ],
        renamed={
            "input_layernorm": "attention_layer_norm",
            "post_attention_layernorm": "feedforward_layer_norm",
        },
    ),
    may_lack_rope=True,
)


def _nemotron_keys_for_other_loaders(config: Config) -> Config:
    """The older spellings, which vLLM and the code beside NVIDIA's weights read."""
    return {
        "hybrid_override_pattern": symbols_of(config, "layers_block_type"),
        "num_hidden_layers": len(config["layers_block_type"]),
    }


NEMOTRON_H = Family(
    model_type="nemotron_h",
    class_name="NemotronHForCausalLM",
    suits=lambda model: bool(model.hybrid_layer_pattern),
    keys={
        **SIGMOID_ROUTER_KEYS,
        "vocab_size": ASK_TRANSFORMERS,
        "hidden_size": ASK_TRANSFORMERS,
        "intermediate_size": ASK_TRANSFORMERS,
        "num_attention_heads": ASK_TRANSFORMERS,
        "num_key_value_heads": ASK_TRANSFORMERS,
        "head_dim": 128,
        "max_position_embeddings": 4096,
        "layer_norm_epsilon": 1e-5,
        "attention_dropout": 0.0,
        "layers_block_type": None,
        "mtp_layers_block_type": None,
        "mlp_hidden_act": "relu2",
        "mlp_bias": False,
        "mamba_num_heads": ASK_TRANSFORMERS,
        "mamba_head_dim": ASK_TRANSFORMERS,
        "n_groups": ASK_TRANSFORMERS,
        "ssm_state_size": ASK_TRANSFORMERS,
        "conv_kernel": 4,
        "use_conv_bias": True,
        "use_bias": False,
        "time_step_limit": None,
        "moe_shared_expert_intermediate_size": ASK_TRANSFORMERS,
        "moe_latent_size": None,
    },
    derived={
        "layers_block_type": lambda config: types_of(config.get("hybrid_override_pattern", "ME*-")),
        "mtp_layers_block_type": lambda config: types_of(
            config.get("mtp_hybrid_override_pattern") or "*E"
        ),
        "time_step_limit": lambda config: [0.0, math.inf],
        "moe_shared_expert_intermediate_size": lambda config: config["intermediate_size"],
    },
    synonyms={
        "layer_types": "layers_block_type",
        "num_local_experts": "n_routed_experts",
        "mamba_n_groups": "n_groups",
        "mamba_d_conv": "conv_kernel",
        "mamba_conv_bias": "use_conv_bias",
        "mamba_dt_limit": "time_step_limit",
    },
    required={"mamba_hidden_act": "silu", "sliding_window": None},
    for_other_loaders=_nemotron_keys_for_other_loaders,
    flags={
        **SIGMOID_ROUTER_FLAGS,
        "position_embedding_type": "none",
        "normalization": "RMSNorm",
        # transformers builds these so, whatever attention_bias and tie_word_embeddings say.
        "attention_biases": "none",
        "untie_embeddings_and_output_weights": True,
        "routed_linear_biases": False,
    },
    tensors=TensorNames(
        {
            "word_embeddings": ["embeddings"],
            "attention_norm": ["norm"],
            "attention.qkv": ["mixer.q_proj", "mixer.k_proj", "mixer.v_proj"],
            "attention.output": ["mixer.o_proj"],
            "mlp_norm": ["norm"],
            "mlp.up": ["mixer.up_proj"],
            "mlp.down": ["mixer.down_proj"],
            "mlp.router": ["mixer.gate"],
            "mlp.experts.up": ["mixer.experts.{expert}.up_proj"],
            "mlp.experts.down": ["mixer.experts.{expert}.down_proj"],
            "mlp.latent_down": ["mixer.fc1_latent_proj"],
            "mlp.latent_up": ["mixer.fc2_latent_proj"],
            "mlp.shared.up": ["mixer.shared_experts.up_proj"],
            "mlp.shared.down": ["mixer.shared_experts.down_proj"],
            "final_norm": ["norm_f"],
        },
        recurrent={
            "attention.input": ["mixer.in_proj"],
            "attention.convolution": ["mixer.conv1d"],
            "attention.decay": ["mixer"],
            "attention.D": ["mixer.D"],
            "attention.output_norm": ["mixer.norm"],
            "attention.output": ["mixer.out_proj"],
        },
        other_forms=[
            {
                "mlp.experts.up.weight": ["mixer.experts.up_proj"],
                "mlp.experts.down.weight": ["mixer.experts.down_proj"],
            }
        ],
        prefix="backbone.",
        renamed={"model.": "backbone.", ".embedding.": ".embeddings."},
        mtp=MtpNames(
            block="mtp.layers.{index}",
            modules={
                "embedding_norm": "{block}.enorm",
                "hidden_norm": "{block}.hnorm",
                "join": "{block}.eh_proj",
                "final_norm": "{block}.final_layernorm",
            },
        ),
    ),
)
