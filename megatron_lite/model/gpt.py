"""This rank's part of the GPT model, with no memory until a store gives it some.

Its parameters have the same names on every layout.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megatron_lite.arguments.flags.experts import BALANCING_LOSSES
from megatron_lite.arguments.flags.model import Architecture, ModelOptions
from megatron_lite.config.parallel import ONE_F_ONE_B
from megatron_lite.kernels.attention import Mask
from megatron_lite.kernels.compiler import gpu_kernel
from megatron_lite.kernels.dropout import dropout, fold
from megatron_lite.kernels.fp8_casts import WeightCasts
from megatron_lite.messages import UserError, require
from megatron_lite.model import rope as rotary
from megatron_lite.model.block import Block, Prediction
from megatron_lite.model.context import (
    LOGIT_Z_LOSS,
    PREDICTION_LOSS,
    SO_FAR,
    BatchInputs,
    Metric,
    run_block,
    run_compiled_block,
)
from megatron_lite.model.moe import Experts
from megatron_lite.model.parts import LayerConfig, Norm
from megatron_lite.model.recipe import NO_RECIPE, Recipe
from megatron_lite.parallel.context import ContextRegion
from megatron_lite.parallel.groups import Groups, groups_without_ranks
from megatron_lite.parallel.layout import Layout
from megatron_lite.parallel.parameters import name_parameters, tensors_of
from megatron_lite.parallel.pipeline.stages import Chunk
from megatron_lite.parallel.tensor.cross_entropy import output_loss
from megatron_lite.parallel.tensor.layers import (
    ColumnParallelLinear,
    PositionEmbedding,
    RowParallelLinear,
    VocabParallelEmbedding,
)
from megatron_lite.parallel.zero.store import ParameterStore

NO_LAYERS, ONE_RANK = (Chunk(range(0), False, False),), Layout()
_fused_dropout, _signature = gpu_kernel(dropout), lru_cache(inspect.signature)


@dataclass(frozen=True)
class Microbatch:
    """Whole sequences: the model takes its own slice of them."""

    tokens: Tensor  # [s, b]
    positions: Tensor  # [s, b], for learned positions
    labels: Tensor  # [s, b]
    token_weights: Tensor  # [s, b]: each token's weight in the loss
    mask: Mask | None = None
    sample_keys: Tensor | None = None  # [b]; None turns dropout off
    seed: int = 0  # for whatever draws from torch's generator
    weight: Tensor | float = 1.0  # of a mean over its tokens, in the loss
    # [depths, s, b]: each position's weight in the loss of each depth of multi-token prediction.
    # Without them, a depth's loss is the mean over this microbatch's labels.
    mtp_weights: Tensor | None = None


class GPTModel(nn.Module):
    def __init__(
        self,
        architecture: Architecture,
        options: ModelOptions,
        groups: Groups,
        chunks: Sequence[Chunk] = (),
        recipe: Recipe = NO_RECIPE,
        schedule: str = ONE_F_ONE_B,
    ) -> None:
        super().__init__()
        self.architecture, self.options, self.groups = architecture, options, groups
        self.chunks, self.recipe = list(chunks) or [Chunk(range(architecture.num_layers))], recipe
        self.schedule = schedule  # of the pipeline that the chunks are in
        self.store: ParameterStore | None = None
        # Called before a block that may draw random numbers, with its microbatch's seed and an
        # offset of its own. A CUDA graph replaces it during capture.
        self.seed_generator: Callable[[int, int], None] = partial(_seed_torch, groups.device)
        self.fp8_weights: WeightCasts | None = None  # where it pays to keep them for a step
        self.changing_state = ""  # what a recipe's layer changes as it runs, if anything
        self.tied = not architecture.untie_embeddings_and_output_weights
        first, last = self.chunks[0].is_first, self.chunks[-1].is_last
        layers = [layer for chunk in self.chunks for layer in chunk.layers]
        layers += range(architecture.num_layers, architecture.num_blocks) if last else []
        hidden, embeds_last = architecture.hidden_size, architecture.embeds_at_the_end
        std = options.embedding_init_method_std
        std = options.init_method_std if std is None else std

        def table(std: float, on_both_ends: bool = False) -> VocabParallelEmbedding:
            rows, pad_to = architecture.vocabulary, options.make_vocab_size_divisible_by
            return VocabParallelEmbedding(
                rows, hidden, groups, std=std, pad_to=pad_to, on_both_ends=on_both_ends
            )

        with torch.device("meta"):
            if first or (last and embeds_last):
                self.word_embeddings = table(std, embeds_last and first != last)
            if first and architecture.position_embedding_type == "learned_absolute":
                positions = architecture.max_position_embeddings
                self.position_embeddings = PositionEmbedding(positions, hidden, groups, std=std)
            if first and architecture.embedding_norm:
                self.embedding_norm = Norm(LayerConfig(0, architecture, groups, options, recipe))
            self.blocks = nn.ModuleDict({str(layer): self.make_layer(layer) for layer in layers})
            if last:
                self.final_norm = self.make_layer(architecture.num_blocks)
            if last and not self.tied:
                std = options.output_layer_std
                std = options.init_method_std if std is None else std
                self.output_layer = table(std * (not options.zero_init_projections))
        name_parameters(self, groups.sequence_parallel)
        self._region = ContextRegion(groups.context)
        self._frequencies = rotary.frequencies(architecture).to(groups.device)
        # Tensors, since one compiled graph serves every layer and rank.
        self._share = groups.tensor.index * groups.context.size + groups.context.index
        self._head_share = torch.tensor(self._share, dtype=torch.int32, device=groups.device)
        keys = fold(torch.tensor(layers, dtype=torch.int32) + 1, 0).to(groups.device)
        self._layer_keys = {layer: key.clone() for layer, key in zip(layers, keys, strict=True)}
        self._no_counts = None
        if BALANCING_LOSSES["global_aux_loss"] in options.routing.losses:
            self._no_counts = torch.zeros(architecture.num_experts, device=groups.device)

    def make_layer(self, number: int) -> nn.Module:
        """A new block on the default device, or after the last of them the final norm."""
        layer = LayerConfig(number, self.architecture, self.groups, self.options, self.recipe)
        if number == self.architecture.num_blocks:
            made = layer._make("norm", Norm)
        else:
            is_ahead = number >= self.architecture.num_layers
            made = Prediction(layer) if is_ahead else layer._make("block", Block)
        for module in made.modules():
            forward = getattr(module.forward, "__func__", module.forward)
            vars(module)["_takes_context"] = "context" in _signature(forward).parameters
            if isinstance(module, ColumnParallelLinear | RowParallelLinear | Experts):
                module.fp8 = self.options.fp8.mode_of(number, self.architecture.num_layers)
        if self.recipe.changes_model:
            _require_own_tensors(made, number)
        name_parameters(made, self.groups.sequence_parallel)
        return made

    @property
    def layers(self) -> dict[int, nn.Module]:
        """What `make_layer` made for this rank."""
        norm = {self.architecture.num_blocks: self.final_norm} if self.chunks[-1].is_last else {}
        return {int(number): block for number, block in self.blocks.items()} | norm

    def forward(
        self,
        batch: Microbatch,
        x: Tensor | None = None,
        chunk: int = 0,
        so_far: dict[int, Tensor] | None = None,
    ) -> tuple[Tensor, list[Metric]]:
        """One chunk, from tokens or activations to activations or the weighted loss. `so_far`
        carries each layer's counts from one pass of a step to the next."""
        part, inputs = self.chunks[chunk], self.inputs_of(batch)
        so_far = {} if so_far is None else so_far
        if x is None:
            x = self._first_input(batch.tokens, inputs)
        x, metrics = self._run_or_recompute(part.layers, x, inputs, batch.seed, so_far)
        if not part.is_last:
            return x, metrics
        x = self.final_norm(x).to(x.dtype)
        loss, z_loss = self._loss(x, batch.labels, batch.token_weights, self.options.z_loss_coeff)
        if z_loss is not None:
            mean = z_loss * (self.groups.context.size / batch.weight / self.groups.sequence_slices)
            metrics.append(Metric(LOGIT_Z_LOSS, mean, 0.0))
        if torch.is_grad_enabled():
            for depth in range(1, self.architecture.mtp_num_layers + 1):
                x, term, more = self._predict_ahead(depth, x, batch, inputs, so_far)
                loss = loss + (term - term.detach())  # in the gradient, and not in the logged loss
                metrics += more
        return loss, metrics

    def _run_or_recompute(
        self, blocks: range, x: Any, inputs: BatchInputs, seed: int, so_far: dict[int, Tensor]
    ) -> tuple[Tensor, list[Metric]]:
        metrics: list[Metric] = []
        for layers, is_recomputed in self.options.recomputed_runs(blocks):
            run: Any = self.run
            if is_recomputed and torch.is_grad_enabled():
                run = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
            x, more = run(layers, x, inputs, seed, dict(so_far))
            so_far.update({each.layer: each.value for each in more if each.name == SO_FAR})
            metrics += [each for each in more if each.name != SO_FAR]
        return x, metrics

    def _predict_ahead(
        self, depth: int, x: Tensor, batch: Microbatch, inputs: BatchInputs, so_far: dict
    ) -> tuple[Tensor, Tensor, list[Metric]]:
        """One depth of multi-token prediction: its activations, weighted loss and metrics."""
        tokens = _shifted(batch.tokens, depth)
        layer = self.architecture.num_layers + depth - 1
        inputs = inputs._replace(ahead=self._first_input(tokens, inputs, depth))
        x, metrics = self._run_or_recompute(range(layer, layer + 1), x, inputs, batch.seed, so_far)
        factor = self.options.mtp_loss_scaling_factor / self.architecture.mtp_num_layers
        weight = batch.weight * self.groups.sequence_slices * factor
        if batch.mtp_weights is None:
            counted = _shifted(batch.token_weights.sign(), depth)
            token_weights = counted * (weight / counted.sum().clamp(min=1))
        else:
            token_weights = batch.mtp_weights[depth - 1] * factor
        loss, _ = self._loss(x, _shifted(batch.labels, depth), token_weights)
        mean = loss.detach() * (self.groups.context.size / weight)
        return x, loss, [*metrics, Metric(PREDICTION_LOSS, mean, 0.0, layer)]

    def _first_input(self, tokens: Tensor, inputs: BatchInputs, depth: int = 0) -> Tensor:
        x, keys = self.embed(self._in_context(tokens), inputs.positions, depth), inputs.token_keys
        if keys is not None and inputs.hidden_dropout:
            x = _fused_dropout(x, fold(keys, -depth) if depth else keys, inputs.hidden_dropout)
        return x.requires_grad_(torch.is_grad_enabled())  # though the embeddings be frozen

    def _loss(
        self, x: Tensor, labels: Tensor, token_weights: Tensor, z_coeff: float = 0.0
    ) -> tuple[Tensor, Tensor | None]:
        table, cap = self.output_table, self.architecture.final_logit_softcapping
        labels, token_weights = self._in_context(labels), self._in_context(token_weights)
        x = self.for_logits(x)
        return output_loss(x, table.weight, labels, token_weights, table.region, cap, z_coeff)

    def for_logits(self, x: Tensor) -> Tensor:
        return x if (gain := self.architecture.mup_output_mult) == 1 else x * gain

    def embed(self, tokens: Tensor, positions: Tensor, depth: int = 0) -> Tensor:
        """A depth of multi-token prediction has a norm of its own."""
        architecture, x = self.architecture, self.word_embeddings(tokens)
        if architecture.scale_embeddings:
            x = x * architecture.hidden_size**0.5
        if architecture.position_embedding_type == "learned_absolute":
            x = x + self.position_embeddings(positions)
        if architecture.mup_embedding_mult != 1:
            x = x * architecture.mup_embedding_mult
        return self.embedding_norm(x) if architecture.embedding_norm and not depth else x

    def run(
        self, layers: range, x: Tensor, inputs: BatchInputs, seed: int = 0, so_far: Any = None
    ) -> tuple[Tensor, list[Metric]]:
        # Evaluation is too small a part of a run to repay a graph of its own.
        run = run_compiled_block if torch.is_grad_enabled() else run_block
        metrics: list[Metric] = []
        after_block = self.recipe.after_block if torch.is_grad_enabled() else None
        for layer in layers:
            block = self.blocks[str(layer)]
            if self.store:
                self.store.acquire(block)
            if self._blocks_draw and (self.recipe.runs_in_blocks or inputs.sample_keys is not None):
                self.seed_generator(seed, self._share * self.architecture.num_blocks + layer)
            if self._no_counts is not None:
                inputs = inputs._replace(so_far=(so_far or {}).get(layer, self._no_counts))
            its_inputs = self.inputs_for(layer, inputs)
            with self.recipe.taking_blame():
                x, more = run(block, x, its_inputs, self._layer_keys[layer], after_block)
            if self.store:
                x, *losses = self.store.release(block, x, *(m.value for m in more if m.loss_weight))
                more = [m._replace(value=losses.pop(0)) if m.loss_weight else m for m in more]
            metrics += [each._replace(layer=layer) for each in more]
        return x, metrics

    def inputs_of(self, batch: Microbatch, start: int = 0, cache: Any = None) -> BatchInputs:
        """In generation, the tokens stand at `start` in a sequence whose past is in `cache`."""
        architecture, options = self.architecture, self.options
        keys, token_keys, length = batch.sample_keys, None, len(batch.tokens)
        rotations: Sequence[Tensor | None] = [None]
        if keys is not None and (options.hidden_dropout or self.recipe.runs_in_blocks):
            places = torch.arange(length, dtype=torch.int32, device=keys.device)
            token_keys = fold(keys, self.in_slice(places).unsqueeze(1))
        if architecture.is_rotary:
            length //= self.groups.context.size
            start += self.groups.context.index * length
            rotations = rotary.rotations(architecture, self._frequencies, start, length)
        interleaved = architecture.rotary_interleaved or architecture.multi_latent_attention
        return BatchInputs(
            positions=self.in_slice(batch.positions),
            head_share=self._head_share,
            region=self._region,
            rotations=rotations[0],
            window_rotations=rotations[-1],
            rotary_interleaved=interleaved,
            mask=batch.mask,
            sample_keys=keys,
            token_keys=token_keys,
            hidden_dropout=options.hidden_dropout,
            attention_dropout=options.attention_dropout,
            cache=cache,
            query_gain=architecture.softmax_scale * architecture.kv_channels**0.5 or 1.0,
        )

    def inputs_for(self, layer: int, inputs: BatchInputs) -> BatchInputs:
        """With this layer's window and rotations."""
        if window := self.architecture.window_of(layer):
            inputs = inputs._replace(window=window, rotations=inputs.window_rotations)
        if self.architecture.skips_rotation(layer):
            inputs = inputs._replace(rotations=None)
        return inputs

    @property
    def output_table(self) -> VocabParallelEmbedding:
        return self.word_embeddings if self.tied else self.output_layer

    def activation_shape(self, batch: Microbatch) -> tuple[int, ...]:
        return (*self.in_slice(batch.tokens).shape, self.architecture.hidden_size)

    def in_slice(self, whole: Tensor) -> Tensor:
        """The part of a sequence that this rank holds outside a tensor-parallel region."""
        slices = self.groups.sequence_slices // self.groups.context.size
        return self._in_context(whole).chunk(slices)[self.groups.tensor.index % slices]

    def _in_context(self, whole: Tensor) -> Tensor:
        """The part that it holds inside."""
        return whole.chunk(self.groups.context.size)[self.groups.context.index]

    @property
    def seedings_per_microbatch(self) -> int:
        """The most calls of `seed_generator` in a forward and backward pass."""
        if not self._blocks_draw:
            return 0
        passes = 2 if self.options.recompute_granularity == "full" else 1
        return passes * len(self.blocks)

    @property
    def _blocks_draw(self) -> bool:
        """Attention on a GPU draws its own dropout masks, and a recipe may draw too."""
        on_gpu = self.groups.device.type == "cuda"
        return self.recipe.runs_in_blocks or (on_gpu and self.options.attention_dropout > 0)


def _shifted(x: Tensor, places: int) -> Tensor:
    """[s, b], with what stands so many places later at each position, and zeros at the end."""
    return F.pad(x[places:], (0, 0, 0, min(places, len(x))))


def _seed_torch(device: torch.device, seed: int, offset: int) -> None:
    generator = torch.cuda if device.type == "cuda" else torch.default_generator
    generator.manual_seed(seed + offset)


@lru_cache(maxsize=16)
def meta_model(
    architecture: Architecture, recipe: Recipe, layout: Layout = ONE_RANK, pad_to: int = 1
) -> GPTModel:
    """All stages of one rank, for their names and sizes."""
    options = replace(ModelOptions(), make_vocab_size_divisible_by=pad_to)
    return GPTModel(architecture, options, groups_without_ranks(layout), recipe=recipe)


def _require_own_tensors(layer: nn.Module, number: int) -> None:
    """A layer may lie on any rank, and is made again for its first values."""
    on_meta = torch.empty(0).is_meta
    for name, x in tensors_of(layer).items():
        if x.is_meta != on_meta or (hasattr(x, "spec") and x.spec.name):
            fault = "was made outside its constructor, on a chosen device, or for another layer too"
            raise UserError(f"{name} of layer {number} {fault}; make it anew there, with no device")
        is_real = x.is_floating_point() if isinstance(x, nn.Parameter) else not x.is_complex()
        require(is_real, f"the type of {name}", x.dtype, "real, and for a parameter floating")
    for prefix, module in layer.named_modules():
        for name in (name for name, x in vars(module).items() if isinstance(x, Tensor)):
            raise UserError(
                f"{prefix}{'.' * bool(prefix)}{name} of layer {number} is a bare tensor, which "
                "would get no values; make it an nn.Parameter, or use register_buffer"
            )
