"""How a token knows its place, and how far back it sees."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from megatron_lite import limits
from megatron_lite.flags.flag import defaults_of, flag
from megatron_lite.flags.patterns import is_marked, layer_pattern
from megatron_lite.messages import UserError

YARN_SHAPE = (
    "yarn_original_max_position_embeddings", "yarn_beta_fast", "yarn_beta_slow",
    "yarn_correction_range_round_to_int",
)  # fmt: skip
YARN = ("rope_type", "rotary_scaling_factor", "mscale", "mscale_all_dim", *YARN_SHAPE)
STRETCHING = (*YARN, "rotary_seq_len_interpolation_factor")
ROTATION = (*STRETCHING, "use_rope_scaling", "rope_scaling_factor", "rotary_base",
            "window_rotary_base")  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Positions:
    """Positions and windows."""

    position_embedding_type: str = flag(
        "learned_absolute",
        "how positions enter; yarn is rope with --rope-type yarn",
        choices=("learned_absolute", "rope", "yarn", "none"),
    )
    rotary_base: float = flag(10000.0, "base of the rotary wavelengths", above=0)
    rotary_percent: float = flag(1.0, "share of each head that is rotated", above=0, at_most=1)
    rotary_interleaved: bool = flag(False, "rotate neighbouring dimensions, not i with i + d/2")
    no_rope_freq: tuple[str, ...] = flag(
        (), "layers with no rotation: N for the Nth, the 2Nth and so on, or a 0 or 1 for each"
    )
    rotary_seq_len_interpolation_factor: float = flag(
        1.0, "stretch all wavelengths by this", at_least=1, at_most=2**31
    )
    use_rope_scaling: bool = flag(False, "stretch long wavelengths by Llama 3's rule")
    rope_scaling_factor: float = flag(8.0, "that rule's factor", at_least=1)

    rope_type: str | None = flag(
        None,
        "yarn stretches the long wavelengths, and is the default of latent attention",
        choices=("rope", "yarn"),
    )
    rotary_scaling_factor: float = flag(1.0, "by this factor, s", at_least=0, at_most=2**31)
    mscale: float = flag(
        1.0, "rotated dimensions grow by 1 + ln(s) / 10 times this", at_least=0, at_most=100
    )
    mscale_all_dim: float = flag(
        0.0,
        "and shrink by the same for this; in latent attention, the others grow so instead",
        at_least=0,
        at_most=100,
    )
    yarn_original_max_position_embeddings: int = flag(
        4096, "the context before stretching", at_least=1, at_most=2**31
    )
    yarn_beta_fast: float = flag(
        32.0, "what turns more often in it is not stretched", at_least=1e-6, at_most=2**31
    )
    yarn_beta_slow: float = flag(
        1.0, "what turns less often is stretched in full", at_least=1e-6, at_most=2**31
    )
    yarn_correction_range_round_to_int: bool = flag(
        True,
        "let the ramp between those begin and end between two dimensions",
        names=("--no-yarn-correction-range-round-to-int",),
    )

    window_size: tuple[str, ...] = flag((), "L,0: a token sees itself and the L before it")
    window_attn_skip_freq: tuple[str, ...] = flag(
        (), "N: the Nth layer, the 2Nth and so on see all; or for each, 1 if it has the window"
    )
    window_rotary_base: float = flag(
        0.0, "a base for the layers with the window, which are then never stretched", at_least=0
    )

    def window_of(self, layer: int) -> int:
        """The tokens that one sees, with itself; 0 for all."""
        has_window = self.window_size and is_marked(self.window_attn_skip_freq, layer, True)
        return int(self.window_size[0]) + 1 if has_window else 0

    def skips_rotation(self, layer: int) -> bool:
        return is_marked(self.no_rope_freq, layer, False)

    def yarn_gain(self, mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(self.rotary_scaling_factor)

    @property
    def is_yarn(self) -> bool:
        return self.rotary_scaling_factor > 1 and self.rope_type != "rope"

    @property
    def stretch(self) -> float:
        return self.rotary_scaling_factor * self.rotary_seq_len_interpolation_factor

    def _canonical_positions(self, layers: int, is_latent: bool) -> dict[str, Any]:
        kind, defaults = self.position_embedding_type, defaults_of(Positions)
        rope_type = self.rope_type or ("yarn" if kind == "yarn" or is_latent else "rope")
        if kind == "yarn" and rope_type == "rope":
            raise UserError("--position-embedding-type yarn and --rope-type rope differ; keep one")
        # Latent attention has rotations of its own.
        kind = "rope" if kind == "yarn" or (is_latent and kind == "none") else kind
        if rope_type == "yarn" and kind != "rope" and not is_latent:
            raise UserError(
                "--rope-type yarn needs --multi-latent-attention or --position-embedding-type rope"
            )
        skips = layer_pattern("--no-rope-freq", self.no_rope_freq, layers, _is_last_of)
        kind = "none" if kind == "rope" and set(skips) == {"1"} and not is_latent else kind
        canonical = self._canonical_window(layers)
        canonical["position_embedding_type"] = kind
        if kind != "rope" and not is_latent:
            return defaults | canonical | {"window_rotary_base": 0.0}
        canonical |= self._canonical_yarn(rope_type == "yarn", is_latent)
        canonical["no_rope_freq"] = skips if "1" in skips else ()
        if not self.use_rope_scaling:
            canonical["rope_scaling_factor"] = defaults["rope_scaling_factor"]
        has_yarn = canonical.get("rotary_scaling_factor", self.rotary_scaling_factor) > 1
        has_other = self.use_rope_scaling or self.rotary_seq_len_interpolation_factor > 1
        if has_yarn and has_other:
            raise UserError(
                "YaRN goes with neither --use-rope-scaling nor "
                "--rotary-seq-len-interpolation-factor; keep one way to stretch"
            )
        if self.window_rotary_base == self.rotary_base and not (has_yarn or has_other):
            canonical["window_rotary_base"] = 0.0
        return canonical

    def _canonical_yarn(self, is_asked_for: bool, is_latent: bool) -> dict[str, Any]:
        # Without YaRN, latent attention still scales its scores by `mscale_all_dim`.
        is_used = is_asked_for or (is_latent and self.mscale_all_dim)
        if is_used and (
            self.rotary_scaling_factor < 1 or self.yarn_beta_fast < self.yarn_beta_slow
        ):
            raise UserError(
                "give a --rotary-scaling-factor from 1 up, and a --yarn-beta-fast from "
                "--yarn-beta-slow up"
            )
        if not is_used or self.rotary_scaling_factor == 1:
            return {name: getattr(Positions, name) for name in YARN}
        if not is_asked_for:
            return {name: getattr(Positions, name) for name in YARN_SHAPE}
        return {"rope_type": None if is_latent else "yarn"}

    def _canonical_window(self, layers: int) -> dict[str, Any]:
        text = ",".join(self.window_size) or "-1"
        found = re.fullmatch(r"[(\[ ,]*(-1|[0-9]{1,9})([ ,]+(0|-1))?[ ,)\]]*", text)
        if not found or int(found[1]) > limits.LENGTH:
            raise UserError(
                f"--window-size {text:.60} is not L,0, for L earlier tokens (at most "
                f"{limits.LENGTH:,}) and no later ones; give, for example, 4095,0"
            )
        pattern = layer_pattern(
            "--window-attn-skip-freq", self.window_attn_skip_freq, layers,
            lambda layer, n: not _is_last_of(layer, n),
        )  # fmt: skip
        if found[1] == "-1" or set(pattern) == {"0"}:
            return {"window_size": (), "window_attn_skip_freq": (), "window_rotary_base": 0.0}
        return {
            "window_size": (str(int(found[1])), "0"),
            "window_attn_skip_freq": pattern if "0" in pattern else (),
        }


def inherited(values: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A model's flags, less its own way to stretch where `given` asks for another."""
    linear, llama3 = ways = "rotary_seq_len_interpolation_factor", "use_rope_scaling"
    has_yarn = given.get("rotary_scaling_factor", 1) > 1
    if has_yarn or given.get(linear, 1) > 1 or given.get(llama3):
        names = [*ways, *(() if has_yarn else YARN)]
        return values | {name: getattr(Positions, name) for name in names}
    return values


def _is_last_of(layer: int, n: int) -> bool:
    return (layer + 1) % n == 0
