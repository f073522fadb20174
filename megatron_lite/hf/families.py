"""One table for each family of Hugging Face models. Import and export both read it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from megatron_lite.flags.model import Architecture

# What torch.compile, DDP, FSDP, checkpointing and PEFT put into the names of a model's tensors.
WRAPPERS = re.compile(
    r"\b(_orig_mod|module|_(fsdp|checkpoint)_wrapped_module|_forward_module|base_model\.model)\."
)
DENSE_SIZES = (
    "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads "
    "max_position_embeddings"
)
DEFAULT_SIZES = {
    "llama": (32000, 4096, 11008, 32, 32, 2048),
    "qwen2": (151936, 4096, 22016, 32, 32, 32768),
    "qwen3": (151936, 4096, 22016, 32, 32, 32768),
    "mistral": (32000, 4096, 14336, 32, 32, 131072),
    "olmo2": (50304, 4096, 11008, 32, 32, 2048),
    "gemma3_text": (262208, 2304, 9216, 26, 8, 131072),
    "mixtral": (32000, 4096, 14336, 32, 32, 131072),
    "qwen2_moe": (151936, 2048, 5632, 24, 16, 32768),
    "qwen3_moe": (151936, 2048, 6144, 24, 32, 32768),
    "deepseek_v3": (129280, 7168, 18432, 61, 128, 4096),
}


@dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str
    class_name: str
    prefix: str  # of every name but the output layer's; some files leave it out
    modules: Mapping[str, tuple[str, ...]]  # ours: theirs, stacked by rows
    transposed: bool = False  # whether blocks store their matrices as [in, out]
    sizes: Mapping[str, str]  # our flag: their configuration's key
    implied: Mapping[str, Any]  # our flags, as every model of the family has them
    defaults: Mapping[str, Any] = field(default_factory=dict)  # of their keys
    required: Mapping[str, Any] = field(default_factory=dict)  # their keys: all that we can do

    def names(self, ours: str, expert: int | None = None) -> list[str]:
        module, kind = ours.rsplit(".", 1)
        if module == "output_layer":
            return [f"lm_head.{kind}"]
        layer, theirs = re.findall(r"\d+", module), self.modules[re.sub(r"\d+", "{}", module)]
        kind = "e_score_correction_bias" if kind == "expert_bias" else kind
        return [f"{self.prefix}{name.format(*layer, expert)}.{kind}" for name in theirs]

    def readings(self, key: str) -> list[str]:
        """The names that a stored tensor may stand for."""
        key = WRAPPERS.sub("", key)
        return [key, self.prefix + key, key.removeprefix("model.")]

    def shapes(
        self, ours: str, shape: Sequence[int], architecture: Architecture, expert: int | None = None
    ) -> dict[str, list[int]]:
        """Their tensors that make up one of ours. Each expert has its own."""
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
    modules={
        "word_embeddings": ("wte",),
        "position_embeddings": ("wpe",),
        "blocks.{}.attention_norm": ("h.{}.ln_1",),
        "blocks.{}.attention.qkv": ("h.{}.attn.c_attn",),
        "blocks.{}.attention.output": ("h.{}.attn.c_proj",),
        "blocks.{}.mlp_norm": ("h.{}.ln_2",),
        "blocks.{}.mlp.up": ("h.{}.mlp.c_fc",),
        "blocks.{}.mlp.down": ("h.{}.mlp.c_proj",),
        "final_norm": ("ln_f",),
    },
    transposed=True,
    sizes={
        "num_layers": "n_layer",
        "hidden_size": "n_embd",
        "num_attention_heads": "n_head",
        "ffn_hidden_size": "n_inner",
        "max_position_embeddings": "n_positions",
        "norm_epsilon": "layer_norm_epsilon",
        "vocabulary": "vocab_size",
    },
    implied={
        "position_embedding_type": "learned_absolute",
        "normalization": "LayerNorm",
        "qk_layernorm": False,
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
    required={
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    },
)


def _llama_like(model_type: str, class_name: str, qk_layernorm: bool = False) -> Family:
    attention, mlp = "layers.{}.self_attn.", "layers.{}.mlp."
    return Family(
        model_type=model_type,
        class_name=class_name,
        prefix="model.",
        modules={
            "word_embeddings": ("embed_tokens",),
            "blocks.{}.attention_norm": ("layers.{}.input_layernorm",),
            "blocks.{}.attention.qkv": tuple(f"{attention}{x}_proj" for x in "qkv"),
            "blocks.{}.attention.query_norm": (f"{attention}q_norm",),
            "blocks.{}.attention.key_norm": (f"{attention}k_norm",),
            "blocks.{}.attention.output": (f"{attention}o_proj",),
            "blocks.{}.mlp_norm": ("layers.{}.post_attention_layernorm",),
            "blocks.{}.mlp.up": (f"{mlp}gate_proj", f"{mlp}up_proj"),
            "blocks.{}.mlp.down": (f"{mlp}down_proj",),
            "final_norm": ("norm",),
        },
        sizes={
            "num_layers": "num_hidden_layers",
            "hidden_size": "hidden_size",
            "num_attention_heads": "num_attention_heads",
            "num_query_groups": "num_key_value_heads",
            "kv_channels": "head_dim",
            "ffn_hidden_size": "intermediate_size",
            "max_position_embeddings": "max_position_embeddings",
            "norm_epsilon": "rms_norm_eps",
            "vocabulary": "vocab_size",
        },
        implied={
            "position_embedding_type": "rope",
            "normalization": "RMSNorm",
            "qk_layernorm": qk_layernorm,
            "rotary_percent": 1.0,
            "rotary_interleaved": False,
        },
        defaults={
            **dict(zip(DENSE_SIZES.split(), DEFAULT_SIZES[model_type], strict=True)),
            "tie_word_embeddings": False,
            "num_key_value_heads": None,
            "head_dim": 128 if qk_layernorm else None,
            "rms_norm_eps": 1e-6,
            "hidden_act": "silu",
        },
        required={"use_sliding_window": False},
    )


LLAMA = _llama_like("llama", "LlamaForCausalLM")
QWEN2 = _llama_like("qwen2", "Qwen2ForCausalLM")
QWEN3 = _llama_like("qwen3", "Qwen3ForCausalLM", qk_layernorm=True)


def _extended(family: Family, **more: Mapping[str, Any]) -> Family:
    tables: dict[str, Any] = {name: {**getattr(family, name), **more[name]} for name in more}
    return replace(family, **tables)


_OTHER_NORMS = {
    "blocks.{}.attention_post_norm": ("layers.{}.post_attention_layernorm",),
    "blocks.{}.mlp_norm": ("layers.{}.pre_feedforward_layernorm",),
    "blocks.{}.mlp_post_norm": ("layers.{}.post_feedforward_layernorm",),
}
MISTRAL = _extended(
    _llama_like("mistral", "MistralForCausalLM"),
    defaults={"num_key_value_heads": 8, "sliding_window": 4096},
)
OLMO2 = _extended(
    _llama_like("olmo2", "Olmo2ForCausalLM"),
    modules=_OTHER_NORMS,
    implied={"norm_placement": "after", "qk_norm_across_heads": True},
    defaults={"rms_norm_eps": 1e-5},
)
GEMMA3 = _extended(
    _llama_like("gemma3_text", "Gemma3ForCausalLM", qk_layernorm=True),
    modules=_OTHER_NORMS,
    implied={"norm_placement": "both", "apply_layernorm_1p": True, "scale_embeddings": True},
    defaults={
        "tie_word_embeddings": True, "head_dim": 256, "num_key_value_heads": 4,
        "sliding_window": 4096, "sliding_window_pattern": 6, "query_pre_attn_scalar": 256,
        "rope_theta": 1e6, "rope_local_base_freq": 1e4, "hidden_activation": "gelu_pytorch_tanh",
    },
    required={"attn_logit_softcapping": None, "use_bidirectional_attention": False},
)  # fmt: skip


def _with_experts(
    dense: Family,
    mlp: str = "mlp",
    matrices: str = "gate_proj up_proj down_proj",
    shared: str = "shared_expert",
    **more: Any,
) -> Family:
    """`more` adds to the dense family's tables, where None takes an entry out."""
    ours, theirs, (*up, down) = "blocks.{}.mlp.", f"layers.{{}}.{mlp}.", matrices.split()
    more["modules"] = more.get("modules", {}) | {
        f"{ours}router": (f"{theirs}gate",),
        f"{ours}experts.up": tuple(f"{theirs}experts.{{}}.{name}" for name in up),
        f"{ours}experts.down": (f"{theirs}experts.{{}}.{down}",),
        f"{ours}shared.up": tuple(f"{theirs}{shared}.{name}" for name in up),
        f"{ours}shared.down": (f"{theirs}{shared}.{down}",),
        f"{ours}shared_gate": (f"{theirs}shared_expert_gate",),
    }
    sizes = {
        "num_experts": "num_experts",
        "moe_router_topk": "num_experts_per_tok",
        "moe_ffn_hidden_size": "moe_intermediate_size",
    }
    sizes = {key: x for key, x in {**dense.sizes, **sizes, **more.pop("sizes", {})}.items() if x}
    return replace(_extended(dense, **more), sizes=sizes)


MIXTRAL = _with_experts(
    _llama_like("mixtral", "MixtralForCausalLM"),
    "block_sparse_moe",
    "w1 w3 w2",
    sizes={"num_experts": "num_local_experts", "moe_ffn_hidden_size": None},
    defaults={
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_key_value_heads": 8,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    required={"router_jitter_noise": 0.0},
)
QWEN2_MOE = _with_experts(
    _llama_like("qwen2_moe", "Qwen2MoeForCausalLM"),
    sizes={"moe_shared_expert_intermediate_size": "shared_expert_intermediate_size"},
    implied={"moe_shared_expert_gate": True},
    defaults={
        "num_key_value_heads": 16, "num_experts": 60, "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632,
    },
)  # fmt: skip
QWEN3_MOE = _with_experts(
    _llama_like("qwen3_moe", "Qwen3MoeForCausalLM", qk_layernorm=True),
    defaults={
        "head_dim": None, "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
)  # fmt: skip
_LATENT = {
    "query.down": "q_a_proj", "query.norm": "q_a_layernorm", "query.up": "q_b_proj",
    "query": "q_proj", "latent_down": "kv_a_proj_with_mqa", "latent_norm": "kv_a_layernorm",
    "latent_up": "kv_b_proj",
}  # fmt: skip
DEEPSEEK_V3 = _with_experts(
    _llama_like("deepseek_v3", "DeepseekV3ForCausalLM", qk_layernorm=True),
    shared="shared_experts",
    modules={
        f"blocks.{{}}.attention.{ours}": (f"layers.{{}}.self_attn.{theirs}",)
        for ours, theirs in _LATENT.items()
    },
    sizes={
        "num_experts": "n_routed_experts",
        "kv_lora_rank": "kv_lora_rank",
        "qk_head_dim": "qk_nope_head_dim",
        "qk_pos_emb_head_dim": "qk_rope_head_dim",
        "v_head_dim": "v_head_dim",
        "kv_channels": None,
    },
    implied={
        "multi_latent_attention": True,
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
    },
    defaults={
        "q_lora_rank": 1536, "first_k_dense_replace": 3, "n_shared_experts": 1, "n_group": 8,
        "topk_group": 4, "routed_scaling_factor": 2.5, "norm_topk_prob": True,
        "n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048,
        "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
    },
    required={
        "rms_norm_eps": 1e-6,  # which transformers gives the latents' norms in any case
        "rope_interleave": True, "scoring_func": "sigmoid", "moe_layer_freq": 1,
    },
)  # fmt: skip
FAMILIES = {
    family.model_type: family
    for family in (
        GPT2, LLAMA, QWEN2, QWEN3, MISTRAL, GEMMA3, OLMO2, MIXTRAL, QWEN2_MOE, QWEN3_MOE,
        DEEPSEEK_V3,
    )
}  # fmt: skip


def require_values(config: Mapping[str, Any], required: Mapping[str, Any]) -> None:
    for key, value in required.items():
        if config.get(key, value) != value and (value or config[key] is not None):
            raise ValueError(f"its {key} is {config[key]!r}, and only {value!r} is supported")
