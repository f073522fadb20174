"""Qualify a node's GPUs, the most telling rows first, and write a report to send.

It needs no network, and goes on past a failure. The report is written again after each row, so a
check that is cut short leaves what it found. Under the simulated driver every row runs, and with
its --values they are compared too. `--device cpu` compares them on the CPU's kernels.
"""

import argparse
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

from tests.cuda import driver
from tests.gpu_check.report import FAILED, PASSED, RAN, Result, describe, full_report, summary
from tests.gpu_check.rows import rounds
from tests.gpu_check.runs import Node

MAX_ROWS_AT_ONCE = 8
MAX_ERROR_CHARACTERS = 6000  # from the end of a failed command's output


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--only", default="", help="run the rows whose name has this text")
    parser.add_argument("--report", type=Path, default=Path("gpu-check.txt"))
    return parser.parse_args()


def run_row(node, name, check):
    """Run one row, and print its result at once. A failure is returned, and not raised."""
    start = time.monotonic()
    try:
        text = check() or ""
        outcome = PASSED if node.has_values else RAN
    except Exception as error:
        text = str(error).strip()[-MAX_ERROR_CHARACTERS:]
        if not text:
            text = repr(error)
        outcome = FAILED
    result = Result(name, outcome, time.monotonic() - start, text)

    lines = [result.table_line]
    if text:
        lines.append(text)
    print("\n".join(lines), flush=True)
    return result


def run_rounds(node, only):
    """Run the rows that have `only` in their names, and yield the results in the rows' order."""
    half_of_the_cores = max(1, os.cpu_count() // 2)
    with ThreadPoolExecutor(min(MAX_ROWS_AT_ONCE, half_of_the_cores)) as pool:
        for rows in rounds(node):
            chosen = {name: check for name, check in rows.items() if only in name}
            yield from pool.map(partial(run_row, node), chosen.keys(), chosen.values())


def main():
    """Check the node. Returns the exit status, or a message with which to fail."""
    args = parse_arguments()
    gpus = torch.cuda.device_count() if args.device == "cuda" else 0
    if args.device == "cuda" and not gpus:
        return f"error: torch {torch.__version__} sees no GPU; --device cpu rehearses the checks"
    node = Node(args.device, gpus, driver.is_loaded(), driver.lacks_values())
    description = describe(node)

    results = []
    for result in run_rounds(node, args.only):
        results.append(result)
        args.report.write_text(full_report(description, results))
    if not results:
        return f"error: no row has {args.only!r} in its name"

    print(f"\n{summary(description, results)}\n\nThe report is in {args.report}")
    if any(result.outcome == FAILED for result in results):
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
