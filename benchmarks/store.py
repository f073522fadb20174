"""How long a run waits for a store that adds 50 ms to each request, and how much it fetches.

python -m benchmarks.store [--minutes 3] [--gigabytes 10]

A model of 30 million parameters trains on a dataset in the store, and saves there each minute.
The store is SeaweedFS on loopback, whose `weed` must be on the PATH.
"""

import argparse
import os
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import pretrain_gpt
from megatron_lite.data.indexed import write_index
from megatron_lite.training.batches import Batches
from megatron_lite.training.checkpoints import Checkpoints
from tests import stores

LATENCY_SECONDS = 0.05
MEAN_DOCUMENT_TOKENS = 700  # about that of a web corpus
FLAGS = (
    "--num-layers 8 --hidden-size 512 --num-attention-heads 8 --seq-length 256 --no-compile "
    "--tokenizer-type NullTokenizer --vocab-size 8191 --micro-batch-size 4 --global-batch-size 8 "
    "--lr 1e-4 --train-iters 100000 --eval-iters 0 --log-interval 20 --save-interval-in-mins 1"
)

Span = tuple[float, float]  # when a call began and ended


def upload_dataset(bucket: stores.Bucket, folder: Path, size: float) -> int:
    """Put `corpus.bin` and its index into the bucket, and return their bytes. All ids are 0."""
    documents = int(size / 2 / MEAN_DOCUMENT_TOKENS)
    lengths = np.random.default_rng(0).geometric(1 / MEAN_DOCUMENT_TOKENS, documents)
    with open(folder / "corpus.idx", "wb") as index:
        write_index(index, lengths, "<u2")
    with open(folder / "corpus.bin", "wb") as tokens:
        tokens.truncate(2 * int(lengths.sum()))
    files = [folder / "corpus.idx", folder / "corpus.bin"]
    for file in files:
        bucket.upload(file, file.name)
    return sum(file.stat().st_size for file in files)


def record_calls(owner: type, name: str, spans: list[Span]) -> None:
    """Have each call of a method add its span to a list."""
    method: Callable[..., Any] = getattr(owner, name)

    def timed(*arguments: Any, **keywords: Any) -> Any:
        began = time.monotonic()
        try:
            return method(*arguments, **keywords)
        finally:
            spans.append((began, time.monotonic()))

    setattr(owner, name, timed)


def measure(bucket: stores.Bucket, dataset_bytes: int, minutes: float) -> None:
    spans: dict[str, list[Span]] = defaultdict(list)
    record_calls(Batches, "for_training", spans["batch"])
    for name in ("save", "poll", "finish"):
        record_calls(Checkpoints, name, spans[name])

    bucket.latency = LATENCY_SECONDS
    launched = time.monotonic()
    places = f"--data-path {bucket.url}/corpus --save {bucket.url}/run"
    pretrain_gpt.main(f"{FLAGS} {places} --exit-duration-in-mins {minutes + 0.5}".split())

    # From the end of the first step to the last save, which the run has to wait out as it stops.
    began = spans["batch"][1][0]
    ended = spans["save"][-1][0]
    reads = [request for request in bucket.requests if request.key.startswith("corpus.")]
    fetched = sum(request.sent for request in reads if request.time < began)
    print(f"\nThe first step ended after {began - launched:.1f} s.")
    print(f"{fetched / 1e6:.0f} MB of {dataset_bytes / 1e9:.1f} GB were fetched by then: ", end="")
    print(f"{fetched / dataset_bytes:.2%}.")

    total = 0.0
    for name in ("batch", "save", "poll"):
        waits = [end - start for start, end in spans[name] if began <= start < ended]
        total += sum(waits)
        print(f"{len(waits):5d} calls of {name} took {sum(waits):.2f} s.")
    print(f"That is {total / (ended - began):.2%} of {ended - began:.0f} s of training.")
    print(f"The last save took {spans['finish'][-1][1] - ended:.1f} s, with its upload.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=3)
    parser.add_argument("--gigabytes", type=float, default=10)
    args = parser.parse_args()
    if not shutil.which("weed"):
        parser.error("moto would hold the dataset in memory; install seaweedfs from conda-forge")
    with (
        stores.serving() as server,
        stores.Bucket(server) as bucket,
        tempfile.TemporaryDirectory() as scratch,
    ):
        os.environ.update(bucket.environment(scratch))
        dataset_bytes = upload_dataset(bucket, Path(scratch), args.gigabytes * 1e9)
        measure(bucket, dataset_bytes, args.minutes)


if __name__ == "__main__":
    main()
