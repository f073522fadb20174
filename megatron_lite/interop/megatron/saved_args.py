"""Translation of the `args` that Megatron-LM saves in a checkpoint to our flags."""

from collections.abc import Mapping
from typing import Any

from megatron_lite.arguments.flag import build, flags_of
from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.flags.mup import MULTIPLIERS
from megatron_lite.arguments.hybrid_aliases import STACK_NAMES
from megatron_lite.arguments.megatron_flags import FOREIGN_FLAGS, OTHER_MODELS
from megatron_lite.arguments.model_spec import FlagValues
from megatron_lite.messages import UserError

Args = Mapping[str, Any]

# The integers that we rely on, each with its value when it is absent or None.
COUNTS = {
    "tensor_model_parallel_size": 1,
    "pipeline_model_parallel_size": 1,
    "expert_model_parallel_size": 1,
    "make_vocab_size_divisible_by": 128,
    "vocab_size": -1,
    "seq_length": 0,
}
# Other names under which a flag of ours may be saved. They have priority over our name.
_OTHER_NAMES = {
    "num_layers": ["encoder_num_layers"],
    "norm_epsilon": ["layernorm_epsilon"],
    "apply_layernorm_1p": ["layernorm_zero_centered_gamma"],
    "rotary_base": ["rope_theta", "rotary_theta"],  # as forks have it
}
# Beside `OTHER_MODELS`, the flags with which we would misread a checkpoint's weights.
_UNSUPPORTED = (
    "--moe-apply-probs-on-input",
    "--use-mup",
    "--wide-residual-num-streams",  # as --wide-residual is saved
    "--moe-mlp-glu-interleave-size",
    "--moe-shared-expert-glu-interleave-size",
)
# The flags of hybrids, whose tensors we cannot read in Megatron's form.
_HYBRID = (
    "--hybrid-layer-pattern",
    "--hybrid-override-pattern",
    "--hybrid-attention-ratio",
    "--hybrid-mlp-ratio",
    "--is-hybrid-model",
    "--experimental-attention-variant",
    "--linear-attention-type",
)
_TANH_GELU_ARGS = ("bias_gelu_fusion", "openai_gelu", "use_te_activation_func")  # any one suffices
_TOKENIZER_ARGS = (
    "tokenizer_type",
    "tokenizer_model",
    "vocab_file",
    "merge_file",
    "legacy_tokenizer",
)
# Those that only one type of tokenizer reads. `vocab_size` is often saved for others too.
_ARGS_BY_TOKENIZER_TYPE = {
    "NullTokenizer": ("vocab_size", "null_tokenizer_eod_id", "null_tokenizer_pad_id"),
    "TikTokenizer": (
        "vocab_size",
        "tiktoken_pattern",
        "tiktoken_num_special_tokens",
        "tiktoken_special_tokens",
    ),
}


def with_counts(args: Args) -> dict[str, Any]:
    """The args with an integer for each of `COUNTS`."""
    counts = {name: int(args.get(name) or default) for name, default in COUNTS.items()}
    return {**args, **counts}


def architecture_of_args(args: Args) -> Architecture:
    """The model that Megatron's args describe, with its padded vocabulary and no MTP blocks."""
    _refuse_unsupported(args)
    flags = _same_named_flags(args)
    if args.get("use_rotary_position_embeddings") and "rope_type" not in flags:
        flags["position_embedding_type"] = "rope"
    elif not args.get("add_position_embedding", True):
        flags.setdefault("position_embedding_type", "none")
    if args.get("multi_latent_attention") and args.get("original_max_position_embeddings"):
        flags["yarn_original_max_position_embeddings"] = args["original_max_position_embeddings"]
    flags["tanh_gelu"] = any(args.get(name) for name in _TANH_GELU_ARGS)
    flags["mtp_num_layers"] = 0  # the weights of multi-token prediction (MTP) are not read
    flags |= dict.fromkeys(MULTIPLIERS, 1.0)  # which act only with --use-mup
    flags["vocabulary"] = args["padded_vocab_size"]
    return build(Architecture, flags)


def tokenizer_flags_of_args(args: Args) -> FlagValues:
    """Our flags for the tokenizer that Megatron's args name."""
    tokenizer_type = args.get("tokenizer_type")
    flags: FlagValues = {}
    for name in [*_TOKENIZER_ARGS, *_ARGS_BY_TOKENIZER_TYPE.get(str(tokenizer_type), ())]:
        value = args.get(name)
        if value not in (None, -1, "", []):
            flags[name] = tuple(value) if isinstance(value, list) else value

    # From Core 0.18, the first with this flag, --vocab-size counts the end-of-document token.
    counts_eod = tokenizer_type == "NullTokenizer" and "null_tokenizer_eod_id" in args
    if counts_eod and "vocab_size" in flags:
        flags["vocab_size"] -= 1
    return flags


def _refuse_unsupported(args: Args) -> None:
    """Refuse args that turn on a part which our model does not have."""
    if args.get("enable_gpt_oss") and args.get("position_embedding_type") == "yarn":
        raise UserError("it has --enable-gpt-oss, whose settings of YaRN it does not record")
    for name in STACK_NAMES:
        if name in str(args.get("spec")):
            raise UserError(f"it has the --spec {name}")
    for option in [*OTHER_MODELS, *_UNSUPPORTED, *_HYBRID]:
        value = args.get(option.removeprefix("--").replace("-", "_"))
        if not value:
            continue
        foreign = FOREIGN_FLAGS.get(option)
        means_off = foreign and str(value) in foreign.off_values
        if not means_off:
            raise UserError(f"it has {option}")


def _same_named_flags(args: Args) -> FlagValues:
    """The flags of `Architecture` that the args have, under our name or one of `_OTHER_NAMES`."""
    flags = {}
    for item in flags_of(Architecture):
        names = [*_OTHER_NAMES.get(item.name, []), item.name]
        values = [args[name] for name in names if args.get(name) is not None]
        if not values:
            continue
        value = values[0]
        if item.default == ():  # a pattern of layers or a window, which we hold as words
            entries = value if isinstance(value, list | tuple) else [value]
            value = tuple(str(entry) for entry in entries)
        flags[item.name] = value
    return flags
