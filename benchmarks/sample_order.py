"""Time and memory to open training data, at the first start and with the cache filled.

    python benchmarks/sample_order.py [index] [blend] [few]

Each start is a new process that may open 1,024 files. The .bin files are sparse, since the order
depends only on the lengths. A blend is checked at every position against the plain greedy loop.
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from megatron_lite.arguments.flags.data import DataConfig
from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.data.blend import Blend
from megatron_lite.data.datasets import open_datasets
from megatron_lite.data.indexed import write_index
from megatron_lite.data.samples import Samples
from megatron_lite.tokenizer import build_tokenizer

SEQ_LENGTH = 1024
OPEN_FILES = 1024
TIMED_READS = 2000


class Case(NamedTuple):
    """The size of a training set, and the number of samples that a run asks of it."""

    sources: int
    documents: int  # in all, of about 1,100 tokens each
    samples: int


CASES = {
    "index": Case(sources=1, documents=8_000_000, samples=25_000_000),
    "blend": Case(sources=1000, documents=10_000_000, samples=10_000_000),
    "few": Case(sources=20, documents=10_000_000, samples=10_000_000),
}


def write_sources(case: Case, folder: Path) -> DataConfig:
    """Write datasets of random document lengths, and return their blend with random weights."""
    generator = np.random.default_rng(0)
    documents = case.documents // case.sources
    data_path = []
    for number in range(case.sources):
        prefix = folder / f"source{number}"
        lengths = generator.lognormal(mean=6.5, sigma=1, size=documents).astype(np.int32) + 1
        with open(f"{prefix}.idx", "wb") as file:
            write_index(file, lengths, np.uint16)
        with open(f"{prefix}.bin", "wb") as file:
            tokens = int(lengths.sum(dtype=np.int64))
            file.truncate(tokens * np.dtype(np.uint16).itemsize)
        weight = generator.lognormal(mean=0, sigma=1)
        if case.sources > 1:
            data_path.append(str(weight))
        data_path.append(str(prefix))
    return DataConfig(data_path=tuple(data_path), split="1", data_cache_path=folder / "cache")


def open_train(config: DataConfig, samples: int) -> Samples:
    """Open the training split, as a run of this many samples does."""
    tokenizer = build_tokenizer(TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=50_256))
    asked = {"train": samples}
    train = open_datasets(config, tokenizer, seq_length=SEQ_LENGTH, seed=1234, samples=asked).train
    assert train is not None
    return train


def start(config: DataConfig, samples: int) -> tuple[float, float]:
    """Seconds to open the data and read a sample, and the peak resident memory in GB."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))
    began = time.perf_counter()
    open_train(config, samples).read([samples - 1])
    seconds = time.perf_counter() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if sys.platform != "darwin":  # macOS counts bytes, and Linux KiB
        peak *= 1024
    return seconds, peak / 1e9


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call the function in a new interpreter, and return its result."""
    with ProcessPoolExecutor(
        max_workers=1, mp_context=multiprocessing.get_context("spawn")
    ) as pool:
        return pool.submit(function, *arguments).result()


def greedy_loop(weights: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Blend by taking each sample from the source that is furthest behind its weight.

    Returns each position's source, and the sample's number within that source.
    """
    sources = np.empty(size, np.int16)
    numbers = np.empty(size, np.int64)
    taken = np.zeros(len(weights))
    for position in range(size):
        source = (weights * max(position, 1) - taken).argmax()
        sources[position] = source
        numbers[position] = taken[source]
        taken[source] += 1
    return sources, numbers


def check_blend(config: DataConfig, samples: int) -> float:
    """Seconds that the plain loop takes for the blend alone. Fails if the orders differ."""
    weights = np.array(config.data_path[::2], np.float64)
    weights /= weights.sum()
    began = time.perf_counter()
    sources, numbers = greedy_loop(weights / weights.sum(), samples)
    seconds = time.perf_counter() - began
    blend = open_train(config, samples).blend
    assert isinstance(blend, Blend)
    same_sources = np.array_equal(blend.choices.ravel()[:samples], sources)
    spot_checks = range(0, samples, 97)
    same_samples = all(blend.locate(n) == (sources[n], numbers[n]) for n in spot_checks)
    if not (same_sources and same_samples):
        raise SystemExit("the blend differs from the greedy loop's")
    return seconds


def time_reads(config: DataConfig, samples: int) -> float:
    """The microseconds to read a sample, once its pages are in memory."""
    train = open_train(config, samples)
    positions = range(samples - TIMED_READS, samples)
    train.read(positions)
    began = time.perf_counter()
    train.read(positions)
    return (time.perf_counter() - began) / len(positions) * 1e6


def main(names: list[str]) -> None:
    for name in names or CASES:
        case = CASES[name]
        print(f"{name}:", ", ".join(f"{n:,} {what}" for what, n in case._asdict().items()))
        with tempfile.TemporaryDirectory() as folder:
            # A child inherits its parent's peak memory, so this process does nothing large.
            config = in_new_process(write_sources, case, Path(folder))
            first, peak = in_new_process(start, config, case.samples)
            second, _ = in_new_process(start, config, case.samples)
            cache = sum(file.stat().st_size for file in Path(folder, "cache").iterdir())
            print(f"  first start {first:.1f} s, peak {peak:.2f} GB, cache {cache / 1e9:.2f} GB")
            print(f"  second start {second:.2f} s")
            microseconds = in_new_process(time_reads, config, case.samples)
            print(f"  reading {microseconds:.0f} us a sample")
            if case.sources > 1:
                plain = in_new_process(check_blend, config, case.samples)
                print(
                    f"  the plain greedy loop gives the same order in {plain:.1f} s, "
                    f"{plain / first:.1f} times the whole first start"
                )


if __name__ == "__main__":
    main(sys.argv[1:])
