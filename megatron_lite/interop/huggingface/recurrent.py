"""The keys of `config.json` that place recurrent layers, and Mamba-2's that stand for no one flag.

A family with Gated DeltaNet marks its layers in `layer_types`. One whose layers have a single
branch lists them in `layers_block_type`.
"""

import math
from typing import Any

from megatron_lite.arguments.flags.hybrid import DELTA_NET, GATED_DELTA_NET
from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.model_spec import FlagValues
from megatron_lite.interop.huggingface.family import Config, Family
from megatron_lite.interop.huggingface.layer_types import (
    FULL,
    LINEAR,
    read_types,
    symbols_of,
    types_of,
)

_FLOAT_TAG = "__float__"  # under which transformers writes a number that JSON lacks


def recurrent_flags(config: Config, family: Family) -> FlagValues:
    """The flags that say which layers are recurrent, and Mamba-2's epsilon and time step."""
    flags: FlagValues = {}
    if family.has("linear_num_key_heads"):
        kinds = read_types(config, "layer_types", (FULL, LINEAR))
        if len(kinds) != config["num_hidden_layers"]:
            raise ValueError("its layer_types must have one entry for each of num_hidden_layers")
        flags["experimental_attention_variant"] = GATED_DELTA_NET
        flags["linear_attention_freq"] = [str([int(kind == LINEAR) for kind in kinds])]
    if family.has("layers_block_type"):
        flags["hybrid_layer_pattern"] = symbols_of(config, "layers_block_type")
        flags["num_layers"] = len(flags["hybrid_layer_pattern"])
    if family.has("mamba_num_heads"):
        flags["mamba_norm_epsilon"] = float(config["layer_norm_epsilon"])
        flags |= _time_step_flags(config["time_step_limit"])
    return flags


def recurrent_config(architecture: Architecture, family: Family) -> dict[str, Any]:
    """The keys that say which layers are recurrent, and the limits of Mamba-2's time step."""
    config: dict[str, Any] = {}
    if family.has("linear_num_key_heads"):
        mixers = map(architecture.mixer_symbol, range(architecture.num_layers))
        config["layer_types"] = [LINEAR if mixer == DELTA_NET else FULL for mixer in mixers]
    if family.has("layers_block_type"):
        config["layers_block_type"] = types_of(architecture.hybrid_layer_pattern)
    if family.has("mamba_num_heads"):
        longest = architecture.mamba_max_time_step or {_FLOAT_TAG: "Infinity"}
        config["time_step_limit"] = [architecture.mamba_min_time_step, longest]
    return config


def _time_step_flags(limit: list[Any]) -> FlagValues:
    """The flags for the least and the largest time step."""
    bounds = [float(x[_FLOAT_TAG] if isinstance(x, dict) else x) for x in limit]
    if len(bounds) != 2 or not bounds[1] > 0:
        raise ValueError(f"its time_step_limit is {limit!r}, where two bounds of the step belong")
    shortest, longest = bounds
    flags = {"mamba_min_time_step": max(shortest, 0.0)}  # a step is positive in any case
    if longest != math.inf:
        flags["mamba_max_time_step"] = longest
    return flags
