"""Tokens per second of `pretrain_gpt.py` beside compiled peers, on the same work.

python -m benchmarks.speed [ROW ...] [--precision bf16|fp16|fp32] [--steps N] [--chart FILE.png]
"""

import argparse
import os
import statistics
import sys
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.measure import OUR_ALLOCATOR, Command, Measurement, ours, peer, race
from benchmarks.rows import ROWS, Row
from megatron_lite.inference.flags import DTYPES
from megatron_lite.kernels.matmul import matmul_dtype
from megatron_lite.parallel.pipeline.schedule import SCHEDULES
from megatron_lite.planning.compute import flops_per_token, matmul_rate
from megatron_lite.training.settings import read_settings

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CPU_ROWS = [
    "tiny",
    "small",
    "124m",
    "124m-dropout",
    "long",
    "llama-135m",
    "experts",
    "hybrid",
    "hybrid-16k",
    "scaling",
    "schedules",
]
GPU_ROWS = ["gpu-124m", "gpu-700m", "gpu-llama-8b", "gpu-llama-8b-fp8", "gpu-experts"]
CHARTED = {
    "megatron_lite": "#1f6feb", "plain GPT, our allocator": "#57606a",
    "transformers, our allocator": "#8c959f", "transformers": "#c9d1d9",
}  # fmt: skip


def flops_of_step(row: Row) -> int:
    row = replace(row.dense, fp8=False)  # a router's share is slight
    settings = read_settings([*row.flags(), "--train-iters", "1"], 1)
    return flops_per_token(settings.architecture, row.sequence) * row.tokens


def heats(row: Row, precision: str) -> list[dict[str, Command]]:
    """The peers that run beside us at one time. All together would not fit in memory."""
    allocator = OUR_ALLOCATOR if DEVICE.type == "cpu" else {}
    if row.attention_every:
        return [_peers_of_hybrid(row, precision, allocator)]
    as_it_comes = {"transformers": Command(peer(row, precision))}
    tuned = {"transformers, our allocator": []} if allocator else {}
    if row.experts:
        for mode in ("grouped_mm eager", "eager compiled", "eager eager"):
            tuned["  " + mode.replace("eager ", "a loop, ").replace("_mm", ",")] = mode.split()
    elif not row.query_groups:
        tuned["plain GPT, our allocator" if allocator else "plain GPT"] = ["plain", "compiled"]
    rest = {k: Command([*peer(row, precision), *v], 1, allocator) for k, v in tuned.items()}
    if row.experts:
        rest["megatron_lite, dense"] = Command(ours(row.dense, precision))
    return [rest, as_it_comes] if row.dropout and allocator else [as_it_comes | rest]


def _peers_of_hybrid(row: Row, precision: str, allocator: dict[str, str]) -> dict[str, Command]:
    """transformers in each of its modes, or for the longest sequence our own full attention."""
    if row.sequence > ROWS["hybrid"].sequence:  # where transformers would not fit in memory
        llama = replace(row, attention_every=0)
        return {"ours, attention everywhere": Command(ours(llama, precision))}
    words = peer(row, precision)
    return {
        "transformers": Command([*words, "hybrid", "compiled"], 1, allocator),
        "  eager": Command([*words, "hybrid", "eager"], 1, allocator),
    }


def compare(name: str, precision: str, steps: int) -> dict[str, float]:
    """Prints one row's table, and returns how many times as quick we are as each contender."""
    row, dtype, ratios = ROWS[name], getattr(torch, DTYPES[precision]), {}
    for peers in heats(row, precision):
        commands = {"megatron_lite": Command(ours(row, precision))} | peers
        limit = matmul_rate(DEVICE, dtype)
        if DEVICE.type == "cpu":
            results = race(list(commands.values()), steps, row.turn_steps)
        else:  # a GPU's speed holds steady, and its memory may not hold both
            results = [race([command], steps)[0] for command in commands.values()]
        limit = max(limit, matmul_rate(DEVICE, dtype))
        print(f"\n{name}, {precision}, matmul at {limit / 1e9:,.0f} GFLOP/s: {row}")
        print(
            f"{'':30}  tokens/s  of matmul  peak GB  first step at, s  ours over it (least, most)"
        )
        for label, result in zip(commands, results, strict=True):
            print(
                f"{label:30}{row.tokens / result.step_seconds:10,.0f}"
                f"{flops_of_step(row) / result.step_seconds / limit:11.0%}"
                f"{result.peak_bytes / 1e9:9.2f}{result.seconds[0]:18.1f}"
                f"  {spread(results[0], result) if result is not results[0] else ''}",
                flush=True,
            )
            ratios[label] = statistics.median(results[0].ratios_over(result))
        if DEVICE.type == "cpu" and sys.platform == "linux":
            _print_cpu_times(list(commands), results)
    return ratios


def _print_cpu_times(labels: list[str], results: list[Measurement]) -> None:
    print(f"{'':30}  CPU ms a step  ours over it (least, most)")
    by_cpu = [result.in_cpu_time() for result in results]
    for label, result in zip(labels, by_cpu, strict=True):
        ratio = "" if result is by_cpu[0] else spread(by_cpu[0], result)
        print(f"{label:30}{1000 * result.step_seconds:15,.1f}  {ratio}", flush=True)


def schedules(precision: str, steps: int) -> None:
    """A pipeline of two ranks of one core (or one GPU) each, under each schedule."""
    row, pipeline = ROWS["schedules"], "--pipeline-model-parallel-size 2 --pipeline-schedule"
    words = [ours(row, precision, f"{pipeline} {name}") for name in SCHEDULES]
    results = race([Command(each, 2, {"OMP_NUM_THREADS": "1"}) for each in words], steps)
    print(f"\nschedules, {precision}: {row}\n{'':16}  tokens/s  peak GB  over 1F1B (least, most)")
    for name, result in zip(SCHEDULES, results, strict=True):
        ratios = result.ratios_over(results[0])
        print(
            f"{name:16}{row.tokens / result.step_seconds:10,.0f}{result.peak_bytes / 1e9:9.2f}  "
            f"{statistics.median(ratios):.2f} ({min(ratios):.2f}, {max(ratios):.2f})"
        )


def scaling(precision: str, steps: int) -> None:
    """Two ranks of one core (or one GPU) each, against twice what one such rank does alone."""
    row = ROWS["scaling"]
    if hasattr(os, "sched_setaffinity") and DEVICE.type == "cpu":
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    tensor = "--tensor-model-parallel-size 2"
    layouts = {  # ranks, data ranks, command
        "one rank": (1, 1, ours(row, precision)),
        "two ranks that never talk": (2, 2, ["benchmarks.apart", *ours(row, precision)]),
        "data 2": (2, 2, ours(row, precision, "--use-distributed-optimizer", data_ranks=2)),
        "tensor 2": (2, 1, ours(row, precision, tensor)),
        "tensor 2, sequence parallel": (
            2,
            1,
            ours(row, precision, f"{tensor} --sequence-parallel"),
        ),
        "pipeline 2": (2, 1, ours(row, precision, "--pipeline-model-parallel-size 2")),
        "transformers, one rank": (1, 1, peer(row, precision)),
        "transformers, DDP 2": (2, 2, peer(row, precision)),
    }
    one_core, commands = {"OMP_NUM_THREADS": "1"}, []
    for label, (ranks, _, words) in layouts.items():
        allocator = OUR_ALLOCATOR if label.startswith("transformers") else {}
        commands.append(Command(words, ranks, one_core | allocator))
    results = race(commands, steps)
    print(f"\nscaling, {precision}: {row}\n{'':30}  tokens/s  of twice its one rank (least, most)")
    alone = results[0]
    for (label, (ranks, batches, _)), result in zip(layouts.items(), results, strict=True):
        alone = result if ranks == 1 else alone
        share = spread(result, alone, batches / 2) if ranks > 1 else ""
        print(f"{label:30}{batches * row.tokens / result.step_seconds:10,.0f}  {share}")


def spread(result: Measurement, other: Measurement, factor: float = 1.0) -> str:
    ratios = [factor * ratio for ratio in result.ratios_over(other)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}, {max(ratios):.2f})"


def draw(results: dict[str, dict[str, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes = figure.subplots()
    for n, (label, colour) in enumerate(CHARTED.items()):
        bars = {
            row + 0.22 * (n - 1.5): over["transformers"] / over[label]
            for row, over in enumerate(results.values())
            if label in over
        }
        if bars:
            drawn = axes.bar(list(bars), list(bars.values()), 0.2, label=label, color=colour)
            axes.bar_label(drawn, fmt="%.2f", fontsize=8)
    axes.set_xticks(range(len(results)), list(results))
    axes.set_ylabel("tokens per second,\nover compiled transformers")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, fontsize=9, frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known = list(ROWS)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(known)}")
    parser.add_argument("--precision", choices=DTYPES)
    parser.add_argument("--steps", type=int, default=5, help="timed turns, after two untimed")
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()
    if unknown := set(args.rows) - set(known):
        parser.error(f"no row {', '.join(unknown)}; use {', '.join(known)}")
    has_bf16 = matmul_dtype(DEVICE, torch.bfloat16) == torch.bfloat16
    if not args.precision and not has_bf16:
        print("This CPU has no bf16 instructions, so both sides run in fp32.")
    precision, results = args.precision or ("bf16" if has_bf16 else "fp32"), {}
    names = args.rows or (CPU_ROWS if DEVICE.type == "cpu" else GPU_ROWS)
    for name in names:
        if name not in ("scaling", "schedules"):
            its_own = ROWS[name].gpu_precision if DEVICE.type == "cuda" else precision
            results[name] = compare(name, args.precision or its_own, args.steps)
    if args.chart and results:
        draw(results, args.chart)
    if "scaling" in names:
        scaling(precision, args.steps)
    if "schedules" in names:
        schedules(precision, args.steps)


if __name__ == "__main__":
    main()
