"""The keys of `config.json` for multi-token prediction (MTP).

They are no part of the model that a config.json describes: a run says how many depths it trains.
"""

from dataclasses import replace
from typing import Any

from megatron_lite.arguments.flags.hybrid import DELTA_NET
from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.interop.huggingface.family import Config, Family
from megatron_lite.interop.huggingface.layer_types import symbols_of, types_of

_LAYERS_KEY = "mtp_layers_block_type"
MTP_KEYS = (
    "num_nextn_predict_layers",
    "mtp_num_hidden_layers",
    "mtp_hybrid_override_pattern",
    _LAYERS_KEY,
)


def storable_depths(architecture: Architecture, family: Family) -> int:
    """How many of a model's depths of MTP the family has names for."""
    names = family.tensors.mtp
    if names is None:
        return 0
    # Ours is built like the last layer, and theirs always has attention.
    if architecture.mixer_symbol(architecture.num_layers - 1) == DELTA_NET:
        return 0
    return min(architecture.mtp_num_layers, names.most_depths)


def mtp_config(architecture: Architecture, family: Family) -> dict[str, Any]:
    """The keys that count a model's depths of MTP, and that list the layers of one."""
    if family.tensors.mtp is None:
        return {}
    config: dict[str, Any] = {family.tensors.mtp.depths_key: architecture.mtp_num_layers}
    if architecture.mtp_hybrid_override_pattern:
        config[_LAYERS_KEY] = types_of(architecture.mtp_hybrid_override_pattern)
        config["mtp_hybrid_override_pattern"] = architecture.mtp_hybrid_override_pattern
    return config


def mtp_pattern(config: Config, family: Family) -> str:
    """The symbols of the layers in one depth, or nothing if it is built like the last layer."""
    if not family.has(_LAYERS_KEY):
        return ""
    return symbols_of(family.completed(config), _LAYERS_KEY)


def with_stated_mtp(architecture: Architecture, config: Config, family: Family) -> Architecture:
    """The model of an export's config.json, with the depths of MTP that it states."""
    if family.tensors.mtp is None:
        return architecture
    return replace(
        architecture,
        mtp_num_layers=config[family.tensors.mtp.depths_key],
        mtp_hybrid_override_pattern=mtp_pattern(config, family),
    )
