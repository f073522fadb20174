"""An estimate of the bytes that one rank sends in a step, with ring collectives."""

from megatron_lite.config.model import (
    AttentionSpec,
    LatentAttentionSpec,
    MixerSpec,
    MoESpec,
    RecurrentSpec,
)
from megatron_lite.config.parallel import (
    SHARDS_GRADIENTS,
    SHARDS_OPTIMIZER,
    SHARDS_WEIGHTS,
    ZERO_BUBBLE_V,
)
from megatron_lite.planning.parameters import BucketSize
from megatron_lite.planning.rank_memory import BF16_BYTES, FP32_BYTES
from megatron_lite.planning.workload import Workload

# Each kind of traffic, with the layout's axis of the ranks that exchange it.
AXES = {
    "tensor": "tensor",
    "context": "context",
    "pipeline": "pipeline",
    "data": "within replicas",
    "expert": "experts",
    "expert data": "within expert_replicas",
    "instances": "across replicas",  # between the replicas of hybrid sharding (HSDP)
}


def traffic(work: Workload, stage: int) -> dict[str, float]:
    """Estimate the bytes that a rank of this stage sends in a step, for each kind in `AXES`."""
    passes = _passes_by_block(work, stage)
    sent = dict.fromkeys(AXES, 0.0)
    sent["tensor"] = _tensor_bytes(work, stage, passes) + _shared_group_bytes(work, passes)
    sent["context"] = _context_bytes(work, passes)
    sent["expert"] = _expert_bytes(work, passes)
    sent["pipeline"] = _pipeline_bytes(work, stage) + _tied_embedding_bytes(work, stage)

    buckets = work.buckets(stage)
    for bucket in buckets:
        kind = "data" if bucket.trained_over == "replicas" else "expert data"
        sent[kind] += _data_parallel_bytes(work, bucket)
        sent["instances"] += _hsdp_bytes(work, bucket)

    has_replicas = work.layout.span("within replicas").size > 1
    sent["data" if has_replicas else "tensor"] += _matrix_owner_bytes(work, buckets)
    return sent


def _share_sent(ranks: int) -> float:
    """The share of a tensor that a rank sends in an all-gather, reduce-scatter or all-to-all."""
    return (ranks - 1) / ranks


# Activations


def _passes_by_block(work: Workload, stage: int) -> dict[int, int]:
    """Count each of a stage's blocks' passes for a microbatch: 2, or 3 if it is recomputed."""
    passes = {}
    for segment in work.segments(stage):
        passes.update(dict.fromkeys(segment.layers, 3 if segment.is_recomputed else 2))
    return passes


def _model_ends(work: Workload, stage: int) -> int:
    """Count the ends of the model, the embedding and the loss, that are on this stage."""
    chunks = work.stages[stage]
    return int(chunks[0].is_first) + int(chunks[-1].is_last)


def _bytes_per_feature(work: Workload) -> int:
    """The bytes of one feature of all the tokens that a context rank sees in a step."""
    return work.tokens * work.training.microbatches * work.dtype.itemsize


def _tensor_bytes(work: Workload, stage: int, passes: dict[int, int]) -> float:
    """The bytes of tensor parallelism's all-gathers and reduce-scatters. An all-reduce is both."""
    # Sequence parallelism gathers a region's input again in backward, and for a deferred W pass.
    regathers = 0
    if work.parallel.sequence_parallel:
        regathers = 2 if work.pipeline.defers_weights else 1

    # The embedding and the loss have one all-reduce, and a block has one in each region and pass.
    collectives = 2 * _model_ends(work, stage)
    blocks = work.spec.blocks
    for block, count in passes.items():
        feed_forward = blocks[block].feed_forward
        has_only_routed_experts = isinstance(feed_forward, MoESpec) and not feed_forward.shared
        regions = blocks[block].branches  # the token mixer, and a dense or shared MLP
        if has_only_routed_experts:
            regions -= 1
        collectives += regions * (2 * count + regathers)
    activations = _bytes_per_feature(work) * work.spec.hidden_size
    return _share_sent(work.layout.tensor) * collectives * activations


def _shared_group_bytes(work: Workload, passes: dict[int, int]) -> float:
    """The bytes of the keys and values that tensor ranks gather, where they share query groups."""
    features = 0
    for block, count in passes.items():
        mixer = work.spec.blocks[block].mixer
        if isinstance(mixer, AttentionSpec) and mixer.query_groups < work.layout.tensor:
            gathered = 3 if mixer.value_embeddings else 2  # those are gathered by themselves
            features += count * gathered * mixer.query_groups * mixer.head_size
    return _share_sent(work.layout.tensor) * features * _bytes_per_feature(work)


def _context_bytes(work: Workload, passes: dict[int, int]) -> float:
    """The bytes of the Ulysses all-to-alls on each side of attention or a recurrence."""
    if work.layout.context == 1:
        return 0
    blocks = work.spec.blocks
    features = sum(count * _mixed_features(blocks[n].mixer) for n, count in passes.items())
    own_features = features / work.layout.tensor
    return _share_sent(work.layout.context) * own_features * _bytes_per_feature(work)


def _mixed_features(mixer: MixerSpec | None) -> int:
    """Count a token's features in a token mixer's queries, keys, values and output."""
    if mixer is None:
        return 0
    if isinstance(mixer, RecurrentSpec):
        return mixer.scanned_features
    value_size = mixer.value_size if isinstance(mixer, LatentAttentionSpec) else mixer.head_size
    queries_and_output = mixer.heads * (mixer.head_size + value_size)
    keys_and_values = mixer.query_groups * (mixer.head_size + value_size)
    return queries_and_output + keys_and_values


def _expert_bytes(work: Workload, passes: dict[int, int]) -> float:
    """The bytes of the all-to-alls that take tokens to their experts and back, at an even load."""
    blocks = work.spec.blocks
    copies = 0.0  # of the residual stream
    for block, count in passes.items():
        feed_forward = blocks[block].feed_forward
        if isinstance(feed_forward, MoESpec):
            if "moe" in work.options.recomputation.modules:
                count += 1
            # Each tensor shard of an expert gets a copy of the token, or of its latent.
            share = (feed_forward.latent_size or work.spec.hidden_size) / work.spec.hidden_size
            copies += 2 * count * feed_forward.router.top_k * work.layout.expert_tensor * share
    residual = work.residual_bytes * work.training.microbatches
    return _share_sent(work.layout.span("experts").size) * copies * residual


def _pipeline_bytes(work: Workload, stage: int) -> int:
    """The bytes of the activations and gradients that a stage sends to its neighbours."""
    # Each chunk sends its output on and its input's gradient back, except at the model's ends.
    messages = 2 * len(work.stages[stage]) - _model_ends(work, stage)
    if work.parallel.schedule == ZERO_BUBBLE_V and stage == work.layout.pipeline - 1:
        messages -= 2  # at the bottom of the V, the stage feeds itself
    return messages * work.residual_bytes * work.training.microbatches


# Weights and gradients


def _data_parallel_bytes(work: Workload, bucket: BucketSize) -> float:
    """The bytes of one bucket's reduce-scatters and all-gathers among the ranks that shard it."""
    zero_stage = work.parallel.zero_stage
    microbatches = work.training.microbatches

    reductions = 0
    gathers = 0.0
    if bucket.is_trained:
        reductions = microbatches if bucket.is_in_block and zero_stage >= SHARDS_GRADIENTS else 1
        gathers = 1
    if bucket.is_in_block and zero_stage >= SHARDS_WEIGHTS:
        # Each pass gathers every block, except the two that the last left in the double buffer.
        passes = 2 * microbatches
        share_kept = min(1, 2 / work.spec.num_blocks)
        gathers = passes - (passes - 1) * share_kept

    reduced_itemsize = BF16_BYTES if work.precision.reduces_in_bf16 else FP32_BYTES
    # ZeRO gathers weights. Without it, the gather is the second half of the gradients' all-reduce.
    gathered_itemsize = work.dtype.itemsize if zero_stage else reduced_itemsize
    bytes_per_element = reductions * reduced_itemsize + gathers * gathered_itemsize
    return _share_sent(bucket.ranks) * bucket.elements * bytes_per_element


def _hsdp_bytes(work: Workload, bucket: BucketSize) -> float:
    """The bytes of the all-reduce of one bucket's gradient shard across HSDP's replicas."""
    if not bucket.is_trained or work.layout.instances == 1:
        return 0
    replicas = work.layout.span(f"across {bucket.trained_over}").size
    shard_bytes = FP32_BYTES * bucket.elements / bucket.ranks
    return 2 * _share_sent(replicas) * shard_bytes


def _master_shards(work: Workload) -> int:
    """Count the ranks over which a dense matrix's master weights and gradient are sharded."""
    if work.parallel.zero_stage >= SHARDS_OPTIMIZER:
        return work.layout.tensor * work.layout.span("within replicas").size
    return work.layout.tensor


def _tied_embedding_bytes(work: Workload, stage: int) -> float:
    """The bytes of the gradients of the tables that the pipeline's two ends must sum."""
    spec = work.spec
    if _model_ends(work, stage) != 1:
        return 0
    tables = spec.embeds_on_last_stage + spec.reads_output_layer_on_first_stage
    return tables * FP32_BYTES * spec.vocab_size * spec.hidden_size / _master_shards(work)


def _matrix_owner_bytes(work: Workload, buckets: list[BucketSize]) -> float:
    """The bytes that bring each of Muon's matrices to its owner, and its update to all holders."""
    owned, held = work.matrix_elements(buckets)
    between_shards = 2 * owned * _share_sent(_master_shards(work))  # there and back
    to_replicas = held - owned
    itemsize = FP32_BYTES if work.on_cpu else BF16_BYTES
    return (between_shards + to_replicas) * itemsize
