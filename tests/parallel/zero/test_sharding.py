"""Sharded gradients and weights, and the zero-bubble schedules, on real ranks."""

import os
from functools import partial
from itertools import product

import pytest
import torch

from megatron_lite.model.seed import SeedWeights
from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.training.settings.workload import workload_of
from tests import strict
from tests.checkpoint.helpers import SMALL, assert_same_state, at, read
from tests.faults import inject, record_builds
from tests.helpers import first_steps_or_all, stopping_after
from tests.model.experts.helpers import (
    CONTEXT,
    DEEPSEEK,
    EXPERT,
    FULL,
    PIPELINE,
    RUNS,
    SEQUENCE,
    assert_same_curve,
    from_seed,
    slowly,
)
from tests.models import TINY, settings_of
from tests.ranks import FROM_SEED, GPT2, ROOT, assert_follows, recorded, train

WEIGHTS = "--use-megatron-fsdp"
GRADIENTS = f"{WEIGHTS} --data-parallel-sharding-strategy optim_grads"
INSTANCES = "--num-distributed-optimizer-instances 2"
H1, V = (f"{PIPELINE} --pipeline-schedule zero-bubble{kind}" for kind in ("", "-v"))
EVERY_RUN = ["gpt2", "gpt2_packed", "llama_blend", "llama_muon", *RUNS]
LAYOUTS = [
    *product((2, 4), (GRADIENTS, WEIGHTS)),
    *((4, f"{strategy} {INSTANCES}") for strategy in (GRADIENTS, WEIGHTS)),
    (2, H1),
    (2, V),
]
RECIPE = f"--recipe {ROOT}/tests/model/recipes/every_example.py"


@pytest.mark.parametrize(
    ("name", "ranks", "flags"),
    [
        ("gpt2", 2, "--use-torch-fsdp2 --no-overlap"),
        ("gpt2", 2, f"{WEIGHTS} {FULL} --recompute-num-layers 3"),
        ("gpt2", 4, f"{V} {GRADIENTS}"),
        ("gpt2", 2, f"{H1} --num-layers-per-virtual-pipeline-stage 1 {FULL}"),
        ("gpt2", 2, f"{PIPELINE} --pipeline-model-parallel-layout E|t*3||tL"),
        slowly("gpt2", 4, f"--use-distributed-optimizer {INSTANCES}"),
        slowly("gpt2_packed", 4, f"{WEIGHTS} {CONTEXT} {FULL}"),
        slowly("mixtral", 8, f"{V} {WEIGHTS} {EXPERT} 2 {INSTANCES}"),
        *(
            slowly(name, ranks * (1 + bool(tensor)), f"{flags} {tensor}")
            for name, (ranks, flags), tensor in product(EVERY_RUN, LAYOUTS, ("", SEQUENCE))
        ),
    ],
)
def test_a_layout_follows_megatron_and_keeps_the_rules_of_nccl(name, ranks, flags):
    run = train(f"{recorded(name)['flags']} {flags}", ranks, before=strict.install)
    assert_follows(run, name)
    strict.assert_keeps_order(run)


@first_steps_or_all
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("llama_blend", f"{H1} {SEQUENCE}"),
        ("llama_muon", f"{WEIGHTS} {INSTANCES}"),
        ("deepseek", f"{WEIGHTS} {EXPERT} 2"),
    ],
)
def test_other_models_on_four_ranks_follow_megatron_and_keep_the_rules_of_nccl(name, flags, steps):
    flags = f"{recorded(name)['flags']} {flags} {stopping_after(steps)}"
    run = train(flags, 4, before=strict.install)
    assert_follows(run, name, steps=steps)
    strict.assert_keeps_order(run)


@pytest.mark.parametrize(
    ("name", "ranks", "flags"),
    [slowly("gpt2", 4, f"{V} {GRADIENTS}"), ("gpt2", 2, WEIGHTS), slowly("deepseek", 2, H1)],
)
def test_compiled_blocks_follow_megatron(name, ranks, flags):
    run = train(f"{recorded(name)['flags']} {flags}", ranks, compiled=True)
    assert_follows(run, name)
    assert run.stayed_compiled


@pytest.mark.parametrize(
    ("model", "ranks", "flags"),
    [
        (f"{FROM_SEED} {RECIPE} --hidden-dropout 0.2", 2, WEIGHTS),
        (f"{FROM_SEED} --freeze *_embeddings.weight blocks.1.*", 2, WEIGHTS),
        (f"{FROM_SEED} --num-layers 1", 2, WEIGHTS),
        (f"{FROM_SEED} --num-layers 3", 3, f"{V} --pipeline-model-parallel-size 3"),
        (f"{from_seed(DEEPSEEK)} --mtp-num-layers 1", 2, WEIGHTS),
        slowly(f"{from_seed(DEEPSEEK)} --mtp-num-layers 1", 4, f"{V} {GRADIENTS}"),
        slowly(f"{FROM_SEED} {RECIPE}", 4, f"{H1} {GRADIENTS}"),
    ],
)
def test_the_seed_gives_the_curve_of_one_process(model, ranks, flags):
    short = f"{model} --train-iters 4 --eval-iters 1"
    alone, spread = train(short), train(f"{short} {flags}", ranks)
    assert_same_curve(spread, alone)
    assert alone.evaluations and spread.evaluations == pytest.approx(alone.evaluations, abs=2e-5)


def test_half_precision_and_the_guards_work_on_shards():
    flags = f"""{GPT2} {WEIGHTS} {INSTANCES} --bf16 --grad-reduce-in-bf16 --log-params-norm
        --check-weight-hash-across-dp-replicas-interval 5 --rerun-mode validate_results"""
    assert_follows(train(flags, 4), "gpt2", tolerance=0.05)


def test_a_checkpoint_moves_between_all_of_them(tmp_path):
    layouts = [
        (2, f"{WEIGHTS} --async-save"), (2, V), (4, f"{WEIGHTS} {INSTANCES}"), (2, H1),
        (4, f"{GRADIENTS} {SEQUENCE}"), (1, ""), (4, WEIGHTS),
    ]  # fmt: skip
    for number, (ranks, flags) in enumerate(layouts):
        run = train(f"{GPT2} {at(tmp_path)} --exit-interval 3 {flags}", ranks)
        assert_follows(run, "gpt2", steps=range(3 * number + 1, min(3 * number + 4, 21)))


def test_a_sharded_run_with_moments_in_bf16_resumes_bit_for_bit(tmp_path):
    flags = f"""{SMALL} {WEIGHTS} --bf16 --use-precision-aware-optimizer --exp-avg-dtype bf16
        --exp-avg-sq-dtype bf16 --fp8-format hybrid"""
    for folder, more in (("whole", ""), ("broken", "--exit-interval 3"), ("broken", "")):
        train(f"{flags} {at(tmp_path / folder)} {more}", 2).succeeded()
    assert_same_state(read(tmp_path / "broken", 8), read(tmp_path / "whole", 8))


def _count_bytes_and_draws():
    built = record_builds()
    drawn = []
    inject(SeedWeights, "unsharded", before=lambda weights, piece, *_: drawn.append(piece.name))

    def held(*names):
        tensors = [getattr(bucket, name) for bucket in built[0][1].store.buckets for name in names]
        return sum(
            {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}.values()
        )

    return lambda: ([held("weights", "own_weights"), held("gradients", "own_gradients")], drawn)


@pytest.mark.parametrize(("flags", "blocks"), [(WEIGHTS, [6, 6]), (GRADIENTS, [8, 6])])
def test_a_rank_holds_its_shards_and_two_blocks_and_one_rank_draws_each_tensor(flags, blocks):
    flags += " --num-layers 8 --hidden-size 64 --train-iters 1"
    first, second = train(f"{TINY} {flags}", 2, before=_count_bytes_and_draws).succeeded().results
    plan = workload_of(settings_of(flags, 2), torch.device("cpu")).memory(0)
    assert first[0] == second[0] == [plan.weights, plan.gradients]
    assert [n // (4 * 12 * 64**2) for n in first[0]] == blocks
    drawn = first[1] + second[1]
    assert len(drawn) == len(set(drawn)) == 8 * 12 + 4 and min(len(first[1]), len(second[1])) > 48


CUT = """
from megatron_lite.api import Block, Recipe

class Cut(Block):
    def __init__(self, layer):
        super().__init__(layer)
        self.cuts = layer.number == 3

    def forward(self, x, context):
        y = super().forward(x.detach() if self.cuts else x, context)
        {}
        return y

recipe = Recipe(block=Cut)
"""


@pytest.mark.parametrize("loss", ["", "context.add_loss('size', self.mlp(y).square())"])
def test_blocks_that_the_gradient_reaches_by_their_own_loss_or_not_at_all(loss, tmp_path):
    (tmp_path / "cut.py").write_text(CUT.format(loss))
    flags = f"{TINY} --num-layers 5 --global-batch-size 8 --recipe {tmp_path}/cut.py"
    assert_same_curve(train(f"{flags} {WEIGHTS}", 2), train(flags))


def _spoil_the_second_instance(rank):
    def spoil(optimizer, *_, **__):
        optimizer.store.buckets[-1].masters[0] += int(os.environ["RANK"]) == rank

    inject(Optimizer, "step", before=spoil)


def test_instances_that_drift_apart_are_noticed():
    flags = f"{TINY} {WEIGHTS} {INSTANCES} --check-weight-hash-across-dp-replicas-interval 2"
    run = train(flags, 4, before=partial(_spoil_the_second_instance, 3))
    run.refused("data ranks hold different weights")
