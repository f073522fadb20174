"""The flags of a random model. Later choices look at earlier ones, so that few are refused."""

from tests.model.hybrids.helpers import DELTA_NET, RECURRENT_SIZES
from tests.together.dice import joined, value_of

MLA = """--multi-latent-attention --kv-lora-rank 16 --qk-head-dim 8 --qk-pos-emb-head-dim 4
    --v-head-dim 6 --disable-bias-linear"""
YARN = "yarn --rotary-scaling-factor 4 --yarn-original-max-position-embeddings 8"


def draw_model(dice, layers, *, has_mtp=True, is_preset=False):
    """Under a preset, fewer parts are drawn, since each takes the place of a rule."""
    chance = 0.15 if is_preset else 0.3
    positions = dice.choice(["learned_absolute", "rope", "rope", "rope", YARN, "none"])
    flags = f"--num-layers {layers} --hidden-size 32 --num-attention-heads 4"
    if is_preset and dice.rolls(0.8):
        positions = "rope"
    else:
        flags += f" --position-embedding-type {positions}"
    flags = joined(flags, _blocks(dice, chance), _embeddings(dice, chance))

    if has_mtp and positions != "learned_absolute":
        flags = joined(flags, dice.maybe(0.2, "--mtp-num-layers 1", "--mtp-num-layers 2"))
    if positions == "rope" and dice.rolls(0.25):
        flags = joined(flags, MLA, dice.some(0.5, "--q-lora-rank 12", "--qk-layernorm"))
    else:
        flags = joined(flags, _attention(dice, chance, positions))
    sinks = dice.maybe(0.25, "--softmax-type learnable", "--softmax-type off-by-one")
    flags = joined(flags, sinks)

    if "glu" in flags:
        gate = dice.some(0.5, "--activation-func-clamp-value 0.1", "--glu-linear-offset 1")
        flags = joined(flags, gate)
    if dice.rolls(0.35):
        flags = joined(flags, _experts(dice))
    if dice.rolls(0.35):
        # Its layers with attention may be none of those that were to get value embeddings.
        flags = flags.replace("--value-embedding-freq 2", "--value-embedding-freq 1")
        return joined(flags, _recurrent_layers(dice, layers, flags))
    if is_preset or "--multi-latent-attention" in flags:
        return flags
    return joined(flags, dice.maybe(0.2, "--use-mup --mup-base-hidden-size 16"))


def _blocks(dice, chance):
    return dice.some(
        chance,
        ("--swiglu", "--geglu", "--quick-geglu", "--squared-relu", "--no-bias-gelu-fusion"),
        ("--normalization RMSNorm", "--apply-layernorm-1p"),
        ("--disable-bias-linear", "--disable-bias-linear --add-qkv-bias"),
        ("--attention-biases none", "--attention-biases all"),
        ("--norm-placement after", "--norm-placement both", "--zero-init-projections"),
    )


def _embeddings(dice, chance):
    return dice.some(
        chance,
        ("--embedding-norm", "--scale-embeddings"),
        ("--final-logit-softcapping 5", "--z-loss-coeff 0.01"),
        "--untie-embeddings-and-output-weights",
        "--induction-embeddings",
        "--bigram-embeddings 50",
    )


def _attention(dice, chance, positions):
    """The parts of attention that MLA does not have."""
    groups = "--group-query-attention --num-query-groups"
    flags = dice.some(
        chance,
        (f"{groups} 1", f"{groups} 2"),
        ("--qk-layernorm", "--qk-norm-across-heads --normalization RMSNorm"),
        ("--window-size 5,0", "--window-size 3,0 --window-attn-skip-freq 2"),
        ("--value-embedding-freq 1", "--value-embedding-freq 2"),
        "--kv-channels 12",
        "--attention-output-gate",
    )
    if positions != "rope":
        return flags
    rope = (
        "--rotary-percent 0.5",
        "--rotary-interleaved",
        "--no-rope-freq 2",
        "--use-rope-scaling",
        "--rotary-seq-len-interpolation-factor 2",
    )
    if "--window-size" in flags:
        flags = joined(flags, dice.maybe(0.5, "--window-rotary-base 50"))
    return joined(flags, dice.maybe(chance, *rope))


def _experts(dice):
    """Without a capacity or the global loss, which Megatron defines by what a rank has seen."""
    balancing = "--moe-aux-loss-coeff 0.05 --moe-router-load-balancing-type"
    shared = "--moe-shared-expert-intermediate-size 16"
    sigmoid = "--moe-router-score-function sigmoid --moe-router-enable-expert-bias"
    return joined(
        f"--num-experts {dice.choice([4, 8])} --moe-ffn-hidden-size 16",
        dice.some(
            0.4,
            (f"{balancing} aux_loss", f"{balancing} seq_aux_loss"),
            (shared, f"{shared} --moe-shared-expert-gate"),
            (sigmoid, "--moe-router-pre-softmax"),
            "--moe-router-num-groups 2 --moe-router-group-topk 1",
            "--moe-layer-freq 2",
            "--moe-z-loss-coeff 0.01",
            "--moe-latent-size 12",
            "--moe-disable-bias-linear",
        ),
        dice.maybe(0.2, "--moe-router-force-load-balancing"),
    )


def _recurrent_layers(dice, layers, model):
    """Gated DeltaNet in place of some attention, or a pattern of layers that may have Mamba-2."""
    delta_net = dice.some(
        0.4,
        "--linear-allow-neg-eigval",
        "--linear-conv-kernel-dim 2",
        "" if "--zero-init-projections" in model else "--linear-norm-placement both",
    )
    if dice.rolls(0.4):
        return joined(DELTA_NET, f"--linear-attention-freq {dice.randint(2, 4)}", delta_net)

    attention = "+" if "--multi-latent-attention" in model else "*"
    symbols = f"MG-{attention}"
    pattern = [dice.choice("MMG"), *dice.choices(symbols, k=layers - 1)]
    if "--num-experts" in model:
        pattern[1] = "E"
    if "--value-embedding-freq" in model and attention not in pattern:
        pattern[0] = attention
    dice.shuffle(pattern)
    mtp_depth = "/" + "".join(dice.choices(symbols, k=dice.randint(1, 2)))
    pattern = "".join(pattern) + mtp_depth * value_of("--mtp-num-layers", model)
    mamba = dice.some(0.4, "--mamba-proj-bias", "--no-mamba-conv-bias", "--mamba-conv-kernel-dim 3")
    return joined(RECURRENT_SIZES, f"--hybrid-layer-pattern={pattern}", delta_net, mamba)
