"""Flags that are other spellings of our flags, and the translation that replaces them."""

from dataclasses import dataclass
from typing import Any

from megatron_lite import limits
from megatron_lite.arguments.flag import INT32, LENGTH, flag
from megatron_lite.arguments.flags.model import ACTIVATIONS
from megatron_lite.arguments.flags.run import RUN_LENGTH_FLAGS
from megatron_lite.arguments.hybrid_aliases import translate_hybrid
from megatron_lite.messages import UserError, log


@dataclass(frozen=True, kw_only=True)
class Aliases:
    """Other spellings of flags.

    `translate_aliases` replaces each by the flag that it stands for, before anything reads it.
    """

    use_rotary_position_embeddings: bool = flag(False, "stands for --position-embedding-type rope")
    no_position_embedding: bool = flag(
        False, "stands for --position-embedding-type none, unless another flag asks for RoPE"
    )
    enable_gpt_oss: bool = flag(
        False,
        "stands for gpt-oss's YaRN, wherever no other flag says otherwise: "
        "--position-embedding-type yarn --rotary-scaling-factor 32 "
        "--yarn-original-max-position-embeddings 4096 --no-yarn-correction-range-round-to-int",
    )
    openai_gelu: bool = flag(
        False, "use the tanh approximation of GELU, even with --no-bias-gelu-fusion"
    )
    checkpoint_activations: bool = flag(False, "stands for --recompute-granularity full")
    recompute_activations: bool = flag(False, "stands for --recompute-granularity selective")
    moe_layer_recompute: bool = flag(
        False, "stands for --recompute-granularity selective, with moe among --recompute-modules"
    )
    train_full_dataset: bool = flag(False, "stands for --train-epochs 1")
    original_max_position_embeddings: int | None = flag(
        None, "with MLA, stands for --yarn-original-max-position-embeddings", **INT32
    )
    exit_signal_handler_for_training: bool = flag(False, "stands for --exit-signal-handler")
    use_torch_fsdp2: bool = flag(
        False,
        "stands for --use-megatron-fsdp --data-parallel-sharding-strategy optim_grads_params "
        "(ZeRO-3)",
    )
    torch_fsdp2_no_reshard_after_forward: bool = flag(
        False,
        "with --use-torch-fsdp2, keep the weights unsharded, as "
        "--data-parallel-sharding-strategy optim_grads (ZeRO-2) does",
    )
    fp8_hybrid: bool = flag(False, "stands for --fp8-format hybrid")
    fp8_e4m3: bool = flag(False, "stands for --fp8-format e4m3")
    enable_cuda_graph: bool = flag(
        False,
        "stands for --cuda-graph-impl local",
        names=("--enable-cuda-graph", "--external-cuda-graph"),
    )
    encoder_num_layers: int | None = flag(
        None, "stands for --num-layers", at_least=1, at_most=limits.LAYERS
    )
    encoder_seq_length: int | None = flag(None, "stands for --seq-length", **LENGTH)


def translate_aliases(given: dict[str, Any]) -> dict[str, Any]:
    """Return the given flags with each alias replaced, and the flags that they imply added."""
    values = dict(given)
    _translate_positions(values)
    _translate_gpt_oss(values)
    _translate_openai_gelu(values)
    if values.get("optimizer") == "dist_muon":
        values["optimizer"] = "muon"
        values["use_distributed_optimizer"] = True
    _translate_torch_fsdp2(values)
    _translate_fp8_formats(values)
    if values.pop("enable_cuda_graph", False):
        values["cuda_graph_impl"] = "local"
    if values.pop("exit_signal_handler_for_training", False):
        values["exit_signal_handler"] = True
    _add_implied_document_masks(values)
    _translate_recomputation(values)
    _translate_full_dataset(values)
    _translate_original_context(values)
    _translate_encoder_sizes(values)
    translate_hybrid(values)
    return values


def _translate_positions(values: dict[str, Any]) -> None:
    """Replace the two switches of Megatron 23.06 by --position-embedding-type. RoPE wins."""
    asks_for_none = values.pop("no_position_embedding", False)
    asks_for_rope = values.pop("use_rotary_position_embeddings", False)
    if values.get("position_embedding_type") in ("rope", "yarn"):
        return
    if asks_for_rope:
        values["position_embedding_type"] = "rope"
    elif asks_for_none:
        values["position_embedding_type"] = "none"


def _translate_gpt_oss(values: dict[str, Any]) -> None:
    """Fill in gpt-oss's YaRN. Beside flags that rule YaRN out, the switch stays for its notice."""
    has_rope = values.get("position_embedding_type", "yarn") in ("rope", "yarn")
    if not values.get("enable_gpt_oss") or not has_rope or values.get("rope_type") == "rope":
        return
    del values["enable_gpt_oss"]
    values["position_embedding_type"] = "yarn"
    values.setdefault("rotary_scaling_factor", 32.0)
    values.setdefault("yarn_original_max_position_embeddings", 4096)
    values.setdefault("yarn_correction_range_round_to_int", False)


def _translate_openai_gelu(values: dict[str, Any]) -> None:
    if not values.pop("openai_gelu", False):
        return
    has_other_activation = any(values.get(name) for name in ACTIVATIONS)
    has_biases = values.get("add_bias_linear", True)
    if has_other_activation or not has_biases:
        raise UserError(
            "--openai-gelu goes with neither another activation, such as --swiglu, nor "
            "--disable-bias-linear"
        )
    values["tanh_gelu"] = True


def _translate_torch_fsdp2(values: dict[str, Any]) -> None:
    if not values.pop("use_torch_fsdp2", False):
        return
    if values.pop("torch_fsdp2_no_reshard_after_forward", False):
        strategy = "optim_grads"
    else:
        strategy = "optim_grads_params"
    if values.get("data_parallel_sharding_strategy", strategy) != strategy:
        raise UserError(
            f"--use-torch-fsdp2 means {strategy}; for another "
            "--data-parallel-sharding-strategy give --use-megatron-fsdp in its place"
        )
    values["use_megatron_fsdp"] = True
    values["data_parallel_sharding_strategy"] = strategy


def _translate_fp8_formats(values: dict[str, Any]) -> None:
    for name in ("hybrid", "e4m3"):
        if not values.pop(f"fp8_{name}", False):
            continue
        if values.get("fp8_format", name) != name:
            raise UserError(f"--fp8-{name} and the format {values['fp8_format']} differ; keep one")
        values["fp8_format"] = name


def _add_implied_document_masks(values: dict[str, Any]) -> None:
    """Add the flags that keep packed documents apart, where another flag implies them."""
    if values.get("sft"):
        values["dataloader_inter_document_masking"] = True
    if values.get("dataloader_inter_document_masking"):
        values["reset_attention_mask"] = True
        values["reset_position_ids"] = True


def _translate_recomputation(values: dict[str, Any]) -> None:
    """Replace the switches that ask for recomputation. Full recomputation includes the others."""
    if values.pop("recompute_activations", False):
        values.setdefault("recompute_granularity", "selective")
    if values.pop("moe_layer_recompute", False):
        values.setdefault("recompute_granularity", "selective")
        values["recompute_modules"] = (*values.get("recompute_modules", ()), "moe")
    if values.pop("checkpoint_activations", False):
        values["recompute_granularity"] = "full"


def _translate_full_dataset(values: dict[str, Any]) -> None:
    if not values.pop("train_full_dataset", False):
        return
    if any(name in values for name in RUN_LENGTH_FLAGS):
        raise UserError(
            "--train-full-dataset sets the length of the run; remove it, or --train-iters, "
            "--train-samples and --train-epochs"
        )
    values["train_epochs"] = 1.0


def _translate_original_context(values: dict[str, Any]) -> None:
    """Replace --original-max-position-embeddings, which Megatron reads only for MLA's YaRN."""
    length = values.pop("original_max_position_embeddings", None)
    if not length:
        return
    # MLA may come from a checkpoint, so only a run with the other YaRN is known to lack it.
    has_other_yarn = values.get("position_embedding_type") == "yarn"
    if has_other_yarn and not values.get("multi_latent_attention"):
        log.warning(
            "--original-max-position-embeddings has no effect without --multi-latent-attention; "
            "see --yarn-original-max-position-embeddings"
        )
    elif values.setdefault("yarn_original_max_position_embeddings", length) != length:
        raise UserError(
            "--original-max-position-embeddings and --yarn-original-max-position-embeddings "
            "differ; keep one"
        )


def _translate_encoder_sizes(values: dict[str, Any]) -> None:
    for name in ("num_layers", "seq_length"):
        size = values.pop(f"encoder_{name}", None)
        if not size:
            continue
        if values.get(name, size) != size:
            option = name.replace("_", "-")
            raise UserError(f"--encoder-{option} and --{option} differ; give only --{option}")
        values[name] = size
