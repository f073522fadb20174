"""The timings that the rows make. Each returns its figures as text for the report."""

import importlib.util
import statistics

from benchmarks.rows import ROWS
from tests.gpu_check.flags import SHARDED_OPTIMIZER, TENSOR
from tests.gpu_check.runs import python
from tests.ranks import ROOT

BENCHMARK_SECONDS = 600
MAX_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"


def benchmark(name):
    """Time one of the workloads of `benchmarks/rows.py` beside its peers."""
    assert importlib.util.find_spec("transformers"), "the peer needs: pip install transformers"
    run = python(["-m", "benchmarks.speed", name], timeout=BENCHMARK_SECONDS, cwd=ROOT)
    return run.stdout.strip()


def max_connections(node):
    """Time a step on two GPUs, with one work queue each as in Megatron's scripts, and with 8."""
    layouts = {
        "data 2": _timed_flags(node, SHARDED_OPTIMIZER, data_ranks=2),
        "tensor 2": _timed_flags(node, TENSOR, data_ranks=1),
    }
    lines = []
    for label, flags in layouts.items():
        for connections in ("1", "8"):
            run = node.train(flags, ranks=2, variables={MAX_CONNECTIONS: connections})
            median = statistics.median(run.figures("elapsed time per iteration (ms)").values())
            lines.append(f"{label}, {MAX_CONNECTIONS}={connections}: {median:.1f} ms")
    return "\n".join(lines)


def _timed_flags(node, layout, data_ranks):
    """The flags for twelve steps of GPT-2 124M, or in a rehearsal of a small, eager model."""
    workload = ROWS["small" if node.is_simulated else "gpu-124m"]
    model = " ".join(workload.flags(data_ranks))
    flags = f"{model} {layout} --bf16 --train-iters 12"
    if node.is_simulated:
        flags += " --no-compile"
    return flags
