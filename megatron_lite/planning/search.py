"""A branch-and-bound search for the layouts that fit a model on some GPUs, the quickest first.

A *split* gives each kind of parallelism its size. A *variant* of a split adds a pipeline schedule,
a ZeRO stage, and full recomputation or none. The search lists each split's quickest variant.
"""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, product
from typing import NamedTuple

import torch

from megatron_lite.arguments.flags.parallel import SHARDING_STRATEGIES, ParallelConfig
from megatron_lite.arguments.layout import layout_of
from megatron_lite.config.parallel import (
    ONE_F_ONE_B,
    SHARDS_GRADIENTS,
    SHARDS_WEIGHTS,
    ZERO_BUBBLE_V,
)
from megatron_lite.messages import UserError
from megatron_lite.parallel.pipeline.schedule import SCHEDULES
from megatron_lite.planning.hardware import Hardware
from megatron_lite.planning.rank_memory import Memory
from megatron_lite.planning.timing import least_bubble, least_seconds, slowdown, step_seconds
from megatron_lite.planning.workload import Workload

USABLE_SHARE = 0.9  # of a GPU's memory; the rest is for CUDA, NCCL and fragmentation
MOST_VIRTUAL_STAGES = 4


@dataclass(frozen=True)
class Candidate:
    """A workload that fits the GPUs, with its peak memory and its estimated step time."""

    work: Workload
    fullest_stage: int
    memory: int  # the bytes of a rank of that stage
    seconds: float


class _Bound(NamedTuple):
    """A lower bound on a split's step time. The last is exact, and comes with the candidate."""

    seconds: float
    candidate: Candidate | None = None


class _Schedule(NamedTuple):
    """A pipeline schedule, and the virtual stages that are asked of it."""

    name: str
    virtual_stages: int | None = None


_PLAIN_1F1B = _Schedule(ONE_F_ONE_B)


def search(work: Workload, gpus: int, hardware: Hardware) -> Iterator[Candidate]:
    """Yield the quickest variant that fits of each split of the GPUs, in order of step time.

    The merge always advances the split with the lowest bound, so most variants are never estimated.
    """
    splits = list(_splits(work, gpus, hardware.gpus_per_node))
    if not splits:
        raise UserError(
            f"no layout of --world-size {gpus} divides the heads, the layers and "
            f"--global-batch-size {work.training.global_batch_size}; make that batch a multiple of "
            f"{gpus * work.training.micro_batch_size}, or use another number of GPUs"
        )
    too_large: list[int] = []
    bounds = [_rising_bounds(split, hardware, too_large) for split in splits]
    merged = heapq.merge(*bounds, key=lambda bound: bound.seconds)
    candidates = (bound.candidate for bound in merged if bound.candidate)
    first = next(candidates, None)
    if first is None:
        raise UserError(_explain_no_fit(work, min(too_large)))
    return chain([first], candidates)


def _explain_no_fit(work: Workload, least_bytes: int) -> str:
    remedies = "use more GPUs"
    if work.dtype == torch.float32:
        remedies += ", --bf16"
    return (
        f"no layout fits: the leanest needs {least_bytes / 1e9:,.1f} GB or more, which may be "
        f"{USABLE_SHARE:.0%} of --gpu-memory-gb at most; {remedies}, or a smaller "
        "--micro-batch-size or --seq-length"
    )


def _rising_bounds(split: Workload, hardware: Hardware, too_large: list[int]) -> Iterator[_Bound]:
    """Yield ever tighter bounds on a split's step time, and last its best variant, if any fits.

    The bytes of the variants that do not fit are appended to `too_large`.
    """
    least = least_seconds(split, hardware)
    yield _Bound(least)

    usable = USABLE_SHARE * hardware.gpu_memory_gb * 1e9

    def fits(memory: Memory) -> bool:
        if memory.total > usable:
            too_large.append(memory.total)
        return memory.total <= usable

    if not any(fits(variant.memory(0)) for variant in _lean_variants(split)):
        return

    def bound_of(variant: Workload) -> float:
        return least * slowdown(variant) * (1 + least_bubble(variant.pipeline))

    best: Candidate | None = None
    for variant in sorted(_variants(split, hardware), key=bound_of):
        bound = bound_of(variant)
        if best and best.seconds < bound:
            break
        yield _Bound(bound)
        # The cheapest estimate that can rule the variant out comes first.
        if not fits(variant.memory(0)):
            continue
        seconds = step_seconds(variant, hardware)
        if best and best.seconds <= seconds:
            continue
        stage, memory = variant.fullest_stage()
        if fits(memory):
            best = Candidate(variant, stage, memory.total, seconds)
    if best:
        yield _Bound(best.seconds, best)


def _splits(work: Workload, gpus: int, gpus_per_node: int) -> Iterator[Workload]:
    """Yield the workload at each valid choice of tensor, context, expert and pipeline sizes."""
    moe = work.spec.moe
    divisors = [size for size in range(1, gpus + 1) if gpus % size == 0]
    in_node = [size for size in divisors if size <= gpus_per_node]
    stage_counts = [size for size in divisors if size <= work.spec.num_layers]
    expert_sizes = [1]
    if moe:
        expert_sizes = [size for size in divisors if moe.experts % size == 0]
    model = replace(
        work.model, recompute_granularity=None, recompute_method="uniform", recompute_num_layers=1
    )

    for tensor, context, expert, stages in product(in_node, in_node, expert_sizes, stage_counts):
        parallel = ParallelConfig(
            tensor_model_parallel_size=tensor,
            sequence_parallel=tensor > 1,
            context_parallel_size=context,
            pipeline_model_parallel_size=stages,
            expert_model_parallel_size=expert,
            # Experts stay unsharded, since each shard would need a copy of every token.
            expert_tensor_parallel_size=1 if moe else 0,
        )
        try:
            layout = layout_of(parallel, gpus)
            training = replace(work.training, data_ranks=layout.data)
            split = replace(work, model=model, parallel=parallel, layout=layout, training=training)
        except UserError:  # training's own checks refuse these sizes
            continue
        yield split


def _variants(split: Workload, hardware: Hardware) -> Iterator[Workload]:
    """Yield a split with every schedule and sharding, each without and with recomputation."""
    # HSDP shards within each node, and replicates across the nodes.
    replicas = split.layout.span("replicas")
    nodes = max(1, replicas.stride * replicas.size // hardware.gpus_per_node)
    instance_counts = sorted({1, math.gcd(replicas.size, nodes)})
    recomputing = replace(split.model, recompute_granularity="full")
    for schedule, sharding in product(_schedules(split), _shardings(split, instance_counts)):
        variant = _variant(split, sharding, schedule)
        yield variant
        yield replace(variant, model=recomputing)


def _lean_variants(split: Workload) -> Iterator[Workload]:
    """Yield the variants that need the least memory: plain 1F1B, recomputation, and no HSDP."""
    recomputing = replace(split, model=replace(split.model, recompute_granularity="full"))
    for sharding in _shardings(split, instance_counts=[1]):
        yield _variant(recomputing, sharding, _PLAIN_1F1B)


def _variant(split: Workload, sharding: ParallelConfig, schedule: _Schedule) -> Workload:
    """Return a split's workload with this sharding and schedule."""
    parallel = replace(
        sharding,
        pipeline_schedule=schedule.name,
        num_virtual_stages_per_pipeline_rank=schedule.virtual_stages,
    )
    layout = layout_of(parallel, split.layout.world_size)
    return replace(split, parallel=parallel, layout=layout)


def _schedules(split: Workload) -> list[_Schedule]:
    """List the pipeline schedules to try, interleaved wherever the layers divide evenly."""
    stages = split.layout.pipeline
    if stages == 1:
        return [_PLAIN_1F1B]
    even_chunk_counts = [
        chunks
        for chunks in range(2, MOST_VIRTUAL_STAGES + 1)
        if split.spec.num_layers % (stages * chunks) == 0
    ]
    schedules = []
    for name in SCHEDULES:
        if name != ZERO_BUBBLE_V:
            schedules.append(_Schedule(name))
            schedules += [_Schedule(name, chunks) for chunks in even_chunk_counts]
        elif 2 in even_chunk_counts:  # ZB-V has two chunks a stage without being asked
            schedules.append(_Schedule(name))
    return schedules


def _shardings(split: Workload, instance_counts: list[int]) -> list[ParallelConfig]:
    """List a split's flags with ZeRO-1, and with each higher stage at each HSDP instance count."""
    zero_stages = [SHARDS_GRADIENTS]
    if split.layout.pipeline == 1:  # a pipeline keeps its weights gathered
        zero_stages.append(SHARDS_WEIGHTS)
    replicas = split.layout.span("replicas").size

    shardings = [replace(split.parallel, use_distributed_optimizer=True)]
    for zero_stage, instances in product(zero_stages, instance_counts):
        if instances >= replicas:  # an instance would have nobody to shard with
            continue
        fully_sharded = replace(
            split.parallel,
            use_megatron_fsdp=True,
            data_parallel_sharding_strategy=SHARDING_STRATEGIES[zero_stage],
            num_distributed_optimizer_instances=instances,
        )
        shardings.append(fully_sharded)
    return shardings
