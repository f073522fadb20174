"""Timing a real training command from the outside, by the lines that it logs."""

import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.rows import Row

ROOT = Path(__file__).resolve().parent.parent
OUR_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
# Runs a script, then says how much memory its own process needed: a compiler's does not count.
WITH_PEAK = "benchmarks.with_peak"


@dataclass(frozen=True)
class Measurement:
    step_seconds: float  # the median, without the first step
    first_step_at: float  # seconds from launch to the end of the first step
    peak_bytes: int  # of the largest rank


def measure(arguments: Sequence[str], ranks: int, environment: Mapping[str, str]) -> Measurement:
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher = [*launcher, f"--nproc_per_node={ranks}"] if ranks > 1 else []
    start, first_step_at, lines = time.perf_counter(), 0.0, []
    with subprocess.Popen(
        [sys.executable, *launcher, "-m", WITH_PEAK, *arguments],
        cwd=ROOT,
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        for line in process.stdout or ():
            lines.append(line)
            if "elapsed time" in line and not first_step_at:
                first_step_at = time.perf_counter() - start
    output = "".join(lines)
    if process.returncode:
        raise SystemExit(f"{output[-3000:]}\n{' '.join(arguments)} exited {process.returncode}")
    times = [float(ms) / 1000 for ms in re.findall(r"per iteration \(ms\): ([\d.]+)", output)]
    peak = max(map(int, re.findall(r"peak bytes: (\d+)", output)))
    return Measurement(statistics.median(times[1:]), first_step_at, peak)


def ours(
    row: Row,
    precision: str,
    steps: int,
    flags: str = "",
    *,
    ranks: int = 1,
    data_ranks: int = 1,
    environment: Mapping[str, str] | None = None,
) -> Measurement:
    words = [*row.flags(data_ranks), "--train-iters", str(steps), *flags.split()]
    words += ["--bf16"] * (precision == "bf16")
    return measure(["pretrain_gpt", *words], ranks, environment or {})


def peer(
    row: Row,
    precision: str,
    steps: int,
    *,
    ranks: int = 1,
    environment: Mapping[str, str] | None = None,
) -> Measurement:
    words = [json.dumps(asdict(row)), precision, str(steps)]
    return measure(["benchmarks.peer", *words], ranks, environment or {})
