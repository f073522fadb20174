"""The bytes that a layout's ranks send."""

from megatron_lite.flags.parallel import SHARDS_GRADIENTS, SHARDS_WEIGHTS, ZERO_BUBBLE_V
from megatron_lite.planning.memory import Workload


def traffic(work: Workload, stage: int) -> dict[str, float]:
    """The bytes that a rank sends in a step, by kind of parallelism, with ring collectives."""
    layout, architecture, chunks = work.layout, work.architecture, work.stages[stage]
    runs = [run for chunk in chunks for run in work.model.recomputed_runs(chunk.layers)]
    first, last = chunks[0].is_first, chunks[-1].is_last
    per_feature = work.tokens * work.itemsize * work.training.microbatches

    def others(ranks: int) -> float:
        return (ranks - 1) / ranks

    # Each region of a block has an all-reduce in a pass: a reduce-scatter and an all-gather.
    # Sequence parallelism gathers its input again in backward, and its gradient again for a
    # deferred pass.
    regathers = work.parallel.sequence_parallel * (1 + work.pipeline.defers_weights)
    passes = {layer: 2 + again for run, again in runs for layer in run}
    sparse = [layer for layer in passes if architecture.has_experts(layer)]
    has_one_region = () if architecture.moe_shared_expert_intermediate_size else sparse
    halves = 2 * (first + last) + sum(
        (2 - (layer in has_one_region)) * (2 * count + regathers) for layer, count in passes.items()
    )
    values = architecture.num_attention_heads * architecture.value_size
    attention_features = (sum(architecture.qkv_sizes) + values) / layout.tensor
    routed = 2 * sum(passes[layer] for layer in sparse) * architecture.moe_router_topk
    routed *= layout.expert_tensor * work.activation_bytes * work.training.microbatches
    replicas, zero_stage = layout.span("within replicas")[1], work.parallel.zero_stage
    reduced, sharded = 2 if work.precision.reduces_in_bf16 else 4, zero_stage > 0
    of_weights = dict.fromkeys(["replicas", "expert_replicas", "instances"], 0.0)
    for bucket, size, ranks in work.buckets(stage):
        is_trained, often = bucket.state_bytes is not None, work.training.microbatches
        reductions = often if bucket.in_block and zero_stage >= SHARDS_GRADIENTS else 1
        gathers: float = is_trained
        if bucket.in_block and zero_stage >= SHARDS_WEIGHTS:  # two stay from one pass to the next
            gathers = 2 * often - min(2 * often - 1, (4 * often - 2) / architecture.num_blocks)
        each = reductions * reduced * is_trained + gathers * (work.itemsize if sharded else reduced)
        of_weights[bucket.trained_over] += others(ranks) * size * each
        instances = layout.span(f"across {bucket.trained_over}")[1]
        of_weights["instances"] += 2 * others(instances) * 4 * size / ranks * is_trained
    shares_embedding = first != last and architecture.embeds_at_the_end
    embedding = (
        4
        * architecture.vocabulary
        * architecture.hidden_size
        / layout.tensor
        / (replicas if sharded else 1)
    )
    turns = 2 * (work.parallel.schedule == ZERO_BUBBLE_V and stage == layout.pipeline - 1)
    messages = (2 * len(chunks) - first - last - turns) * work.training.microbatches
    # A matrix goes to its owner, which may hold it already, and back to all that hold it.
    owned, held = work.stepped_whole(stage)
    gathered = owned * others(layout.tensor * (replicas if sharded else 1))
    to_owners = (2 * gathered + held - owned) * (4 if work.device.type == "cpu" else 2)
    return {
        "tensor": halves * others(layout.tensor) * per_feature * architecture.hidden_size
        + to_owners * (replicas == 1),
        "context": sum(passes.values()) * others(layout.context) * per_feature * attention_features,
        "pipeline": messages * work.activation_bytes + embedding * shares_embedding,
        "data": of_weights["replicas"] + to_owners * (replicas > 1),
        "expert": others(layout.span("experts")[1]) * routed,
        "expert data": of_weights["expert_replicas"],
        "instances": of_weights["instances"],
    }
