"""`LayerConfig`: what each part of a layer is built from, ours and a recipe's alike."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from megatron_lite.config.model import AttentionSpec, LayerSpec, ModelSpec
from megatron_lite.config.model_options import ModelOptions
from megatron_lite.messages import require
from megatron_lite.model.recipe import Recipe
from megatron_lite.parallel.groups import Groups
from megatron_lite.parallel.parameters import Parameter, sharded_parameter
from megatron_lite.parallel.specs import replicated


@dataclass(frozen=True, kw_only=True)
class ArchitectureView:
    """A layer's sizes and the model's, under the names of Megatron's flags."""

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


@dataclass(frozen=True)
class LayerConfig:
    """One layer's place in the model, its spec, and the ranks that share it."""

    number: int  # from 0; the final norm's is the number of blocks
    spec: LayerSpec
    model: ModelSpec
    options: ModelOptions
    groups: Groups
    recipe: Recipe

    @property
    def init_std(self) -> float:
        """The standard deviation of new weights."""
        return self.options.initialisation.std

    @property
    def output_init_std(self) -> float:
        """That of a matrix which writes to the residual stream, scaled by depth as in GPT-2."""
        if self.options.initialisation.zeroes_projections:
            return 0.0
        return self.init_std / math.sqrt(2 * self.model.num_layers)

    @property
    def architecture(self) -> ArchitectureView:
        """The sizes, for a recipe that knows them by their flags."""
        mixer = self.spec.mixer
        softmax_scale = 0.0
        if isinstance(mixer, AttentionSpec) and mixer.softmax_scale:
            softmax_scale = mixer.softmax_scale
        return ArchitectureView(
            num_layers=self.model.num_layers,
            mtp_num_layers=len(self.model.mtp_layers),
            hidden_size=self.model.hidden_size,
            max_position_embeddings=self.model.context_length,
            num_attention_heads=mixer.heads,
            num_query_groups=mixer.query_groups,
            kv_channels=mixer.head_size,
            softmax_scale=softmax_scale,
            ffn_hidden_size=self.spec.dense_mlp.width,
            normalization=self.spec.norm.kind,
            norm_epsilon=self.spec.norm.epsilon,
            norm_placement=self.spec.norm_placement,
            mup_embedding_mult=self.model.embedding_multiplier,
            mup_output_mult=self.model.output_multiplier,
            final_logit_softcapping=self.model.logit_cap or 0.0,
        )

    def make(self, part: str, usual: Callable[["LayerConfig"], nn.Module]) -> nn.Module:
        """Build this layer's "block", "attention", "mlp" or "norm": the recipe's, or `usual`."""
        maker = getattr(self.recipe, part)
        if maker is None:
            return usual(self)
        with self.recipe.taking_blame():
            module = maker(self)
            if module is None:
                return usual(self)
            is_module = isinstance(module, nn.Module)
            require(is_module, f"the recipe's {part}", module, "an nn.Module, or None")
        return module

    def parameter(
        self, *shape: int, mean: float = 0.0, std: float = 0.0, on_heads: bool = False
    ) -> Parameter:
        """A new parameter of which every tensor rank holds a copy, drawn from N(mean, std).

        Say `on_heads` for one that is used between a column and a row layer. Each rank then sees
        only its own heads or features, so the ranks' gradients must be summed. With sequence
        parallelism each sees only its own tokens, and they are summed in any case.
        """
        is_summed = on_heads or self.groups.sequence_parallel
        return sharded_parameter(replicated(shape, summed=is_summed), mean=mean, std=std)
