"""What `config.json` says of rotary positions and windows, both ways.

transformers 4 spells the scaling `rope_scaling`, and 5 `rope_parameters`. Gemma 3 has a table there
for each type of layer.
"""

from collections.abc import Mapping
from typing import Any

from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.interop.huggingface.families import GEMMA3, MIXTRAL, Family, require_values
from megatron_lite.messages import log

ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 8192}
FULL, SLIDING = LAYER_TYPES = "full_attention", "sliding_attention"


def position_flags(config: Mapping[str, Any], family: Family) -> dict[str, Any]:
    new, old = (config.get(key) or {} for key in ("rope_parameters", "rope_scaling"))
    if not isinstance(new, dict) or not isinstance(old, dict):
        raise ValueError("give its rotary scaling as one table, in rope_parameters or rope_scaling")
    given = {**new, FULL: (new.get(FULL) or {}) | old} if family is GEMMA3 else old or new
    rope = {**config, **given.get(FULL, given)}
    if (context := config.get(ORIGINAL)) and family is not GEMMA3:
        rope[ORIGINAL] = context
    values = _rotary_flags(rope)
    if (base := new.get("rope_theta", values["rotary_base"])) != values["rotary_base"]:
        log.warning(
            "config.json's rope_scaling replaces its rope_parameters, as in transformers, so the "
            "base is %g; to keep %s, put rope_theta into rope_scaling", values["rotary_base"], base,
        )  # fmt: skip
    if family is GEMMA3:
        local = {"rope_theta": config["rope_local_base_freq"], **(given.get(SLIDING) or {})}
        require_values(local, {"rope_type": "default", "partial_rotary_factor": 1.0})
        values["window_rotary_base"] = float(local["rope_theta"])
    if "sliding_window" in family.defaults and config["sliding_window"] is not None:
        if type(window := config["sliding_window"]) is not int or window < 1:
            raise ValueError(f"its sliding_window is {window!r}, where a positive number belongs")
        pattern = [config.get("sliding_window_pattern", 0) if family is GEMMA3 else 0]
        if family is not MIXTRAL and (kinds := config.get("layer_types")):
            if not set(kinds) <= {*LAYER_TYPES}:
                raise ValueError(f"its layer_types has others than {FULL} and {SLIDING}")
            pattern = [[LAYER_TYPES.index(kind) for kind in kinds]]
        values |= {"window_size": [str(window - 1)], "window_attn_skip_freq": map(str, pattern)}
    return values


def _rotary_flags(rope: Mapping[str, Any]) -> dict[str, Any]:
    require_values(rope, {"partial_rotary_factor": 1.0})
    values: dict[str, Any] = {"rotary_base": float(rope.get("rope_theta", 10_000))}
    match rope.get("rope_type") or rope.get("type") or "default":
        case "default":
            return values
        case "linear":
            return values | {"rotary_seq_len_interpolation_factor": float(rope["factor"])}
        case "llama3":
            require_values({ORIGINAL: rope["max_position_embeddings"], **rope}, LLAMA3)
            return values | {"use_rope_scaling": True, "rope_scaling_factor": float(rope["factor"])}
        case "yarn":
            return values | _yarn_flags(rope)
        case kind:
            raise ValueError(
                f"its rope_type is {kind!r}; default, linear, llama3 and yarn are known"
            )


def _yarn_flags(rope: Mapping[str, Any]) -> dict[str, Any]:
    require_values(rope, {"attention_factor": None})
    mscale, everywhere = (float(rope.get(key) or 0) for key in ("mscale", "mscale_all_dim"))
    if everywhere and not mscale:
        raise ValueError("its YaRN has an mscale_all_dim and no mscale")
    context = rope.get(ORIGINAL) or rope["max_position_embeddings"]
    return {
        "rope_type": "yarn",
        "rotary_scaling_factor": float(rope["factor"] or rope["max_position_embeddings"] / context),
        "mscale": mscale if everywhere else 1.0,  # as transformers reads it
        "mscale_all_dim": everywhere,
        "yarn_original_max_position_embeddings": context,
        "yarn_beta_fast": float(rope.get("beta_fast") or 32),
        "yarn_beta_slow": float(rope.get("beta_slow") or 1),
        "yarn_correction_range_round_to_int": bool(rope.get("truncate", True)),
    }


def position_config(architecture: Architecture, family: Family) -> dict[str, Any]:
    """In the spelling that transformers 4 and 5, and vLLM, all read."""
    config = {"rope_theta": architecture.rotary_base, "rope_scaling": _scaling(architecture)}
    windows = [architecture.window_of(layer) for layer in range(architecture.num_layers)]
    if family is GEMMA3:
        return config | {
            "sliding_window": max(windows) or family.defaults["sliding_window"],
            "layer_types": [LAYER_TYPES[window > 0] for window in windows],
            "rope_local_base_freq": architecture.window_rotary_base or architecture.rotary_base,
        }
    has_window = "sliding_window" in family.defaults
    return config | ({"sliding_window": max(windows) or None} if has_window else {})


def _scaling(architecture: Architecture) -> dict[str, Any] | None:
    if architecture.use_rope_scaling:
        return {"rope_type": "llama3", "factor": architecture.rope_scaling_factor, **LLAMA3}
    if architecture.rotary_scaling_factor == 1:
        factor = architecture.rotary_seq_len_interpolation_factor
        return {"rope_type": "linear", "factor": factor} if factor > 1 else None
    scales = {"mscale": architecture.mscale, "mscale_all_dim": architecture.mscale_all_dim}
    return {
        "rope_type": "yarn",
        "factor": architecture.rotary_scaling_factor,
        ORIGINAL: architecture.yarn_original_max_position_embeddings,
        "beta_fast": architecture.yarn_beta_fast,
        "beta_slow": architecture.yarn_beta_slow,
        **(scales if architecture.mscale_all_dim else {}),
        **({} if architecture.yarn_correction_range_round_to_int else {"truncate": False}),
    }
