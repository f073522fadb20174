"""The flags of muP, under which the learning rate tuned on a narrow model serves a wide one.

This is Megatron's form of the maximal update parametrisation: Yang et al., "Tensor Programs V"
(2022), https://arxiv.org/abs/2203.03466
"""

from dataclasses import dataclass, replace

from megatron_lite import limits
from megatron_lite.arguments.flag import WIDTH, flag
from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.flags.model_options import ModelOptionFlags
from megatron_lite.messages import UserError

# muP's fields in `Architecture`, where they are because they change what the model computes.
MULTIPLIERS = ("mup_embedding_mult", "mup_output_mult")


@dataclass(frozen=True, kw_only=True)
class Mup:
    """Maximal update parametrisation (muP).

    Let m be the hidden size over the base model's. Matrices start at 1 / sqrt(m) of their usual
    size, Adam's learning rate and epsilon for them are divided by m, and so are the logits.
    """

    use_mup: bool = flag(
        False,
        "muP: scale the initial weights, learning rates, attention scores and logits with the "
        "model's width",
    )
    mup_base_hidden_size: int = flag(
        0,
        "hidden size of the base model on which muP's hyperparameters were tuned; by default "
        "--hidden-size",
        **WIDTH,
    )
    mup_base_head_dim: float = flag(
        1.0,
        "under muP, attention scores are multiplied by the square root of this",
        at_least=1e-6,
        at_most=limits.WIDTH,
    )
    mup_attn_scale_power: float = flag(
        1.0, "under muP, attention scores are divided by the head size to this power", at_most=2
    )

    def width(self, model: Architecture) -> float:
        """Return muP's width multiplier m: the hidden size over the base's, or 1 without muP."""
        if self.use_mup and self.mup_base_hidden_size:
            return model.hidden_size / self.mup_base_hidden_size
        return 1.0

    def scale(
        self, model: Architecture, options: ModelOptionFlags
    ) -> tuple[Architecture, ModelOptionFlags]:
        """Return the model's flags with muP's scales of attention, logits and initial weights."""
        if not self.use_mup:
            return model, options
        if model.multi_latent_attention:
            raise UserError("--use-mup does not go with --multi-latent-attention; remove one")
        if model.has_delta_net or model.has_mamba:
            raise UserError(
                "--use-mup has no rules for the convolutions and decays of Gated DeltaNet and "
                "Mamba-2; remove it"
            )
        return self._scale_model(model), _scale_initialisation(options, self.width(model))

    def _scale_model(self, model: Architecture) -> Architecture:
        """Set the scales of attention scores and of logits, unless their own flags have."""
        softmax_scale = model.softmax_scale
        if not softmax_scale:
            head_factor = model.kv_channels**self.mup_attn_scale_power
            softmax_scale = self.mup_base_head_dim**0.5 / head_factor
        output_multiplier = model.mup_output_mult
        if output_multiplier == 1:
            output_multiplier = 1 / self.width(model)
        return replace(model, softmax_scale=softmax_scale, mup_output_mult=output_multiplier)


def _scale_initialisation(options: ModelOptionFlags, width: float) -> ModelOptionFlags:
    """Shrink the blocks' initial weights. The embeddings and the output layer keep their size."""
    embedding_std = options.embedding_init_method_std
    if embedding_std is None:
        embedding_std = options.init_method_std
    return replace(
        options,
        init_method_std=options.init_method_std / width**0.5,
        embedding_init_method_std=embedding_std,
        output_layer_std=embedding_std,
    )
