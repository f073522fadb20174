"""A rank's memory, from the same model, shard specs and schedule that training uses."""

import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import torch

from megatron_lite.flags.fp8 import Fp8Config
from megatron_lite.flags.model import Architecture, ModelOptions
from megatron_lite.flags.optimizer import OptimizerConfig, PrecisionConfig
from megatron_lite.flags.parallel import SHARDS_GRADIENTS, SHARDS_WEIGHTS, ParallelConfig
from megatron_lite.flags.run import TrainingConfig
from megatron_lite.kernels.loss import EAGER_ROWS, chunk_tokens
from megatron_lite.kernels.matmul import product_type
from megatron_lite.layout.fit import check_fit
from megatron_lite.layout.ranks import Layout
from megatron_lite.layout.stages import Chunk, split_layers
from megatron_lite.limits import host_memory
from megatron_lite.parallel.groups import groups_without_ranks
from megatron_lite.pipeline.schedule import Pipeline, in_flight
from megatron_lite.planning.blocks import (
    BucketSize,
    block_costs,
    bucket_sizes,
)
from megatron_lite.planning.trace import BlockCost
from megatron_lite.recipe import Recipe
from megatron_lite.state.bucket import ALIGNMENT, round_up
from megatron_lite.state.owners import ROUND_ELEMENTS
from megatron_lite.state.store import REDUCTIONS_IN_FLIGHT

GPU_LIBRARY_BYTES = (
    2**28
)  # cuBLAS's workspaces, the compiler's trials, and the allocator's rounding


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
    architecture: Architecture
    model: ModelOptions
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
        of_pipeline = {n: x for n, x in vars(self.parallel).items() if "pipeline" in n}
        return _stages(architecture.num_layers, architecture.mtp_num_layers, **of_pipeline)

    @cached_property
    def pipeline(self) -> Pipeline:
        sizes = self.layout.pipeline, len(self.stages[0]), self.training.microbatches
        return Pipeline(*sizes, self.parallel.schedule)

    def fullest_stage(self) -> tuple[int, Memory]:
        alike: dict[tuple[Any, ...], list[int]] = {}  # the first or the last of these holds most
        for stage, chunks in enumerate(self.stages):
            sizes = [
                [(self._blocks[n].saved, self._buckets.get(str(n))) for n in c.layers]
                for c in chunks
            ]
            kind = chunks[0].is_first, chunks[-1].is_last, *map(tuple, sizes)
            alike.setdefault(kind, []).append(stage)
        ends = [0, -1] if self.pipeline.defers_weights else [0]
        memories = (
            (n, self.memory(n)) for n in {each[end] for each in alike.values() for end in ends}
        )
        return max(memories, key=lambda pair: pair[1].total)

    def memory(self, stage: int) -> Memory:
        chunks, buckets, zero_stage = (
            self.stages[stage],
            self.buckets(stage),
            self.parallel.zero_stage,
        )
        masters = 4 * (self.itemsize < 4)  # in fp32 the weights are their own
        weights = gradients = optimizer = 0.0
        for bucket, size, ranks in buckets:
            share, is_trained = size // ranks, bucket.state_bytes is not None
            weights += share if bucket.in_block and zero_stage >= SHARDS_WEIGHTS else size
            gradients += is_trained * (
                share if bucket.in_block and zero_stage >= SHARDS_GRADIENTS else size
            )
            optimizer += (share if zero_stage else size) * ((bucket.state_bytes or 0) + masters)
        weights += self._in_slots(chunks, SHARDS_WEIGHTS)
        gradients += self._in_slots(chunks, SHARDS_GRADIENTS)
        workspace = self._workspace(chunks)
        if self.precision.reduces_in_bf16:  # what is sent, and what arrives
            sent = sorted(
                size for b, size, ranks in buckets if ranks > 1 and b.state_bytes is not None
            )
            workspace += 4 * sum(sent[-REDUCTIONS_IN_FLIGHT:])
        activations = self._most_held(stage)
        return Memory(
            int(self.itemsize * weights),
            int(4 * gradients),
            int(optimizer),
            activations,
            max(workspace, self._round_bytes(stage) - activations),
        )

    def buckets(self, stage: int) -> list[tuple[BucketSize, int, int]]:
        """Each with its padded elements, and the ranks that shard it."""
        return [
            (bucket, round_up(bucket.elements, ALIGNMENT * ranks), ranks)
            for bucket, ranks in self._on_stage(stage)
        ]

    def _in_slots(self, chunks: list[Chunk], zero_stage: int) -> int:
        """The elements in which even and odd blocks take turns, from this stage of ZeRO on."""
        slots: Counter[Any] = Counter()
        layers = [n for chunk in chunks for n in chunk.layers]
        for place, layer in enumerate(layers if self.parallel.zero_stage >= zero_stage else ()):
            for bucket in self._buckets.get(str(layer), ()):
                ranks, is_trained = self._ranks[bucket.trained_over], bucket.state_bytes is not None
                if ranks > 1 and (is_trained or zero_stage == SHARDS_WEIGHTS):
                    kind = place % 2, bucket.trained_over, is_trained
                    slots[kind] = max(slots[kind], round_up(bucket.elements, ALIGNMENT * ranks))
        return slots.total()

    @cached_property
    def _ranks(self) -> dict[str, int]:
        return {
            axis: self.layout.span(f"within {axis}")[1] for axis in ("replicas", "expert_replicas")
        }

    def stepped_whole(self, stage: int) -> tuple[int, int]:
        """The elements of matrices, such as Muon's, that a rank steps, and those that it holds."""
        sizes = [(bucket.stepped_whole, ranks) for bucket, ranks in self._on_stage(stage)]
        owned = sum(n // ranks for n, ranks in sizes)
        return owned, owned if self.parallel.zero_stage else sum(n for n, _ in sizes)

    def _on_stage(self, stage: int) -> list[tuple[BucketSize, int]]:
        chunks, architecture = self.stages[stage], self.architecture
        owners = {str(layer) for chunk in chunks for layer in chunk.layers}
        if chunks[0].is_first:
            owners |= {"word_embeddings", "position_embeddings", "embedding_norm"}
        if chunks[-1].is_last:
            owners |= {"final_norm", "output_layer"}
            owners |= {"word_embeddings"} if architecture.embeds_at_the_end else set()
        buckets = (bucket for owner in owners for bucket in self._buckets.get(owner, ()))
        return [(bucket, self._ranks[bucket.trained_over]) for bucket in buckets]

    def _round_bytes(self, stage: int) -> int:
        """An owner's matrices with the iteration's copies of them, or with the messages."""
        owned, held = self.stepped_whole(stage)
        if not owned:
            return 0
        largest = max(bucket.largest for bucket, _ in self._on_stage(stage))
        at_once, is_shared = (
            max(largest, min(owned, ROUND_ELEMENTS)),
            self.layout.span("stage")[1] > 1,
        )
        messages = 2 * min(held, at_once * held // owned) * is_shared
        on_cpu = self.device.type == "cpu"
        itemsize = 4 if on_cpu or self.optimizer.muon.muon_fp32_matmul_prec == "high" else 2
        return itemsize * (at_once + max(4 * at_once, messages)) + GPU_LIBRARY_BYTES * (not on_cpu)

    @property
    def activation_bytes(self) -> int:
        """One microbatch's residual stream on one rank."""
        slices = self.layout.tensor if self.parallel.sequence_parallel else 1
        return self.tokens // slices * self.architecture.hidden_size * self.itemsize

    @property
    def itemsize(self) -> int:
        return 2 if self.precision.fp16 or self.precision.bf16 else 4

    @property
    def tokens(self) -> int:
        return self.training.micro_batch_size * self.training.seq_length // self.layout.context

    def _most_held(self, stage: int) -> int:
        pipeline, chunks = self.pipeline, self.stages[stage]
        sizes = [self._chunk_bytes(chunk) for chunk in chunks]
        sizes += [sum(self._blocks[n].deferred for n in chunk.layers) for chunk in chunks]
        steady = min(pipeline.microbatches, 4 * pipeline.stages)
        states = in_flight(pipeline._replace(microbatches=steady), stage)
        return max(sum(map(operator.mul, held, sizes)) for held in states)

    def _chunk_bytes(self, chunk: Chunk) -> int:
        stream = self.activation_bytes
        blocks = sum(
            stream if again else self._saved_by(run)
            for run, again in self.model.recomputed_runs(chunk.layers)
        )
        mask = stream // self.itemsize * bool(chunk.is_first and self.model.hidden_dropout)
        # The final norm's input and the loss's gradient; or the output, from which backward starts.
        at_the_end = self._final_norm_bytes + 2 * stream * self.architecture.mtp_num_layers
        return blocks + mask + stream + at_the_end * chunk.is_last

    def _workspace(self, chunks: list[Chunk]) -> int:
        architecture, stream, training = self.architecture, self.activation_bytes, self.training
        whole = (
            self.tokens * architecture.hidden_size * self.itemsize
        )  # inside a tensor-parallel region
        runs = [run for c in chunks for run, again in self.model.recomputed_runs(c.layers) if again]
        working, recomputed = max(each.working for each in self._blocks), map(self._saved_by, runs)
        working = self._with_experts(working) if architecture.num_experts else working
        needs = [working + max(recomputed, default=0)]
        if (
            self.model.fp8.fp8_format
        ):  # the operands in FP8, and a weight's gradient before it is added
            needs[0] += max(each.largest_product for each in self._blocks)
        if whole > stream:  # a linear layer's gathered input, and its term of the sum
            needs[0] += 2 * whole
        if chunks[0].is_first:
            needs.append(4 * self.tokens * architecture.hidden_size + 2 * whole)
        if chunks[-1].is_last:
            tokens = min(self.tokens, chunk_tokens(self.device, self.itemsize))
            is_widened = self.device.type != "cpu" and not self.model.compile
            widened = min(tokens, EAGER_ROWS) * 3 * 4 * is_widened
            multiple = self.model.make_vocab_size_divisible_by * self.layout.tensor
            rows = round_up(architecture.vocabulary, multiple) // self.layout.tensor
            dtype = product_type(self.device, getattr(torch, self.precision.name))
            logits = (tokens * dtype.itemsize + widened) * rows
            needs.append(logits + stream + 2 * whole * (whole > stream))
        messages = 3 * stream * (self.layout.pipeline > 1)
        # Ids, positions, labels and weights, of this step and the last.
        batches = 2 * 32 * training.microbatches * training.micro_batch_size * training.seq_length
        return max(needs) + messages + batches + GPU_LIBRARY_BYTES * (self.device.type != "cpu")

    def _with_experts(self, working: int) -> int:
        """Operators hide the rows on their way, and a grouped product's weight gradients."""
        architecture, layout = self.architecture, self.layout
        ranks, copies = (
            layout.span("experts")[1],
            architecture.moe_router_topk * layout.expert_tensor,
        )
        width = architecture.moe_ffn_hidden_size * (1 + architecture.is_gated)
        gradients = 2 * architecture.num_experts * width * architecture.hidden_size // ranks
        is_grouped = self.precision.bf16 and self.device.type != "cpu"
        rows = copies * self.activation_bytes
        return max(working + rows * (ranks > 1), gradients * is_grouped + rows)

    @property
    def _final_norm_bytes(self) -> int:
        architecture, on_cpu = self.architecture, self.device.type == "cpu"
        widening = 4 // self.itemsize if on_cpu or architecture.apply_layernorm_1p else 1
        return (
            self.activation_bytes
            * widening
            * (1 + (on_cpu and architecture.normalization == "RMSNorm"))
        )

    @cached_property
    def _buckets(self) -> dict[str, tuple[BucketSize, ...]]:
        pad_to = self.model.make_vocab_size_divisible_by
        layout = replace(self.layout, context=1, data=1, pipeline=1, instances=1)
        return bucket_sizes(self.architecture, self.recipe, self.optimizer, layout, pad_to)

    @cached_property
    def _blocks(self) -> Sequence[BlockCost]:
        training, device = self.training, "cpu" if self.device.type == "cpu" else "meta"
        # At an even load, it matters only whether the experts are split. So few blocks are run.
        expert = next(
            (n for n in range(2, self.layout.expert + 1) if self.layout.expert % n == 0), 1
        )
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

    def _saved_by(self, layers: range) -> int:
        return sum(self._blocks[layer].saved for layer in layers)


@lru_cache(maxsize=256)
def _stages(layers: int, mtp_layers: int, **of_pipeline: Any) -> list[list[Chunk]]:
    def with_mtp(chunk: Chunk) -> Chunk:
        return replace(chunk, layers=range(chunk.layers.start, layers + mtp_layers))

    stages = split_layers(layers, ParallelConfig(**of_pipeline), mtp_layers)
    return [[with_mtp(chunk) if chunk.is_last else chunk for chunk in each] for each in stages]


def available_bytes(device: torch.device, local_ranks: int) -> int:
    """The most that one rank could have."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return host_memory(local_ranks)
