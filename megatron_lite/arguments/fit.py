"""Checks that the model and the sequence divide evenly among tensor, context and expert ranks."""

from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.flags.parallel import ParallelConfig
from megatron_lite.messages import UserError, require_divisible

TENSOR_SIZE = "--tensor-model-parallel-size"
CONTEXT_SIZE = "--context-parallel-size"
EXPERT_SIZE = "--expert-model-parallel-size"
EXPERT_TENSOR_SIZE = "--expert-tensor-parallel-size"


def check_fit(architecture: Architecture, parallel: ParallelConfig, seq_length: int) -> None:
    """Refuse a model or a sequence length that the parallel sizes cannot shard evenly."""
    tensor = parallel.tensor_model_parallel_size
    if architecture.has_attention:
        _check_attention(architecture, parallel)
    _check_recurrent_layers(architecture, parallel)
    if architecture.num_experts:
        _check_experts(architecture, parallel)
    if architecture.has_dense_mlp:
        require_divisible("--ffn-hidden-size", architecture.ffn_hidden_size, TENSOR_SIZE, tensor)
    require_divisible("--seq-length", seq_length, CONTEXT_SIZE, parallel.context_parallel_size)
    if parallel.sequence_parallel:
        _check_sequence_parallel(seq_length, parallel)


def _check_query_groups(architecture: Architecture, tensor: int) -> None:
    """Check that each tensor rank gets whole query groups, or an equal slice of one."""
    groups = architecture.num_query_groups
    if groups % tensor == 0:
        return
    if tensor % groups:
        raise UserError(
            f"--num-query-groups {groups} must be a multiple or a divisor of {TENSOR_SIZE} "
            f"{tensor}; change one of them"
        )
    _, key_width, _ = architecture.qkv_sizes
    require_divisible("--num-query-groups x --kv-channels", key_width, TENSOR_SIZE, tensor)


def _check_attention(architecture: Architecture, parallel: ParallelConfig) -> None:
    """Check that attention's heads and query groups shard evenly."""
    tensor = parallel.tensor_model_parallel_size
    _check_heads("--num-attention-heads", architecture.num_attention_heads, parallel)
    _check_query_groups(architecture, tensor)


def _check_recurrent_layers(architecture: Architecture, parallel: ParallelConfig) -> None:
    """Check that tensor ranks get whole groups of a recurrent layer's heads."""
    tensor = parallel.tensor_model_parallel_size
    if architecture.has_delta_net:
        key_heads = architecture.linear_num_key_heads
        require_divisible("--linear-num-key-heads", key_heads, TENSOR_SIZE, tensor)
        _check_heads("--linear-num-value-heads", architecture.linear_num_value_heads, parallel)
    if architecture.has_mamba:
        require_divisible("--mamba-num-groups", architecture.mamba_num_groups, TENSOR_SIZE, tensor)
        _check_heads("--mamba-num-heads", architecture.mamba_num_heads, parallel)


def _check_heads(flag: str, heads: int, parallel: ParallelConfig) -> None:
    """Check a token mixer's heads, which tensor ranks shard, and then Ulysses' context ranks."""
    tensor = parallel.tensor_model_parallel_size
    require_divisible(flag, heads, TENSOR_SIZE, tensor)
    subject = flag
    if tensor > 1:
        subject = f"each tensor rank's {flag}"
    require_divisible(subject, heads // tensor, CONTEXT_SIZE, parallel.context_parallel_size)


def _check_sequence_parallel(seq_length: int, parallel: ParallelConfig) -> None:
    """Check sequence parallelism, which shards a context rank's tokens among the tensor ranks."""
    tensor = parallel.tensor_model_parallel_size
    context = parallel.context_parallel_size
    subject = "with --sequence-parallel, --seq-length"
    if context > 1:
        subject = "with --sequence-parallel, each context rank's --seq-length"
    require_divisible(subject, seq_length // context, TENSOR_SIZE, tensor)


def _check_experts(architecture: Architecture, parallel: ParallelConfig) -> None:
    """Check that an MoE layer's routed and shared experts shard evenly."""
    tensor = parallel.tensor_model_parallel_size
    expert = parallel.expert_model_parallel_size
    expert_tensor = parallel.expert_tensor_parallel_size
    if tensor > 1 and not parallel.sequence_parallel:
        raise UserError(f"experts at {TENSOR_SIZE} {tensor} need --sequence-parallel; add it")
    require_divisible("--num-experts", architecture.num_experts, EXPERT_SIZE, expert)
    require_divisible(
        "--moe-ffn-hidden-size", architecture.moe_ffn_hidden_size, EXPERT_TENSOR_SIZE, expert_tensor
    )
    if architecture.add_bias_linear and architecture.routed_linear_biases:
        subject = "--moe-latent-size" if architecture.moe_latent_size else "--hidden-size"
        outputs = architecture.moe_latent_size or architecture.hidden_size
        require_divisible(f"with biases, {subject}", outputs, EXPERT_TENSOR_SIZE, expert_tensor)
    shared_width = architecture.moe_shared_expert_intermediate_size
    require_divisible("--moe-shared-expert-intermediate-size", shared_width, TENSOR_SIZE, tensor)
