"""Tokens per second of `pretrain_gpt.py` beside compiled peers, on the same work.

python -m benchmarks.speed [ROW ...] [--precision bf16|fp16|fp32] [--steps N] [--chart FILE.png]
"""

import argparse
import os
import statistics
import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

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
CHART_COLOURS = {
    "megatron_lite": "#1f6feb",
    "plain GPT, our allocator": "#57606a",
    "transformers, our allocator": "#8c959f",
    "transformers": "#c9d1d9",
}
# By its label, the arguments of `peer.py` for each further way to run transformers' experts.
EXPERT_MODES = {
    "  grouped, eager": ["grouped_mm", "eager"],
    "  a loop, compiled": ["eager", "compiled"],
    "  a loop, eager": ["eager", "eager"],
}
FULL_ATTENTION = "ours, attention everywhere"  # the label of a hybrid's twin
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


class Layout(NamedTuple):
    """One line of the scaling table."""

    command: Command
    data_ranks: int = 1  # each of which trains on the row's tokens in a step


def flops_of_step(row: Row) -> int:
    """The FLOPs of one training step of one data rank."""
    row = replace(row.dense, fp8=False)  # a router's share is slight
    settings = read_settings([*row.flags(), "--train-iters", "1"], world_size=1)
    return flops_per_token(settings.architecture, row.sequence) * row.tokens


def heats(row: Row, precision: str) -> list[dict[str, Command]]:
    """Split a row's peers into the groups that run beside us at one time.

    With dropout on a CPU, all together would not fit in memory.
    """
    allocator = OUR_ALLOCATOR if DEVICE.type == "cpu" else {}
    if row.attention_every:
        return [_peers_of_hybrid(row, precision, allocator)]
    untuned = {"transformers": Command(peer(row, precision))}
    tuned = _tuned_peers(row, precision, allocator)
    if row.dropout and allocator:
        return [tuned, untuned]
    return [untuned | tuned]


def _tuned_peers(row: Row, precision: str, allocator: dict[str, str]) -> dict[str, Command]:
    """The contenders that may be quicker than transformers with its default settings."""
    words = peer(row, precision)
    peers = {}
    if allocator:
        peers["transformers, our allocator"] = Command(words, environment=allocator)
    if row.experts:
        for label, mode in EXPERT_MODES.items():
            peers[label] = Command([*words, *mode], environment=allocator)
        peers["megatron_lite, dense"] = Command(ours(row.dense, precision))
    elif not row.query_groups:
        label = "plain GPT, our allocator" if allocator else "plain GPT"
        peers[label] = Command([*words, "plain", "compiled"], environment=allocator)
    return peers


def _peers_of_hybrid(row: Row, precision: str, allocator: dict[str, str]) -> dict[str, Command]:
    """transformers in each of its modes, or for the longest sequence our own full attention."""
    if row.sequence > ROWS["hybrid"].sequence:  # where transformers would not fit in memory
        llama = replace(row, attention_every=0)
        return {FULL_ATTENTION: Command(ours(llama, precision))}
    words = peer(row, precision)
    return {
        "transformers": Command([*words, "hybrid", "compiled"], environment=allocator),
        "  eager": Command([*words, "hybrid", "eager"], environment=allocator),
    }


def compare(name: str, precision: str, steps: int) -> dict[str, float]:
    """Print one row's table, and return how many times as quick we are as each contender."""
    row = ROWS[name]
    dtype = getattr(torch, DTYPES[precision])
    speedups = {}
    for peers in heats(row, precision):
        commands = {"megatron_lite": Command(ours(row, precision))} | peers
        rate_before = matmul_rate(DEVICE, dtype)
        results = _measure(commands, steps, row.turn_steps)
        best_rate = max(rate_before, matmul_rate(DEVICE, dtype))

        print(f"\n{name}, {precision}, matmul at {best_rate / 1e9:,.0f} GFLOP/s: {row}")
        _print_wall_times(row, results, best_rate)
        if DEVICE.type == "cpu" and sys.platform == "linux":
            _print_cpu_times(results)
        for label, result in results.items():
            speedups[label] = statistics.median(results["megatron_lite"].ratios_over(result))
    return speedups


def _measure(commands: dict[str, Command], steps: int, turn_steps: int) -> dict[str, Measurement]:
    """Time the commands in turns on a CPU, and one after another on a GPU."""
    if DEVICE.type == "cpu":
        results = race(list(commands.values()), steps, turn_steps)
    else:  # a GPU's speed holds steady, and its memory may not hold both
        results = [race([command], steps)[0] for command in commands.values()]
    return dict(zip(commands, results, strict=True))


def _print_wall_times(row: Row, results: dict[str, Measurement], best_rate: float) -> None:
    """Print each contender's speed and memory. `best_rate` is a large matmul's FLOP/s."""
    our_result = results["megatron_lite"]
    print(f"{'':30}  tokens/s  of matmul  peak GB  first step at, s  ours over it (least, most)")
    for label, result in results.items():
        flops = flops_of_step(replace(row, attention_every=0) if label == FULL_ATTENTION else row)
        ratio = "" if result is our_result else spread(our_result, result)
        print(
            f"{label:30}"
            f"{row.tokens / result.step_seconds:10,.0f}"
            f"{flops / result.step_seconds / best_rate:11.0%}"
            f"{result.peak_bytes / 1e9:9.2f}"
            f"{result.seconds[0]:18.1f}"
            f"  {ratio}",
            flush=True,
        )


def _print_cpu_times(results: dict[str, Measurement]) -> None:
    by_cpu = {label: result.in_cpu_time() for label, result in results.items()}
    our_result = by_cpu["megatron_lite"]
    print(f"{'':30}  CPU ms a step  ours over it (least, most)")
    for label, result in by_cpu.items():
        ratio = "" if result is our_result else spread(our_result, result)
        print(f"{label:30}{1000 * result.step_seconds:15,.1f}  {ratio}", flush=True)


def schedules(precision: str, steps: int) -> None:
    """Time a pipeline of two ranks of one core (or one GPU) each, under each schedule."""
    row = ROWS["schedules"]
    commands = []
    for name in SCHEDULES:
        flags = f"--pipeline-model-parallel-size 2 --pipeline-schedule {name}"
        commands.append(Command(ours(row, precision, flags), ranks=2, environment=ONE_THREAD))
    results = race(commands, steps)

    print(f"\nschedules, {precision}: {row}")
    print(f"{'':16}  tokens/s  peak GB  over 1F1B (least, most)")
    for name, result in zip(SCHEDULES, results, strict=True):
        print(
            f"{name:16}"
            f"{row.tokens / result.step_seconds:10,.0f}"
            f"{result.peak_bytes / 1e9:9.2f}"
            f"  {spread(result, results[0])}"
        )


def scaling(precision: str, steps: int) -> None:
    """Time two ranks of one core (or one GPU) each, against twice what one such rank does alone."""
    row = ROWS["scaling"]
    if hasattr(os, "sched_setaffinity") and DEVICE.type == "cpu":
        two_cores = sorted(os.sched_getaffinity(0))[:2]
        os.sched_setaffinity(0, two_cores)
    layouts = _scaling_layouts(row, precision)
    results = race([layout.command for layout in layouts.values()], steps)

    print(f"\nscaling, {precision}: {row}")
    print(f"{'':30}  tokens/s  of twice its one rank (least, most)")
    one_rank = results[0]
    for (label, layout), result in zip(layouts.items(), results, strict=True):
        if layout.command.ranks == 1:
            one_rank = result
            efficiency = ""
        else:
            efficiency = spread(result, one_rank, factor=layout.data_ranks / 2)
        tokens = layout.data_ranks * row.tokens
        print(f"{label:30}{tokens / result.step_seconds:10,.0f}  {efficiency}")


def _scaling_layouts(row: Row, precision: str) -> dict[str, Layout]:
    """The scaling table's lines. A one-rank line is the baseline of the lines below it."""

    def our_layout(flags: str, ranks: int, data_ranks: int = 1) -> Layout:
        words = ours(row, precision, flags, data_ranks)
        return Layout(Command(words, ranks, ONE_THREAD), data_ranks)

    def peer_layout(ranks: int) -> Layout:
        command = Command(peer(row, precision), ranks, ONE_THREAD | OUR_ALLOCATOR)
        return Layout(command, data_ranks=ranks)

    apart = Command(["benchmarks.apart", *ours(row, precision)], ranks=2, environment=ONE_THREAD)
    tensor = "--tensor-model-parallel-size 2"
    return {
        "one rank": our_layout("", ranks=1),
        "two ranks that never talk": Layout(apart, data_ranks=2),
        "data 2": our_layout("--use-distributed-optimizer", ranks=2, data_ranks=2),
        "tensor 2": our_layout(tensor, ranks=2),
        "tensor 2, sequence parallel": our_layout(f"{tensor} --sequence-parallel", ranks=2),
        "pipeline 2": our_layout("--pipeline-model-parallel-size 2", ranks=2),
        "transformers, one rank": peer_layout(ranks=1),
        "transformers, DDP 2": peer_layout(ranks=2),
    }


def spread(result: Measurement, other: Measurement, factor: float = 1.0) -> str:
    """Format how many times as quick `result` was as `other`, as "median (least, most)"."""
    ratios = [factor * ratio for ratio in result.ratios_over(other)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}, {max(ratios):.2f})"


def draw(results: dict[str, dict[str, float]], path: Path) -> None:
    """Chart each contender's speed over transformers', from what `compare` gave for each row."""
    from matplotlib.figure import Figure

    results = {name: speedups for name, speedups in results.items() if "transformers" in speedups}
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes = figure.subplots()
    middle = (len(CHART_COLOURS) - 1) / 2
    for place, (label, colour) in enumerate(CHART_COLOURS.items()):
        offset = 0.22 * (place - middle)  # from the row's tick
        positions = []
        heights = []
        for tick, speedups in enumerate(results.values()):
            if label in speedups:
                positions.append(tick + offset)
                heights.append(speedups["transformers"] / speedups[label])
        if heights:
            bars = axes.bar(positions, heights, width=0.2, label=label, color=colour)
            axes.bar_label(bars, fmt="%.2f", fontsize=8)
    axes.set_xticks(range(len(results)), list(results))
    axes.set_ylabel("tokens per second,\nover compiled transformers")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, fontsize=9, frameon=False)
    figure.savefig(path, dpi=110)


def _default_precision() -> str:
    """Choose bf16 where the device computes in it, and otherwise say that fp32 stands in."""
    if matmul_dtype(DEVICE, torch.bfloat16) == torch.bfloat16:
        return "bf16"
    print("This CPU has no bf16 instructions, so both sides run in fp32.")
    return "fp32"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}")
    parser.add_argument("--precision", choices=DTYPES)
    parser.add_argument("--steps", type=int, default=5, help="timed turns, after two untimed")
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()
    unknown = set(args.rows) - set(ROWS)
    if unknown:
        parser.error(f"no row {', '.join(unknown)}; use {', '.join(ROWS)}")

    precision = args.precision or _default_precision()
    default_rows = CPU_ROWS if DEVICE.type == "cpu" else GPU_ROWS
    names = args.rows or default_rows
    results = {}
    for name in names:
        if name in ("scaling", "schedules"):  # these have tables of their own, below
            continue
        row_precision = precision
        if DEVICE.type == "cuda" and not args.precision:
            row_precision = ROWS[name].gpu_precision
        results[name] = compare(name, row_precision, args.steps)
    if args.chart and results:
        draw(results, args.chart)
    if "scaling" in names:
        scaling(precision, args.steps)
    if "schedules" in names:
        schedules(precision, args.steps)


if __name__ == "__main__":
    main()
