"""What a layout costs besides the model's own arithmetic: idle time and bytes sent."""

from functools import cache

from megatron_lite.pipeline.schedule import BACKWARD_TIME, FORWARD_TIME, pass_times
from megatron_lite.planning.memory import Workload


def bubble(work: Workload) -> float:
    """A stage's idle time over its busy time, if all chunks take equally long."""
    chunks, microbatches = len(work.stages[0]), work.training.microbatches
    stages = work.layout.pipeline
    if chunks == 1 or microbatches % stages == 0:
        return (stages - 1) / (chunks * microbatches)
    # Each whole round past the second adds busy time alone, so a long step need not be played.
    played = min(microbatches, 2 * stages + microbatches % stages)
    return _idle(stages, chunks, played) / microbatches


@cache
def _idle(stages: int, chunks: int, microbatches: int) -> float:
    """In units of one microbatch's time on a stage."""
    end = max(pass_times(stages, chunks, microbatches, True).values())
    return end / (chunks * (FORWARD_TIME + BACKWARD_TIME)) - microbatches


def traffic(work: Workload, stage: int) -> dict[str, float]:
    """The bytes that a rank sends in a step, by kind of parallelism, with ring collectives."""
    layout, architecture, chunks = work.layout, work.architecture, work.stages[stage]
    runs = [run for chunk in chunks for run in work.model.recomputed_runs(chunk.layers)]
    first, last = chunks[0].is_first, chunks[-1].is_last
    per_feature = work.tokens * work.itemsize * work.training.microbatches

    def others(ranks: int) -> float:
        return (ranks - 1) / ranks

    # Each region of a block has an all-reduce in a pass: a reduce-scatter and an all-gather.
    # Sequence parallelism gathers its input again in backward.
    passes = {layer: 2 + again for run, again in runs for layer in run}
    sparse = [layer for layer in passes if architecture.has_experts(layer)]
    has_one_region = () if architecture.moe_shared_expert_intermediate_size else sparse
    halves = 2 * (first + last) + sum(
        (2 - (layer in has_one_region)) * (2 * count + work.parallel.sequence_parallel)
        for layer, count in passes.items()
    )
    values = architecture.num_attention_heads * architecture.value_size
    attention_features = (sum(architecture.qkv_sizes) + values) / layout.tensor
    routed = 2 * sum(passes[layer] for layer in sparse) * architecture.moe_router_topk
    routed *= layout.expert_tensor * work.activation_bytes * work.training.microbatches
    replicas, sharded = layout.context * layout.data, work.parallel.use_distributed_optimizer
    reduced = 2 if work.precision.reduces_in_bf16 else 4
    each = reduced + (work.itemsize if sharded else reduced)

    def of_weights(axis: str) -> float:
        buckets = work.buckets(stage, axis)
        return sum(
            others(ranks) * size * each for size, states, ranks in buckets if states is not None
        )

    shares_embedding = first != last and architecture.embeds_at_the_end
    embedding = (
        4
        * architecture.vocabulary
        * architecture.hidden_size
        / layout.tensor
        / (replicas if sharded else 1)
    )
    messages = (2 * len(chunks) - first - last) * work.training.microbatches
    # A matrix goes to its owner, which may hold it already, and back to all that hold it.
    owned, held = work.stepped_whole(stage)
    gathered = owned * others(layout.tensor * (replicas if sharded else 1))
    to_owners = (2 * gathered + held - owned) * (4 if work.device.type == "cpu" else 2)
    return {
        "tensor": halves * others(layout.tensor) * per_feature * architecture.hidden_size
        + to_owners * (replicas == 1),
        "context": sum(passes.values()) * others(layout.context) * per_feature * attention_features,
        "pipeline": messages * work.activation_bytes + embedding * shares_embedding,
        "data": of_weights("replicas") + to_owners * (replicas > 1),
        "expert": others(layout.span("experts")[1]) * routed,
        "expert data": of_weights("expert_replicas"),
    }
