"""A model of an H100's step, for ours and for its compiled peers, from counts alone.

python -m tests.cuda.driver python -m benchmarks.cuda_model [ROW ...] [--kernels N]

All run for real on the host, against a driver that does nothing. No time on a GPU is measured.
"""

import argparse
import io
import json
import runpy
import statistics
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import torch

from benchmarks.counting import Counting
from benchmarks.measure import ROOT, ours, peer
from benchmarks.rows import ROWS, Row
from benchmarks.speed import flops_of_step
from tests.cuda import driver

MODELLED_ROWS = [
    "gpu-124m",
    "gpu-700m",
    "gpu-llama-8b",
    "gpu-llama-8b-fp8",
    "gpu-experts",
    "gpu-experts-fp8",
]
# What an H100 SXM is assumed to sustain, of its 989 TFLOP/s in bf16 and 3.35 TB/s.
PEAK_RATE = 989e12
BYTE_RATE = 3e12
FLOP_RATES = {
    "product": 700e12,
    "FP8 product": 1300e12,
    "cudnn": 510e12,
    "flash": 300e12,
    "efficient": 150e12,
}
# What a real driver is assumed to cost the host: for a launch, and for each kernel in a graph.
LAUNCH_SECONDS = 3e-6
GRAPH_KERNEL_SECONDS = 0.2e-6

UNTIMED_STEPS = 3
TIMED_STEPS = 21
OURS = "megatron_lite"
WITHOUT_GRAPHS = "  without graphs"


@dataclass(frozen=True)
class Step:
    """The counts of one training step, and the times that the model derives from them."""

    launches: int
    host_seconds: float  # measured, with a driver that costs nothing
    flops: dict[str, int]  # by the keys of FLOP_RATES
    moved: dict[str, int]  # bytes, by the kernel's name
    peak_bytes: int  # that the process has reserved, since a graph's replay allocates nothing
    graph_kernels: int = 0

    @property
    def bytes(self) -> int:
        return sum(self.moved.values())

    @property
    def host(self) -> float:
        """The host's seconds, with the assumed cost of a real driver."""
        driver_seconds = self.launches * LAUNCH_SECONDS + self.graph_kernels * GRAPH_KERNEL_SECONDS
        return self.host_seconds + driver_seconds

    @property
    def device(self) -> float:
        """The GPU's seconds, for arithmetic and memory traffic that do not overlap."""
        arithmetic = sum(flops / FLOP_RATES[kind] for kind, flops in self.flops.items())
        return arithmetic + self.bytes / BYTE_RATE

    @property
    def seconds(self) -> float:
        """The step's seconds. The host runs ahead of the GPU, so the slower one sets them."""
        return max(self.host, self.device)

    @property
    def attention(self) -> str:
        """The names of the attention kernels that ran."""
        return "+".join(kind for kind in self.flops if "product" not in kind)


class _Mark(NamedTuple):
    """The process's totals at the end of a step."""

    cpu_seconds: float
    launches: int


class _StepLog(io.StringIO):
    """Stands in for standard output. Each logged step ends a span, and the last one is counted."""

    def __init__(self) -> None:
        super().__init__()
        self.marks: list[_Mark] = []
        self.counting = Counting()
        self.peak_bytes = 0

    def write(self, text: str) -> int:
        if "elapsed time" in text:
            self.marks.append(_Mark(time.process_time(), driver.count("launches")))
            if len(self.marks) == UNTIMED_STEPS:  # the compiler's trials and the captures are over
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
            elif len(self.marks) == UNTIMED_STEPS + TIMED_STEPS:
                self.peak_bytes = torch.cuda.max_memory_reserved()
                self.counting.start()
            elif len(self.marks) > UNTIMED_STEPS + TIMED_STEPS:
                self.counting.stop()
        return super().write(text)


def count_here(module: str, *words: str) -> None:
    """Run a training module in this process, and print its `Step` as JSON."""
    steps = UNTIMED_STEPS + TIMED_STEPS + 1  # counting is slow, so it has a step of its own
    log = _StepLog()
    sys.argv = [module, *words, str(steps)]
    sys.stdout = log
    runpy.run_module(module, run_name="__main__")
    sys.stdout = sys.__stdout__
    output = log.getvalue()
    if "without compilation" in output or "going on without" in output:
        raise SystemExit(output)

    marks = log.marks[UNTIMED_STEPS - 1 : -1]  # those that begin or end a timed step
    step_seconds = [after.cpu_seconds - before.cpu_seconds for before, after in pairwise(marks)]
    step = Step(
        launches=marks[-1].launches - marks[-2].launches,
        host_seconds=statistics.median(step_seconds),
        flops=dict(log.counting.counts.flops),
        moved=dict(log.counting.counts.moved),
        peak_bytes=log.peak_bytes,
    )
    print(json.dumps(asdict(step)))


def count(words: list[str]) -> Step:
    """Count a step of a training command, in a new process."""
    command = [sys.executable, "-m", "benchmarks.cuda_model", "--here", *words]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{done.stdout}{done.stderr[-5000:]}\n{words[0]} failed")
    return Step(**json.loads(done.stdout.splitlines()[-1]))


def count_ours(row: Row) -> dict[str, Step]:
    """Count our step with CUDA graphs and without.

    A replay hides its kernels, so they are counted in the run without graphs.
    """
    plain = count(ours(row, row.gpu_precision, "--cuda-graph-impl none"))
    replayed = count(ours(row, row.gpu_precision))
    replayed = replace(replayed, flops=plain.flops, moved=plain.moved, graph_kernels=plain.launches)
    return {OURS: replayed, WITHOUT_GRAPHS: plain}


def count_peers(row: Row) -> dict[str, Step]:
    """Count the step of transformers, and for a GPT-2 that of `plain_gpt.py` too."""
    peers = {"transformers": count(peer(row, row.gpu_precision))}
    if not row.query_groups:
        peers["plain GPT"] = count([*peer(row, row.gpu_precision), "plain", "compiled"])
    return peers


def compare(name: str, kernels: int, with_peers: bool) -> None:
    """Print one row's table, and for each contender the `kernels` that move the most bytes."""
    row = ROWS[name]
    peers = count_peers(row) if with_peers else {}
    steps = count_ours(row) | peers
    print(f"\n{name}: {row}")
    _print_table(row, steps)

    our_step = steps[OURS]
    memory = our_step.peak_bytes / steps[WITHOUT_GRAPHS].peak_bytes
    print(f"peak over that without graphs: {memory:.3f}")
    if peers:
        host = our_step.host / min(step.host for step in peers.values())
        speed = min(step.seconds for step in peers.values()) / our_step.seconds
        print(f"over the best peer in each: host's time {host:.2f}, speed {speed:.2f}", flush=True)
    for label, step in steps.items():
        largest_first = sorted(step.moved.items(), key=lambda item: item[1], reverse=True)
        for kernel, moved in largest_first[:kernels]:
            print(f"  {label:17}{moved / 1e9:8.2f} GB  {kernel[:110]}")


def _print_table(row: Row, steps: dict[str, Step]) -> None:
    heads = "attention  launches  TFLOP  moved GB  peak GB  host ms  device ms  host/device"
    print(f"{'':17}{heads}  tokens/s  of peak")
    for label, step in steps.items():
        print(
            f"{label:17}"
            f"{step.attention:>9}"
            f"{step.launches:10}"
            f"{sum(step.flops.values()) / 1e12:7.1f}"
            f"{step.bytes / 1e9:10.1f}"
            f"{step.peak_bytes / 1e9:9.1f}"
            f"{1e3 * step.host:9.1f}"
            f"{1e3 * step.device:11.1f}"
            f"{step.host / step.device:13.2f}"
            f"{row.tokens / step.seconds:10,.0f}"
            f"{flops_of_step(row) / step.seconds / PEAK_RATE:9.0%}"
        )


def main() -> None:
    if sys.argv[1:2] == ["--here"]:  # as `count` starts it
        count_here(*sys.argv[2:])
        return

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(MODELLED_ROWS)}")
    parser.add_argument("--kernels", type=int, default=0, help="list those that move the most")
    parser.add_argument("--no-peer", action="store_true")
    args = parser.parse_args()
    unknown = set(args.rows) - set(ROWS)
    if unknown:
        parser.error(f"no row {', '.join(unknown)}; use {', '.join(MODELLED_ROWS)}")
    if not driver.is_loaded():
        parser.error("this runs under the simulated driver; use `make bench-cuda-model`")
    print(f"A model, not a measurement. torch {torch.__version__}")
    for name in args.rows or MODELLED_ROWS:
        compare(name, args.kernels, with_peers=not args.no_peer)


if __name__ == "__main__":
    main()
