"""The flags that say how a model is initialised, regularised, recomputed and compiled.

`arguments/model_options.py` translates them for the core.
"""

from dataclasses import dataclass, field

from megatron_lite.arguments.flag import FLOAT32, WIDTH, flag, on_by_default
from megatron_lite.arguments.flags.experts import Routing
from megatron_lite.arguments.flags.fp8 import Fp8Config
from megatron_lite.storage import AnyPath

# Megatron's names for --recompute-modules: of parts that a model here may have, and of the others.
RECOMPUTED_MODULES = (
    "layernorm",
    "mlp",
    "moe",
    "moe_act",
    "shared_experts",
    "mla_up_proj",
    "gdn",
    "gdn_norm_out",
)
UNBUILT_MODULES = (
    "gdp_in_proj",
    "gdp_qkv",
    "mhc",
    "shortcut_pre_mlp_layernorm",
    "residual_stream",
    "dsa_simple_routing",
    "dsa_indexer_k",
    "dsa_selected_scores",
)


@dataclass(frozen=True, kw_only=True)
class ModelOptionFlags:
    """Initialisation, regularisation and recomputation.

    These flags say how the model is trained, and do not change what given weights compute.
    """

    recipe: tuple[AnyPath, ...] = flag(
        (),
        "Python files, which are executed, whose Recipes replace parts of the model or the run; "
        "several combine",
        adds_up=True,
    )
    allow_noncausal_recipe: bool = flag(
        False, "train a recipe whose layers see later tokens, though its loss will be too low"
    )
    init_from_hf: str | None = flag(
        None, "start from a Hugging Face folder or hub model; a checkpoint in --load wins"
    )
    init_method_std: float = flag(0.02, "standard deviation of the initial weights", **FLOAT32)
    embedding_init_method_std: float | None = flag(
        None,
        "standard deviation of the initial embeddings; by default --init-method-std",
        **FLOAT32,
    )
    zero_init_projections: bool = flag(
        False,
        "initialise to zero the output projections of attention and the MLP, and an untied output "
        "layer unless --induction-embeddings reads it",
    )
    is_hybrid_model: bool = flag(
        False,
        "divide the initial output projections by sqrt(--num-layers), and not by sqrt(2 x that); "
        "--hybrid-layer-pattern implies it",
    )
    z_loss_coeff: float = flag(
        0.0, "weight of the z-loss, the mean squared log-sum-exp of the logits", at_most=10_000
    )
    qk_clip: bool = flag(
        False,
        "QK-Clip, as in Kimi K2: after each step, shrink the query and key weights of each head "
        "whose largest attention logit was above --qk-clip-threshold",
    )
    qk_clip_threshold: float = flag(
        100.0, "the attention logit above which --qk-clip shrinks a head", at_least=1e-6, **FLOAT32
    )
    qk_clip_alpha: float = flag(
        0.5,
        "--qk-clip multiplies the query weights by this power of its factor, and the key weights "
        "by the rest",
        at_most=1,
    )
    log_max_attention_logit: bool = flag(
        False, "log the largest attention logit of each step, as --qk-clip does"
    )
    hidden_dropout: float = flag(
        0.1, "probability of dropout on the embeddings and the residual branches", below=1
    )
    attention_dropout: float = flag(0.1, "probability of dropout on attention's weights", below=1)
    padded_vocab_size: int | None = flag(
        None,
        "rows of the word embeddings, if more than the tokenizer has tokens",
        at_least=1,
        below=2**31,
    )
    make_vocab_size_divisible_by: int = flag(
        128,
        "pad each tensor rank's shard of the vocabulary to a multiple of this; the padding takes "
        "no probability",
        **WIDTH,
    )
    recompute_granularity: str | None = flag(
        None,
        "activation recomputation: full runs each block again in the backward pass; selective "
        "recomputes only the parts in --recompute-modules",
        choices=("full", "selective"),
    )
    recompute_modules: tuple[str, ...] = flag(
        (),
        "parts that selective recomputation covers: layernorm, mlp, moe, moe_act, shared_experts, "
        "mla_up_proj, gdn, gdn_norm_out; every run recomputes core_attn, attention's weights",
        choices=("core_attn", *RECOMPUTED_MODULES, *UNBUILT_MODULES),
    )
    recompute_method: str = flag(
        "uniform",
        "blocks that full recomputation covers: uniform all, in segments of "
        "--recompute-num-layers; block only that many at the start of each pipeline chunk",
        choices=("uniform", "block"),
    )
    recompute_num_layers: int = flag(
        1,
        "blocks in each recomputed segment, or with --recompute-method block the recomputed "
        "blocks of each pipeline chunk; 0 recomputes nothing",
    )
    mtp_loss_scaling_factor: float = flag(
        0.1, "weight of the MTP loss, which is the mean over --mtp-num-layers", **FLOAT32
    )
    flash_attention_version: int | None = flag(
        None,
        "3 or 4 picks an installed FlashAttention, and 2 keeps to torch's own kernels; by default "
        "an installed one is used",
        choices=(2, 3, 4),
    )
    compile: bool = on_by_default(
        "use torch.compile", instead="run eagerly, with slower steps and a quicker start"
    )
    force_compile: bool = flag(
        False, "use torch.compile even in a run on CPUs that is too short to repay its cost"
    )

    # These are no flags of this section.
    output_layer_std: float | None = None  # set by --use-mup, in place of `init_method_std`
    routing: Routing = field(default_factory=Routing)
    fp8: Fp8Config = field(default_factory=Fp8Config)
