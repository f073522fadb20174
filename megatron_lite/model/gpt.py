"""This rank's part of the GPT model. Its parameters have the same names on every layout."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megatron_lite.flags.model import Architecture, ModelOptions
from megatron_lite.kernels.attention import Mask
from megatron_lite.kernels.compiler import gpu_kernel
from megatron_lite.kernels.dropout import dropout, fold
from megatron_lite.layout.stages import Chunk
from megatron_lite.model import rotary
from megatron_lite.model.block import Block, Surroundings
from megatron_lite.model.layers import Norm, PositionEmbedding, VocabParallelEmbedding
from megatron_lite.parallel.context import ContextRegion
from megatron_lite.parallel.groups import Groups
from megatron_lite.parallel.tensor import TensorRegion

_fused_dropout = gpu_kernel(dropout)


@dataclass(frozen=True)
class Microbatch:
    """Whole sequences: the model takes its own slice of them."""

    tokens: Tensor  # [s, b]
    positions: Tensor  # [s, b], for learned positions
    labels: Tensor  # [s, b]
    token_weights: Tensor  # [s, b]: each token's weight in the loss
    mask: Mask | None = None
    sample_keys: Tensor | None = None  # [b]; None turns dropout off
    seed: int = 0  # for kernels that draw their own masks


class GPTModel(nn.Module):
    frequencies: Tensor

    def __init__(
        self,
        model: Architecture,
        options: ModelOptions,
        groups: Groups,
        chunks: Sequence[Chunk] = (),
        sequence_parallel: bool = False,
    ) -> None:
        super().__init__()
        self.architecture, self.options, self.groups = model, options, groups
        self.chunks = list(chunks) or [Chunk(range(model.num_layers))]
        self.tensor = TensorRegion(groups.tensor, sequence_parallel and groups.tensor.size > 1)
        context, summed = ContextRegion(groups.context), self.tensor.sequence_parallel
        first, last = self.chunks[0].is_first, self.chunks[-1].is_last
        self.tied = not model.untie_embeddings_and_output_weights
        std = options.embedding_init_method_std
        std = options.init_method_std if std is None else std

        def table(std: float) -> VocabParallelEmbedding:
            return VocabParallelEmbedding(
                model.vocabulary, model.hidden_size, self.tensor, std=std,
                pad_to=options.make_vocab_size_divisible_by,
                on_both_ends=self.tied and first != last,
            )  # fmt: skip

        with groups.device:
            if first or (last and self.tied):
                self.word_embeddings = table(std)
            if first and model.position_embedding_type == "learned_absolute":
                self.position_embeddings = PositionEmbedding(
                    model.max_position_embeddings, model.hidden_size, summed=summed, std=std
                )
            self.blocks = nn.ModuleDict(
                {
                    str(layer): Block(layer, model, options, self.tensor, context)
                    for chunk in self.chunks
                    for layer in chunk.layers
                }
            )
            if last:
                self.final_norm = Norm(model.hidden_size, model, summed=summed)
            if last and not self.tied:
                self.output_layer = table(options.init_method_std)
            self.register_buffer("frequencies", rotary.frequencies(model), persistent=False)

    def forward(self, batch: Microbatch, x: Tensor | None = None, chunk: int = 0) -> Tensor:
        """One chunk, from tokens or activations to activations or the weighted loss."""
        part, around = self.chunks[chunk], self.surroundings(batch)
        if x is None:
            x = self.embed(self._in_context(batch.tokens), self._in_slice(batch.positions))
            if around.token_keys is not None:
                x = _fused_dropout(x, around.token_keys, self.options.hidden_dropout)
        seed = batch.seed + self.groups.world.index * self.architecture.num_layers
        for layers, recomputed in self.options.recomputed_runs(part.layers):
            if recomputed and torch.is_grad_enabled():
                x = checkpoint(
                    self.run, layers, x, around, seed, use_reentrant=False, preserve_rng_state=False
                )
            else:
                x = self.run(layers, x, around, seed)
        if not part.is_last:
            return x
        labels, weights = self._in_context(batch.labels), self._in_context(batch.token_weights)
        return self.output_table.loss(self.final_norm(x), labels, weights)

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x = self.word_embeddings(tokens)
        if self.architecture.position_embedding_type == "learned_absolute":
            x = x + self.position_embeddings(positions)
        return x

    def run(self, layers: range, x: Tensor, around: Surroundings, seed: int = 0) -> Tensor:
        for layer in layers:
            x = self.blocks[str(layer)](x, around, seed)
        return x

    def rotations(self, start: int, length: int) -> Tensor | None:
        if self.architecture.position_embedding_type != "rope":
            return None
        return rotary.rotations(self.frequencies, start, length)

    @property
    def output_table(self) -> VocabParallelEmbedding:
        return self.word_embeddings if self.tied else self.output_layer

    def activation_shape(self, batch: Microbatch) -> tuple[int, ...]:
        return (*self._in_slice(batch.tokens).shape, self.architecture.hidden_size)

    def surroundings(self, batch: Microbatch) -> Surroundings:
        tensor, context = self.groups.tensor, self.groups.context
        length = len(batch.tokens) // context.size
        keys, token_keys, head_keys = batch.sample_keys, None, None

        def numbers(count: int) -> Tensor:
            return torch.arange(count, dtype=torch.int32, device=batch.tokens.device)

        if keys is not None and self.options.hidden_dropout:
            token_keys = fold(keys, self._in_slice(numbers(len(batch.tokens))).unsqueeze(1))
        if keys is not None and self.options.attention_dropout:
            heads = numbers(self.architecture.num_attention_heads).chunk(tensor.size)[tensor.index]
            head_keys = fold(keys.unsqueeze(1), ~heads.chunk(context.size)[context.index])
            head_keys = fold(head_keys.unsqueeze(2), numbers(len(batch.tokens)))
        rotations = self.rotations(context.index * length, length)
        return Surroundings(rotations, batch.mask, token_keys, head_keys)

    def _in_context(self, whole: Tensor) -> Tensor:
        """The part of a sequence that this rank holds inside a tensor-parallel region."""
        return whole.chunk(self.groups.context.size)[self.groups.context.index]

    def _in_slice(self, whole: Tensor) -> Tensor:
        """The part that it holds outside."""
        slices = self.tensor.sequence_slices
        return self._in_context(whole).chunk(slices)[self.tensor.group.index % slices]


def initial_tensor(model: nn.Module, seed: int, name: str) -> Tensor:
    """A new global tensor. It follows from the seed and its name, so every layout starts alike."""
    parameter: Any = model.get_parameter(name)
    digest = hashlib.sha256(f"{seed} {name}".encode()).digest()
    generator = torch.Generator().manual_seed(int.from_bytes(digest[:8], "little"))
    mean, std = parameter.distribution
    return torch.normal(mean, std, parameter.spec.global_shape, generator=generator)
