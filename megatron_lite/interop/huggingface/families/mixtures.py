"""The families with attention in every layer, and a mixture of experts (MoE) in some or all."""

from megatron_lite.interop.huggingface.families.common import (
    LLAMA_FLAGS,
    LLAMA_KEYS,
    LLAMA_MODULES,
    LLAMA_REQUIRED,
    QWEN_MOE_KEYS,
    QWEN_SHARED_EXPERT,
    ROTARY_KEYS,
    SIGMOID_ROUTER_FLAGS,
    SIGMOID_ROUTER_KEYS,
    STACKED_EXPERTS,
)
from megatron_lite.interop.huggingface.family import ASK_TRANSFORMERS, Family
from megatron_lite.interop.huggingface.layer_types import SLIDING, full_every_nth
from megatron_lite.interop.huggingface.tensor_names import MtpNames, NameTable, Part, TensorNames

DEEPSEEK_MOE_KEYS = {
    **SIGMOID_ROUTER_KEYS,
    "first_k_dense_replace": ASK_TRANSFORMERS,
    "n_shared_experts": ASK_TRANSFORMERS,
}
DEEPSEEK_SHARED_EXPERT: NameTable = {
    "mlp.shared.up": ["mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"],
    "mlp.shared.down": ["mlp.shared_experts.down_proj"],
}
# A block of multi-token prediction is stored as one more layer.
DEEPSEEK_MTP = MtpNames(
    block="model.layers.{layer}",
    modules={
        "embedding_norm": "{block}.enorm",
        "hidden_norm": "{block}.hnorm",
        "join": "{block}.eh_proj",
        "final_norm": "{block}.shared_head.norm",
    },
)

MIXTRAL = Family(
    model_type="mixtral",
    class_name="MixtralForCausalLM",
    suits=lambda model: model.num_experts > 0,
    keys={
        **LLAMA_KEYS,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "num_local_experts": ASK_TRANSFORMERS,
        "num_experts_per_tok": ASK_TRANSFORMERS,
    },
    synonyms={"num_experts": "num_local_experts"},
    required={**LLAMA_REQUIRED, "router_jitter_noise": 0.0},
    flags=LLAMA_FLAGS,
    tensors=TensorNames(
        {
            **LLAMA_MODULES,
            "mlp.router": ["block_sparse_moe.gate"],
            "mlp.experts.up": [
                "block_sparse_moe.experts.{expert}.w1",
                "block_sparse_moe.experts.{expert}.w3",
            ],
            "mlp.experts.down": ["block_sparse_moe.experts.{expert}.w2"],
        },
        other_forms=[
            {
                "mlp.experts.up.weight": ["block_sparse_moe.experts.gate_up_proj"],
                "mlp.experts.down.weight": ["block_sparse_moe.experts.down_proj"],
            }
        ],
        renamed={".mlp.": ".block_sparse_moe."},
    ),
)

QWEN2_MOE = Family(
    model_type="qwen2_moe",
    class_name="Qwen2MoeForCausalLM",
    suits=lambda model: model.moe_shared_expert_intermediate_size > 0,
    keys={
        **LLAMA_KEYS,
        **QWEN_MOE_KEYS,
        "shared_expert_intermediate_size": ASK_TRANSFORMERS,
        "qkv_bias": True,
    },
    synonyms={"num_local_experts": "num_experts"},
    required=LLAMA_REQUIRED,
    flags={**LLAMA_FLAGS, "moe_shared_expert_gate": True},
    tensors=TensorNames(LLAMA_MODULES | QWEN_SHARED_EXPERT, other_forms=[STACKED_EXPERTS]),
)

QWEN3_MOE = Family(
    model_type="qwen3_moe",
    class_name="Qwen3MoeForCausalLM",
    suits=lambda model: model.num_experts > 0 and model.qk_layernorm,
    keys={**LLAMA_KEYS, **QWEN_MOE_KEYS, "attention_bias": False},
    synonyms={"num_local_experts": "num_experts"},
    required=LLAMA_REQUIRED,
    flags={**LLAMA_FLAGS, "qk_layernorm": True},
    tensors=TensorNames(LLAMA_MODULES, other_forms=[STACKED_EXPERTS]),
)

GLM4_MOE = Family(
    model_type="glm4_moe",
    class_name="Glm4MoeForCausalLM",
    suits=lambda model: model.is_rotary and model.moe_router_score_function == "sigmoid",
    keys={
        **LLAMA_KEYS,
        **DEEPSEEK_MOE_KEYS,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "attention_bias": False,
        "use_qk_norm": False,
    },
    synonyms={"num_local_experts": "n_routed_experts"},
    flags={**LLAMA_FLAGS, **SIGMOID_ROUTER_FLAGS},
    tensors=TensorNames(
        LLAMA_MODULES | DEEPSEEK_SHARED_EXPERT, other_forms=[STACKED_EXPERTS], mtp=DEEPSEEK_MTP
    ),
    biased_projections="qkv",
)

DEEPSEEK_V3 = Family(
    model_type="deepseek_v3",
    class_name="DeepseekV3ForCausalLM",
    suits=lambda model: model.multi_latent_attention,
    keys={
        **LLAMA_KEYS,
        **DEEPSEEK_MOE_KEYS,
        "num_key_value_heads": None,
        "q_lora_rank": ASK_TRANSFORMERS,
        "kv_lora_rank": ASK_TRANSFORMERS,
        "qk_nope_head_dim": ASK_TRANSFORMERS,
        "qk_rope_head_dim": ASK_TRANSFORMERS,
        "v_head_dim": ASK_TRANSFORMERS,
    },
    synonyms={"num_local_experts": "n_routed_experts", "num_experts": "n_routed_experts"},
    required={
        **LLAMA_REQUIRED,
        "attention_bias": False,  # which is on the projections down to the latents
        "rms_norm_eps": 1e-6,  # which transformers gives the latents' norms in any case
        "rope_interleave": True,
        "scoring_func": "sigmoid",
        "moe_layer_freq": 1,
    },
    # transformers knows no other router. Without these, vLLM takes a softmax and no bias.
    for_other_loaders=lambda config: {
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "moe_layer_freq": 1,
    },
    flags={
        **LLAMA_FLAGS,
        "multi_latent_attention": True,
        "qk_layernorm": True,
        **SIGMOID_ROUTER_FLAGS,
    },
    tensors=TensorNames(
        {
            **LLAMA_MODULES,
            "attention.query": ["self_attn.q_proj"],
            "attention.query.down": ["self_attn.q_a_proj"],
            "attention.query.norm": ["self_attn.q_a_layernorm"],
            "attention.query.up": ["self_attn.q_b_proj"],
            "attention.latent_down": ["self_attn.kv_a_proj_with_mqa"],
            "attention.latent_norm": ["self_attn.kv_a_layernorm"],
            "attention.latent_up": ["self_attn.kv_b_proj"],
            **DEEPSEEK_SHARED_EXPERT,
        },
        other_forms=[STACKED_EXPERTS],
        mtp=DEEPSEEK_MTP,
    ),
)

_GPT_OSS_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
GPT_OSS = Family(
    model_type="gpt_oss",
    class_name="GptOssForCausalLM",
    suits=lambda model: model.softmax_type == "learnable" and model.num_experts > 0,
    keys={
        **ROTARY_KEYS,
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1.5e5,
        "rope_parameters": None,
        "attention_bias": True,
        "sliding_window": 128,
        "layer_types": None,
        "num_local_experts": ASK_TRANSFORMERS,
        "num_experts_per_tok": ASK_TRANSFORMERS,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
    },
    derived={
        "layer_types": lambda config: full_every_nth(config, 2, SLIDING),
        "rope_parameters": lambda config: _GPT_OSS_YARN,
    },
    synonyms={"num_experts": "num_local_experts"},
    flags={
        **LLAMA_FLAGS,
        "add_bias_linear": True,
        "softmax_type": "learnable",
        "quick_geglu": True,
        "glu_linear_offset": 1.0,
    },
    tensors=TensorNames(
        {
            **LLAMA_MODULES,
            "attention.sinks": ["self_attn.sinks"],
            "mlp.router": ["mlp.router"],
            # The gate's features alternate with the values'.
            "mlp.experts.up.weight": [
                Part(
                    "mlp.experts.gate_up_proj",
                    interleaved_by="moe_ffn_hidden_size",
                    is_transposed=True,
                )
            ],
            "mlp.experts.up.bias": [
                Part("mlp.experts.gate_up_proj_bias", interleaved_by="moe_ffn_hidden_size")
            ],
            "mlp.experts.down.weight": [Part("mlp.experts.down_proj", is_transposed=True)],
            "mlp.experts.down.bias": ["mlp.experts.down_proj_bias"],
        }
    ),
)
