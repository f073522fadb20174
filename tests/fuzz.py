"""Fuzz the readers with atheris. A traceback, ten seconds on one input or 2 GB is a failure.

python -m tests.fuzz [READER ...] [--seconds 600]

What fails is left as crash-READER-* in the working folder. Keep it in tests/test_readers.py.
"""

import argparse
import contextlib
import logging
import os
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["megatron_lite"]):
    from tests.readers import READERS, REFUSALS, with_an_odd_value


def fuzz(name, seconds, folder):
    logging.disable()
    corpus, reader = folder / "corpus", READERS[name](folder)
    corpus.mkdir()
    for number, seed in enumerate(reader.seeds):
        (corpus / str(number)).write_bytes(seed)

    def read(content):
        with contextlib.suppress(*REFUSALS):
            reader.read(content)

    def mutate(content, most, seed):
        chance = random.Random(seed)
        with contextlib.suppress(ValueError, RecursionError):
            if chance.random() < 0.5:
                return with_an_odd_value(content, chance)[:most]
        return atheris.Mutate(content, most)

    longest = max(8192, *map(len, reader.seeds))
    limits = f"-max_total_time={seconds} -timeout=10 -rss_limit_mb=2000 -max_len={longest}"
    words = [*limits.split(), f"-artifact_prefix=crash-{name}-", str(corpus)]
    atheris.Setup([sys.argv[0], *words], read, custom_mutator=mutate)
    atheris.Fuzz()


def in_a_process(name, seconds):
    """libFuzzer ends its process."""
    with tempfile.TemporaryDirectory() as folder:
        words = ["-m", "tests.fuzz", name, f"--seconds={seconds}", f"--in-folder={folder}"]
        offline = {**os.environ, "HF_HUB_OFFLINE": "1"}  # an input may name a model
        done = subprocess.run(
            [sys.executable, *words], capture_output=True, errors="replace", env=offline
        )
    lines = done.stderr.splitlines()
    told = [*done.stdout.splitlines()[-30:], *lines[-8:]] if done.returncode else lines[-2:]
    print(f"{name}: " + "\n  ".join(line[:300] for line in told), flush=True)
    return done.returncode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("readers", nargs="*", metavar="READER", help=f"of {', '.join(READERS)}")
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--in-folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.in_folder:
        fuzz(options.readers[0], options.seconds, options.in_folder)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        names = options.readers or list(READERS)
        sys.exit(any(list(pool.map(in_a_process, names, [options.seconds] * len(names)))))
