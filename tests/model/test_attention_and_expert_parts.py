"""Sinks, gates, latent experts, biases by part, and query groups that tensor ranks share."""

import msgspec
import pytest
import torch
import transformers
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.model_spec import architecture_of, differing_flags, model_spec
from megatron_lite.config.model import ModelSpec
from megatron_lite.inference import cache as kv_cache
from megatron_lite.inference.logits import hidden_states, logits_of, next_logits
from megatron_lite.interop.huggingface.configuration import to_config
from megatron_lite.messages import UserError
from megatron_lite.model.block import run_block
from megatron_lite.model.forward_pass import ForwardPass
from megatron_lite.planning.compute import flops_per_token
from megatron_lite.step.executor import forward_backward
from tests import strict
from tests.model.experts.helpers import EXPERT, LATENT, SHARDS, assert_same_curve, slowly
from tests.model.helpers import CLAMPED, GATED_SINKS, LATENT_EXPERTS, ONE_GROUP
from tests.model.recipes.helpers import (
    CONTEXT,
    EXAMPLES,
    FULL,
    PIPELINE,
    SEQUENCE,
    SHARDED,
    TENSOR,
    at,
)
from tests.models import TINY, initialised, microbatches, settings_of
from tests.ranks import FROM_SEED, train

GQA = "--group-query-attention --num-query-groups 2"
ROTARY = "--normalization RMSNorm --position-embedding-type rope"
LLAMA = f"{ROTARY} --swiglu --disable-bias-linear"
SIZES = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}


def perturbed(flags):
    """A model in which no gain is 1 and no bias is 0."""
    torch.manual_seed(0)
    model, optimizer = initialised(settings_of(flags))
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model, optimizer


def copies_of(module):
    return {name: p.detach().clone().requires_grad_() for name, p in module.named_parameters()}


def assert_same_gradients(module, copies):
    for name, parameter in module.named_parameters():
        expected = copies[name].grad
        assert (parameter.main_grad - expected).norm() <= 1e-4 * expected.norm() + 1e-7, name


def gpt_oss_tensors(ours):
    """Our weights under gpt-oss's names, as functions of them."""
    theirs = {
        "model.embed_tokens.weight": ours["word_embeddings.weight"][:100],
        "model.norm.weight": ours["final_norm.weight"],
        "lm_head.weight": ours["output_layer.weight"][:100],
    }
    for n in range(2):
        own = {name.removeprefix(f"blocks.{n}."): x for name, x in ours.items()}
        layer = {
            "input_layernorm.weight": own["attention_norm.weight"],
            "post_attention_layernorm.weight": own["mlp_norm.weight"],
            "self_attn.sinks": own["attention.sinks"],
            "mlp.experts.down_proj": own["mlp.experts.down.weight"].mT,
            "mlp.experts.down_proj_bias": own["mlp.experts.down.bias"],
        }
        for kind, suffix in (("weight", ""), ("bias", "_bias")):
            parts = own[f"attention.qkv.{kind}"].split([32, 16, 16])
            layer |= {f"self_attn.{x}_proj.{kind}": y for x, y in zip("qkv", parts, strict=True)}
            layer[f"self_attn.o_proj.{kind}"] = own[f"attention.output.{kind}"]
            layer[f"mlp.router.{kind}"] = own[f"mlp.router.{kind}"]
            up = own[f"mlp.experts.up.{kind}"].movedim(1, -1)
            layer[f"mlp.experts.gate_up_proj{suffix}"] = torch.stack(up.chunk(2, -1), -1).flatten(
                -2
            )
        theirs |= {f"model.layers.{n}.{name}": x for name, x in layer.items()}
    return theirs


def test_the_flags_of_gpt_oss_give_its_loss_and_gradients():
    model, optimizer = perturbed(
        f"""{ROTARY} {GQA} {CLAMPED} --quick-geglu-alpha 1.3 --enable-gpt-oss --num-experts 4
        --ffn-hidden-size 16 --softmax-type learnable --window-size 4,0 --window-attn-skip-freq 2
        --rotary-base 150000 --untie-embeddings-and-output-weights"""
    )
    config = transformers.GptOssConfig(
        **SIZES, vocab_size=100, num_hidden_layers=2, intermediate_size=16, num_local_experts=4,
        num_experts_per_tok=2, sliding_window=5, swiglu_limit=0.5, swiglu_alpha=1.3,
        attn_implementation="eager", experts_implementation="eager",
    )  # fmt: skip
    tokens = torch.randint(100, (17, 2))
    copies = copies_of(model)
    peer = transformers.GptOssForCausalLM(config)
    logits = torch.func.functional_call(peer, gpt_oss_tensors(copies), tokens[:-1].T, strict=False)
    expected = torch.nn.functional.cross_entropy(logits.logits.mT, tokens[1:].T)
    expected.backward()
    loss, _ = forward_backward(model, optimizer.store, microbatches(tokens, 2))
    assert loss.item() == pytest.approx(expected.item(), abs=1e-5)
    assert_same_gradients(model, copies)


def assert_same_part(flags, name, peer_of):
    """Block 0's part gives the values and gradients of `peer_of(its weights, x as [b, s, h])`."""
    model, optimizer = perturbed(flags)
    part = getattr(model.blocks["0"], name)
    copies = copies_of(part)
    x, grad = torch.randn(2, 16, 2, 32)
    expected = peer_of(copies, x.transpose(0, 1).contiguous()).transpose(0, 1)
    expected.backward(grad)

    [batch] = microbatches(torch.zeros(17, 2, dtype=torch.long), 2)
    optimizer.store.zero_gradients()
    y, _, _ = run_block(part, x.requires_grad_(), ForwardPass(model, batch).block_inputs(0, {}))
    y.backward(grad)
    optimizer.store.finish_gradients()
    assert torch.allclose(y, expected, atol=1e-4)
    assert_same_gradients(part, copies)


def test_gated_attention_is_that_of_qwen3_next():
    from transformers.models.qwen3_next import modeling_qwen3_next as qwen

    config = transformers.Qwen3NextConfig(
        **SIZES, attention_bias=True, rms_norm_eps=1e-5, attn_implementation="eager"
    )

    def peer(ours, x):
        theirs = {f"{x[0]}_norm.weight": ours[f"{x}_norm.weight"] for x in ("query", "key")}
        for kind in ("weight", "bias"):
            q, gate, k, v = ours[f"qkv.{kind}"].split([32, 32, 16, 16])
            by_head = torch.cat([q.unflatten(0, (4, 8)), gate.unflatten(0, (4, 8))], 1)
            parts = by_head.flatten(0, 1), k, v, ours[f"output.{kind}"]
            theirs |= {f"{x}_proj.{kind}": y for x, y in zip("qkvo", parts, strict=True)}
        rope = qwen.Qwen3NextRotaryEmbedding(config)(x, torch.arange(16)[None])
        mask = torch.full((16, 16), -torch.inf).triu(1)[None, None]
        attention = qwen.Qwen3NextAttention(config, 0)
        return torch.func.functional_call(attention, theirs, (x, rope, mask))[0]

    flags = f"""{LLAMA} {GQA} --attention-output-gate --attention-biases all --qk-layernorm
        --apply-layernorm-1p --rotary-percent 0.25"""
    assert_same_part(flags, "attention", peer)


def test_latent_experts_are_those_of_nemotron():
    from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHMoE

    config = transformers.NemotronHConfig(
        hidden_size=32, n_routed_experts=8, moe_intermediate_size=16, moe_latent_size=12,
        moe_shared_expert_intermediate_size=8, mlp_bias=True, num_experts_per_tok=3, n_group=2,
        topk_group=1, norm_topk_prob=False, experts_implementation="eager",
    )  # fmt: skip
    names = {
        "router": "gate", "latent_down": "fc1_latent_proj", "latent_up": "fc2_latent_proj",
        "shared.up": "shared_experts.up_proj", "shared.down": "shared_experts.down_proj",
    }  # fmt: skip

    def peer(ours, x):
        theirs = {}
        for name, tensor in ours.items():
            module, kind = name.rsplit(".", 1)
            theirs[f"{names[module]}.{kind}" if module in names else f"{module}_proj"] = tensor
        moe = NemotronHMoE(config)
        assert theirs.keys() == dict(moe.named_parameters()).keys()
        return torch.func.functional_call(moe, theirs, x)

    flags = """--squared-relu --num-experts 8 --moe-ffn-hidden-size 16 --moe-latent-size 12
        --moe-shared-expert-intermediate-size 8 --moe-disable-bias-linear --moe-router-topk 3
        --moe-router-score-function sigmoid --moe-router-no-normalization --moe-router-num-groups 2
        --moe-router-group-topk 1 --moe-router-group-score-topk 2"""
    assert_same_part(flags, "mlp", peer)


@pytest.mark.parametrize("attention", [GQA, LATENT])
def test_off_by_one_is_a_sink_of_zero(attention):
    learned, _ = perturbed(f"{attention} --softmax-type learnable")
    fixed, _ = initialised(settings_of(f"{attention} --softmax-type off-by-one"))
    fixed.load_state_dict(learned.state_dict(), strict=False)
    tokens = list(range(9))
    assert not torch.allclose(next_logits(learned, tokens), next_logits(fixed, tokens), atol=1e-3)
    for block in learned.blocks.values():
        block.attention.sinks.data.zero_()
    assert torch.equal(next_logits(learned, tokens), next_logits(fixed, tokens))


@pytest.mark.parametrize(
    "flags",
    [f"{GQA} {GATED_SINKS} {CLAMPED} {LATENT_EXPERTS}", f"{LATENT} --softmax-type learnable"],
)
def test_the_cache_gives_the_logits_of_the_whole_text(flags, monkeypatch):
    monkeypatch.setattr(kv_cache, "QUERIES_AT_ONCE", 4)
    model, _ = perturbed(f"{flags} --window-size 4,0 --window-attn-skip-freq 2")
    text = torch.randint(100, (16,))
    with torch.no_grad():
        whole = logits_of(model, hidden_states(model, text.unsqueeze(1))[:, 0])
    cache = kv_cache.KeyValueCache()
    for part in text.split([7, 1, 1, 6, 1]):
        logits = next_logits(model, part.tolist(), cache)
        assert torch.allclose(logits, whole[cache.length - 1], atol=1e-4)


DROPPED = "--reset-attention-mask --attention-dropout 0.2 --window-size 9,0"
MUON = "--optimizer muon --muon-fp32-matmul-prec high"
FOUR = "--tensor-model-parallel-size 4"


@pytest.mark.parametrize(
    ("model", "ranks", "flags"),
    [
        (f"{ONE_GROUP} {GATED_SINKS} --qk-layernorm {DROPPED}", 4, f"{TENSOR} {CONTEXT} {FULL}"),
        (
            f"{GQA} {LATENT_EXPERTS} {CLAMPED} {MUON} {ROTARY} --qk-norm-across-heads",
            4,
            f"{FOUR} --sequence-parallel {EXPERT} 2 {SHARDS} 2",
        ),
        slowly(f"{LATENT} --softmax-type learnable", 4, f"{CONTEXT} {PIPELINE} {SHARDED}"),
        slowly(f"{ONE_GROUP} {GATED_SINKS} {MUON}", 4, f"{SEQUENCE} --use-megatron-fsdp"),
        slowly(f"{GQA} {GATED_SINKS} --recipe {EXAMPLES}/value_embeddings.py", 2, SEQUENCE),
        slowly(f"{ONE_GROUP} {GATED_SINKS} --recipe {EXAMPLES}/unet_skips.py", 2, TENSOR),
    ],
)
def test_every_layout_goes_on_with_one_curve(model, ranks, flags, tmp_path):
    short = f"""{FROM_SEED} {model} --num-layers 2 --global-batch-size 4 --train-iters 3
        --eval-iters 1 --init-method-std 0.1"""
    alone = train(short).succeeded()
    saving = f"{short} {at(tmp_path)} --exit-interval 2"
    spread = train(f"{saving} {flags}", ranks, before=strict.install).succeeded()
    strict.assert_keeps_order(spread)
    resumed = train(saving).succeeded()
    resumed.stdout = spread.stdout + resumed.stdout
    assert_same_curve(resumed, alone)
    assert resumed.evaluations == pytest.approx(alone.evaluations, abs=2e-5)


@pytest.mark.slow
def test_compiled_they_give_the_same_curve():
    flags = f"""{TINY} {ONE_GROUP} {GATED_SINKS} {CLAMPED} {LATENT_EXPERTS} {SEQUENCE} {CONTEXT}
        --init-method-std 0.1 --attention-dropout 0.1 --qk-clip --qk-clip-threshold 0.5"""
    run = train(flags, 4, compiled=True)
    assert_same_curve(run, train(flags, 4), ["lm loss", "max_attention_logit"], tolerance=1e-4)
    assert run.stayed_compiled


def test_latent_experts_learn_from_projections_of_zero():
    model, optimizer = initialised(settings_of(f"{LATENT_EXPERTS} --zero-init-projections"))
    forward_backward(model, optimizer.store, microbatches(torch.randint(100, (17, 2)), 2))
    weight = model.blocks["0"].mlp.latent_up.weight
    assert not weight.any() and weight.main_grad.any()


def test_the_planner_counts_the_parts():
    def flops(flags):
        return flops_per_token(settings_of(flags).architecture, 16) // (2 * 3 * 2)

    assert flops(GATED_SINKS) - flops("") == 32 * 32
    experts = "--num-experts 4 --moe-ffn-hidden-size 16 --disable-bias-linear"
    saved_in_experts = 2 * 2 * 16 * (32 - 8)
    assert flops(f"{experts} --moe-latent-size 8") - flops(experts) == 2 * 32 * 8 - saved_in_experts


SIGMOID = {"num_experts": 8, "moe_router_score_function": "sigmoid"}
GROUPS = {"moe_router_num_groups": 2, "moe_router_group_topk": 1}
CHOICES = [
    [{}, {"swiglu": True}, {"quick_geglu": True}],
    [{}, {"activation_func_clamp_value": 7}, {"glu_linear_offset": -1, "quick_geglu_alpha": 2}],
    [{}, {"add_bias_linear": False}, {"add_bias_linear": False, "add_qkv_bias": True}],
    [{"attention_biases": kind} for kind in (None, "none", "qkv", "all")],
    [{"softmax_type": kind} for kind in ("vanilla", "off-by-one", "learnable")],
    [{}, {"attention_output_gate": True}, {"multi_latent_attention": True}],
    [{}, {"num_experts": 4}, SIGMOID, SIGMOID | GROUPS],
    [{}, {"moe_latent_size": 8}],
    [{}, {"routed_linear_biases": False}, {"moe_router_normalization": False}],
    [{"moe_router_group_score_topk": count} for count in (0, 2, 3, 5)],
]


@settings(max_examples=200)
@given(st.tuples(*map(st.sampled_from, CHOICES)))
def test_the_parts_survive_flags_and_json(choices):
    values = {"num_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "vocabulary": 50}
    for choice in choices:
        values |= choice
    try:
        flags = Architecture(**values, max_position_embeddings=8)
    except UserError:
        assume(False)
    spec = model_spec(flags)
    assert model_spec(architecture_of(spec)) == spec
    assert Architecture(**vars(flags)) == flags
    assert differing_flags(flags, architecture_of(spec)) == []
    assert msgspec.json.decode(msgspec.json.encode(spec), type=ModelSpec) == spec


@pytest.mark.parametrize(
    "flags",
    [
        "--softmax-type off-by-one",
        "--attention-output-gate",
        "--activation-func-clamp-value 7",
        "--glu-linear-offset 1",
        "--moe-latent-size 8 --num-experts 4",
    ],
)
def test_a_part_is_not_exported_to_a_class_that_lacks_it(flags):
    with pytest.raises(UserError, match=flags.split()[0]):
        to_config(settings_of(f"{LLAMA} {flags}").architecture)


@pytest.mark.parametrize(
    ("flags", "ranks", "words"),
    [
        (f"{LATENT} --attention-output-gate", 1, "does not go with --attention-output-gate"),
        ("--swiglu --activation-func-clamp-value 0", 1, "must be above 0"),
        (f"{ONE_GROUP} --kv-channels 6 {FOUR}", 4, "--kv-channels"),
        (f"{GQA} --num-attention-heads 6 --kv-channels 6 {FOUR[:-1]}3", 3, "multiple or a divisor"),
        (f"{LATENT_EXPERTS} --moe-latent-size 7 {SEQUENCE}", 2, "--moe-latent-size 7"),
        (f"{LATENT_EXPERTS} --moe-use-upcycling --dry-run", 1, "with --moe-latent-size"),
    ],
)
def test_what_cannot_work_is_refused(flags, ranks, words):
    with pytest.raises(UserError, match=words):
        settings_of(flags, ranks)


def test_flags_with_nothing_to_tune_are_reported():
    flags = "--glu-linear-offset 1 --qk-clip-alpha 0.1 --enable-gpt-oss --rope-type rope"
    assert not settings_of(f"{ROTARY} {flags}").architecture.is_yarn
    notices = train(f"{TINY} {ROTARY} {flags} --dry-run").succeeded().stdout.splitlines()
    for flag in ("--glu-linear-offset", "--qk-clip-alpha", "--enable-gpt-oss"):
        assert any("no effect" in notice and flag in notice for notice in notices), flag
