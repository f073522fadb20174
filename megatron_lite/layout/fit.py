"""Refusing sizes that a layout cannot split."""

from megatron_lite.flags.model import Architecture, require_divisible
from megatron_lite.flags.parallel import ParallelConfig


def check_fit(architecture: Architecture, parallel: ParallelConfig, seq_length: int) -> None:
    tensor = "--tensor-model-parallel-size", parallel.tensor_model_parallel_size
    context = "--context-parallel-size", parallel.context_parallel_size
    require_divisible("--num-attention-heads", architecture.num_attention_heads, *tensor)
    require_divisible("--num-query-groups", architecture.num_query_groups, *tensor)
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
