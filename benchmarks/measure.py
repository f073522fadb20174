"""Timing real training commands from the outside, by the lines that they log.

Commands that are compared take turns, while the others are suspended. So a machine whose speed
drifts, as a shared one's does, slows them all alike. A turn is one step, or several short ones: a
command wakes with cold caches, and runs on a little before it is suspended.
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
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from benchmarks.rows import Row

ROOT = Path(__file__).resolve().parent.parent
OUR_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
UNTIMED_TURNS = 2  # the first compiles, and the second is the first to find Adam's states in place
CPU_SECONDS_TO_STOP = 0.1  # a suspended command that uses more than this was still running
PRECISION_FLAGS = {"fp32": [], "bf16": ["--bf16"], "fp16": ["--fp16", "--loss-scale", "1024"]}


@dataclass(frozen=True)
class Command:
    """A training program to time, which logs "elapsed time" after each step."""

    words: Sequence[str]  # a module and its arguments, to which the number of steps is appended
    ranks: int = 1
    environment: Mapping[str, str] = field(default_factory=dict)
    root: Path = ROOT


@dataclass
class Measurement:
    """The step times and the peak memory of one command."""

    # Of a step, in each turn. The first turn is one step, and counts from the launch.
    seconds: list[float] = field(default_factory=list)
    cpu_seconds: list[float] = field(default_factory=list)  # of all ranks and threads; Linux only
    peak_bytes: int = 0  # of the largest rank

    @property
    def timed(self) -> list[float]:
        """The seconds of a step in each turn after the warm-up."""
        return self.seconds[UNTIMED_TURNS:]

    @property
    def step_seconds(self) -> float:
        return statistics.median(self.timed)

    def in_cpu_time(self) -> "Measurement":
        """The same measurement by CPU time, which other work on the machine disturbs less."""
        return replace(self, seconds=self.cpu_seconds)

    def ratios_over(self, other: "Measurement") -> list[float]:
        """How many times as quick each step was as the other's in the same round."""
        return [theirs / ours for ours, theirs in zip(self.timed, other.timed, strict=True)]


def ours(row: Row, precision: str, flags: str = "", data_ranks: int = 1) -> list[str]:
    """The words of a `Command` that trains the row with `pretrain_gpt.py`."""
    words = ["pretrain_gpt", *row.flags(data_ranks), *flags.split()]
    if "--no-compile" not in words:
        words.append("--force-compile")  # the few timed steps stand for a long run
    return [*words, *PRECISION_FLAGS[precision], "--train-iters"]


def peer(row: Row, precision: str) -> list[str]:
    """The words of a `Command` that trains the row with `peer.py`."""
    return ["benchmarks.peer", json.dumps(asdict(row)), precision]


def launcher(ranks: int) -> list[str]:
    """The words between `python` and a program that start it on this many ranks of one node."""
    if ranks == 1:
        return []
    return [str(ROOT / "tools" / "torchrun.py"), "--nproc-per-node", str(ranks)]


def race(commands: Sequence[Command], timed_turns: int, turn_steps: int = 1) -> list[Measurement]:
    """Run the commands in turns of `turn_steps` steps, and measure each."""
    results = [Measurement() for _ in commands]
    rounds = UNTIMED_TURNS + timed_turns
    steps = 1 + (rounds - 1) * turn_steps
    with ExitStack() as stack:
        turns = [
            _turns(command, result, steps, turn_steps, stack)
            for command, result in zip(commands, results, strict=True)
        ]
        for _ in range(rounds + 1):  # in the last pass, each command exits and tells its memory
            for turn in turns:
                next(turn, None)
    return results


def _cpu_seconds(pids: Sequence[int]) -> float:
    """The CPU time that these processes have used, or 0 where there is no /proc."""
    ticks = 0
    for pid in pids:
        with suppress(FileNotFoundError, ProcessLookupError):
            after_name = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2]
            user, system = after_name.split()[11:13]  # utime and stime, in proc(5)
            ticks += int(user) + int(system)
    return ticks / os.sysconf("SC_CLK_TCK")


def _launch(command: Command, steps: int) -> subprocess.Popen[str]:
    """Start the command under `watched.py`, with all of its output in one pipe."""
    watched = ["-m", "benchmarks.watched", *command.words, str(steps)]
    return subprocess.Popen(
        [sys.executable, *launcher(command.ranks), *watched],
        cwd=command.root,
        env={**os.environ, **command.environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def _turns(
    command: Command, result: Measurement, steps: int, turn_steps: int, stack: ExitStack
) -> Iterator[None]:
    """Run the command, and yield with its ranks suspended at the end of each turn."""
    start = time.perf_counter()
    process = _launch(command, steps)
    output = ""
    rank_pids: list[int] = []

    def signal_ranks(number: int) -> None:
        if process.poll() is not None:
            return
        for pid in rank_pids:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    stack.callback(signal_ranks, signal.SIGKILL)  # if another command fails, none stays suspended
    steps_in_turn = 1
    steps_done = 0
    cpu_at_start = 0.0
    for line in process.stdout or ():
        output += line
        rank_pids += map(int, re.findall(r"process id: (\d+)", line))
        if "elapsed time" in line:
            steps_done += 1
        if steps_done < steps_in_turn:
            continue

        signal_ranks(signal.SIGSTOP)
        result.seconds.append((time.perf_counter() - start) / steps_done)
        cpu_at_stop = _cpu_seconds(rank_pids)
        result.cpu_seconds.append((cpu_at_stop - cpu_at_start) / steps_done)
        yield

        cpu_at_start = _cpu_seconds(rank_pids)
        if cpu_at_start - cpu_at_stop > CPU_SECONDS_TO_STOP:
            raise SystemExit(
                f"{command.words[0]} ran during another's turn, so the times are void. "
                "Something else resumed it; start the benchmark with setsid"
            )
        steps_in_turn = turn_steps
        steps_done = 0
        start = time.perf_counter()
        signal_ranks(signal.SIGCONT)

    status = process.wait()
    # If the compiler, a kernel or the capture of CUDA graphs has failed, the times would mislead.
    fell_back = "running without" in output or "going on without" in output
    if status or fell_back:
        raise SystemExit(f"{output[-3000:]}\n{command.words[0]} ended with status {status}")
    result.peak_bytes = max(map(int, re.findall(r"peak bytes: (\d+)", output)))
