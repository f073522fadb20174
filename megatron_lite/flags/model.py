"""What the model is, and how it is initialised, regularised and recomputed."""

import re
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from megatron_lite import limits
from megatron_lite.flags.experts import Experts, Routing
from megatron_lite.flags.flag import (
    REQUIRED,
    Flag,
    check_values,
    derive,
    flag,
    require_divisible,
    spell,
)
from megatron_lite.flags.latent import Latent
from megatron_lite.messages import UserError

NOT_WITH_LATENT = (
    "group_query_attention",
    "rotary_percent",
    "rotary_interleaved",
    "use_rope_scaling",
)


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

    position_embedding_type: str = flag(
        "learned_absolute", "how positions enter", choices=("learned_absolute", "rope", "none")
    )
    rotary_base: float = flag(10000.0, "base of the rotary wavelengths", above=0)
    rotary_percent: float = flag(1.0, "share of each head that is rotated", above=0, at_most=1)
    rotary_interleaved: bool = flag(False, "rotate neighbouring dimensions, not i with i + d/2")
    use_rope_scaling: bool = flag(False, "stretch long wavelengths by Llama 3's rule")
    rope_scaling_factor: float = flag(8.0, "that rule's factor", at_least=1)

    normalization: str = flag("LayerNorm", "kind of norm", choices=("LayerNorm", "RMSNorm"))
    norm_epsilon: float = flag(
        1e-5,
        "added to the variance",
        names=("--norm-epsilon", "--layernorm-epsilon"),
        above=0,
        at_most=limits.FLOAT32,
    )
    apply_layernorm_1p: bool = flag(False, "store each norm's gain minus 1")

    swiglu: bool = flag(False, "a gated SiLU MLP in place of GELU")
    tanh_gelu: bool = flag(
        True, "the exact GELU in place of the tanh form", names=("--no-bias-gelu-fusion",)
    )
    add_bias_linear: bool = flag(
        True, "no biases in linear layers, and the exact GELU", names=("--disable-bias-linear",)
    )
    add_qkv_bias: bool = flag(False, "keep the QKV bias under --disable-bias-linear")
    untie_embeddings_and_output_weights: bool = flag(False, "give the output its own weights")
    mtp_num_layers: int = flag(
        0, "further blocks, each trained to see one more token ahead", at_least=0, at_most=64
    )


@dataclass(frozen=True, kw_only=True)
class Architecture(Latent, Experts, Backbone):
    """Two of these are equal exactly when they describe the same function of the same weights, so
    `__post_init__` gives each one a single spelling."""

    vocabulary: int  # unpadded; from the tokenizer, or from the weights that are loaded

    def __post_init__(self) -> None:
        object.__setattr__(self, "moe_layer_freq", tuple(self.moe_layer_freq))  # JSON's list
        check_values(self)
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
        canonical: dict[str, Any] = {
            "num_query_groups": groups,
            "group_query_attention": groups != heads,
            "add_qkv_bias": self.add_qkv_bias or self.add_bias_linear,
            "tanh_gelu": self.swiglu or (self.tanh_gelu and self.add_bias_linear),
        }
        if not self.use_rope_scaling:
            canonical["rope_scaling_factor"] = Architecture.rope_scaling_factor
        if not self.is_rotary:
            canonical |= {
                f.name: f.default for f in fields(self) if re.search("rotary|rope", f.name)
            }
        canonical |= self._canonical_experts(self.num_layers, self.ffn_hidden_size)
        canonical |= self._canonical_latent()
        if self.multi_latent_attention:
            size = self.qk_head_dim + self.qk_pos_emb_head_dim
            canonical |= {"kv_channels": size, "add_qkv_bias": False}
            if self.position_embedding_type == "none":  # it has rotations of its own
                canonical["position_embedding_type"] = "rope"
        for name, value in canonical.items():
            object.__setattr__(self, name, value)
        self._check_combinations()

    def _check_combinations(self) -> None:
        if self.mtp_num_layers and self.position_embedding_type == "learned_absolute":
            raise UserError("--mtp-num-layers needs --position-embedding-type rope or none")
        for name in NOT_WITH_LATENT if self.multi_latent_attention else ():
            if (value := getattr(self, name)) != getattr(Backbone, name):
                other = spell(Backbone, name, value)
                raise UserError(f"--multi-latent-attention does not go with {other}; remove that")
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
    """Initialisation, dropout and recomputation."""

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
    hidden_dropout: float = flag(0.1, "dropout on the residual branches", at_least=0, below=1)
    attention_dropout: float = flag(0.1, "dropout on attention weights", at_least=0, below=1)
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
    recompute_num_layers: int = flag(1, "that N", at_least=1)
    mtp_loss_scaling_factor: float = flag(
        0.1, "weight of the mean loss of --mtp-num-layers", at_least=0, at_most=limits.FLOAT32
    )
    compile: bool = flag(True, "run eagerly: slower steps, quicker start", names=("--no-compile",))

    routing: Routing = field(default_factory=Routing)

    def recomputed_runs(self, layers: range) -> list[tuple[range, bool]]:
        """A stage's layers in runs, each with whether only its input is kept for backward."""
        count = self.recompute_num_layers
        if self.recompute_granularity != "full":
            return [(layers, False)]
        if self.recompute_method == "block":
            return [(layers[i : i + 1], i < count) for i in range(len(layers))]
        return [(layers[i : i + count], True) for i in range(0, len(layers), count)]
