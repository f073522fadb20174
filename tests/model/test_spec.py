"""`ModelSpec`: its translation from flags and back, its stored form, and the presets."""

import ast
import json
from dataclasses import asdict

import msgspec
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from megatron_lite import api
from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.model_spec import architecture_of, differing_flags, model_spec
from megatron_lite.checkpoint.migrations import model_flags
from megatron_lite.checkpoint.migrations.model_flags import spec_of_stored_flags
from megatron_lite.config.model import ACTIVATION_TRAITS, MLPSpec, ModelSpec
from megatron_lite.messages import UserError
from megatron_lite.model import presets
from megatron_lite.model.gpt import meta_model
from megatron_lite.model.mlp import activate
from megatron_lite.model.recipe import NO_RECIPE
from tests.ranks import ROOT

SIZES = {
    "hidden_size": 64,
    "num_attention_heads": 4,
    "max_position_embeddings": 32,
    "vocabulary": 50,
}
# A draw takes one entry of each list.
CHOICES = [
    [{"num_layers": 1}, {"num_layers": 2}, {"num_layers": 4}],
    [{}, {"swiglu": True}, {"geglu": True}, {"quick_geglu": True}, {"squared_relu": True}],
    [{}, {"tanh_gelu": False}, {"use_te_activation_func": True}],
    [{}, {"add_bias_linear": False}, {"add_bias_linear": False, "add_qkv_bias": True}],
    [{}, {"normalization": "RMSNorm", "apply_layernorm_1p": True, "norm_placement": "both"}],
    [{}, {"qk_layernorm": True}, {"qk_norm_across_heads": True, "normalization": "RMSNorm"}],
    [{"position_embedding_type": kind} for kind in ("rope", "learned_absolute", "none")],
    [
        {},
        {"group_query_attention": True, "num_query_groups": 2, "softmax_scale": 0.5},
        {"multi_latent_attention": True},
        {"multi_latent_attention": True, "q_lora_rank": 8, "rotary_base": 500},
    ],
    [
        {},
        {"rotary_percent": 0.5, "rotary_interleaved": True, "no_rope_freq": ("2",)},
        {"use_rope_scaling": True, "rotary_seq_len_interpolation_factor": 2},
        {"rope_type": "yarn", "rotary_scaling_factor": 4, "mscale_all_dim": 0.7, "mscale": 0.5},
        {"rope_type": "rope", "rotary_scaling_factor": 4, "mscale_all_dim": 0.7},
    ],
    [
        {},
        {"window_size": ("7", "0")},
        {"window_size": ("0", "0"), "window_attn_skip_freq": ("2",)},
        {"window_size": ("7", "0"), "window_attn_skip_freq": ("4",), "window_rotary_base": 100},
        {"window_size": ("7", "0"), "window_attn_skip_freq": ("2",), "window_rotary_base": 1e4},
    ],
    [
        {},
        {"num_experts": 4, "moe_ffn_hidden_size": 16, "moe_router_pre_softmax": True},
        {"num_experts": 4, "moe_layer_freq": ("2",), "moe_shared_expert_intermediate_size": 8},
        {
            "num_experts": 8,
            "moe_router_score_function": "sigmoid",
            "moe_router_enable_expert_bias": True,
            "moe_router_num_groups": 4,
            "moe_router_group_topk": 2,
            "moe_router_topk_scaling_factor": 2.5,
        },
    ],
    [{}, {"mtp_num_layers": 2, "untie_embeddings_and_output_weights": True}],
    [{}, {"embedding_norm": True, "scale_embeddings": True, "final_logit_softcapping": 30}],
    [{}, {"mup_embedding_mult": 3, "mup_output_mult": 0.25}],
]


@st.composite
def architectures(draw):
    values = dict(SIZES)
    for choices in CHOICES:
        values |= draw(st.sampled_from(choices))
    try:
        return Architecture(**values)
    except UserError:
        assume(False)


@settings(max_examples=400)
@given(architectures())
def test_a_spec_survives_flags_json_and_the_migration_of_format_2(flags):
    spec = model_spec(flags)
    assert model_spec(architecture_of(spec)) == spec
    assert differing_flags(flags, architecture_of(spec)) == []
    assert msgspec.json.decode(msgspec.json.encode(spec), type=ModelSpec) == spec
    known = model_flags.TEXTS | model_flags.PATTERNS | model_flags.NUMBERS
    in_format_2 = {name: value for name, value in asdict(flags).items() if name in known}
    assert spec_of_stored_flags(json.loads(json.dumps(in_format_2))) == spec


@settings(max_examples=200)
@given(architectures(), architectures())
def test_two_models_differ_in_a_flag_exactly_when_their_specs_differ(one, other):
    assert bool(differing_flags(one, other)) == (model_spec(one) != model_spec(other))


def test_a_model_that_no_flags_describe_is_refused_at_the_edge():
    mixed = presets.gpt2_124m().layers[:1] + presets.llama3_8b().layers[:1]
    with pytest.raises(UserError, match="no flags describe"):
        architecture_of(msgspec.structs.replace(presets.gpt2_124m(), layers=mixed))


@pytest.mark.parametrize(
    ("preset", "published_parameters"),
    [
        (presets.gpt2_124m, 124_439_808),
        (presets.llama3_8b, 8_030_261_248),
        (presets.deepseek_v3, 671_026_404_352),
    ],
)
def test_a_preset_has_flags_and_its_published_size(preset, published_parameters):
    spec = preset()
    assert model_spec(architecture_of(spec)) == spec
    model = meta_model(msgspec.structs.replace(spec, mtp_layers=()), NO_RECIPE)
    assert sum(parameter.numel() for parameter in model.parameters()) == published_parameters


@pytest.mark.parametrize("name", ["router", "mla", "mtp"])
def test_our_own_part_uses_only_what_a_recipe_can(name):
    public = {getattr(api, each).__name__ for each in api.__all__}
    public.add("ForwardPass")  # for MTP's objective, which is not yet a part of a recipe
    tree = ast.parse((ROOT / f"megatron_lite/model/{name}.py").read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node.attr[0] == "_" != node.attr[1]:
            assert ast.unparse(node.value) == "self", ast.unparse(node)
        if isinstance(node, ast.ImportFrom) and node.module.startswith(
            ("megatron_lite.model", "megatron_lite.parallel")
        ):
            assert {each.name for each in node.names} <= public


@pytest.mark.parametrize("name", ACTIVATION_TRAITS)
def test_each_activation_has_the_traits_that_its_entry_states(name):
    is_gated, degree = ACTIVATION_TRAITS[name]
    spec = MLPSpec(width=1, activation=name)
    small, large = (activate(torch.full((2,), size), spec) for size in (100.0, 200.0))
    assert len(small) == (1 if is_gated else 2)
    assert (large / small).tolist() == pytest.approx([2**degree] * len(small))
