"""How a model is trained: its first weights, dropout, extra losses, recomputation and FP8.

None of this changes the function that given weights compute, which `ModelSpec` describes.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from megatron_lite.config.model import (
    AttentionSpec,
    LatentAttentionSpec,
    LayerSpec,
    MLPSpec,
    MoESpec,
)


@dataclass(frozen=True, kw_only=True)
class Initialisation:
    """The standard deviations of new weights."""

    std: float = 0.02
    embedding_std: float = 0.02
    output_layer_std: float = 0.02
    zeroes_projections: bool = False  # what writes to the residual stream starts at zero
    counts_one_branch: bool = False  # it is scaled by depth as if each layer had one branch


@dataclass(frozen=True, kw_only=True)
class RoutingOptions:
    """How routers are kept balanced, and how many tokens an expert takes. A weight of 0 is off."""

    # The weight of each auxiliary loss, by its label in the log, in the order of the log.
    losses: tuple[tuple[str, float], ...] = ()
    bias_update_rate: float = 0.001  # how far a balancing bias moves in a step
    capacity_factor: float | None = None  # of an even share; past it an expert drops tokens
    drop_policy: str = "probs"  # drop the tokens of least weight, or by "position" the latest
    logits_dtype: str | None = None  # "fp32" or "fp64"; by default the model's
    is_random: bool = False  # noise replaces the logits, so that a benchmark's load is even


# The labels of the routers' losses. The first three balance the experts' loads over a microbatch,
# over each sample, and over the step so far. The z-loss keeps the router's logits small.
MICROBATCH_BALANCE = "load_balancing_loss"
SEQUENCE_BALANCE = "seq_load_balancing_loss"
GLOBAL_BALANCE = "global_load_balancing_loss"
ROUTER_Z_LOSS = "z_loss"


class Segment(NamedTuple):
    """Consecutive layers, and whether only their input is kept for the backward pass."""

    layers: range
    is_recomputed: bool


@dataclass(frozen=True, kw_only=True)
class Recomputation:
    """Which blocks or parts run again in the backward pass, to save their activations' memory."""

    # "uniform" recomputes every block, in segments of `layers`. "block" recomputes only the first
    # `layers` blocks of each pipeline chunk, one at a time.
    method: Literal["uniform", "block"] = "uniform"
    layers: int = 0  # 0 recomputes no whole block
    # Selective recomputation: the parts that are recomputed in every block, by Megatron's names.
    modules: frozenset[str] = frozenset()

    def segments(self, layers: range) -> list[Segment]:
        """A chunk's layers, cut into the segments that are recomputed and those that are not."""
        if not self.layers:
            return [Segment(layers, False)]
        if self.method == "block":
            return [Segment(layers[n : n + 1], n < self.layers) for n in range(len(layers))]
        starts = range(0, len(layers), self.layers)
        return [Segment(layers[n : n + self.layers], True) for n in starts]


def recomputable_modules(layer: LayerSpec) -> set[str]:
    """Megatron's names for the parts of this layer that selective recomputation can cover."""
    names = {"layernorm"}
    if isinstance(layer.mixer, LatentAttentionSpec):
        names.add("mla_up_proj")
    elif layer.mixer is not None and not isinstance(layer.mixer, AttentionSpec):
        names |= {"gdn", "gdn_norm_out"}  # a recurrent mixer
    if isinstance(layer.feed_forward, MLPSpec):
        names.add("mlp")
    if isinstance(layer.feed_forward, MoESpec):
        names |= {"moe", "moe_act"}
        if layer.feed_forward.shared:
            names.add("shared_experts")
    return names


@dataclass(frozen=True, kw_only=True)
class Fp8Options:
    """Which layers multiply in FP8, and how."""

    # The format and the scaling, as text, which a compiled graph can hold. Empty for no FP8.
    mode: str = ""
    skip_first: int = 0  # layers at each end that keep the run's own precision
    skip_last: int = 0
    skips_mtp: bool = False  # the blocks of multi-token prediction keep it too

    def mode_of(self, layer: int, num_layers: int) -> str:
        """The mode of one layer. Those of multi-token prediction go by the last layer."""
        if self.skips_mtp and layer >= num_layers:
            return ""
        layer = min(layer, num_layers - 1)
        if self.skip_first <= layer < num_layers - self.skip_last:
            return self.mode
        return ""


@dataclass(frozen=True, kw_only=True)
class QkClipOptions:
    """QK-Clip, which shrinks the query and key weights of a head whose logits grow too large."""

    threshold: float = 100.0
    alpha: float = 0.5  # the queries' share of the factor, as a power of it


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """All that a model is told besides its spec. The defaults are plain training, no dropout."""

    initialisation: Initialisation = Initialisation()
    hidden_dropout: float = 0.0
    attention_dropout: float = 0.0
    z_loss_weight: float = 0.0  # of the mean squared log-sum-exp of the logits
    mtp_loss_weight: float = 0.1  # of the mean loss of multi-token prediction
    vocab_multiple: int = 128  # each tensor rank's rows of the vocabulary are padded to this
    watches_logits: bool = False  # attention reports each head's largest logit
    qk_clip: QkClipOptions | None = None  # which needs those reports
    routing: RoutingOptions = RoutingOptions()
    recomputation: Recomputation = Recomputation()
    fp8: Fp8Options = Fp8Options()
