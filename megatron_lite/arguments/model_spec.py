"""Translation between Megatron's model flags and the `ModelSpec` that the core is built from.

`model_spec` goes inward. `architecture_of` goes outward, so that a run can inherit a checkpoint's
model as flags, and a message can name the flag in which two models differ.
"""

from collections.abc import Iterable
from dataclasses import fields
from functools import lru_cache
from typing import Any, Literal, cast

from megatron_lite.arguments.flags.hybrid import DELTA_NET, MAMBA
from megatron_lite.arguments.flags.model import ACTIVATIONS, Architecture
from megatron_lite.arguments.hybrid_spec import (
    delta_net_spec,
    hybrid_flags,
    mamba_spec,
    usual_norm_placement,
)
from megatron_lite.arguments.patterns import is_marked
from megatron_lite.config.model import (
    AnyAttentionSpec,
    AttentionSpec,
    FeedForwardSpec,
    LatentAttentionSpec,
    LayerSpec,
    MixerSpec,
    MLPSpec,
    ModelSpec,
    MoESpec,
    NormSpec,
    RopeSpec,
    RouterSpec,
    Sinks,
    YarnSpec,
)
from megatron_lite.messages import UserError

FlagValues = dict[str, Any]  # by the name of the flag's field


@lru_cache(maxsize=16)
def model_spec(flags: Architecture) -> ModelSpec:
    """The model that the flags describe."""
    norm = NormSpec(
        kind=cast(Any, flags.normalization),
        epsilon=float(flags.norm_epsilon),
        zero_centered=bool(flags.apply_layernorm_1p),
    )
    layers = tuple(_layer(flags, number, norm) for number in range(flags.num_layers))
    mtp_depth = layers[-1:]  # built like the last layer, unless a pattern gives its layers
    if flags.mtp_hybrid_override_pattern:
        numbers = range(flags.num_layers, len(flags.pattern_symbols))
        mtp_depth = tuple(_layer(flags, number, norm) for number in numbers)
    return ModelSpec(
        vocab_size=flags.vocabulary,
        hidden_size=flags.hidden_size,
        context_length=flags.max_position_embeddings,
        learned_positions=flags.position_embedding_type == "learned_absolute",
        scale_embeddings=bool(flags.scale_embeddings),
        embedding_multiplier=float(flags.mup_embedding_mult),
        embedding_norm=norm if flags.embedding_norm else None,
        bigram_rows=flags.bigram_embeddings or None,
        induction_embeddings=bool(flags.induction_embeddings),
        layers=layers,
        mtp_layers=mtp_depth * flags.mtp_num_layers,
        layers_per_mtp_depth=len(mtp_depth),
        final_norm=norm,
        tied_embeddings=not flags.untie_embeddings_and_output_weights,
        output_multiplier=float(flags.mup_output_mult),
        logit_cap=float(flags.final_logit_softcapping) or None,
    )


def _layer(flags: Architecture, number: int, norm: NormSpec) -> LayerSpec:
    placement = flags.norm_placement
    if flags.mixer_symbol(number) == DELTA_NET and flags.linear_norm_placement:
        placement = flags.linear_norm_placement
    return LayerSpec(
        mixer=_mixer(flags, number),
        feed_forward=_feed_forward(flags, number) if flags.has_feed_forward(number) else None,
        norm=norm,
        norm_placement=cast(Any, placement),
    )


def _mixer(flags: Architecture, layer: int) -> MixerSpec | None:
    symbol = flags.mixer_symbol(layer)
    if symbol is None:
        return None
    if symbol == DELTA_NET:
        return delta_net_spec(flags)
    if symbol == MAMBA:
        return mamba_spec(flags)
    return _attention(flags, layer)


def _attention(flags: Architecture, layer: int) -> AnyAttentionSpec:
    window = flags.window_of(layer) or None
    if flags.multi_latent_attention:
        scales_scores = flags.rotary_scaling_factor > 1 and flags.mscale_all_dim > 0
        return LatentAttentionSpec(
            heads=flags.num_attention_heads,
            query_rank=flags.q_lora_rank or None,
            kv_rank=flags.kv_lora_rank,
            unrotated_size=flags.qk_head_dim,
            rotated_size=flags.qk_pos_emb_head_dim,
            value_size=flags.v_head_dim,
            norms_latents=bool(flags.qk_layernorm),
            sinks=_sinks(flags),
            output_bias=flags.has_attention_output_bias,
            rope=_rope(flags, layer),
            window=window,
            context_factor=float(flags.rotary_scaling_factor) if scales_scores else 1.0,
            mscale_all_dim=float(flags.mscale_all_dim) if scales_scores else 0.0,
        )
    qk_norm: Literal["per_head", "across_heads"] | None = None
    if flags.qk_norm_across_heads:
        qk_norm = "across_heads"
    elif flags.qk_layernorm:
        qk_norm = "per_head"
    is_rotated = flags.is_rotary and not flags.skips_rotation(layer)
    return AttentionSpec(
        heads=flags.num_attention_heads,
        query_groups=flags.num_query_groups,
        head_size=flags.kv_channels,
        qkv_bias=bool(flags.add_qkv_bias),
        output_bias=flags.has_attention_output_bias,
        qk_norm=qk_norm,
        softmax_scale=float(flags.softmax_scale) or None,
        sinks=_sinks(flags),
        output_gate=bool(flags.attention_output_gate),
        value_embeddings=is_marked(flags.value_embedding_freq, layer, if_empty=False),
        rope=_rope(flags, layer) if is_rotated else None,
        window=window,
    )


def _sinks(flags: Architecture) -> Sinks | None:
    if flags.softmax_type == "vanilla":
        return None
    return cast(Sinks, flags.softmax_type)


def _rope(flags: Architecture, layer: int) -> RopeSpec:
    fraction = float(flags.rotary_percent)
    interleaved = bool(flags.rotary_interleaved or flags.multi_latent_attention)
    if flags.window_rotary_base and flags.window_of(layer):  # such a layer is never stretched
        base = float(flags.window_rotary_base)
        return RopeSpec(base=base, fraction=fraction, interleaved=interleaved)
    yarn = None
    if flags.is_yarn:
        yarn = YarnSpec(
            factor=float(flags.rotary_scaling_factor),
            original_context=flags.yarn_original_max_position_embeddings,
            beta_fast=float(flags.yarn_beta_fast),
            beta_slow=float(flags.yarn_beta_slow),
            rounds_ramp=bool(flags.yarn_correction_range_round_to_int),
            mscale=float(flags.mscale),
            mscale_all_dim=float(flags.mscale_all_dim),
        )
    return RopeSpec(
        base=float(flags.rotary_base),
        fraction=fraction,
        interleaved=interleaved,
        linear_factor=float(flags.rotary_seq_len_interpolation_factor),
        llama3_factor=float(flags.rope_scaling_factor) if flags.use_rope_scaling else None,
        yarn=yarn,
    )


def _feed_forward(flags: Architecture, layer: int) -> FeedForwardSpec:
    def mlp(width: int, may_have_bias: bool = True) -> MLPSpec:
        return MLPSpec(
            width=width,
            activation=flags.activation,
            bias=bool(flags.add_bias_linear and may_have_bias),
            clamp=float(flags.activation_func_clamp_value or 0) or None,
            offset=float(flags.glu_linear_offset),
            quick_gelu_alpha=float(flags.quick_geglu_alpha),
        )

    if not flags.has_experts(layer):
        return mlp(flags.ffn_hidden_size)
    router = RouterSpec(
        top_k=flags.moe_router_topk,
        score=cast(Any, flags.moe_router_score_function),
        pre_softmax=bool(flags.moe_router_pre_softmax),
        normalises=bool(flags.moe_router_normalization),
        weight_scale=float(flags.moe_router_topk_scaling_factor),
        groups=flags.moe_router_num_groups or None,
        group_top_k=flags.moe_router_group_topk or None,
        group_score_top_k=flags.moe_router_group_score_topk or None,
        has_balancing_bias=bool(flags.moe_router_enable_expert_bias),
    )
    shared_width = flags.moe_shared_expert_intermediate_size
    return MoESpec(
        experts=flags.num_experts,
        expert=mlp(flags.moe_ffn_hidden_size, flags.routed_linear_biases),
        router=router,
        shared=mlp(shared_width) if shared_width else None,
        shared_gate=bool(flags.moe_shared_expert_gate),
        latent_size=flags.moe_latent_size or None,
        latent_bias=bool(flags.moe_latent_size and flags.add_bias_linear),
        dense=mlp(flags.ffn_hidden_size),
    )


@lru_cache(maxsize=16)
def architecture_of(spec: ModelSpec) -> Architecture:
    """The flags that describe this model. Refuses a model that no flags describe."""
    first = spec.layers[0]
    flags = Architecture(
        vocabulary=spec.vocab_size,
        num_layers=spec.num_layers,
        hidden_size=spec.hidden_size,
        max_position_embeddings=spec.context_length,
        normalization=first.norm.kind,
        norm_epsilon=first.norm.epsilon,
        apply_layernorm_1p=first.norm.zero_centered,
        norm_placement=usual_norm_placement(spec),
        embedding_norm=spec.embedding_norm is not None,
        bigram_embeddings=spec.bigram_rows or 0,
        induction_embeddings=spec.induction_embeddings,
        scale_embeddings=spec.scale_embeddings,
        mup_embedding_mult=spec.embedding_multiplier,
        mup_output_mult=spec.output_multiplier,
        final_logit_softcapping=spec.logit_cap or 0.0,
        untie_embeddings_and_output_weights=not spec.tied_embeddings,
        mtp_num_layers=len(spec.mtp_depths),
        **hybrid_flags(spec),
        **_part_flags(spec),
        **_position_flags(spec),
        **_expert_flags(spec),
    )
    if model_spec(flags) != spec:
        raise UserError("this model has parts that no flags describe; upgrade megatron_lite")
    return flags


def differing_flags(one: Architecture, other: Architecture) -> list[str]:
    """The flags that keep one model's weights from serving the other, by their fields' names."""
    # By way of the spec, which drops each flag that no layer reads.
    one = architecture_of(model_spec(one))
    other = architecture_of(model_spec(other))
    names = [item.name for item in fields(one)]
    if one.position_embedding_type != "learned_absolute":  # no table has a row for each position
        names.remove("max_position_embeddings")
    return [name for name in names if getattr(one, name) != getattr(other, name)]


def _part_flags(spec: ModelSpec) -> FlagValues:
    """The flags of attention and of the MLP, either of which a hybrid may lack."""
    flags: FlagValues = {"num_attention_heads": 1}
    if spec.attention:
        flags |= _mixer_flags(spec.attention)
        flags["add_bias_linear"] = spec.attention.output_bias
        flags["value_embedding_freq"] = _pattern(
            isinstance(mixer, AttentionSpec) and mixer.value_embeddings
            for mixer in _attention_by_layer(spec)
        )
    if spec.dense_mlp:
        flags |= _mlp_flags(spec.dense_mlp)
    return flags


def _mixer_flags(mixer: AnyAttentionSpec) -> FlagValues:
    if isinstance(mixer, LatentAttentionSpec):
        return {
            "multi_latent_attention": True,
            "num_attention_heads": mixer.heads,
            "q_lora_rank": mixer.query_rank or 0,
            "kv_lora_rank": mixer.kv_rank,
            "qk_head_dim": mixer.unrotated_size,
            "qk_pos_emb_head_dim": mixer.rotated_size,
            "v_head_dim": mixer.value_size,
            "qk_layernorm": mixer.norms_latents,
            "softmax_type": mixer.sinks or "vanilla",
            "attention_biases": _attention_biases(False, mixer.output_bias),
        }
    return {
        "num_attention_heads": mixer.heads,
        "group_query_attention": True,
        "num_query_groups": mixer.query_groups,
        "kv_channels": mixer.head_size,
        "add_qkv_bias": mixer.qkv_bias,
        "qk_layernorm": mixer.qk_norm is not None,
        "qk_norm_across_heads": mixer.qk_norm == "across_heads",
        "softmax_scale": mixer.softmax_scale or 0.0,
        "softmax_type": mixer.sinks or "vanilla",
        "attention_output_gate": mixer.output_gate,
        "attention_biases": _attention_biases(mixer.qkv_bias, mixer.output_bias),
    }


def _attention_biases(qkv_bias: bool, output_bias: bool) -> str:
    if output_bias:
        return "all"
    return "qkv" if qkv_bias else "none"


def _attention_by_layer(spec: ModelSpec) -> list[AnyAttentionSpec]:
    """Each layer's attention, from which the patterns of layers are read; empty if none has any."""
    attentions = [layer.attention for layer in spec.blocks if layer.attention]
    if not attentions:
        return []
    # A layer without attention takes the marks of the last with it, which may be one of MTP.
    return [layer.attention or attentions[-1] for layer in spec.layers]


def _position_flags(spec: ModelSpec) -> FlagValues:
    """The flags of learned positions, RoPE and sliding windows."""
    mixers = _attention_by_layer(spec)
    flags: FlagValues = {"position_embedding_type": "none"}

    windows = [mixer.window for mixer in mixers if mixer.window]
    if windows:
        flags["window_size"] = (str(windows[0] - 1), "0")
        flags["window_attn_skip_freq"] = _pattern(mixer.window is not None for mixer in mixers)

    # The layers that see all tokens set the RoPE. Those with a window may have another base.
    rotated = [mixer for mixer in mixers if mixer.rope]
    rotated.sort(key=lambda mixer: mixer.window is not None)
    ropes = [mixer.rope for mixer in rotated if mixer.rope]
    if ropes:
        flags["position_embedding_type"] = "rope"
        flags["no_rope_freq"] = _pattern(mixer.rope is None for mixer in mixers)
        flags |= _rope_flags(ropes[0], rotated[0])
        if ropes[-1] != ropes[0]:
            flags["window_rotary_base"] = ropes[-1].base

    if spec.learned_positions:
        flags["position_embedding_type"] = "learned_absolute"
    return flags


def _rope_flags(rope: RopeSpec, mixer: AnyAttentionSpec) -> FlagValues:
    flags: FlagValues = {
        "rotary_base": rope.base,
        "rotary_percent": rope.fraction,
        "rotary_seq_len_interpolation_factor": rope.linear_factor,
    }
    if isinstance(mixer, AttentionSpec):  # latent attention always interleaves
        flags["rotary_interleaved"] = rope.interleaved
    if rope.llama3_factor:
        flags["use_rope_scaling"] = True
        flags["rope_scaling_factor"] = rope.llama3_factor
    if rope.yarn:
        flags["rope_type"] = "yarn"
        flags["rotary_scaling_factor"] = rope.yarn.factor
        flags["yarn_original_max_position_embeddings"] = rope.yarn.original_context
        flags["yarn_beta_fast"] = rope.yarn.beta_fast
        flags["yarn_beta_slow"] = rope.yarn.beta_slow
        flags["yarn_correction_range_round_to_int"] = rope.yarn.rounds_ramp
        flags["mscale"] = rope.yarn.mscale
        flags["mscale_all_dim"] = rope.yarn.mscale_all_dim
    elif isinstance(mixer, LatentAttentionSpec):  # which may scale its scores without YaRN
        flags["rope_type"] = "rope"
        flags["rotary_scaling_factor"] = mixer.context_factor
        flags["mscale_all_dim"] = mixer.mscale_all_dim
    return flags


def _mlp_flags(mlp: MLPSpec) -> FlagValues:
    kind = mlp.activation.removeprefix("exact_")
    flags: FlagValues = {
        "ffn_hidden_size": mlp.width,
        "add_bias_linear": mlp.bias,
        "activation_func_clamp_value": mlp.clamp,
        "glu_linear_offset": mlp.offset,
        "quick_geglu_alpha": mlp.quick_gelu_alpha,
        "tanh_gelu": kind == mlp.activation,
        # Without biases, Megatron's GELU is the exact one unless this flag is given.
        "use_te_activation_func": mlp.activation == "gelu" and not mlp.bias,
    }
    if kind in ACTIVATIONS:
        flags[kind] = True
    return flags


def _expert_flags(spec: ModelSpec) -> FlagValues:
    moe = spec.moe
    if moe is None:
        return {}
    has_experts = (isinstance(layer.feed_forward, MoESpec) for layer in spec.layers)
    return {
        "num_experts": moe.experts,
        "moe_layer_freq": _pattern(has_experts),
        "moe_ffn_hidden_size": moe.expert.width,
        "moe_shared_expert_intermediate_size": moe.shared.width if moe.shared else 0,
        "moe_shared_expert_gate": moe.shared_gate,
        "moe_latent_size": moe.latent_size or 0,
        "routed_linear_biases": moe.expert.bias,
        "moe_router_topk": moe.router.top_k,
        "moe_router_score_function": moe.router.score,
        "moe_router_pre_softmax": moe.router.pre_softmax,
        "moe_router_normalization": moe.router.normalises,
        "moe_router_topk_scaling_factor": moe.router.weight_scale,
        "moe_router_num_groups": moe.router.groups or 0,
        "moe_router_group_topk": moe.router.group_top_k or 0,
        "moe_router_group_score_topk": moe.router.group_score_top_k or 0,
        "moe_router_enable_expert_bias": moe.router.has_balancing_bias,
    }


def _pattern(marks: Iterable[bool]) -> tuple[str, ...]:
    """A flag's pattern of layers, as a list, since a lone 1 would mean "every Nth layer"."""
    return (str([int(mark) for mark in marks]),)
