"""The sections that make up the flags of `pretrain_gpt.py`, in the order of its `--help`."""

from megatron_lite.arguments.aliases import Aliases
from megatron_lite.arguments.flags.checkpoint import CheckpointConfig, ExitConfig, GuardConfig
from megatron_lite.arguments.flags.data import DataConfig
from megatron_lite.arguments.flags.distillation import DistillationConfig
from megatron_lite.arguments.flags.experts import ExpertFlags, Routing
from megatron_lite.arguments.flags.fp8 import Fp8Config
from megatron_lite.arguments.flags.graphs import GraphConfig
from megatron_lite.arguments.flags.hybrid import HybridFlags
from megatron_lite.arguments.flags.logging import LogConfig
from megatron_lite.arguments.flags.model import Backbone, Latent
from megatron_lite.arguments.flags.model_options import ModelOptionFlags
from megatron_lite.arguments.flags.mup import Mup
from megatron_lite.arguments.flags.optimizer import (
    MuonConfig,
    OptimizerConfig,
    PrecisionConfig,
    ScheduleConfig,
)
from megatron_lite.arguments.flags.parallel import ParallelConfig
from megatron_lite.arguments.flags.positions import Positions
from megatron_lite.arguments.flags.preset import PresetConfig
from megatron_lite.arguments.flags.run import PreviewConfig, TrainingConfig
from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.arguments.hybrid_aliases import HybridAliases
from megatron_lite.arguments.releases import Release

TRAINING_SECTIONS = (
    PresetConfig,
    Backbone,
    Positions,
    ModelOptionFlags,
    ExpertFlags,
    Routing,
    Latent,
    HybridFlags,
    TrainingConfig,
    ScheduleConfig,
    OptimizerConfig,
    MuonConfig,
    Mup,
    DistillationConfig,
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
    HybridAliases,
)
