"""An estimate of a step's time: FLOPs, the pipeline's bubble, and exposed traffic."""

from functools import cache
from typing import NamedTuple

from megatron_lite.config.parallel import SHARDS_GRADIENTS, ZERO_BUBBLE_V
from megatron_lite.parallel.pipeline.schedule import Pipeline, pass_times
from megatron_lite.planning.compute import flops_per_token
from megatron_lite.planning.hardware import Hardware
from megatron_lite.planning.traffic import AXES, traffic
from megatron_lite.planning.workload import Workload

# Rules of thumb. The overheads are shares of the time spent computing.
FP8_SPEEDUP = 1.3
RECOMPUTATION_OVERHEAD = 1 / 3  # one more forward pass
ZERO_BUBBLE_OVERHEAD = 0.03  # for the copies that the deferred weight gradients need
OVERLAP_COST = 0.1  # of overlapped traffic's time, since it takes cores and memory bandwidth

# Kinds of traffic.
OVERLAPPED = ("data", "expert data", "instances")
INSIDE_BLOCKS = ("tensor", "context", "expert")
ALL_TO_ALL = ("context", "expert")


class GpuHours(NamedTuple):
    """A number of GPU-hours, and the training that they pay for."""

    hours: float
    purpose: str  # "the run", or "a billion tokens" if the run has no length


def assumptions(work: Workload, hardware: Hardware) -> str:
    """Describe, for the user, the rates on which the estimated times rest."""
    rate = f"{hardware.gpu_tflops:g} TFLOP/s"
    if work.options.fp8.mode:
        rate += f" ({FP8_SPEEDUP:g} times that with FP8)"
    return (
        f"a GPU sustains {rate}, and sends {hardware.node_gb_per_s:g} GB/s within a node of "
        f"{hardware.gpus_per_node} and {hardware.network_gb_per_s:g} between nodes"
    )


def gpu_hours(work: Workload, seconds: float) -> GpuHours:
    """Convert the seconds of one step into GPU-hours for the run, or for a billion tokens."""
    training = work.training
    _, run_samples = training.end()
    if run_samples:
        steps = run_samples / training.global_batch_size
        purpose = "the run"
    else:
        steps = 1e9 / training.seq_length / training.global_batch_size
        purpose = "a billion tokens"
    return GpuHours(steps * seconds * work.layout.world_size / 3600, purpose)


# A step's time


def step_seconds(work: Workload, hardware: Hardware) -> float:
    """Estimate a step's seconds: those of the slowest pipeline stage, plus the bubble."""
    stages = work.layout.pipeline
    first_middle_and_last = {0, stages // 2, stages - 1}
    slowest = max(_stage_seconds(work, stage, hardware) for stage in first_middle_and_last)
    return slowest * (1 + bubble(work))


def least_seconds(work: Workload, hardware: Hardware) -> float:
    """Bound a step's seconds from below, for any schedule and ZeRO stage at these sizes."""
    sending = _sending_seconds(work, 0, hardware)
    inside_blocks = sum(sending[kind] for kind in INSIDE_BLOCKS)
    # Half of the first stage's traffic, as a margin for the variants in which it sends less.
    return _computing_seconds(work, hardware) + inside_blocks / 2


def slowdown(work: Workload) -> float:
    """The factor by which recomputation and a zero-bubble schedule lengthen the computing."""
    segments = work.segments(0)
    blocks = sum(len(segment.layers) for segment in segments)
    recomputed = sum(len(segment.layers) for segment in segments if segment.is_recomputed)
    factor = 1 + RECOMPUTATION_OVERHEAD * recomputed / max(blocks, 1)
    if work.pipeline.defers_weights:
        factor *= 1 + ZERO_BUBBLE_OVERHEAD
    return factor


def _stage_seconds(work: Workload, stage: int, hardware: Hardware) -> float:
    """The seconds of a step for which a stage computes or waits for traffic, without the bubble."""
    computing = _computing_seconds(work, hardware) * slowdown(work)
    sending = _sending_seconds(work, stage, hardware)
    overlapped = sum(sending[kind] for kind in OVERLAPPED)
    blocking = sum(seconds for kind, seconds in sending.items() if kind not in OVERLAPPED)

    # From ZeRO-2 up, each microbatch reduces its gradients. Below that, only the last one does.
    overlap_window = computing
    if work.parallel.zero_stage < SHARDS_GRADIENTS:
        overlap_window /= work.training.microbatches
    exposed = blocking + max(OVERLAP_COST * overlapped, overlapped - overlap_window)
    return computing + exposed


def _computing_seconds(work: Workload, hardware: Hardware) -> float:
    """The seconds of a step's FLOPs on a rank of the stage that has the most blocks."""
    training = work.training
    tokens_per_rank = training.global_batch_size * training.seq_length / work.layout.world_size
    flops = flops_per_token(work.architecture, training.seq_length, work.recipe) * tokens_per_rank

    most_blocks = max(sum(len(chunk.layers) for chunk in chunks) for chunks in work.stages)
    imbalance = most_blocks * work.layout.pipeline / work.spec.num_blocks
    return flops * imbalance * _fp8_time_factor(work) / (1e12 * hardware.gpu_tflops)


def _fp8_time_factor(work: Workload) -> float:
    """The factor, 1 or less, by which the layers in FP8 shorten the computing."""
    fp8 = work.options.fp8
    if not fp8.mode:
        return 1
    layers = work.spec.num_layers
    in_fp8 = [layer for layer in range(layers) if fp8.mode_of(layer, layers)]
    return 1 - (1 - 1 / FP8_SPEEDUP) * len(in_fp8) / layers


def _sending_seconds(work: Workload, stage: int, hardware: Hardware) -> dict[str, float]:
    """The seconds that each kind of a stage's traffic would take on its own."""
    return {
        kind: sent / 1e9 / _gb_per_s(work, kind, hardware)
        for kind, sent in traffic(work, stage).items()
    }


def _gb_per_s(work: Workload, kind: str, hardware: Hardware) -> float:
    """The rate at which a rank sends one kind of traffic, which is lower if it leaves the node."""
    span = work.layout.span(AXES[kind])
    if span.stride * span.size <= hardware.gpus_per_node:
        return hardware.node_gb_per_s
    # A ring leaves a node through the network cards of all its ranks there. An all-to-all cannot.
    cards = 1 if kind in ALL_TO_ALL else max(1, hardware.gpus_per_node // span.stride)
    return min(hardware.node_gb_per_s, cards * hardware.network_gb_per_s)


# The pipeline's bubble


def bubble(work: Workload) -> float:
    """Return the pipeline's bubble: a stage's idle time over its busy time, with equal chunks."""
    pipeline = work.pipeline
    if _reaches_least_bubble(pipeline):
        return least_bubble(pipeline)
    # Each round of microbatches past the second adds only busy time, so it need not be simulated.
    two_rounds = 2 * pipeline.stages + pipeline.microbatches % pipeline.stages
    shortened = pipeline._replace(microbatches=min(pipeline.microbatches, two_rounds))
    return _idle_time(shortened) / pipeline.microbatches


def least_bubble(pipeline: Pipeline) -> float:
    """Return the bubble by the closed formula of its schedule, which no step goes below."""
    # A zero-bubble schedule fills two thirds of the idle time of 1F1B with weight gradients.
    share = 1 / 3 if pipeline.defers_weights else 1
    return share * (pipeline.stages - 1) / (pipeline.chunks * pipeline.microbatches)


def _reaches_least_bubble(pipeline: Pipeline) -> bool:
    """Whether the step has enough microbatches, in full rounds, for the formula to be exact."""
    if pipeline.schedule == ZERO_BUBBLE_V:
        return pipeline.microbatches >= 2 * pipeline.stages - 1
    if pipeline.chunks > 1 and pipeline.microbatches % pipeline.stages:
        return False
    return not pipeline.defers_weights or pipeline.microbatches >= pipeline.stages


@cache
def _idle_time(pipeline: Pipeline) -> float:
    """Simulate a step, and return a stage's idle time in units of its time for one microbatch."""
    microbatch_time = 3 * pipeline.chunks  # backward takes twice as long as forward
    return max(pass_times(pipeline).values()) / microbatch_time - pipeline.microbatches
