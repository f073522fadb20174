"""Translating the flags of parallelism and a world size into a `Layout` of ranks."""

import math

from megatron_lite.arguments.flags.parallel import ParallelConfig
from megatron_lite.messages import UserError, require_divisible
from megatron_lite.parallel.layout import Layout


def layout_of(config: ParallelConfig, world_size: int) -> Layout:
    """Arrange `world_size` ranks as the flags ask. Data parallelism takes the ranks left over."""
    tensor = config.tensor_model_parallel_size
    context = config.context_parallel_size
    pipeline = config.pipeline_model_parallel_size
    dense_sizes = {
        "--tensor-model-parallel-size": tensor,
        "--context-parallel-size": context,
        "--pipeline-model-parallel-size": pipeline,
    }
    # MoE layers divide the same ranks in a second way.
    expert_sizes = {
        "--expert-tensor-parallel-size": config.expert_tensor_parallel_size or 1,
        "--expert-model-parallel-size": config.expert_model_parallel_size,
        "--pipeline-model-parallel-size": pipeline,
    }
    _require_whole_replicas(dense_sizes, world_size)
    _require_whole_replicas(expert_sizes, world_size)

    data = world_size // (tensor * context * pipeline)
    instances = _optimizer_instances(config)
    require_divisible(
        "the count of data and context ranks",
        data * context,
        "--num-distributed-optimizer-instances",
        instances,
    )
    return Layout(
        tensor=tensor,
        context=context,
        data=data,
        pipeline=pipeline,
        expert=config.expert_model_parallel_size,
        expert_tensor=config.expert_tensor_parallel_size,
        instances=instances,
    )


def fewest_ranks(config: ParallelConfig) -> int:
    """The smallest world size that the flags of parallelism allow."""
    weight_shards = config.tensor_model_parallel_size * config.pipeline_model_parallel_size
    return math.lcm(ranks_per_replica(config), weight_shards * _optimizer_instances(config))


def ranks_per_replica(config: ParallelConfig) -> int:
    """The fewest ranks that make whole replicas of both the dense layers and the experts."""
    ranks_per_stage = math.lcm(
        config.tensor_model_parallel_size * config.context_parallel_size,
        config.expert_model_parallel_size * (config.expert_tensor_parallel_size or 1),
    )
    return ranks_per_stage * config.pipeline_model_parallel_size


def _optimizer_instances(config: ParallelConfig) -> int:
    """The number of HSDP groups, each of which shards one copy of the optimizer's state."""
    if not config.zero_stage:
        return 1
    return config.num_distributed_optimizer_instances


def _require_whole_replicas(sizes: dict[str, int], world_size: int) -> None:
    """Refuse a world size that is not a multiple of the product of these flags' parallel sizes."""
    replica = math.prod(sizes.values())
    if world_size % replica:
        factors = [f"{flag} {size}" for flag, size in sizes.items() if size > 1]
        raise UserError(
            f"{' x '.join(factors)} needs a multiple of {replica} ranks, but the world "
            f"size is {world_size}; start that many (torchrun --nproc_per_node), or use smaller "
            "sizes"
        )
