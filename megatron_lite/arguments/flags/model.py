"""What the model is, and how it is initialised, regularised and recomputed."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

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
    reset,
    spell,
)
from megatron_lite.arguments.flags.experts import ExpertFlags, Routing
from megatron_lite.arguments.flags.fp8 import Fp8Config
from megatron_lite.arguments.flags.positions import ROTATION, Positions
from megatron_lite.messages import UserError, require_divisible

NOT_WITH_LATENT = (
    "group_query_attention", "rotary_percent", "rotary_interleaved", "use_rope_scaling",
    "rotary_seq_len_interpolation_factor", "no_rope_freq", "qk_norm_across_heads", "softmax_scale",
)  # fmt: skip
ONE_RECIPE = "give one file, whose Recipe(...) has all the parts"
ACTIVATIONS = ("swiglu", "geglu", "quick_geglu", "squared_relu")  # in place of GELU


@dataclass(frozen=True, kw_only=True)
class Backbone:
    """Architecture."""

    num_layers: int = flag(REQUIRED, "transformer blocks", at_least=1, at_most=limits.LAYERS)
    hidden_size: int = flag(REQUIRED, "width of the residual stream", **WIDTH)
    num_attention_heads: int = flag(REQUIRED, "query heads", **WIDTH)
    max_position_embeddings: int = flag(0, "longest context; by default --seq-length", **INT32)
    ffn_hidden_size: int = flag(
        0, "width of the MLP; by default 4 x hidden, or 8/3 x hidden with --swiglu", **LENGTH
    )
    kv_channels: int = flag(0, "size of a head; by default hidden / heads", **WIDTH)
    group_query_attention: bool = flag(False, "share keys and values among groups of heads")
    num_query_groups: int = flag(1, "key-value heads, with --group-query-attention", **WIDTH)
    qk_layernorm: bool = flag(False, "normalise each head's queries and keys")
    qk_norm_across_heads: bool = flag(False, "the same over all heads at once, as OLMo 2 does")
    softmax_scale: float = flag(
        0.0, "multiplies attention's scores; by default 1 / sqrt(head)", at_most=10_000
    )

    normalization: str = flag("LayerNorm", "kind of norm", choices=("LayerNorm", "RMSNorm"))
    norm_epsilon: float = flag(
        1e-5,
        "added to the variance",
        names=("--norm-epsilon", "--layernorm-epsilon"),
        above=0,
        **FLOAT32,
    )
    apply_layernorm_1p: bool = flag(False, "store each norm's gain minus 1")
    norm_placement: str = flag(
        "before", "where attention and the MLP have norms", choices=("before", "after", "both")
    )
    embedding_norm: bool = flag(False, "a norm after the embedding")
    scale_embeddings: bool = flag(False, "multiply word embeddings by sqrt(hidden)")
    mup_embedding_mult: float = flag(
        1.0, "with --use-mup, multiplies the embeddings", above=0, at_most=limits.WIDTH
    )
    mup_output_mult: float = flag(
        1.0, "and the logits, in place of 1 / m", above=0, at_most=limits.WIDTH
    )
    final_logit_softcapping: float = flag(
        0.0, "C: logits become C x tanh(logit / C)", at_most=10_000
    )

    swiglu: bool = flag(False, "a gated SiLU MLP in place of GELU")
    geglu: bool = flag(False, "a gated GELU MLP")
    quick_geglu: bool = flag(False, "the same, with x sigmoid(1.702 x) for GELU")
    squared_relu: bool = flag(False, "ReLU, squared, in place of GELU")
    tanh_gelu: bool = flag(
        True, "the exact GELU in place of the tanh form", names=("--no-bias-gelu-fusion",)
    )
    add_bias_linear: bool = flag(
        True, "no biases in linear layers, and the exact GELU", names=("--disable-bias-linear",)
    )
    use_te_activation_func: bool = flag(False, "the tanh GELU, in spite of those two")
    add_qkv_bias: bool = flag(False, "keep the QKV bias under --disable-bias-linear")
    untie_embeddings_and_output_weights: bool = flag(False, "give the output its own weights")
    mtp_num_layers: int = flag(
        0, "further blocks, each trained to see one more token ahead", at_most=64
    )


def _size(default: int, help: str) -> Any:
    """It may be 0 where there is no latent attention."""
    return flag(default, help, at_most=limits.WIDTH)


@dataclass(frozen=True, kw_only=True)
class Latent:
    """Latent attention, as DeepSeek-V3 has it."""

    multi_latent_attention: bool = flag(False, "make keys and values from one small latent")
    q_lora_rank: int = _size(0, "size of a latent for the queries; by default they have none")
    kv_lora_rank: int = _size(32, "size of the latent of keys and values")
    qk_head_dim: int = _size(128, "dimensions of a query or key that are not rotated")
    qk_pos_emb_head_dim: int = _size(64, "those that are; all heads share these of the key")
    v_head_dim: int = _size(128, "size of a value")


@dataclass(frozen=True, kw_only=True)
class Architecture(Latent, ExpertFlags, Backbone, Positions):
    """Two of these are equal exactly when they describe the same function of the same weights.

    So `__post_init__` normalises the flags: it fills in derived sizes, gives each variant one
    spelling, and resets what has no effect.
    """

    vocabulary: int  # unpadded; from the tokenizer, or from the weights that are loaded

    def __post_init__(self) -> None:
        for name in ("moe_layer_freq", "no_rope_freq", "window_size", "window_attn_skip_freq"):
            assign(self, **{name: tuple(getattr(self, name))})  # JSON gives a list
        check_values(self)
        if fault := Flag("", at_least=1, at_most=2**31).fault(self.vocabulary, int):
            raise UserError(f"the vocabulary's size {fault}")
        self._normalise_mlp()
        self._normalise_attention()
        self._normalise_positions(self.num_layers, self.multi_latent_attention)
        self._normalise_experts(self.num_layers, self.ffn_hidden_size)
        self._normalise_latent()
        if self.mtp_num_layers and self.position_embedding_type == "learned_absolute":
            raise UserError("--mtp-num-layers needs --position-embedding-type rope or none")
        if self.is_rotary and (not self.rotary_size or self.rotary_size % 2):
            raise UserError(
                f"rotary positions turn pairs of dimensions, but --rotary-percent "
                f"{self.rotary_percent} of a head of {self.kv_channels} is {self.rotary_size}; "
                "choose a --rotary-percent or --kv-channels that makes it even"
            )

    def _normalise_mlp(self) -> None:
        at_most_one(self, *ACTIVATIONS)
        hidden = self.hidden_size
        derive(self, "ffn_hidden_size", 8 * hidden // 3 // 64 * 64 if self.swiglu else 4 * hidden)
        if not self.ffn_hidden_size:
            raise UserError(f"--swiglu at --hidden-size {hidden} needs an --ffn-hidden-size")
        if self.swiglu or self.quick_geglu or self.squared_relu or self.use_te_activation_func:
            reset(self, "tanh_gelu")
        elif not self.add_bias_linear and not self.geglu:  # Megatron's tanh form needs the bias
            assign(self, tanh_gelu=False)
        if self.add_bias_linear or any(getattr(self, name) for name in ACTIVATIONS):
            reset(self, "use_te_activation_func")

    def _normalise_attention(self) -> None:
        hidden, heads = self.hidden_size, self.num_attention_heads
        if not self.kv_channels and not self.multi_latent_attention:
            require_divisible("--hidden-size", hidden, "--num-attention-heads", heads)
        derive(self, "kv_channels", hidden // heads)
        groups = self.num_query_groups if self.group_query_attention else heads
        require_divisible("--num-attention-heads", heads, "--num-query-groups", groups)
        assign(self, num_query_groups=groups, group_query_attention=groups != heads)
        derive(self, "add_qkv_bias", self.add_bias_linear)
        derive(self, "qk_layernorm", self.qk_norm_across_heads)
        if self.qk_norm_across_heads and self.normalization != "RMSNorm":
            raise UserError("--qk-norm-across-heads needs --normalization RMSNorm")
        is_usual_scale = math.isclose(self.softmax_scale**2 * self.kv_channels, 1, rel_tol=1e-6)
        if is_usual_scale and not self.multi_latent_attention:
            reset(self, "softmax_scale")

    def _normalise_latent(self) -> None:
        if not self.multi_latent_attention:
            return reset(self, *defaults_of(Latent))
        for name in ("kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim"):
            if not getattr(self, name):
                raise UserError(f"{spell(self, name, 0)} must be at least 1")
        if self.qk_pos_emb_head_dim % 2:
            raise UserError("give an even --qk-pos-emb-head-dim")
        for name in NOT_WITH_LATENT:
            if (value := getattr(self, name)) != getattr(Architecture, name):
                other = spell(self, name, value)
                raise UserError(f"--multi-latent-attention does not go with {other}; remove that")
        assign(self, kv_channels=self.qk_head_dim + self.qk_pos_emb_head_dim, add_qkv_bias=False)

    def rotated_like(self, other: "Architecture") -> "Architecture":
        """With the other's rotary base and scaling, which a new run may change."""
        if not (self.is_rotary and other.is_rotary):
            return self
        return replace(self, **{name: getattr(other, name) for name in ROTATION})

    @property
    def activation(self) -> str:
        name = next((name for name in ACTIVATIONS if getattr(self, name)), "gelu")
        return name if self.tanh_gelu else f"exact_{name}"

    @property
    def is_gated(self) -> bool:
        return self.swiglu or self.geglu or self.quick_geglu

    @property
    def num_blocks(self) -> int:
        """The layers, and after them the blocks of multi-token prediction."""
        return self.num_layers + self.mtp_num_layers

    @property
    def is_rotary(self) -> bool:
        return self.position_embedding_type == "rope" or self.multi_latent_attention

    @property
    def rotary_size(self) -> int:
        if self.multi_latent_attention:
            return self.qk_pos_emb_head_dim
        return int(self.kv_channels * self.rotary_percent)

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        keys = self.num_query_groups * self.kv_channels
        values = self.num_query_groups * self.value_size
        return self.num_attention_heads * self.kv_channels, keys, values

    @property
    def value_size(self) -> int:
        return self.v_head_dim if self.multi_latent_attention else self.kv_channels

    @property
    def embeds_at_the_end(self) -> bool:
        """Whether the last stage of a pipeline needs the word embeddings too."""
        return self.mtp_num_layers > 0 or not self.untie_embeddings_and_output_weights


@dataclass(frozen=True, kw_only=True)
class ModelOptionFlags:
    """Initialisation, regularisation and recomputation."""

    recipe: Path | None = flag(
        None, "a Python file that swaps parts of the run; it is executed", once=ONE_RECIPE
    )
    allow_noncausal_recipe: bool = flag(
        False, "train a recipe whose layers see later tokens, though its loss will be too low"
    )
    init_from_hf: str | None = flag(
        None, "start from a Hugging Face folder or hub model; a checkpoint in --load wins"
    )
    init_method_std: float = flag(0.02, "standard deviation of new weights", **FLOAT32)
    embedding_init_method_std: float | None = flag(
        None, "the same for embeddings; by default --init-method-std", **FLOAT32
    )
    zero_init_projections: bool = flag(
        False, "start at zero what writes to the residual stream, and an untied output layer"
    )
    z_loss_coeff: float = flag(
        0.0, "weight of the mean squared log-sum-exp of the logits", at_most=10_000
    )
    hidden_dropout: float = flag(0.1, "dropout on the residual branches", below=1)
    attention_dropout: float = flag(0.1, "dropout on attention weights", below=1)
    padded_vocab_size: int | None = flag(
        None, "rows of the embedding, if more than the tokenizer has", at_least=1, below=2**31
    )
    make_vocab_size_divisible_by: int = flag(
        128, "pad each rank's vocabulary to this multiple; padding takes no probability", **WIDTH
    )
    recompute_granularity: str | None = flag(
        None,
        "full: recompute whole blocks in backward; selective: only attention weights, as always",
        choices=("full", "selective"),
    )
    recompute_method: str = flag(
        "uniform",
        "uniform: every block, in runs of N; block: only the first N of each stage",
        choices=("uniform", "block"),
    )
    recompute_num_layers: int = flag(1, "that N; 0 recomputes nothing")
    mtp_loss_scaling_factor: float = flag(
        0.1, "weight of the mean loss of --mtp-num-layers", **FLOAT32
    )
    flash_attention_version: int | None = flag(
        None,
        "3 or 4 picks an installed FlashAttention, and 2 keeps to torch's own kernels; by default "
        "an installed one is used",
        choices=(2, 3, 4),
    )
    compile: bool = flag(True, "run eagerly: slower steps, quicker start")

    output_layer_std: float | None = None  # set by --use-mup, in place of `init_method_std`
    routing: Routing = field(default_factory=Routing)
    fp8: Fp8Config = field(default_factory=Fp8Config)
