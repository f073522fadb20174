"""On drawn shapes, a family's config and weights come in and go out as the same function."""

import json
import re
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from megatron_lite.interop.huggingface.configuration import dropout_config, from_config, to_config
from megatron_lite.interop.huggingface.export_weights import ExportedWeights
from megatron_lite.interop.huggingface.merging import merged_config
from megatron_lite.interop.huggingface.source import HubModel
from megatron_lite.interop.huggingface.weights import HubWeights
from tests.interop.helpers import TOKENS, logit_gap, opened, their_model
from tests.interop.random_models import SETTINGS, SIZES, YARN, saved_model

FULL = "full_attention"
SLIDING = "sliding_attention"
LINEAR = "linear_attention"


def one_of(*values):
    return st.sampled_from(values)


def four(*kinds):
    return st.lists(one_of(*kinds), min_size=4, max_size=4)


PLAIN = {"rope_type": "default", "rope_theta": 300.0}
ROPE = one_of(
    PLAIN,
    YARN,
    YARN | {"truncate": True, "beta_fast": 4.0, "attention_factor": 1.2079441541679836},
    {"rope_type": "linear", "rope_theta": 5000.0, "factor": 3.0},
)
ATTENTION = {
    "hidden_size": one_of(32, 48),
    "head_dim": one_of(8, 16, 24),
    "num_key_value_heads": one_of(1, 2, 4),
    "tie_word_embeddings": st.booleans(),
    "attention_bias": st.booleans(),
}
ROTARY = ATTENTION | {"rope_parameters": ROPE, "rms_norm_eps": one_of(1e-6, 1e-3)}
WINDOWS = {"layer_types": st.none() | four(FULL, SLIDING), "sliding_window": one_of(3, 5)}
DELTA_NET = {
    "linear_num_key_heads": one_of(1, 2, 4),
    "linear_num_value_heads": one_of(4, 8),
    "linear_key_head_dim": one_of(6, 16),
    "linear_conv_kernel_dim": one_of(2, 4, 5),
}
PARTIAL = {"partial_rotary_factor": one_of(0.25, 0.5, 1.0)}
QWEN = ROTARY | DELTA_NET | PARTIAL | {"layer_types": st.none() | four(FULL, LINEAR)}
QWEN_SHARED = {"shared_expert_intermediate_size": one_of(0, 24)}
SIGMOID_ROUTER = {
    "n_routed_experts": st.just(8),
    "n_group": one_of(2, 4),
    "topk_group": one_of(2),
    "num_experts_per_tok": one_of(2, 3, 4),
    "norm_topk_prob": st.booleans(),
    "routed_scaling_factor": one_of(1.0, 2.5),
}
CHANGES = {
    "llama": ROTARY | {"mlp_bias": st.booleans()},
    "qwen3": ROTARY,
    "smollm3": {
        **ROTARY,
        **WINDOWS,
        "mlp_bias": st.booleans(),
        "use_sliding_window": st.booleans(),
        "no_rope_layers": st.none() | four(0, 1),
        "no_rope_layer_interval": one_of(1, 2, 4),
    },
    "olmo3": {
        **ROTARY,
        **WINDOWS,
        "rope_parameters": st.fixed_dictionaries({FULL: ROPE, SLIDING: st.just(PLAIN)})
        | st.just({FULL: YARN, SLIDING: YARN}),
    },
    "glm4_moe": {
        **ROTARY,
        **PARTIAL,
        **SIGMOID_ROUTER,
        "use_qk_norm": st.booleans(),
        "first_k_dense_replace": one_of(0, 1, 3, 4),
        "n_shared_experts": one_of(0, 1, 2),
    },
    "gpt_oss": {
        **ROTARY,
        **WINDOWS,
        "rope_parameters": st.none() | ROPE,
        "swiglu_limit": one_of(7.0, 0.2),
        "swiglu_alpha": one_of(1.702, 1.0),
    },
    "qwen3_next": {
        **QWEN,
        **QWEN_SHARED,
        "norm_topk_prob": st.booleans(),
        "decoder_sparse_step": one_of(1, 2),
        "mlp_only_layers": one_of([], [0], [1, 3]),
    },
    "qwen3_5_text": QWEN,
    "qwen3_5_moe_text": QWEN | QWEN_SHARED,
    "olmo_hybrid": {
        **ROTARY,
        **DELTA_NET,
        "rope_parameters": ROPE | st.just({"rope_theta": None}),
        "layer_types": st.permutations([FULL, LINEAR, LINEAR, FULL]),
        "linear_allow_neg_eigval": st.booleans(),
        "linear_value_head_dim": one_of(None, 8),
    },
    "nemotron_h": {
        **ATTENTION,
        **SIGMOID_ROUTER,
        "layers_block_type": st.permutations(["mamba", "moe", "attention", "mlp"])
        | four("mamba", "moe", "attention", "mlp"),
        "layer_norm_epsilon": one_of(1e-5, 1e-3),
        "mlp_hidden_act": one_of("relu2", "gelu", "gelu_new"),
        "mlp_bias": st.booleans(),
        "use_bias": st.booleans(),
        "use_conv_bias": st.booleans(),
        "conv_kernel": one_of(2, 4),
        "n_groups": one_of(1, 4, 8),
        "time_step_limit": one_of((0.0, float("inf")), (0.02, float("inf")), (0.005, 0.03)),
        "moe_latent_size": one_of(None, 12),
        "moe_shared_expert_intermediate_size": one_of(0, 24),
    },
}


def export_unchanged(source, out):
    """Export a Hugging Face model's own weights, with the config.json that its flags give."""
    hub = HubModel.open(str(source))
    family, config = to_config(hub.architecture, None, hub.family.model_type)
    weights = HubWeights(hub, hub.architecture)
    buffers = ExportedWeights(weights, hub.architecture, config, torch.float32).buffers()
    out.mkdir()
    (out / "model.safetensors").write_bytes(b"".join(buffers))
    (out / "config.json").write_text(json.dumps(config | {"pad_token_id": None}))
    return merged_config(config | dropout_config(hub.dropout, family), hub.config)


def assert_same_values(written, saved, changes):
    for key in saved:
        if key.endswith("_conv1d.weight"):  # we cut it by Q, K and V, and transformers in thirds
            names = [re.sub(r"\w_conv1d", f"{letter}_conv1d", key) for letter in "qkv"]
            assert torch.equal(*(torch.cat([each[x] for x in names]) for each in (written, saved)))
            assert len(written[key]) == len(saved[key.replace("conv1d", "proj")])
        elif "shared_expert_gate" in key and not changes["shared_expert_intermediate_size"]:
            assert not written[key].any()  # it gates nothing
        else:
            assert torch.equal(written[key], saved[key]), key


def their_logits(model):
    return model(torch.tensor([TOKENS]), use_cache=False).logits


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("family", CHANGES)
@pytest.mark.parametrize("examples", [3, pytest.param(20, marks=pytest.mark.slow)])
def test_a_drawn_model_has_transformers_logits_both_ways(family, examples):
    @settings(max_examples=examples, phases=[Phase.generate])
    @given(st.fixed_dictionaries(CHANGES[family]))
    def check(changes):
        with tempfile.TemporaryDirectory() as name:
            source = Path(name) / "source"
            out = Path(name) / "out"
            theirs = saved_model(family, source, **changes).requires_grad_(False)
            assert logit_gap(opened(init_from_hf=str(source)).model(), theirs) < 1e-4

            merged = export_unchanged(source, out)
            saved = load_file(source / "model.safetensors")
            written = load_file(out / "model.safetensors")
            assert saved.keys() == written.keys()
            assert_same_values(written, saved, changes)
            assert torch.allclose(their_logits(their_model(out)), their_logits(theirs), atol=1e-5)
            (out / "config.json").write_text(json.dumps(merged))
            assert torch.allclose(their_logits(their_model(out)), their_logits(theirs), atol=1e-5)

    check()


@pytest.mark.parametrize("family", ["glm4_moe", "qwen3_next", "olmo_hybrid", "nemotron_h"])
def test_the_names_that_transformers_has_in_memory_are_read_too(family, tmp_path):
    theirs = saved_model(family, tmp_path).requires_grad_(False)
    assert theirs.state_dict().keys() != load_file(tmp_path / "model.safetensors").keys()
    save_file(theirs.state_dict(), tmp_path / "model.safetensors")
    assert logit_gap(opened(init_from_hf=str(tmp_path)).model(), theirs) < 1e-4


@pytest.mark.parametrize(
    ("family", "change", "words"),
    [
        ("qwen3_next", {"hidden_act": "gelu"}, "hidden_act"),
        ("qwen3_5_text", {"layer_types": [FULL, SLIDING, FULL, FULL]}, "layer_types"),
        ("olmo_hybrid", {"layer_types": [FULL, LINEAR]}, "layer_types"),
        ("olmo_hybrid", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("olmo3", {"rope_theta": 1e4}, "give theirs in rope_parameters"),
        ("olmo3", {"rope_parameters": {FULL: PLAIN, SLIDING: YARN}}, "rope_type"),
        ("gpt_oss", {"rope_parameters": YARN | {"attention_factor": 1.0}}, "attention_factor"),
        ("gpt_oss", {"swiglu_limit": None}, "swiglu_limit"),
        ("nemotron_h", {"mamba_hidden_act": "gelu"}, "mamba_hidden_act"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
        ("nemotron_h", {"sliding_window": 8}, "sliding_window"),
        ("nemotron_h", {"time_step_limit": [0.0]}, "time_step_limit"),
        ("nemotron_h", {"layers_block_type": None, "hybrid_override_pattern": "MX"}, "'X'"),
    ],
)
def test_a_key_that_we_cannot_follow_is_refused_by_name(family, change, words):
    with pytest.raises(ValueError, match=words):
        from_config({"model_type": family, **SIZES, **SETTINGS[family], **change})


@pytest.mark.parametrize(("theirs", "ours"), [("gelu_new", "gelu"), ("gelu", "exact_gelu")])
def test_an_mlp_without_biases_keeps_its_form_of_gelu(theirs, ours):
    config = {"model_type": "nemotron_h", **SIZES, **SETTINGS["nemotron_h"]}
    assert from_config(config | {"mlp_hidden_act": theirs})[1].activation == ours


def test_nemotrons_published_spelling_is_the_same_model():
    listed = {"model_type": "nemotron_h", **SIZES, **SETTINGS["nemotron_h"]}
    published = {key: value for key, value in listed.items() if key != "layers_block_type"}
    published |= json.loads('{"hybrid_override_pattern": "ME*-", "time_step_limit": [0, Infinity]}')
    assert from_config(published) == from_config(listed)
