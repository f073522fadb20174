"""The time until a tiny run has logged its first step, beside that of importing torch.

    python -m benchmarks.start_up [FLAGS...]

The two commands alternate, each in a new process with one thread. Any flags are added to the run's.
"""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

from benchmarks.measure import ROOT

ROUNDS = 9
IMPORT = "import torch; torch.ones(64, 64) @ torch.ones(64, 64); print('done', flush=True); input()"
RUN = """--num-layers 2 --hidden-size 64 --num-attention-heads 2 --seq-length 64
    --micro-batch-size 4 --train-iters 500 --lr 0.001 --log-interval 1 --device cpu
    --mock-data --tokenizer-type NullTokenizer --vocab-size 255"""


class Seconds(NamedTuple):
    wall: float
    cpu: float


def time_until(line_part: str, words: list[str]) -> Seconds:
    """Start Python with these words, and end it at the first line that contains `line_part`."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # torch's is cached, and so must ours be
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *words],
        cwd=ROOT,
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        if not any(line_part in line for line in process.stdout or ()):
            raise SystemExit(f"{words[0]} ended early, with status {process.wait()}")
        wall = time.perf_counter() - start
        os.kill(process.pid, signal.SIGKILL)
        _, _, usage = os.wait4(process.pid, 0)
    return Seconds(wall, usage.ru_utime + usage.ru_stime)


def one_round(flags: list[str]) -> tuple[Seconds, Seconds]:
    """Time the import with one product, and then the run."""
    importing = time_until("done", ["-c", IMPORT])
    with tempfile.TemporaryDirectory() as folder:
        words = ["pretrain_gpt.py", *RUN.split(), "--save", folder, *flags]
        return importing, time_until("lm loss", words)


def main(flags: list[str]) -> None:
    one_round(flags)  # fills the caches of files and of bytecode
    rounds = [one_round(flags) for _ in range(ROUNDS)]
    print("seconds  import torch  first step  ratio (least, most)")
    for clock in Seconds._fields:
        importing = [getattr(each, clock) for each, _ in rounds]
        running = [getattr(each, clock) for _, each in rounds]
        ratios = [ours / base for base, ours in zip(importing, running, strict=True)]
        print(
            f"{clock:7}{statistics.median(importing):14.2f}{statistics.median(running):12.2f}"
            f"{statistics.median(ratios):7.2f} ({min(ratios):.2f}, {max(ratios):.2f})"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
