"""Position embeddings, ways to stretch rotary ones over a longer context, and sliding windows."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from megatron_lite import limits
from megatron_lite.arguments.flag import INT32, assign, flag, require_order, reset
from megatron_lite.arguments.patterns import is_marked, layer_pattern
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
        1.0, "stretch all wavelengths by this", **INT32
    )
    use_rope_scaling: bool = flag(False, "stretch long wavelengths by Llama 3's rule")
    rope_scaling_factor: float = flag(8.0, "that rule's factor", at_least=1)

    rope_type: str | None = flag(
        None,
        "yarn stretches the long wavelengths, and is the default of latent attention",
        choices=("rope", "yarn"),
    )
    rotary_scaling_factor: float = flag(1.0, "by this factor, s", at_most=2**31)
    mscale: float = flag(1.0, "rotated dimensions grow by 1 + ln(s) / 10 times this", at_most=100)
    mscale_all_dim: float = flag(
        0.0,
        "and shrink by the same for this; in latent attention, the others grow so instead",
        at_most=100,
    )
    yarn_original_max_position_embeddings: int = flag(
        4096, "the context before stretching", **INT32
    )
    yarn_beta_fast: float = flag(
        32.0, "what turns more often in it is not stretched", at_least=1e-6, at_most=2**31
    )
    yarn_beta_slow: float = flag(
        1.0, "what turns less often is stretched in full", at_least=1e-6, at_most=2**31
    )
    yarn_correction_range_round_to_int: bool = flag(
        True, "let the ramp between those begin and end between two dimensions"
    )

    window_size: tuple[str, ...] = flag((), "L,0: a token sees itself and the L before it")
    window_attn_skip_freq: tuple[str, ...] = flag(
        (), "N: the Nth layer, the 2Nth and so on see all; or for each, 1 if it has the window"
    )
    window_rotary_base: float = flag(
        0.0, "a base for the layers with the window, which are then never stretched"
    )

    def window_of(self, layer: int) -> int:
        """The tokens that one sees, with itself; 0 for all."""
        has_window = self.window_size and is_marked(self.window_attn_skip_freq, layer, True)
        return int(self.window_size[0]) + 1 if has_window else 0

    def skips_rotation(self, layer: int) -> bool:
        return is_marked(self.no_rope_freq, layer, False)

    @property
    def is_yarn(self) -> bool:
        return self.rotary_scaling_factor > 1 and self.rope_type != "rope"

    @property
    def stretch(self) -> float:
        return self.rotary_scaling_factor * self.rotary_seq_len_interpolation_factor

    def _normalise_positions(self, layers: int, is_latent: bool) -> None:
        self._normalise_window(layers)
        kind = self.position_embedding_type
        rope_type = self.rope_type or ("yarn" if kind == "yarn" or is_latent else "rope")
        if kind == "yarn" and rope_type == "rope":
            raise UserError("--position-embedding-type yarn and --rope-type rope differ; keep one")
        if kind == "yarn" or (is_latent and kind == "none"):  # latent attention always rotates
            kind = "rope"
        if rope_type == "yarn" and kind != "rope" and not is_latent:
            raise UserError(
                "--rope-type yarn needs --multi-latent-attention or --position-embedding-type rope"
            )
        words = self.no_rope_freq
        skips = layer_pattern("--no-rope-freq", words, layers, lambda i, n: (i + 1) % n == 0)
        if kind == "rope" and set(skips) == {"1"} and not is_latent:
            kind = "none"
        assign(self, position_embedding_type=kind, no_rope_freq=skips if "1" in skips else ())
        if kind == "rope" or is_latent:
            self._normalise_stretching(rope_type == "yarn", is_latent)
        else:
            reset(self, *ROTATION, "rotary_percent", "rotary_interleaved", "no_rope_freq")

    def _normalise_stretching(self, asks_for_yarn: bool, is_latent: bool) -> None:
        # Without YaRN, latent attention still scales its scores by `mscale_all_dim`.
        uses_factor = asks_for_yarn or (is_latent and self.mscale_all_dim)
        if uses_factor:
            require_order(self, "yarn_beta_slow", "yarn_beta_fast")
            if self.rotary_scaling_factor < 1:
                raise UserError("give a --rotary-scaling-factor from 1 up")
        if not uses_factor or self.rotary_scaling_factor == 1:
            reset(self, *YARN)
        elif asks_for_yarn:
            assign(self, rope_type=None if is_latent else "yarn")
        else:
            reset(self, *YARN_SHAPE)
        if not self.use_rope_scaling:
            reset(self, "rope_scaling_factor")
        has_yarn = self.rotary_scaling_factor > 1
        has_other = self.use_rope_scaling or self.rotary_seq_len_interpolation_factor > 1
        if has_yarn and has_other:
            raise UserError(
                "YaRN goes with neither --use-rope-scaling nor "
                "--rotary-seq-len-interpolation-factor; keep one way to stretch"
            )
        if self.window_rotary_base == self.rotary_base and not (has_yarn or has_other):
            reset(self, "window_rotary_base")

    def _normalise_window(self, layers: int) -> None:
        text = ",".join(self.window_size) or "-1"
        found = re.fullmatch(r"[(\[ ,]*(-1|[0-9]{1,9})([ ,]+(0|-1))?[ ,)\]]*", text)
        if not found or int(found[1]) > limits.LENGTH:
            raise UserError(
                f"--window-size {text:.60} is not L,0, for L earlier tokens (at most "
                f"{limits.LENGTH:,}) and no later ones; give, for example, 4095,0"
            )
        words = self.window_attn_skip_freq
        pattern = layer_pattern(
            "--window-attn-skip-freq", words, layers, lambda i, n: (i + 1) % n > 0
        )
        assign(self, window_size=(str(int(found[1])), "0"))
        assign(self, window_attn_skip_freq=pattern if "0" in pattern else ())
        if found[1] == "-1" or set(pattern) == {"0"}:
            reset(self, "window_size", "window_attn_skip_freq", "window_rotary_base")


def inherited(values: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A model's flags, less its own way to stretch where `given` asks for another."""
    linear, llama3 = ways = "rotary_seq_len_interpolation_factor", "use_rope_scaling"
    has_yarn = given.get("rotary_scaling_factor", 1) > 1
    if has_yarn or given.get(linear, 1) > 1 or given.get(llama3):
        names = [*ways, *(() if has_yarn else YARN)]
        return values | {name: getattr(Positions, name) for name in names}
    return values
