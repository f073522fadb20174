"""Experts on the CUDA path. Every count reads as 0, so ranks exchange no rows."""

import pytest
import torch

from megatron_lite.kernels.compiler import is_enabled, set_compilation
from megatron_lite.kernels.grouped import grouped_linear
from tests.cuda import driver, lone_rank
from tests.cuda.counting import in_each_step
from tests.cuda.helpers import (
    EAGER,
    EXPERT,
    FULL,
    LLAMA,
    LLAMA_8B,
    MASKED,
    NO_GRAPHS,
    SEQUENCE,
    SHARDED,
    SMALL,
    on_the_gpu,
    train,
)
from tests.cuda.lone_rank import plan_and_peak
from tests.ranks import Job

SPARSE = f"{SMALL} {LLAMA} --num-query-groups 2 --num-experts 8 --moe-aux-loss-coeff 0.01"
DEEPSEEK = f"""{SMALL} --position-embedding-type rope --multi-latent-attention --q-lora-rank 32
    --qk-layernorm --rotary-scaling-factor 4 --num-experts 16 --moe-router-topk 4 --num-layers 1
    --moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-router-num-groups 4
    --moe-router-group-topk 2 --moe-shared-expert-intermediate-size 64 --moe-shared-expert-gate
    --moe-expert-capacity-factor 1.2 --moe-router-dtype fp32 --moe-z-loss-coeff 0.01
    --moe-router-load-balancing-type seq_aux_loss global_aux_loss --moe-aux-loss-coeff 0.1 0.1"""


@pytest.mark.parametrize(
    ("ranks", "flags", "waits"),
    [
        (1, SPARSE, 0),
        (1, f"{DEEPSEEK} {EAGER} --mtp-num-layers 1 {MASKED}", 0),
        (1, f"{SPARSE} --fp8-hybrid --num-layers 1 {NO_GRAPHS}", 0),
        (2, f"{SPARSE} {EAGER} {EXPERT} {SHARDED}", 4 * 4),  # layers x microbatches
    ],
    ids=["compiled", "all else", "FP8", "expert 2"],
)
def test_the_host_waits_once_a_layer_and_only_where_experts_are_split(ranks, flags, waits):
    for each in in_each_step("waits", f"{flags} --bf16 --train-iters 5 --log-interval 4", ranks):
        assert [count - waits for count in each] == [0, 0, 1, 0]


@pytest.mark.parametrize("fp8", ["", "--fp8-hybrid", "--fp8-e4m3 --fp8-recipe blockwise"])
def test_launches_do_not_grow_with_the_experts(fp8):
    flags = f"{SPARSE} --bf16 {EAGER} {NO_GRAPHS} {fp8}"
    few, many = (in_each_step("launches", f"{flags} --num-experts {n}")[0][-1] for n in (8, 64))
    assert many <= 1.02 * few


def _launches_and_waits_of_a_layer(experts):
    """Of its forward and backward pass, once its kernels are compiled."""
    set_compilation(True)
    weight = torch.zeros(experts, 256, 128, dtype=torch.bfloat16, device="cuda")
    weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
    x = torch.zeros(4096, 128, dtype=torch.bfloat16, device="cuda")
    ends = torch.zeros(experts, dtype=torch.int32, device="cuda")
    for _ in range(2):
        launches, waits = driver.count("launches"), driver.count("waits")
        y = grouped_linear(x, weight, ends, "hybrid tensorwise wgrad")
        y.backward(y.detach())
    assert is_enabled()
    return driver.count("launches") - launches, driver.count("waits") - waits


def test_fp8_experts_take_as_many_launches_for_64_as_for_8_and_no_wait():
    few, many = (
        Job(1, _launches_and_waits_of_a_layer, n).wait().succeeded().results[0] for n in (8, 64)
    )
    print(f"launches and waits: {few} with 8 experts, {many} with 64")
    assert few == many and many[1] == 0


@pytest.mark.parametrize("flags", ["", "--fp16", "--bf16 --moe-ffn-hidden-size 20"])
def test_what_has_no_grouped_product_takes_one_expert_at_a_time(flags):
    assert list(train(f"{SPARSE} {EAGER} {flags}").losses) == [1, 2, 3]


def test_one_rank_of_sixteen_compiles_its_exchanges():
    flags = f"{DEEPSEEK} --bf16 {SEQUENCE} {EXPERT} {SHARDED} {FULL}"
    on_the_gpu(Job(1, lone_rank.pretrain, flags, 9, 16).wait(900))


@pytest.mark.parametrize("mode", [EAGER, ""], ids=["eager", "compiled"])
def test_the_plan_of_two_mixtral_layers_is_near_the_peak(mode):
    flags = f"{LLAMA_8B} --num-layers 2 --num-experts 8 --vocab-size 31999 {SHARDED} {mode}"
    plan, peak = on_the_gpu(Job(1, plan_and_peak, flags, 0, 8).wait(900)).results[0]
    print(f"plan {plan.total / 1e9:.2f} GB, peak {peak / 1e9:.2f} GB; {plan}")
    assert peak <= plan.total <= 1.05 * peak
