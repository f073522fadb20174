"""A model of an H100's step, for ours and for compiled transformers, from counts alone.

python -m tests.cuda.driver python -m benchmarks.cuda_model [ROW ...] [--kernels N]

Both run for real on the host, against a driver that does nothing. No time on a GPU is measured.
"""

import argparse
import io
import json
import runpy
import statistics
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from itertools import pairwise

import torch

from benchmarks.counting import Counting
from benchmarks.measure import ROOT, ours, peer
from benchmarks.rows import ROWS
from benchmarks.speed import flops_of_step
from tests.cuda import driver

MODELLED_ROWS = ["gpu-124m", "gpu-700m", "gpu-llama-8b"]
# What an H100 SXM is assumed to sustain, of its 989 TFLOP/s and 3.35 TB/s.
PRODUCT_RATE, ATTENTION_RATE, BYTE_RATE, PEAK_RATE = 700e12, 350e12, 3e12, 989e12
LAUNCH_SECONDS = 3e-6  # of the host, in a real driver
UNTIMED_STEPS, TIMED_STEPS = 3, 21


@dataclass(frozen=True)
class Step:
    launches: int
    host_seconds: float
    product_flops: int
    attention_flops: int
    moved: dict[str, int]
    peak_bytes: int

    @property
    def bytes(self) -> int:
        return sum(self.moved.values())

    @property
    def host(self) -> float:
        return self.host_seconds + self.launches * LAUNCH_SECONDS

    @property
    def device(self) -> float:
        arithmetic = self.product_flops / PRODUCT_RATE + self.attention_flops / ATTENTION_RATE
        return arithmetic + self.bytes / BYTE_RATE


class _StepLog(io.StringIO):
    """Stands in for standard output. Each logged step ends a span, and the last one is counted."""

    def __init__(self) -> None:
        super().__init__()
        self.marks: list[tuple[float, int]] = []
        self.counting, self.peak_bytes = Counting(), 0

    def write(self, text: str) -> int:
        if "elapsed time" in text:
            self.marks.append((time.perf_counter(), driver.count("launches")))
            if len(self.marks) == UNTIMED_STEPS:  # the compiler's trials are over
                torch.cuda.reset_peak_memory_stats()
            elif len(self.marks) == UNTIMED_STEPS + TIMED_STEPS:
                self.peak_bytes = torch.cuda.max_memory_allocated()
                self.counting.start()
            elif len(self.marks) > UNTIMED_STEPS + TIMED_STEPS:
                self.counting.stop()
        return super().write(text)


def count_here(module: str, *words: str) -> None:
    sys.argv, sys.stdout = [module, *words, str(UNTIMED_STEPS + TIMED_STEPS + 1)], _StepLog()
    runpy.run_module(module, run_name="__main__")
    log, sys.stdout = sys.stdout, sys.__stdout__
    if "without compilation" in log.getvalue():
        raise SystemExit(log.getvalue())
    times, launches = zip(*log.marks[UNTIMED_STEPS - 1 : -1], strict=True)
    seconds = statistics.median(after - before for before, after in pairwise(times))
    counts = vars(log.counting.counts) | {"moved": dict(log.counting.counts.moved)}
    step = Step(launches[-1] - launches[-2], seconds, **counts, peak_bytes=log.peak_bytes)
    print(json.dumps(asdict(step)))


def count(words: list[str]) -> Step:
    command = [sys.executable, "-m", "benchmarks.cuda_model", "--here", *words]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{done.stdout}{done.stderr[-5000:]}\n{words[0]} failed")
    return Step(**json.loads(done.stdout.splitlines()[-1]))


def compare(name: str, kernels: int, with_peer: bool) -> None:
    row = ROWS[name]
    commands = {"megatron_lite": ours(row, row.gpu_precision)}
    commands |= {"transformers": peer(row, row.gpu_precision)} if with_peer else {}
    steps = {label: count(words) for label, words in commands.items()}
    print(f"\n{name}: {row}")
    heads = "launches  TFLOP  moved GB  peak GB  host ms  device ms  host/device  tokens/s  of peak"
    print(f"{'':14}{heads}")
    for label, step in steps.items():
        seconds = max(step.host, step.device)
        print(
            f"{label:14}{step.launches:8}{(step.product_flops + step.attention_flops) / 1e12:7.1f}"
            f"{step.bytes / 1e9:10.1f}{step.peak_bytes / 1e9:9.1f}{1e3 * step.host:9.1f}"
            f"{1e3 * step.device:11.1f}{step.host / step.device:13.2f}{row.tokens / seconds:10,.0f}"
            f"{flops_of_step(row) / seconds / PEAK_RATE:9.0%}"
        )
    if with_peer:
        mine, theirs = steps.values()
        print(
            f"of the peer's: bytes {mine.bytes / theirs.bytes:.2f}, "
            f"peak {mine.peak_bytes / theirs.peak_bytes:.2f}",
            flush=True,
        )
    for label, step in steps.items():
        for kernel in sorted(step.moved, key=lambda kernel: -step.moved[kernel])[:kernels]:
            print(f"  {label:14}{step.moved[kernel] / 1e9:8.2f} GB  {kernel[:110]}")


def main() -> None:
    if sys.argv[1:2] == ["--here"]:
        return count_here(*sys.argv[2:])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(MODELLED_ROWS)}")
    parser.add_argument("--kernels", type=int, default=0, help="list those that move the most")
    parser.add_argument("--no-peer", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.rows) - set(ROWS):
        parser.error(f"no row {', '.join(unknown)}; use {', '.join(MODELLED_ROWS)}")
    if not driver.is_loaded():
        parser.error("this runs under the simulated driver; use `make bench-cuda-model`")
    print(f"A model, not a measurement. torch {torch.__version__}")
    for name in args.rows or MODELLED_ROWS:
        compare(name, args.kernels, not args.no_peer)


if __name__ == "__main__":
    main()
