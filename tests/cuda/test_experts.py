"""Experts on the CUDA path. Every count reads as 0, so ranks exchange no rows."""

import pytest

from tests.cuda import lone_rank
from tests.cuda.helpers import (
    EAGER,
    FULL,
    LLAMA,
    LLAMA_8B,
    MASKED,
    SEQUENCE,
    SHARDED,
    SMALL,
    on_the_gpu,
    train,
)
from tests.cuda.test_memory import _plan_and_peak
from tests.cuda.test_step import in_each_step
from tests.ranks import Job

SPARSE = f"{SMALL} {LLAMA} --num-query-groups 2 --num-experts 8 --moe-aux-loss-coeff 0.01"
DEEPSEEK = f"""{SMALL} --position-embedding-type rope --multi-latent-attention --q-lora-rank 32
    --qk-layernorm --rotary-scaling-factor 4 --num-experts 16 --moe-router-topk 4 --num-layers 1
    --moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-router-num-groups 4
    --moe-router-group-topk 2 --moe-shared-expert-intermediate-size 64 --moe-shared-expert-gate
    --moe-expert-capacity-factor 1.2 --moe-router-dtype fp32 --moe-z-loss-coeff 0.01
    --moe-router-load-balancing-type seq_aux_loss global_aux_loss --moe-aux-loss-coeff 0.1 0.1"""
EXPERT = "--expert-model-parallel-size 2"


@pytest.mark.parametrize(
    ("ranks", "flags", "waits"),
    [
        (1, SPARSE, 0),
        (1, f"{DEEPSEEK} {EAGER} --mtp-num-layers 1 {MASKED}", 0),
        (2, f"{SPARSE} {EAGER} {EXPERT} {SHARDED}", 4 * 4),  # layers x microbatches
    ],
    ids=["compiled", "all else", "expert 2"],
)
def test_the_host_waits_once_a_layer_and_only_where_experts_are_split(ranks, flags, waits):
    for each in in_each_step("waits", f"{flags} --bf16 --train-iters 5 --log-interval 4", ranks):
        assert [count - waits for count in each] == [0, 0, 1, 0]


def test_launches_do_not_grow_with_the_experts():
    few, many = (
        in_each_step("launches", f"{SPARSE} --bf16 {EAGER} --num-experts {n}")[0][-1]
        for n in (8, 64)
    )
    assert many <= 1.02 * few


@pytest.mark.parametrize("flags", ["", "--fp16", "--bf16 --moe-ffn-hidden-size 20"])
def test_what_has_no_grouped_product_takes_one_expert_at_a_time(flags):
    assert list(train(f"{SPARSE} {EAGER} {flags}").losses) == [1, 2, 3]


def test_one_rank_of_sixteen_compiles_its_exchanges():
    flags = f"{DEEPSEEK} --bf16 {SEQUENCE} {EXPERT} {SHARDED} {FULL}"
    on_the_gpu(Job(1, lone_rank.pretrain, flags, 9, 16).wait(900))


@pytest.mark.parametrize("mode", [EAGER, ""], ids=["eager", "compiled"])
def test_the_plan_of_two_mixtral_layers_is_near_the_peak(mode):
    flags = f"{LLAMA_8B} --num-layers 2 --num-experts 8 --vocab-size 31999 {SHARDED} {mode}"
    plan, peak = on_the_gpu(Job(1, _plan_and_peak, flags, 0, 8).wait(900)).results[0]
    print(f"plan {plan.total / 1e9:.2f} GB, peak {peak / 1e9:.2f} GB; {plan}")
    assert peak <= plan.total <= 1.05 * peak
