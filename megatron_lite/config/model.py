"""`ModelSpec`: what a model computes, as a tuple of layers made of small typed records.

Megatron's flags and Hugging Face's configurations are translated to it, the model is built from
it, and a checkpoint stores it. Two specs are equal when they describe the same function of the
same weights. A new kind of part is a new record here, and a class in `model/` that it builds.

The bounds on the fields are checked when a spec is read from a file.
"""

import math
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

from megatron_lite import limits

Size = Annotated[int, Meta(ge=1, le=limits.LENGTH)]
Count = Annotated[int, Meta(ge=1, le=2**31)]
Positive = Annotated[float, Meta(gt=0)]
Factor = Annotated[float, Meta(ge=1)]
LONGEST_CONVOLUTION = 64  # in tokens
ConvolutionSize = Annotated[int, Meta(ge=1, le=LONGEST_CONVOLUTION)]
# Attention sinks: one more logit in each softmax, which is 0, or is learned for each head.
Sinks = Literal["off-by-one", "learnable"]

QUICK_GELU_ALPHA = 1.702  # x * sigmoid(this * x) is close to GELU


class Activation(NamedTuple):
    """What must be known of an activation besides its function, which `model/mlp.py` has."""

    is_gated: bool  # whether it takes a gate and values, side by side
    degree: int  # for large inputs its output grows as this power of them


# A name with "exact_" before it is the same activation with GELU by erf, and not by tanh. Each
# other name but "gelu" is also a flag, which `arguments/flags/model.py` declares.
ACTIVATION_TRAITS = {
    "gelu": Activation(is_gated=False, degree=1),
    "exact_gelu": Activation(is_gated=False, degree=1),
    "swiglu": Activation(is_gated=True, degree=2),
    "geglu": Activation(is_gated=True, degree=2),
    "exact_geglu": Activation(is_gated=True, degree=2),
    "quick_geglu": Activation(is_gated=True, degree=2),
    "squared_relu": Activation(is_gated=False, degree=2),
}


class Record(Struct, frozen=True, forbid_unknown_fields=True):
    """A frozen part of a spec, which can be hashed, compared and stored as JSON."""


class NormSpec(Record, frozen=True, kw_only=True):
    """A LayerNorm or an RMSNorm."""

    kind: Literal["LayerNorm", "RMSNorm"]
    epsilon: Positive = 1e-5
    zero_centered: bool = False  # the stored weight is the scale minus 1


class YarnSpec(Record, frozen=True, kw_only=True):
    """YaRN's scaling of RoPE, which stretches long wavelengths and keeps short ones."""

    factor: Factor
    original_context: Count = 4096
    beta_fast: Positive = 32.0  # a wave with more turns than this in that context is kept
    beta_slow: Positive = 1.0  # one with fewer is stretched in full
    rounds_ramp: bool = True  # the ramp between those two begins and ends on whole dimensions
    mscale: float = 1.0  # rotated dimensions grow by the gain of this...
    mscale_all_dim: float = 0.0  # ...over the gain of this


class RopeSpec(Record, frozen=True, kw_only=True):
    """Rotary position embeddings (RoPE), with any scaling to a longer context."""

    base: Positive = 10_000.0
    fraction: Annotated[float, Meta(gt=0, le=1)] = 1.0  # of a head's dimensions that are rotated
    interleaved: bool = False  # rotate neighbouring dimensions, and not i with i + d/2
    linear_factor: Factor = 1.0  # position interpolation, which stretches every wavelength
    llama3_factor: Factor | None = None  # Llama 3's rule, which stretches the long ones
    yarn: YarnSpec | None = None


class AttentionSpec(Record, frozen=True, kw_only=True, tag="attention"):
    """Causal self-attention. With fewer query groups than heads it is grouped-query (GQA)."""

    heads: Size
    query_groups: Size  # heads of keys and values
    head_size: Size
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Literal["per_head", "across_heads"] | None = None
    softmax_scale: Positive | None = None  # by default 1 / sqrt(head_size)
    sinks: Sinks | None = None
    output_gate: bool = False  # multiply the heads' outputs by a sigmoid of the token
    value_embeddings: bool = False  # add a learned vector for each token to its values
    rope: RopeSpec | None = None
    window: Count | None = None  # the tokens that one sees, with itself; by default all

    @property
    def rotated_size(self) -> int:
        """How many of a head's dimensions RoPE rotates."""
        if self.rope is None:
            return 0
        return int(self.head_size * self.rope.fraction)


class LatentAttentionSpec(Record, frozen=True, kw_only=True, tag="latent_attention"):
    """Multi-head latent attention (MLA): keys and values come from one small latent a token."""

    heads: Size
    query_rank: Size | None = None  # the size of the queries' own latent, if they have one
    kv_rank: Size  # the size of the latent of keys and values
    unrotated_size: Size  # dimensions of a query or key that RoPE leaves alone
    rotated_size: Size  # those that it rotates; all heads share these of the key
    value_size: Size
    norms_latents: bool = False
    sinks: Sinks | None = None
    output_bias: bool = False
    rope: RopeSpec
    window: Count | None = None
    # Scores are multiplied by the square of YaRN's gain for these two.
    context_factor: Factor = 1.0
    mscale_all_dim: float = 0.0

    @property
    def head_size(self) -> int:
        """The size of a query or a key."""
        return self.unrotated_size + self.rotated_size

    @property
    def query_groups(self) -> int:
        """Every head has keys and values of its own."""
        return self.heads


class GatedDeltaNetSpec(Record, frozen=True, kw_only=True, tag="gated_delta_net"):
    """Gated DeltaNet: linear attention with a state of [key size, value size] for each head."""

    heads: Size  # of values
    key_heads: Size  # of queries and keys, each shared by neighbouring heads of values
    key_size: Size
    value_size: Size
    convolution_size: ConvolutionSize = 4
    negative_eigenvalues: bool = False  # beta reaches 2, and not only 1
    output_norm: NormSpec  # over each head's output

    @property
    def scanned_features(self) -> int:
        """A token's features in the recurrence: queries, keys, values, decays, betas, outputs."""
        return 2 * self.key_heads * self.key_size + 2 * self.heads * (self.value_size + 1)


class Mamba2Spec(Record, frozen=True, kw_only=True, tag="mamba2"):
    """Mamba-2: a state space model with a state of [state size, head size] for each head."""

    heads: Size
    groups: Size  # of neighbouring heads, which share B, C and the output's norm
    head_size: Size
    state_size: Size
    convolution_size: ConvolutionSize = 4
    convolution_bias: bool = True
    bias: bool = False  # of the input and output projections
    norm_epsilon: Positive = 1e-5
    min_time_step: Annotated[float, Meta(ge=0)] = 0.0
    max_time_step: Positive | None = None

    @property
    def scanned_features(self) -> int:
        """A token's features in the recurrence: B, C, x, decays and outputs."""
        return 2 * self.groups * self.state_size + self.heads * (2 * self.head_size + 1)


class MLPSpec(Record, frozen=True, kw_only=True, tag="mlp"):
    """A dense MLP: a projection up to `width`, an activation, and a projection down."""

    width: Count
    activation: str  # a key of `ACTIVATION_TRAITS`
    bias: bool = False
    # A gated activation is f(min(gate, clamp)) * (values, within the clamp of 0, + offset).
    clamp: Positive | None = None
    offset: float = 0.0
    quick_gelu_alpha: Positive = QUICK_GELU_ALPHA

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATION_TRAITS:
            raise ValueError(f"there is no activation {self.activation:.40}")

    @property
    def is_gated(self) -> bool:
        return ACTIVATION_TRAITS[self.activation].is_gated


class RouterSpec(Record, frozen=True, kw_only=True):
    """How a router scores the experts, and which of them it chooses for a token."""

    top_k: Size
    score: Literal["softmax", "sigmoid"] = "softmax"
    pre_softmax: bool = False  # take the softmax over all experts, and not over the chosen
    normalises: bool = True  # divide the chosen sigmoids by their sum, if there are several
    weight_scale: Positive = 1.0  # multiplies the chosen experts' weights
    groups: Size | None = None  # of neighbouring experts, for group-limited routing
    group_top_k: Size | None = None  # a token chooses within this many of them
    group_score_top_k: Size | None = None  # a group scores by its best; or top_k // group_top_k
    has_balancing_bias: bool = False  # a bias that steers only the choice, as in DeepSeek-V3


class MoESpec(Record, frozen=True, kw_only=True, tag="moe"):
    """A mixture of experts (MoE), with a shared expert beside the routed ones or without."""

    experts: Annotated[int, Meta(ge=1, le=limits.EXPERTS)]
    expert: MLPSpec
    router: RouterSpec
    shared: MLPSpec | None = None
    shared_gate: bool = False  # weigh the shared expert by a sigmoid of the token
    latent_size: Size | None = None  # the routed experts work in a projection to this width
    latent_bias: bool = False  # of the projections down to that width and up again
    dense: MLPSpec  # the MLP that the experts stand in for, which upcycling cuts into them


AnyAttentionSpec = AttentionSpec | LatentAttentionSpec
RecurrentSpec = GatedDeltaNetSpec | Mamba2Spec
MixerSpec = AnyAttentionSpec | RecurrentSpec
FeedForwardSpec = MLPSpec | MoESpec


class LayerSpec(Record, frozen=True, kw_only=True):
    """One layer: its token mixer, its feed-forward part, and their norms. It may lack one part."""

    mixer: MixerSpec | None
    feed_forward: FeedForwardSpec | None
    norm: NormSpec
    norm_placement: Literal["before", "after", "both"] = "before"  # around each of the two parts

    @property
    def attention(self) -> AnyAttentionSpec | None:
        """The layer's token mixer, if that is attention."""
        if isinstance(self.mixer, AnyAttentionSpec):
            return self.mixer
        return None

    @property
    def window(self) -> int:
        """The size of attention's sliding window, or 0 if the layer has none."""
        if self.attention is None:
            return 0
        return self.attention.window or 0

    @property
    def branches(self) -> int:
        """How many parts add to the residual stream."""
        return sum(part is not None for part in (self.mixer, self.feed_forward))

    @property
    def dense_mlp(self) -> MLPSpec | None:
        """The layer's MLP, or the one that its experts stand in for."""
        if isinstance(self.feed_forward, MoESpec):
            return self.feed_forward.dense
        return self.feed_forward


class ModelSpec(Record, frozen=True, kw_only=True, cache_hash=True):
    """A decoder-only transformer: embeddings, layers, a final norm and an output layer."""

    vocab_size: Count  # without padding
    hidden_size: Size
    context_length: Count
    learned_positions: bool = False  # a table of absolute positions, as in GPT-2
    scale_embeddings: bool = False  # multiply word embeddings by sqrt(hidden_size)
    embedding_multiplier: Positive = 1.0  # muP's
    embedding_norm: NormSpec | None = None
    bigram_rows: Count | None = None  # of a hashed table of each token with the one before it
    induction_embeddings: bool = False  # add what followed the last tokens earlier in the text
    layers: Annotated[tuple[LayerSpec, ...], Meta(min_length=1, max_length=limits.LAYERS)]
    mtp_layers: tuple[LayerSpec, ...] = ()  # those of multi-token prediction (MTP), depth by depth
    layers_per_mtp_depth: Size = 1
    final_norm: NormSpec
    tied_embeddings: bool = False  # the output layer is the table of word embeddings
    output_multiplier: Positive = 1.0  # muP's
    logit_cap: Positive | None = None  # C: logits become C * tanh(logit / C)

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def blocks(self) -> tuple[LayerSpec, ...]:
        """The layers, and after them those of multi-token prediction."""
        return self.layers + self.mtp_layers

    @property
    def num_blocks(self) -> int:
        return len(self.layers) + len(self.mtp_layers)

    @property
    def mtp_depths(self) -> list[range]:
        """For each depth of multi-token prediction, the numbers of its blocks."""
        size = self.layers_per_mtp_depth
        return [range(n, n + size) for n in range(self.num_layers, self.num_blocks, size)]

    @property
    def attention(self) -> AnyAttentionSpec | None:
        """The attention of the first block that has any."""
        return next((layer.attention for layer in self.blocks if layer.attention), None)

    @property
    def dense_mlp(self) -> MLPSpec | None:
        """The MLP of the first block that has one, or has experts that stand in for one."""
        return next((layer.dense_mlp for layer in self.blocks if layer.dense_mlp), None)

    @property
    def moe(self) -> MoESpec | None:
        """The mixture of the first layer that has experts, if any has."""
        for layer in self.layers:
            if isinstance(layer.feed_forward, MoESpec):
                return layer.feed_forward
        return None

    @property
    def embeds_on_last_stage(self) -> bool:
        """Whether the last stage of a pipeline needs the word embeddings too."""
        return self.tied_embeddings or bool(self.mtp_layers)

    @property
    def reads_output_layer_on_first_stage(self) -> bool:
        """Whether the first stage of a pipeline needs an untied output layer too."""
        return self.induction_embeddings and not self.tied_embeddings


def yarn_gain(factor: float, mscale: float) -> float:
    """YaRN's gain on queries and keys, for a context that is `factor` times as long."""
    return 1 + 0.1 * mscale * math.log(factor)
