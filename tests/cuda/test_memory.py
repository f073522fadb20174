"""The planner, and document masks, against the caching allocator's own figures."""

import pytest
import torch

from tests.cuda import lone_rank
from tests.cuda.helpers import (
    BF16_MOMENTS,
    CONTEXT,
    EAGER,
    FSDP,
    FULL,
    GPT_124M,
    LLAMA_8B,
    MASKED,
    MOCK,
    NO_DROPOUT,
    NO_GRAPHS,
    PIPELINE,
    SHARDED,
    TENSOR,
    ZERO_BUBBLE,
    at_each_step,
    on_the_gpu,
    train,
)
from tests.cuda.lone_rank import plan_and_peak
from tests.ranks import Job

GPT_700M = f"""{MOCK} --num-layers 24 --hidden-size 1536 --num-attention-heads 16 --seq-length 2048
    --vocab-size 50256 --micro-batch-size 4 --fp16 --loss-scale 1024"""
LLAMA_70B = f"""{LLAMA_8B} --num-layers 80 --hidden-size 8192 --ffn-hidden-size 28672
    --num-attention-heads 64 {TENSOR} 8 --sequence-parallel {SHARDED} --global-batch-size 16"""
SHARDED_70B = f"""{LLAMA_70B} {TENSOR} 1 {FSDP} --global-batch-size 128"""
INTERLEAVED = "--num-layers-per-virtual-pipeline-stage"
LAYOUTS = {  # flags, rank, world size
    "124M": (f"{GPT_124M} {NO_DROPOUT}", 0, 1),
    "124M, fp32, eager": (f"{GPT_124M.replace('--bf16', '')} {EAGER}", 0, 1),
    "700M, data 8": (f"{GPT_700M} {SHARDED} --global-batch-size 64", 3, 8),
    "700M, tensor 2, eager": (f"{GPT_700M} {TENSOR} 2 {EAGER} {MASKED}", 1, 2),
    "8B, recomputed, eager": (f"{LLAMA_8B} {SHARDED} {FULL} {EAGER}", 0, 64),
    "8B, recomputed, masked": (f"{LLAMA_8B} {SHARDED} {FULL} {MASKED}", 0, 64),
    "8B, last stage": (f"{LLAMA_8B} {SHARDED} {PIPELINE} 4 --global-batch-size 16 {MASKED}", 7, 8),
    "8B, context 4, eager": (
        f"{LLAMA_8B} {SHARDED} {CONTEXT} 4 {TENSOR} 2 --sequence-parallel --seq-length 32768 "
        f"--grad-reduce-in-bf16 {EAGER}", 5, 16,
    ),
    "70B, first stage": (f"{LLAMA_70B} {PIPELINE} 4", 0, 64),
    "70B, interleaved": (f"{LLAMA_70B} {PIPELINE} 4 {INTERLEAVED} 5", 24, 64),
    "70B, last stage, eager": (f"{LLAMA_70B} {PIPELINE} 4 {EAGER}", 63, 64),
    "70B, fully sharded": (f"{SHARDED_70B} {FULL}", 5, 64),
    "70B, fully sharded, tensor 8, FP8": (
        f"{LLAMA_70B} {FSDP} {FULL} --fp8-format hybrid {BF16_MOMENTS}", 9, 64,
    ),
    "8B, FP8": (f"{LLAMA_8B} --num-layers 8 --fp8-format hybrid {SHARDED}", 0, 8),
    "70B, zero bubble": (f"{LLAMA_70B} {PIPELINE} 4 {ZERO_BUBBLE} {FSDP}", 40, 64),
    "70B, zero bubble in a V": (f"{LLAMA_70B} {PIPELINE} 4 {ZERO_BUBBLE}-v", 0, 64),
}  # fmt: skip


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_plan_is_at_most_5_percent_above_the_peak_and_never_under_it(name):
    plan, peak = on_the_gpu(Job(1, plan_and_peak, *LAYOUTS[name]).wait(900)).results[0]
    print(f"{name}: plan {plan.total / 1e9:.2f} GB, peak {peak / 1e9:.2f} GB; {plan}")
    assert peak <= plan.total <= 1.05 * peak
    assert "sharded" not in name or peak < 80e9


def _peak_reserved(flags, rank, world_size):
    """What the process takes from the device, with graphs' pools and all that torch has cached."""
    lone_rank.pretrain(flags, rank, world_size)
    return torch.cuda.max_memory_reserved()


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("124M", "--global-batch-size 64"),
        ("124M", "--global-batch-size 32 --optimizer muon"),
        ("700M, data 8", "--global-batch-size 96"),
        ("700M, data 8", f"--num-layers 4 {PIPELINE} 4 {TENSOR} 2 --sequence-parallel {EAGER}"),
    ],
)
def test_graphs_add_under_5_percent_to_the_peak_of_a_run_with_validations(name, flags):
    layout, *place = LAYOUTS[name]
    flags = f"{layout} {flags} --train-iters 5 --eval-interval 3"
    with_graphs, without = (
        on_the_gpu(Job(1, _peak_reserved, f"{flags} {more}", *place).wait(900)).results[0]
        for more in ("", NO_GRAPHS)
    )
    print(f"{name}: {with_graphs / 1e9:.2f} GB with graphs, {without / 1e9:.2f} without")
    assert with_graphs < 1.05 * without


def _count_allocations():
    lone_rank.leave_the_weights_undrawn()
    return at_each_step(lambda: torch.cuda.memory_stats()["allocated_bytes.all.allocated"])


@pytest.mark.parametrize(
    "flags",
    [
        f"{LLAMA_8B} --num-layers 4",
        f"{LLAMA_8B} --num-layers 4 {EAGER}",
        f"{GPT_124M} {EAGER}",  # with dropout, and several samples to pack
        f"{GPT_124M.replace('--bf16', '')} {NO_DROPOUT} {EAGER}",
    ],
    ids=["8B", "8B, eager", "124M, dropout, eager", "124M, fp32, eager"],
)
def test_document_masks_allocate_at_most_a_fifth_more(flags):
    runs = (
        train(f"{flags} {more} {NO_GRAPHS}", before=_count_allocations) for more in ("", MASKED)
    )
    plain, masked = (run.results[0][-1] - run.results[0][-2] for run in runs)
    print(f"with masks {masked / 1e9:.1f} GB a step, without {plain / 1e9:.1f}")
    assert 0 < masked <= 1.2 * plain
