"""Tokens per second of `pretrain_gpt.py` beside compiled transformers, on the same work.

python -m benchmarks.speed [ROW ...] [--precision bf16|fp32] [--steps N] [--chart FILE.png]
"""

import argparse
import os
from pathlib import Path

import torch

from benchmarks import measure
from benchmarks.measure import OUR_ALLOCATOR, Measurement
from benchmarks.rows import ROWS, Row
from megatron_lite.config.model import Architecture
from megatron_lite.kernels.matmul import widened
from megatron_lite.planning.compute import flops_per_token, matmul_rate

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CPU_ROWS = ["small", "124m", "124m-dropout", "llama-135m", "scaling"]
GPU_ROWS = ["gpu-124m", "gpu-700m"]
HEADER = (
    f"{'':30}{'tokens/s':>10}{'ours / it':>11}{'of matmul':>11}{'peak GB':>9}{'start-up s':>12}"
)


def flops_of_step(row: Row) -> int:
    model = Architecture(
        num_layers=row.layers,
        hidden_size=row.hidden,
        num_attention_heads=row.heads,
        ffn_hidden_size=row.ffn,
        swiglu=bool(row.query_groups),
        group_query_attention=bool(row.query_groups),
        num_query_groups=row.query_groups,
        vocabulary=row.vocabulary,
    )
    return flops_per_token(model, row.sequence) * row.tokens


def compare(name: str, precision: str, steps: int) -> dict[str, float]:
    """Prints one row's table, and returns each contender's tokens per second."""
    row, dtype = ROWS[name], torch.bfloat16 if precision == "bf16" else torch.float32
    contenders = {
        "megatron_lite": lambda: measure.ours(row, precision, steps),
        "transformers": lambda: measure.peer(row, precision, steps),
    }
    if DEVICE.type == "cpu":
        contenders["transformers, our allocator"] = lambda: measure.peer(
            row, precision, steps, environment=OUR_ALLOCATOR
        )
    print(f"\n{name}, {precision}: {row}\n{HEADER}", flush=True)
    speeds: dict[str, float] = {}
    for label, run in contenders.items():
        before, result = matmul_rate(DEVICE, dtype), run()
        limit = max(before, matmul_rate(DEVICE, dtype))
        speeds[label] = row.tokens / result.step_seconds
        print(
            f"{label:30}{speeds[label]:10,.0f}{speeds['megatron_lite'] / speeds[label]:10.2f}x"
            f"{flops_of_step(row) / result.step_seconds / limit:11.0%}"
            f"{result.peak_bytes / 1e9:9.2f}{result.first_step_at - result.step_seconds:12.1f}"
            f"   (matmul {limit / 1e9:,.0f} GFLOP/s)",
            flush=True,
        )
    return speeds


def scaling(precision: str, steps: int) -> None:
    """Two ranks of one core (or one GPU) each, against twice what one such rank does alone."""
    row, one_core = ROWS["scaling"], {"OMP_NUM_THREADS": "1"}
    if hasattr(os, "sched_setaffinity") and DEVICE.type == "cpu":
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])

    def ours(flags: str = "", ranks: int = 2, data_ranks: int = 1) -> Measurement:
        return measure.ours(
            row, precision, steps, flags, ranks=ranks, data_ranks=data_ranks, environment=one_core
        )

    layouts = {
        "data 2": (2, lambda: ours("--use-distributed-optimizer", data_ranks=2)),
        "tensor 2": (1, lambda: ours("--tensor-model-parallel-size 2 --sequence-parallel")),
        "pipeline 2": (1, lambda: ours("--pipeline-model-parallel-size 2")),
        "transformers, DDP 2": (
            2,
            lambda: measure.peer(row, precision, steps, ranks=2, environment=one_core),
        ),
    }
    print(f"\nscaling, {precision}: {row}\n{'':30}{'tokens/s':>10}{'of twice one':>14}", flush=True)
    alone = row.tokens / ours(ranks=1).step_seconds
    print(f"{'one rank':30}{alone:10,.0f}", flush=True)
    for label, (batches, run) in layouts.items():
        speed = batches * row.tokens / run().step_seconds
        print(f"{label:30}{speed:10,.0f}{speed / (2 * alone):14.0%}", flush=True)


def draw(results: dict[str, dict[str, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes, labels = figure.subplots(), list(next(iter(results.values())))
    for n, (label, colour) in enumerate(
        zip(labels, ["#1f6feb", "#8c959f", "#c9d1d9"], strict=False)
    ):
        ratios = [speeds[label] / speeds["transformers"] for speeds in results.values()]
        places = [row + 0.27 * (n - (len(labels) - 1) / 2) for row in range(len(results))]
        axes.bar_label(axes.bar(places, ratios, 0.25, label=label, color=colour), fmt="%.2f")
    axes.set_xticks(range(len(results)), list(results))
    axes.set_ylabel("tokens per second,\nover compiled transformers")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}")
    parser.add_argument("--precision", choices=["bf16", "fp32"])
    parser.add_argument("--steps", type=int, default=5, help="the first is not timed")
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()
    if unknown := set(args.rows) - set(ROWS):
        parser.error(f"no row {', '.join(unknown)}; use {', '.join(ROWS)}")
    has_bf16 = widened(torch.zeros(1, dtype=torch.bfloat16, device=DEVICE)).dtype == torch.bfloat16
    if not args.precision and not has_bf16:
        print("This CPU has no bf16 instructions, so both sides run in fp32.")
    precision, results = args.precision or ("bf16" if has_bf16 else "fp32"), {}
    names = args.rows or (CPU_ROWS if DEVICE.type == "cpu" else GPU_ROWS)
    for name in names:
        if name != "scaling":
            results[name] = compare(name, precision, args.steps)
    if args.chart and results:
        draw(results, args.chart)
    if "scaling" in names:
        scaling(precision, args.steps)


if __name__ == "__main__":
    main()
