"""Megatron-Core's recorded runs, on real ranks."""

import re
from functools import partial

import pytest

from tests import strict
from tests.helpers import first_steps_or_all, stopping_after
from tests.model.experts.helpers import slowly
from tests.ranks import FROM_SEED, GPT2, assert_follows, recorded, train

TENSOR = "--tensor-model-parallel-size"
PIPELINE = "--pipeline-model-parallel-size"
CONTEXT = "--context-parallel-size"
SEQUENCE = f"{TENSOR} 2 --sequence-parallel"
SHARDED = "--use-distributed-optimizer"
EVERYTHING = f"{SEQUENCE} {PIPELINE} 2 {SHARDED}"
INTERLEAVED = f"{PIPELINE} 2 --num-layers-per-virtual-pipeline-stage 1"
FULL = "--recompute-granularity full"
HALF_PRECISIONS = ["--bf16", "--fp16 --loss-scale 1024"]


@pytest.mark.parametrize("name", ["gpt2", "gpt2_packed", "llama_blend", "llama_muon"])
def test_one_process_follows_megatron_closely(name):
    assert_follows(train(recorded(name)["flags"]), name, tolerance=2e-5)


@pytest.mark.parametrize(
    ("name", "ranks", "flags"),
    [
        ("gpt2", 2, f"{TENSOR} 2"),
        ("gpt2", 2, f"{PIPELINE} 2"),
        ("gpt2", 2, SHARDED),
        ("gpt2", 2, "--no-overlap"),
        ("gpt2", 3, f"{PIPELINE} 3 --micro-batch-size 4"),  # uneven, fewer microbatches than stages
        ("gpt2", 2, f"{PIPELINE} 2 --decoder-last-pipeline-num-layers 0"),
        ("gpt2", 1, f"{FULL} --recompute-method uniform --recompute-num-layers 3"),
        ("gpt2", 2, f"{FULL} --recompute-method block --recompute-num-layers 1 {SHARDED}"),
    ],
)
def test_a_layout_follows_megatron(name, ranks, flags):
    assert_follows(train(f"{recorded(name)['flags']} {flags}", ranks), name)


@first_steps_or_all
@pytest.mark.parametrize(
    ("name", "ranks", "flags"),
    [
        ("gpt2", 2, SEQUENCE),
        ("gpt2", 4, f"{TENSOR} 4 --sequence-parallel"),  # the last rank's vocabulary is all padding
        ("gpt2_packed", 2, f"{CONTEXT} 2 --recompute-activations"),
        ("llama_blend", 4, f"{CONTEXT} 4"),  # more context ranks than query groups
    ],
)
def test_a_layout_that_splits_the_sequence_follows_megatron(name, ranks, flags, steps):
    run = train(f"{recorded(name)['flags']} {flags} {stopping_after(steps)}", ranks)
    assert_follows(run, name, steps=steps)


@first_steps_or_all
@pytest.mark.parametrize(
    ("name", "ranks", "flags"),
    [
        slowly("gpt2", 8, EVERYTHING),
        ("gpt2_packed", 8, EVERYTHING),
        ("llama_blend", 8, f"{SEQUENCE} {PIPELINE} 2 {CONTEXT} 2 {SHARDED}"),
        ("gpt2", 4, f"{INTERLEAVED} {SHARDED} --checkpoint-activations"),
    ],
)
def test_a_layout_keeps_the_rules_of_nccl(name, ranks, flags, steps):
    flags = f"{recorded(name)['flags']} {flags} {stopping_after(steps)}"
    run = train(flags, ranks, before=strict.install)
    assert_follows(run, name, steps=steps)
    strict.assert_keeps_order(run)


@pytest.mark.slow
def test_products_that_overlap_gloos_messages_touch_nothing_in_flight():
    flags = f"{GPT2} {TENSOR} 4 --sequence-parallel"
    run = train(flags, 4, before=partial(strict.install, nccl_branches=False))
    assert_follows(run, "gpt2")
    strict.assert_keeps_order(run)


@pytest.mark.parametrize("precision", HALF_PRECISIONS)
def test_half_precision_stays_near_megatron(precision):
    assert_follows(train(f"{GPT2} {precision}"), "gpt2", tolerance=0.05)


@first_steps_or_all
@pytest.mark.parametrize("precision", HALF_PRECISIONS)
def test_half_precision_stays_near_megatron_on_four_ranks(precision, steps):
    run = train(f"{GPT2} {precision} {SEQUENCE} {SHARDED} {stopping_after(steps)}", 4)
    assert_follows(run, "gpt2", tolerance=0.05, steps=steps)


def test_the_wrong_gelu_would_be_noticed():
    run = train(GPT2, before=_use_exact_gelu)
    assert_follows(run, "gpt2", tolerance=1e-3)  # a whole run, whose only fault is a slight one
    expected = {step["iteration"]: step["lm_loss"] for step in recorded("gpt2")["steps"]}
    strays = [(n, loss) for n, loss in run.losses.items() if abs(loss - expected[n]) > 2e-5]
    assert strays
    with pytest.raises(AssertionError, match=re.escape("({}, {},".format(*strays[0]))):
        assert_follows(run, "gpt2", tolerance=2e-5)


def _use_exact_gelu():
    import torch.nn.functional as F

    exact = F.gelu
    F.gelu = lambda x, approximate: exact(x)


@pytest.mark.parametrize(
    ("model", "ranks", "flags"),
    [
        ("", 8, EVERYTHING),
        ("--hidden-dropout 0.2 --attention-dropout 0.2", 4, f"{SEQUENCE} {CONTEXT} 2 {FULL}"),
        ("--hidden-dropout 0.2 --attention-dropout 0.2", 4, f"{INTERLEAVED} --micro-batch-size 1"),
        (  # nothing here divides evenly
            "--num-layers 7 --hidden-size 18 --num-attention-heads 6 --seq-length 15 "
            "--micro-batch-size 1 --global-batch-size 7",
            3,
            f"{PIPELINE} 3 --num-virtual-stages-per-pipeline-rank 2",
        ),
        slowly(
            "--hidden-size 24 --num-attention-heads 6 --seq-length 18 --kv-channels 8 "
            "--group-query-attention --num-query-groups 2 --qk-layernorm --apply-layernorm-1p "
            "--position-embedding-type rope --rotary-percent 0.5 --reset-attention-mask "
            "--untie-embeddings-and-output-weights",
            6,
            f"{TENSOR} 2 {CONTEXT} 3 {SHARDED}",
        ),
    ],
)
def test_the_seed_alone_gives_one_curve_on_every_layout(model, ranks, flags):
    short = f"{FROM_SEED} {model} --train-iters 6 --eval-iters 1"
    alone, spread = train(short).succeeded(), train(f"{short} {flags}", ranks).succeeded()
    assert len(alone.losses) == len(alone.figures("grad norm")) == 6 and alone.evaluations
    assert spread.losses == pytest.approx(alone.losses, abs=2e-5)
    assert spread.figures("grad norm") == pytest.approx(alone.figures("grad norm"), abs=0.002)
    assert spread.evaluations == pytest.approx(alone.evaluations, abs=2e-5)
