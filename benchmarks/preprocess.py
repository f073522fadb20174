"""Preprocessing against bare tiktoken and with gigatoken, and its growth with the input.

The text is the source and documentation of this Python and its packages, and the vocabulary is
GPT-2's, from the hub. The tool is timed as a user runs it, from start to exit. tiktoken is timed
with its encoder built and the text in memory, and writes nothing. Memory is read on Linux only.
"""

import argparse
import filecmp
import itertools
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import tiktoken
from huggingface_hub import hf_hub_download
from tiktoken.load import data_gym_to_mergeable_bpe_ranks
from tiktoken_ext.openai_public import r50k_pat_str

TOOL = Path(__file__).resolve().parents[1] / "tools" / "preprocess_data.py"
MB = 10**6
TEXT_SUFFIXES = (".py", ".pyi", ".txt", ".rst", ".md", ".h")
DOCUMENTS_PER_TASK = 64  # that one of tiktoken's threads takes at a time

Encode = Callable[[str], int]  # encodes a text, and returns its number of tokens


class Usage(NamedTuple):
    """The time and the peak resident memory of one run of the tool."""

    seconds: float
    largest_bytes: float  # of the largest process
    total_bytes: float  # added up over all processes
    cpu_seconds: float


def real_text(size: int) -> list[str]:
    """Read at least `size` bytes of this Python's files, and repeat them if they are too few."""
    roots = dict.fromkeys(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib"))
    paths = []
    for root in roots:
        for path in sorted(root.rglob("*")):
            if path.is_file() and path.suffix in TEXT_SUFFIXES:
                paths.append(path)

    documents = []
    bytes_read = 0
    for path in itertools.cycle(paths):
        text = path.read_text("utf-8", errors="ignore")
        if text:
            documents.append(text)
        bytes_read += len(text.encode())
        if bytes_read >= size:
            break
    return documents


def tiktoken_peers(vocab: str, merges: str) -> dict[str, Encode]:
    """Build GPT-2's encoder from its two files, and return each of its ways to encode a text."""
    encoder = tiktoken.Encoding(
        "gpt2",
        pat_str=r50k_pat_str,
        mergeable_ranks=data_gym_to_mergeable_bpe_ranks(merges, vocab),
        special_tokens={"<|endoftext|>": 50256},
    )
    return {
        "encode_ordinary": lambda text: len(encoder.encode_ordinary(text)),
        "encode_to_numpy": lambda text: len(encoder.encode_to_numpy(text, disallowed_special=())),
    }


def time_tiktoken(encode: Encode, documents: list[str], threads: int) -> float:
    """The seconds that a pool of threads takes to encode the documents."""
    starts = range(0, len(documents), DOCUMENTS_PER_TASK)
    tasks = [documents[start : start + DOCUMENTS_PER_TASK] for start in starts]
    started = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda task: sum(map(encode, task)), tasks))
    return time.perf_counter() - started


def run_tool(corpus: Path, flags: list[str]) -> Usage:
    """Run the tool on the corpus, and watch its memory and that of its workers until it exits."""
    command = [sys.executable, str(TOOL), "--input", str(corpus), "--append-eod", *flags]
    peaks: dict[str, int] = {}  # bytes, by process id
    started = time.perf_counter()
    cpu_at_start = _cpu_seconds_of_children()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(OSError, IndexError):  # a process may exit while it is read
            children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()
            for pid in [str(process.pid), *children.split()]:
                status = Path(f"/proc/{pid}/status").read_text()
                kibibytes = status.split("VmHWM:")[1].split()[0]
                peaks[pid] = 1024 * int(kibibytes)
        time.sleep(0.05)
    if process.returncode:
        sys.exit(process.returncode)
    return Usage(
        seconds=time.perf_counter() - started,
        largest_bytes=max(peaks.values(), default=0),
        total_bytes=sum(peaks.values()),
        cpu_seconds=_cpu_seconds_of_children() - cpu_at_start,
    )


def _cpu_seconds_of_children() -> float:
    times = os.times()
    return times.children_user + times.children_system


def medians(runs: list[Usage]) -> Usage:
    """The median of each figure over the runs."""
    return Usage._make(statistics.median(column) for column in zip(*runs, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=200, help="of text")
    parser.add_argument("--workers", type=int, default=2, help="and as many threads of tiktoken")
    parser.add_argument("--repeats", type=int, default=3, help="in turn; medians are shown")
    parser.add_argument("--scale", type=int, default=10, help="of the large run; 1 leaves it out")
    args = parser.parse_args()

    vocab = hf_hub_download("openai-community/gpt2", "vocab.json")
    merges = hf_hub_download("openai-community/gpt2", "merges.txt")
    peers = tiktoken_peers(vocab, merges)
    documents = real_text(args.megabytes * MB)
    print(f"{args.megabytes} MB, {len(documents):,} documents, {len(set(documents)):,} distinct")

    with tempfile.TemporaryDirectory() as folder:
        corpus = Path(folder, "corpus.jsonl")
        lines = "".join(json.dumps({"text": text}) + "\n" for text in documents).encode()
        corpus.write_bytes(lines)
        flags = ["--vocab-file", vocab, "--merge-file", merges, "--workers", str(args.workers)]
        flags += ["--output-prefix", f"{folder}/out"]
        with_gigatoken = [*flags, "--use-gigatoken", "--output-prefix", f"{folder}/fast"]

        tool_runs = []
        gigatoken_runs = []
        peer_seconds: dict[str, list[float]] = {name: [] for name in peers}
        for _ in range(args.repeats):
            tool_runs.append(run_tool(corpus, flags))
            gigatoken_runs.append(run_tool(corpus, with_gigatoken))
            for name, encode in peers.items():
                peer_seconds[name].append(time_tiktoken(encode, documents, args.workers))

        tool = medians(tool_runs)
        print(
            f"tool: {tool.seconds:.1f} s, {args.megabytes / tool.seconds:.1f} MB/s, "
            f"{tool.total_bytes / MB:.0f} MB"
        )
        for name, times in peer_seconds.items():
            peer = statistics.median(times)
            share = peer / tool.seconds
            print(f"tiktoken {name}: {peer:.1f} s; the tool has {share:.0%} of its speed")
        fast = medians(gigatoken_runs)
        for suffix in ("_text_document.bin", "_text_document.idx"):
            assert filecmp.cmp(f"{folder}/out{suffix}", f"{folder}/fast{suffix}", shallow=False)
        print(
            f"--use-gigatoken: {fast.seconds:.1f} s, {tool.seconds / fast.seconds:.2f} times as "
            f"fast, the same bytes, {fast.total_bytes / MB:.0f} MB; "
            f"{fast.cpu_seconds:.1f} CPU seconds against {tool.cpu_seconds:.1f}"
        )

        if args.scale > 1:
            index = Path(folder, "out_text_document.idx")
            small_index_bytes = index.stat().st_size
            with corpus.open("ab") as file:
                for _ in range(args.scale - 1):
                    file.write(lines)
            large = run_tool(corpus, flags)
            print(
                f"{args.scale} times the input: {large.seconds:.1f} s, "
                f"{large.seconds / tool.seconds:.1f} times as long; memory grew by "
                f"{(large.largest_bytes - tool.largest_bytes) / MB:.1f} MB in the largest process "
                f"and {(large.total_bytes - tool.total_bytes) / MB:.1f} MB in all, and the index "
                f"by {(index.stat().st_size - small_index_bytes) / MB:.1f} MB"
            )
            fast = run_tool(corpus, with_gigatoken)
            megabytes = fast.total_bytes / MB
            print(f"that with --use-gigatoken: {fast.seconds:.1f} s, {megabytes:.0f} MB")


if __name__ == "__main__":
    main()
