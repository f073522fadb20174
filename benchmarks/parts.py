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

STEP_TOKENS = 32_768
SEQUENCE = 4096
WINDOW = 256


def muon() -> None:
    """Time what Muon adds to a step of GPT-2, on one rank and on two."""
    step = _seconds_of_full_step()
    added = _seconds_added_by_muon(ranks=1)
    print(f"GPT-2 124M in fp32: Muon adds {added:.1f} s, or {added / step:.1%} of the {step:.0f} s")
    print(f"  that {STEP_TOKENS:,} tokens would take, going by steps of one and two microbatches")
    alone = _seconds_added_by_muon(ranks=1, OMP_NUM_THREADS="1")
    shared = _seconds_added_by_muon(ranks=2, OMP_NUM_THREADS="1")
    print(f"With one core a rank it adds {alone:.1f} s alone, and {shared:.1f} s on two data ranks")


def _seconds_of_full_step() -> float:
    """The time of a step of STEP_TOKENS, extrapolated from steps of one and two microbatches."""
    commands = [Command(ours(replace(GPT2, microbatches=count), "fp32")) for count in (1, 2)]
    one, two = race(commands, timed_turns=2)
    microbatch_seconds = two.step_seconds - one.step_seconds
    more_microbatches = STEP_TOKENS / GPT2.tokens - 1
    return one.step_seconds + microbatch_seconds * more_microbatches


def _seconds_added_by_muon(ranks: int, **environment: str) -> float:
    """How much longer a step takes with Muon than with Adam.

    Muon's work does not depend on the tokens, so it is timed in steps that have next to none.
    """
    row = replace(GPT2, sequence=16, micro_batch=1)
    commands = []
    for optimizer in ("adam", "muon"):
        flags = f"--no-compile --use-distributed-optimizer --optimizer {optimizer}"
        commands.append(Command(ours(row, "fp32", flags, data_ranks=ranks), ranks, environment))
    with_adam, with_muon = race(commands, timed_turns=2)
    return with_muon.step_seconds - with_adam.step_seconds


def window() -> None:
    """Time forward and backward of sliding-window attention, against full causal attention."""
    shape = (SEQUENCE, 1, 12, 64)  # one sample, with GPT-2's 12 heads of 64
    q, k, v = (torch.randn(shape, requires_grad=True) for _ in range(3))
    keep_freed_memory(q.device)

    def seconds(window: int) -> float:
        start = time.perf_counter()
        attend(q, k, v, window=window).backward(v)
        return time.perf_counter() - start

    for is_compiled in (True, False):
        compiler.set_compilation(is_compiled)
        shares = [seconds(WINDOW) / seconds(window=0) for _ in range(8)]
        shares = shares[1:]  # the first round warms up
        mode = "Compiled" if is_compiled else "Eager"
        print(
            f"{mode}: at sequence {SEQUENCE}, a window of {WINDOW} takes "
            f"{median(shares):.2f} ({min(shares):.2f}, {max(shares):.2f}) as long"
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
            beta = torch.rand(SEQUENCE, 1, 8)
            inputs = [q, k, v, log_decay, beta]
            batch_first = [x.transpose(0, 1) for x in inputs]
            linear = _cpu_seconds(gated_linear_attention, [q, k, v, log_decay])
            delta = _cpu_seconds(gated_delta_rule, inputs)
            theirs = _cpu_seconds(torch_chunk_gated_delta_rule, batch_first)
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
