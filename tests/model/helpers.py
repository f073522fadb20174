"""Flags of models that several tests train."""

MODERN = """--num-layers 4 --position-embedding-type rope --no-rope-freq 3 --window-size 4,0
    --window-attn-skip-freq 2 --squared-relu --normalization RMSNorm --disable-bias-linear
    --embedding-norm --norm-placement both --final-logit-softcapping 2 --z-loss-coeff 0.05
    --init-method-std 0.3"""

CLAMPED = "--quick-geglu --activation-func-clamp-value 0.5 --glu-linear-offset 1"
GATED_SINKS = "--softmax-type learnable --attention-output-gate"
LATENT_EXPERTS = "--num-experts 4 --moe-ffn-hidden-size 16 --moe-latent-size 16"
ONE_GROUP = "--group-query-attention --num-query-groups 1"
