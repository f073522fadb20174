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


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def measure(folder: Path, rounds: int, supervisor: Supervisor) -> None:
    def checkpoints(name: str, *flags: str) -> Checkpoints:
        words = [*FLAGS.split(), "--save", str(folder / name), *flags]
        return open_checkpoints(read_settings(words, 1), groups, supervisor)

    settings = read_settings(FLAGS.split(), 1)
    groups = connect(settings, supervisor)
    blocking, background = checkpoints("blocking"), checkpoints("background", "--async-save")
    progress = Progress.new(settings.training, settings.schedule, settings.precision)
    blocking.begin(settings.start, progress, may_roll_back=False)
    background.begin(settings.start, progress, may_roll_back=False)
    data = RunData(settings.data, settings.training, settings.tokenizer, settings.recipe)
    datasets = data.open(progress, None)
    _, optimizer = build_model(settings, groups)
    states = "weight", *optimizer.states
    tensors = [p.tensor.view(-1).uniform_() for s in states for p in optimizer.store.pieces(s)]
    source = torch.cat(tensors)
    target, core_seconds = torch.empty_like(source), []

    def plain_write() -> None:
        with open(folder / "plain", "wb") as file:
            file.write(source.numpy().data)
            file.flush()
            os.fsync(file.fileno())

    def stall() -> float:
        """What the loop waits for: the check of the weights, and the copy."""
        began = time.process_time()
        waited = seconds(lambda: float(optimizer.weight_norm()))
        waited += seconds(lambda: background.save(optimizer, progress, datasets))
        background.finish()
        core_seconds.append(time.process_time() - began)
        return waited

    def from_clean_disk(timer: Callable[[], float]) -> float:
        (folder / "plain").unlink(missing_ok=True)
        for saved in folder.glob("*/iter_*"):
            shutil.rmtree(saved)
        os.sync()
        return timer()

    timers = [
        lambda: seconds(lambda: target.copy_(source)),
        stall,
        lambda: seconds(plain_write),
        lambda: seconds(lambda: blocking.save(optimizer, progress, datasets)),
    ]
    rows = []
    for progress.iteration in range(1, rounds + 2):
        rows.append([from_clean_disk(timer) for timer in timers])
    copy, stalled, write, blocked = map(statistics.median, zip(*rows[1:], strict=True))
    print(f"{source.nbytes / 1e9:.2f} GB; medians of {rounds} rounds after the first")
    for label, ours, peer, plain in (
        ("asynchronous stall", stalled, "copy", copy),
        ("the first, into new memory", rows[0][1], "copy", rows[0][0]),
        ("blocking save", blocked, "write and flush", write),
    ):
        print(f"{label}: {ours:.3f} s = {ours / plain:.2f} x a plain {peer} ({plain:.3f} s)")
    cost, cores = statistics.median(core_seconds[1:]), torch.get_num_threads()
    print(
        f"one asynchronous save a minute: a stall of {stalled / 60:.2%}, and with its writing "
        f"{cost:.2f} s of a core, which is {cost / 60 / cores:.2%} of {cores} cores"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="on the disk to measure; by default the temporary folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch, Supervisor(False) as owner:
        measure(Path(scratch), options.rounds, owner)
