"""Gated DeltaNet and Mamba-2 in one process: their values, their start, and generation."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from megatron_lite.inference.cache import KeyValueCache
from megatron_lite.inference.flags import GenerationConfig
from megatron_lite.inference.generation import generate
from megatron_lite.inference.logits import hidden_states, next_logits
from megatron_lite.kernels.document_mask import Mask
from megatron_lite.messages import UserError
from megatron_lite.model.context import ForwardContext
from megatron_lite.model.forward_pass import ForwardPass
from megatron_lite.optim.default_rule import rule_of
from megatron_lite.optim.muon import Muon
from megatron_lite.parallel.parameters import options_of, parameters_of
from megatron_lite.planning.compute import flops_per_token
from megatron_lite.training.settings.workload import workload_of
from tests.model.hybrids.helpers import DELTA_NET, MAMBA_SIZES, RECURRENT_SIZES
from tests.model.recipes.helpers import EXAMPLES, written
from tests.models import initialised, microbatches, settings_of

BASE = "--seq-length 80 --init-method-std 0.2 --position-embedding-type rope --no-compile"
RMS = "--normalization RMSNorm --norm-epsilon 1e-3"
EVERY_KIND = f"{RECURRENT_SIZES} --num-layers 4 --hybrid-layer-pattern MG*-"
THEIR_DELTA_NET = {
    "hidden_size": 32,
    "num_attention_heads": 4,
    "rms_norm_eps": 1e-3,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}


def model_of(flags):
    return initialised(settings_of(f"{BASE} {flags}"))[0]


def assert_same_function(flags, theirs, names):
    """`names` has, for each parameter of ours, those of theirs that are stacked in it."""
    model = model_of(flags)
    ours = model.blocks["0"].attention
    assert set(names) == set(dict(ours.named_parameters()))
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
        for name, parts in names.items():
            ours.get_parameter(name).copy_(torch.cat([theirs.get_parameter(x) for x in parts]))

    x = torch.randn(80, 2, 32, requires_grad=True)
    upstream = torch.randn(80, 2, 32)
    batch = microbatches(torch.zeros(81, 2, dtype=torch.long), 2)[0]
    y = ours(x, ForwardContext(ForwardPass(model, batch).block_inputs(0, {})))
    y.backward(upstream)
    their_x = x.detach().requires_grad_()
    their_y = theirs.eval()(their_x.transpose(0, 1)).transpose(0, 1)
    their_y.backward(upstream)

    pairs = {"y": (y, their_y), "x": (x.grad, their_x.grad)}
    for name, parts in names.items():
        expected = torch.cat([theirs.get_parameter(part).grad for part in parts])
        pairs[name] = (ours.get_parameter(name).main_grad, expected)
    for name, (actual, expected) in pairs.items():
        assert (actual - expected).norm() < 1e-4 * expected.norm(), name


def delta_net_names(inputs, norm, output):
    return {
        "input.weight": [f"{name}.weight" for name in inputs.split()],
        "convolution.weight": ["conv1d.weight"],
        "decay.A_log": ["A_log"],
        "decay.dt_bias": ["dt_bias"],
        "output_norm.weight": [f"{norm}.weight"],
        "output.weight": [f"{output}.weight"],
    }


@pytest.mark.parametrize("size", [4, 1])
def test_gated_delta_net_is_that_of_qwen3_5(size):
    qwen = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    config = qwen.Qwen3_5TextConfig(**THEIR_DELTA_NET, linear_conv_kernel_dim=size)
    names = delta_net_names("in_proj_qkv in_proj_z in_proj_b in_proj_a", "norm", "out_proj")
    flags = f"{DELTA_NET} {RMS} --apply-layernorm-1p --linear-conv-kernel-dim {size}"
    assert_same_function(flags, qwen.Qwen3_5GatedDeltaNet(config, 0), names)


def test_gated_delta_net_with_negative_eigenvalues_is_that_of_olmo_hybrid():
    olmo = pytest.importorskip("transformers.models.olmo_hybrid.modeling_olmo_hybrid")
    theirs = olmo.OlmoHybridGatedDeltaNet(olmo.OlmoHybridConfig(**THEIR_DELTA_NET), 0)
    names = delta_net_names("q_proj k_proj v_proj g_proj b_proj a_proj", "o_norm", "o_proj")
    flags = f"{DELTA_NET} {RMS} --linear-allow-neg-eigval --linear-norm-epsilon 1e-5"
    assert_same_function(flags, theirs, names)


@pytest.mark.parametrize(
    ("flags", "options", "biases"),
    [
        ("", {}, {"convolution.bias": ["conv1d.bias"]}),
        (
            """--no-mamba-conv-bias --mamba-proj-bias --mamba-conv-kernel-dim 3
            --mamba-norm-epsilon 0.1 --mamba-min-time-step 0.9 --mamba-max-time-step 1.5""",
            {
                "use_conv_bias": False,
                "use_bias": True,
                "conv_kernel": 3,
                "layer_norm_epsilon": 0.1,
                "time_step_limit": (0.9, 1.5),
            },
            {"input.bias": ["in_proj.bias"], "output.bias": ["out_proj.bias"]},
        ),
    ],
)
def test_mamba_is_that_of_nemotron_h(flags, options, biases):
    nemotron = pytest.importorskip("transformers.models.nemotron_h.modeling_nemotron_h")
    sizes = {"mamba_num_heads": 8, "mamba_head_dim": 4, "n_groups": 2, "ssm_state_size": 6}
    config = nemotron.NemotronHConfig(hidden_size=32, chunk_size=32, **sizes, **options)
    names = delta_net_names("in_proj", "norm", "out_proj") | {"D": ["D"]} | biases
    flags += f" {MAMBA_SIZES} --hybrid-layer-pattern MM"
    assert_same_function(flags, nemotron.NemotronHMamba2Mixer(config, 0), names)


def test_new_weights_are_drawn_as_in_megatron():
    model = model_of(
        "--hybrid-layer-pattern MG-* --num-layers 4 --mamba-num-heads 256 --mamba-head-dim 2 "
        "--linear-num-value-heads 256 --linear-key-head-dim 2 --linear-value-head-dim 2 --bf16"
    )
    mamba, delta_net = (model.blocks[n].attention for n in "01")
    for mixer in (mamba, delta_net):
        rates = mixer.decay.A_log.exp()
        assert 1 <= rates.min() < 2 and 15 < rates.max() <= 16
        assert 0.49 < mixer.convolution.weight.abs().max() <= 0.5
        assert mixer.decay.A_log.dtype == mixer.decay.dt_bias.dtype == torch.float32
    steps = torch.nn.functional.softplus(mamba.decay.dt_bias)
    assert steps.min() >= 0.001 and 0.007 < steps.median() < 0.014 and steps.max() <= 0.1
    assert delta_net.decay.dt_bias.eq(1).all() and mamba.D.eq(1).all()
    for output in (mamba.output, delta_net.output, model.blocks["2"].mlp.down):
        assert output.weight.std().item() == pytest.approx(0.2 / 4**0.5, rel=0.05)


@pytest.mark.parametrize(("flags", "branches"), [(DELTA_NET, 4), ("--is-hybrid-model", 2)])
def test_layers_of_two_branches_count_twice_unless_the_flag_says_otherwise(flags, branches):
    weight = model_of(flags).blocks["0"].mlp.down.weight
    assert weight.std().item() == pytest.approx(0.2 / branches**0.5, rel=0.05)


def training_options(flags):
    settings = settings_of(f"{BASE} {flags}")
    rule = rule_of(settings.optimizer.rule)
    return {
        x.spec.name: options_of(x.spec, settings.recipe.parameter_groups, rule)
        for x in parameters_of(initialised(settings)[0])
    }


def test_muon_and_weight_decay_take_what_they_take_in_megatron():
    options = training_options(f"{RECURRENT_SIZES} --hybrid-layer-pattern MG --optimizer muon")
    options = {name.replace("attention.", ""): x for name, x in options.items() if "blocks" in name}
    by_muon = {name for name, x in options.items() if isinstance(x.rule, Muon)}
    assert by_muon == {"blocks.0.output.weight", "blocks.1.input.weight", "blocks.1.output.weight"}
    decayed = {name for name, x in options.items() if x.weight_decay is None}
    others = {"blocks.0.input.weight", "blocks.0.convolution.weight", "blocks.1.convolution.weight"}
    assert decayed == by_muon | others


@pytest.mark.parametrize(
    ("flags", "norms"),
    [
        ("--apply-wd-to-qk-layernorm", {"query_norm", "key_norm"}),
        ("--no-weight-decay-cond-type qwen3_next", {"query_norm", "key_norm"}),
        ("--apply-wd-to-qk-layernorm --multi-latent-attention --q-lora-rank 8", {"query.norm"}),
        ("", set()),
    ],
)
def test_the_norms_of_queries_and_keys_decay_on_request(flags, norms):
    options = training_options(
        f"{DELTA_NET} --linear-attention-freq 2 --qk-layernorm {RMS} {flags}"
    )
    decayed = {name for name, x in options.items() if "norm" in name and x.weight_decay is None}
    assert decayed == {f"blocks.1.attention.{norm}.weight" for norm in norms}


def test_a_depth_of_mtp_joins_once_and_ends_in_one_norm():
    model = model_of(f"{MAMBA_SIZES} --hybrid-layer-pattern M-/MM-/MM-")
    parts = [[name for name, _ in model.blocks[str(n)].named_children()] for n in range(2, 8)]
    depth = [["hidden_norm", "embedding_norm", "join", "block"], ["block"], ["block", "final_norm"]]
    assert parts == 2 * depth


def test_flops_count_the_projections_and_the_recurrence_at_any_length():
    architecture = settings_of(f"{RECURRENT_SIZES} --hybrid-layer-pattern MG").architecture
    mamba = 32 * (2 * 32 + 2 * 12 + 8) + 32 * 32 + 2 * 8 * 6 * 4
    delta_net = 32 * (2 * 16 + 2 * 24 + 2 * 4) + 24 * 32 + 3 * 4 * 8 * 6
    for length in (16, 4096):
        assert flops_per_token(architecture, length) == 6 * (mamba + delta_net + 32 * 100)


@pytest.fixture(scope="module", params=["MG*-", "MGMG"])
def model(request):
    return model_of(
        f"{RECURRENT_SIZES} --num-layers 4 --hybrid-layer-pattern {request.param}"
    ).eval()


@torch.no_grad()
def test_each_packed_document_has_the_states_that_it_has_alone(model):
    tokens = torch.randint(99, (81, 1), generator=torch.Generator().manual_seed(0))
    bounds = [(0, 13), (13, 14), (14, 16), (16, 70), (70, 80)]
    starts = [[start for start, stop in bounds for _ in range(start, stop)]]
    mask = Mask.of(torch.tensor(starts, dtype=torch.int32), torch.device("cpu"))
    forward = ForwardPass(model, replace(microbatches(tokens, 1)[0], mask=mask))
    packed = forward.end(forward.run_blocks(range(4), forward.begin()))
    alone = [hidden_states(model, tokens[start:stop]) for start, stop in bounds]
    torch.testing.assert_close(packed, torch.cat(alone), atol=1e-4, rtol=1e-4)


def test_cached_generation_is_uncached_generation_even_after_going_back(model):
    tokenizer = SimpleNamespace(vocab_size=100, stops=())
    cache = KeyValueCache()
    config = GenerationConfig(max_new_tokens=4, temperature=0, ignore_eod=True)
    prompt = [5, 6]
    for kept in (99, 5, 1, 7):
        text = prompt + list(generate(model, tokenizer, prompt, config, cache))
        for n in range(len(prompt), len(text)):
            assert next_logits(model, text[:n])[:100].argmax() == text[n]
        prompt = [*text[:kept], 11, 12, 13]


def test_a_recurrent_layer_s_cache_does_not_grow(model):
    cache = KeyValueCache()
    tokens = list(range(40))
    sizes = set()
    for token in tokens:
        logits = next_logits(model, [token], cache)
        states = [x for layer in (0, 1) for x in cache.state_of(layer).values()]
        sizes.add(tuple(x.untyped_storage().nbytes() for x in states))
    assert sizes == {(3 * 56 * 4, 8 * 6 * 4 * 4, 3 * 56 * 4, 4 * 8 * 6 * 4)}
    torch.testing.assert_close(logits, next_logits(model, tokens), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_each_example_recipe_trains_every_parameter_of_a_hybrid(path):
    model = model_of(f"{RECURRENT_SIZES} --hybrid-layer-pattern MG-*G- --recipe {path}")
    loss, _ = model(microbatches(torch.randint(99, (17, 2)), 2)[0])
    loss.backward()
    trained = [x for x in parameters_of(model) if x.requires_grad]
    # LoRA's first factor has no gradient while its second is still zero.
    waiting = [x.spec.name for x in trained if ".adapter.down." in x.spec.name]
    assert len(trained) > len(waiting)
    assert [x.spec.name for x in trained if not x.main_grad.any()] == waiting


def test_a_recipe_s_block_may_call_a_branch_that_its_layer_lacks(tmp_path):
    code = """
        class Parallel(Block):
            def forward(self, x, context):
                return x + self.attention_branch(x, context) + self.mlp_branch(x, context)
        recipe = Recipe(block=Parallel)
    """
    theirs = model_of(f"{EVERY_KIND} {written(tmp_path, code)}")
    torch.testing.assert_close(
        next_logits(theirs, [1, 2]), next_logits(model_of(EVERY_KIND), [1, 2])
    )


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("Recipe(attention=Attention)", "layer 0 has no such attention"),
        ("Recipe(attention=GatedDeltaNet)", "layer 0 has no Gated DeltaNet"),
        ("Recipe(block=MLP)", "layer 0 has no MLP"),
        ("Recipe(block=usual_attention)", "layer 3 has no token mixer"),
        ("Recipe(attention=lambda layer: nn.Linear(32, 32))", "replaces every GatedDeltaNet"),
    ],
)
def test_a_recipe_that_mistakes_a_hybrid_s_layers_is_refused(code, message, tmp_path):
    with pytest.raises(UserError, match=message):
        settings = settings_of(f"{EVERY_KIND} {written(tmp_path, f'recipe = {code}')}")
        workload_of(settings, torch.device("cpu"))
