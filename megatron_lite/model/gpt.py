"""`GPTModel`: this rank's part of the model that a `ModelSpec` describes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import cast

import msgspec
import torch
from torch import Tensor, nn

from megatron_lite.config.model import LayerSpec, ModelSpec, RopeSpec
from megatron_lite.config.model_options import ModelOptions
from megatron_lite.config.parallel import ONE_F_ONE_B
from megatron_lite.kernels.dropout import fold
from megatron_lite.kernels.fp8.casts import WeightCasts
from megatron_lite.model.context import Metric
from megatron_lite.model.contract import (
    add_adapters,
    declare_use_of_context,
    make_block,
    make_hooks,
    require_own_tensors,
    require_reachable_modules,
    require_room_for_streams,
)
from megatron_lite.model.forward_pass import ForwardPass, RunningTotals
from megatron_lite.model.layer import AFTER_EMBEDDING, LayerConfig
from megatron_lite.model.links import Link, Shape, links_across, message_shape
from megatron_lite.model.microbatch import Microbatch
from megatron_lite.model.moe import Experts
from megatron_lite.model.mtp import MTPLoss, MTPModule
from megatron_lite.model.ngrams import InductionEmbedding
from megatron_lite.model.norm import Norm
from megatron_lite.model.objective import NextTokenLoss, Objective
from megatron_lite.model.recipe import NO_RECIPE, Recipe
from megatron_lite.model.recomputation import mark_recomputed_parts
from megatron_lite.model.rope import frequencies_of
from megatron_lite.model.teacher import Teacher
from megatron_lite.parallel.context import ContextRegion
from megatron_lite.parallel.experts import Dispatcher
from megatron_lite.parallel.groups import Groups, groups_without_ranks
from megatron_lite.parallel.layout import Layout
from megatron_lite.parallel.parameters import Parameter, name_parameters
from megatron_lite.parallel.pipeline.stages import Chunk
from megatron_lite.parallel.sequence import SequenceSlices
from megatron_lite.parallel.tensor.layers import (
    ColumnParallelLinear,
    PositionEmbedding,
    RowParallelLinear,
    VocabParallelEmbedding,
)
from megatron_lite.parallel.zero.store import ParameterStore

NO_LAYERS = (Chunk(range(0), False, False),)  # for a model that only makes layers on demand
ONE_RANK = Layout()


class GPTModel(nn.Module):
    """A decoder-only transformer, or the `chunks` of it that this pipeline stage holds.

    It is built on the meta device, and has no memory until a `ParameterStore` gives it some. Its
    parameters have the same names on every layout.
    """

    def __init__(
        self,
        spec: ModelSpec,
        options: ModelOptions,
        groups: Groups,
        chunks: Sequence[Chunk] = (),
        recipe: Recipe = NO_RECIPE,
        schedule: str = ONE_F_ONE_B,
    ) -> None:
        super().__init__()
        self.spec = spec
        self.options = options
        self.groups = groups
        self.chunks = list(chunks) or [Chunk(range(spec.num_layers))]
        self.recipe = recipe
        self.schedule = schedule  # of the pipeline that the chunks are in

        # Training sets these.
        self.store: ParameterStore | None = None
        self.teacher: Teacher | None = None
        self.fp8_weights: WeightCasts | None = None  # where it pays to keep them for a step
        self.changing_state = ""  # what a recipe's layer changes as it runs, if anything
        # Called before a block that may draw random numbers, with its microbatch's seed and an
        # offset of its own. A CUDA graph replaces it during capture.
        self.seed_generator: Callable[[int, int], None] = partial(_seed_torch, groups.device)

        self.is_loaded = False  # for use outside of any run, with ordinary weights

        self._links_to: dict[int, list[Link]] = {}  # by each layer that `make_layer` has built
        with torch.device("meta"):
            self._build_modules()
        name_parameters(self, groups.sequence_parallel)
        self._build_constants()

        self.objectives: list[Objective] = [NextTokenLoss(options.z_loss_weight)]
        if spec.mtp_layers:
            self.objectives.append(MTPLoss(spec.mtp_depths, options.mtp_loss_weight))

    def forward(
        self,
        batch: Microbatch,
        message: Tensor | None = None,
        chunk: int = 0,
        running_totals: RunningTotals | None = None,
    ) -> tuple[Tensor, list[Metric]]:
        """Run one chunk, and return its output and its metrics.

        The first chunk starts from the tokens, and any other from the `message` of the chunk
        before, which holds its activations. The last gives this rank's term of the loss, and any
        other its message.
        """
        forward = ForwardPass(self, batch, running_totals)
        layers = self.chunks[chunk].layers
        x = forward.begin() if message is None else forward.unpack(message, layers.start)
        if self.teacher and self.runs_teacher:
            teachers_message = forward.teacher_activations
            forward.teacher_activations = self.teacher.run(batch, teachers_message, chunk)
        x = forward.run_blocks(layers, x)
        if not self.chunks[chunk].is_last:
            return forward.pack(x, layers.stop), forward.metrics

        hidden = forward.end(x)
        terms = [objective(hidden, forward) for objective in self.objectives]
        first, *others = [term for term in terms if term is not None]
        return sum(others, first), forward.metrics

    def _build_modules(self) -> None:
        """Make the embeddings, blocks and output layer that this stage holds."""
        spec = self.spec
        initialisation = self.options.initialisation
        is_first = self.chunks[0].is_first
        is_last = self.chunks[-1].is_last

        if is_first or (is_last and spec.embeds_on_last_stage):
            has_twin = spec.embeds_on_last_stage and is_first != is_last  # on the other end
            self.word_embeddings = self._make_table(initialisation.embedding_std, has_twin)
        if is_first and spec.learned_positions:
            self.position_embeddings = PositionEmbedding(
                spec.context_length, spec.hidden_size, self.groups, std=initialisation.embedding_std
            )
        if is_first and spec.embedding_norm:
            layer_spec = msgspec.structs.replace(spec.layers[0], norm=spec.embedding_norm)
            self.embedding_norm = Norm(self._layer_config(0, layer_spec))
        if is_first and spec.bigram_rows:
            self.bigram_embeddings = VocabParallelEmbedding(
                spec.bigram_rows, spec.hidden_size, self.groups, std=0.0, pad_to=1
            )
        if is_first and spec.induction_embeddings:
            self.induction_embeddings = InductionEmbedding(self._layer_config(0, spec.layers[0]))
        if is_first and self.recipe.members_with("after_embedding"):
            self.after_embedding = self.make_layer(AFTER_EMBEDDING)

        numbers = [number for chunk in self.chunks for number in chunk.layers]
        if is_last:
            numbers += range(spec.num_layers, spec.num_blocks)  # the MTP modules
        self.blocks = nn.ModuleDict({str(number): self.make_layer(number) for number in numbers})

        if is_last and self.recipe.members_with("before_output"):
            self.before_output = self.make_layer(self.numbers_by_name["before_output"])
        if is_last:
            self.final_norm = self.make_layer(spec.num_blocks)  # numbered as a further layer
        if spec.reads_output_layer_on_first_stage and (is_first or is_last):
            std = initialisation.output_layer_std or initialisation.std  # 0 has no direction
            self.output_layer = self._make_table(std, on_both_ends=is_first != is_last)
        elif is_last and not spec.tied_embeddings:
            self.output_layer = self._make_table(initialisation.output_layer_std)

    def follow_weights(self) -> None:
        """Catch up with a user who has moved the weights to another device, or replaced a block."""
        vars(self).pop("layers", None)
        device = self.word_embeddings.weight.device
        if device != self.head_shard.device:
            self.groups = replace(self.groups, device=device)
            self._build_constants()

    def _build_constants(self) -> None:
        """Make what each forward pass hands to the blocks, and no step changes."""
        groups = self.groups
        device = groups.device
        self.context_region = ContextRegion(groups.context)
        self.slices = SequenceSlices(groups)
        self.dispatcher = Dispatcher.of(groups, 0)

        self.rope_frequencies: dict[tuple[RopeSpec, int], Tensor] = {}
        for layer in self.spec.blocks:
            if layer.attention is None:
                continue
            rope = layer.attention.rope
            size = layer.attention.rotated_size
            if rope and (rope, size) not in self.rope_frequencies:
                self.rope_frequencies[rope, size] = frequencies_of(rope, size).to(device)

        # As tensors, and not numbers, so that one compiled graph serves all layers and ranks.
        self._head_shard = groups.tensor.index * groups.context.size + groups.context.index
        self.head_shard = torch.tensor(self._head_shard, dtype=torch.int32, device=device)
        numbers = list(self.layers)
        # A dropout key for each layer. `fold` hashes a number into a key.
        keys = fold(torch.tensor(numbers, dtype=torch.int32) + 1, 0).to(device)
        self.layer_keys = {n: key.clone() for n, key in zip(numbers, keys, strict=True)}

        self.initial_totals: RunningTotals = {}
        for number, block in self.layers.items():
            size = max(getattr(module, "running_total_size", 0) for module in block.modules())
            if size:
                self.initial_totals[number] = torch.zeros(size, device=device)

    def _make_table(self, std: float, on_both_ends: bool = False) -> VocabParallelEmbedding:
        return VocabParallelEmbedding(
            self.spec.vocab_size,
            self.spec.hidden_size,
            self.groups,
            std=std,
            pad_to=self.options.vocab_multiple,
            on_both_ends=on_both_ends,
        )

    def make_layer(self, number: int) -> nn.Module:
        """Build a layer on the default device: a block, an MTP module, the final norm or hooks."""
        config = self._layer_config(number, self.layer_spec(number))
        layer: nn.Module
        if number == AFTER_EMBEDDING:
            layer = make_hooks(config, "after_embedding")
        elif number < self.spec.num_layers:
            layer = make_block(config)
        elif number < self.spec.num_blocks:
            layer = MTPModule(config)
        elif number == self.spec.num_blocks:
            layer = config.make("norm", Norm)
        else:
            layer = make_hooks(config, "before_output")
        self._links_to[number] = config.links

        if 0 <= number < self.spec.num_blocks:
            require_room_for_streams(layer, config)
            mark_recomputed_parts(layer, config)
            for module in layer.modules():
                if isinstance(module, ColumnParallelLinear | RowParallelLinear | Experts):
                    module.fp8 = self.options.fp8.mode_of(number, self.spec.num_layers)
            add_adapters(layer, config)  # after FP8's modes, since they are too thin for it
        if self.recipe.changes_model:
            declare_use_of_context(layer)
            require_own_tensors(layer, number)
            require_reachable_modules(layer, number)
        name_parameters(layer, self.groups.sequence_parallel)
        return layer

    def layer_spec(self, number: int) -> LayerSpec:
        """The spec of what `make_layer` builds. Outside the blocks it is the nearest one's."""
        spec = self.spec
        if number < spec.num_layers:
            return spec.layers[max(number, 0)]
        if number < spec.num_blocks:
            return spec.mtp_layers[number - spec.num_layers]
        return msgspec.structs.replace(spec.layers[-1], norm=spec.final_norm)

    def _layer_config(self, number: int, spec: LayerSpec) -> LayerConfig:
        return LayerConfig(number, spec, self.spec, self.options, self.groups, self.recipe)

    @property
    def numbers_by_name(self) -> dict[str, int]:
        """The numbers of the layers that are not blocks, by the names of their modules."""
        return {
            "after_embedding": AFTER_EMBEDDING,
            "final_norm": self.spec.num_blocks,
            "before_output": self.spec.num_blocks + 1,
        }

    @cached_property
    def layers(self) -> dict[int, nn.Module]:
        """This stage's blocks, with any hooks and final norm, in the order of their numbers."""
        layers = {int(number): block for number, block in self.blocks.items()}
        for name, number in self.numbers_by_name.items():
            if hasattr(self, name):
                layers[number] = getattr(self, name)
        return dict(sorted(layers.items()))

    @cached_property
    def links(self) -> list[Link]:
        """The tensors that layers send to later layers, on all stages."""
        if not self.recipe.changes_model:
            return []
        declared = meta_model(self.spec, self.recipe)._links_to
        return [link for links in declared.values() for link in links]

    @property
    def runs_teacher(self) -> bool:
        """Whether a teacher runs beside it, which none does in an evaluation."""
        return self.teacher is not None and self.training

    @property
    def dtype(self) -> torch.dtype:
        """The type of the activations, and of the parameters that are not kept in fp32."""
        parameters = cast(Iterator[Parameter], self.parameters())
        return next(x.dtype for x in parameters if not x.spec.keeps_fp32)

    @property
    def output_table(self) -> VocabParallelEmbedding:
        """The table whose rows turn the last activations into logits."""
        if self.spec.tied_embeddings:
            return self.word_embeddings
        return self.output_layer

    def scale_for_logits(self, hidden: Tensor) -> Tensor:
        """Apply muP's multiplier of the logits, where it is cheaper: before the output layer."""
        if self.spec.output_multiplier == 1:
            return hidden
        return hidden * self.spec.output_multiplier

    def activation_shape(self, batch: Microbatch, layer: int = 0) -> Shape:
        """The shape of a layer's input and output: [s / slices, b, h] or [..., streams, h]."""
        tokens = self.sequence_slice(batch.tokens).shape
        follows_sum_of_streams = self.spec.num_layers <= layer <= self.spec.num_blocks
        if self.recipe.streams == 1 or follows_sum_of_streams:
            return (*tokens, self.spec.hidden_size)
        return (*tokens, self.recipe.streams, self.spec.hidden_size)

    def link_shape(self, batch: Microbatch, link: Link) -> Shape:
        """The shape of this rank's part of a tensor that one layer sends to another."""
        if link.width is None:
            return self.activation_shape(batch)
        if link.on_heads:
            return (*self.context_slice(batch.tokens).shape, link.width // self.groups.tensor.size)
        return (*self.sequence_slice(batch.tokens).shape, link.width)

    def shapes_before(self, batch: Microbatch, layer: int) -> list[Shape]:
        """The shapes of all that reaches a layer from those before.

        They are the residual stream, any links, and any teacher's message.
        """
        linked = [self.link_shape(batch, link) for link in links_across(self.links, layer)]
        if self.teacher and self.runs_teacher:
            linked.append(self.teacher.message_shape(batch, layer))
        return [self.activation_shape(batch), *linked]

    def message_shape(self, batch: Microbatch, layer: int) -> Shape:
        """The shape of what passes between two pipeline stages whose border is before `layer`."""
        return message_shape(self.shapes_before(batch, layer))

    def context_slice(self, sequence: Tensor) -> Tensor:
        """This context rank's part of a sequence: what it holds in a tensor-parallel region."""
        return sequence.chunk(self.groups.context.size)[self.groups.context.index]

    def sequence_slice(self, sequence: Tensor) -> Tensor:
        """The part of a sequence that this rank holds between blocks."""
        own = self.context_slice(sequence)
        if self.groups.sequence_parallel:
            return own.chunk(self.groups.tensor.size)[self.groups.tensor.index]
        return own

    def seed_block(self, layer: int, batch: Microbatch) -> None:
        """Seed torch's generator for a block that may draw, so that a repeat draws the same."""
        may_drop = batch.sample_keys is not None
        if self._blocks_may_draw and (self.recipe.runs_in_blocks or may_drop):
            offset = layer % self.spec.num_blocks  # a hook shares its seed with a block
            self.seed_generator(batch.seed, self._head_shard * self.spec.num_blocks + offset)

    @property
    def seedings_per_microbatch(self) -> int:
        """The most calls of `seed_generator` in one forward and backward pass."""
        if not self._blocks_may_draw:
            return 0
        passes = 2 if self.options.recomputation.layers else 1
        return passes * len(self.layers)

    @property
    def _blocks_may_draw(self) -> bool:
        """Whether blocks may use torch's generator, as a recipe or a GPU's attention does."""
        on_gpu = self.groups.device.type == "cuda"
        return self.recipe.runs_in_blocks or (on_gpu and self.options.attention_dropout > 0)


@lru_cache(maxsize=16)
def meta_model(
    spec: ModelSpec, recipe: Recipe, layout: Layout = ONE_RANK, vocab_multiple: int = 1
) -> GPTModel:
    """One rank's model with all layers and no memory, for the names and sizes of its tensors."""
    options = ModelOptions(vocab_multiple=vocab_multiple)
    return GPTModel(spec, options, groups_without_ranks(layout), recipe=recipe)


def _seed_torch(device: torch.device, seed: int, offset: int) -> None:
    if device.type == "cuda":
        torch.cuda.manual_seed(seed + offset)
    else:
        torch.default_generator.manual_seed(seed + offset)
