"""The flags of hybrids: models with recurrent layers, or with layers of a single branch.

Megatron has two ways to describe one. An attention variant puts Gated DeltaNet in the place of
some layers' attention. A layer pattern gives a symbol to each layer, which then has one branch.
"""

from dataclasses import dataclass

from megatron_lite import limits
from megatron_lite.arguments.flag import (
    FLOAT32,
    WIDTH,
    assign,
    defaults_of,
    derive,
    flag,
    on_by_default,
    require_order,
    reset,
)
from megatron_lite.arguments.patterns import is_marked, layer_pattern
from megatron_lite.config.model import LONGEST_CONVOLUTION
from megatron_lite.messages import UserError, require_divisible

PATTERN = "--hybrid-layer-pattern"
VARIANT = "--experimental-attention-variant"

# The symbols of a layer pattern.
MAMBA = "M"
DELTA_NET = "G"
ATTENTION = "*"
LATENT_ATTENTION = "+"
DENSE_MLP = "-"
EXPERTS = "E"
MIXERS = (MAMBA, DELTA_NET, ATTENTION, LATENT_ATTENTION)
FEED_FORWARDS = (DENSE_MLP, EXPERTS)

GATED_DELTA_NET = "gated_delta_net"
# Megatron's other layers, by their variant or their symbol.
NOT_BUILT = {
    "gdn2": "Gated DeltaNet-2",
    "dsa": "sparse attention with an indexer",
    "dsv4_hybrid": "DeepSeek-V4's attention",
    "K": "Kimi Delta Attention",
    "D": "sparse attention with an indexer",
    "C": "DeepSeek-V4's attention",
    "H": "DeepSeek-V4's attention",
    "W": "DeepSeek-V4's attention",
}
CONVOLUTION = {"at_least": 1, "at_most": LONGEST_CONVOLUTION}


@dataclass(frozen=True, kw_only=True)
class HybridFlags:
    """Hybrids, with Gated DeltaNet or Mamba-2 layers."""

    experimental_attention_variant: str = flag(
        "",
        "gated_delta_net or gdn puts Gated DeltaNet, a linear attention, in the place of attention "
        "in the layers of --linear-attention-freq",
        names=(VARIANT, "--linear-attention-type"),
    )
    linear_attention_freq: tuple[str, ...] = flag(
        (),
        "layers that have Gated DeltaNet: N leaves attention to the Nth, the 2Nth and so on; or a "
        "0 or 1 for each layer, with 1 for Gated DeltaNet; by default all",
    )
    hybrid_layer_pattern: str = flag(
        "",
        "a symbol for each layer, which then has one branch: M is Mamba-2, G Gated DeltaNet, * "
        "attention, + MLA, - an MLP and E experts; | ends a pipeline chunk, and each / begins a "
        "depth of multi-token prediction, as in 'M-M*|M-M*/*-'",
        names=(PATTERN, "--hybrid-override-pattern"),
    )
    mtp_hybrid_override_pattern: str = flag(
        "",
        "with --hybrid-layer-pattern, the symbols of the layers in each of the --mtp-num-layers "
        "depths of multi-token prediction",
    )

    linear_num_key_heads: int = flag(16, "Gated DeltaNet's heads of queries and keys", **WIDTH)
    linear_num_value_heads: int = flag(32, "Gated DeltaNet's heads of values", **WIDTH)
    linear_key_head_dim: int = flag(128, "size of a query or key in Gated DeltaNet", **WIDTH)
    linear_value_head_dim: int = flag(128, "size of a value in Gated DeltaNet", **WIDTH)
    linear_conv_kernel_dim: int = flag(
        4, "tokens that Gated DeltaNet's convolution sees", **CONVOLUTION
    )
    linear_allow_neg_eigval: bool = flag(
        False, "let Gated DeltaNet's beta reach 2, so that its state can change sign"
    )
    linear_norm_epsilon: float = flag(
        0.0,
        "epsilon of the norm on Gated DeltaNet's output heads; by default --norm-epsilon",
        **FLOAT32,
    )
    linear_norm_placement: str | None = flag(
        None,
        "where a layer with Gated DeltaNet has the norms of its branches; by default "
        "--norm-placement",
        choices=("before", "after", "both"),
    )

    mamba_num_heads: int = flag(
        0, "Mamba-2's heads; by default 2 x --hidden-size / --mamba-head-dim", **WIDTH
    )
    mamba_head_dim: int = flag(64, "size of a head in Mamba-2", **WIDTH)
    mamba_num_groups: int = flag(
        8, "groups of Mamba-2's heads, each of which shares its B, its C and a norm", **WIDTH
    )
    mamba_state_dim: int = flag(128, "size of Mamba-2's state for each feature", **WIDTH)
    mamba_conv_kernel_dim: int = flag(4, "tokens that Mamba-2's convolution sees", **CONVOLUTION)
    mamba_conv_bias: bool = on_by_default("give Mamba-2's convolution a bias")
    mamba_proj_bias: bool = flag(False, "give Mamba-2's input and output projections biases")
    mamba_norm_epsilon: float = flag(
        1e-5, "epsilon of the norm on Mamba-2's output", above=0, **FLOAT32
    )
    mamba_min_time_step: float = flag(0.0, "clamp Mamba-2's time step from below", **FLOAT32)
    mamba_max_time_step: float = flag(
        0.0, "clamp Mamba-2's time step from above; by default it has no limit", **FLOAT32
    )

    @property
    def pattern_symbols(self) -> str:
        """The symbols of a pattern's layers, and after them those of one depth of MTP."""
        return self.hybrid_layer_pattern + self.mtp_hybrid_override_pattern

    def mixer_symbol(self, layer: int) -> str | None:
        """The symbol of a layer's token mixer, or None if it has none."""
        if self.hybrid_layer_pattern:
            symbol = self.pattern_symbols[layer]
            return symbol if symbol in MIXERS else None
        is_chosen = is_marked(self.linear_attention_freq, layer, if_empty=True)
        if self.experimental_attention_variant and is_chosen:
            return DELTA_NET
        return ATTENTION

    def has_feed_forward(self, layer: int) -> bool:
        """Whether a layer has an MLP or experts."""
        return not self.hybrid_layer_pattern or self.pattern_symbols[layer] in FEED_FORWARDS

    @property
    def has_attention(self) -> bool:
        """Whether any layer has attention, of either kind."""
        if self.hybrid_layer_pattern:
            return ATTENTION in self.pattern_symbols or LATENT_ATTENTION in self.pattern_symbols
        return not self.experimental_attention_variant or "0" in self.linear_attention_freq

    @property
    def has_delta_net(self) -> bool:
        return bool(self.experimental_attention_variant) or DELTA_NET in self.pattern_symbols

    @property
    def has_mamba(self) -> bool:
        return MAMBA in self.pattern_symbols

    # `Architecture.__post_init__` calls the `_normalise` methods.

    def _normalise_pattern(self, layers: int, mtp_depths: int) -> None:
        """Check the layer patterns, and keep only their layers' symbols."""
        if not (self.hybrid_layer_pattern and mtp_depths):
            reset(self, "mtp_hybrid_override_pattern")
        if not self.hybrid_layer_pattern:
            return
        assign(self, hybrid_layer_pattern=self.hybrid_layer_pattern.replace("|", ""))
        require_known_symbols(self.pattern_symbols)
        if len(self.hybrid_layer_pattern) != layers:
            raise UserError(
                f"{PATTERN} has {len(self.hybrid_layer_pattern)} layers, but --num-layers is "
                f"{layers}; make them agree"
            )
        if mtp_depths and not self.mtp_hybrid_override_pattern:
            raise UserError(
                f"with {PATTERN}, --mtp-num-layers needs the layers of a depth; end the pattern "
                "with a / and their symbols for each depth, as in 'M-M*-/*-'"
            )
        if mtp_depths * len(self.mtp_hybrid_override_pattern) > limits.LAYERS:
            raise UserError(f"{PATTERN} has over {limits.LAYERS:,} layers of MTP; give fewer")

    def _check_pattern_parts(self, has_experts: bool, asks_for_mla: bool) -> None:
        """Require the flags that a pattern's symbols need, and symbols for the flags."""
        if EXPERTS in self.pattern_symbols and not has_experts:
            raise UserError(f"an {EXPERTS} in {PATTERN} needs --num-experts")
        if has_experts and EXPERTS not in self.hybrid_layer_pattern:
            raise UserError(f"--num-experts needs an {EXPERTS} in {PATTERN}, before any /")
        if asks_for_mla and ATTENTION in self.pattern_symbols:
            raise UserError(
                f"a model has one kind of attention; in {PATTERN}, write each layer of it as "
                f"{LATENT_ATTENTION} for MLA, or as {ATTENTION} without --multi-latent-attention"
            )

    def _normalise_variant(self, layers: int) -> None:
        """Spell Gated DeltaNet's layers as a 0 or 1 each, or () for all, or reset the variant."""
        require_known_variant(self.experimental_attention_variant)
        if self.hybrid_layer_pattern or not self.experimental_attention_variant:
            reset(self, "experimental_attention_variant", "linear_attention_freq")
            return
        pattern = layer_pattern(
            "--linear-attention-freq",
            self.linear_attention_freq,
            layers,
            lambda layer, n: (layer + 1) % n != 0,
        )
        if set(pattern) == {"0"}:
            reset(self, "experimental_attention_variant", "linear_attention_freq")
            return
        assign(self, experimental_attention_variant=GATED_DELTA_NET)
        assign(self, linear_attention_freq=pattern if "0" in pattern else ())

    def _normalise_delta_net(self, norm_epsilon: float, norm_placement: str) -> None:
        """Check Gated DeltaNet's sizes, and reset what has no effect."""
        if not self.has_delta_net:
            reset(self, *_names_from("linear_"))
            return
        require_divisible(
            "--linear-num-value-heads",
            self.linear_num_value_heads,
            "--linear-num-key-heads",
            self.linear_num_key_heads,
        )
        if self.linear_norm_epsilon == norm_epsilon:
            reset(self, "linear_norm_epsilon")
        if self.linear_norm_placement == norm_placement:
            reset(self, "linear_norm_placement")

    def _normalise_mamba(self, hidden_size: int) -> None:
        """Fill in Mamba-2's heads and check its sizes, or reset them if no layer has it."""
        if not self.has_mamba:
            reset(self, *_names_from("mamba_"))
            return
        if not self.mamba_num_heads:
            width = 2 * hidden_size
            require_divisible("2 x --hidden-size =", width, "--mamba-head-dim", self.mamba_head_dim)
            derive(self, "mamba_num_heads", width // self.mamba_head_dim)
        require_divisible(
            "--mamba-num-heads", self.mamba_num_heads, "--mamba-num-groups", self.mamba_num_groups
        )
        if self.mamba_max_time_step:
            require_order(self, "mamba_min_time_step", "mamba_max_time_step")


def require_known_variant(variant: str) -> None:
    """Refuse an attention variant other than Gated DeltaNet."""
    if variant in ("", "gdn", GATED_DELTA_NET):
        return
    reason = "there is no such variant"
    if variant in NOT_BUILT:
        reason = f"{NOT_BUILT[variant]} is not built"
    raise UserError(f"{VARIANT} {variant:.40} is refused: {reason}; give gdn or remove it")


def require_known_symbols(symbols: str) -> None:
    """Refuse a pattern's symbol for which there is no layer."""
    for symbol in symbols:
        if symbol in MIXERS or symbol in FEED_FORWARDS:
            continue
        reason = "no layer has this symbol"
        if symbol in NOT_BUILT:
            reason = f"{NOT_BUILT[symbol]} is not built"
        raise UserError(
            f"{symbol!r} in {PATTERN} is refused: {reason}; use M for Mamba-2, G for Gated "
            "DeltaNet, * for attention, + for MLA, - for an MLP and E for experts"
        )


def _names_from(prefix: str) -> list[str]:
    """The fields of `HybridFlags` whose names begin so."""
    return [name for name in defaults_of(HybridFlags) if name.startswith(prefix)]
