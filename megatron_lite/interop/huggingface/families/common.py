"""The keys, flags and tensors' names that several families have in common."""

from megatron_lite.interop.huggingface.family import ASK_TRANSFORMERS
from megatron_lite.interop.huggingface.tensor_names import NameTable

# What the descendants of Llama have in common.
ROTARY_KEYS: dict[str, object] = {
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
LLAMA_MODULES: NameTable = {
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
}

OLMO_KEYS = LLAMA_KEYS | {
    "num_key_value_heads": None,
    "rms_norm_eps": 1e-5,
    "attention_bias": False,
}
OLMO_FLAGS = LLAMA_FLAGS | {"norm_placement": "after", "qk_norm_across_heads": True}

# transformers 5 holds all of a layer's experts in two tensors, which are laid out as ours.
STACKED_EXPERTS: NameTable = {
    "mlp.experts.up.weight": ["mlp.experts.gate_up_proj"],
    "mlp.experts.down.weight": ["mlp.experts.down_proj"],
}

QWEN_MOE_KEYS = {
    "num_experts": ASK_TRANSFORMERS,
    "num_experts_per_tok": ASK_TRANSFORMERS,
    "moe_intermediate_size": ASK_TRANSFORMERS,
    "norm_topk_prob": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
}
QWEN_SHARED_EXPERT: NameTable = {
    "mlp.shared.up": ["mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"],
    "mlp.shared.down": ["mlp.shared_expert.down_proj"],
    "mlp.shared_gate": ["mlp.shared_expert_gate"],
}

# DeepSeek-V3's router: sigmoid scores, a balancing bias and groups of experts.
SIGMOID_ROUTER_KEYS = {
    "n_routed_experts": ASK_TRANSFORMERS,
    "moe_intermediate_size": ASK_TRANSFORMERS,
    "num_experts_per_tok": ASK_TRANSFORMERS,
    "n_group": ASK_TRANSFORMERS,
    "topk_group": ASK_TRANSFORMERS,
    "routed_scaling_factor": ASK_TRANSFORMERS,
    "norm_topk_prob": True,
}
SIGMOID_ROUTER_FLAGS = {
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
}
