"""--moe-router-force-load-balancing: noise for logits, with a straight-through gradient."""

import pytest
import torch

from megatron_lite.kernels.dropout import fold, normal
from megatron_lite.model.context import TOKENS_CHOSEN, ForwardContext
from megatron_lite.model.forward_pass import ForwardPass
from tests.model.experts.helpers import CONTEXT, EXPERT, FULL, SEQUENCE, assert_same_curve, slowly
from tests.models import TINY, initialised, microbatches, settings_of
from tests.ranks import train

FORCED = "--num-experts 8 --moe-router-force-load-balancing --moe-aux-loss-coeff 0.01"


def test_the_noise_is_standard_normal_and_favours_no_expert():
    noise = normal(fold(torch.arange(20_000, dtype=torch.int32), 7), 64)
    assert (float(noise.mean()), float(noise.std())) == pytest.approx((0, 1), abs=0.005)
    assert float((noise.T.corrcoef() - torch.eye(64)).abs().max()) < 0.04
    loads = noise.topk(4).indices.flatten().bincount() / (20_000 * 4 / 64)
    assert 0.88 < loads.min() < loads.max() < 1.12


@pytest.mark.parametrize("has_keys", [True, False], ids=["training", "evaluation"])
def test_a_lopsided_router_is_balanced_and_still_gets_its_gradient(has_keys):
    model, _ = initialised(settings_of(f"{FORCED} --seq-length 512"))
    router = model.blocks["0"].mlp.router
    router.bias.data[0] = 100
    (batch,) = microbatches(torch.randint(100, (513, 2), generator=torch.manual_seed(0)), 2)
    inputs = ForwardPass(model, batch).block_inputs(0, {})
    if not has_keys:
        inputs = inputs._replace(token_keys=None)
    context = ForwardContext(inputs)
    x = torch.randn(512, 2, 32, requires_grad=True)
    routes = router(x, context)
    (loads,) = [metric.value for metric in context.metrics if metric.name == TOKENS_CHOSEN]
    assert 200 < loads.min() < loads.max() < 312  # of 256 each

    noise = ForwardContext(inputs).normal_noise(8).flatten(0, 1).requires_grad_()
    weights = noise.topk(2).values.softmax(1)
    torch.testing.assert_close(routes.weights, weights)
    (logits_gradient,) = torch.autograd.grad(weights[:, 0].sum(), noise)
    (gradient,) = torch.autograd.grad(routes.weights[:, 0].sum(), x)
    torch.testing.assert_close(gradient.flatten(0, 1), logits_gradient @ router.weight)


@pytest.mark.parametrize(
    "layout",
    [f"{EXPERT} 2 --moe-layer-recompute", slowly(f"{SEQUENCE} {FULL}"), slowly(CONTEXT)],
)
def test_the_routes_are_the_same_on_every_layout_and_under_recomputation(layout):
    flags = f"{TINY} {FORCED} --global-batch-size 4 --eval-iters 1"
    alone = train(flags)
    run = train(f"{flags} {layout}", 2)
    assert_same_curve(run, alone, ("lm loss", "load_balancing_loss"))
    assert run.evaluations == pytest.approx(alone.evaluations, abs=2e-5)
    assert run.stdout.count("only for benchmarks") == 1
