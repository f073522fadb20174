"""The table of Hugging Face model families. Import and export both read it.

A family whose parts we have is one more record in `_RECORDS`; `family.py` explains the fields.
A key that no family has yet also needs its meaning: for a number or a switch, that is one line in
the tables of `configuration.py`.

The defaults that are spelled out here are of keys that published models leave out. A test holds
them to transformers' own.
"""

from megatron_lite.interop.huggingface.family import ASK_TRANSFORMERS, Family
from megatron_lite.interop.huggingface.tensor_names import TensorNames

# What the descendants of Llama have in common.
ROTARY_KEYS = {
    "vocab_size": ASK_TRANSFORMERS,
    "hidden_size": ASK_TRANSFORMERS,
    "intermediate_size": ASK_TRANSFORMERS,
    "num_hidden_layers": ASK_TRANSFORMERS,
    "num_attention_heads": ASK_TRANSFORMERS,
    "num_key_value_heads": ASK_TRANSFORMERS,
    "max_position_embeddings": ASK_TRANSFORMERS,
    "head_dim": None,  # hidden_size / num_attention_heads
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "tie_word_embeddings": False,
    "attention_dropout": 0.0,
}
LLAMA_KEYS = ROTARY_KEYS | {"hidden_act": "silu"}
LLAMA_REQUIRED = {"use_sliding_window": False}
LLAMA_FLAGS = {
    "position_embedding_type": "rope",
    "normalization": "RMSNorm",
    "add_bias_linear": False,
}
LLAMA_MODULES = {
    "word_embeddings": ["embed_tokens"],
    "attention_norm": ["input_layernorm"],
    "attention.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention.query_norm": ["self_attn.q_norm"],
    "attention.key_norm": ["self_attn.k_norm"],
    "attention.output": ["self_attn.o_proj"],
    "attention_post_norm": ["post_attention_layernorm"],
    "mlp_norm": ["post_attention_layernorm"],
    "mlp.up": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.down": ["mlp.down_proj"],
    "mlp.router": ["mlp.gate"],
    "mlp.experts.up": ["mlp.experts.{expert}.gate_proj", "mlp.experts.{expert}.up_proj"],
    "mlp.experts.down": ["mlp.experts.{expert}.down_proj"],
    "mlp_post_norm": ["post_feedforward_layernorm"],
    "final_norm": ["norm"],
    "mtp.embedding_norm": ["enorm"],
    "mtp.hidden_norm": ["hnorm"],
    "mtp.join": ["eh_proj"],
    "mtp.final_norm": ["shared_head.norm"],
}

# Without Llama's `mlp_bias` beside it, this key gives biases to attention alone, which we cannot.
NO_ATTENTION_BIAS = {"attention_bias": False}

QWEN_MOE_KEYS = {
    "num_experts": ASK_TRANSFORMERS,
    "num_experts_per_tok": ASK_TRANSFORMERS,
    "moe_intermediate_size": ASK_TRANSFORMERS,
    "norm_topk_prob": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
}

# From the most general to the most particular: export tries the last that suits a model first.
_RECORDS = [
    Family(
        model_type="gpt2",
        class_name="GPT2LMHeadModel",
        suits=lambda model: True,
        keys={
            "vocab_size": ASK_TRANSFORMERS,
            "n_positions": ASK_TRANSFORMERS,
            "n_embd": ASK_TRANSFORMERS,
            "n_layer": ASK_TRANSFORMERS,
            "n_head": ASK_TRANSFORMERS,
            "n_inner": None,  # 4 * n_embd
            "layer_norm_epsilon": 1e-5,
            "activation_function": "gelu_new",
            "tie_word_embeddings": True,
            "embd_pdrop": 0.1,
            "resid_pdrop": 0.1,
            "attn_pdrop": 0.1,
        },
        synonyms={
            "hidden_size": "n_embd",
            "max_position_embeddings": "n_positions",
            "num_attention_heads": "n_head",
            "num_hidden_layers": "n_layer",
        },
        required={
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
            "add_cross_attention": False,
        },
        for_other_loaders=lambda config: {"n_ctx": config["n_positions"]},  # for llama.cpp
        flags={
            "position_embedding_type": "learned_absolute",
            "normalization": "LayerNorm",
            "add_bias_linear": True,
        },
        tensors=TensorNames(
            {
                "word_embeddings": ["wte"],
                "position_embeddings": ["wpe"],
                "attention_norm": ["ln_1"],
                "attention.qkv": ["attn.c_attn"],
                "attention.output": ["attn.c_proj"],
                "mlp_norm": ["ln_2"],
                "mlp.up": ["mlp.c_fc"],
                "mlp.down": ["mlp.c_proj"],
                "final_norm": ["ln_f"],
            },
            prefix="transformer.",
            blocks="h",
            transposed=True,
        ),
        heads_must_divide_hidden_size=True,
        has_gpt2_vocabulary_files=True,
    ),
    Family(
        model_type="llama",
        class_name="LlamaForCausalLM",
        suits=lambda model: model.is_rotary,
        keys={
            **LLAMA_KEYS,
            "num_key_value_heads": None,  # as many as num_attention_heads
            "max_position_embeddings": 2048,
            "attention_bias": False,
            "mlp_bias": False,
        },
        required=LLAMA_REQUIRED,
        flags=LLAMA_FLAGS,
        tensors=TensorNames(LLAMA_MODULES),
        heads_must_divide_hidden_size=True,
    ),
    Family(
        model_type="qwen2",
        class_name="Qwen2ForCausalLM",
        suits=lambda model: model.is_rotary and model.add_qkv_bias and not model.add_bias_linear,
        keys=LLAMA_KEYS,
        required=LLAMA_REQUIRED,
        flags={**LLAMA_FLAGS, "add_qkv_bias": True},
        tensors=TensorNames(LLAMA_MODULES),
        forces_qwen2_tokenizer=True,
    ),
    Family(
        model_type="mistral",
        class_name="MistralForCausalLM",
        suits=lambda model: model.is_rotary and bool(model.window_size),
        keys={**LLAMA_KEYS, "sliding_window": 4096, "layer_types": None},
        required=LLAMA_REQUIRED,
        flags=LLAMA_FLAGS,
        tensors=TensorNames(LLAMA_MODULES),
    ),
    Family(
        model_type="qwen3",
        class_name="Qwen3ForCausalLM",
        suits=lambda model: model.is_rotary and model.qk_layernorm,
        keys={**LLAMA_KEYS, "head_dim": ASK_TRANSFORMERS},
        required={**LLAMA_REQUIRED, **NO_ATTENTION_BIAS},
        flags={**LLAMA_FLAGS, "qk_layernorm": True},
        tensors=TensorNames(LLAMA_MODULES),
    ),
    Family(
        model_type="gemma3_text",
        class_name="Gemma3ForCausalLM",
        suits=lambda model: model.is_rotary and model.norm_placement == "both",
        keys={
            **ROTARY_KEYS,
            "head_dim": ASK_TRANSFORMERS,
            "tie_word_embeddings": True,
            "hidden_activation": "gelu_pytorch_tanh",
            "sliding_window": 4096,
            "sliding_window_pattern": 6,
            "layer_types": None,
            "query_pre_attn_scalar": 256,
            "final_logit_softcapping": None,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
        },
        required={
            **LLAMA_REQUIRED,
            **NO_ATTENTION_BIAS,
            "attn_logit_softcapping": None,
            "use_bidirectional_attention": False,
        },
        flags={
            **LLAMA_FLAGS,
            "qk_layernorm": True,
            "norm_placement": "both",
            "apply_layernorm_1p": True,
            "scale_embeddings": True,
        },
        tensors=TensorNames({**LLAMA_MODULES, "mlp_norm": ["pre_feedforward_layernorm"]}),
        heads_must_divide_hidden_size=True,
    ),
    Family(
        model_type="olmo2",
        class_name="Olmo2ForCausalLM",
        suits=lambda model: model.is_rotary and model.norm_placement == "after",
        keys={**LLAMA_KEYS, "num_key_value_heads": None, "rms_norm_eps": 1e-5},
        required={**LLAMA_REQUIRED, **NO_ATTENTION_BIAS},
        flags={**LLAMA_FLAGS, "norm_placement": "after", "qk_norm_across_heads": True},
        tensors=TensorNames(LLAMA_MODULES),
    ),
    Family(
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
            renamed={".mlp.": ".block_sparse_moe."},
        ),
    ),
    Family(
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
        tensors=TensorNames(
            {
                **LLAMA_MODULES,
                "mlp.shared.up": ["mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"],
                "mlp.shared.down": ["mlp.shared_expert.down_proj"],
                "mlp.shared_gate": ["mlp.shared_expert_gate"],
            }
        ),
    ),
    Family(
        model_type="qwen3_moe",
        class_name="Qwen3MoeForCausalLM",
        suits=lambda model: model.num_experts > 0 and model.qk_layernorm,
        keys={**LLAMA_KEYS, **QWEN_MOE_KEYS},
        synonyms={"num_local_experts": "num_experts"},
        required={**LLAMA_REQUIRED, **NO_ATTENTION_BIAS},
        flags={**LLAMA_FLAGS, "qk_layernorm": True},
        tensors=TensorNames(LLAMA_MODULES),
    ),
    Family(
        model_type="deepseek_v3",
        class_name="DeepseekV3ForCausalLM",
        suits=lambda model: model.multi_latent_attention,
        keys={
            **LLAMA_KEYS,
            "num_key_value_heads": None,
            "q_lora_rank": ASK_TRANSFORMERS,
            "kv_lora_rank": ASK_TRANSFORMERS,
            "qk_nope_head_dim": ASK_TRANSFORMERS,
            "qk_rope_head_dim": ASK_TRANSFORMERS,
            "v_head_dim": ASK_TRANSFORMERS,
            "first_k_dense_replace": ASK_TRANSFORMERS,
            "n_routed_experts": ASK_TRANSFORMERS,
            "n_shared_experts": ASK_TRANSFORMERS,
            "moe_intermediate_size": ASK_TRANSFORMERS,
            "num_experts_per_tok": ASK_TRANSFORMERS,
            "n_group": ASK_TRANSFORMERS,
            "topk_group": ASK_TRANSFORMERS,
            "routed_scaling_factor": ASK_TRANSFORMERS,
            "norm_topk_prob": True,
        },
        synonyms={"num_local_experts": "n_routed_experts", "num_experts": "n_routed_experts"},
        required={
            **LLAMA_REQUIRED,
            **NO_ATTENTION_BIAS,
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
            "moe_router_score_function": "sigmoid",
            "moe_router_enable_expert_bias": True,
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
                "mlp.shared.up": ["mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"],
                "mlp.shared.down": ["mlp.shared_experts.down_proj"],
            }
        ),
    ),
]
FAMILIES = {family.model_type: family for family in _RECORDS}
