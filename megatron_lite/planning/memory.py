"""A rank's memory, from the same model, shard specs and schedule that training uses."""

import operator
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Any

import torch

from megatron_lite.flags.model import Architecture, ModelOptions
from megatron_lite.flags.optimizer import PrecisionConfig
from megatron_lite.flags.parallel import ParallelConfig
from megatron_lite.flags.run import TrainingConfig
from megatron_lite.kernels.loss import EAGER_ROWS, chunk_tokens
from megatron_lite.layout.fit import check_fit
from megatron_lite.layout.ranks import Layout
from megatron_lite.layout.stages import Chunk, split_layers
from megatron_lite.limits import host_memory
from megatron_lite.pipeline.schedule import in_flight
from megatron_lite.planning.blocks import (
    BucketSize,
    block_costs,
    bucket_sizes,
    groups_without_ranks,
)
from megatron_lite.planning.trace import BlockCost
from megatron_lite.recipe import Recipe
from megatron_lite.state.bucket import ALIGNMENT, round_up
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

    def __post_init__(self) -> None:
        check_fit(self.architecture, self.parallel, self.training.seq_length)
        assert self._buckets  # which a recipe's layers may refuse at this tensor size

    @cached_property
    def stages(self) -> list[list[Chunk]]:
        return split_layers(self.architecture.num_layers, self.parallel)

    def fullest_stage(self) -> tuple[int, Memory]:
        firsts: dict[tuple[Any, ...], int] = {}  # of stages that are alike, the first holds most
        for stage, chunks in enumerate(self.stages):
            sizes = [
                [(self._blocks[n].saved, self._buckets.get(str(n))) for n in c.layers]
                for c in chunks
            ]
            firsts.setdefault((chunks[0].is_first, chunks[-1].is_last, *map(tuple, sizes)), stage)
        memories = ((stage, self.memory(stage)) for stage in firsts.values())
        return max(memories, key=lambda pair: pair[1].total)

    def memory(self, stage: int) -> Memory:
        layout, chunks = self.layout, self.stages[stage]
        replicas = layout.context * layout.data
        owners = {str(layer) for chunk in chunks for layer in chunk.layers}
        if chunks[0].is_first:
            owners |= {"word_embeddings", "position_embeddings"}
        if chunks[-1].is_last:
            is_untied = self.architecture.untie_embeddings_and_output_weights
            owners |= {"final_norm", "output_layer" if is_untied else "word_embeddings"}
        own = [bucket for owner in owners for bucket in self._buckets.get(owner, ())]
        sizes = [(round_up(each.elements, ALIGNMENT * replicas), each.states) for each in own]
        trained = sorted(size for size, states in sizes if states is not None)
        masters = self.itemsize < 4  # in fp32 the weights are their own
        optimizer = 4 * sum(size * ((states or 0) + masters) for size, states in sizes)
        workspace = self._workspace(chunks)
        if self.precision.reduces_in_bf16 and replicas > 1:  # what is sent, and what arrives
            workspace += 4 * sum(trained[-REDUCTIONS_IN_FLIGHT:])
        return Memory(
            self.itemsize * sum(size for size, _ in sizes),
            4 * sum(trained),
            int(optimizer) // (replicas if self.parallel.use_distributed_optimizer else 1),
            self._most_held(stage, [self._chunk_bytes(chunk) for chunk in chunks]),
            workspace,
        )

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

    def _most_held(self, stage: int, chunk_bytes: Sequence[int]) -> int:
        stages = self.layout.pipeline
        microbatches = min(self.training.microbatches, 4 * stages)  # the steady state by then
        states = in_flight(stage, stages, len(chunk_bytes), microbatches)
        return max(sum(map(operator.mul, held, chunk_bytes)) for held in states)

    def _chunk_bytes(self, chunk: Chunk) -> int:
        stream = self.activation_bytes
        blocks = sum(
            stream if again else self._saved_by(run)
            for run, again in self.model.recomputed_runs(chunk.layers)
        )
        mask = stream // self.itemsize * bool(chunk.is_first and self.model.hidden_dropout)
        # The final norm's input and the loss's gradient; or the output, from which backward starts.
        return blocks + mask + stream + self._final_norm_bytes * chunk.is_last

    def _workspace(self, chunks: list[Chunk]) -> int:
        architecture, stream, training = self.architecture, self.activation_bytes, self.training
        whole = (
            self.tokens * architecture.hidden_size * self.itemsize
        )  # inside a tensor-parallel region
        runs = [run for c in chunks for run, again in self.model.recomputed_runs(c.layers) if again]
        needs = [
            max(each.working for each in self._blocks) + max(map(self._saved_by, runs), default=0)
        ]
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
            logits = (tokens * self.itemsize + widened) * rows
            needs.append(logits + stream + 2 * whole * (whole > stream))
        messages = 3 * stream * (self.layout.pipeline > 1)
        # Ids, positions, labels and weights, of this step and the last.
        batches = 2 * 32 * training.microbatches * training.micro_batch_size * training.seq_length
        return max(needs) + messages + batches + GPU_LIBRARY_BYTES * (self.device.type != "cpu")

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
        return bucket_sizes(self.architecture, self.recipe, self.layout.tensor, pad_to)

    @cached_property
    def _blocks(self) -> Sequence[BlockCost]:
        training, layout, on_cpu = self.training, self.layout, self.device.type == "cpu"
        return block_costs(
            self.architecture,
            self.recipe,
            replace(self.model, recompute_granularity=None),
            groups_without_ranks(
                layout.tensor, layout.context, self.parallel.sequence_parallel, on_cpu
            ),
            (training.seq_length, training.micro_batch_size),
            training.reset_attention_mask,
            getattr(torch, self.precision.name),
        )

    def _saved_by(self, layers: range) -> int:
        return sum(self._blocks[layer].saved for layer in layers)


def available_bytes(device: torch.device, local_ranks: int) -> int:
    """The most that one rank could have."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return host_memory(local_ranks)
