"""Where each rank stands: tensor ranks vary fastest, then context, data and pipeline.

For the experts, a stage's ranks are cut a second time: expert tensor, expert, expert data.
"""

import math
from dataclasses import dataclass

from megatron_lite.arguments.flag import require_divisible
from megatron_lite.arguments.flags.parallel import ParallelConfig
from megatron_lite.messages import UserError


@dataclass(frozen=True)
class Layout:
    tensor: int = 1
    context: int = 1
    data: int = 1
    pipeline: int = 1
    expert: int = 1
    expert_tensor: int = 0  # 0 for a model without experts
    instances: int = 1  # groups of replicas, each with all of the optimizer's states between them

    @classmethod
    def of(cls, config: ParallelConfig, world_size: int) -> "Layout":
        tensor, context = config.tensor_model_parallel_size, config.context_parallel_size
        expert, shards = config.expert_model_parallel_size, config.expert_tensor_parallel_size
        pipeline = config.pipeline_model_parallel_size
        for sizes in (
            {"tensor-model": tensor, "context": context, "pipeline-model": pipeline},
            {"expert-tensor": shards or 1, "expert-model": expert, "pipeline-model": pipeline},
        ):
            if world_size % (model := math.prod(sizes.values())):
                flags = [f"--{kind}-parallel-size {n}" for kind, n in sizes.items() if n > 1]
                raise UserError(
                    f"{' x '.join(flags)} needs a multiple of {model} ranks, but the world size is "
                    f"{world_size}; start that many (torchrun --nproc_per_node), or use smaller "
                    "sizes"
                )
        data = world_size // (tensor * context * pipeline)
        instances = config.num_distributed_optimizer_instances if config.zero_stage else 1
        if config.use_megatron_fsdp:  # without it, the first release took any number
            name = "--num-distributed-optimizer-instances"
            require_divisible(
                "the count of data and context ranks", data * context, name, instances
            )
        instances = math.gcd(instances, data * context)
        return cls(tensor, context, data, pipeline, expert, shards, instances)

    @staticmethod
    def fewest_ranks(config: ParallelConfig) -> int:
        within_stage = math.lcm(
            config.tensor_model_parallel_size * config.context_parallel_size,
            config.expert_model_parallel_size * (config.expert_tensor_parallel_size or 1),
        )
        if config.use_megatron_fsdp:
            instances = config.num_distributed_optimizer_instances
            within_stage = math.lcm(within_stage, config.tensor_model_parallel_size * instances)
        return within_stage * config.pipeline_model_parallel_size

    @property
    def world_size(self) -> int:
        return self.tensor * self.context * self.data * self.pipeline

    def groups(self, axis: str) -> list[tuple[int, ...]]:
        """Every set of ranks that differ only along `axis`.

        "replicas" joins context and data: those ranks hold the same weights. "experts" joins expert
        tensor and expert: those hold one set of experts between them. "ends" pairs a pipeline's
        first stage with its last, and leaves each other stage alone. Replicas of either kind are
        cut again, "within" and "across" the optimizer's instances.
        """
        if axis == "ends":
            stages = self.groups("pipeline")
            ends = [tuple(sorted({ranks[0], ranks[-1]})) for ranks in stages]
            return ends + [(rank,) for ranks in stages for rank in ranks[1:-1]]
        stride, size = self.span(axis)
        firsts = [rank for rank in range(self.world_size) if rank // stride % size == 0]
        return [tuple(range(first, first + size * stride, stride)) for first in firsts]

    def span(self, axis: str) -> tuple[int, int]:
        """The distance between neighbouring ranks of a group, and their number."""
        if " " in axis:
            side, replicas = axis.split()
            stride, size = self.span(replicas)
            within = size // math.gcd(size, self.instances)
            return (stride, within) if side == "within" else (stride * within, size // within)
        stage, experts = self.world_size // self.pipeline, self.expert * self.expert_tensor
        return {
            "tensor": (1, self.tensor),
            "context": (self.tensor, self.context),
            "replicas": (self.tensor, self.context * self.data),
            "experts": (1, experts or 1),
            "expert_replicas": (experts, stage // experts) if experts else (1, 1),
            "stage": (1, stage),
            "pipeline": (stage, self.pipeline),
            "world": (1, self.world_size),
        }[axis]
