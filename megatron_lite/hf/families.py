"""One table for each family of Hugging Face models. Import and export both read it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from megatron_lite.flags.model import Architecture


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

    def names(self, ours: str) -> list[str]:
        module, kind = ours.rsplit(".", 1)
        if module == "output_layer":
            return [f"lm_head.{kind}"]
        layer, theirs = re.findall(r"\d+", module), self.modules[re.sub(r"\d+", "{}", module)]
        return [f"{self.prefix}{name.format(*layer)}.{kind}" for name in theirs]

    def shapes(
        self, ours: str, shape: Sequence[int], architecture: Architecture
    ) -> dict[str, list[int]]:
        """Their tensors that make up one of ours."""
        names = self.names(ours)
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
        "swiglu": False,
        "qk_layernorm": False,
    },
    defaults={"tie_word_embeddings": True, "n_inner": None, "layer_norm_epsilon": 1e-5},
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
            "swiglu": True,
            "qk_layernorm": qk_layernorm,
            "rotary_percent": 1.0,
            "rotary_interleaved": False,
        },
        defaults={
            "tie_word_embeddings": False,
            "num_key_value_heads": None,
            "head_dim": 128 if qk_layernorm else None,
            "rms_norm_eps": 1e-6,
        },
        required={"hidden_act": "silu", "use_sliding_window": False},
    )


LLAMA = _llama_like("llama", "LlamaForCausalLM")
QWEN2 = _llama_like("qwen2", "Qwen2ForCausalLM")
QWEN3 = _llama_like("qwen3", "Qwen3ForCausalLM", qk_layernorm=True)
FAMILIES = {family.model_type: family for family in (GPT2, LLAMA, QWEN2, QWEN3)}
