"""Three published models as specs, to show what each one is. Tests hold them to their flags."""

from megatron_lite.config.model import (
    AttentionSpec,
    LatentAttentionSpec,
    LayerSpec,
    MLPSpec,
    ModelSpec,
    MoESpec,
    NormSpec,
    RopeSpec,
    RouterSpec,
    YarnSpec,
)


def gpt2_124m() -> ModelSpec:
    """GPT-2's smallest size: learned positions, LayerNorm, GELU, biases and tied embeddings."""
    norm = NormSpec(kind="LayerNorm")
    layer = LayerSpec(
        mixer=AttentionSpec(
            heads=12, query_groups=12, head_size=64, qkv_bias=True, output_bias=True
        ),
        feed_forward=MLPSpec(width=3072, activation="gelu", bias=True),
        norm=norm,
    )
    return ModelSpec(
        vocab_size=50257,
        hidden_size=768,
        context_length=1024,
        learned_positions=True,
        layers=(layer,) * 12,
        final_norm=norm,
        tied_embeddings=True,
    )


def llama3_8b() -> ModelSpec:
    """Llama 3.1 8B: RoPE, RMSNorm, SwiGLU and grouped-query attention, with no biases."""
    norm = NormSpec(kind="RMSNorm")
    rope = RopeSpec(base=500_000.0, llama3_factor=8.0)
    layer = LayerSpec(
        mixer=AttentionSpec(heads=32, query_groups=8, head_size=128, rope=rope),
        feed_forward=MLPSpec(width=14336, activation="swiglu"),
        norm=norm,
    )
    return ModelSpec(
        vocab_size=128256,
        hidden_size=4096,
        context_length=131072,
        layers=(layer,) * 32,
        final_norm=norm,
    )


def deepseek_v3() -> ModelSpec:
    """DeepSeek-V3: latent attention, experts after three dense layers, multi-token prediction."""
    norm = NormSpec(kind="RMSNorm", epsilon=1e-6)
    yarn = YarnSpec(factor=40.0, mscale_all_dim=1.0)
    attention = LatentAttentionSpec(
        heads=128,
        query_rank=1536,
        kv_rank=512,
        unrotated_size=128,
        rotated_size=64,
        value_size=128,
        norms_latents=True,
        rope=RopeSpec(interleaved=True, yarn=yarn),
        context_factor=yarn.factor,
        mscale_all_dim=yarn.mscale_all_dim,
    )
    mlp = MLPSpec(width=18432, activation="swiglu")
    expert = MLPSpec(width=2048, activation="swiglu")
    router = RouterSpec(
        top_k=8,
        score="sigmoid",
        weight_scale=2.5,
        groups=8,
        group_top_k=4,
        has_balancing_bias=True,
    )
    experts = MoESpec(experts=256, expert=expert, router=router, shared=expert, dense=mlp)
    dense_layer = LayerSpec(mixer=attention, feed_forward=mlp, norm=norm)
    sparse_layer = LayerSpec(mixer=attention, feed_forward=experts, norm=norm)
    return ModelSpec(
        vocab_size=129280,
        hidden_size=7168,
        context_length=163840,
        layers=(dense_layer,) * 3 + (sparse_layer,) * 58,
        mtp_layers=(sparse_layer,),
        final_norm=norm,
    )
