"""The families whose every layer has attention and an MLP."""

from megatron_lite.interop.huggingface.families.common import (
    LLAMA_FLAGS,
    LLAMA_KEYS,
    LLAMA_MODULES,
    LLAMA_REQUIRED,
    OLMO_FLAGS,
    OLMO_KEYS,
    ROTARY_KEYS,
)
from megatron_lite.interop.huggingface.family import ASK_TRANSFORMERS, Config, Family
from megatron_lite.interop.huggingface.forced_rules import ForcedRules
from megatron_lite.interop.huggingface.layer_types import (
    FULL,
    SLIDING,
    every_nth,
    full_every_nth,
    layer_numbers,
)
from megatron_lite.interop.huggingface.tensor_names import Part, TensorNames
from megatron_lite.tokenizer.bpe import WORDS

GPT2 = Family(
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
            "attention.qkv": [Part("attn.c_attn", is_transposed=True)],
            "attention.output": [Part("attn.c_proj", is_transposed=True)],
            "mlp_norm": ["ln_2"],
            "mlp.up": [Part("mlp.c_fc", is_transposed=True)],
            "mlp.down": [Part("mlp.c_proj", is_transposed=True)],
            "final_norm": ["ln_f"],
        },
        prefix="transformer.",
        blocks="h",
    ),
    heads_must_divide_hidden_size=True,
    has_gpt2_vocabulary_files=True,
)

LLAMA = Family(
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
)

QWEN2 = Family(
    model_type="qwen2",
    class_name="Qwen2ForCausalLM",
    suits=lambda model: model.is_rotary and model.add_qkv_bias and not model.add_bias_linear,
    keys=LLAMA_KEYS,
    required=LLAMA_REQUIRED,
    flags={**LLAMA_FLAGS, "add_qkv_bias": True},
    tensors=TensorNames(LLAMA_MODULES),
    forced_rules=ForcedRules(WORDS),
)

MISTRAL = Family(
    model_type="mistral",
    class_name="MistralForCausalLM",
    suits=lambda model: model.is_rotary and bool(model.window_size),
    keys={**LLAMA_KEYS, "sliding_window": 4096, "layer_types": None},
    required=LLAMA_REQUIRED,
    flags=LLAMA_FLAGS,
    tensors=TensorNames(LLAMA_MODULES),
)


def _smollm3_rope_marks(config: Config) -> list[int]:
    """A 1 for each layer with RoPE, which every Nth lacks."""
    return [int(not is_nth) for is_nth in every_nth(config, config["no_rope_layer_interval"])]


def _smollm3_layer_types(config: Config) -> list[str]:
    """If the model has a window, then the layers without RoPE have it."""
    if not config["use_sliding_window"]:
        return [FULL for _ in layer_numbers(config)]
    marks = config["no_rope_layers"][: config["num_hidden_layers"]]
    return [FULL if has_rope else SLIDING for has_rope in marks]


SMOLLM3 = Family(
    model_type="smollm3",
    class_name="SmolLM3ForCausalLM",
    suits=lambda model: (
        bool(model.no_rope_freq) or (model.position_embedding_type == "none" and model.is_gated)
    ),
    keys={
        **LLAMA_KEYS,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
        "attention_bias": False,
        "mlp_bias": False,
        "no_rope_layers": None,
        "no_rope_layer_interval": 4,
        "use_sliding_window": False,
        "sliding_window": None,
        "layer_types": None,
    },
    derived={"no_rope_layers": _smollm3_rope_marks, "layer_types": _smollm3_layer_types},
    flags=LLAMA_FLAGS,
    tensors=TensorNames(LLAMA_MODULES),
)

QWEN3 = Family(
    model_type="qwen3",
    class_name="Qwen3ForCausalLM",
    suits=lambda model: model.is_rotary and model.qk_layernorm,
    keys={**LLAMA_KEYS, "head_dim": ASK_TRANSFORMERS, "attention_bias": False},
    required=LLAMA_REQUIRED,
    flags={**LLAMA_FLAGS, "qk_layernorm": True},
    tensors=TensorNames(LLAMA_MODULES),
)

GEMMA3_TEXT = Family(
    model_type="gemma3_text",
    class_name="Gemma3ForCausalLM",
    suits=lambda model: model.is_rotary and model.norm_placement == "both",
    keys={
        **ROTARY_KEYS,
        "head_dim": ASK_TRANSFORMERS,
        "tie_word_embeddings": True,
        "attention_bias": False,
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
    has_rope_by_layer_type=True,
    heads_must_divide_hidden_size=True,
)

OLMO2 = Family(
    model_type="olmo2",
    class_name="Olmo2ForCausalLM",
    suits=lambda model: model.is_rotary and model.norm_placement == "after",
    keys=OLMO_KEYS,
    required=LLAMA_REQUIRED,
    flags=OLMO_FLAGS,
    tensors=TensorNames(LLAMA_MODULES),
)

OLMO3 = Family(
    model_type="olmo3",
    class_name="Olmo3ForCausalLM",
    suits=lambda model: model.norm_placement == "after" and bool(model.window_size),
    keys={
        **OLMO_KEYS,
        "rope_theta": 5e5,
        "rope_parameters": None,
        "sliding_window": 4096,
        "layer_types": None,
    },
    derived={"layer_types": lambda config: full_every_nth(config, 4, SLIDING)},
    flags=OLMO_FLAGS,
    tensors=TensorNames(LLAMA_MODULES),
    has_rope_by_layer_type=True,
)
