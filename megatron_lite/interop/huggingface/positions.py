"""The keys of `config.json` for RoPE, its scaling and sliding windows, both ways.

transformers 4 calls the scaling `rope_scaling`, and transformers 5 `rope_parameters`. A family
whose sliding layers have a base of their own, such as Gemma 3, has a table there for each type
of layer.
"""

import math
from typing import Any

from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.model_spec import FlagValues
from megatron_lite.config.model import yarn_gain
from megatron_lite.interop.huggingface.family import Config, Family, require_values
from megatron_lite.interop.huggingface.layer_types import FULL, SLIDING, read_types
from megatron_lite.messages import log

ORIGINAL_CONTEXT = "original_max_position_embeddings"
LOCAL_BASE = "rope_local_base_freq"  # the RoPE base of the layers with a sliding window
# Our `--use-rope-scaling` has Llama 3's constants built in.
LLAMA3_CONSTANTS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL_CONTEXT: 8192}
ROTATED_SHARE = "partial_rotary_factor"  # of a head's dimensions
# Every key that takes part in saying what RoPE does, and likewise which layers have a window.
ROPE_KEYS = (
    "rope_parameters",
    "rope_scaling",
    "rope_theta",
    LOCAL_BASE,
    ORIGINAL_CONTEXT,
    ROTATED_SHARE,
)
WINDOW_KEYS = (
    "sliding_window",
    "layer_types",
    "sliding_window_pattern",
    "_sliding_window_pattern",
    "use_sliding_window",
)


def position_flags(config: Config, family: Family) -> FlagValues:
    """The flags of RoPE and sliding windows that a config.json describes."""
    flags: FlagValues = {}
    if family.has("rope_theta"):
        flags |= _rope_flags(config, family)
    if family.has("no_rope_layers"):  # in spite of its name, a 1 marks a layer with RoPE
        marks = config["no_rope_layers"][: config["num_hidden_layers"]]
        flags["no_rope_freq"] = [str([int(not has_rope) for has_rope in marks])]
    if family.has("sliding_window") and config["sliding_window"] is not None:
        flags |= _window_flags(config, family)
    return flags


def position_config(architecture: Architecture, family: Family) -> dict[str, Any]:
    """The keys of RoPE and sliding windows, spelled as transformers 4 and 5, and vLLM, all read."""
    config: dict[str, Any] = {}
    if family.has("rope_theta"):
        config |= _rope_config(architecture, family)
    if family.has("sliding_window"):
        config |= _window_config(architecture, family)
    return config


def _rope_config(architecture: Architecture, family: Family) -> dict[str, Any]:
    """The keys of RoPE."""
    base: float | None = architecture.rotary_base
    if family.may_lack_rope and not architecture.is_rotary:
        base = None
    scaling = _scaling_config(architecture)
    config: dict[str, Any] = {"rope_theta": base, "rope_scaling": scaling}
    if family.has(ROTATED_SHARE):
        config[ROTATED_SHARE] = architecture.rotary_percent
    if family.has(LOCAL_BASE):
        config[LOCAL_BASE] = architecture.window_rotary_base or base
    if family.has("no_rope_layers"):
        config["no_rope_layers"] = [
            int(architecture.is_rotary and not architecture.skips_rotation(layer))
            for layer in range(architecture.num_layers)
        ]

    if family.has("rope_parameters"):  # without this table, it would get another RoPE
        table = {"rope_type": "default", "rope_theta": base, **(scaling or {})}
        config["rope_parameters"] = table
        if family.has_rope_by_layer_type:
            config["rope_parameters"] = {FULL: table, SLIDING: _window_table(architecture, table)}
    return config


def _window_table(architecture: Architecture, full_table: Config) -> Config:
    """The table of RoPE's parameters in the layers with a sliding window."""
    if architecture.window_rotary_base:
        return {"rope_type": "default", "rope_theta": architecture.window_rotary_base}
    return dict(full_table)


def _window_config(architecture: Architecture, family: Family) -> dict[str, Any]:
    """The keys of the sliding window's size, and of the layers that have it."""
    windows = [architecture.window_of(layer) for layer in range(architecture.num_layers)]
    config: dict[str, Any] = {"sliding_window": max(windows) or None}
    if family.has("sliding_window_pattern") or "layer_types" in family.derived:
        # Such a model builds the mask of a window even if no layer slides.
        config["sliding_window"] = max(windows) or family.keys["sliding_window"]
        config["layer_types"] = [SLIDING if window else FULL for window in windows]
    if family.has("sliding_window_pattern"):
        config |= _pattern_config(windows)
    if family.has("use_sliding_window"):
        config["use_sliding_window"] = any(windows)
    return config


def _rope_flags(config: Config, family: Family) -> FlagValues:
    """The flags of RoPE's base and scaling. As in transformers, `rope_scaling` has priority."""
    parameters = config.get("rope_parameters") or {}
    scaling = config.get("rope_scaling") or {}
    if not isinstance(parameters, dict) or not isinstance(scaling, dict):
        raise ValueError("give its rotary scaling as one table, in rope_parameters or rope_scaling")

    if family.has_rope_by_layer_type:
        rope = {**config, **(parameters.get(FULL) or {}), **scaling}
        rope["truncate"] = parameters.get("truncate", True)  # transformers looks nowhere else
    else:
        table = scaling or parameters
        rope = {**config, **table.get(FULL, table)}
        if config.get(ORIGINAL_CONTEXT):
            rope[ORIGINAL_CONTEXT] = config[ORIGINAL_CONTEXT]
    if family.may_lack_rope and rope["rope_theta"] is None:
        return {"position_embedding_type": "none"}
    flags = _table_flags(rope, family)

    base = flags["rotary_base"]
    if not family.has_rope_by_layer_type and parameters.get("rope_theta", base) != base:
        log.warning(
            "config.json's rope_scaling replaces its rope_parameters, as in transformers, so the "
            "base is %g; to keep %s, put rope_theta into rope_scaling",
            base,
            parameters["rope_theta"],
        )
    if family.has_rope_by_layer_type:
        flags |= _window_rope_flags(config, family, flags)
    return flags


def _table_flags(rope: Config, family: Family) -> FlagValues:
    """The flags for one table of RoPE's parameters."""
    flags = {"rotary_base": float(rope["rope_theta"]), **_scaling_flags(rope)}
    if family.has(ROTATED_SHARE):
        flags["rotary_percent"] = float(rope[ROTATED_SHARE] or 1)
    else:
        require_values(rope, {ROTATED_SHARE: 1.0})
    return flags


def _window_rope_flags(config: Config, family: Family, full_flags: FlagValues) -> FlagValues:
    """The flag of the sliding layers' own base. Their RoPE is the full layers', or is unscaled."""
    parameters = config.get("rope_parameters") or {}
    table = parameters.get(SLIDING) or {}
    rope = {"max_position_embeddings": config["max_position_embeddings"], **table}
    rope["truncate"] = parameters.get("truncate", True)
    if family.has(LOCAL_BASE):
        rope.setdefault("rope_theta", config[LOCAL_BASE])
    elif "rope_theta" not in table:
        rope["rope_theta"] = family.keys["rope_theta"]
        if config["rope_theta"] != rope["rope_theta"]:
            raise ValueError(
                f"its sliding layers get its rope_theta in transformers 4, and "
                f"{rope['rope_theta']:g} in transformers 5; give theirs in rope_parameters"
            )
    if not family.has(LOCAL_BASE) and _table_flags(rope, family) == full_flags:
        return {}
    require_values(rope, {"rope_type": "default", "type": "default", ROTATED_SHARE: 1.0})
    return {"window_rotary_base": float(rope["rope_theta"])}


def _scaling_flags(rope: Config) -> FlagValues:
    """The flags of the RoPE scaling that a table of RoPE's parameters names."""
    rope_type = rope.get("rope_type") or rope.get("type") or "default"
    if rope_type == "default":
        return {}
    if rope_type == "linear":
        return {"rotary_seq_len_interpolation_factor": float(rope["factor"])}
    if rope_type == "llama3":
        with_context = {ORIGINAL_CONTEXT: rope["max_position_embeddings"], **rope}
        require_values(with_context, LLAMA3_CONSTANTS)
        return {"use_rope_scaling": True, "rope_scaling_factor": float(rope["factor"])}
    if rope_type == "yarn":
        return _yarn_flags(rope)
    raise ValueError(f"its rope_type is {rope_type!r}; default, linear, llama3 and yarn are known")


def _yarn_flags(rope: Config) -> FlagValues:
    """The flags of YaRN (Peng et al., 2023, https://arxiv.org/abs/2309.00071)."""
    mscale = float(rope.get("mscale") or 0)
    mscale_all_dim = float(rope.get("mscale_all_dim") or 0)
    if mscale_all_dim and not mscale:
        raise ValueError("its YaRN has an mscale_all_dim and no mscale")
    if not mscale_all_dim:  # transformers reads the two only together
        mscale = 1.0
    context = rope.get(ORIGINAL_CONTEXT) or rope["max_position_embeddings"]
    factor = float(rope["factor"] or rope["max_position_embeddings"] / context)
    gain = yarn_gain(factor, mscale) / yarn_gain(factor, mscale_all_dim)
    stated_gain = rope.get("attention_factor")
    if stated_gain is not None and not math.isclose(stated_gain, gain, rel_tol=1e-6):
        raise ValueError(
            f"its attention_factor is {stated_gain}, and only YaRN's own {gain} is known"
        )
    return {
        "rope_type": "yarn",
        "rotary_scaling_factor": factor,
        "mscale": mscale,
        "mscale_all_dim": mscale_all_dim,
        "yarn_original_max_position_embeddings": context,
        "yarn_beta_fast": float(rope.get("beta_fast") or 32),
        "yarn_beta_slow": float(rope.get("beta_slow") or 1),
        "yarn_correction_range_round_to_int": bool(rope.get("truncate", True)),
    }


def _window_flags(config: Config, family: Family) -> FlagValues:
    """The flags of the sliding window's size, and of the layers that have it."""
    window = config["sliding_window"]
    if type(window) is not int or window < 1:
        raise ValueError(f"its sliding_window is {window!r}, where a positive number belongs")

    pattern = "0"  # every layer slides
    if family.has("layer_types") and config["layer_types"]:
        kinds = read_types(config, "layer_types", (FULL, SLIDING))
        pattern = str([int(kind == SLIDING) for kind in kinds])
    elif family.has("sliding_window_pattern"):
        pattern = str(config["sliding_window_pattern"])
    # transformers counts the token itself, and Megatron only those before it.
    return {"window_size": [str(window - 1)], "window_attn_skip_freq": [pattern]}


def _pattern_config(windows: list[int]) -> dict[str, int]:
    """`sliding_window_pattern`, for loaders that know no `layer_types`, if a number can say it."""
    period = [*windows, 0].index(0) + 1  # up to the first full layer
    for number, window in enumerate(windows, start=1):
        if bool(window) != bool(number % period):
            return {}
    return {"sliding_window_pattern": period}


def _scaling_config(architecture: Architecture) -> dict[str, Any] | None:
    """The value of `rope_scaling` for a model: Llama 3's, YaRN, linear or none."""
    if architecture.use_rope_scaling:
        factor = architecture.rope_scaling_factor
        return {"rope_type": "llama3", "factor": factor, **LLAMA3_CONSTANTS}
    if architecture.rotary_scaling_factor != 1:
        return _yarn_config(architecture)
    if architecture.rotary_seq_len_interpolation_factor > 1:
        return {"rope_type": "linear", "factor": architecture.rotary_seq_len_interpolation_factor}
    return None


def _yarn_config(architecture: Architecture) -> dict[str, Any]:
    config = {
        "rope_type": "yarn",
        "factor": architecture.rotary_scaling_factor,
        ORIGINAL_CONTEXT: architecture.yarn_original_max_position_embeddings,
        "beta_fast": architecture.yarn_beta_fast,
        "beta_slow": architecture.yarn_beta_slow,
    }
    if architecture.mscale_all_dim:
        config["mscale"] = architecture.mscale
        config["mscale_all_dim"] = architecture.mscale_all_dim
    if not architecture.yarn_correction_range_round_to_int:
        config["truncate"] = False
    return config
