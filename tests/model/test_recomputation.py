"""Selective recomputation saves memory, changes no result, and is followed by the planner."""

import gc

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_lite.api import MLP, Recipe
from megatron_lite.kernels.recomputation import dropping_results, recomputed_with_result
from megatron_lite.model import forward_pass, mlp, moe, norm
from megatron_lite.model.block import run_block
from megatron_lite.model.forward_pass import ForwardPass
from megatron_lite.training.settings import read_settings
from megatron_lite.training.settings.workload import workload_of
from tests.arguments.conftest import notices  # noqa: F401
from tests.model.experts.helpers import (
    CONTEXT,
    EXPERT,
    LATENT,
    PIPELINE,
    SEQUENCE,
    assert_same_curve,
    slow,
    slowly,
)
from tests.models import TINY, initialised, microbatches, settings_of
from tests.ranks import train

DENSE = "--swiglu --ffn-hidden-size 64 --normalization RMSNorm --position-embedding-type rope"
MOE = f"""{DENSE} --num-experts 4 --moe-shared-expert-intermediate-size 48 --moe-z-loss-coeff 0.01
    --moe-router-load-balancing-type global_aux_loss --moe-aux-loss-coeff 0.1"""
DROPOUT = "--hidden-dropout 0.1 --attention-dropout 0.1"
SELECTIVE = "--recompute-granularity selective --recompute-modules"
MODELS = {
    "layernorm": DENSE,
    "mlp": DENSE,
    "moe": MOE,
    "moe_act": MOE,
    "shared_experts": MOE,
    "mla_up_proj": f"{DENSE} {LATENT} --q-lora-rank 8 --qk-layernorm",
}
EVERYTHING = f"{MOE} {LATENT} {DROPOUT} --moe-layer-freq 2 --mtp-num-layers 1"


def one_pass(settings):
    """The gradients and metrics of a microbatch, and the bytes that the first block keeps."""
    model, optimizer = initialised(settings)
    tokens = torch.randint(100, (17, 2), generator=torch.Generator().manual_seed(0))
    (batch,) = microbatches(tokens, 2)
    optimizer.store.zero_gradients()
    loss, metrics = model(batch)
    terms = [metric.value * metric.loss_weight for metric in metrics if metric.loss_weight]
    sum(terms, loss).backward()
    optimizer.store.finish_gradients()
    results = {name: weight.main_grad.clone() for name, weight in model.named_parameters()}
    results["metrics"] = {f"{n} {metric.name}": metric.value for n, metric in enumerate(metrics)}

    forward = ForwardPass(model, batch)
    x = forward.embed(batch.tokens)
    with torch.profiler.profile(profile_memory=True) as profile:
        y = forward.run_blocks(range(1), x)
    kept = sum(event.self_cpu_memory_usage for event in profile.key_averages())
    return results, kept + x.nbytes - y.nbytes


def estimate(settings, device="cpu"):
    return workload_of(settings, torch.device(device)).block_costs[0].saved_bytes


@pytest.mark.parametrize("name", MODELS)
def test_a_recomputed_part_keeps_less_and_changes_nothing(name):
    usual = settings_of(f"{MODELS[name]} {DROPOUT} --no-compile")
    recomputing = settings_of(f"{MODELS[name]} {DROPOUT} --no-compile {SELECTIVE} {name}")
    expected, usually_kept = one_pass(usual)
    results, kept = one_pass(recomputing)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    assert usually_kept - kept >= 2 * 16 * 2 * 32 * 4  # two tensors like the block's input
    assert estimate(usual) - estimate(recomputing) == pytest.approx(usually_kept - kept, rel=0.1)


@pytest.mark.parametrize("name", MODELS)
def test_a_compiled_block_on_a_gpu_is_estimated_to_keep_less(name):
    flags = f"{MODELS[name]} --bf16"
    usual = estimate(settings_of(flags), "cuda")
    assert estimate(settings_of(f"{flags} {SELECTIVE} {name}"), "cuda") < usual


@slow
@pytest.mark.parametrize(
    ("name", "besides"), [*((name, "core_attn") for name in MODELS), ("mlp", "layernorm")]
)
def test_a_compiled_block_keeps_less_too(name, besides, monkeypatch):
    flags = f"{MODELS[name]} {DROPOUT} --num-layers 1"
    expected, _ = one_pass(settings_of(flags))
    # This backend chooses what to save as the real one does, and generates no code.
    compiled = torch.compile(run_block, fullgraph=True, backend="aot_eager_decomp_partition")
    monkeypatch.setattr(forward_pass, "run_compiled_block", compiled)
    for module in (norm, mlp, moe):  # as on a GPU, nothing is recomputed unasked
        monkeypatch.setattr(module, "recomputed_on_cpu", lambda function, x: function(x))
    torch.compiler.reset()
    usual = settings_of(f"{flags} {SELECTIVE} {besides}")
    recomputing = settings_of(f"{flags} {SELECTIVE} {besides} {name}")
    _, usually_kept = one_pass(usual)
    results, kept = one_pass(recomputing)
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-6)
    assert usually_kept - kept >= 2 * 16 * 2 * 32 * 4
    # The compiler may recompute more than it is asked to, which the estimate does not count on.
    assert 0.7 < (estimate(usual) - estimate(recomputing)) / (usually_kept - kept) < 1.05


@slow
def test_compiled_ranks_that_recompute_give_the_curve_of_one_eager_process():
    flags = f"""{TINY} {MOE} {LATENT} {DROPOUT} --global-batch-size 4 --num-layers 1
        --moe-router-load-balancing-type seq_aux_loss --moe-router-force-load-balancing"""
    run = train(f"{flags} {EXPERT} 2 {SELECTIVE} layernorm moe mla_up_proj", 2, compiled=True)
    assert_same_curve(run, train(flags), ("lm loss", "seq_load_balancing_loss", "z_loss"))
    assert run.stayed_compiled


def test_the_attention_kernel_does_not_run_again():
    class Counting(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            self.calls += str(operator).endswith("attention.default")
            return operator(*args, **(kwargs or {}))

    model, optimizer = initialised(settings_of(f"{MODELS['mla_up_proj']} {SELECTIVE} mla_up_proj"))
    (batch,) = microbatches(torch.randint(100, (17, 2)), 2)
    optimizer.store.zero_gradients()
    with Counting() as counting:
        model(batch)[0].backward()
    assert counting.calls == len(model.blocks)


class NoisyMLP(nn.Module):
    """A recipe's part that uses all that a second run could spoil."""

    def __init__(self, layer):
        super().__init__()
        self.mlp = MLP(layer)

    def forward(self, x, context):
        y = context.dropout(self.mlp(context.dropout(x)), 0.5) * torch.rand_like(x)
        context.add_loss("size", y.square(), 0.5)
        return y


def test_a_recipes_part_draws_and_reports_once():
    words = f"{TINY} {DROPOUT} --no-compile".split()
    recipe = Recipe(mlp=NoisyMLP)
    expected, usually_kept = one_pass(read_settings(words, 1, recipe))
    selective = f"{SELECTIVE} mlp layernorm".split()
    results, kept = one_pass(read_settings([*words, *selective], 1, recipe))
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    assert len(results["metrics"]) == 2 and kept < usually_kept


@pytest.mark.parametrize("changes_in_place", [False, True])
def test_a_dropped_result_comes_back_as_the_view_that_was_saved(changes_in_place):
    def gradient(call):
        x = torch.arange(12.0).view(3, 4).requires_grad_()
        with dropping_results(True):
            y = call(torch.sin, x)
            if changes_in_place:
                y += 1
            loss = y.T[1:].square().sum() + (y * x).sum()
        return torch.autograd.grad(loss, x)[0]

    assert torch.equal(gradient(recomputed_with_result), gradient(lambda function, x: function(x)))


def test_a_pass_that_is_abandoned_frees_its_tensors_without_the_garbage_collector():
    model, _ = initialised(settings_of(f"{EVERYTHING} {SELECTIVE} layernorm mlp moe mla_up_proj"))
    (batch,) = microbatches(torch.randint(100, (17, 2)), 2)
    model(batch)
    gc.disable()
    try:
        with torch.profiler.profile(profile_memory=True) as profile:
            model(batch)
    finally:
        gc.enable()
    assert sum(event.self_cpu_memory_usage for event in profile.key_averages()) == 0


@pytest.mark.parametrize(
    ("layout", "ranks", "names"),
    [
        (f"{EXPERT} 2 --use-torch-fsdp2", 2, "layernorm mlp moe mla_up_proj"),
        slowly(SEQUENCE, 2, "layernorm mlp moe_act shared_experts mla_up_proj"),
        slowly(CONTEXT, 2, "layernorm moe mla_up_proj"),
        slowly(f"{PIPELINE} --pipeline-schedule zero-bubble", 2, "layernorm mlp moe_act"),
    ],
)
def test_a_layout_gives_the_curve_of_one_process_without_recomputation(layout, ranks, names):
    flags = (
        f"{TINY} {EVERYTHING} --global-batch-size 4 --moe-router-load-balancing-type seq_aux_loss"
    )
    run = train(f"{flags} {layout} {SELECTIVE} {names}", ranks)
    assert_same_curve(run, train(flags), ("lm loss", "seq_load_balancing_loss", "z_loss"))


def test_moe_layer_recompute_is_another_spelling():
    settings = settings_of(f"{MOE} --moe-layer-recompute --recompute-modules layernorm")
    assert settings.model == settings_of(f"{MOE} {SELECTIVE} layernorm moe").model


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (f"{SELECTIVE} core_attn mlp moe mhc", "the model has no such part: moe mhc"),
        ("--recompute-modules mlp", "without --recompute-granularity selective"),
    ],
)
def test_a_name_that_saves_nothing_is_reported(flags, expected, notices):  # noqa: F811
    settings_of(flags)
    (notice,) = notices
    assert expected in notice
