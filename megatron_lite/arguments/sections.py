"""The sections that make up the flags of `pretrain_gpt.py`, in the order of its `--help`."""

from dataclasses import dataclass
from typing import Any

from megatron_lite import limits
from megatron_lite.arguments.flag import LENGTH, flag
from megatron_lite.arguments.flags.checkpoint import CheckpointConfig, ExitConfig, GuardConfig
from megatron_lite.arguments.flags.data import DataConfig
from megatron_lite.arguments.flags.experts import ExpertFlags, Routing
from megatron_lite.arguments.flags.fp8 import Fp8Config
from megatron_lite.arguments.flags.graphs import GraphConfig
from megatron_lite.arguments.flags.logging import LogConfig
from megatron_lite.arguments.flags.model import ACTIVATIONS, Backbone, Latent, ModelOptionFlags
from megatron_lite.arguments.flags.mup import Mup
from megatron_lite.arguments.flags.optimizer import (
    MuonConfig,
    OptimizerConfig,
    PrecisionConfig,
    ScheduleConfig,
)
from megatron_lite.arguments.flags.parallel import ParallelConfig
from megatron_lite.arguments.flags.positions import Positions
from megatron_lite.arguments.flags.run import PreviewConfig, TrainingConfig
from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.arguments.releases import Release
from megatron_lite.messages import UserError


@dataclass(frozen=True, kw_only=True)
class Aliases:
    """Other spellings.

    Each stands for a flag above, and is replaced by it before anything else reads it.
    """

    use_rotary_position_embeddings: bool = flag(False, "--position-embedding-type rope")
    no_position_embedding: bool = flag(False, "--position-embedding-type none, unless rope is on")
    openai_gelu: bool = flag(False, "the tanh GELU, even with --no-bias-gelu-fusion")
    checkpoint_activations: bool = flag(False, "--recompute-granularity full")
    recompute_activations: bool = flag(False, "--recompute-granularity selective")
    exit_signal_handler_for_training: bool = flag(False, "--exit-signal-handler")
    use_torch_fsdp2: bool = flag(False, "--use-megatron-fsdp, with optim_grads_params")
    torch_fsdp2_no_reshard_after_forward: bool = flag(False, "with that, optim_grads")
    fp8_hybrid: bool = flag(False, "--fp8-format hybrid")
    fp8_e4m3: bool = flag(False, "--fp8-format e4m3")
    enable_cuda_graph: bool = flag(
        False, "--cuda-graph-impl local", names=("--enable-cuda-graph", "--external-cuda-graph")
    )
    encoder_num_layers: int | None = flag(None, "--num-layers", at_least=1, at_most=limits.LAYERS)
    encoder_seq_length: int | None = flag(None, "--seq-length", **LENGTH)


TRAINING_SECTIONS = (
    Backbone,
    Positions,
    ModelOptionFlags,
    ExpertFlags,
    Routing,
    Latent,
    TrainingConfig,
    ScheduleConfig,
    OptimizerConfig,
    MuonConfig,
    Mup,
    PrecisionConfig,
    Fp8Config,
    ParallelConfig,
    GraphConfig,
    DataConfig,
    TokenizerConfig,
    CheckpointConfig,
    ExitConfig,
    LogConfig,
    GuardConfig,
    PreviewConfig,
    Release,
    Aliases,
)


def translate_aliases(given: dict[str, Any]) -> dict[str, Any]:
    values = dict(given)
    is_rotary = values.get("position_embedding_type") in ("rope", "yarn")
    if values.pop("no_position_embedding", False) and not is_rotary:
        values["position_embedding_type"] = "none"
    if values.pop("use_rotary_position_embeddings", False) and not is_rotary:
        values["position_embedding_type"] = "rope"
    if values.pop("openai_gelu", False):
        if any(map(values.get, ACTIVATIONS)) or not values.get("add_bias_linear", True):
            raise UserError(
                "--openai-gelu goes with neither another activation, such as --swiglu, nor "
                "--disable-bias-linear"
            )
        values["tanh_gelu"] = True
    if values.get("optimizer") == "dist_muon":
        values |= {"optimizer": "muon", "use_distributed_optimizer": True}
    if values.pop("use_torch_fsdp2", False):
        keeps = values.pop("torch_fsdp2_no_reshard_after_forward", False)
        strategy = "optim_grads" if keeps else "optim_grads_params"
        values["use_megatron_fsdp"] = True
        if values.setdefault("data_parallel_sharding_strategy", strategy) != strategy:
            raise UserError(
                f"--use-torch-fsdp2 means {strategy}; for another "
                "--data-parallel-sharding-strategy give --use-megatron-fsdp in its place"
            )
    for name in ("hybrid", "e4m3"):
        if values.pop(f"fp8_{name}", False) and values.setdefault("fp8_format", name) != name:
            raise UserError(f"--fp8-{name} and the format {values['fp8_format']} differ; keep one")
    if values.pop("enable_cuda_graph", False):
        values["cuda_graph_impl"] = "local"
    if values.pop("exit_signal_handler_for_training", False):
        values["exit_signal_handler"] = True
    if values.get("sft"):
        values["dataloader_inter_document_masking"] = True
    if values.get("dataloader_inter_document_masking"):
        values |= {"reset_attention_mask": True, "reset_position_ids": True}
    if values.pop("recompute_activations", False):
        values.setdefault("recompute_granularity", "selective")
    if values.pop("checkpoint_activations", False):
        values["recompute_granularity"] = "full"
    for name in ("num_layers", "seq_length"):
        value = values.pop(f"encoder_{name}", None)
        if value and values.setdefault(name, value) != value:
            option = name.replace("_", "-")
            raise UserError(f"--encoder-{option} and --{option} differ; give only --{option}")
    return values
