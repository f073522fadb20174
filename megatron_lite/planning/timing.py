"""How long a step takes: arithmetic, the pipeline's idle time, and traffic that is not hidden."""

import math
from functools import cache

from megatron_lite.config.parallel import SHARDS_GRADIENTS, ZERO_BUBBLE_V
from megatron_lite.parallel.pipeline.schedule import Pipeline, pass_times
from megatron_lite.planning.compute import flops_per_token
from megatron_lite.planning.hardware import Hardware
from megatron_lite.planning.memory import Workload
from megatron_lite.planning.traffic import traffic

FP8_SPEEDUP = 1.3
RECOMPUTATION = 1 / 3  # one more forward pass
DEFERRAL = 0.03  # for the copies that a zero-bubble schedule makes
COST_OF_HIDDEN = 0.1  # of its time, since traffic takes cores and memory bandwidth
TIMELINE_WIDTH = 96
# The layout's axis for each kind of traffic that has another name.
AXES = {
    "expert": "experts",
    "data": "within replicas",
    "expert data": "within expert_replicas",
    "instances": "across replicas",
}


def assumptions(work: Workload, hardware: Hardware) -> str:
    fp8 = f" ({FP8_SPEEDUP:g} times that with FP8)" * bool(work.model.fp8.fp8_format)
    return (
        f"a GPU sustains {hardware.gpu_tflops:g} TFLOP/s{fp8}, and sends "
        f"{hardware.node_gb_per_s:g} GB/s within a node of {hardware.gpus_per_node} and "
        f"{hardware.network_gb_per_s:g} between nodes"
    )


def step_seconds(work: Workload, hardware: Hardware) -> float:
    """That of the slowest kind of stage: the first, an inner one or the last."""
    stages = work.layout.pipeline
    slowest = max(_stage_seconds(work, stage, hardware) for stage in {0, stages // 2, stages - 1})
    return slowest * (1 + bubble(work))


def _stage_seconds(work: Workload, stage: int, hardware: Hardware) -> float:
    """Only the data ranks' traffic hides behind arithmetic."""
    computing = _computing_seconds(work, hardware) * slowdown(work)
    sending = _sending_seconds(work, stage, hardware)
    hidden = sum(sending.pop(kind) for kind in ("data", "expert data", "instances"))
    is_spread = work.parallel.zero_stage >= SHARDS_GRADIENTS
    cover = computing / (1 if is_spread else work.training.microbatches)
    exposed = sum(sending.values()) + max(COST_OF_HIDDEN * hidden, hidden - cover)
    return computing + exposed


def least_seconds(work: Workload, hardware: Hardware) -> float:
    """About the least that any schedule and sharding could reach on this split of the GPUs."""
    sending = _sending_seconds(work, 0, hardware)
    inside_blocks = sum(sending[kind] for kind in ("tensor", "context", "expert"))
    return _computing_seconds(work, hardware) + inside_blocks / 2


def slowdown(work: Workload) -> float:
    """The factor on the arithmetic, from recomputation and from a zero-bubble schedule."""
    runs = work.runs(0)
    layers = sum(len(run) for run, _ in runs)
    again = sum(len(run) for run, is_recomputed in runs if is_recomputed)
    recomputing = 1 + RECOMPUTATION * again / max(layers, 1)
    return recomputing * (1 + DEFERRAL * work.pipeline.defers_weights)


def _computing_seconds(work: Workload, hardware: Hardware) -> float:
    """On the stage with the most layers."""
    training, architecture = work.training, work.architecture
    flops: float = flops_per_token(architecture, training.seq_length, work.recipe)
    flops *= training.global_batch_size * training.seq_length / work.layout.world_size
    layers = max(sum(len(chunk.layers) for chunk in chunks) for chunks in work.stages)
    flops *= layers * work.layout.pipeline / architecture.num_blocks
    in_fp8 = work.model.fp8.layers(architecture.num_layers)
    flops *= 1 - (1 - 1 / FP8_SPEEDUP) * len(in_fp8) / architecture.num_layers
    return flops / (1e12 * hardware.gpu_tflops)


def _sending_seconds(work: Workload, stage: int, hardware: Hardware) -> dict[str, float]:
    seconds = {}
    for kind, count in traffic(work, stage).items():
        stride, size = work.layout.span(AXES.get(kind, kind))
        rate = hardware.node_gb_per_s
        if stride * size > hardware.gpus_per_node:
            # A ring leaves a node through the cards of all its ranks there; an all-to-all cannot.
            cards = 1 if kind in ("context", "expert") else max(1, hardware.gpus_per_node // stride)
            rate = min(rate, cards * hardware.network_gb_per_s)
        seconds[kind] = count / 1e9 / rate
    return seconds


def gpu_hours(work: Workload, seconds: float) -> tuple[float, str]:
    """The hours, and what they buy: the run, or if it has no length a billion tokens."""
    training = work.training
    samples = training.end()[1] or 1e9 / training.seq_length
    hours = samples / training.global_batch_size * seconds * work.layout.world_size / 3600
    return hours, "the run" if training.end()[1] else "a billion tokens"


def bubble(work: Workload) -> float:
    """A stage's idle time over its busy time, if all chunks take equally long."""
    pipeline = work.pipeline
    stages, chunks, microbatches = pipeline[:3]
    is_full = microbatches >= (2 * stages - 1 if pipeline.schedule == ZERO_BUBBLE_V else stages)
    is_even = chunks == 1 or microbatches % stages == 0 or pipeline.schedule == ZERO_BUBBLE_V
    if is_even and (is_full or not pipeline.defers_weights):
        return least_bubble(pipeline)
    # Each whole round past the second adds busy time alone, so a long step need not be played.
    played = min(microbatches, 2 * stages + microbatches % stages)
    return _idle(pipeline._replace(microbatches=played)) / microbatches


def least_bubble(pipeline: Pipeline) -> float:
    """The papers' formulas, which hold with enough microbatches in whole rounds."""
    share = 1 / 3 if pipeline.defers_weights else 1
    return share * (pipeline.stages - 1) / (pipeline.chunks * pipeline.microbatches)


@cache
def _idle(pipeline: Pipeline) -> float:
    """In units of one microbatch's time on a stage."""
    return max(pass_times(pipeline).values()) / (3 * pipeline.chunks) - pipeline.microbatches


def timeline(pipeline: Pipeline) -> str:
    """Each stage's passes in one step. The middle of a long step is cut out."""
    stages, chunks, count = pipeline[:3]
    rounds = max(2, math.ceil(TIMELINE_WIDTH / stages))  # those in the middle are all alike
    ends = pass_times(pipeline._replace(microbatches=min(count, rounds * stages + count % stages)))
    rows = [["."] * max(ends.values()) for _ in range(stages)]
    for (stage, done), end in ends.items():
        mark = done.kind * pipeline.duration(done)
        rows[stage][end - len(mark) : end] = mark.lower() if done.chunk % 2 else mark
    legend = (
        "B backward to the input, W to the weights" if pipeline.defers_weights else "BB backward"
    )
    legend += ", . idle" + "; odd chunks in lower case" * (chunks > 1)
    lines, half = [f"its pipeline: F forward, {legend}"], TIMELINE_WIDTH // 2
    for stage, row in enumerate(map("".join, rows)):
        shown = row if len(row) <= TIMELINE_WIDTH else f"{row[:half]} ~ {row[-half:]}"
        lines.append(f"{stage:4} {shown}")
    return "\n".join(lines)
