"""`Workload`: a run on one layout, and what each of its pipeline stages holds.

The search makes thousands of these, so whatever they have in common is cached.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import torch

from megatron_lite.arguments.fit import check_fit
from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.flags.model_options import ModelOptionFlags
from megatron_lite.arguments.flags.optimizer import OptimizerConfig, PrecisionConfig
from megatron_lite.arguments.flags.parallel import ParallelConfig, PipelineSplit
from megatron_lite.arguments.flags.run import TrainingConfig
from megatron_lite.arguments.model_options import model_options
from megatron_lite.arguments.model_spec import model_spec
from megatron_lite.arguments.stages import split_layers
from megatron_lite.config.model import ModelSpec, MoESpec, RecurrentSpec
from megatron_lite.config.model_options import Fp8Options, ModelOptions, Recomputation, Segment
from megatron_lite.model.recipe import Recipe
from megatron_lite.parallel.groups import groups_without_ranks
from megatron_lite.parallel.layout import Layout
from megatron_lite.parallel.pipeline.schedule import Pipeline
from megatron_lite.parallel.pipeline.stages import Chunk
from megatron_lite.parallel.zero.bucket import ALIGNMENT, round_up
from megatron_lite.planning import rank_memory
from megatron_lite.planning.blocks import TraceSetup, block_costs
from megatron_lite.planning.parameters import (
    BucketsByModule,
    BucketSize,
    bucket_sizes,
    modules_outside_blocks,
)
from megatron_lite.planning.rank_memory import Memory
from megatron_lite.planning.sample import sample_of
from megatron_lite.planning.trace import BlockCost


class StageMemory(NamedTuple):
    """A pipeline stage, and the memory of one of its ranks."""

    stage: int
    memory: Memory


class MatrixElements(NamedTuple):
    """A rank's elements of the matrices that an update rule such as Muon needs unsharded."""

    owned: int  # of the matrices that this rank updates
    held: int  # whose master weights this rank keeps


@dataclass(frozen=True)
class Workload:
    """A training run on one layout: all that its memory, traffic and step time depend on.

    The fields are the flags' records, named as in `Settings`. The estimates read the model from
    `spec` and `options`. Making a workload refuses a layout that the model does not fit.
    """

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
        _ = self.module_buckets  # builds a recipe's layers, which may refuse this tensor size

    # The model and one microbatch

    @cached_property
    def spec(self) -> ModelSpec:
        return model_spec(self.architecture)

    @cached_property
    def options(self) -> ModelOptions:
        return model_options(self.model)

    @property
    def on_cpu(self) -> bool:
        return self.device.type == "cpu"

    @cached_property
    def dtype(self) -> torch.dtype:
        """The dtype of the weights and activations."""
        dtype: torch.dtype = getattr(torch, self.precision.name)
        return dtype

    @property
    def tokens(self) -> int:
        """The tokens of one microbatch on one context rank."""
        return self.training.micro_batch_size * self.training.seq_length // self.layout.context

    @property
    def residual_bytes(self) -> int:
        """The bytes of one microbatch's residual stream on one rank, between two blocks."""
        tokens = self.tokens
        if self.parallel.sequence_parallel:
            tokens //= self.layout.tensor
        return tokens * self.spec.hidden_size * self.dtype.itemsize

    @cached_property
    def block_costs(self) -> list[BlockCost]:
        """The traced cost of each block, without full recomputation or FP8, which come later."""
        # At an even load it matters only whether the experts are divided among ranks, and not
        # among how many. So many layouts share one trace.
        expert = _smallest_prime_factor(self.layout.expert)
        layout = replace(self.layout, data=1, pipeline=1, expert=expert, instances=1)
        device = "cpu" if self.on_cpu else "meta"
        groups = groups_without_ranks(layout, self.parallel.sequence_parallel, device)
        selective = Recomputation(modules=self.options.recomputation.modules)
        options = replace(self.options, recomputation=selective, fp8=Fp8Options())
        setup = TraceSetup(
            seq_length=self.training.seq_length,
            micro_batch_size=self.training.micro_batch_size,
            masks_documents=self.training.reset_attention_mask,
            dtype=self.dtype,
            is_compiled=self.model.compile,
        )
        return block_costs(self.spec, self.recipe, options, groups, setup)

    @cached_property
    def module_buckets(self) -> BucketsByModule:
        """The buckets of every module of the model, at this layout's tensor and expert sizes."""
        layout = replace(self.layout, context=1, data=1, pipeline=1, instances=1)
        vocab_multiple = self.options.vocab_multiple
        return bucket_sizes(self.spec, self.recipe, self.optimizer, layout, vocab_multiple)

    def block_buckets(self, block: int) -> tuple[BucketSize, ...]:
        """The buckets of one block. A recipe's block with no parameters has none."""
        return self.module_buckets.get(str(block), ())

    # The pipeline's stages

    @cached_property
    def stages(self) -> list[list[Chunk]]:
        """The chunks of each stage. The model's last chunk includes the MTP modules."""
        spec = self.spec
        depths = len(spec.mtp_depths)
        return _stages_with_mtp(spec.num_layers, spec.num_blocks, depths, self.parallel.pipeline)

    @cached_property
    def pipeline(self) -> Pipeline:
        """The sizes and schedule of one step's pipeline."""
        return Pipeline(
            stages=self.layout.pipeline,
            chunks=len(self.stages[0]),
            microbatches=self.training.microbatches,
            schedule=self.parallel.schedule,
        )

    def blocks(self, stage: int) -> list[int]:
        """The numbers of a stage's blocks, in order."""
        return [block for chunk in self.stages[stage] for block in chunk.layers]

    def segments(self, stage: int) -> list[Segment]:
        """A stage's blocks, cut into the segments that are recomputed and those that are not."""
        segments = []
        for chunk in self.stages[stage]:
            segments += self.options.recomputation.segments(chunk.layers)
        return segments

    def buckets(self, stage: int) -> list[BucketSize]:
        """The buckets of a stage, each padded to divide evenly among its ZeRO ranks."""
        chunks = self.stages[stage]
        slots: dict[str, int | None] = {}
        is_first = chunks[0].is_first
        is_last = chunks[-1].is_last
        for module in modules_outside_blocks(self.spec, self.recipe, is_first, is_last):
            slots[module] = None
        for index, block in enumerate(self.blocks(stage)):
            slots[str(block)] = index % 2

        placed = cache(self._placed)  # since most blocks are alike
        buckets = []
        for module, slot in slots.items():
            buckets += placed(self.module_buckets.get(module, ()), slot)
        return buckets

    def _placed(self, buckets: tuple[BucketSize, ...], slot: int | None) -> list[BucketSize]:
        """A module's buckets with their ZeRO ranks, their padding, and a double buffer's slot."""
        placed = []
        for bucket in buckets:
            ranks = self.layout.span(f"within {bucket.trained_over}").size
            padded = round_up(bucket.elements, ALIGNMENT * ranks)
            placed.append(bucket._replace(elements=padded, ranks=ranks, slot=slot))
        return placed

    def matrix_elements(self, buckets: list[BucketSize]) -> MatrixElements:
        """Count a rank's elements, in these buckets, of the matrices that are updated unsharded."""
        owned = sum(bucket.matrix_elements // bucket.ranks for bucket in buckets)
        if self.parallel.zero_stage:
            return MatrixElements(owned, held=owned)
        return MatrixElements(owned, held=sum(bucket.matrix_elements for bucket in buckets))

    # Memory

    def memory(self, stage: int) -> Memory:
        """Estimate the peak memory of one rank of a stage."""
        if stage not in self._memory_by_stage:
            self._memory_by_stage[stage] = rank_memory.estimate_memory(self, stage)
        return self._memory_by_stage[stage]

    @cached_property
    def _memory_by_stage(self) -> dict[int, Memory]:
        return {}

    def memory_bound(self) -> int:
        """Bytes far above the estimate of any rank of a usual model, found with no trace.

        It counts the unsplit model with every microbatch in flight, at generous sizes.
        """
        spec = self.spec
        counted = sample_of(spec, self.recipe).counted_parameters()
        parameters = sum(copies * each.numel() for each, copies in counted.items())
        features = spec.vocab_size * (1 + len(spec.mtp_depths))  # that one token passes through
        for layer in spec.blocks:
            features += spec.hidden_size
            if layer.dense_mlp:
                features += layer.dense_mlp.width
            if layer.attention:
                features += layer.attention.heads * layer.attention.head_size
            if isinstance(layer.mixer, RecurrentSpec):
                features += layer.mixer.scanned_features
            moe = layer.feed_forward
            if isinstance(moe, MoESpec):
                features += moe.experts + moe.router.top_k * (spec.hidden_size + moe.expert.width)
                features += moe.shared.width if moe.shared else 0
        tokens = self.tokens * self.training.microbatches
        padding = self.options.vocab_multiple * spec.hidden_size
        return 2**29 + 64 * (parameters + padding + tokens * features)

    def matrix_workspace(self, buckets: list[BucketSize]) -> int:
        """Estimate the temporary bytes of an optimizer step, such as Muon's, on these buckets."""
        return rank_memory.optimizer_workspace(self, buckets)

    def fullest_stage(self) -> StageMemory:
        """Find the pipeline stage whose ranks need the most memory."""
        stages_by_contents = defaultdict(list)
        for stage in range(len(self.stages)):
            stages_by_contents[self._contents(stage)].append(stage)

        # Of stages with equal contents, the first has the most microbatches in flight. Under a
        # zero-bubble schedule the last may hold more, since it defers the most weight gradients.
        candidates = set()
        for stages in stages_by_contents.values():
            candidates.add(stages[0])
            if self.pipeline.defers_weights:
                candidates.add(stages[-1])
        estimates = [StageMemory(stage, self.memory(stage)) for stage in sorted(candidates)]
        return max(estimates, key=lambda estimate: estimate.memory.total)

    def _contents(self, stage: int) -> Hashable:
        """A key that is equal for two stages with the same ends and blocks of the same sizes."""
        chunks = self.stages[stage]
        sizes = tuple(
            tuple((self.block_costs[n].saved_bytes, self.block_buckets(n)) for n in chunk.layers)
            for chunk in chunks
        )
        return chunks[0].is_first, chunks[-1].is_last, sizes


def _smallest_prime_factor(number: int) -> int:
    """Return the smallest divisor above 1, or 1 for 1."""
    for factor in range(2, number + 1):
        if number % factor == 0:
            return factor
    return 1


@lru_cache(maxsize=256)
def _stages_with_mtp(
    layers: int, blocks: int, mtp_depths: int, split: PipelineSplit
) -> list[list[Chunk]]:
    """Split the layers among the stages, and extend the last chunk over the MTP modules."""
    stages = split_layers(layers, split, mtp_depths)
    for chunks in stages:
        last = chunks[-1]
        if last.is_last:
            chunks[-1] = replace(last, layers=range(last.layers.start, blocks))
    return stages
