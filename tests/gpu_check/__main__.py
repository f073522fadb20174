"""Qualify a node's GPUs, the most telling rows first, and write a report to send.

It needs no network, and goes on past a failure. The report is written again after each row, so a
check that is cut short leaves what it found. Under the simulated driver every row runs, and with
its --values they are compared too. `--device cpu` compares them on the CPU's kernels.
"""

import argparse
import contextlib
import os
import platform
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from tests.cuda import driver
from tests.gpu_check.runs import Node
from tests.ranks import ROOT


def describe(node):
    lines = [f"torch {torch.__version__}, Python {platform.python_version()}"]
    commands = ["git describe --always --dirty"]
    if node.gpus:
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        lines.append(f"{node.gpus} x {torch.cuda.get_device_name()}")
        lines.append(f"CUDA {torch.version.cuda}, NCCL {nccl}")
        commands.append("nvidia-smi --query-gpu=driver_version,power.limit --format=csv")
    for command in commands:
        with contextlib.suppress(OSError):
            done = subprocess.run(command.split(), cwd=ROOT, capture_output=True, text=True)
            lines += [f"{command}: {done.stdout.strip()}"] * (not done.returncode)
    return lines + ["A rehearsal: no value was compared."] * node.lacks_values


def attempt(name, check, success):
    """The table's row, and any text that goes below the table."""
    start = time.monotonic()
    try:
        outcome, text = success, check() or ""
    except Exception as error:
        outcome, text = "FAILED", str(error).strip()[-6000:] or repr(error)
    row = f"{name:48}{outcome:8}{time.monotonic() - start:5.0f} s"
    print(row, *[text] * bool(text), sep="\n", flush=True)
    return row, text and f"\n--- {name}\n{text}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--only", default="", help="run the rows whose name has this text")
    parser.add_argument("--report", type=Path, default=Path("gpu-check.txt"))
    args = parser.parse_args()
    gpus = torch.cuda.device_count() if args.device == "cuda" else 0
    if args.device == "cuda" and not gpus:
        return f"error: torch {torch.__version__} sees no GPU; --device cpu rehearses the checks"
    node, rows, texts = Node(args.device, gpus, driver.is_loaded(), driver.lacks_values()), [], []
    head, success = describe(node), "ran" if node.lacks_values else "passed"
    with ThreadPoolExecutor(max(1, min(8, os.cpu_count() // 2))) as pool:
        for together in node.rounds():
            chosen = [row for row in together.items() if args.only in row[0]]
            for row, text in pool.map(lambda each: attempt(*each, success), chosen):
                rows, texts = [*rows, row], texts + [text] * bool(text)
                args.report.write_text("\n".join([*head, "", *rows, *texts, ""]))
    if not rows:
        return f"error: no row has {args.only!r} in its name"
    print("", *head, "", *rows, f"\nThe report is in {args.report}", sep="\n")
    return int(any("FAILED" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
