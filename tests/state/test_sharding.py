"""Sharded gradients and weights, and the zero-bubble schedules, on real ranks."""

from functools import partial
from itertools import product

import pytest

from megatron_lite.model.seed import SeedWeights
from megatron_lite.training import build
from tests import strict
from tests.checkpoint.helpers import SMALL, assert_same_state, at, read
from tests.experts.helpers import (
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
from tests.models import TINY, at_each_block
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
RECIPE = f"--recipe {ROOT}/tests/recipes/every_example.py"


@pytest.mark.parametrize(
    ("name", "ranks", "flags"),
    [
        ("gpt2", 2, "--use-torch-fsdp2 --no-overlap"),
        ("gpt2", 2, f"{WEIGHTS} {FULL} --recompute-num-layers 3"),
        ("gpt2", 4, f"{V} {GRADIENTS}"),
        ("gpt2", 2, f"{H1} --num-layers-per-virtual-pipeline-stage 1 {FULL}"),
        ("gpt2", 2, f"{PIPELINE} --pipeline-model-parallel-layout E|t*3||tL"),
        ("llama_blend", 4, f"{H1} {SEQUENCE}"),
        ("llama_muon", 4, f"{WEIGHTS} {INSTANCES}"),
        ("deepseek", 4, f"{WEIGHTS} {EXPERT} 2"),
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


@pytest.mark.parametrize(
    ("name", "ranks", "flags"),
    [("gpt2", 4, f"{V} {GRADIENTS}"), slowly("gpt2", 2, WEIGHTS), slowly("deepseek", 2, H1)],
)
def test_compiled_blocks_follow_megatron(name, ranks, flags):
    run = train(f"{recorded(name)['flags']} {flags}", ranks, compiled=True)
    assert_follows(run, name)
    assert "without compilation" not in run.stdout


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


def _watch_what_is_whole():
    built, build_model, most, drawn, draw = [], build.build_model, [0, 0], [], SeedWeights.whole

    def look(*_):
        buckets = [bucket for bucket in built[0][1].store.buckets if bucket.block]
        for n, name in enumerate(("weights", "gradients")):
            held = sum(getattr(bucket, name).untyped_storage().nbytes() > 0 for bucket in buckets)
            most[n] = max(most[n], held)

    build.build_model = lambda *given: built.append(build_model(*given)) or built[-1]
    SeedWeights.whole = lambda *given: look() or drawn.append(given[1].name) or draw(*given)
    at_each_block(look, lambda _, y: y.register_hook(look) and None)
    return lambda: look() or (most, drawn)


@pytest.mark.parametrize(("flags", "whole"), [(WEIGHTS, [2, 2]), (GRADIENTS, [6, 2])])
def test_two_blocks_are_whole_at_most_and_one_rank_draws_each_tensor(flags, whole):
    flags += " --num-layers 6 --global-batch-size 8 --eval-iters 1"
    first, second = train(f"{TINY} {flags}", 2, before=_watch_what_is_whole).succeeded().results
    assert first[0] == second[0] == whole
    drawn = first[1] + second[1]
    assert len(drawn) == len(set(drawn)) == 6 * 12 + 4 and min(len(first[1]), len(second[1])) > 36


def _spoil_the_second_instance(rank):
    import os

    from megatron_lite.optim.optimizer import Optimizer

    step = Optimizer.step

    def spoiling(optimizer, *given, **named):
        optimizer.store.buckets[-1].masters[0] += int(os.environ["RANK"]) == rank
        return step(optimizer, *given, **named)

    Optimizer.step = spoiling


def test_instances_that_drift_apart_are_noticed():
    flags = f"{TINY} {WEIGHTS} {INSTANCES} --check-weight-hash-across-dp-replicas-interval 2"
    run = train(flags, 4, before=partial(_spoil_the_second_instance, 3))
    run.refused("data ranks hold different weights")
