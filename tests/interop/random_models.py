"""A tiny random model of each family, as transformers builds and saves it."""

import copy

import torch

from tests.interop.helpers import add_tokenizer, transformers

SIZES = {
    "vocab_size": 384,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "pad_token_id": None,
    "bos_token_id": 383,
    "eos_token_id": 383,
}
DELTA_NET = {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN_EXPERTS = EXPERTS | {"num_experts": 4}
QWEN_HYBRID = DELTA_NET | QWEN_EXPERTS | {"shared_expert_intermediate_size": 32}
SIGMOID_EXPERTS = EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 150000.0,
    "factor": 8.0,
    "original_max_position_embeddings": 32,
    "truncate": False,
}
SETTINGS = {
    "llama": {},
    "qwen3_moe": QWEN_EXPERTS,
    "smollm3": {},
    "olmo3": {"sliding_window": 8},
    "glm4_moe": SIGMOID_EXPERTS,
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 8,
        "rope_parameters": YARN,
    },
    "qwen3_next": QWEN_HYBRID,
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": QWEN_HYBRID,
    "olmo_hybrid": DELTA_NET,
    "nemotron_h": {
        **SIGMOID_EXPERTS,
        "layers_block_type": ["mamba", "moe", "attention", "mlp"],
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "n_groups": 4,
        "ssm_state_size": 16,
        "chunk_size": 32,
        "moe_shared_expert_intermediate_size": 32,
    },
}


def saved_model(family, folder, **changes):
    """Every parameter is moved, so that no gain of 1 or bias of 0 hides a mistake."""
    torch.manual_seed(0)
    settings = copy.deepcopy(SIZES | SETTINGS.get(family, {}) | changes)
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", dtype=torch.float32
    )
    for tensor in model.state_dict().values():
        tensor.add_(torch.randn_like(tensor), alpha=0.05)
    model.save_pretrained(folder)
    add_tokenizer(folder)
    return model.eval()
