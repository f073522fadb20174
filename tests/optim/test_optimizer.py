"""The optimizer's step: precision, the global norm, overflows and moments in bf16."""

import pytest
import torch
from torch import nn

from megatron_lite import api
from megatron_lite.optim.adamw import AdamW
from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.optim.step import stochastically_rounded
from megatron_lite.parallel.groups import Groups
from megatron_lite.parallel.parameters import name_parameters, weights_of
from megatron_lite.parallel.zero.store import ParameterStore
from megatron_lite.step.executor import forward_backward
from tests.checkpoint.helpers import at
from tests.faults import inject
from tests.models import TINY, initialised, microbatches, settings_of
from tests.optim.helpers import overflow_on_rank_1_in_step_2
from tests.ranks import GPT2, Job, assert_follows, train


def adam_for(model, dtype=torch.float32):
    name_parameters(model)
    return Optimizer(ParameterStore(model, [], Groups(), AdamW(), dtype=dtype), clip_grad=1.0)


def gradients_of(flags, tokens, micro_batch_size):
    model, optimizer = initialised(settings_of(flags))
    forward_backward(model, optimizer.store, microbatches(tokens, micro_batch_size))
    return {name: parameter.main_grad for name, parameter in model.named_parameters()}


def test_in_bf16_128_microbatches_give_the_gradient_of_one_large_batch():
    # Alike samples make each term a small part of the sum, which bf16 would round away.
    tokens = torch.randint(100, (17, 2), generator=torch.Generator().manual_seed(0)).repeat(1, 64)
    at_once = gradients_of("--bf16", tokens, 128)
    accumulated = gradients_of("--bf16", tokens, 1)
    for name, expected in at_once.items():
        assert (accumulated[name] - expected).norm() <= 0.005 * expected.norm(), name


def test_the_norm_of_thirty_million_elements_is_exact():
    model = nn.Linear(5000, 6000, bias=False)
    optimizer = adam_for(model)
    model.weight.main_grad.normal_()
    expected = model.weight.main_grad.double().norm().item()
    assert optimizer.step(0.0, 0.0).item() == pytest.approx(expected, rel=1e-5)


def test_updates_too_small_for_bf16_add_up_in_the_masters():
    model = nn.Linear(1, 1, bias=False)
    model.weight.data.fill_(1)
    optimizer = adam_for(model, torch.bfloat16)
    for _ in range(100):
        model.weight.main_grad.fill_(1)
        optimizer.step(1e-3, 0.0)
    assert model.weight.item() == pytest.approx(0.9, abs=0.004)


def test_after_a_step_every_bf16_weight_is_its_master_rounded():
    model, optimizer = initialised(settings_of("--bf16"))
    forward_backward(model, optimizer.store, microbatches(torch.randint(100, (17, 2)), 2))
    optimizer.step(0.1, 0.1)
    masters = {(piece.name, piece.box): piece.tensor for piece in optimizer.store.pieces("weight")}
    for piece in weights_of(model):
        assert torch.equal(piece.tensor, masters[piece.name, piece.box].bfloat16()), piece.name


def test_the_decoupled_rate_moves_only_the_embedding_and_output_weights():
    model, optimizer = initialised(settings_of("--untie-embeddings-and-output-weights"))
    before = {name: parameter.clone() for name, parameter in model.named_parameters()}
    forward_backward(model, optimizer.store, microbatches(torch.randint(100, (17, 2)), 2))
    optimizer.step(0.0, 0.1, 0.01)
    moved = {name for name, p in model.named_parameters() if not torch.equal(p, before[name])}
    assert moved == {"word_embeddings.weight", "output_layer.weight"}


def test_an_fp16_overflow_on_one_rank_makes_every_rank_skip():
    flags = f"{TINY} --fp16 --initial-loss-scale 64 --hysteresis 1 --global-batch-size 4"
    layout = "--pipeline-model-parallel-size 2 --use-distributed-optimizer"
    run = train(f"{flags} {layout}", 4, before=overflow_on_rank_1_in_step_2).succeeded()
    assert run.figures("number of skipped iterations") == {1: 0, 2: 1, 3: 0, 4: 0}
    assert run.figures("loss scale") == {1: 64, 2: 32, 3: 32, 4: 32}
    assert run.figures("learning rate") == {1: 0.0075, 2: 0.0075, 3: 0.005, 4: 0.0025}
    alone = train(f"{flags} --iterations-to-skip 1").succeeded()
    assert run.losses == pytest.approx(alone.losses, abs=2e-3)


def test_gradients_sent_in_bf16_give_nearly_but_not_quite_the_same_curve():
    flags = f"{TINY} --bf16 --use-distributed-optimizer"
    exact, rounded = (
        train(f"{flags} {more}", 2).succeeded().losses for more in ("", "--grad-reduce-in-bf16")
    )
    assert rounded != exact and rounded == pytest.approx(exact, abs=0.01)


def _keep_the_reduced_gradients():
    kept = []

    def keep(_, store):
        kept.extend(bucket.gradients[bucket.owned].clone() for bucket in store.buckets)

    inject(ParameterStore, "finish_gradients", after=keep)
    return lambda: kept


def test_each_gradient_sent_in_bf16_arrives_as_the_sum_over_the_ranks():
    flags = f"{TINY} --bf16 --train-iters 1"
    exact, rounded = (
        train(f"{flags} {more}", 2, before=_keep_the_reduced_gradients).succeeded().results[1]
        for more in ("", "--grad-reduce-in-bf16")
    )
    assert len(exact) == 2 + 4  # the blocks, two embeddings, and the final norm's two
    for expected, actual in zip(exact, rounded, strict=True):
        assert (actual - expected).norm() <= 2**-7 * expected.norm()


def _reduce_one_large_and_many_small_terms(distributed):
    with api.parallel_groups(device="cpu") as groups:
        model = nn.Linear(128, 4, bias=False)
        name_parameters(model)
        store = ParameterStore(
            model, [], groups, AdamW(), zero_stage=int(distributed), reduce_dtype=torch.bfloat16
        )
        model.weight.main_grad.fill_(1 if groups.rank else 256)
        store.finish_gradients()
        return torch.cat([view for _, view in store.views("gradient")]).unique().tolist()


@pytest.mark.parametrize(("distributed", "total"), [(True, 259), (False, 260)])
def test_gradients_sent_in_bf16_are_summed_in_fp32(distributed, total):
    # In bf16, 256 + 1 is 256. Without the distributed optimizer, the sum travels back in bf16.
    run = Job(4, _reduce_one_large_and_many_small_terms, distributed).wait().succeeded()
    assert run.results == [[total]] * 4


def test_apex_that_is_not_built_is_refused_with_the_way_to_get_it():
    train(f"{TINY} --adam-impl apex").refused("--adam-impl", "torch")


def test_a_moment_in_bf16_decays_though_each_step_is_under_its_last_digit():
    exact = kept = nearest = torch.linspace(1, 2, 64).bfloat16().float()
    for step in torch.arange(1.0, 1001):
        exact = 0.999 * exact
        nearest = (0.999 * nearest).bfloat16().float()
        kept = stochastically_rounded(0.999 * kept, step)
        assert torch.equal(kept, kept.bfloat16().float())
    # Random rounding would stray by about this in the mean.
    assert (kept / exact - 1).abs().max() < 0.05 and (nearest / exact).min() > 2


def test_moments_in_bf16_stay_near_megatron_and_move_to_and_from_fp32(tmp_path):
    narrow = "--use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16"
    for flags, first, last in ((narrow, 1, 7), ("", 8, 14), (narrow, 15, 20)):
        run = train(f"{GPT2} {at(tmp_path)} --exit-interval 7 {flags}")
        assert_follows(run, "gpt2", tolerance=2e-3, steps=range(first, last + 1))
    small, large = (next(tmp_path.glob(f"*{n}/rank*")).stat().st_size for n in ("07", 14))
    assert small / large == pytest.approx(8 / 12, abs=0.02)
