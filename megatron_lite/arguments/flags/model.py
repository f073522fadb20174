"""The flags of the model's architecture, and their normal form.

`arguments/model_spec.py` translates them for the core.
"""

import math
from dataclasses import dataclass, replace

from megatron_lite import limits
from megatron_lite.arguments.flag import (
    FLOAT32,
    INT32,
    LENGTH,
    REQUIRED,
    WIDTH,
    Flag,
    assign,
    at_most_one,
    check_values,
    defaults_of,
    derive,
    flag,
    on_by_default,
    reset,
    spell,
)
from megatron_lite.arguments.flags.experts import ExpertFlags
from megatron_lite.arguments.flags.hybrid import DENSE_MLP, EXPERTS, LATENT_ATTENTION, HybridFlags
from megatron_lite.arguments.flags.positions import ROTATION, Positions
from megatron_lite.arguments.patterns import is_every_nth, layer_pattern
from megatron_lite.config.model import ACTIVATION_TRAITS, QUICK_GELU_ALPHA
from megatron_lite.messages import UserError, require_divisible

# The flags that each put another activation in place of GELU. Each is a field of `Backbone`.
ACTIVATIONS = tuple(
    name for name in ACTIVATION_TRAITS if name != "gelu" and not name.startswith("exact_")
)

# The fields that must keep their defaults under --multi-latent-attention.
NOT_WITH_MLA = (
    "group_query_attention",
    "rotary_percent",
    "rotary_interleaved",
    "use_rope_scaling",
    "rotary_seq_len_interpolation_factor",
    "no_rope_freq",
    "qk_norm_across_heads",
    "softmax_scale",
    "attention_output_gate",
    "value_embedding_freq",
)

_TUPLE_FIELDS = (
    "moe_layer_freq",
    "no_rope_freq",
    "window_size",
    "window_attn_skip_freq",
    "linear_attention_freq",
    "value_embedding_freq",
)


@dataclass(frozen=True, kw_only=True)
class Backbone:
    """Architecture.

    The transformer's sizes, and its kinds of attention, norm and MLP.
    """

    num_layers: int = flag(
        REQUIRED, "number of transformer layers", at_least=1, at_most=limits.LAYERS
    )
    hidden_size: int = flag(REQUIRED, "width of the residual stream", **WIDTH)
    num_attention_heads: int = flag(REQUIRED, "number of attention's query heads", **WIDTH)
    max_position_embeddings: int = flag(
        0, "longest context of the model, in tokens; by default --seq-length", **INT32
    )
    ffn_hidden_size: int = flag(
        0,
        "width of the MLP; by default 4 x --hidden-size, or about 8/3 x that with --swiglu",
        **LENGTH,
    )
    kv_channels: int = flag(
        0, "size of an attention head; by default --hidden-size / --num-attention-heads", **WIDTH
    )
    group_query_attention: bool = flag(
        False, "grouped-query attention (GQA): groups of query heads share their keys and values"
    )
    num_query_groups: int = flag(
        1, "number of key-value heads, with --group-query-attention", **WIDTH
    )
    qk_layernorm: bool = flag(
        False, "QK norm: normalise each head's queries and keys, or with MLA the latents"
    )
    qk_norm_across_heads: bool = flag(
        False, "QK norm as in OLMo 2: one RMSNorm over all heads' queries, and one over their keys"
    )
    softmax_scale: float = flag(
        0.0, "factor on attention's scores; by default 1 / sqrt(head size)", at_most=10_000
    )
    softmax_type: str = flag(
        "vanilla",
        "attention sinks: add a logit with no value to each softmax, which is 0 with off-by-one, "
        "and is learned for each head with learnable",
        choices=("vanilla", "off-by-one", "learnable"),
    )
    attention_output_gate: bool = flag(
        False, "gated attention: multiply the heads' outputs by a learned sigmoid of the token"
    )
    value_embedding_freq: tuple[str, ...] = flag(
        (),
        "layers whose attention adds a learned vector for each token to its values: N for the Nth, "
        "the 2Nth and so on, or a 0 or 1 for each layer",
    )

    normalization: str = flag(
        "LayerNorm", "kind of all the model's norms", choices=("LayerNorm", "RMSNorm")
    )
    norm_epsilon: float = flag(
        1e-5,
        "epsilon that a LayerNorm adds to the variance, or an RMSNorm to the mean square",
        names=("--norm-epsilon", "--layernorm-epsilon"),
        above=0,
        **FLOAT32,
    )
    apply_layernorm_1p: bool = flag(False, "zero-centred norms: store each norm's scale minus 1")
    norm_placement: str = flag(
        "before",
        "put a norm before attention and the MLP (pre-norm), after them, or both",
        choices=("before", "after", "both"),
    )
    embedding_norm: bool = flag(False, "add a norm after the embeddings")
    bigram_embeddings: int = flag(
        0,
        "rows of a hashed table that adds an embedding of each token with the one before it",
        at_most=2**31,
    )
    induction_embeddings: bool = flag(
        False,
        "add an embedding of the token that followed the last one to four tokens where they "
        "occurred earlier in the sequence",
    )
    scale_embeddings: bool = flag(False, "multiply the word embeddings by sqrt(--hidden-size)")
    mup_embedding_mult: float = flag(
        1.0, "with --use-mup, the factor on the embeddings", above=0, at_most=limits.WIDTH
    )
    mup_output_mult: float = flag(
        1.0,
        "with --use-mup, the factor on the logits; 1 stands for --mup-base-hidden-size / "
        "--hidden-size",
        above=0,
        at_most=limits.WIDTH,
    )
    final_logit_softcapping: float = flag(
        0.0, "soft-cap the logits at this value C, as C x tanh(logit / C)", at_most=10_000
    )

    swiglu: bool = flag(False, "SwiGLU: an MLP gated by SiLU, in place of the GELU MLP")
    geglu: bool = flag(False, "GeGLU: an MLP gated by GELU, in place of the GELU MLP")
    quick_geglu: bool = flag(
        False, "an MLP gated by quick GELU, x sigmoid(1.702 x), in place of the GELU MLP"
    )
    quick_geglu_alpha: float = flag(
        QUICK_GELU_ALPHA, "the A in --quick-geglu's x sigmoid(A x)", above=0, at_most=10_000
    )
    activation_func_clamp_value: float | None = flag(
        None,
        "in a gated MLP, keep the gate below this value C, and the values from -C to C",
        above=0,
        at_most=10_000,
    )
    glu_linear_offset: float = flag(
        0.0,
        "in a gated MLP, add this to the values before the gate multiplies them",
        at_least=-10_000,
        at_most=10_000,
    )
    squared_relu: bool = flag(False, "use squared ReLU in the MLP, in place of GELU")
    tanh_gelu: bool = on_by_default(
        "approximate GELU with tanh", instead="use the exact GELU", names=("--no-bias-gelu-fusion",)
    )
    add_bias_linear: bool = on_by_default(
        "give the linear layers biases",
        instead="as in Megatron, a GELU MLP then uses the exact GELU",
        names=("--disable-bias-linear",),
    )
    use_te_activation_func: bool = flag(
        False,
        "approximate GELU with tanh, in spite of --disable-bias-linear or --no-bias-gelu-fusion",
    )
    add_qkv_bias: bool = flag(
        False, "keep the bias of the QKV projection under --disable-bias-linear"
    )
    attention_biases: str | None = flag(
        None,
        "attention's projections that have a bias, whether or not the MLP has any; by default as "
        "--disable-bias-linear and --add-qkv-bias say",
        choices=("none", "qkv", "all"),
    )
    untie_embeddings_and_output_weights: bool = flag(
        False, "give the output layer its own weights, apart from the word embeddings"
    )
    mtp_num_layers: int = flag(
        0,
        "multi-token prediction (MTP): further blocks, each trained to predict one more token "
        "ahead",
        at_most=64,
    )


@dataclass(frozen=True, kw_only=True)
class Latent:
    """Multi-head latent attention (MLA), as in DeepSeek-V3."""

    multi_latent_attention: bool = flag(
        False, "MLA: compute each token's keys and values from one small latent vector"
    )
    # A model without MLA may give 0 for any of these sizes.
    q_lora_rank: int = flag(
        0, "size of MLA's latent for the queries; by default they have none", at_most=limits.WIDTH
    )
    kv_lora_rank: int = flag(
        32, "size of MLA's latent for the keys and values", at_most=limits.WIDTH
    )
    qk_head_dim: int = flag(
        128, "dimensions of an MLA query or key that RoPE does not rotate", at_most=limits.WIDTH
    )
    qk_pos_emb_head_dim: int = flag(
        64,
        "dimensions of an MLA query or key that RoPE rotates; all heads share those of the key",
        at_most=limits.WIDTH,
    )
    v_head_dim: int = flag(128, "size of an MLA head's values", at_most=limits.WIDTH)


@dataclass(frozen=True, kw_only=True)
class Architecture(HybridFlags, Latent, ExpertFlags, Backbone, Positions):
    """All the flags that say what function the model computes, in a normal form.

    `__post_init__` checks them, fills in derived sizes, gives each variant one spelling, and resets
    what has no effect. So two command lines that describe the same model give equal records.
    """

    vocabulary: int  # without padding; from the tokenizer, or from the weights that are loaded

    def __post_init__(self) -> None:
        for name in _TUPLE_FIELDS:
            assign(self, **{name: tuple(getattr(self, name))})  # JSON gives a list
        check_values(self)
        fault = Flag("", at_least=1, at_most=2**31).fault(self.vocabulary, int)
        if fault:
            raise UserError(f"the vocabulary's size {fault}")

        self._normalise_hybrid()
        self._normalise_mlp()
        self._normalise_gate()
        self._normalise_attention()
        self._normalise_biases()
        self._normalise_positions(self.num_layers, self.multi_latent_attention)
        self._normalise_experts(self.num_layers, self.ffn_hidden_size)
        self._normalise_mla()
        if self.mtp_num_layers and self.position_embedding_type == "learned_absolute":
            raise UserError("--mtp-num-layers needs --position-embedding-type rope or none")
        if self.is_rotary and not self.multi_latent_attention:
            self._require_even_rotation()

    @property
    def activation(self) -> str:
        """The MLP's activation, as a key of `ACTIVATION_TRAITS`."""
        if self.tanh_gelu:
            return self._activation_family
        return f"exact_{self._activation_family}"

    @property
    def is_gated(self) -> bool:
        """Whether the MLP has a gate beside its values, as SwiGLU has."""
        return ACTIVATION_TRAITS[self.activation].is_gated

    @property
    def is_rotary(self) -> bool:
        """Whether the model uses RoPE, in some layers at least."""
        return self.position_embedding_type == "rope" or self.multi_latent_attention

    @property
    def value_size(self) -> int:
        """The size of one attention head's values."""
        if self.multi_latent_attention:
            return self.v_head_dim
        return self.kv_channels

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        """The features of a token's queries, keys and values, each over all heads."""
        queries = self.num_attention_heads * self.kv_channels
        keys = self.num_query_groups * self.kv_channels
        values = self.num_query_groups * self.value_size
        return queries, keys, values

    @property
    def has_dense_mlp(self) -> bool:
        """Whether any layer has an MLP that no experts stand in for."""
        if self.hybrid_layer_pattern:
            return DENSE_MLP in self.pattern_symbols
        return bool(self.moe_layer_freq) or not self.num_experts

    @property
    def qk_norm_globs(self) -> list[str]:
        """Globs on the parameters that Megatron counts as the norms of queries and of keys."""
        if not (self.qk_layernorm and self.has_attention):
            return []
        if not self.multi_latent_attention:
            return ["*.query_norm.*", "*.key_norm.*"]
        if self.q_lora_rank:
            return ["*.query.norm.*"]
        return []

    def has_experts(self, layer: int) -> bool:
        if self.hybrid_layer_pattern:
            return self.pattern_symbols[layer] == EXPERTS
        return super().has_experts(layer)

    def without_experts(self) -> "Architecture":
        """Return the dense model from which upcycling makes this one."""
        return replace(
            self,
            num_experts=0,
            hybrid_layer_pattern=self.hybrid_layer_pattern.replace(EXPERTS, DENSE_MLP),
            mtp_hybrid_override_pattern=self.mtp_hybrid_override_pattern.replace(
                EXPERTS, DENSE_MLP
            ),
        )

    @property
    def qkv_sections(self) -> tuple[int, ...]:
        """The rows of the fused projection: queries, any output gate, keys and values."""
        queries, keys, values = self.qkv_sizes
        if self.attention_output_gate:
            return queries, queries, keys, values
        return queries, keys, values

    @property
    def has_attention_output_bias(self) -> bool:
        if self.attention_biases:
            return self.attention_biases == "all"
        return bool(self.add_bias_linear)

    def rotated_like(self, other: "Architecture") -> "Architecture":
        """Return this model with the other's RoPE base and scaling, which a new run may change."""
        if not (self.is_rotary and other.is_rotary):
            return self
        return replace(self, **{name: getattr(other, name) for name in ROTATION})

    @property
    def _activation_family(self) -> str:
        """The one of `ACTIVATIONS` whose flag is given, or else "gelu"."""
        for name in ACTIVATIONS:
            if getattr(self, name):
                return name
        return "gelu"

    def _normalise_hybrid(self) -> None:
        """Settle which layer has which parts, and the sizes of the recurrent ones."""
        self._normalise_pattern(self.num_layers, self.mtp_num_layers)
        if self.hybrid_layer_pattern:
            has_mla = LATENT_ATTENTION in self.pattern_symbols
            self._check_pattern_parts(self.num_experts > 0, has_mla or self.multi_latent_attention)
            assign(self, multi_latent_attention=has_mla, moe_layer_freq=())
        self._normalise_variant(self.num_layers)
        self._normalise_delta_net(self.norm_epsilon, self.norm_placement)
        self._normalise_mamba(self.hidden_size)

    def _normalise_mlp(self) -> None:
        """Fill in the MLP's width, and settle which form of GELU it has."""
        at_most_one(self, *ACTIVATIONS)
        hidden = self.hidden_size
        if self.swiglu:  # as many parameters as the GELU MLP, rounded down to a multiple of 64
            derive(self, "ffn_hidden_size", 8 * hidden // 3 // 64 * 64)
        else:
            derive(self, "ffn_hidden_size", 4 * hidden)
        if not self.ffn_hidden_size:
            raise UserError(f"--swiglu at --hidden-size {hidden} needs an --ffn-hidden-size")

        # Megatron's tanh GELU is fused with the bias, so a GELU MLP with no bias has the exact one.
        is_unbiased_gelu = self._activation_family == "gelu" and not self.add_bias_linear
        has_exact_form = f"exact_{self._activation_family}" in ACTIVATION_TRAITS
        if self.use_te_activation_func or not has_exact_form:
            reset(self, "tanh_gelu")
        elif is_unbiased_gelu:
            assign(self, tanh_gelu=False)
        if not is_unbiased_gelu:  # `tanh_gelu` alone tells the form
            reset(self, "use_te_activation_func")

    def _normalise_gate(self) -> None:
        """Reset the flags of a gated MLP that this model's activation does not read."""
        if not self.is_gated:
            reset(self, "activation_func_clamp_value", "glu_linear_offset")
        if not self.quick_geglu:
            reset(self, "quick_geglu_alpha")

    def _normalise_biases(self) -> None:
        """Keep our own flags for biases only where Megatron's cannot say the same."""
        if not self.add_bias_linear:
            reset(self, "routed_linear_biases")
        if not self.attention_biases:
            return
        assign(self, add_qkv_bias=self.attention_biases != "none")
        if self.has_attention_output_bias == self.add_bias_linear:
            reset(self, "attention_biases")

    def _normalise_attention(self) -> None:
        """Fill in the head size and the query groups, and the flags that other flags imply."""
        heads = self.num_attention_heads
        if not self.kv_channels and not self.multi_latent_attention:
            require_divisible("--hidden-size", self.hidden_size, "--num-attention-heads", heads)
        derive(self, "kv_channels", self.hidden_size // heads)

        groups = self.num_query_groups if self.group_query_attention else heads
        require_divisible("--num-attention-heads", heads, "--num-query-groups", groups)
        assign(self, num_query_groups=groups, group_query_attention=groups != heads)

        derive(self, "add_qkv_bias", self.add_bias_linear)
        derive(self, "qk_layernorm", self.qk_norm_across_heads)
        if self.qk_norm_across_heads and self.normalization != "RMSNorm":
            raise UserError("--qk-norm-across-heads needs --normalization RMSNorm")

        marks = layer_pattern(
            "--value-embedding-freq", self.value_embedding_freq, self.num_layers, is_every_nth
        )
        assign(self, value_embedding_freq=marks if "1" in marks else ())

        is_default_scale = math.isclose(self.softmax_scale**2 * self.kv_channels, 1, rel_tol=1e-6)
        if is_default_scale and not self.multi_latent_attention:
            reset(self, "softmax_scale")

    def _normalise_mla(self) -> None:
        """Check MLA's sizes and set the head size from them, or reset them if there is no MLA."""
        if not self.multi_latent_attention:
            reset(self, *defaults_of(Latent))
            return
        for name in ("kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim"):
            if not getattr(self, name):
                raise UserError(f"{spell(self, name, 0)} must be at least 1")
        if self.qk_pos_emb_head_dim % 2:
            raise UserError("give an even --qk-pos-emb-head-dim")
        for name in NOT_WITH_MLA:
            value = getattr(self, name)
            if value != getattr(Architecture, name):
                other = spell(self, name, value)
                raise UserError(f"--multi-latent-attention does not go with {other}; remove that")
        assign(self, kv_channels=self.qk_head_dim + self.qk_pos_emb_head_dim, add_qkv_bias=False)

    def _require_even_rotation(self) -> None:
        """Refuse a head of which RoPE would rotate no dimensions, or an odd number of them."""
        rotated = int(self.kv_channels * self.rotary_percent)
        if rotated == 0 or rotated % 2:
            raise UserError(
                f"rotary positions turn pairs of dimensions, but --rotary-percent "
                f"{self.rotary_percent} of a head of {self.kv_channels} is {rotated}; "
                "choose a --rotary-percent or --kv-channels that makes it even"
            )
