"""QK-Clip: which weights it scales and by how much, on every layout and across a resume."""

import pytest
import torch

from megatron_lite.model.context import LARGEST_LOGITS
from megatron_lite.step.executor import forward_backward
from megatron_lite.training.qk_clip import LOGGED_NAME, QkClipper
from tests import strict
from tests.checkpoint.helpers import SMALL, assert_same_state, at, read
from tests.model.experts.helpers import LATENT, assert_same_curve, slowly
from tests.model.helpers import GATED_SINKS, ONE_GROUP
from tests.model.recipes.helpers import CONTEXT, FULL, PIPELINE, SHARDED, TENSOR, written
from tests.models import TINY, initialised, microbatches, settings_of
from tests.ranks import train

CLIP = "--init-method-std 0.2 --qk-clip --qk-clip-alpha 0.3 --qk-clip-threshold"
GQA = "--group-query-attention --num-query-groups 2"
COMPARING_REPLICAS = "--check-weight-hash-across-dp-replicas-interval 1"
FINITE = torch.tensor(1.0)


def one_layer(flags):
    """Its model, its store, and a function that runs two microbatches and gives their metrics."""
    model, optimizer = initialised(settings_of(f"--num-layers 1 --disable-bias-linear {flags}"))
    tokens = torch.randint(100, (17, 4), generator=torch.Generator().manual_seed(0))
    batch = microbatches(tokens, 2)
    return model, optimizer.store, lambda: forward_backward(model, optimizer.store, batch).metrics


def largest(metrics):
    return torch.stack([x.value for x in metrics if x.name == LARGEST_LOGITS]).amax(0)


@pytest.mark.parametrize(
    ("flags", "groups"),
    [("", 4), (f"{GQA} {GATED_SINKS}", 2), (LATENT, 4), (f"{LATENT} --q-lora-rank 8", 4)],
)
def test_only_the_heads_above_the_threshold_come_down_to_it(flags, groups):
    before = largest(one_layer(f"{flags} {CLIP} 1")[2]())
    by_group = before.view(groups, -1).amax(1)
    threshold = by_group.mean().item()
    model, store, run = one_layer(f"{flags} {CLIP} {threshold}")
    [logged] = QkClipper(model, store).clip(run(), FINITE)
    assert (logged.name, logged.value) == (LOGGED_NAME, before.max())
    factors = (threshold / by_group).clamp(max=1).repeat_interleave(4 // groups)
    assert torch.allclose(largest(run()), before * factors, rtol=1e-4)


def test_queries_take_the_power_alpha_and_an_overflow_changes_nothing():
    model, store, run = one_layer(f"{ONE_GROUP} {GATED_SINKS} {CLIP} 1")
    weight = model.blocks["0"].attention.qkv.weight
    old = weight.detach().clone()
    metrics = run()
    QkClipper(model, store).clip(metrics, torch.tensor(torch.inf))
    assert torch.equal(weight, old)
    QkClipper(model, store).clip(metrics, FINITE)
    factor = 1 / largest(metrics).max().item()
    rows = [factor**0.3] * 32 + [1] * 32 + [factor**0.7] * 8 + [1] * 8
    assert factor < 1 and torch.allclose(weight, old * torch.tensor(rows).unsqueeze(1))


@pytest.mark.parametrize("flags", ["--log-max-attention-logit", f"{CLIP} 0.01 --freeze *qkv*"])
def test_logging_alone_and_frozen_weights_change_nothing(flags):
    model, store, run = one_layer(flags)
    before = largest(run())
    QkClipper(model, store).clip(run(), FINITE)
    assert torch.equal(largest(run()), before)


@pytest.mark.parametrize(
    ("model", "ranks", "flags"),
    [
        (f"{ONE_GROUP} --reset-attention-mask", 4, f"{TENSOR} {CONTEXT} {SHARDED}"),
        (GQA, 2, f"{SHARDED} {COMPARING_REPLICAS}"),  # a guard that gathers the new weights
        slowly(GQA, 2, f"--use-megatron-fsdp {COMPARING_REPLICAS}"),
        slowly(f"{LATENT} --mtp-num-layers 1", 4, f"{PIPELINE} {SHARDED} {FULL}"),
        slowly(f"{GQA} --optimizer muon --muon-fp32-matmul-prec high", 2, "--use-megatron-fsdp"),
    ],
)
def test_every_layout_gives_one_curve(model, ranks, flags):
    short = f"""{SMALL} --position-embedding-type rope {model} {CLIP} 2 --train-iters 3
        --eval-iters 1 --eval-interval 2"""
    alone = train(short)
    spread = train(f"{short} {flags}", ranks, before=strict.install)
    assert_same_curve(spread, alone, ["lm loss", LOGGED_NAME], tolerance=1e-4)
    assert spread.evaluations == pytest.approx(alone.evaluations, abs=2e-5)
    logits = alone.figures(LOGGED_NAME)
    assert logits[3] < logits[1] / 1.5
    strict.assert_keeps_order(spread)


@pytest.mark.parametrize("sharding", [SHARDED, slowly("--use-megatron-fsdp")])
def test_a_sharded_run_in_bf16_resumes_exactly_and_inherits_the_flags(sharding, tmp_path):
    flags = f"{SMALL} --train-iters 3 --bf16 {sharding}"
    train(f"{flags} {CLIP} 2 {at(tmp_path / 'whole')}", 2).succeeded()
    train(f"{flags} {CLIP} 2 {at(tmp_path / 'cut')} --exit-interval 1", 2).succeeded()
    train(f"{flags} {at(tmp_path / 'cut')}", 2).succeeded()
    assert_same_state(read(tmp_path / "whole", 3), read(tmp_path / "cut", 3))


def test_a_recipes_own_attention_is_logged_and_not_clipped(tmp_path):
    code = """
        class Bare(nn.Module):
            def forward(self, x, context):
                heads = x.unflatten(-1, (2, -1))
                return context.attend(heads, heads, heads).flatten(2)
        recipe = Recipe(attention=lambda layer: Bare())
    """
    flags = f"{TINY} --train-iters 1 {written(tmp_path, code)}"
    assert train(f"{flags} --log-max-attention-logit").succeeded().figures(LOGGED_NAME)[1] > 0
    train(f"{flags} --qk-clip").refused("--qk-clip", "layer 0")
