"""An estimate of one rank's peak memory: weights, gradients, optimizer, activations and workspace.

The first three are exact. The activations come from traced blocks and the pipeline's schedule.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from megatron_lite.config.model import MoESpec
from megatron_lite.config.parallel import SHARDS_GRADIENTS, SHARDS_OPTIMIZER, SHARDS_WEIGHTS
from megatron_lite.kernels.cross_entropy import EAGER_ROWS, chunk_tokens
from megatron_lite.kernels.matmul import matmul_dtype
from megatron_lite.parallel.pipeline.schedule import in_flight
from megatron_lite.parallel.pipeline.stages import Chunk
from megatron_lite.parallel.zero.bucket import round_up
from megatron_lite.parallel.zero.owners import ROUND_ELEMENTS
from megatron_lite.parallel.zero.store import REDUCTIONS_IN_FLIGHT
from megatron_lite.planning.parameters import BucketSize

if TYPE_CHECKING:  # a workload's methods call this module
    from megatron_lite.planning.workload import Workload

FP32_BYTES = 4
BF16_BYTES = 2
BATCH_BYTES_PER_TOKEN = 32  # its id, position, label and weight in the loss
GPU_LIBRARY_BYTES = 2**28  # cuBLAS's workspaces, the compiler's trials, the allocator's rounding


@dataclass(frozen=True)
class Memory:
    """The bytes that one rank holds at its peak, by their purpose."""

    weights: int
    gradients: int
    optimizer: int  # master weights and states
    activations: int  # saved for backward, with the most microbatches in flight
    workspace: int  # what a pass holds for a moment, such as a chunk of logits, and messages

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.workspace


def estimate_memory(work: Workload, stage: int) -> Memory:
    """Estimate the peak memory of one rank of a pipeline stage."""
    zero_stage = work.parallel.zero_stage
    buckets = work.buckets(stage)
    trained = [bucket for bucket in buckets if bucket.is_trained]
    weight_elements = _elements_held(buckets, shards_blocks=zero_stage >= SHARDS_WEIGHTS)
    gradient_elements = _elements_held(trained, shards_blocks=zero_stage >= SHARDS_GRADIENTS)

    activations = _activations(work, stage)
    workspace = _pass_workspace(work, stage) + _reduction_workspace(work, trained)
    # The optimizer steps once the activations are gone, so it can use their room.
    workspace = max(workspace, optimizer_workspace(work, buckets) - activations)
    return Memory(
        weights=work.dtype.itemsize * weight_elements + _fp8_weights(work, stage),
        gradients=FP32_BYTES * gradient_elements,
        optimizer=_optimizer_states(work, trained),
        activations=activations,
        workspace=workspace,
    )


# Weights, gradients and the optimizer


def _elements_held(buckets: list[BucketSize], shards_blocks: bool) -> int:
    """Count the elements of these buckets that a rank has memory for.

    Where ZeRO shards the blocks, a rank keeps its shard of each, and a double buffer in which
    alternate blocks are unsharded.
    """
    resident = 0
    double_buffers = Counter[tuple[int | None, str, bool]]()
    for bucket in buckets:
        if shards_blocks and bucket.is_in_block and bucket.ranks > 1:
            resident += bucket.elements // bucket.ranks
            buffer = (bucket.slot, bucket.trained_over, bucket.is_trained)
            double_buffers[buffer] = max(double_buffers[buffer], bucket.elements)
        else:
            resident += bucket.elements
    return resident + double_buffers.total()


def _fp8_weights(work: Workload, stage: int) -> int:
    """The bytes of a stage's FP8 casts of its weights, which are cached unless ZeRO-3 is on."""
    fp8 = work.options.fp8
    if not fp8.mode or work.parallel.zero_stage >= SHARDS_WEIGHTS:
        return 0
    elements = 0
    for block in work.blocks(stage):
        if fp8.mode_of(block, work.spec.num_layers):
            elements += sum(bucket.elements for bucket in work.block_buckets(block))
    return 2 * elements  # a byte each, as it is and transposed


def _optimizer_states(work: Workload, trained: list[BucketSize]) -> int:
    """The bytes of a rank's master weights and optimizer states. Frozen weights have neither."""
    # Weights in fp32 are their own masters.
    master_bytes = FP32_BYTES if work.dtype.itemsize < FP32_BYTES else 0
    is_sharded = work.parallel.zero_stage >= SHARDS_OPTIMIZER
    total = 0.0
    for bucket in trained:
        elements = bucket.elements // bucket.ranks if is_sharded else bucket.elements
        total += elements * (bucket.state_bytes + master_bytes)
    return round(total)


# Activations


def _activations(work: Workload, stage: int) -> int:
    """The most bytes of activations that a stage holds at any point of its schedule."""
    chunks = work.stages[stage]
    # One microbatch's bytes in each chunk, in the order of the counts that `in_flight` gives.
    awaiting_backward = [_saved_by_chunk(work, chunk) for chunk in chunks]
    awaiting_weights = [
        sum(work.block_costs[block].deferred_bytes for block in chunk.layers) for chunk in chunks
    ]
    sizes = awaiting_backward + awaiting_weights

    # More microbatches than these would only repeat the schedule's steady state.
    microbatches = min(work.pipeline.microbatches, 4 * work.pipeline.stages)
    states = in_flight(work.pipeline._replace(microbatches=microbatches), stage)
    return int((states @ np.array(sizes, float)).max())  # an int64 could overflow


def _saved_by_chunk(work: Workload, chunk: Chunk) -> int:
    """The bytes that one microbatch saves in a chunk for its backward pass."""
    residual = work.residual_bytes
    streams = residual * work.recipe.streams
    saved = streams  # the output, from which backward starts, or the loss's gradient
    for segment in work.options.recomputation.segments(chunk.layers):
        if segment.is_recomputed:
            saved += streams  # only its input
        else:
            saved += _saved_by_blocks(work, segment.layers)
    if chunk.is_first and work.options.hidden_dropout:
        saved += residual // work.dtype.itemsize  # the embedding's dropout mask, a byte an element
    if chunk.is_last:
        saved += _saved_by_final_norm(work)
        saved += 2 * residual * len(work.spec.mtp_depths)  # outside the MTP modules' own traces
    return saved


def _saved_by_blocks(work: Workload, blocks: range) -> int:
    costs = work.block_costs
    return sum(costs[block].saved_bytes for block in blocks)


def _saved_by_final_norm(work: Workload) -> int:
    """The bytes that the final norm keeps of its input."""
    norm = work.spec.final_norm
    saved = work.residual_bytes
    if work.on_cpu or norm.zero_centered:  # it is upcast
        saved *= FP32_BYTES // work.dtype.itemsize
    if work.on_cpu and norm.kind == "RMSNorm":  # unfused, so the normalised input is kept too
        saved *= 2
    return saved


# Workspace


def _pass_workspace(work: Workload, stage: int) -> int:
    """The most temporary bytes of a block, the embedding or the loss, plus the standing buffers."""
    chunks = work.stages[stage]
    residual = work.residual_bytes
    # Inside a tensor-parallel region, the activations are not sharded along the sequence.
    unsharded_elements = work.tokens * work.spec.hidden_size
    unsharded = unsharded_elements * work.dtype.itemsize
    gathered = 0
    if unsharded > residual:  # a linear layer's all-gathered input, and its partial sum
        gathered = 2 * unsharded

    peak = _block_workspace(work) + _largest_recomputed_segment(work, stage) + gathered
    if chunks[0].is_first:
        embedding = FP32_BYTES * unsharded_elements + 2 * unsharded
        peak = max(peak, embedding)
    if chunks[-1].is_last:
        loss = _logits_workspace(work) + residual + gathered
        peak = max(peak, loss)
    return peak + _standing_buffers(work)


def _largest_recomputed_segment(work: Workload, stage: int) -> int:
    """The most bytes of activations that recomputation brings back at once."""
    sizes = [
        _saved_by_blocks(work, segment.layers)
        for segment in work.segments(stage)
        if segment.is_recomputed
    ]
    return max(sizes, default=0)


def _standing_buffers(work: Workload) -> int:
    """The bytes held throughout a step: batches, pipeline messages, and the GPU's libraries."""
    training = work.training
    tokens = training.microbatches * training.micro_batch_size * training.seq_length
    total = 2 * BATCH_BYTES_PER_TOKEN * tokens  # this step's batch and the last one's
    if work.layout.pipeline > 1:
        total += 3 * work.residual_bytes
    if not work.on_cpu:
        total += GPU_LIBRARY_BYTES
    return total


def _block_workspace(work: Workload) -> int:
    """The most temporary bytes of any block: those of its trace, and those inside operators."""
    workspace = max(cost.temporary_bytes for cost in work.block_costs)
    moe = work.spec.moe
    if moe:
        workspace = _moe_workspace(work, moe, traced=workspace)
    if work.options.fp8.mode:
        workspace += max(cost.fp8_matmul_bytes for cost in work.block_costs)
    return workspace


def _moe_workspace(work: Workload, moe: MoESpec, traced: int) -> int:
    """An MoE block's temporary bytes: the `traced` ones, or its experts' gradients if more."""
    ranks = work.layout.span("experts").size
    routed_tokens = moe.router.top_k * work.layout.expert_tensor * work.residual_bytes
    in_dispatch = traced
    if ranks > 1:  # the all-to-all needs a second copy
        in_dispatch += routed_tokens

    in_backward = routed_tokens
    if work.precision.bf16 and not work.on_cpu:
        # A grouped matmul makes the weight gradients of all of a rank's experts at once.
        rows = 2 * moe.expert.width if moe.expert.is_gated else moe.expert.width
        in_backward += BF16_BYTES * moe.experts * rows * work.spec.hidden_size // ranks
    return max(in_dispatch, in_backward)


def _logits_workspace(work: Workload) -> int:
    """The bytes of the one chunk of logits that the cross-entropy holds at a time."""
    tokens = min(work.tokens, chunk_tokens(work.device, work.dtype.itemsize))
    bytes_per_column = tokens * matmul_dtype(work.device, work.dtype).itemsize
    if not work.on_cpu and not work.model.compile:  # eager code upcasts a few rows, three times
        bytes_per_column += 3 * FP32_BYTES * min(tokens, EAGER_ROWS)
    tensor = work.layout.tensor
    columns = round_up(work.spec.vocab_size, work.options.vocab_multiple * tensor) // tensor
    return bytes_per_column * columns


def _reduction_workspace(work: Workload, trained: list[BucketSize]) -> int:
    """The bytes of the bf16 copies of gradients that are in flight between data ranks."""
    if not work.precision.reduces_in_bf16:
        return 0
    sizes = sorted(bucket.elements for bucket in trained if bucket.ranks > 1)
    return 2 * BF16_BYTES * sum(sizes[-REDUCTIONS_IN_FLIGHT:])  # what is sent, and what arrives


def optimizer_workspace(work: Workload, buckets: list[BucketSize]) -> int:
    """Estimate the temporary bytes of an update rule, such as Muon, that needs unsharded matrices.

    A rank updates the matrices that it owns in rounds. It holds one round's matrices, and beside
    them either Muon's four working copies or the messages to and from the other ranks.
    """
    owned, held = work.matrix_elements(buckets)
    if not owned:
        return 0
    largest_matrix = max(bucket.largest_matrix for bucket in buckets)
    in_round = max(min(owned, ROUND_ELEMENTS), largest_matrix)
    in_messages = 0
    if work.layout.span("stage").size > 1:
        in_messages = 2 * min(held, in_round * held // owned)
    elements = in_round + max(4 * in_round, in_messages)

    if work.on_cpu:
        return FP32_BYTES * elements
    itemsize = FP32_BYTES if work.optimizer.muon.muon_fp32_matmul_prec == "high" else BF16_BYTES
    return itemsize * elements + GPU_LIBRARY_BYTES
