"""A hybrid's flags: their spellings, their refusals, and their way through a spec."""

import msgspec
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.hybrid_aliases import pattern_of_ratios
from megatron_lite.arguments.model_spec import architecture_of, differing_flags, model_spec
from megatron_lite.checkpoint.schema import InvalidManifest
from megatron_lite.checkpoint.spec_checks import require_buildable
from megatron_lite.config.model import GatedDeltaNetSpec, ModelSpec
from megatron_lite.interop.huggingface.configuration import to_config
from megatron_lite.messages import UserError
from megatron_lite.training.settings import read_settings
from tests.model.hybrids.helpers import DELTA_NET, MAMBA_SIZES, RECURRENT_SIZES
from tests.models import TINY, settings_of

SIZES = {"hidden_size": 64, "num_attention_heads": 4, "max_position_embeddings": 32}
STACK = "--spec megatron.core.models.mamba.mamba_layer_specs mamba_stack_spec"
PATTERN = f"{RECURRENT_SIZES} --position-embedding-type none --hybrid-layer-pattern"
TENSOR, CONTEXT = "--tensor-model-parallel-size", "--context-parallel-size"
PIPELINE = "--pipeline-model-parallel-size"
# A draw takes one entry of each list.
CHOICES = [
    [{}, {"swiglu": True, "ffn_hidden_size": 24}, {"squared_relu": True}],
    [{}, {"add_bias_linear": False}, {"add_bias_linear": False, "add_qkv_bias": True}],
    [{}, {"normalization": "RMSNorm", "apply_layernorm_1p": True, "norm_epsilon": 1e-6}],
    [{}, {"norm_placement": "after"}],
    [{}, {"linear_norm_placement": "before"}, {"linear_norm_placement": "both"}],
    [{}, {"linear_norm_epsilon": 1e-5, "linear_allow_neg_eigval": True}],
    [{}, {"linear_num_key_heads": 2, "linear_key_head_dim": 8, "linear_conv_kernel_dim": 2}],
    [{}, {"mamba_num_heads": 6, "mamba_state_dim": 5, "mamba_conv_kernel_dim": 3}],
    [{}, {"mamba_conv_bias": False, "mamba_proj_bias": True, "mamba_norm_epsilon": 0.1}],
    [{}, {"mamba_min_time_step": 0.1}, {"mamba_max_time_step": 2}],
    [{"position_embedding_type": kind} for kind in ("rope", "rope", "learned_absolute", "none")],
    [{}, {"no_rope_freq": ("2",)}, {"rope_type": "yarn", "rotary_scaling_factor": 4}],
    [
        {},
        {"window_size": ("7", "0")},
        {"window_size": ("7", "0"), "window_attn_skip_freq": ("2",), "window_rotary_base": 100},
    ],
    [{"mtp_num_layers": depths} for depths in (0, 1, 2)],
]


@st.composite
def hybrids(draw):
    values = SIZES | {"vocabulary": 50, "mamba_num_groups": 2}
    for choices in CHOICES:
        values |= draw(st.sampled_from(choices))
    attention = draw(st.sampled_from("*+"))
    symbols = st.text(f"MG{attention}-E", min_size=1, max_size=4)
    pattern = draw(symbols)
    values |= {"num_layers": len(pattern), "num_experts": 4 * ("E" in pattern)}
    if draw(st.booleans()):
        values |= {"hybrid_layer_pattern": pattern, "mtp_hybrid_override_pattern": draw(symbols)}
    else:
        marks = [int(symbol in "MG") for symbol in pattern]
        values |= {"experimental_attention_variant": "gdn", "linear_attention_freq": (str(marks),)}
        values["multi_latent_attention"] = attention == "+"
    try:
        return Architecture(**values)
    except UserError:
        assume(False)


@settings(max_examples=400)
@given(hybrids())
def test_a_hybrid_s_spec_survives_flags_and_json(flags):
    spec = model_spec(flags)
    require_buildable(spec)
    assert Architecture(**vars(flags)) == flags
    assert model_spec(architecture_of(spec)) == spec
    assert differing_flags(flags, architecture_of(spec)) == []
    assert msgspec.json.decode(msgspec.json.encode(spec), type=ModelSpec) == spec


@settings(max_examples=100)
@given(hybrids(), hybrids())
def test_two_hybrids_differ_in_a_flag_exactly_when_their_specs_differ(one, other):
    assert bool(differing_flags(one, other)) == (model_spec(one) != model_spec(other))


def spec_of(flags):
    return model_spec(settings_of(flags).architecture)


@pytest.mark.parametrize(
    ("freq", "marks"),
    [("4", "11101110"), ("([0]+[1]*3)*2", "01110111"), ("1", "00000000"), ("9", "11111111")],
)
def test_the_frequency_of_linear_attention_is_megatron_s(freq, marks):
    flags = f"{DELTA_NET} --num-layers 8 --linear-attention-freq {freq} --mtp-num-layers 1"
    spec = spec_of(f"{flags} --position-embedding-type rope")
    has_delta_net = [isinstance(layer.mixer, GatedDeltaNetSpec) for layer in spec.blocks]
    assert has_delta_net == [mark == "1" for mark in marks + marks[-1]]


def test_norms_are_placed_by_the_kind_of_layer():
    flags = "--linear-attention-freq 2 --norm-placement after --linear-norm-placement before"
    layers = spec_of(f"{DELTA_NET} {flags}").layers
    assert [layer.norm_placement for layer in layers] == ["before", "after"]


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ((56, 0.08, 0.5), "M-M-M--M-M*-M-M-M-M--M*-M-M-M-M-M*--M-M-M-M-M*-M--M-M-M-"),
        ((10, 0.2, 0), "MMM*MM*MMM"),
        ((3, 0, 0), "MMM"),
    ],
)
def test_ratios_place_layers_where_megatron_does(arguments, pattern):
    assert pattern_of_ratios(*arguments) == pattern


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (f"{PATTERN} M|*", f"{PATTERN.replace('layer', 'override')} 'M*' {STACK}"),
        (f"{PATTERN} MM", f"{MAMBA_SIZES} --position-embedding-type none {STACK}"),
        (
            f"{PATTERN} M-",
            f"{MAMBA_SIZES} --position-embedding-type none --hybrid-mlp-ratio 0.5",
        ),
        (
            f"{PATTERN} M*/G-/G-",
            f"{PATTERN} M* --mtp-hybrid-override-pattern G- --mtp-num-layers 2",
        ),
        (f"{PATTERN} M+", f"{PATTERN} M+ --multi-latent-attention"),
        (DELTA_NET, f"{DELTA_NET} --linear-attention-type gated_delta_net"),
        ("", "--hybrid-attention-ratio 0 --mamba-head-dim 7 --linear-attention-freq 2"),
    ],
)
def test_two_spellings_give_one_model(one, other):
    assert settings_of(one).architecture == settings_of(other).architecture


def test_a_pattern_needs_no_count_of_layers_and_without_attention_no_heads():
    flags = TINY.replace("--num-layers 2", "").replace("--num-attention-heads 4", "")
    words = f"{flags} {PATTERN} MGM {TENSOR} 2".split()
    assert read_settings(words, 2).architecture.num_layers == 3


def test_bars_cut_the_pipeline_s_chunks():
    stages = settings_of(f"{PATTERN} M-M|*||G-/M {PIPELINE} 2", 2).stages
    layers = [[list(chunk.layers) for chunk in stage] for stage in stages]
    assert layers == [[[0, 1, 2], []], [[3], [4, 5]]]


@pytest.mark.parametrize(
    ("flags", "ranks", "message"),
    [
        ("--experimental-attention-variant dsa", 1, "dsa is refused: sparse attention"),
        ("--linear-attention-type other", 1, "no such variant"),
        ("--spec my.module my_spec", 1, "swapped by --recipe"),
        (f"{DELTA_NET} --linear-attention-freq [1,0,1]", 1, "no pattern for --num-layers 2"),
        (f"{DELTA_NET} --linear-num-key-heads 3", 1, "by --linear-num-key-heads 3"),
        (f"{DELTA_NET} --linear-conv-kernel-dim 65", 1, "at most 64"),
        (f"{DELTA_NET} --use-mup", 1, "--use-mup has no rules"),
        (f"{DELTA_NET} --linear-norm-placement after --zero-init-projections", 1, "keep one"),
        (f"{DELTA_NET} {TENSOR} 4", 4, "--linear-num-key-heads 2 is not divisible"),
        (f"{DELTA_NET} {CONTEXT} 8", 8, "--linear-num-value-heads 4 is not divisible"),
        (f"{PATTERN} M- {TENSOR} 4", 4, "--mamba-num-groups 2 is not divisible"),
        (f"{PATTERN} M- {TENSOR} 2 {CONTEXT} 8", 16, "rank's --mamba-num-heads 4 is not"),
        (f"{PATTERN} M- --mamba-num-groups 3", 1, "by --mamba-num-groups 3"),
        (f"{PATTERN} M- --mamba-min-time-step 2 --mamba-max-time-step 1", 1, "is above"),
        ("--hybrid-layer-pattern M --mamba-head-dim 7", 1, "by --mamba-head-dim 7"),
        (f"{PATTERN} MK", 1, "Kimi Delta Attention is not built"),
        (f"{PATTERN} M-/m", 1, "'m' in --hybrid-layer-pattern is refused"),
        (f"{PATTERN} |/M", 1, "has 0 layers"),
        (f"{PATTERN} ME", 1, "needs --num-experts"),
        (f"{PATTERN} M- --num-experts 4", 1, "needs an E"),
        (f"{PATTERN} *+", 1, "one kind of attention"),
        (f"{PATTERN} M-/M/G", 1, "must have the same layers"),
        (f"{PATTERN} M- --mtp-num-layers 1", 1, "needs the layers of a depth"),
        (f"{PATTERN} M|M|M {PIPELINE} 2", 2, "--hybrid-layer-pattern has 3 chunks"),
        (f"{PATTERN} M||M {PIPELINE} 3", 3, "give it a layer in --hybrid-layer-pattern"),
        (f"{PATTERN} M|M {PIPELINE} 2 --decoder-first-pipeline-num-layers 0", 2, "both divide"),
        ("--hybrid-attention-ratio 0.6 --hybrid-mlp-ratio 0.6", 1, "more than 1"),
    ],
)
def test_a_wrong_flag_is_named(flags, ranks, message):
    with pytest.raises(UserError, match=message):
        settings_of(flags, ranks)


@pytest.mark.parametrize(
    ("flags", "notice"),
    [
        ("--mamba-head-dim 8", "without an M in --hybrid-layer-pattern: --mamba-head-dim"),
        ("--linear-key-head-dim 8", "without a layer with Gated DeltaNet: --linear-key-head-dim"),
        ("--apply-wd-to-qk-layernorm", "without QK norm"),
        (f"{PATTERN} MG --kv-channels 8", "without a layer with attention: --kv-channels"),
        (f"{PATTERN} MG --swiglu", "without a layer with an MLP or experts: --swiglu"),
        (f"{PATTERN} MGE --num-experts 2 --moe-layer-freq 2", "two branches: --moe-layer-freq"),
        (f"{PATTERN} MGM", "--num-layers 2 has no effect"),
        (f"{PATTERN} M|G", "no effect without a pipeline"),
        (f"{PATTERN} MG --hybrid-mlp-ratio 0.5", "no effect beside"),
    ],
)
def test_an_idle_flag_is_named(flags, notice, capsys, caplog):
    settings_of(flags)
    assert notice in "".join([*capsys.readouterr(), caplog.text])


def test_a_stored_spec_that_cannot_be_built_is_refused():
    spec = spec_of(f"{PATTERN} MG/MG")
    mamba, delta_net = spec.layers
    for layer in (
        replace(mamba, mixer=None),
        replace(mamba, mixer=replace(mamba.mixer, groups=3)),
        replace(mamba, mixer=replace(mamba.mixer, min_time_step=2.0, max_time_step=1.0)),
        replace(delta_net, mixer=replace(delta_net.mixer, key_heads=3)),
    ):
        with pytest.raises(InvalidManifest):
            require_buildable(replace(spec, layers=(layer,)))
    with pytest.raises(InvalidManifest, match="whole depths"):
        require_buildable(replace(spec, layers_per_mtp_depth=3))


@pytest.mark.parametrize("flags", [f"{PATTERN} G-", f"{PATTERN} *-", DELTA_NET])
def test_a_hybrid_that_no_class_of_transformers_has_is_not_exported(flags):
    with pytest.raises(UserError, match="cannot express"):
        to_config(settings_of(flags).architecture)


def test_a_later_pattern_overrides_an_earlier_one_as_any_flag_does():
    settings = settings_of(f"{PATTERN} M- --hybrid-override-pattern MM")
    assert settings.architecture.hybrid_layer_pattern == "MM"
