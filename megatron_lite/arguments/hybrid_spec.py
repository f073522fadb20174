"""The part of the translation between flags and a `ModelSpec` that is particular to hybrids."""

from collections.abc import Iterable
from typing import Any, cast

from megatron_lite.arguments.flags import hybrid
from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.config.model import (
    AttentionSpec,
    GatedDeltaNetSpec,
    LatentAttentionSpec,
    LayerSpec,
    Mamba2Spec,
    MLPSpec,
    ModelSpec,
    MoESpec,
    NormSpec,
)

SYMBOLS: dict[type, str] = {
    Mamba2Spec: hybrid.MAMBA,
    GatedDeltaNetSpec: hybrid.DELTA_NET,
    AttentionSpec: hybrid.ATTENTION,
    LatentAttentionSpec: hybrid.LATENT_ATTENTION,
    MLPSpec: hybrid.DENSE_MLP,
    MoESpec: hybrid.EXPERTS,
}


def delta_net_spec(flags: Architecture) -> GatedDeltaNetSpec:
    """The Gated DeltaNet that the flags describe."""
    epsilon = float(flags.linear_norm_epsilon or flags.norm_epsilon)
    return GatedDeltaNetSpec(
        heads=flags.linear_num_value_heads,
        key_heads=flags.linear_num_key_heads,
        key_size=flags.linear_key_head_dim,
        value_size=flags.linear_value_head_dim,
        convolution_size=flags.linear_conv_kernel_dim,
        negative_eigenvalues=bool(flags.linear_allow_neg_eigval),
        output_norm=NormSpec(kind=cast(Any, flags.normalization), epsilon=epsilon),
    )


def mamba_spec(flags: Architecture) -> Mamba2Spec:
    """The Mamba-2 that the flags describe."""
    return Mamba2Spec(
        heads=flags.mamba_num_heads,
        groups=flags.mamba_num_groups,
        head_size=flags.mamba_head_dim,
        state_size=flags.mamba_state_dim,
        convolution_size=flags.mamba_conv_kernel_dim,
        convolution_bias=bool(flags.mamba_conv_bias),
        bias=bool(flags.mamba_proj_bias),
        norm_epsilon=float(flags.mamba_norm_epsilon),
        min_time_step=float(flags.mamba_min_time_step),
        max_time_step=float(flags.mamba_max_time_step) or None,
    )


def hybrid_flags(spec: ModelSpec) -> dict[str, Any]:
    """The flags of a model's recurrent layers and of their places, by the names of their fields."""
    flags = _layer_flags(spec)
    for layer in spec.blocks:
        if isinstance(layer.mixer, GatedDeltaNetSpec):
            flags |= _delta_net_flags(layer.mixer)
            flags["linear_norm_placement"] = layer.norm_placement
        if isinstance(layer.mixer, Mamba2Spec):
            flags |= _mamba_flags(layer.mixer)
    return flags


def usual_norm_placement(spec: ModelSpec) -> str:
    """Where the layers have their norms. Those with Gated DeltaNet count only if all have it."""
    for layer in spec.blocks:
        if not isinstance(layer.mixer, GatedDeltaNetSpec):
            return layer.norm_placement
    return spec.layers[0].norm_placement


def _layer_flags(spec: ModelSpec) -> dict[str, Any]:
    """The flags that say which layer has which parts."""
    first = spec.layers[0]
    if first.mixer is None or first.feed_forward is None:
        return {
            "hybrid_layer_pattern": _symbols(spec.layers),
            "mtp_hybrid_override_pattern": _symbols(spec.mtp_layers[: spec.layers_per_mtp_depth]),
        }
    marks = [int(isinstance(layer.mixer, GatedDeltaNetSpec)) for layer in spec.layers]
    return {
        "experimental_attention_variant": hybrid.GATED_DELTA_NET,
        "linear_attention_freq": (str(marks),),
    }


def _symbols(layers: Iterable[LayerSpec]) -> str:
    return "".join(SYMBOLS[type(layer.mixer or layer.feed_forward)] for layer in layers)


def _delta_net_flags(mixer: GatedDeltaNetSpec) -> dict[str, Any]:
    return {
        "linear_num_value_heads": mixer.heads,
        "linear_num_key_heads": mixer.key_heads,
        "linear_key_head_dim": mixer.key_size,
        "linear_value_head_dim": mixer.value_size,
        "linear_conv_kernel_dim": mixer.convolution_size,
        "linear_allow_neg_eigval": mixer.negative_eigenvalues,
        "linear_norm_epsilon": mixer.output_norm.epsilon,
    }


def _mamba_flags(mixer: Mamba2Spec) -> dict[str, Any]:
    return {
        "mamba_num_heads": mixer.heads,
        "mamba_num_groups": mixer.groups,
        "mamba_head_dim": mixer.head_size,
        "mamba_state_dim": mixer.state_size,
        "mamba_conv_kernel_dim": mixer.convolution_size,
        "mamba_conv_bias": mixer.convolution_bias,
        "mamba_proj_bias": mixer.bias,
        "mamba_norm_epsilon": mixer.norm_epsilon,
        "mamba_min_time_step": mixer.min_time_step,
        "mamba_max_time_step": mixer.max_time_step or 0.0,
    }
