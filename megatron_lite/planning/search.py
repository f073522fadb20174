"""Which layouts fit a model on some GPUs, the quickest first.

A split gives each kind of parallelism its size. Its forms add a schedule, a way of sharding, and
recomputation or none.
"""

import contextlib
import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, product
from typing import Any

from megatron_lite.arguments.flag import flags_of, spell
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
from megatron_lite.planning.memory import Workload
from megatron_lite.planning.timing import (
    bubble,
    gpu_hours,
    least_bubble,
    least_seconds,
    slowdown,
    step_seconds,
)
from megatron_lite.planning.traffic import traffic

USABLE_SHARE = 0.9  # of a GPU's memory; the rest is for CUDA, NCCL and fragmentation
MOST_VIRTUAL_STAGES = 4


@dataclass(frozen=True)
class Candidate:
    work: Workload
    stage: int  # the fullest
    memory: int
    seconds: float

    @property
    def flags(self) -> str:
        parallel, granularity = self.work.parallel, self.work.model.recompute_granularity
        words = [
            spell(parallel, item.name, getattr(parallel, item.name))
            for item in flags_of(parallel)
            if getattr(parallel, item.name) != item.default
            or item.name in ("tensor_model_parallel_size", "pipeline_model_parallel_size")
        ]
        words.append(f"--micro-batch-size {self.work.training.micro_batch_size}")
        return " ".join(words + ["--recompute-granularity full"] * bool(granularity))


def search(work: Workload, gpus: int, hardware: Hardware) -> Iterator[Candidate]:
    """Each split of the GPUs that fits, in its quickest form.

    The merge always advances the split with the lowest bound, so most forms are never worked out.
    """
    too_large: list[int] = []
    splits = [_refine(s, hardware, too_large) for s in _splits(work, gpus, hardware.gpus_per_node)]
    if not splits:
        raise UserError(
            f"no layout of --world-size {gpus} divides the heads, the layers and "
            f"--global-batch-size {work.training.global_batch_size}; make that batch a multiple of "
            f"{gpus * work.training.micro_batch_size}, or use another number of GPUs"
        )
    found = (best for _, best in heapq.merge(*splits, key=lambda pair: pair[0]) if best)
    if not (first := next(found, None)):
        raise UserError(
            f"no layout fits: the leanest needs {min(too_large) / 1e9:,.1f} GB or more, which may "
            f"be {USABLE_SHARE:.0%} of --gpu-memory-gb at most; use more GPUs, "
            f"{'--bf16, ' * (work.itemsize == 4)}or a smaller --micro-batch-size or --seq-length"
        )
    return chain([first], found)


def _refine(
    split: Workload, hardware: Hardware, too_large: list[int]
) -> Iterator[tuple[float, Candidate | None]]:
    """Rising bounds on a split's step time, and at last its best form, if any fits. The bytes of
    those that do not are added to `too_large`."""
    usable, least = USABLE_SHARE * hardware.gpu_memory_gb * 1e9, least_seconds(split, hardware)
    yield least, None
    leanest = min(form.memory(0).total for form in _forms(split, hardware, only_lean=True))
    if leanest > usable:
        too_large.append(leanest)
        return
    best, forms = None, _forms(split, hardware)
    bounds = [(least * slowdown(form) * (1 + least_bubble(form.pipeline)), form) for form in forms]
    for bound, form in sorted(bounds, key=lambda pair: pair[0]):
        if best and best.seconds < bound:
            break
        yield bound, None
        stage, memory = 0, form.memory(0)  # quick to tell, and most often the fullest
        if memory.total <= usable:
            stage, memory = form.fullest_stage()
        if memory.total > usable:
            too_large.append(memory.total)
        elif (seconds := step_seconds(form, hardware)) < (best.seconds if best else math.inf):
            best = Candidate(form, stage, memory.total, seconds)
    if best:
        yield best.seconds, best


def table(candidates: Sequence[Candidate]) -> str:
    rows = []
    for each in candidates:
        work, layout = each.work, each.work.layout
        instances = f" x {layout.instances}" * (layout.instances > 1)
        row = {
            "tensor": layout.tensor, "context": layout.context, "pipeline": layout.pipeline,
            "virtual": work.pipeline.chunks, "data": layout.data,
            "recompute": work.model.recompute_granularity or "-",
            "memory GB": f"{each.memory / 1e9:.1f}", "bubble": f"{bubble(work):.1%}",
            "traffic GB": f"{sum(traffic(work, each.stage).values()) / 1e9:.1f}",
            **({"expert": layout.expert} if work.architecture.num_experts else {}),
            "step s": f"{each.seconds:.3g}",
            "GPU-hours": f"{gpu_hours(work, each.seconds)[0]:,.0f}",
            "schedule": work.parallel.schedule if layout.pipeline > 1 else "-",
            "sharding": SHARDING_STRATEGIES[work.parallel.zero_stage] + instances,
        }  # fmt: skip
        rows.append([*map(str, row.values())])
    widths = [max(map(len, column)) for column in zip(row, *rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, each, widths)) for each in [row, *rows])


def _splits(work: Workload, gpus: int, gpus_per_node: int) -> Iterator[Workload]:
    divisors = [n for n in range(1, gpus + 1) if gpus % n == 0]
    in_node = [n for n in divisors if n <= gpus_per_node]
    layers, experts = work.architecture.num_layers, work.architecture.num_experts
    expert_sizes = [n for n in divisors if (experts or 1) % n == 0]
    model = replace(work.model, recompute_method="uniform", recompute_num_layers=1)
    work = replace(work, model=replace(model, recompute_granularity=None))
    for tensor, context, expert, stages in product(in_node, in_node, expert_sizes, divisors):
        parallel = ParallelConfig(
            tensor_model_parallel_size=tensor,
            sequence_parallel=tensor > 1,
            context_parallel_size=context,
            pipeline_model_parallel_size=stages,
            expert_model_parallel_size=expert,
            expert_tensor_parallel_size=int(experts > 0),  # a shard gets a copy of each token
        )
        with contextlib.suppress(UserError):  # the checks are training's own
            layout = layout_of(parallel, gpus)
            training = replace(work.training, data_ranks=layout.data)
            if stages <= layers:
                yield replace(work, parallel=parallel, layout=layout, training=training)


def _forms(split: Workload, hardware: Hardware, only_lean: bool = False) -> Iterator[Workload]:
    """The lean ones have 1F1B, recomputation and one instance. If none fits, no other form does."""
    stages, layers = split.layout.pipeline, split.architecture.num_layers
    rounds = [n for n in range(2, MOST_VIRTUAL_STAGES + 1) if layers % (stages * n) == 0]
    schedules: list[dict[str, Any]] = [
        {"pipeline_schedule": schedule, "num_virtual_stages_per_pipeline_rank": virtual}
        for schedule, virtual in product(SCHEDULES, [None, *rounds])
        if (stages > 1 or (schedule, virtual) == (ONE_F_ONE_B, None))
        and (schedule != ZERO_BUBBLE_V or (virtual is None and 2 in rounds))
    ]
    shardings: list[dict[str, Any]] = [{"use_distributed_optimizer": True}]
    stride, replicas = split.layout.span("replicas")
    nodes = math.gcd(replicas, max(1, stride * replicas // hardware.gpus_per_node))
    strategies = SHARDING_STRATEGIES[SHARDS_GRADIENTS : SHARDS_WEIGHTS + (stages == 1)]
    shardings += [
        {
            "use_megatron_fsdp": True, "data_parallel_sharding_strategy": strategy,
            "num_distributed_optimizer_instances": instances,
        }
        for strategy, instances in product(strategies, {1, 1 if only_lean else nodes})
        if instances < replicas
    ]  # fmt: skip
    models = [split.model, replace(split.model, recompute_granularity="full")]
    if only_lean:
        schedules, models = schedules[:1], models[1:]
    for schedule, sharding, model in product(schedules, shardings, models):
        parallel = replace(split.parallel, **schedule, **sharding)
        layout = layout_of(parallel, split.layout.world_size)
        yield replace(split, parallel=parallel, layout=layout, model=model)
