"""Muon: its formula, Megatron's recorded run, and who does the work."""

from functools import partial
from textwrap import dedent

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.optim import muon
from megatron_lite.parallel.specs import Matrix
from megatron_lite.parallel.zero import owners
from tests import strict
from tests.checkpoint.helpers import assert_same_state, at, read
from tests.faults import inject, replace
from tests.model.experts.helpers import (
    DEEPSEEK,
    EXPERT,
    SHARDS,
    assert_same_curve,
    from_seed,
    slowly,
)
from tests.model.recipes.helpers import CONTEXT, PIPELINE, SEQUENCE, SHARDED, TENSOR, written
from tests.models import TINY, initialised, settings_of
from tests.optim.helpers import overflow_on_rank_1_in_step_2
from tests.ranks import assert_follows, recorded, train

REFERENCE = recorded("llama_muon")["flags"]
MUON = "--optimizer muon --muon-fp32-matmul-prec high"
QUINTICS = [
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
]


def orthogonal(x, steps=5):
    """The iteration acts on each singular value alone."""
    u, values, v = torch.linalg.svd(x.double() / x.norm(), full_matrices=False)
    for a, b, c in (QUINTICS * 2)[:steps]:
        values = a * values + b * values**3 + c * values**5
    return ((u * values) @ v).float()


@pytest.mark.parametrize(
    ("flags", "beta", "steps", "scale"),
    [
        ("", 0.9, 5, lambda rows, columns: max(rows, columns) ** 0.5),
        (
            "--muon-use-nesterov --muon-momentum 0.5 --muon-scale-mode shape_scaling",
            0.5,
            5,
            lambda rows, columns: max(1, rows / columns) ** 0.5,
        ),
        (
            "--muon-no-split-qkv --muon-num-ns-steps 7 --muon-scale-mode unit_rms_norm "
            "--muon-extra-scale-factor 3",
            0.9,
            7,
            lambda rows, columns: 3 * (rows / columns) ** 0.5,
        ),
    ],
)
def test_two_steps_are_the_formula(flags, beta, steps, scale):
    more = "--swiglu --ffn-hidden-size 24 --group-query-attention --num-query-groups 2"
    model, optimizer = initialised(settings_of(f"{MUON} {flags} {more} --clip-grad 0"))
    parameters = dict(model.named_parameters())
    taken = {name for name, p in parameters.items() if p.dim() == 2} - {"word_embeddings.weight"}
    assert {name for name, rule in optimizer.rules.items() if rule == "Muon"} == taken
    expected = {name: parameters[name].detach().clone() for name in taken}
    momenta = dict.fromkeys(taken, 0)
    torch.manual_seed(0)
    for _ in range(2):
        for name in taken:
            gradient = parameters[name].main_grad.normal_().clone()
            x = momenta[name] = beta * momenta[name] + (1 - beta) * gradient
            if "nesterov" in flags:
                x = beta * x + (1 - beta) * gradient
            rows = [32, 16, 16] if "qkv" in name and "no-split" not in flags else len(x)
            update = torch.cat([orthogonal(m, steps) * scale(*m.shape) for m in x.split(rows)])
            expected[name] = expected[name] * (1 - 0.01 * 0.5) - 0.01 * update
        optimizer.step(0.01, 0.5)
    for name in taken:
        assert torch.allclose(parameters[name], expected[name], atol=2e-5), name


def test_in_bf16_singular_values_still_end_near_one():
    x = torch.randn(3, 96, 32, generator=torch.Generator().manual_seed(0))
    values = torch.linalg.svdvals(muon.newton_schulz(x, 5, torch.bfloat16).float())
    assert values.min() > 0.9 and values.max() < 1.1
    assert not muon.newton_schulz(0 * x, 5, torch.bfloat16).any()


def _record_the_work(round_elements=owners.ROUND_ELEMENTS):
    shapes = []
    replace(owners, "ROUND_ELEMENTS", round_elements)

    def record(rule, stack):
        shapes.extend([tuple(stack.shape[1:])] * len(stack))

    inject(muon.Muon, "_orthogonalize", before=record)
    return lambda: shapes


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [(2, ""), slowly(2, SEQUENCE), (4, "--optimizer dist_muon"), slowly(4, f"{CONTEXT} {TENSOR}")],
)
def test_a_layout_follows_megatron_and_shares_each_matrix_out_once(ranks, flags):
    run = train(f"{REFERENCE} {flags}", ranks, before=partial(_record_the_work, 3000))
    assert_follows(run, "llama_muon")
    layer = [(32, 32), (16, 32), (16, 32), (32, 32), (192, 32), (32, 96)]
    assert sorted(shape for shapes in run.results for shape in shapes) == sorted(20 * 4 * layer)
    costs = [sum(Matrix("", (), shape).cost for shape in shapes) for shapes in run.results]
    assert max(costs) <= 1.05 * sum(costs) / ranks


def test_it_keeps_the_rules_of_nccl_and_resumes_on_another_layout(tmp_path):
    flags = f"{REFERENCE} {at(tmp_path)}"
    layout = f"{SEQUENCE} {PIPELINE} {SHARDED}"
    first = train(f"{flags} {layout} --exit-interval 4", 8, before=strict.install)
    assert_follows(first, "llama_muon", steps=range(1, 5))
    strict.assert_keeps_order(first)
    train(f"{flags} --optimizer adam").refused("trained by Muon", "--optimizer", "--no-load-optim")
    assert_follows(train(flags), "llama_muon", steps=range(5, 21))
    tensors = read(tmp_path, 20).manifest.tensors
    assert tensors["blocks.0.mlp.up.weight"]["states"] == ["weight", "momentum"]
    assert tensors["output_layer.weight"]["rule"] == "AdamW"


@pytest.mark.slow
def test_resumed_in_bf16_it_is_the_unbroken_run(tmp_path):
    flags = f"{TINY} --optimizer dist_muon --bf16 --muon-use-nesterov"
    train(f"{flags} {at(tmp_path / 'unbroken')}", 2).succeeded()
    for _ in range(2):
        train(f"{flags} {at(tmp_path / 'broken')} --exit-interval 2", 2).succeeded()
    assert_same_state(read(tmp_path / "broken", 4), read(tmp_path / "unbroken", 4))


def test_blockwise_takes_each_tensor_shard_as_a_matrix():
    flags = f"{REFERENCE} {TENSOR} --muon-tp-mode blockwise --exit-interval 3"
    run = train(f"{flags} {SHARDED}", 4, before=_record_the_work).succeeded()
    layer = [(16, 32), (8, 32), (8, 32), (32, 16), (96, 32), (32, 48)]
    assert sorted(shape for shapes in run.results for shape in shapes) == sorted(3 * 8 * layer)
    assert_same_curve(run, train(flags, 2))
    assert abs(run.losses[3] - recorded("llama_muon")["steps"][2]["lm_loss"]) > 1e-3


@pytest.mark.parametrize("shards", [2, slowly(1)])
def test_each_expert_is_a_matrix_on_every_layout(shards):
    flags = f"{from_seed(DEEPSEEK)} {MUON} --train-iters 3 --eval-iters 0"
    alone = train(flags, before=_record_the_work)
    layout = f"{SEQUENCE} {EXPERT} 2 {SHARDS} {shards} {SHARDED}"
    spread = train(f"{flags} {layout}", 4, before=_record_the_work)
    assert_same_curve(spread, alone)
    assert sorted(x for shapes in spread.results for x in shapes) == sorted(alone.results[0])


def test_an_fp16_overflow_leaves_weights_and_momentum_as_they_were():
    flags = f"{TINY} {MUON} --fp16 --initial-loss-scale 64 --hysteresis 1 --global-batch-size 4"
    run = train(f"{flags} {SHARDED}", 2, before=overflow_on_rank_1_in_step_2).succeeded()
    assert run.figures("number of skipped iterations") == {1: 0, 2: 1, 3: 0, 4: 0}
    alone = train(f"{flags} --iterations-to-skip 1").succeeded()
    assert run.losses == pytest.approx(alone.losses, abs=5e-3)


@pytest.mark.parametrize(
    "rule",
    [
        "rule = Muon(0.8, nesterov=True)",
        """
        class Mine(Muon):
            def update(self, *given):
                super().update(*given)
        rule = Mine(0.8, nesterov=True)""",
    ],
    ids=["as it is", "subclassed"],
)
def test_a_recipe_can_give_muon_to_a_group(tmp_path, rule):
    groups = "[ParameterGroup(role='matrix', rule=rule)]"
    code = f"{dedent(rule)}\nrecipe = Recipe(parameter_groups={groups})"
    model = f"{TINY} --position-embedding-type rope"
    by_flags = train(f"{model} --optimizer muon --muon-momentum 0.8 --muon-use-nesterov")
    assert_same_curve(train(f"{model} {written(tmp_path, code)}"), by_flags, tolerance=2e-3)


def test_muon_is_refused_for_a_vector_and_its_flags_are_idle_without_it(tmp_path):
    recipe = written(tmp_path, "recipe = Recipe(parameter_groups=[ParameterGroup(rule=Muon())])")
    train(f"{TINY} {recipe}").refused("Muon steps only matrices", 'role="matrix"')
    run = train(f"{TINY} --muon-momentum 0.5 --dry-run").succeeded()
    assert "no effect without --optimizer muon: --muon-momentum" in run.stdout


@given(
    st.lists(st.tuples(st.integers(1, 99), st.integers(1, 99), st.integers(0, 7)), min_size=1),
    st.integers(1, 8),
)
def test_no_owner_gets_more_than_its_share_and_one_matrix(matrices, ranks):
    holders = {Matrix(str(n), (), x[:2]): {x[2] % ranks} for n, x in enumerate(matrices)}
    dealt = owners.deal(holders, ranks)
    assert dealt.keys() == holders.keys()
    loads = [sum(x.cost for x in dealt if dealt[x] == rank) for rank in range(ranks)]
    assert max(loads) <= sum(loads) / ranks + max(x.cost for x in dealt)
