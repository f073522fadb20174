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
    layers = sum(len(run) for run, _ in runs)
    passes = 2 * layers + sum(len(run) for run, again in runs if again)  # through a block
    first, last = chunks[0].is_first, chunks[-1].is_last
    per_feature = work.tokens * work.itemsize * work.training.microbatches

    def others(ranks: int) -> float:
        return (ranks - 1) / ranks

    # A pass has two all-reduces, each a reduce-scatter and an all-gather. Sequence parallelism
    # gathers the inputs of two layers again in backward.
    regathered = 2 * layers if work.parallel.sequence_parallel else 0
    at_the_ends = 2 * (first + last)
    halves = 4 * passes + at_the_ends + regathered
    attention_features = (sum(architecture.qkv_sizes) + architecture.qkv_sizes[0]) / layout.tensor
    memory, replicas = work.memory(stage), layout.context * layout.data
    reduced = memory.gradients / (2 if work.precision.reduces_in_bf16 else 1)
    sharded = work.parallel.use_distributed_optimizer
    shares_embedding = first != last and not architecture.untie_embeddings_and_output_weights
    embedding = (
        4
        * architecture.vocabulary
        * architecture.hidden_size
        / layout.tensor
        / (replicas if sharded else 1)
    )
    messages = (2 * len(chunks) - first - last) * work.training.microbatches
    return {
        "tensor": halves * others(layout.tensor) * per_feature * architecture.hidden_size,
        "context": passes * others(layout.context) * per_feature * attention_features,
        "pipeline": messages * work.activation_bytes + embedding * shares_embedding,
        "data": others(replicas) * (reduced + (memory.weights if sharded else reduced)),
    }
