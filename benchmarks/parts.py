"""What Muon adds to a step, what a window takes from attention, and a recurrence's time, on CPUs.

python -m benchmarks.parts [muon] [window] [recurrence]
"""

import sys
import time
from collections.abc import Callable
from dataclasses import replace
from statistics import median

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.measure import Command, ours, race
from benchmarks.rows import GPT2
from megatron_lite.kernels import compiler
from megatron_lite.kernels.attention import attend
from megatron_lite.kernels.recurrent import gated_delta_rule, gated_linear_attention
from megatron_lite.runtime.allocator import keep_freed_memory

STEP_TOKENS, SEQUENCE, WINDOW = 32_768, 4096, 256


def muon() -> None:
    """Its work does not depend on the tokens, so it is timed in steps that have next to none."""
    few = replace(GPT2, sequence=16, micro_batch=1)

    def added(ranks: int, **environment: str) -> float:
        flags = [
            f"--no-compile --use-distributed-optimizer --optimizer {x}" for x in ("adam", "muon")
        ]
        commands = [Command(ours(few, "fp32", each, ranks), ranks, environment) for each in flags]
        adam, with_muon = race(commands, 2)
        return with_muon.step_seconds - adam.step_seconds

    one, two = race([Command(ours(replace(GPT2, microbatches=n), "fp32")) for n in (1, 2)], 2)
    step = one.step_seconds + (two.step_seconds - one.step_seconds) * (
        STEP_TOKENS / GPT2.tokens - 1
    )
    more = added(1)
    print(f"GPT-2 124M in fp32: Muon adds {more:.1f} s, or {more / step:.1%} of the {step:.0f} s")
    print(f"  that {STEP_TOKENS:,} tokens would take, going by steps of one and two microbatches")
    alone, shared = (added(ranks, OMP_NUM_THREADS="1") for ranks in (1, 2))
    print(f"With one core a rank it adds {alone:.1f} s alone, and {shared:.1f} s on two data ranks")


def window() -> None:
    q, k, v = (torch.randn(SEQUENCE, 1, 12, 64, requires_grad=True) for _ in range(3))
    keep_freed_memory(q.device)

    def seconds(window: int) -> float:
        start = time.perf_counter()
        attend(q, k, v, window=window).backward(v)
        return time.perf_counter() - start

    for is_compiled in (True, False):
        compiler.set_compilation(is_compiled)
        shares = [seconds(WINDOW) / seconds(0) for _ in range(8)][1:]
        print(
            f"{'Compiled' if is_compiled else 'Eager'}: at sequence {SEQUENCE}, a window of "
            f"{WINDOW} takes {median(shares):.2f} ({min(shares):.2f}, {max(shares):.2f}) as long"
        )


def recurrence() -> None:
    """Time forward and backward of both rules, and of transformers' chunked delta rule."""
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    keep_freed_memory(torch.device("cpu"))
    print(f"CPU time at sequence {SEQUENCE}, with 8 heads of 64:")
    for dtype in (torch.float32, torch.bfloat16):
        for groups in (4, 8):
            q, k = F.normalize(torch.randn(2, SEQUENCE, 1, groups, 64), dim=-1).to(dtype)
            v = torch.randn(SEQUENCE, 1, 8, 64).to(dtype)
            log_decay = -0.1 * torch.rand(SEQUENCE, 1, 8)
            inputs = [q, k, v, log_decay, torch.rand(SEQUENCE, 1, 8)]
            linear = _cpu_seconds(gated_linear_attention, inputs[:4])
            delta = _cpu_seconds(gated_delta_rule, inputs)
            theirs = _cpu_seconds(torch_chunk_gated_delta_rule, [x.transpose(0, 1) for x in inputs])
            print(
                f"  {dtype}, {groups} groups: linear attention {linear:.3f} s, the delta rule "
                f"{delta:.3f} s, transformers' {theirs:.3f} s ({theirs / delta:.1f} times as long)"
            )


def _cpu_seconds(rule: Callable[..., tuple[Tensor, ...]], inputs: list[Tensor]) -> float:
    """The median CPU time of a recurrence's forward and backward pass, after a first one."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    times = []
    for _ in range(6):
        start = time.process_time()
        y, _ = rule(*leaves)
        torch.autograd.grad(y, leaves, y)
        times.append(time.process_time() - start)
    return median(times[1:])


PARTS = {"muon": muon, "window": window, "recurrence": recurrence}

if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        PARTS[name]()
