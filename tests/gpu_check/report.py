"""The report: a description of the node, a table of the rows, and then their texts."""

import platform
import subprocess
from dataclasses import dataclass

import torch

from tests.ranks import ROOT

PASSED = "passed"
RAN = "ran"  # without an error, but no value was compared
FAILED = "FAILED"


@dataclass(frozen=True)
class Result:
    """How one row ended."""

    name: str
    outcome: str
    seconds: float
    text: str  # a timing's figures, a failure's message, or nothing

    @property
    def table_line(self):
        return f"{self.name:60}{self.outcome:8}{self.seconds:5.0f} s"


def describe(node):
    """The report's first lines: the versions of the software, the GPUs and the commit."""
    lines = [f"torch {torch.__version__}, Python {platform.python_version()}"]
    if node.gpus:
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        lines.append(f"{node.gpus} x {torch.cuda.get_device_name()}")
        lines.append(f"CUDA {torch.version.cuda}, NCCL {nccl}")

    commands = ["git describe --always --dirty"]
    if node.gpus:
        commands.append("nvidia-smi --query-gpu=driver_version,power.limit --format=csv")
    for command in commands:
        output = _output_of(command)
        if output is not None:
            lines.append(f"{command}: {output}")

    if node.lacks_values:
        lines.append("A rehearsal: no value was compared.")
    return lines


def _output_of(command):
    """What a command prints, or None if it is not installed or fails."""
    try:
        done = subprocess.run(command.split(), cwd=ROOT, capture_output=True, text=True)
    except OSError:
        return None
    if done.returncode:
        return None
    return done.stdout.strip()


def summary(description, results):
    """The node's description and the table."""
    table = [result.table_line for result in results]
    return "\n".join([*description, "", *table])


def full_report(description, results):
    """The summary, followed by each row's text under its name."""
    sections = [summary(description, results)]
    for result in results:
        if result.text:
            sections.append(f"--- {result.name}\n{result.text}")
    return "\n\n".join(sections) + "\n"
