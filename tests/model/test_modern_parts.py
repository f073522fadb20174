"""Windows, activations, further norms, the cap and the z-loss. `tests/interop` holds those that
transformers has too against it."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.inference.cache import KeyValueCache
from megatron_lite.inference.logits import next_logits
from megatron_lite.kernels import plain
from megatron_lite.messages import UserError
from megatron_lite.model.objective import LOGIT_Z_LOSS
from megatron_lite.planning.compute import flops_per_token
from megatron_lite.step.executor import forward_backward
from tests import strict
from tests.checkpoint.helpers import at, read
from tests.model.experts.helpers import EXPERT, LATENT, assert_same_curve, slowly
from tests.model.helpers import MODERN
from tests.model.recipes.helpers import (
    CONTEXT,
    EXAMPLES,
    FULL,
    PIPELINE,
    SEQUENCE,
    SHARDED,
    TENSOR,
    written,
)
from tests.models import TINY, initialised, microbatches, settings_of
from tests.ranks import FROM_SEED, train


def plain_losses(weights, tokens):
    """`MODERN`, written out."""

    def norm(x, name):
        return F.rms_norm(x, [32], weights[f"{name}.weight"], 1e-5)

    def rotate(x):
        angles = torch.arange(len(x)).view(-1, 1, 1, 1) * 10000 ** -(torch.arange(4) / 4)
        turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones(()), angles)
        return torch.cat([turned.real, turned.imag], -1)

    table = weights["word_embeddings.weight"][:100]
    x = norm(table[tokens[:-1]], "embedding_norm")
    for layer, (window, rotates) in enumerate([(5, True), (0, True), (5, False), (0, True)]):
        name = f"blocks.{layer}."
        qkv = norm(x, f"{name}attention_norm") @ weights[f"{name}attention.qkv.weight"].T
        q, k, v = qkv.unflatten(-1, (3, 4, 8)).unbind(2)
        q, k = (rotate(q), rotate(k)) if rotates else (q, k)
        y = plain.attend(q, k, v, window=window).flatten(2)
        x = x + norm(y @ weights[f"{name}attention.output.weight"].T, f"{name}attention_post_norm")
        y = F.relu(norm(x, f"{name}mlp_norm") @ weights[f"{name}mlp.up.weight"].T) ** 2
        x = x + norm(y @ weights[f"{name}mlp.down.weight"].T, f"{name}mlp_post_norm")
    logits = 2 * torch.tanh(norm(x, "final_norm") @ table.T / 2)
    loss = F.cross_entropy(logits.flatten(0, 1), tokens[1:].flatten())
    return loss, logits.logsumexp(-1).square().mean(), logits


def test_loss_gradients_and_generation_are_those_of_the_plain_model():
    model, optimizer = initialised(settings_of(MODERN))
    tokens = torch.randint(100, (17, 2), generator=torch.Generator().manual_seed(0))
    weights = {name: p.detach().clone().requires_grad_() for name, p in model.named_parameters()}
    expected, z_loss, logits = plain_losses(weights, tokens)
    (expected + 0.05 * z_loss).backward()
    loss, [metric] = forward_backward(model, optimizer.store, microbatches(tokens, 2))
    assert loss.item() == pytest.approx(expected.item(), abs=1e-5)
    assert (metric.name, metric.value.item()) == (LOGIT_Z_LOSS, pytest.approx(z_loss.item()))
    for name, p in model.named_parameters():
        assert (p.main_grad - weights[name].grad).norm() <= 1e-4 * p.main_grad.norm(), name
    text = tokens[:-1, 0].tolist()
    for prompt in (2, 9):  # shorter than the window, and longer
        cache, parts = KeyValueCache(), [text[:prompt], *([token] for token in text[prompt:])]
        rows = torch.stack([next_logits(model, part, cache)[:100] for part in parts])
        assert torch.allclose(rows, logits[prompt - 1 :, 0], atol=1e-4)


def test_latent_attention_keeps_its_window_in_generation():
    model, _ = initialised(settings_of(f"{LATENT} --window-size 2 0 --init-method-std 0.3"))
    tokens, cache = list(range(10)), KeyValueCache()
    next_logits(model, tokens[:-1], cache)
    whole = next_logits(model, tokens)
    assert torch.allclose(next_logits(model, tokens[-1:], cache), whole, atol=1e-5)
    assert torch.allclose(next_logits(model, [50] * 5 + tokens[5:]), whole, atol=1e-6)
    assert not torch.allclose(next_logits(model, [50] * 6 + tokens[6:]), whole, atol=1e-3)


@pytest.mark.parametrize(
    ("model", "ranks", "flags"),
    [
        slowly("--qk-norm-across-heads", 8, f"{SEQUENCE} {PIPELINE} {SHARDED}"),
        (
            "--qk-norm-across-heads --reset-attention-mask --attention-dropout 0.2 "
            "--mtp-num-layers 1 --scale-embeddings --softmax-scale 0.5",
            4,
            f"{TENSOR} {CONTEXT} {FULL}",
        ),
        slowly("--num-experts 4 --moe-z-loss-coeff 0.01", 4, f"{SEQUENCE} {EXPERT} 2"),
        slowly("", 4, "--tensor-model-parallel-size 4"),  # a shard of nothing but padding
        slowly(f"--recipe {EXAMPLES}/geglu.py", 2, SEQUENCE),
    ],
)
def test_every_layout_gives_one_curve(model, ranks, flags):
    short = f"{FROM_SEED} {MODERN} {model} --train-iters 3 --eval-iters 1 --init-method-std 0.05"
    alone, spread = train(short), train(f"{short} {flags}", ranks, before=strict.install)
    assert_same_curve(spread, alone, ["lm loss"])
    assert_same_curve(spread, alone, ["logit_z_loss"], tolerance=1e-4)
    assert spread.evaluations == pytest.approx(alone.evaluations, abs=2e-5)
    strict.assert_keeps_order(spread)


@pytest.mark.slow
def test_compiled_it_gives_the_same_curve():
    flags = f"{TINY} {MODERN} --qk-norm-across-heads --init-method-std 0.05 {TENSOR}"
    run = train(flags, 2, compiled=True)
    assert_same_curve(run, train(flags, 2), tolerance=1e-4)
    assert run.stayed_compiled


def test_with_projections_at_zero_all_tokens_start_equally_likely_and_all_weights_learn():
    flags = "--zero-init-projections --untie-embeddings-and-output-weights --num-experts 2"
    model, optimizer = initialised(settings_of(f"{flags} --moe-layer-freq 2 --optimizer muon"))
    zeros = {name for name, p in model.named_parameters() if p.dim() > 1 and not p.any()}
    assert {name.split(".")[-2] for name in zeros if "bias" not in name} == {
        "output", "down", "output_layer"
    }  # fmt: skip
    batch, losses = microbatches(torch.randint(100, (17, 2)), 2), []
    for _ in range(3):
        losses.append(forward_backward(model, optimizer.store, batch)[0].item())
        optimizer.step(0.01, 0)
    assert losses[0] == pytest.approx(torch.tensor(100.0).log().item()) and losses[2] < losses[0]
    assert all(model.get_parameter(name).any() for name in zeros)


def test_a_checkpoint_holds_its_window_and_a_new_run_may_stretch_it(tmp_path):
    flags = f"{TINY} {MODERN} --exit-interval 2 --window-rotary-base 10000"
    train(f"{flags} {at(tmp_path / 'short')}").succeeded()
    train(f"{flags} {at(tmp_path / 'short')} --window-size 5,0").refused("--window-size 4 0")
    flags += " --position-embedding-type yarn --rotary-scaling-factor 4"
    train(f"{flags} {at(tmp_path / 'short')}").refused("--rotary-scaling-factor 4")
    flags += " --seq-length 64 --finetune"
    train(f"{flags} --load {tmp_path}/short --save {tmp_path}/long").succeeded()
    assert read(tmp_path / "long", 2).spec.layers[1].mixer.rope.yarn.original_context == 16


def test_a_recipes_block_may_not_leave_out_the_norms_after(tmp_path):
    code = """
        class Parallel(Block):
            def forward(self, x, context):
                return x + self.attention(self.attention_norm(x), context) + self.mlp(x)
        recipe = Recipe(block=Parallel)
    """
    train(f"{TINY} {written(tmp_path, code)} --norm-placement after").refused("post_norm.weight")


def architecture(layers=6, **flags):
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "vocabulary": 9}
    return Architecture(num_layers=layers, position_embedding_type="rope", **sizes, **flags)


@pytest.mark.parametrize("words", [["7,0"], ["(7,", "0)"], ["[7, 0]"], ["7", "0"], ["7"], ["7,-1"]])
def test_a_window_as_people_type_it(words):
    assert architecture(window_size=words).window_of(0) == 8


@given(st.integers(1, 9), st.integers(0, 10), st.integers(0, 10))
def test_every_nth_layer_counts_from_one_and_has_one_spelling(layers, full, unrotated):
    model = architecture(
        layers,
        window_size=["7,0"],
        window_attn_skip_freq=[str(full)],
        no_rope_freq=[str(unrotated)],
    )
    for layer in range(layers):
        assert model.window_of(layer) == (0 if full and (layer + 1) % full == 0 else 8)
        rotates = model.is_rotary and not model.skips_rotation(layer)
        assert rotates != bool(unrotated and (layer + 1) % unrotated == 0)
    assert Architecture(**vars(model)) == model


def test_a_window_counts_for_less_arithmetic():
    models = architecture(), architecture(window_size=["9"], window_attn_skip_freq=["2"])
    full, mixed = (flops_per_token(model, 1000) for model in models)
    assert full - mixed == pytest.approx(3 * 3 * 4 * 8 * (500 - 10), abs=3)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--window-size 4,4", "no later ones"),
        ("--window-size wide", "4095,0"),
        ("--window-size 4,0 --window-attn-skip-freq [1,0,1]", "--num-layers 2"),
        ("--swiglu --squared-relu", "exclude each other"),
        ("--qk-norm-across-heads", "RMSNorm"),
        ("--zero-init-projections --norm-placement after", "keep one"),
        ("--position-embedding-type yarn --rotary-scaling-factor 2 --use-rope-scaling", "one way"),
        ("--position-embedding-type yarn --rope-type rope", "keep one"),
        (f"{LATENT} --no-rope-freq 2", "does not go with --no-rope-freq"),
    ],
)
def test_what_cannot_work_is_refused(flags, words):
    with pytest.raises(UserError, match=words):
        settings_of(flags)


def test_flags_with_nothing_to_tune_are_reported():
    flags = "--window-attn-skip-freq 2 --no-rope-freq 2 --yarn-beta-fast 4 --dry-run"
    printed = train(f"{TINY} {flags}").succeeded().stdout
    assert all(f": {flag}" in printed for flag in flags.split()[:-1:2])
    printed = train(f"{TINY} --position-embedding-type yarn --dry-run").succeeded().stdout
    assert "--rotary-scaling-factor above 1: --position-embedding-type" in printed
