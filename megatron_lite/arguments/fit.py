"""Refusing sizes that a layout cannot split."""

from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.flags.parallel import ParallelConfig
from megatron_lite.messages import UserError, require_divisible


def check_fit(architecture: Architecture, parallel: ParallelConfig, seq_length: int) -> None:
    tensor = "--tensor-model-parallel-size", parallel.tensor_model_parallel_size
    context = "--context-parallel-size", parallel.context_parallel_size
    require_divisible("--num-attention-heads", architecture.num_attention_heads, *tensor)
    require_divisible("--num-query-groups", architecture.num_query_groups, *tensor)
    if architecture.num_experts:
        _check_experts(architecture, parallel)
    if architecture.moe_layer_freq or not architecture.num_experts:
        require_divisible("--ffn-hidden-size", architecture.ffn_hidden_size, *tensor)
    each = "each tensor rank's " * (tensor[1] > 1)
    require_divisible(
        f"{each}--num-attention-heads", architecture.num_attention_heads // tensor[1], *context
    )
    require_divisible("--seq-length", seq_length, *context)
    if parallel.sequence_parallel:
        each = "each context rank's " * (context[1] > 1)
        require_divisible(
            f"with --sequence-parallel, {each}--seq-length", seq_length // context[1], *tensor
        )


def _check_experts(architecture: Architecture, parallel: ParallelConfig) -> None:
    tensor = "--tensor-model-parallel-size", parallel.tensor_model_parallel_size
    expert = "--expert-model-parallel-size", parallel.expert_model_parallel_size
    shards = "--expert-tensor-parallel-size", parallel.expert_tensor_parallel_size
    if tensor[1] > 1 and not parallel.sequence_parallel:
        raise UserError(f"experts at {tensor[0]} {tensor[1]} need --sequence-parallel; add it")
    require_divisible("--num-experts", architecture.num_experts, *expert)
    require_divisible("--moe-ffn-hidden-size", architecture.moe_ffn_hidden_size, *shards)
    if architecture.add_bias_linear:
        require_divisible("with biases, --hidden-size", architecture.hidden_size, *shards)
    shared = architecture.moe_shared_expert_intermediate_size
    require_divisible("--moe-shared-expert-intermediate-size", shared, *tensor)
