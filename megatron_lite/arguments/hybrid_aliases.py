"""The other ways in which Megatron's scripts spell a hybrid, and their translation to one way.

Afterwards `hybrid_layer_pattern` has only the layers and the | between pipeline chunks. The counts
of layers and of MTP's depths, and the layers of one depth, are in flags of their own.
"""

import re
from dataclasses import dataclass
from typing import Any

from megatron_lite import limits
from megatron_lite.arguments.flag import dashed, flag
from megatron_lite.arguments.flags.hybrid import (
    ATTENTION,
    DENSE_MLP,
    LATENT_ATTENTION,
    MAMBA,
    PATTERN,
    require_known_symbols,
)
from megatron_lite.messages import UserError, log

# The words of a --spec that names Megatron's own stack of hybrid layers.
STACK_MODULES = (
    "megatron.core.models.mamba.mamba_layer_specs",
    "megatron.core.models.hybrid.hybrid_layer_specs",
)
STACK_NAMES = ("mamba_stack_spec", "hybrid_stack_spec")


@dataclass(frozen=True, kw_only=True)
class HybridAliases:
    """Other spellings of a hybrid.

    `translate_hybrid` replaces each by the flags that it stands for, before anything reads it.
    """

    spec: tuple[str, ...] = flag(
        (),
        f"only Megatron's own stack of hybrid layers, such as {STACK_MODULES[0]} "
        f"{STACK_NAMES[0]}; without a pattern or ratios, every layer is Mamba-2",
    )
    hybrid_attention_ratio: float = flag(
        0.0,
        f"stands for a {PATTERN} of Mamba-2 in which this share of the layers, evenly spread, is "
        "attention",
        at_most=1,
    )
    hybrid_mlp_ratio: float = flag(
        0.0,
        f"stands for a {PATTERN} of Mamba-2 in which this share of the layers, evenly spread, is "
        "MLPs",
        at_most=1,
    )
    no_weight_decay_cond_type: str | None = flag(
        None,
        "stands for --apply-wd-to-qk-layernorm",
        choices=("apply_wd_to_qk_layernorm", "qwen3_next"),
    )


def translate_hybrid(values: dict[str, Any]) -> None:
    """Replace the aliases among the given flags, and take a layer pattern apart."""
    if values.pop("no_weight_decay_cond_type", None):
        values["apply_wd_to_qk_layernorm"] = True
    _translate_ratios(values, names_stack(values.pop("spec", ())))
    if values.get("hybrid_layer_pattern"):
        _translate_pattern(values)


def chunk_sizes(pattern: str) -> tuple[int, ...]:
    """The number of layers in each pipeline chunk of a pattern; none if it has no |."""
    if "|" not in pattern:
        return ()
    return tuple(len(chunk) for chunk in pattern.split("|"))


def pattern_of_ratios(layers: int, attention_ratio: float, mlp_ratio: float) -> str:
    """Spread attention, and then MLPs, among layers of Mamba-2, just where Megatron does."""
    attentions = round(layers * attention_ratio)
    mlps = round(layers * mlp_ratio)
    symbols = [MAMBA] * layers
    _spread(symbols, ATTENTION, gap=(layers - attentions) / (attentions + 1))
    if mlps:
        _spread(symbols, DENSE_MLP, gap=(layers - attentions - mlps) / mlps)
    return "".join(symbols)


def _spread(symbols: list[str], symbol: str, gap: float) -> None:
    """Put `symbol` in the place of a Mamba-2 layer, each time that `gap` of those have passed."""
    to_pass = gap
    for layer, present in enumerate(symbols):
        if present != MAMBA:
            continue
        if to_pass < 0.5:
            symbols[layer] = symbol
            to_pass += gap
        else:
            to_pass -= 1


def names_stack(spec: tuple[str, ...]) -> bool:
    """Whether a --spec is given. Refuses any but Megatron's own stack of hybrid layers."""
    if not spec:
        return False
    if len(spec) == 2 and spec[0] in STACK_MODULES and spec[1] in STACK_NAMES:
        return True
    raise UserError(
        f"--spec {' '.join(spec):.200} is refused: parts of the model are swapped by --recipe; "
        "remove it"
    )


def _translate_ratios(values: dict[str, Any], is_stack: bool) -> None:
    """Make a pattern of the ratios. Megatron's stack with neither has Mamba-2 in every layer."""
    attention_ratio = values.pop("hybrid_attention_ratio", 0.0)
    mlp_ratio = values.pop("hybrid_mlp_ratio", 0.0)
    has_ratios = attention_ratio or mlp_ratio
    ratios = "--hybrid-attention-ratio and --hybrid-mlp-ratio"
    if values.get("hybrid_layer_pattern"):
        if has_ratios:
            log.warning("%s have no effect beside %s", ratios, PATTERN)
        return
    if attention_ratio + mlp_ratio > 1:
        raise UserError(f"{ratios} add up to more than 1; lower one")
    if has_ratios and "num_layers" not in values:
        raise UserError(f"{ratios} need --num-layers")
    if (has_ratios or is_stack) and "num_layers" in values:
        layers = values["num_layers"]
        values["hybrid_layer_pattern"] = pattern_of_ratios(layers, attention_ratio, mlp_ratio)


def _translate_pattern(values: dict[str, Any]) -> None:
    """Set the flags that a pattern implies, and leave only its layers and chunks in it."""
    pattern = re.sub(r"[\s'\"]", "", values["hybrid_layer_pattern"])
    main, *depths = pattern.split("/")
    layers = main.replace("|", "")
    if not 1 <= len(layers) <= limits.LAYERS:
        raise UserError(f"{PATTERN} has {len(layers):,} layers; give from 1 to {limits.LAYERS:,}")
    require_known_symbols(layers)
    values["hybrid_layer_pattern"] = main
    _take_from_pattern(values, "num_layers", len(layers))

    if depths:
        if len(set(depths)) > 1 or not depths[0] or "|" in depths[0]:
            raise UserError(
                f"each depth of multi-token prediction in {PATTERN} must have the same layers, "
                "and no |; write it as in 'M-|M*-/*-/*-'"
            )
        _take_from_pattern(values, "mtp_num_layers", len(depths))
        _take_from_pattern(values, "mtp_hybrid_override_pattern", depths[0])

    symbols = layers + values.get("mtp_hybrid_override_pattern", "")
    if ATTENTION not in symbols and LATENT_ATTENTION not in symbols:
        values.setdefault("num_attention_heads", 1)  # which every other model must be given


def _take_from_pattern(values: dict[str, Any], name: str, value: int | str) -> None:
    """Set a flag that the pattern decides. As in Megatron, another value gives way to it."""
    if values.get(name, value) != value:
        log.warning(
            "%s %s has no effect, since %s has %s", dashed(name), values[name], PATTERN, value
        )
    values[name] = value
