"""From the flags of parallelism to a layout of ranks."""

import math

from megatron_lite.arguments.flags.parallel import ParallelConfig
from megatron_lite.messages import UserError, require_divisible
from megatron_lite.parallel.layout import Layout


def layout_of(config: ParallelConfig, world_size: int) -> Layout:
    """The layout of so many ranks under these flags."""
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
        require_divisible("the count of data and context ranks", data * context, name, instances)
    instances = math.gcd(instances, data * context)
    return Layout(tensor, context, data, pipeline, expert, shards, instances)


def fewest_ranks(config: ParallelConfig) -> int:
    """The smallest world size that these flags allow."""
    within_stage = math.lcm(
        config.tensor_model_parallel_size * config.context_parallel_size,
        config.expert_model_parallel_size * (config.expert_tensor_parallel_size or 1),
    )
    if config.use_megatron_fsdp:
        instances = config.num_distributed_optimizer_instances
        within_stage = math.lcm(within_stage, config.tensor_model_parallel_size * instances)
    return within_stage * config.pipeline_model_parallel_size
