"""Our names for the tensors of Megatron-LM 23.06, of Megatron Core and of Transformer Engine."""

import re

# Keys of a state dict that hold no weights, or only a copy of the word embeddings.
NOT_WEIGHTS = re.compile(r"_extra_state|inv_freq|tokens_per_expert|word_embeddings_for_head")

# Each pattern is replaced once, in this order.
_RENAMES = {
    # Wrappers and the outer modules.
    r"^(module\.|language_model\.)*(embedding\.|encoder\.|transformer\.|decoder\.)?": "",
    r"^layers\.": "blocks.",
    r"final_layernorm": "final_norm",
    # A block's norms, which Transformer Engine keeps inside the linear layer that follows.
    r"self_attention\.linear_qkv\.layer_norm_|input_(layer)?norm\.": "attention_norm.",
    r"mlp\.linear_fc1\.layer_norm_|(pre_mlp|post_attention)_(layer)?norm\.": "mlp_norm.",
    # Attention and the MLP.
    r"self_attention": "attention",
    r"linear_qkv|query_key_value": "qkv",
    r"core_attention\.softmax_offset": "sinks",
    r"(linear_proj|dense)\.": "output.",
    r"linear_fc1|dense_h_to_4h": "up",
    r"linear_fc2|dense_4h_to_h": "down",
    # Multi-head latent attention (MLA), and the norms of queries and keys.
    r"linear_q_up_proj\.layer_norm_": "q_layernorm.",
    r"linear_kv_up_proj\.layer_norm_|kv_layernorm\.": "latent_norm.",
    r"linear_q_proj": "query",
    r"linear_q_(up|down)_proj": r"query.\1",
    r"linear_kv_(up|down)_proj": r"latent_\1",
    r"k_layernorm": "key_norm",
    # Experts.
    r"fc1_latent_proj": "latent_down",
    r"fc2_latent_proj": "latent_up",
    r"shared_experts\.gate_weight": "shared_gate.weight",
    r"shared_experts": "shared",
    r"experts\.experts": "experts",
    r"local_experts\.(\d+)\.(.*)": r"\2\1",
}


def our_name(key: str, has_mla: bool) -> str:
    """Our name for a key of Megatron's state dict. An expert's number, if it has one, ends it."""
    for pattern, replacement in _RENAMES.items():
        key = re.sub(pattern, replacement, key, count=1)
    # With MLA this norm is of the queries' latent, and otherwise of each head's queries.
    return key.replace("q_layernorm", "query.norm" if has_mla else "query_norm")
