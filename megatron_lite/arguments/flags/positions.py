"""The flags of position embeddings, RoPE's scaling to longer contexts, and sliding windows."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from megatron_lite import limits
from megatron_lite.arguments.flag import INT32, assign, flag, on_by_default, require_order, reset
from megatron_lite.arguments.patterns import is_every_nth, is_marked, layer_pattern
from megatron_lite.messages import UserError

# Groups of fields, each of which includes the one before it.
# The ramp between the wavelengths that YaRN keeps and those that it stretches:
YARN_RAMP = (
    "yarn_original_max_position_embeddings",
    "yarn_beta_fast",
    "yarn_beta_slow",
    "yarn_correction_range_round_to_int",
)
# All of YaRN:
YARN = ("rope_type", "rotary_scaling_factor", "mscale", "mscale_all_dim", *YARN_RAMP)
# With position interpolation, the scalings whose factor multiplies the context's length:
STRETCHING = (*YARN, "rotary_seq_len_interpolation_factor")
# All that sets RoPE's frequencies:
ROTATION = (
    *STRETCHING,
    "use_rope_scaling",
    "rope_scaling_factor",
    "rotary_base",
    "window_rotary_base",
)

# Megatron's pair "left,right", with or without brackets. A size of -1 has no limit.
_WINDOW = re.compile(r"[(\[ ,]*(?P<left>-1|[0-9]{1,9})([ ,]+(0|-1))?[ ,)\]]*")


@dataclass(frozen=True, kw_only=True)
class Positions:
    """Position embeddings, RoPE scaling and sliding windows."""

    position_embedding_type: str = flag(
        "learned_absolute",
        "kind of position embedding: a learned table, rotary (RoPE), or none; yarn is rope with "
        "--rope-type yarn",
        choices=("learned_absolute", "rope", "yarn", "none"),
    )
    rotary_base: float = flag(10000.0, "base (theta) of RoPE's wavelengths", above=0)
    rotary_percent: float = flag(
        1.0, "share of each head's dimensions that RoPE rotates", above=0, at_most=1
    )
    rotary_interleaved: bool = flag(
        False, "RoPE rotates pairs of neighbouring dimensions, and not dimension i with i + d/2"
    )
    no_rope_freq: tuple[str, ...] = flag(
        (),
        "layers without RoPE (NoPE): N for the Nth, the 2Nth and so on, or a 0 or 1 for each "
        "layer, with 1 for no RoPE",
    )
    rotary_seq_len_interpolation_factor: float = flag(
        1.0, "position interpolation: stretch all of RoPE's wavelengths by this factor", **INT32
    )
    use_rope_scaling: bool = flag(False, "stretch RoPE's long wavelengths by Llama 3's rule")
    rope_scaling_factor: float = flag(
        8.0, "factor by which --use-rope-scaling stretches the long wavelengths", at_least=1
    )

    rope_type: str | None = flag(
        None,
        "yarn scales RoPE to a longer context by YaRN, which stretches the long wavelengths; by "
        "default yarn with MLA, and otherwise rope",
        choices=("rope", "yarn"),
    )
    rotary_scaling_factor: float = flag(
        1.0, "factor by which YaRN stretches RoPE's long wavelengths", at_most=2**31
    )
    mscale: float = flag(
        1.0,
        "YaRN multiplies the rotated dimensions of queries and keys by 1 + 0.1 x this x "
        "ln(--rotary-scaling-factor)",
        at_most=100,
    )
    mscale_all_dim: float = flag(
        0.0,
        "YaRN divides the rotated dimensions of queries and keys by 1 + 0.1 x this x "
        "ln(--rotary-scaling-factor); MLA also multiplies its scores by the square of that",
        at_most=100,
    )
    yarn_original_max_position_embeddings: int = flag(
        4096, "context length of the model before YaRN stretches it", **INT32
    )
    yarn_beta_fast: float = flag(
        32.0,
        "YaRN does not stretch a wave that has more turns than this in the original context",
        at_least=1e-6,
        at_most=2**31,
    )
    yarn_beta_slow: float = flag(
        1.0,
        "YaRN fully stretches a wave that has fewer turns than this in the original context",
        at_least=1e-6,
        at_most=2**31,
    )
    yarn_correction_range_round_to_int: bool = on_by_default(
        "round the ends of YaRN's ramp, between kept and stretched waves, to whole dimensions"
    )

    window_size: tuple[str, ...] = flag(
        (), "sliding-window attention, given as L,0: a token sees itself and the L tokens before it"
    )
    window_attn_skip_freq: tuple[str, ...] = flag(
        (),
        "layers that --window-size skips: N gives the Nth, the 2Nth and so on full attention; or "
        "a 0 or 1 for each layer, with 1 for the window",
    )
    window_rotary_base: float = flag(
        0.0,
        "a separate base of RoPE for the sliding-window layers, whose RoPE is then never scaled; "
        "by default they have the other layers' RoPE",
    )

    def window_of(self, layer: int) -> int:
        """Return the size of a layer's sliding window, the token itself included; 0 for none."""
        if self.window_size and is_marked(self.window_attn_skip_freq, layer, if_empty=True):
            return int(self.window_size[0]) + 1
        return 0

    def skips_rotation(self, layer: int) -> bool:
        """Whether --no-rope-freq takes RoPE away from this layer."""
        return is_marked(self.no_rope_freq, layer, if_empty=False)

    @property
    def is_yarn(self) -> bool:
        """Whether YaRN scales RoPE's frequencies."""
        return self.rotary_scaling_factor > 1 and self.rope_type != "rope"

    @property
    def stretch(self) -> float:
        """The factor by which YaRN or position interpolation lengthens the context."""
        return self.rotary_scaling_factor * self.rotary_seq_len_interpolation_factor

    # `Architecture.__post_init__` calls `_normalise_positions`.

    def _normalise_positions(self, layers: int, is_mla: bool) -> None:
        """Check these flags, give each variant one spelling, and reset what has no effect."""
        self._normalise_window(layers)
        asks_for_yarn = self._asks_for_yarn(is_mla)
        skips = layer_pattern("--no-rope-freq", self.no_rope_freq, layers, is_every_nth)

        kind = self.position_embedding_type
        if kind == "yarn":
            kind = "rope"
        if kind == "none" and is_mla:  # which always rotates
            kind = "rope"
        if kind == "rope" and not is_mla and set(skips) == {"1"}:
            kind = "none"
        assign(self, position_embedding_type=kind)
        assign(self, no_rope_freq=skips if "1" in skips else ())

        if kind == "rope" or is_mla:
            self._normalise_yarn(asks_for_yarn, is_mla)
            self._normalise_other_scaling()
        else:
            reset(self, *ROTATION, "rotary_percent", "rotary_interleaved", "no_rope_freq")

    def _asks_for_yarn(self, is_mla: bool) -> bool:
        """Whether either flag, or MLA's default, selects YaRN. Refuses flags that disagree."""
        kind = self.position_embedding_type
        if not self.rope_type:
            return kind == "yarn" or is_mla
        if self.rope_type == "rope" and kind == "yarn":
            raise UserError("--position-embedding-type yarn and --rope-type rope differ; keep one")
        has_rope = kind in ("rope", "yarn") or is_mla
        if self.rope_type == "yarn" and not has_rope:
            raise UserError(
                "--rope-type yarn needs --multi-latent-attention or --position-embedding-type rope"
            )
        return self.rope_type == "yarn"

    def _normalise_yarn(self, asks_for_yarn: bool, is_mla: bool) -> None:
        """Check YaRN's flags where they have an effect, and reset those that have none."""
        # Without YaRN's frequencies, MLA still scales its scores by the factor and mscale_all_dim.
        scales_mla_scores = is_mla and self.mscale_all_dim > 0
        if not asks_for_yarn and not scales_mla_scores:
            reset(self, *YARN)
            return
        require_order(self, "yarn_beta_slow", "yarn_beta_fast")
        if self.rotary_scaling_factor < 1:
            raise UserError("give a --rotary-scaling-factor from 1 up")

        if self.rotary_scaling_factor == 1:
            reset(self, *YARN)
        elif not asks_for_yarn:
            reset(self, *YARN_RAMP)
        elif is_mla:
            reset(self, "rope_type")  # YaRN is the default of MLA
        else:
            assign(self, rope_type="yarn")

    def _normalise_other_scaling(self) -> None:
        """Refuse YaRN beside another scaling of RoPE, and reset the factors that are not in use."""
        if not self.use_rope_scaling:
            reset(self, "rope_scaling_factor")
        has_yarn = self.rotary_scaling_factor > 1
        has_other = self.use_rope_scaling or self.rotary_seq_len_interpolation_factor > 1
        if has_yarn and has_other:
            raise UserError(
                "YaRN goes with neither --use-rope-scaling nor "
                "--rotary-seq-len-interpolation-factor; keep one way to stretch"
            )
        is_scaled = has_yarn or has_other
        if self.window_rotary_base == self.rotary_base and not is_scaled:
            reset(self, "window_rotary_base")

    def _normalise_window(self, layers: int) -> None:
        """Spell the window as ("L", "0"), and its layers as a 0 or 1 each, or () for all."""
        earlier_tokens = _parse_window(self.window_size)
        pattern = layer_pattern(
            "--window-attn-skip-freq", self.window_attn_skip_freq, layers, _is_not_every_nth
        )
        if earlier_tokens is None or set(pattern) == {"0"}:
            reset(self, "window_size", "window_attn_skip_freq", "window_rotary_base")
            return
        assign(self, window_size=(str(earlier_tokens), "0"))
        assign(self, window_attn_skip_freq=pattern if "0" in pattern else ())


def _is_not_every_nth(layer: int, n: int) -> bool:
    return not is_every_nth(layer, n)


def _parse_window(words: tuple[str, ...]) -> int | None:
    """Read --window-size as the number of earlier tokens that a token sees; None for no limit."""
    text = ",".join(words)
    if not text:
        return None
    match = _WINDOW.fullmatch(text)
    if not match or int(match["left"]) > limits.LENGTH:
        raise UserError(
            f"--window-size {text:.60} is not L,0, for L earlier tokens (at most "
            f"{limits.LENGTH:,}) and no later ones; give, for example, 4095,0"
        )
    if match["left"] == "-1":
        return None
    return int(match["left"])


def inherited(values: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return a saved model's flag `values`, without its RoPE scaling if `given` asks for another.

    A model that has YaRN keeps YaRN's other settings when it is given a new factor.
    """
    asks_for_yarn = given.get("rotary_scaling_factor", 1) > 1
    asks_for_interpolation = given.get("rotary_seq_len_interpolation_factor", 1) > 1
    asks_for_llama3 = given.get("use_rope_scaling")
    if not (asks_for_yarn or asks_for_interpolation or asks_for_llama3):
        return values
    dropped = ["rotary_seq_len_interpolation_factor", "use_rope_scaling"]
    if not asks_for_yarn:
        dropped += YARN
    return values | {name: getattr(Positions, name) for name in dropped}
