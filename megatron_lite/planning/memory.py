"""A rank's memory, from the same model, shard specs and schedule that training uses."""

import contextlib
import math
import os
import resource
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch

from megatron_lite.flags.model import Architecture, ModelOptions
from megatron_lite.flags.optimizer import PrecisionConfig
from megatron_lite.flags.parallel import ParallelConfig
from megatron_lite.flags.run import TrainingConfig
from megatron_lite.kernels.attention import Mask
from megatron_lite.kernels.loss import EAGER_ROWS, chunk_tokens
from megatron_lite.layout.fit import check_fit
from megatron_lite.layout.ranks import Layout
from megatron_lite.layout.stages import Chunk, split_layers
from megatron_lite.model.block import Block
from megatron_lite.model.gpt import GPTModel, Microbatch
from megatron_lite.parallel.comm import Group
from megatron_lite.parallel.groups import Groups
from megatron_lite.pipeline.schedule import Pass, schedule
from megatron_lite.planning.trace import BlockCost, block_cost
from megatron_lite.state.parameters import spec_of
from megatron_lite.state.store import REDUCTIONS_IN_FLIGHT, bucket_size
from megatron_lite.torch_internals import tensors_without_memory

GPU_LIBRARY_BYTES = 2**27  # cuBLAS's workspaces, and the compiler's trials of its kernels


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

    def __post_init__(self) -> None:
        check_fit(self.architecture, self.parallel, self.training.seq_length)

    @cached_property
    def stages(self) -> list[list[Chunk]]:
        return split_layers(self.architecture.num_layers, self.parallel)

    def fullest_stage(self) -> tuple[int, Memory]:
        memories = ((stage, self.memory(stage)) for stage in range(len(self.stages)))
        return max(memories, key=lambda pair: pair[1].total)

    def memory(self, stage: int) -> Memory:
        layout, chunks = self.layout, self.stages[stage]
        replicas = layout.context * layout.data
        # All blocks are alike, so one is built and counted many times.
        outline = _outline(
            self.architecture, self.model, layout.tensor, chunks[0].is_first, chunks[-1].is_last
        )
        block = bucket_size([p.numel() for p in outline.blocks.parameters()], replicas)
        layers = sum(len(chunk.layers) for chunk in chunks)
        elements = block * layers + sum(
            bucket_size([parameter.numel()], replicas)
            for name, parameter in outline.named_parameters()
            if not name.startswith("blocks.")
        )
        owned = elements // replicas if self.parallel.use_distributed_optimizer else elements
        workspace = self._workspace(outline, chunks)
        if self.precision.reduces_in_bf16 and replicas > 1:
            workspace += 2 * (REDUCTIONS_IN_FLIGHT * block + elements - block * layers)
        states = 2 if self.itemsize == 4 else 3  # in fp32 the weights are their own masters
        held = self._most_held(stage, [self._chunk_bytes(chunk) for chunk in chunks])
        return Memory(elements * self.itemsize, elements * 4, owned * 4 * states, held, workspace)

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
        held = most = 0
        for action in schedule(stages, len(chunk_bytes), microbatches, True)[stage]:
            if isinstance(action, Pass):
                held += chunk_bytes[action.chunk] * (-1 if action.backward else 1)
                most = max(most, held)
        return most

    def _chunk_bytes(self, chunk: Chunk) -> int:
        stream = self.activation_bytes
        blocks = sum(
            stream if again else len(run) * self._block.saved
            for run, again in self.model.recomputed_runs(chunk.layers)
        )
        mask = stream // self.itemsize * bool(chunk.is_first and self.model.hidden_dropout)
        # The final norm's input and the loss's gradient; or the output, from which backward starts.
        return blocks + mask + stream + self._final_norm_bytes * chunk.is_last

    def _workspace(self, outline: GPTModel, chunks: list[Chunk]) -> int:
        model, stream, training = self.architecture, self.activation_bytes, self.training
        whole = self.tokens * model.hidden_size * self.itemsize  # inside a tensor-parallel region
        runs = [run for c in chunks for run, again in self.model.recomputed_runs(c.layers) if again]
        needs = [self._block.working + self._block.saved * max(map(len, runs), default=0)]
        if whole > stream:  # a linear layer's gathered input, and its term of the sum
            needs[0] += 2 * whole
        if chunks[0].is_first:
            needs.append(4 * self.tokens * model.hidden_size + 2 * whole)
        if chunks[-1].is_last:
            tokens = min(self.tokens, chunk_tokens(self.device, self.itemsize))
            is_widened = self.device.type != "cpu" and not self.model.compile
            widened = min(tokens, EAGER_ROWS) * 3 * 4 * is_widened
            logits = (tokens * self.itemsize + widened) * len(outline.output_table.weight)
            needs.append(logits + stream + 2 * whole * (whole > stream))
        messages = 3 * stream * (self.layout.pipeline > 1)
        # Ids, positions, labels and weights, of this step and the last.
        batches = 2 * 32 * training.microbatches * training.micro_batch_size * training.seq_length
        return max(needs) + messages + batches + GPU_LIBRARY_BYTES * (self.device.type != "cpu")

    @property
    def _final_norm_bytes(self) -> int:
        model, on_cpu = self.architecture, self.device.type == "cpu"
        widening = 4 // self.itemsize if on_cpu or model.apply_layernorm_1p else 1
        return (
            self.activation_bytes * widening * (1 + (on_cpu and model.normalization == "RMSNorm"))
        )

    @cached_property
    def _block(self) -> BlockCost:
        training, options = self.training, self.model
        return _measure_block(
            self.architecture,
            ModelOptions(
                hidden_dropout=options.hidden_dropout,
                attention_dropout=options.attention_dropout,
                compile=options.compile,
            ),
            Layout(self.layout.tensor, self.layout.context),
            self.parallel.sequence_parallel,
            (training.seq_length, training.micro_batch_size),
            training.reset_attention_mask,
            getattr(torch, self.precision.name),
            self.device.type == "cpu",
        )


@lru_cache(maxsize=64)
def _measure_block(
    architecture: Architecture,
    options: ModelOptions,
    layout: Layout,
    sequence_parallel: bool,
    shape: tuple[int, int],
    documents: bool,
    dtype: torch.dtype,
    on_cpu: bool,
) -> BlockCost:
    device = torch.device("cpu" if on_cpu else "meta")
    tensor, context = (Group(tuple(range(size))) for size in (layout.tensor, layout.context))
    mask = Mask.of(torch.zeros(shape[::-1], dtype=torch.int32), device) if documents else None
    with tensors_without_memory() if on_cpu else contextlib.nullcontext():
        groups, chunk = Groups(tensor, context, device=device), Chunk(range(1), False, False)
        model = GPTModel(architecture, options, groups, [chunk], sequence_parallel)
        parameter: Any
        for parameter in model.parameters():
            parameter.main_grad, parameter.data = parameter.data, parameter.data.to(dtype)
        ids = torch.empty(shape, dtype=torch.int32, device=device)
        batch = Microbatch(ids, ids, ids, ids, mask, sample_keys=ids[0])
        x = torch.empty(model.activation_shape(batch), dtype=dtype, device=device)
        block: Any
        around, block = model.surroundings(batch), model.blocks["0"]
        return block_cost(lambda x: Block.compute(block, x, around), x, options.compile)


def parameter_count(architecture: Architecture) -> int:
    """With no padding, and a tied embedding counted once."""
    outline = _outline(architecture, ModelOptions(), 1, True, True)
    return sum(
        math.prod(spec_of(p).global_shape) * (architecture.num_layers if "blocks." in name else 1)
        for name, p in outline.named_parameters()
    )


@lru_cache(maxsize=64)
def _outline(
    architecture: Architecture, options: ModelOptions, tensor: int, first: bool, last: bool
) -> GPTModel:
    """A stage's model with one block, and no memory behind it."""
    groups = Groups(tensor=Group(tuple(range(tensor))), device=torch.device("meta"))
    return GPTModel(architecture, options, groups, [Chunk(range(1), first, last)])


def available_bytes(device: torch.device, local_ranks: int) -> int:
    """The most that one rank could have."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for name in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        if Path(name).exists() and (text := Path(name).read_text().strip()).isdecimal():
            limits.append(int(text))
    if Path("/proc/meminfo").exists():
        kilobytes = dict(
            line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines()
        )
        limits.append(
            1024 * sum(int(kilobytes.get(key, 0)) for key in ("MemAvailable:", "SwapFree:"))
        )
    own = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min([min(limits) // local_ranks, *(n for n in own if n != resource.RLIM_INFINITY)])
