"""What the model is, and how it is initialised, regularised and recomputed."""

import math
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from megatron_lite import limits
from megatron_lite.flags.experts import Experts, Routing
from megatron_lite.flags.flag import (
    REQUIRED,
    Flag,
    at_most_one,
    check_values,
    derive,
    flag,
    require_divisible,
    spell,
)
from megatron_lite.flags.fp8 import Fp8Config
from megatron_lite.flags.latent import Latent
from megatron_lite.flags.positions import ROTATION, Positions
from megatron_lite.messages import UserError

NOT_WITH_LATENT = (
    "group_query_attention", "rotary_percent", "rotary_interleaved", "use_rope_scaling",
    "rotary_seq_len_interpolation_factor", "no_rope_freq", "qk_norm_across_heads", "softmax_scale",
)  # fmt: skip
ACTIVATIONS = ("swiglu", "geglu", "quick_geglu", "squared_relu")  # in place of GELU


@dataclass(frozen=True, kw_only=True)
class Backbone:
    """Architecture."""

    num_layers: int = flag(REQUIRED, "transformer blocks", at_least=1, at_most=limits.LAYERS)
    hidden_size: int = flag(
        REQUIRED, "width of the residual stream", at_least=1, at_most=limits.WIDTH
    )
    num_attention_heads: int = flag(REQUIRED, "query heads", at_least=1, at_most=limits.WIDTH)
    max_position_embeddings: int = flag(
        0, "longest context; by default --seq-length", at_least=1, at_most=2**31
    )
    ffn_hidden_size: int = flag(
        0,
        "width of the MLP; by default 4 x hidden, or 8/3 x hidden with --swiglu",
        at_least=1,
        at_most=limits.LENGTH,
    )
    kv_channels: int = flag(
        0, "size of a head; by default hidden / heads", at_least=1, at_most=limits.WIDTH
    )
    group_query_attention: bool = flag(False, "share keys and values among groups of heads")
    num_query_groups: int = flag(
        1, "key-value heads, with --group-query-attention", at_least=1, at_most=limits.WIDTH
    )
    qk_layernorm: bool = flag(False, "normalise each head's queries and keys")
    qk_norm_across_heads: bool = flag(False, "the same over all heads at once, as OLMo 2 does")
    softmax_scale: float = flag(
        0.0, "multiplies attention's scores; by default 1 / sqrt(head)", at_least=0, at_most=10_000
    )

    normalization: str = flag("LayerNorm", "kind of norm", choices=("LayerNorm", "RMSNorm"))
    norm_epsilon: float = flag(
        1e-5,
        "added to the variance",
        names=("--norm-epsilon", "--layernorm-epsilon"),
        above=0,
        at_most=limits.FLOAT32,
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
        0.0, "C: logits become C x tanh(logit / C)", at_least=0, at_most=10_000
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
        0, "further blocks, each trained to see one more token ahead", at_least=0, at_most=64
    )


@dataclass(frozen=True, kw_only=True)
class Architecture(Latent, Experts, Backbone, Positions):
    """Two of these are equal exactly when they describe the same function of the same weights, so
    `__post_init__` gives each one a single spelling."""

    vocabulary: int  # unpadded; from the tokenizer, or from the weights that are loaded

    def __post_init__(self) -> None:
        for name in ("moe_layer_freq", "no_rope_freq", "window_size", "window_attn_skip_freq"):
            object.__setattr__(self, name, tuple(getattr(self, name)))  # JSON's list
        check_values(self)
        at_most_one(self, *ACTIVATIONS)
        if fault := Flag("", at_least=1, at_most=2**31).fault(self.vocabulary, int):
            raise UserError(f"the vocabulary's size {fault}")
        hidden, heads = self.hidden_size, self.num_attention_heads
        if not self.kv_channels and not self.multi_latent_attention:
            require_divisible("--hidden-size", hidden, "--num-attention-heads", heads)
        derive(self, "kv_channels", hidden // heads)
        derive(
            self, "ffn_hidden_size", int(8 * hidden / 3 / 64) * 64 if self.swiglu else 4 * hidden
        )
        if not self.ffn_hidden_size:
            raise UserError(f"--swiglu at --hidden-size {hidden} needs an --ffn-hidden-size")
        groups = self.num_query_groups if self.group_query_attention else heads
        require_divisible("--num-attention-heads", heads, "--num-query-groups", groups)
        has_no_gelu = self.swiglu or self.quick_geglu or self.squared_relu
        is_tanh = has_no_gelu or self.use_te_activation_func
        canonical: dict[str, Any] = {
            "num_query_groups": groups,
            "group_query_attention": groups != heads,
            "add_qkv_bias": self.add_qkv_bias or self.add_bias_linear,
            "tanh_gelu": is_tanh or (self.tanh_gelu and (self.add_bias_linear or self.geglu)),
            "use_te_activation_func": self.use_te_activation_func
            and not (self.add_bias_linear or any(getattr(self, name) for name in ACTIVATIONS)),
            "qk_layernorm": self.qk_layernorm or self.qk_norm_across_heads,
        }
        if math.isclose(self.softmax_scale**2 * self.kv_channels, 1, rel_tol=1e-6):
            canonical["softmax_scale"] = self.softmax_scale * self.multi_latent_attention
        canonical |= self._canonical_positions(self.num_layers, self.multi_latent_attention)
        canonical |= self._canonical_experts(self.num_layers, self.ffn_hidden_size)
        canonical |= self._canonical_latent()
        for name, value in canonical.items():
            object.__setattr__(self, name, value)
        self._check_combinations()

    def _check_combinations(self) -> None:
        if self.mtp_num_layers and self.position_embedding_type == "learned_absolute":
            raise UserError("--mtp-num-layers needs --position-embedding-type rope or none")
        for name in NOT_WITH_LATENT if self.multi_latent_attention else ():
            if (value := getattr(self, name)) != getattr(Architecture, name):
                other = spell(Architecture, name, value)
                raise UserError(f"--multi-latent-attention does not go with {other}; remove that")
        if self.qk_norm_across_heads and self.normalization != "RMSNorm":
            raise UserError("--qk-norm-across-heads needs --normalization RMSNorm")
        if self.is_rotary and (not self.rotary_size or self.rotary_size % 2):
            raise UserError(
                f"rotary positions turn pairs of dimensions, but --rotary-percent "
                f"{self.rotary_percent} of a head of {self.kv_channels} is {self.rotary_size}; "
                "choose a --rotary-percent or --kv-channels that makes it even"
            )

    def differences(self, other: "Architecture") -> list[str]:
        """The fields that keep these weights from serving `other`."""
        names = [f.name for f in fields(self) if getattr(self, f.name) != getattr(other, f.name)]
        has_table = self.position_embedding_type == "learned_absolute"
        return [name for name in names if has_table or name != "max_position_embeddings"]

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
        """Those of multi-token prediction follow the layers."""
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
class ModelOptions:
    """Initialisation, regularisation and recomputation."""

    recipe: Path | None = flag(None, "a Python file that swaps parts of the run; it is executed")
    init_from_hf: str | None = flag(
        None, "start from a Hugging Face folder or hub model; a checkpoint in --load wins"
    )
    init_method_std: float = flag(
        0.02, "standard deviation of new weights", at_least=0, at_most=limits.FLOAT32
    )
    embedding_init_method_std: float | None = flag(
        None,
        "the same for embeddings; by default --init-method-std",
        at_least=0,
        at_most=limits.FLOAT32,
    )
    zero_init_projections: bool = flag(
        False, "start at zero what writes to the residual stream, and an untied output layer"
    )
    z_loss_coeff: float = flag(
        0.0, "weight of the mean squared log-sum-exp of the logits", at_least=0, at_most=10_000
    )
    hidden_dropout: float = flag(0.1, "dropout on the residual branches", at_least=0, below=1)
    attention_dropout: float = flag(0.1, "dropout on attention weights", at_least=0, below=1)
    padded_vocab_size: int | None = flag(
        None, "rows of the embedding, if more than the tokenizer has", at_least=1, below=2**31
    )
    make_vocab_size_divisible_by: int = flag(
        128,
        "pad each rank's vocabulary to this multiple; padding takes no probability",
        at_least=1,
        at_most=limits.WIDTH,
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
    recompute_num_layers: int = flag(1, "that N; 0 recomputes nothing", at_least=0)
    mtp_loss_scaling_factor: float = flag(
        0.1, "weight of the mean loss of --mtp-num-layers", at_least=0, at_most=limits.FLOAT32
    )
    compile: bool = flag(True, "run eagerly: slower steps, quicker start", names=("--no-compile",))

    output_layer_std: float | None = None  # if not `init_method_std`
    routing: Routing = field(default_factory=Routing)
    fp8: Fp8Config = field(default_factory=Fp8Config)

    def recomputed_runs(self, layers: range) -> list[tuple[range, bool]]:
        """A stage's layers in runs, each with whether only its input is kept for backward."""
        count = self.recompute_num_layers
        if self.recompute_granularity != "full" or not count:
            return [(layers, False)]
        if self.recompute_method == "block":
            return [(layers[i : i + 1], i < count) for i in range(len(layers))]
        return [(layers[i : i + count], True) for i in range(0, len(layers), count)]
