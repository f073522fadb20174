"""What a save of GPT-2 124M costs, against a plain copy and a plain write of as many bytes.

    python -m benchmarks.checkpoint [--rounds 3] [--folder DIR]

It needs 8 GB of memory and 4 GB of disk.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from megatron_lite.runtime.supervisor import Supervisor
from megatron_lite.training.checkpoints import Checkpoints
from megatron_lite.training.data import RunData
from megatron_lite.training.progress import Progress
from megatron_lite.training.settings import read_settings
from megatron_lite.training.setup import build_model, connect, open_checkpoints

FLAGS = (
    "--num-layers 12 --hidden-size 768 --num-attention-heads 12 --seq-length 1024 --lr 1e-4 "
    "--micro-batch-size 1 --train-iters 10 --eval-iters 0 --device cpu --no-compile "
    "--mock-data --tokenizer-type NullTokenizer --vocab-size 50256"
)


class Round(NamedTuple):
    """The seconds that each action took in one round."""

    plain_copy: float
    stall: float  # that an asynchronous save holds up the training loop
    background_cpu: float  # of that whole save, with its writing
    plain_write: float
    blocking_save: float


def seconds(action: Callable[[], object]) -> float:
    """The wall time of one call."""
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def write_and_flush(tensor: torch.Tensor, path: Path) -> None:
    with open(path, "wb") as file:
        file.write(tensor.numpy().data)
        file.flush()
        os.fsync(file.fileno())


def clean_disk(folder: Path) -> None:
    """Delete what was written, and wait for the disk, so that no action pays for an earlier one."""
    (folder / "plain").unlink(missing_ok=True)
    for saved in folder.glob("*/iter_*"):
        shutil.rmtree(saved)
    os.sync()


def measure(folder: Path, rounds: int, supervisor: Supervisor) -> None:
    """Time both kinds of save into `folder` beside their plain peers, and print the report."""
    settings = read_settings(FLAGS.split(), world_size=1)
    groups = connect(settings, supervisor)

    def checkpoints(name: str, *flags: str) -> Checkpoints:
        words = [*FLAGS.split(), "--save", str(folder / name), *flags]
        return open_checkpoints(read_settings(words, world_size=1), groups, supervisor)

    blocking = checkpoints("blocking")
    background = checkpoints("background", "--async-save")
    progress = Progress.new(settings.training, settings.schedule, settings.precision)
    blocking.begin(settings.start, progress, may_roll_back=False)
    background.begin(settings.start, progress, may_roll_back=False)
    data = RunData(settings.data, settings.training, settings.tokenizer, settings.recipe)
    datasets = data.open(progress, None)
    _, optimizer = build_model(settings, groups)

    # Fill the weights and the moments with noise. The plain peers move the same bytes.
    tensors = []
    for state in ("weight", *optimizer.states):
        for piece in optimizer.store.pieces(state):
            tensors.append(piece.tensor.view(-1).uniform_())
    source = torch.cat(tensors)
    target = torch.empty_like(source)

    def time_round() -> Round:
        clean_disk(folder)
        plain_copy = seconds(lambda: target.copy_(source))

        clean_disk(folder)
        cpu_at_start = time.process_time()
        # The loop waits for the check of the weights, and for the copy.
        stall = seconds(lambda: float(optimizer.weight_norm()))
        stall += seconds(lambda: background.save(optimizer, progress, datasets))
        background.finish()
        background_cpu = time.process_time() - cpu_at_start

        clean_disk(folder)
        plain_write = seconds(lambda: write_and_flush(source, folder / "plain"))

        clean_disk(folder)
        blocking_save = seconds(lambda: blocking.save(optimizer, progress, datasets))
        return Round(plain_copy, stall, background_cpu, plain_write, blocking_save)

    results = []
    for iteration in range(1, rounds + 2):
        progress.iteration = iteration
        results.append(time_round())
    report(source.nbytes, first=results[0], later=results[1:])


def report(saved_bytes: int, first: Round, later: list[Round]) -> None:
    """Print the medians of the later rounds, and the first round's stall."""

    def compare(label: str, ours: float, peer: str, plain: float) -> None:
        print(f"{label}: {ours:.3f} s = {ours / plain:.2f} x a plain {peer} ({plain:.3f} s)")

    median = Round._make(statistics.median(column) for column in zip(*later, strict=True))
    print(f"{saved_bytes / 1e9:.2f} GB; medians of {len(later)} rounds after the first")
    compare("asynchronous stall", median.stall, "copy", median.plain_copy)
    compare("the first, into new memory", first.stall, "copy", first.plain_copy)
    compare("blocking save", median.blocking_save, "write and flush", median.plain_write)
    cores = torch.get_num_threads()
    cost = median.background_cpu
    print(
        f"one asynchronous save a minute: a stall of {median.stall / 60:.2%}, and with its writing "
        f"{cost:.2f} s of a core, which is {cost / 60 / cores:.2%} of {cores} cores"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="on the disk to measure; by default the temporary folder")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(dir=options.folder) as scratch,
        Supervisor(owns_process=False) as supervisor,
    ):
        measure(Path(scratch), options.rounds, supervisor)


if __name__ == "__main__":
    main()
