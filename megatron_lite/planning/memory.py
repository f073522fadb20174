"""A rank's memory, from the same model, shard specs and schedule that training uses.

The search asks this of thousands of layouts, so whatever they have in common is cached.
"""

import operator
from collections import Counter
from dataclasses import astuple, dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import torch

from megatron_lite.arguments.fit import check_fit
from megatron_lite.arguments.flags.fp8 import Fp8Config
from megatron_lite.arguments.flags.model import Architecture, ModelOptionFlags
from megatron_lite.arguments.flags.optimizer import OptimizerConfig, PrecisionConfig
from megatron_lite.arguments.flags.parallel import ParallelConfig, PipelineSplit
from megatron_lite.arguments.flags.run import TrainingConfig
from megatron_lite.arguments.model_options import model_options
from megatron_lite.arguments.stages import split_layers
from megatron_lite.config.parallel import SHARDS_GRADIENTS, SHARDS_WEIGHTS
from megatron_lite.kernels.cross_entropy import EAGER_ROWS, chunk_tokens
from megatron_lite.kernels.matmul import matmul_dtype
from megatron_lite.model.recipe import Recipe
from megatron_lite.parallel.groups import groups_without_ranks
from megatron_lite.parallel.layout import Layout
from megatron_lite.parallel.pipeline.schedule import Pipeline, in_flight
from megatron_lite.parallel.pipeline.stages import Chunk
from megatron_lite.parallel.zero.bucket import ALIGNMENT, round_up
from megatron_lite.parallel.zero.owners import ROUND_ELEMENTS
from megatron_lite.parallel.zero.store import REDUCTIONS_IN_FLIGHT
from megatron_lite.planning.blocks import BucketSize, block_costs, bucket_sizes
from megatron_lite.planning.trace import BlockCost

GPU_LIBRARY_BYTES = 2**28  # cuBLAS's workspaces, the compiler's trials, the allocator's rounding


@dataclass(frozen=True)
class Memory:
    """Bytes on one rank."""

    weights: int
    gradients: int
    optimizer: int
    activations: int  # saved for backward, at the schedule's fullest
    workspace: int  # what a pass holds for a moment, such as a chunk of logits, and messages

    @property
    def total(self) -> int:
        return sum(astuple(self))


@dataclass(frozen=True)
class Workload:
    """A run on one layout."""

    architecture: Architecture
    model: ModelOptionFlags
    parallel: ParallelConfig
    training: TrainingConfig
    precision: PrecisionConfig
    layout: Layout
    device: torch.device
    recipe: Recipe
    optimizer: OptimizerConfig

    def __post_init__(self) -> None:
        check_fit(self.architecture, self.parallel, self.training.seq_length)
        assert self._buckets  # which a recipe's layers may refuse at this tensor size

    @cached_property
    def stages(self) -> list[list[Chunk]]:
        """With the blocks of multi-token prediction in the last chunk."""
        architecture = self.architecture
        return _stages(architecture.num_layers, architecture.mtp_num_layers, self.parallel.pipeline)

    @cached_property
    def pipeline(self) -> Pipeline:
        sizes = self.layout.pipeline, len(self.stages[0]), self.training.microbatches
        return Pipeline(*sizes, self.parallel.schedule)

    @property
    def on_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def itemsize(self) -> int:
        return 2 if self.precision.fp16 or self.precision.bf16 else 4

    @property
    def tokens(self) -> int:
        """Of one microbatch, on one context rank."""
        return self.training.micro_batch_size * self.training.seq_length // self.layout.context

    @property
    def activation_bytes(self) -> int:
        """One microbatch's residual stream on one rank."""
        slices = self.layout.tensor if self.parallel.sequence_parallel else 1
        return self.tokens // slices * self.architecture.hidden_size * self.itemsize

    def runs(self, stage: int) -> list[tuple[range, bool]]:
        """A stage's layers in runs, each with whether it is recomputed."""
        return [
            run
            for c in self.stages[stage]
            for run in model_options(self.model).recomputation.segments(c.layers)
        ]

    def buckets(self, stage: int) -> list[BucketSize]:
        """Those of a stage, padded for the ranks that shard them."""
        chunks = self.stages[stage]
        layers = [layer for chunk in chunks for layer in chunk.layers]
        slots = {str(layer): place % 2 for place, layer in enumerate(layers)}
        owners = set(slots)
        if chunks[0].is_first:
            owners |= {"word_embeddings", "position_embeddings", "embedding_norm"}
        if chunks[-1].is_last:
            owners |= {"final_norm", "output_layer"}
            owners |= {"word_embeddings"} if self.architecture.embeds_at_the_end else set()
        found = []
        for owner in owners:
            for bucket in self._buckets.get(owner, ()):
                ranks = self.layout.span(f"within {bucket.trained_over}")[1]
                padded = round_up(bucket.elements, ALIGNMENT * ranks)
                found.append(bucket._replace(elements=padded, ranks=ranks, slot=slots.get(owner)))
        return found

    def matrix_elements(self, buckets: list[BucketSize]) -> tuple[int, int]:
        """Of matrices that are stepped whole: the elements that a rank owns, and that it holds."""
        owned = sum(b.matrix_elements // b.ranks for b in buckets)
        return owned, owned if self.parallel.zero_stage else sum(b.matrix_elements for b in buckets)

    def fullest_stage(self) -> tuple[int, Memory]:
        # Of stages with like layers the first holds most, or under zero bubble perhaps the last.
        alike: dict[tuple[Any, ...], list[int]] = {}
        for stage, chunks in enumerate(self.stages):
            sizes = (
                tuple((self._blocks[n].saved, self._buckets.get(str(n))) for n in chunk.layers)
                for chunk in chunks
            )
            alike.setdefault((chunks[0].is_first, chunks[-1].is_last, *sizes), []).append(stage)
        ends = [0, -1] if self.pipeline.defers_weights else [0]
        stages = {each[end] for each in alike.values() for end in ends}
        return max(((n, self.memory(n)) for n in stages), key=lambda pair: pair[1].total)

    def memory(self, stage: int) -> Memory:
        buckets, zero_stage = self.buckets(stage), self.parallel.zero_stage
        trained = [bucket for bucket in buckets if bucket.is_trained]
        weights = self.itemsize * _elements_held(buckets, zero_stage >= SHARDS_WEIGHTS)
        weights += self._fp8_weights(stage)
        gradients = 4 * _elements_held(trained, zero_stage >= SHARDS_GRADIENTS)
        masters = 4 * (self.itemsize < 4)  # in fp32 the weights are their own
        optimizer = sum(
            b.elements // (b.ranks if zero_stage else 1) * (b.state_bytes + masters)
            for b in buckets
        )
        activations, workspace = self._activations(stage), self._workspace(stage)
        if self.precision.reduces_in_bf16:  # what is sent, and what arrives
            sent = sorted(bucket.elements for bucket in trained if bucket.ranks > 1)
            workspace += 4 * sum(sent[-REDUCTIONS_IN_FLIGHT:])
        # The optimizer steps once the activations are gone, so it can use their room.
        workspace = max(workspace, self.matrix_workspace(buckets) - activations)
        return Memory(weights, gradients, int(optimizer), activations, workspace)

    def _fp8_weights(self, stage: int) -> int:
        """Each is kept for a step in FP8, as it is and transposed, unless weights are sharded."""
        if not self.model.fp8.fp8_format or self.parallel.zero_stage >= SHARDS_WEIGHTS:
            return 0
        layers = [layer for chunk in self.stages[stage] for layer in chunk.layers]
        in_fp8 = [
            n
            for n in layers
            if model_options(self.model).fp8.mode_of(n, self.architecture.num_layers)
        ]
        return 2 * sum(bucket.elements for n in in_fp8 for bucket in self._buckets.get(str(n), ()))

    def _activations(self, stage: int) -> int:
        pipeline, chunks = self.pipeline, self.stages[stage]
        # A microbatch's bytes in each chunk, as it awaits backward and then the weights' pass.
        sizes = [self._saved_by_chunk(chunk) for chunk in chunks]
        sizes += [sum(self._blocks[n].deferred for n in chunk.layers) for chunk in chunks]
        steady = min(pipeline.microbatches, 4 * pipeline.stages)  # more would only repeat
        states = in_flight(pipeline._replace(microbatches=steady), stage)
        return max(sum(map(operator.mul, held, sizes)) for held in states)

    def _saved_by_chunk(self, chunk: Chunk) -> int:
        architecture, stream = self.architecture, self.activation_bytes
        saved = stream  # the output, from which backward starts, or the loss's gradient
        for layers, is_recomputed in model_options(self.model).recomputation.segments(chunk.layers):
            saved += stream if is_recomputed else self._saved_by(layers)
        if chunk.is_first and self.model.hidden_dropout:  # the embedding's mask
            saved += stream // self.itemsize
        if chunk.is_last:  # the final norm's input
            widening = 4 // self.itemsize if self.on_cpu or architecture.apply_layernorm_1p else 1
            copies = 2 if self.on_cpu and architecture.normalization == "RMSNorm" else 1
            saved += stream * (widening * copies + 2 * architecture.mtp_num_layers)
        return saved

    def _saved_by(self, layers: range) -> int:
        return sum(self._blocks[layer].saved for layer in layers)

    def _workspace(self, stage: int) -> int:
        """The most that a block, the embedding or the loss needs, and what is always there."""
        chunks, stream, training = self.stages[stage], self.activation_bytes, self.training
        elements = self.tokens * self.architecture.hidden_size  # inside a tensor-parallel region
        whole = elements * self.itemsize
        gathered = 2 * whole * (whole > stream)  # a linear layer's input, and its term of the sum
        recomputed = [self._saved_by(layers) for layers, again in self.runs(stage) if again]
        needs = [self._block_workspace() + max(recomputed, default=0) + gathered]
        if chunks[0].is_first:
            needs.append(4 * elements + 2 * whole)
        if chunks[-1].is_last:
            needs.append(self._logits() + stream + gathered)
        messages = 3 * stream * (self.layout.pipeline > 1)
        # Ids, positions, labels and weights, of this step and the last.
        batches = 2 * 32 * training.microbatches * training.micro_batch_size * training.seq_length
        return max(needs) + messages + batches + GPU_LIBRARY_BYTES * (not self.on_cpu)

    def _block_workspace(self) -> int:
        """What the trace saw, and what it cannot see inside operators."""
        architecture, working = self.architecture, max(each.working for each in self._blocks)
        if architecture.num_experts:  # rows on their way, and a grouped product's weight gradients
            ranks = self.layout.span("experts")[1]
            rows = architecture.moe_router_topk * self.layout.expert_tensor * self.activation_bytes
            width = architecture.moe_ffn_hidden_size * (1 + architecture.is_gated)
            gradients = 2 * architecture.num_experts * width * architecture.hidden_size // ranks
            is_grouped = self.precision.bf16 and not self.on_cpu
            working = max(working + rows * (ranks > 1), gradients * is_grouped + rows)
        if self.model.fp8.fp8_format:
            working += max(each.largest_product for each in self._blocks)
        return working

    def _logits(self) -> int:
        """One chunk of them. Eager code on a GPU also has three fp32 copies of a few rows."""
        tokens = min(self.tokens, chunk_tokens(self.device, self.itemsize))
        copies = 0 if self.on_cpu or self.model.compile else 3 * 4 * min(tokens, EAGER_ROWS)
        multiple = self.model.make_vocab_size_divisible_by * self.layout.tensor
        columns = round_up(self.architecture.vocabulary, multiple) // self.layout.tensor
        dtype = matmul_dtype(self.device, getattr(torch, self.precision.name))
        return (tokens * dtype.itemsize + copies) * columns

    def matrix_workspace(self, buckets: list[BucketSize]) -> int:
        """One round of an owner's matrices, with Muon's copies of them or with the messages."""
        owned, held = self.matrix_elements(buckets)
        if not owned:
            return 0
        at_once = max(min(owned, ROUND_ELEMENTS), *(bucket.largest_matrix for bucket in buckets))
        messages = 2 * min(held, at_once * held // owned) * (self.layout.span("stage")[1] > 1)
        itemsize = 4 if self.on_cpu or self.optimizer.muon.muon_fp32_matmul_prec == "high" else 2
        elements = at_once + max(4 * at_once, messages)
        return itemsize * elements + GPU_LIBRARY_BYTES * (not self.on_cpu)

    @cached_property
    def _buckets(self) -> dict[str, tuple[BucketSize, ...]]:
        pad_to = self.model.make_vocab_size_divisible_by
        layout = replace(self.layout, context=1, data=1, pipeline=1, instances=1)
        return bucket_sizes(self.architecture, self.recipe, self.optimizer, layout, pad_to)

    @cached_property
    def _blocks(self) -> list[BlockCost]:
        training, device = self.training, "cpu" if self.on_cpu else "meta"
        # At an even load, it matters only whether the experts are split. So few blocks are run.
        ranks = self.layout.expert
        expert = next((n for n in range(2, ranks + 1) if ranks % n == 0), 1)
        layout = replace(self.layout, data=1, pipeline=1, expert=expert, instances=1)
        return block_costs(
            self.architecture,
            self.recipe,
            replace(self.model, recompute_granularity=None, fp8=Fp8Config()),
            groups_without_ranks(layout, self.parallel.sequence_parallel, device),
            (training.seq_length, training.micro_batch_size),
            training.reset_attention_mask,
            getattr(torch, self.precision.name),
        )


def _elements_held(buckets: list[BucketSize], is_sharded: bool) -> int:
    """Of sharded blocks a rank keeps its share, and the slots in which they are whole by turns."""
    kept, slots = 0, Counter[Any]()
    for bucket in buckets:
        takes_turns = is_sharded and bucket.slot is not None and bucket.ranks > 1
        kept += bucket.elements // (bucket.ranks if takes_turns else 1)
        if takes_turns:
            slot = bucket.slot, bucket.trained_over, bucket.is_trained
            slots[slot] = max(slots[slot], bucket.elements)
    return kept + slots.total()


@lru_cache(maxsize=256)
def _stages(layers: int, mtp_layers: int, pipeline: PipelineSplit) -> list[list[Chunk]]:
    def with_mtp(chunk: Chunk) -> Chunk:
        return replace(chunk, layers=range(chunk.layers.start, layers + mtp_layers))

    stages = split_layers(layers, pipeline, mtp_layers)
    return [[with_mtp(chunk) if chunk.is_last else chunk for chunk in each] for each in stages]
