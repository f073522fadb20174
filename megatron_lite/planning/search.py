"""Which layouts fit a model on some GPUs, least overhead first."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from megatron_lite.flags.flag import flags_of, spell
from megatron_lite.flags.parallel import ParallelConfig
from megatron_lite.layout.ranks import Layout
from megatron_lite.messages import UserError
from megatron_lite.pipeline.schedule import BACKWARD_TIME, FORWARD_TIME, pass_times
from megatron_lite.planning.compute import flops_per_token
from megatron_lite.planning.memory import Workload
from megatron_lite.planning.traffic import bubble, traffic

USABLE_SHARE = 0.9  # of a GPU's memory; the rest is for CUDA, NCCL and fragmentation
RECOMPUTATION = 1 / 3  # one more forward pass
# To rank idle time against traffic: the FLOPs that a recent GPU does while it sends one byte.
FLOPS_PER_BYTE_IN_NODE, FLOPS_PER_BYTE_ACROSS_NODES = 1_000, 10_000
MOST_VIRTUAL_STAGES = 4
TIMELINE_WIDTH = 96


@dataclass(frozen=True)
class Candidate:
    work: Workload
    memory: int  # on the fullest rank
    bubble: float
    traffic: float
    overhead: float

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


def search(work: Workload, gpus: int, gpus_per_node: int, gpu_bytes: float) -> list[Candidate]:
    """Each split of the GPUs that fits, in its best form."""
    best: dict[Layout, Candidate] = {}
    least = math.inf
    for variant in _variants(work, gpus, gpus_per_node):
        stage, memory = variant.fullest_stage()
        least = min(least, memory.total)
        if memory.total <= USABLE_SHARE * gpu_bytes:
            candidate = _assess(variant, stage, memory.total, gpus_per_node)
            rival = best.setdefault(variant.layout, candidate)
            best[variant.layout] = min(rival, candidate, key=lambda each: each.overhead)
    if math.isinf(least):
        raise UserError(
            f"no layout of --world-size {gpus} divides the heads, the layers and "
            f"--global-batch-size {work.training.global_batch_size}; make that batch a multiple of "
            f"{gpus * work.training.micro_batch_size}, or use another number of GPUs"
        )
    if not best:
        raise UserError(
            f"no layout fits: the leanest needs {least / 1e9:,.1f} GB, which may be "
            f"{USABLE_SHARE:.0%} of --gpu-memory-gb at most; use more GPUs, "
            f"{'--bf16, ' * (work.itemsize == 4)}or a smaller --micro-batch-size or --seq-length"
        )
    return sorted(best.values(), key=lambda each: each.overhead)


def table(candidates: Sequence[Candidate]) -> str:
    has_experts = bool(candidates[0].work.architecture.num_experts)
    lines = ["tensor  context  pipeline  virtual   data  recompute  memory GB  bubble  traffic GB"]
    lines[0] += "  expert" * has_experts
    for each in candidates:
        layout, recompute = each.work.layout, each.work.model.recompute_granularity or "-"
        lines.append(
            f"{layout.tensor:6}{layout.context:9}{layout.pipeline:10}{len(each.work.stages[0]):9}"
            f"{layout.data:7}{recompute:>11}{each.memory / 1e9:11.1f}{each.bubble:8.1%}"
            f"{each.traffic / 1e9:12.1f}" + f"{layout.expert:8}" * has_experts
        )
    return "\n".join(lines)


def timeline(work: Workload) -> str:
    """Each stage's passes in one step. The middle of a long step is cut out."""
    stages, chunks = work.layout.pipeline, len(work.stages[0])
    count = work.training.microbatches  # the rounds in the middle are all alike
    rounds = max(2, math.ceil(TIMELINE_WIDTH / stages))
    ends = pass_times(stages, chunks, min(count, rounds * stages + count % stages), True)
    rows = [["."] * max(ends.values()) for _ in range(stages)]
    for (stage, done), end in ends.items():
        mark = "B" * BACKWARD_TIME if done.backward else "F" * FORWARD_TIME
        rows[stage][end - len(mark) : end] = mark.lower() if done.chunk % 2 else mark
    lines = [
        "its pipeline: F forward, BB backward, . idle" + "; odd chunks in lower case" * (chunks > 1)
    ]
    for stage, row in enumerate(map("".join, rows)):
        half = TIMELINE_WIDTH // 2
        lines.append(
            f"{stage:4} {row if len(row) <= TIMELINE_WIDTH else f'{row[:half]} ~ {row[-half:]}'}"
        )
    return "\n".join(lines)


def _variants(work: Workload, gpus: int, gpus_per_node: int) -> Iterator[Workload]:
    divisors = [n for n in range(1, gpus + 1) if gpus % n == 0]
    in_node = [n for n in divisors if n <= gpus_per_node]
    rounds = range(1, MOST_VIRTUAL_STAGES + 1)
    layers, experts = work.architecture.num_layers, work.architecture.num_experts
    expert_sizes = [n for n in divisors if (experts or 1) % n == 0]
    for tensor, context, expert, stages, virtual in product(
        in_node, in_node, expert_sizes, divisors, rounds
    ):
        if stages > layers or (virtual > 1 and (stages == 1 or layers % (stages * virtual))):
            continue
        parallel = ParallelConfig(
            tensor_model_parallel_size=tensor,
            sequence_parallel=tensor > 1,
            context_parallel_size=context,
            pipeline_model_parallel_size=stages,
            expert_model_parallel_size=expert,
            expert_tensor_parallel_size=int(experts > 0),  # a shard gets a copy of each token
            num_virtual_stages_per_pipeline_rank=virtual if virtual > 1 else None,
            use_distributed_optimizer=True,
        )
        with contextlib.suppress(UserError):  # the checks are training's own
            layout = Layout.of(parallel, gpus)
            training = replace(work.training, data_ranks=layout.data)
            for granularity in (None, "full"):
                model = replace(
                    work.model,
                    recompute_granularity=granularity,
                    recompute_method="uniform",
                    recompute_num_layers=1,
                )
                yield replace(
                    work, parallel=parallel, layout=layout, training=training, model=model
                )


def _assess(work: Workload, stage: int, memory: int, gpus_per_node: int) -> Candidate:
    layout, training, sent = work.layout, work.training, traffic(work, stage)
    tokens = training.global_batch_size * training.seq_length
    flops = (
        flops_per_token(work.architecture, training.seq_length, work.recipe)
        * tokens
        / layout.world_size
    )
    spans = {
        "tensor": layout.tensor,
        "context": layout.tensor * layout.context,
        "data": layout.world_size // layout.pipeline,
        "pipeline": layout.world_size,
        "expert": layout.expert,
        "expert data": layout.world_size // layout.pipeline,
    }
    sending = sum(
        count
        * (FLOPS_PER_BYTE_IN_NODE if spans[kind] <= gpus_per_node else FLOPS_PER_BYTE_ACROSS_NODES)
        for kind, count in sent.items()
    )
    layers = max(sum(len(chunk.layers) for chunk in chunks) for chunks in work.stages)
    unevenness = layers * layout.pipeline / work.architecture.num_blocks
    recomputing = 1 + RECOMPUTATION * (work.model.recompute_granularity == "full")
    idle = bubble(work)
    overhead = (1 + idle) * unevenness * recomputing - 1 + sending / flops
    return Candidate(work, memory, idle, sum(sent.values()), overhead)
