"""The bytes that a rank sends in a step, with ring collectives."""

from megatron_lite.config.parallel import SHARDS_GRADIENTS, SHARDS_WEIGHTS, ZERO_BUBBLE_V
from megatron_lite.planning.memory import Workload


def traffic(work: Workload, stage: int) -> dict[str, float]:
    """By kind of parallelism."""
    layout, architecture, chunks = work.layout, work.architecture, work.stages[stage]
    zero_stage, microbatches = work.parallel.zero_stage, work.training.microbatches
    sent, buckets = _of_activations(work, stage), work.buckets(stage)
    reduced = 2 if work.precision.reduces_in_bf16 else 4
    gathered = work.itemsize if zero_stage else reduced  # the weights, or half of an all-reduce
    for bucket in buckets:
        in_block = bucket.slot is not None
        reductions = microbatches if in_block and zero_stage >= SHARDS_GRADIENTS else 1
        gathers: float = bucket.is_trained
        if in_block and zero_stage >= SHARDS_WEIGHTS:  # two blocks stay from one pass to the next
            turns = 2 * microbatches - 1
            gathers = 2 * microbatches - turns * min(1, 2 / architecture.num_blocks)
        each = reductions * reduced * bucket.is_trained + gathers * gathered
        kind = "data" if bucket.trained_over == "replicas" else "expert data"
        sent[kind] += _others(bucket.ranks) * bucket.elements * each
        share = 4 * bucket.elements / bucket.ranks * bucket.is_trained
        sent["instances"] += 2 * _others(layout.span(f"across {bucket.trained_over}")[1]) * share
    replicas = layout.span("within replicas")[1]
    shards = layout.tensor * (replicas if zero_stage else 1)
    if chunks[0].is_first != chunks[-1].is_last and architecture.embeds_at_the_end:
        sent["pipeline"] += 4 * architecture.vocabulary * architecture.hidden_size / shards
    # A matrix goes to its owner, which may hold it already, and back to all that hold it.
    owned, held = work.matrix_elements(buckets)
    to_owners = (2 * owned * _others(shards) + held - owned) * (4 if work.on_cpu else 2)
    sent["data" if replicas > 1 else "tensor"] += to_owners
    return sent


def _others(ranks: int) -> float:
    """The share of a tensor that a rank sends in an all-gather, reduce-scatter or all-to-all."""
    return (ranks - 1) / ranks


def _of_activations(work: Workload, stage: int) -> dict[str, float]:
    layout, architecture, chunks = work.layout, work.architecture, work.stages[stage]
    ends = chunks[0].is_first + chunks[-1].is_last
    # An all-reduce is two halves. The embedding and the loss have one, and so does each region of a
    # block in each pass. Sequence parallelism gathers again in backward, and for a deferred pass.
    regathers = work.parallel.sequence_parallel * (1 + work.pipeline.defers_weights)
    halves, passes, sparse_passes = 2 * ends, 0, 0
    for layers, is_recomputed in work.runs(stage):
        for is_sparse in map(architecture.has_experts, layers):
            regions = 1 if is_sparse and not architecture.moe_shared_expert_intermediate_size else 2
            count = 3 if is_recomputed else 2
            halves += regions * (2 * count + regathers)
            passes, sparse_passes = passes + count, sparse_passes + count * is_sparse
    values = architecture.num_attention_heads * architecture.value_size
    attention_features = (sum(architecture.qkv_sizes) + values) / layout.tensor
    routed = 2 * sparse_passes * architecture.moe_router_topk * layout.expert_tensor
    is_bottom_of_v = work.parallel.schedule == ZERO_BUBBLE_V and stage == layout.pipeline - 1
    messages = 2 * len(chunks) - ends - 2 * is_bottom_of_v
    feature = work.tokens * work.itemsize * work.training.microbatches
    stream = work.activation_bytes * work.training.microbatches
    return {
        "tensor": _others(layout.tensor) * halves * feature * architecture.hidden_size,
        "context": _others(layout.context) * passes * feature * attention_features,
        "pipeline": messages * stream,
        "data": 0,
        "expert": _others(layout.span("experts")[1]) * routed * stream,
        "expert data": 0,
        "instances": 0,
    }
