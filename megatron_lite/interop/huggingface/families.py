"""One declaration for each family of Hugging Face models. Import and export both read it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from megatron_lite.arguments.flags.model import Architecture

# What torch.compile, DDP, FSDP, checkpointing and PEFT put into the names of a model's tensors.
WRAPPERS = re.compile(
    r"\b(_orig_mod|module|_(fsdp|checkpoint)_wrapped_module|_forward_module|base_model\.model)\."
)
SIZE_KEYS = (
    "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads "
    "num_key_value_heads head_dim max_position_embeddings"
)
MTP_MODULES = {
    name: f"mtp.{name}" for name in ("embedding_norm", "hidden_norm", "join", "final_norm")
}
DEFAULT_SIZES = {
    "llama": (32000, 4096, 11008, 32, 32, None, None, 2048),
    "qwen2": (151936, 4096, 22016, 32, 32, None, None, 32768),
    "qwen3": (151936, 4096, 22016, 32, 32, None, 128, 32768),
    "mistral": (32000, 4096, 14336, 32, 32, 8, None, 131072),
    "gemma3_text": (262208, 2304, 9216, 26, 8, 4, 256, 131072),
    "olmo2": (50304, 4096, 11008, 32, 32, None, None, 2048),
    "mixtral": (32000, 4096, 14336, 32, 32, 8, None, 131072),
    "qwen2_moe": (151936, 2048, 5632, 24, 16, 16, None, 32768),
    "qwen3_moe": (151936, 2048, 6144, 24, 32, 4, None, 32768),
    "deepseek_v3": (129280, 7168, 18432, 61, 128, None, None, 4096),
}


@dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str
    class_name: str
    prefix: str = "model."  # of every name but the output layer's; some files leave it out
    blocks: str = "layers"  # their name for the list of blocks
    transposed: bool = False  # whether blocks store their matrices as [in, out]
    modules: dict[str, str]  # ours: theirs, which are stacked by rows. {0} is the expert
    defaults: dict[str, Any]  # each key of config.json that it reads, with transformers' default
    synonyms: dict[str, str] = field(default_factory=dict)  # other names for those keys
    required: dict[str, Any]  # keys of which we can follow only this value
    implied: dict[str, Any]  # our flags, as every model of the family has them

    def variant(self, model_type: str, class_name: str, **more: dict[str, Any]) -> "Family":
        """Another family, with its own default sizes and `more` entries in these tables."""
        sizes = dict(zip(SIZE_KEYS.split(), DEFAULT_SIZES[model_type], strict=True))
        more["defaults"] = sizes | more.get("defaults", {})
        tables = {name: getattr(self, name) | entries for name, entries in more.items()}
        return replace(self, model_type=model_type, class_name=class_name, **tables)

    def names(self, ours: str, expert: int | None = None) -> list[str]:
        """Of their tensors that make up one of ours."""
        module, kind = ours.replace("expert_bias", "e_score_correction_bias").rsplit(".", 1)
        if module == "output_layer":
            return [f"lm_head.{kind}"]
        prefix = self.prefix
        if module.startswith("blocks."):
            _, layer, module = module.split(".", 2)
            prefix += f"{self.blocks}.{layer}."
            # A module of multi-token prediction (MTP) is stored as one more layer.
            module = MTP_MODULES.get(module, module.removeprefix("block."))
        return [f"{prefix}{name.format(expert)}.{kind}" for name in self.modules[module].split()]

    def readings(self, key: str) -> list[str]:
        """The names that a stored tensor may stand for."""
        key = WRAPPERS.sub("", key)
        return [key, self.prefix + key, key.removeprefix("model.")]

    def shapes(
        self, ours: str, shape: Sequence[int], architecture: Architecture, expert: int | None = None
    ) -> dict[str, list[int]]:
        """Of their tensors that make up one of ours, by name. Each expert has its own."""
        if len(shape) == 3:
            experts = (self.shapes(ours, shape[1:], architecture, n) for n in range(shape[0]))
            return {name: size for each in experts for name, size in each.items()}
        names = self.names(ours, expert)
        order = -1 if self.is_transposed(ours, len(shape)) else 1
        rows = architecture.qkv_sizes if len(names) == 3 else [shape[0] // len(names)] * len(names)
        return {name: [n, *shape[1:]][::order] for name, n in zip(names, rows, strict=True)}

    def is_transposed(self, ours: str, dimensions: int) -> bool:
        return self.transposed and ours.startswith("blocks.") and dimensions == 2


GPT2 = Family(
    model_type="gpt2",
    class_name="GPT2LMHeadModel",
    prefix="transformer.",
    blocks="h",
    transposed=True,
    modules={
        "word_embeddings": "wte",
        "position_embeddings": "wpe",
        "attention_norm": "ln_1",
        "attention.qkv": "attn.c_attn",
        "attention.output": "attn.c_proj",
        "mlp_norm": "ln_2",
        "mlp.up": "mlp.c_fc",
        "mlp.down": "mlp.c_proj",
        "final_norm": "ln_f",
    },
    defaults={
        "tie_word_embeddings": True,
        "vocab_size": 50257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "n_inner": None,
        "layer_norm_epsilon": 1e-5,
        "activation_function": "gelu_new",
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
    implied={"position_embedding_type": "learned_absolute", "normalization": "LayerNorm"},
)

# What all other families share. A model has only some of these modules.
_LIKE_LLAMA = Family(
    model_type="",
    class_name="",
    modules={
        "word_embeddings": "embed_tokens",
        "attention_norm": "input_layernorm",
        "attention.qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
        "attention.query_norm": "self_attn.q_norm",
        "attention.key_norm": "self_attn.k_norm",
        "attention.output": "self_attn.o_proj",
        "attention_post_norm": "post_attention_layernorm",
        "mlp_norm": "post_attention_layernorm",
        "mlp.up": "mlp.gate_proj mlp.up_proj",
        "mlp.down": "mlp.down_proj",
        "mlp.router": "mlp.gate",
        "mlp.experts.up": "mlp.experts.{0}.gate_proj mlp.experts.{0}.up_proj",
        "mlp.experts.down": "mlp.experts.{0}.down_proj",
        "mlp_post_norm": "post_feedforward_layernorm",
        "final_norm": "norm",
        "mtp.embedding_norm": "enorm",
        "mtp.hidden_norm": "hnorm",
        "mtp.join": "eh_proj",
        "mtp.final_norm": "shared_head.norm",
    },
    defaults={"tie_word_embeddings": False, "rms_norm_eps": 1e-6, "hidden_act": "silu"},
    required={"use_sliding_window": False},
    implied={
        "position_embedding_type": "rope",
        "normalization": "RMSNorm",
        "add_bias_linear": False,
    },
)
_NO_BIAS = {"attention_bias": False}  # there it would give biases to attention, and not to the MLP

LLAMA = _LIKE_LLAMA.variant(
    "llama", "LlamaForCausalLM", defaults={"attention_bias": False, "mlp_bias": False}
)
QWEN2 = _LIKE_LLAMA.variant("qwen2", "Qwen2ForCausalLM", implied={"add_qkv_bias": True})
QWEN3 = _LIKE_LLAMA.variant(
    "qwen3", "Qwen3ForCausalLM", required=_NO_BIAS, implied={"qk_layernorm": True}
)
MISTRAL = _LIKE_LLAMA.variant("mistral", "MistralForCausalLM", defaults={"sliding_window": 4096})
GEMMA3 = QWEN3.variant(
    "gemma3_text",
    "Gemma3ForCausalLM",
    modules={"mlp_norm": "pre_feedforward_layernorm"},
    defaults={
        "tie_word_embeddings": True,
        "hidden_activation": "gelu_pytorch_tanh",
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "query_pre_attn_scalar": 256,
        "final_logit_softcapping": None,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    },
    required={"attn_logit_softcapping": None, "use_bidirectional_attention": False},
    implied={"norm_placement": "both", "apply_layernorm_1p": True, "scale_embeddings": True},
)
OLMO2 = QWEN3.variant(
    "olmo2",
    "Olmo2ForCausalLM",
    defaults={"rms_norm_eps": 1e-5},
    implied={"norm_placement": "after", "qk_norm_across_heads": True},
)
MIXTRAL = MISTRAL.variant(
    "mixtral",
    "MixtralForCausalLM",
    modules={
        "mlp.router": "block_sparse_moe.gate",
        "mlp.experts.up": "block_sparse_moe.experts.{0}.w1 block_sparse_moe.experts.{0}.w3",
        "mlp.experts.down": "block_sparse_moe.experts.{0}.w2",
    },
    defaults={
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    synonyms={"num_experts": "num_local_experts"},
    required={"router_jitter_noise": 0.0},
)
QWEN2_MOE = _LIKE_LLAMA.variant(
    "qwen2_moe",
    "Qwen2MoeForCausalLM",
    modules={
        "mlp.shared.up": "mlp.shared_expert.gate_proj mlp.shared_expert.up_proj",
        "mlp.shared.down": "mlp.shared_expert.down_proj",
        "mlp.shared_gate": "mlp.shared_expert_gate",
    },
    defaults={
        "qkv_bias": True,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
        "shared_expert_intermediate_size": 5632,
        "norm_topk_prob": False,
    },
    synonyms={"num_local_experts": "num_experts"},
    implied={"moe_shared_expert_gate": True},
)
QWEN3_MOE = QWEN3.variant(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    defaults={
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
    },
    synonyms={"num_local_experts": "num_experts"},
)
DEEPSEEK_V3 = QWEN3.variant(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    modules={
        "attention.query": "self_attn.q_proj",
        "attention.query.down": "self_attn.q_a_proj",
        "attention.query.norm": "self_attn.q_a_layernorm",
        "attention.query.up": "self_attn.q_b_proj",
        "attention.latent_down": "self_attn.kv_a_proj_with_mqa",
        "attention.latent_norm": "self_attn.kv_a_layernorm",
        "attention.latent_up": "self_attn.kv_b_proj",
        "mlp.shared.up": "mlp.shared_experts.gate_proj mlp.shared_experts.up_proj",
        "mlp.shared.down": "mlp.shared_experts.down_proj",
    },
    defaults={
        "q_lora_rank": 1536, "first_k_dense_replace": 3, "n_shared_experts": 1, "n_group": 8,
        "topk_group": 4, "routed_scaling_factor": 2.5, "norm_topk_prob": True,
        "n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048,
        "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
    },
    synonyms={"num_local_experts": "n_routed_experts", "num_experts": "n_routed_experts"},
    required={
        "rms_norm_eps": 1e-6,  # which transformers gives the latents' norms in any case
        "rope_interleave": True, "scoring_func": "sigmoid", "moe_layer_freq": 1,
    },
    implied={
        "multi_latent_attention": True,
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
    },
)  # fmt: skip
_DENSE = GPT2, LLAMA, QWEN2, QWEN3, MISTRAL, GEMMA3, OLMO2
_SPARSE = MIXTRAL, QWEN2_MOE, QWEN3_MOE, DEEPSEEK_V3
FAMILIES = {family.model_type: family for family in _DENSE + _SPARSE}


def require_values(config: Mapping[str, Any], required: Mapping[str, Any]) -> None:
    """A key may be absent, and null counts as false."""
    for key, value in required.items():
        if config.get(key, value) != value and (value or config[key] is not None):
            raise ValueError(f"its {key} is {config[key]!r}, and only {value!r} is supported")
