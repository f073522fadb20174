"""The keys of `config.json` for RoPE, its scaling and sliding windows, both ways.

transformers 4 calls the scaling `rope_scaling`, and transformers 5 `rope_parameters`. A family
whose sliding layers have a base of their own, such as Gemma 3, has a table there for each type
of layer.
"""

from typing import Any

from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.model_spec import FlagValues
from megatron_lite.interop.huggingface.family import Config, Family, require_values
from megatron_lite.messages import log

ORIGINAL_CONTEXT = "original_max_position_embeddings"
LOCAL_BASE = "rope_local_base_freq"  # the RoPE base of the layers with a sliding window
# Our `--use-rope-scaling` has Llama 3's constants built in.
LLAMA3_CONSTANTS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL_CONTEXT: 8192}
FULL = "full_attention"
SLIDING = "sliding_attention"
# Every key that takes part in saying what RoPE does, and likewise which layers have a window.
ROPE_KEYS = ("rope_parameters", "rope_scaling", "rope_theta", LOCAL_BASE, ORIGINAL_CONTEXT)
WINDOW_KEYS = ("sliding_window", "layer_types", "sliding_window_pattern", "_sliding_window_pattern")


def position_flags(config: Config, family: Family) -> FlagValues:
    """The flags of RoPE and sliding windows that a config.json describes."""
    flags: FlagValues = {}
    if family.has("rope_theta"):
        flags |= _rope_flags(config, family)
    if family.has("sliding_window") and config["sliding_window"] is not None:
        flags |= _window_flags(config, family)
    return flags


def position_config(architecture: Architecture, family: Family) -> dict[str, Any]:
    """The keys of RoPE and sliding windows, spelled as transformers 4 and 5, and vLLM, all read."""
    config: dict[str, Any] = {}
    if family.has("rope_theta"):
        config["rope_theta"] = architecture.rotary_base
        config["rope_scaling"] = _scaling_config(architecture)

    windows = [architecture.window_of(layer) for layer in range(architecture.num_layers)]
    if family.has("sliding_window"):
        config["sliding_window"] = max(windows) or None
    if family.has("sliding_window_pattern"):
        # Such a model builds the mask of a window even if no layer slides.
        config["sliding_window"] = max(windows) or family.keys["sliding_window"]
        config["layer_types"] = [SLIDING if window else FULL for window in windows]
        config |= _pattern_config(windows)
    if family.has(LOCAL_BASE):
        config[LOCAL_BASE] = architecture.window_rotary_base or architecture.rotary_base
    return config


def _rope_flags(config: Config, family: Family) -> FlagValues:
    """The flags of RoPE's base and scaling. As in transformers, `rope_scaling` has priority."""
    parameters = config.get("rope_parameters") or {}
    scaling = config.get("rope_scaling") or {}
    if not isinstance(parameters, dict) or not isinstance(scaling, dict):
        raise ValueError("give its rotary scaling as one table, in rope_parameters or rope_scaling")

    if family.has(LOCAL_BASE):
        rope = {**config, **(parameters.get(FULL) or {}), **scaling}
    else:
        table = scaling or parameters
        rope = {**config, **table.get(FULL, table)}
        if config.get(ORIGINAL_CONTEXT):
            rope[ORIGINAL_CONTEXT] = config[ORIGINAL_CONTEXT]
    require_values(rope, {"partial_rotary_factor": 1.0})
    base = float(rope["rope_theta"])
    flags = {"rotary_base": base, **_scaling_flags(rope)}

    if parameters.get("rope_theta", base) != base:
        log.warning(
            "config.json's rope_scaling replaces its rope_parameters, as in transformers, so the "
            "base is %g; to keep %s, put rope_theta into rope_scaling",
            base,
            parameters["rope_theta"],
        )
    if family.has(LOCAL_BASE):
        local_rope = {"rope_theta": config[LOCAL_BASE], **(parameters.get(SLIDING) or {})}
        require_values(local_rope, {"rope_type": "default", "partial_rotary_factor": 1.0})
        flags["window_rotary_base"] = float(local_rope["rope_theta"])
    return flags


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
    require_values(rope, {"attention_factor": None})
    mscale = float(rope.get("mscale") or 0)
    mscale_all_dim = float(rope.get("mscale_all_dim") or 0)
    if mscale_all_dim and not mscale:
        raise ValueError("its YaRN has an mscale_all_dim and no mscale")
    if not mscale_all_dim:  # transformers reads the two only together
        mscale = 1.0
    context = rope.get(ORIGINAL_CONTEXT) or rope["max_position_embeddings"]
    return {
        "rope_type": "yarn",
        "rotary_scaling_factor": float(rope["factor"] or rope["max_position_embeddings"] / context),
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
        if not set(config["layer_types"]) <= {FULL, SLIDING}:
            raise ValueError(f"its layer_types has others than {FULL} and {SLIDING}")
        pattern = str([int(kind == SLIDING) for kind in config["layer_types"]])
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
