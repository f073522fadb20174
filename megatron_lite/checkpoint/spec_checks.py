"""The checks that a stored `ModelSpec` can be built, beyond the bounds of its single fields."""

import math

from msgspec import Struct, structs

from megatron_lite import limits
from megatron_lite.checkpoint.schema import InvalidManifest
from megatron_lite.config.model import (
    AnyAttentionSpec,
    GatedDeltaNetSpec,
    Mamba2Spec,
    ModelSpec,
    MoESpec,
)


def require_buildable(spec: ModelSpec) -> None:
    """Raise `InvalidManifest` if the fields of a spec contradict each other, or are not finite."""
    if len(spec.mtp_layers) > limits.LAYERS:
        raise InvalidManifest("its model has too many MTP layers")
    if len(spec.mtp_layers) % spec.layers_per_mtp_depth:
        raise InvalidManifest("its model's MTP layers do not make whole depths")
    _require_finite(spec)
    for layer in spec.blocks:
        if not layer.branches:
            raise InvalidManifest("its model has a layer with no parts")
        if layer.attention:
            _check_attention(layer.attention)
        if isinstance(layer.mixer, GatedDeltaNetSpec):
            _require_equal_groups("Gated DeltaNet", layer.mixer.heads, layer.mixer.key_heads)
        if isinstance(layer.mixer, Mamba2Spec):
            _check_mamba(layer.mixer)
        if isinstance(layer.feed_forward, MoESpec):
            _check_routing(layer.feed_forward)


def _require_finite(record: Struct) -> None:
    """Refuse a NaN or an infinity anywhere in a spec's record."""
    for name, value in structs.asdict(record).items():
        if isinstance(value, float) and not math.isfinite(value):
            raise InvalidManifest(f"its model's {name} is {value}")
        if isinstance(value, Struct):
            _require_finite(value)
        if isinstance(value, tuple):
            for layer in value:
                _require_finite(layer)


def _require_equal_groups(name: str, heads: int, groups: int) -> None:
    if heads % groups:
        raise InvalidManifest(f"its model's {name} cannot put {heads} heads in {groups} groups")


def _check_mamba(mixer: Mamba2Spec) -> None:
    _require_equal_groups("Mamba-2", mixer.heads, mixer.groups)
    if mixer.max_time_step and mixer.max_time_step < mixer.min_time_step:
        raise InvalidManifest("its model's Mamba-2 has a largest time step below its smallest")


def _check_attention(mixer: AnyAttentionSpec) -> None:
    """GQA needs equal groups of heads, and RoPE rotates pairs of dimensions."""
    if mixer.heads % mixer.query_groups:
        raise InvalidManifest(
            f"its model's {mixer.query_groups} query groups do not divide its {mixer.heads} heads"
        )
    if mixer.rope and (mixer.rotated_size == 0 or mixer.rotated_size % 2):
        raise InvalidManifest(
            f"its model's RoPE rotates {mixer.rotated_size} dimensions, and needs pairs of them"
        )


def _check_routing(moe: MoESpec) -> None:
    """A router must have `top_k` experts to choose from, within the groups that it may use."""
    router = moe.router
    eligible = moe.experts
    if router.group_top_k:
        groups = router.groups or 0
        if router.group_top_k > groups or moe.experts % groups:
            raise InvalidManifest(
                f"its model's router cannot choose {router.group_top_k} of {groups} equal "
                f"groups of {moe.experts} experts"
            )
        if (router.group_score_top_k or 0) > moe.experts // groups:
            raise InvalidManifest("its model's router scores a group by more experts than it has")
        eligible = moe.experts // groups * router.group_top_k
    if router.top_k > eligible:
        raise InvalidManifest(f"its model's router chooses {router.top_k} of {eligible} experts")
