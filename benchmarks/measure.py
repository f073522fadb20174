"""Timing real training commands from the outside, by the lines that they log.

Commands that are compared take turns, a step each, while the others are suspended. So a machine
whose speed drifts, as a shared one's does, slows them all alike.
"""

import json
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.rows import Row

ROOT = Path(__file__).resolve().parent.parent
OUR_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
UNTIMED_STEPS = 2  # the first compiles, and the second is the first to find Adam's states in place


@dataclass(frozen=True)
class Command:
    words: Sequence[str]  # a module and its arguments, to which the number of steps is appended
    ranks: int = 1
    environment: Mapping[str, str] = field(default_factory=dict)
    root: Path = ROOT


@dataclass
class Measurement:
    seconds: list[float] = field(default_factory=list)  # of each step; the first from the launch
    peak_bytes: int = 0  # of the largest rank

    @property
    def timed(self) -> list[float]:
        return self.seconds[UNTIMED_STEPS:]

    @property
    def step_seconds(self) -> float:
        return statistics.median(self.timed)

    def ratios_over(self, other: "Measurement") -> list[float]:
        """How many times as quick each step was as the other's in the same round."""
        return [theirs / ours for ours, theirs in zip(self.timed, other.timed, strict=True)]


def ours(row: Row, precision: str, flags: str = "", data_ranks: int = 1) -> list[str]:
    words = ["pretrain_gpt", *row.flags(data_ranks), *flags.split()]
    if "--no-compile" not in words:
        words.append("--force-compile")  # the few timed steps stand for a long run
    half = {"fp32": "", "bf16": "--bf16", "fp16": "--fp16 --loss-scale 1024"}[precision]
    return [*words, *half.split(), "--train-iters"]


def peer(row: Row, precision: str) -> list[str]:
    return ["benchmarks.peer", json.dumps(asdict(row)), precision]


def launcher(ranks: int) -> list[str]:
    """The words between `python` and a program that start it on this many ranks of one node."""
    if ranks == 1:
        return []
    return [str(ROOT / "tools" / "torchrun.py"), "--nproc-per-node", str(ranks)]


def race(commands: Sequence[Command], timed_steps: int) -> list[Measurement]:
    results, steps = [Measurement() for _ in commands], UNTIMED_STEPS + timed_steps
    with ExitStack() as stack:
        turns = [_turns(*each, steps, stack) for each in zip(commands, results, strict=True)]
        for turn in turns * (steps + 1):
            next(turn, None)
    return results


def _turns(command: Command, result: Measurement, steps: int, stack: ExitStack) -> Iterator[None]:
    """Runs the command, and yields with its ranks suspended each time that it logs a step."""
    words = launcher(command.ranks)
    start, output, ranks = time.perf_counter(), "", []
    process = subprocess.Popen(
        [sys.executable, *words, "-m", "benchmarks.watched", *command.words, str(steps)],
        cwd=command.root, env={**os.environ, **command.environment},
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
    )  # fmt: skip

    def tell_ranks(number: int) -> None:
        for pid in ranks if process.poll() is None else ():
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    stack.callback(tell_ranks, signal.SIGKILL)  # if another command fails, none stays suspended
    for line in process.stdout or ():
        output += line
        ranks += map(int, re.findall(r"process id: (\d+)", line))
        if "elapsed time" in line:
            tell_ranks(signal.SIGSTOP)
            result.seconds.append(time.perf_counter() - start)
            yield
            start = time.perf_counter()
            tell_ranks(signal.SIGCONT)
    if process.wait() or "running without" in output:
        raise SystemExit(f"{output[-3000:]}\n{command.words[0]} ended with status {process.poll()}")
    result.peak_bytes = max(map(int, re.findall(r"peak bytes: (\d+)", output)))
