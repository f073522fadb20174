"""`LayerConfig`: what each part of a layer is built from, ours and a recipe's alike."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from torch import nn

from megatron_lite.config.model import AttentionSpec, LayerSpec, ModelSpec
from megatron_lite.config.model_options import ModelOptions
from megatron_lite.messages import UserError, require, require_counts, require_divisible
from megatron_lite.model.links import Link, Origin
from megatron_lite.model.recipe import Recipe
from megatron_lite.parallel.groups import Groups
from megatron_lite.parallel.parameters import Initialiser, Parameter, sharded_parameter
from megatron_lite.parallel.specs import ParameterSpec, replicated, split_rows
from megatron_lite.parallel.tensor.layers import (
    ColumnParallelLinear,
    Linear,
    LinearLayer,
    RowParallelLinear,
)

AFTER_EMBEDDING = -1  # the number of a recipe's hook before the first block


@dataclass(frozen=True, kw_only=True)
class ArchitectureView:
    """A layer's sizes and the model's, under the names of Megatron's flags.

    A layer without attention or an MLP has the sizes of the model's first, or 0 if there is none.
    """

    num_layers: int
    mtp_num_layers: int
    hidden_size: int
    max_position_embeddings: int
    num_attention_heads: int
    num_query_groups: int
    kv_channels: int
    softmax_scale: float  # 0 for the usual one
    ffn_hidden_size: int
    normalization: str
    norm_epsilon: float
    norm_placement: str
    mup_embedding_mult: float
    mup_output_mult: float
    final_logit_softcapping: float  # 0 for no cap


@dataclass(frozen=True, eq=False)
class LayerConfig:
    """One layer's place in the model, its spec, and the ranks that share it."""

    number: int  # from 0; after the blocks come the final norm and the hook `before_output`
    spec: LayerSpec
    model: ModelSpec
    options: ModelOptions
    groups: Groups
    recipe: Recipe
    links: list[Link] = field(default_factory=list)  # that its parts have declared by `receive`
    # Of combined recipes: which are now making which part, and the parts that the last asked for.
    _making: tuple[tuple[Recipe, str], ...] = ()
    _asked_for: set[str] = field(default_factory=set)

    @property
    def init_std(self) -> float:
        """The standard deviation of new weights."""
        return self.options.initialisation.std

    @property
    def output_init_std(self) -> float:
        """That of a matrix which writes to the residual stream, scaled by depth as in GPT-2."""
        initialisation = self.options.initialisation
        if initialisation.zeroes_projections:
            return 0.0
        branches = 1 if initialisation.counts_one_branch else self.spec.branches
        return self.init_std / math.sqrt(branches * self.model.num_layers)

    @property
    def architecture(self) -> ArchitectureView:
        """The sizes, for a recipe that knows them by their flags."""
        mixer = self.spec.attention or self.model.attention
        mlp = self.spec.dense_mlp or self.model.dense_mlp
        softmax_scale = 0.0
        if isinstance(mixer, AttentionSpec) and mixer.softmax_scale:
            softmax_scale = mixer.softmax_scale
        return ArchitectureView(
            num_layers=self.model.num_layers,
            mtp_num_layers=len(self.model.mtp_depths),
            hidden_size=self.model.hidden_size,
            max_position_embeddings=self.model.context_length,
            num_attention_heads=mixer.heads if mixer else 0,
            num_query_groups=mixer.query_groups if mixer else 0,
            kv_channels=mixer.head_size if mixer else 0,
            softmax_scale=softmax_scale,
            ffn_hidden_size=mlp.width if mlp else 0,
            normalization=self.spec.norm.kind,
            norm_epsilon=self.spec.norm.epsilon,
            norm_placement=self.spec.norm_placement,
            mup_embedding_mult=self.model.embedding_multiplier,
            mup_output_mult=self.model.output_multiplier,
            final_logit_softcapping=self.model.logit_cap or 0.0,
        )

    def make(self, part: str, usual: Callable[["LayerConfig"], nn.Module]) -> nn.Module:
        """Build this layer's "block", "attention", "mlp" or "norm": the recipe's, or `usual`.

        A recipe that asks for the very part that it is making gets an earlier recipe's, to wrap.
        """
        self._asked_for.add(part)
        module = self._make_by_recipes(part)
        if module is None:
            return usual(self)
        return module

    def make_hooks(self, hook: str) -> list[nn.Module]:
        """Build the module that each recipe has for "after_embedding" or "before_output"."""
        modules = [self._make_by(recipe, hook) for recipe in self.recipe.members_with(hook)]
        return [module for module in modules if module is not None]

    def parameter(
        self,
        *shape: int | Sequence[int],
        mean: float = 0.0,
        std: float = 0.0,
        init: Initialiser | None = None,
        on_heads: bool = False,
        split: bool = False,
        fp32: bool = False,
    ) -> Parameter:
        """A new parameter, drawn from N(mean, std) or filled by `init`. Each tensor rank has it.

        Say `on_heads` for one that is used between a column and a row layer. Each rank then sees
        only its own heads or features, so the ranks' gradients must be summed. With sequence
        parallelism each sees only its own tokens, and they are summed in any case.

        With `split`, a rank has only the rows of its own heads. The first size is then given as a
        column-parallel layer's outputs are. With `fp32`, it does not take the run's 16-bit type.
        """
        if split:
            spec = self._split_by_heads(*shape)
        else:
            is_summed = on_heads or self.groups.sequence_parallel
            spec = replicated(_sizes(shape), summed=is_summed)
        return sharded_parameter(replace(spec, keeps_fp32=fp32), mean=mean, std=std, init=init)

    def factors(
        self, linear: LinearLayer, rank: int, *, std: float
    ) -> tuple[LinearLayer, LinearLayer]:
        """Two layers with no biases, down to `rank` features and up, that are split as `linear` is.

        One after the other, they take that layer's input and give a tensor like its output. The
        first is drawn from N(0, std), and the second starts at zero.
        """
        require(isinstance(linear, LinearLayer), "linear", linear, "one of our linear layers")
        require_counts(rank=rank)
        groups = self.groups
        down: LinearLayer
        if isinstance(linear, RowParallelLinear):
            down = RowParallelLinear(linear.inputs, rank, groups, bias=False, std=std)
        else:
            down = Linear(linear.inputs, rank, groups, std=std)
        if isinstance(linear, ColumnParallelLinear):
            sections = linear.weight.spec.sections
            return down, ColumnParallelLinear(rank, sections, groups, bias=False, std=0.0)
        return down, Linear(rank, linear.outputs, groups, std=0.0)

    def receive(
        self, name: str, source: int, *, width: int | None = None, on_heads: bool = False
    ) -> None:
        """Declare that this layer reads the tensor that the layer `source` sends under `name`.

        The tensor has the residual stream's shape, or else `width` features for each token. With
        `on_heads` it lies as the output of a column-parallel layer of that width does.
        """
        require(isinstance(name, str), "the name of a received tensor", name, "a text")
        last = min(self.number, self.model.num_layers) - 1
        is_earlier = type(source) is int and AFTER_EMBEDDING <= source <= last
        require(is_earlier, f"the source of {name}", source, f"an earlier layer, from -1 to {last}")
        if any(link.origin.name == name for link in self.links):
            raise UserError(f"layer {self.number} receives {name} twice; give each tensor a name")
        if on_heads and width is None:
            width = self.model.hidden_size
        if width is not None:
            self._require_size("width", width, is_split=on_heads)
        self.links.append(Link(Origin(source, name), self.number, width, on_heads))

    def _make_by_recipes(self, part: str) -> nn.Module | None:
        """Build a part by the last recipe that has one for this layer, if any has."""
        waiting = [x for x in self.recipe.members_with(part) if (x, part) not in self._making]
        if not waiting:
            return None
        recipe = waiting[-1]
        within = replace(self, _making=(*self._making, (recipe, part)), _asked_for=set())
        module = within._make_by(recipe, part)
        if module is None:
            return within._make_by_recipes(part)
        if part not in within._asked_for and within._make_by_recipes(part) is not None:
            raise UserError(
                f"the recipe {recipe.title} replaces the {part} that an earlier recipe makes for "
                f'layer {self.number}; put last the one that wraps layer.make("{part}", ...)'
            )
        return module

    def _make_by(self, recipe: Recipe, part: str) -> nn.Module | None:
        with recipe.taking_blame():
            module = getattr(recipe, part)(self)
            is_usable = isinstance(module, nn.Module | None)
            require(is_usable, f"the recipe's {part}", module, "an nn.Module, or None")
        return module

    def _split_by_heads(self, rows: int | Sequence[int] = 0, *rest: object) -> ParameterSpec:
        sections = _sizes(rows if isinstance(rows, Sequence) else [rows])
        for size in sections:
            self._require_size("a split parameter's rows", size, is_split=True)
        return split_rows(sections, _sizes(rest), self.groups.tensor_rank, self.groups.tensor_size)

    def _require_size(self, name: str, size: int, *, is_split: bool) -> None:
        require_counts(**{name: size})
        if is_split:
            require_divisible(name, size, "tensor_model_parallel_size", self.groups.tensor_size)


def _sizes(shape: Sequence[object]) -> tuple[int, ...]:
    """Check that a shape which a recipe gave is one of whole numbers."""
    sizes = tuple(size for size in shape if isinstance(size, int))
    require(len(sizes) == len(shape), "a parameter's shape", shape, "whole numbers")
    return sizes
