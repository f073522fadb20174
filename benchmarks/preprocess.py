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

import tiktoken
from huggingface_hub import hf_hub_download
from tiktoken.load import data_gym_to_mergeable_bpe_ranks
from tiktoken_ext.openai_public import r50k_pat_str

TOOL = Path(__file__).resolve().parents[1] / "tools" / "preprocess_data.py"
MB = 10**6


def real_text(size: int) -> list[str]:
    roots = dict.fromkeys(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib"))
    paths = [p for root in roots for p in sorted(root.rglob("*")) if p.is_file()]
    paths = [p for p in paths if p.suffix in (".py", ".pyi", ".txt", ".rst", ".md", ".h")]
    documents = []
    for path in itertools.cycle(paths):
        if text := path.read_text("utf-8", "ignore"):
            documents.append(text)
        if (size := size - len(text.encode())) <= 0:
            break
    return documents


def time_tiktoken(encode: Callable[[str], int], documents: list[str], threads: int) -> float:
    shares = [documents[start : start + 64] for start in range(0, len(documents), 64)]
    started = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda share: sum(map(encode, share)), shares))
    return time.perf_counter() - started


def run_tool(corpus: Path, flags: list[str]) -> tuple[float, int, int, float]:
    """Seconds; peak resident bytes, of the largest process and added up over all; CPU seconds."""
    command = [sys.executable, str(TOOL), "--input", str(corpus), "--append-eod", *flags]
    peaks: dict[str, int] = {}
    started, before = time.perf_counter(), os.times()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(OSError, IndexError):
            children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()
            for pid in [str(process.pid), *children.split()]:
                status = Path(f"/proc/{pid}/status").read_text()
                peaks[pid] = 1024 * int(status.split("VmHWM:")[1].split()[0])
        time.sleep(0.05)
    if process.returncode:
        sys.exit(process.returncode)
    cpu, largest = sum(os.times()[2:4]) - sum(before[2:4]), max(peaks.values(), default=0)
    return time.perf_counter() - started, largest, sum(peaks.values()), cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=200, help="of text")
    parser.add_argument("--workers", type=int, default=2, help="and as many threads of tiktoken")
    parser.add_argument("--repeats", type=int, default=3, help="in turn; medians are shown")
    parser.add_argument("--scale", type=int, default=10, help="of the large run; 1 leaves it out")
    args = parser.parse_args()

    vocab = hf_hub_download("openai-community/gpt2", "vocab.json")
    merges = hf_hub_download("openai-community/gpt2", "merges.txt")
    encoder = tiktoken.Encoding(
        "gpt2",
        pat_str=r50k_pat_str,
        mergeable_ranks=data_gym_to_mergeable_bpe_ranks(merges, vocab),
        special_tokens={"<|endoftext|>": 50256},
    )
    peers: dict[str, Callable[[str], int]] = {
        "encode_ordinary": lambda text: len(encoder.encode_ordinary(text)),
        "encode_to_numpy": lambda text: len(encoder.encode_to_numpy(text, disallowed_special=())),
    }
    documents = real_text(args.megabytes * MB)
    print(f"{args.megabytes} MB, {len(documents):,} documents, {len(set(documents)):,} distinct")

    with tempfile.TemporaryDirectory() as folder:
        corpus, index = Path(folder, "corpus.jsonl"), Path(folder, "out_text_document.idx")
        lines = "".join(json.dumps({"text": text}) + "\n" for text in documents).encode()
        corpus.write_bytes(lines)
        flags = ["--vocab-file", vocab, "--merge-file", merges, "--workers", str(args.workers)]
        flags += ["--output-prefix", f"{folder}/out"]
        with_gigatoken = [*flags, "--use-gigatoken", "--output-prefix", f"{folder}/fast"]
        runs, fast_runs, bare = [], [], {name: list[float]() for name in peers}
        for _ in range(args.repeats):
            runs.append(run_tool(corpus, flags))
            fast_runs.append(run_tool(corpus, with_gigatoken))
            for name, encode in peers.items():
                bare[name].append(time_tiktoken(encode, documents, args.workers))
        seconds, one, memory, cpu = map(statistics.median, zip(*runs, strict=True))
        print(f"tool: {seconds:.1f} s, {args.megabytes / seconds:.1f} MB/s, {memory / MB:.0f} MB")
        for name, times in bare.items():
            peer = statistics.median(times)
            print(f"tiktoken {name}: {peer:.1f} s; the tool has {peer / seconds:.0%} of its speed")
        fast, _, fast_memory, fast_cpu = map(statistics.median, zip(*fast_runs, strict=True))
        for suffix in ("_text_document.bin", "_text_document.idx"):
            assert filecmp.cmp(f"{folder}/out{suffix}", f"{folder}/fast{suffix}", shallow=False)
        print(
            f"--use-gigatoken: {fast:.1f} s, {seconds / fast:.2f} times as fast, the same bytes, "
            f"{fast_memory / MB:.0f} MB; {fast_cpu:.1f} CPU seconds against {cpu:.1f}"
        )

        if args.scale > 1:
            small_index = index.stat().st_size
            with corpus.open("ab") as file:
                file.writelines([lines] * (args.scale - 1))
            large_seconds, large_one, large_memory, _ = run_tool(corpus, flags)
            print(
                f"{args.scale} times the input: {large_seconds:.1f} s, "
                f"{large_seconds / seconds:.1f} times as long; memory grew by "
                f"{(large_one - one) / MB:.1f} MB in the largest process and "
                f"{(large_memory - memory) / MB:.1f} MB in all, and the index by "
                f"{(index.stat().st_size - small_index) / MB:.1f} MB"
            )
            fast, _, fast_memory, _ = run_tool(corpus, with_gigatoken)
            print(f"that with --use-gigatoken: {fast:.1f} s, {fast_memory / MB:.0f} MB")


if __name__ == "__main__":
    main()
