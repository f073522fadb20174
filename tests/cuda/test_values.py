"""The CUDA path with real values: Megatron's curves, and the CPU path's gradients."""

import pytest
import torch

from megatron_lite.kernels import grouped, matmul
from megatron_lite.kernels.document_mask import Mask
from tests import ranks as on_cpu
from tests.cuda.helpers import (
    BF16_MOMENTS,
    CONTEXT,
    EAGER,
    EXPERT,
    FSDP,
    FULL,
    INTERLEAVED,
    MASKED,
    NGRAMS,
    NO_GRAPHS,
    PIPELINE,
    SEQUENCE,
    SHARDED,
    TENSOR,
    TINY,
    TINY_EXPERTS,
    TINY_LATENT,
    TINY_LLAMA,
    ZERO_BUBBLE,
    saved_tensors,
    with_values,
)
from tests.faults import inject, replace
from tests.model.helpers import CLAMPED, GATED_SINKS, LATENT_EXPERTS, ONE_GROUP
from tests.model.hybrids.helpers import RECURRENT_SIZES
from tests.ranks import ROOT, assert_follows, recorded

# With no momentum, a checkpoint's first moments are the last step's gradients. With so large an
# epsilon the first step is one of plain descent, which does not magnify rounding as Adam's does.
TWO_STEPS = f"""{TINY} --train-iters 2 --attention-dropout 0 --clip-grad 0 --adam-beta1 0
    --adam-eps 1 --lr 0.03"""
MUON = "--optimizer muon --muon-momentum 0 --muon-fp32-matmul-prec high --lr 1e-3"
FP16 = "--fp16 --loss-scale 1024"
EXTRA_LOSSES = "--z-loss-coeff 0.01 --final-logit-softcapping 5"
BY_BLOCK = "--fp8-e4m3 --fp8-recipe blockwise --hidden-size 128 --ffn-hidden-size 648"
FP8_EXPERTS = f"--bf16 {TINY_EXPERTS} --fp8-hybrid"
HYBRID = f"{RECURRENT_SIZES} --num-layers 4 --hybrid-layer-pattern MG*-"
SINKS = "--softmax-type learnable"
QK_CLIP = "--qk-clip --qk-clip-threshold 0.02"
EVERY_EXAMPLE = f"--recipe {ROOT}/tests/model/recipes/every_example.py"

# Of a gradient's norm. The two paths round at different places, and in FP8 or with a router, a
# value that rounds the other way moves far.
IN_FP32, IN_FP16, IN_BF16, COARSE = 1e-5, 4e-3, 3e-2, 0.15

CASES = {  # tolerance, ranks, flags
    "fp32": (IN_FP32, 1, EAGER),
    "fp32, compiled, documents": (IN_FP32, 1, f"{MASKED} --reset-position-ids {EXTRA_LOSSES}"),
    "fp32, Llama, documents": (IN_FP32, 1, f"{EAGER} {TINY_LLAMA} {MASKED} {EXTRA_LOSSES}"),
    "fp32, tiles": (IN_FP32, 1, f"{EAGER} {MASKED} --attention-dropout 0.2 --window-size 7,0"),
    "fp32, latent": (IN_FP32, 1, f"{EAGER} {TINY_LATENT} --mtp-num-layers 1"),
    "fp32, experts": (IN_FP32, 1, f"{EAGER} {TINY_EXPERTS}"),
    "fp32, Muon": (IN_FP32, 1, f"{EAGER} {TINY_LLAMA} {MUON}"),
    "fp32, a recipe": (IN_FP32, 1, f"{EAGER} {EVERY_EXAMPLE}"),
    "fp32, n-grams, pipeline": (IN_FP32, 2, f"{EAGER} {NGRAMS} {MASKED} {PIPELINE} 2"),
    "fp32, hybrid, documents": (IN_FP32, 1, f"{EAGER} {HYBRID} {MASKED}"),
    "bf16, hybrid, compiled": (IN_BF16, 1, f"--bf16 {HYBRID}"),
    "bf16, cuDNN": (IN_BF16, 1, f"{EAGER} --bf16"),
    "bf16, cuDNN, compiled": (IN_BF16, 1, "--bf16"),
    "bf16, documents": (IN_BF16, 1, f"{EAGER} --bf16 {MASKED} --kv-channels 20"),
    "bf16, documents, compiled": (
        IN_BF16, 1, f"--bf16 {TINY_LLAMA} {MASKED} --qk-layernorm {BF16_MOMENTS}",
    ),
    "bf16, latent, compiled": (IN_BF16, 1, f"--bf16 {TINY_LATENT}"),
    "bf16, latent, documents": (IN_BF16, 1, f"{EAGER} --bf16 {TINY_LATENT} {MASKED}"),
    "fp16, flash, window": (IN_FP16, 1, f"{EAGER} {FP16} {TINY_LLAMA} --window-size 7,0 {FULL}"),
    "fp16, flash, window, documents, compiled": (IN_FP16, 1, f"{FP16} {MASKED} --window-size 7,0"),
    "fp32, sinks, a gate and QK-Clip": (IN_FP32, 1, f"{EAGER} {GATED_SINKS} {QK_CLIP}"),
    "fp32, sinks, tiles": (IN_FP32, 1, f"{EAGER} {SINKS} {MASKED} {CLAMPED}"),
    "bf16, sinks, cuDNN, compiled": (IN_BF16, 1, f"--bf16 {TINY_LLAMA} {GATED_SINKS}"),
    "bf16, sinks, latent": (IN_BF16, 1, f"{EAGER} --bf16 {TINY_LATENT} {SINKS} {QK_CLIP}"),
    "fp16, sinks, flash, window": (IN_FP16, 1, f"{EAGER} {FP16} {SINKS} --window-size 7,0"),
    "fp16, sinks, flash, documents, compiled": (IN_FP16, 1, f"{FP16} {SINKS} {MASKED} {QK_CLIP}"),
    "FP8 latent experts": (COARSE, 1, f"{EAGER} {FP8_EXPERTS} {LATENT_EXPERTS}"),
    "one query group on two ranks, and QK-Clip": (
        IN_FP32, 2, f"{EAGER} {TENSOR} 2 {ONE_GROUP} {GATED_SINKS} {QK_CLIP}",
    ),
    "latent experts, split and sharded, and QK-Clip": (
        IN_FP32, 2, f"{EAGER} {TINY_EXPERTS} {LATENT_EXPERTS} {EXPERT} {SHARDED} {QK_CLIP}",
    ),
    "bf16, idle experts": (
        COARSE, 1, f"{EAGER} --bf16 {TINY_EXPERTS} --num-experts 64 --seq-length 16",
    ),
    "FP8 by tensor": (COARSE, 1, f"{EAGER} {TINY_LLAMA} --fp8-hybrid --ffn-hidden-size 88"),
    "FP8 by tensor, compiled": (COARSE, 1, f"--bf16 {TINY_LLAMA} --fp8-hybrid"),
    "FP8 by row": (COARSE, 1, f"{EAGER} --bf16 --fp8-e4m3 --fp8-recipe rowwise"),
    "FP8 by block": (COARSE, 1, f"{EAGER} {BY_BLOCK}"),
    "FP8 by block, compiled": (COARSE, 1, f"--bf16 {BY_BLOCK} --num-layers 1"),
    "FP8 experts": (COARSE, 1, f"{EAGER} {FP8_EXPERTS} --num-experts 32 --moe-ffn-hidden-size 24"),
    "FP8 experts, split, compiled": (COARSE, 2, f"{FP8_EXPERTS} {EXPERT} --num-layers 1"),
    "data": (IN_FP32, 2, f"{EAGER} --global-batch-size 8"),
    "data, sharded optimizer": (IN_FP32, 2, f"{EAGER} {SHARDED} --global-batch-size 12 {MASKED}"),
    "data, fully sharded, Muon": (
        IN_FP32, 2, f"{EAGER} {FSDP} --num-layers 3 --global-batch-size 8 {MUON}",
    ),
    "data, reduced in bf16": (IN_BF16, 2, f"{EAGER} --bf16 {FSDP} --grad-reduce-in-bf16"),
    "tensor": (IN_FP32, 2, f"{EAGER} {TENSOR} 2"),
    "sequence, compiled": (IN_FP32, 2, f"{SEQUENCE} {TINY_LLAMA}"),
    "context": (IN_FP32, 2, f"{EAGER} {CONTEXT} 2 {MASKED}"),
    "pipeline, interleaved": (IN_FP32, 2, f"{EAGER} {INTERLEAVED} --num-layers 4"),
    "pipeline, zero bubble": (IN_FP32, 2, f"{EAGER} {PIPELINE} 2 {ZERO_BUBBLE}"),
    "experts and sequence, compiled": (
        IN_FP32, 2, f"{TINY_EXPERTS} {EXPERT} {SEQUENCE} --expert-tensor-parallel-size 1 {FULL}",
    ),
    "one expert a rank, compiled": (
        IN_BF16, 2, f"--bf16 {TINY_EXPERTS} --num-layers 1 --num-experts 2 {EXPERT}",
    ),
    "experts in bf16, with a capacity": (
        COARSE, 2, f"{EAGER} --bf16 {TINY_EXPERTS} {EXPERT} --moe-expert-capacity-factor 1.2",
    ),
}  # fmt: skip


def worst_error(folder, ranks, flags, fault=None):
    """Of any parameter's gradient on the CUDA path, as a share of the CPU's; and its name."""
    flags = f"{TWO_STEPS} {flags}"
    with_values(f"{flags} --save {folder}/cuda", ranks, before=fault)
    on_cpu.train(f"{flags} --save {folder}/cpu", ranks).succeeded()
    actual = saved_tensors(folder / "cuda", "exp_avg", "momentum")
    expected = saved_tensors(folder / "cpu", "exp_avg", "momentum")
    assert actual.keys() == expected.keys()
    errors = {name: (actual[name] - x).norm() / x.norm() for name, x in expected.items() if x.any()}
    return max((error.nan_to_num(torch.inf).item(), name) for name, error in errors.items())


@pytest.mark.parametrize("case", CASES)
def test_each_gradient_is_the_cpu_paths(case, tmp_path):
    tolerance, ranks, flags = CASES[case]
    error, name = worst_error(tmp_path, ranks, flags)
    print(f"{case}: {error:.1e} in {name}")
    assert error <= tolerance, name


def _trust_the_matrices_of_idle_experts():
    replace(grouped, "_zero_idle_experts", lambda terms, ends: terms)


def _add_to_the_last_steps_gradient():
    inject(matmul, "_addmm_fp32", instead=lambda add, total, a, b, beta: add(total, a, b, 1))


def _forget_a_documents_start():
    def faulty(make, starts, *rest):
        last = starts[:, -1:]
        return make(starts.where(starts != last, starts.gather(1, (last - 1).relu().long())), *rest)

    inject(Mask, "of", instead=faulty)


@pytest.mark.parametrize(
    ("fault", "case"),
    [
        (_trust_the_matrices_of_idle_experts, "bf16, idle experts"),
        (_add_to_the_last_steps_gradient, "bf16, cuDNN"),
        (_forget_a_documents_start, "bf16, documents"),
    ],
)
def test_a_planted_fault_is_caught(fault, case, tmp_path):
    tolerance, ranks, flags = CASES[case]
    flags += f" --no-check-for-nan-in-loss-and-grad {NO_GRAPHS}"  # no other guard is to catch it
    assert worst_error(tmp_path, ranks, flags, fault)[0] > 2 * tolerance


@pytest.mark.parametrize(
    "name",
    ["gpt2", "gpt2_packed", "llama_blend", "llama_muon", "mixtral", "qwen3_moe", "deepseek"],
)
def test_each_reference_run_is_met(name):
    assert_follows(with_values(f"{recorded(name)['flags']} {EAGER}"), name)
