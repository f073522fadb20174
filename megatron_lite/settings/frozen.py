"""All that a run was asked to do, as one value that every part may read."""

from dataclasses import dataclass
from typing import Any

from megatron_lite.checkpoint.megatron import MegatronCheckpoint
from megatron_lite.flags.checkpoint import CheckpointConfig, ExitConfig
from megatron_lite.flags.data import DataConfig
from megatron_lite.flags.guards import GuardConfig
from megatron_lite.flags.logging import LogConfig
from megatron_lite.flags.model import Architecture, ModelOptions
from megatron_lite.flags.optimizer import (
    OptimizerConfig,
    PrecisionConfig,
    ScheduleConfig,
)
from megatron_lite.flags.parallel import ParallelConfig
from megatron_lite.flags.run import PreviewConfig, TrainingConfig
from megatron_lite.hf.source import HubModel
from megatron_lite.layout.ranks import Layout
from megatron_lite.layout.stages import Chunk
from megatron_lite.recipe import Recipe
from megatron_lite.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Settings:
    given: dict[str, Any]
    architecture: Architecture
    model: ModelOptions
    parallel: ParallelConfig
    training: TrainingConfig
    optimizer: OptimizerConfig
    precision: PrecisionConfig
    schedule: ScheduleConfig
    data: DataConfig
    checkpoint: CheckpointConfig
    exit: ExitConfig
    log: LogConfig
    guards: GuardConfig
    preview: PreviewConfig
    layout: Layout
    stages: list[list[Chunk]]
    tokenizer: Tokenizer
    hub_model: HubModel | None
    megatron: MegatronCheckpoint | None  # whose weights a new run takes, before the hub model's
    meanings: list[str]  # of the flags that Megatron's releases read differently
    recipe: Recipe  # with the groups of --freeze and --lr-scale
