"""`Settings`, the record of all that a run was asked to do."""

from dataclasses import dataclass
from typing import Any

from megatron_lite.arguments.flags.checkpoint import CheckpointConfig, ExitConfig, GuardConfig
from megatron_lite.arguments.flags.data import DataConfig
from megatron_lite.arguments.flags.distillation import DistillationConfig
from megatron_lite.arguments.flags.graphs import GraphConfig
from megatron_lite.arguments.flags.logging import LogConfig
from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.flags.model_options import ModelOptionFlags
from megatron_lite.arguments.flags.optimizer import OptimizerConfig, PrecisionConfig, ScheduleConfig
from megatron_lite.arguments.flags.parallel import ParallelConfig
from megatron_lite.arguments.flags.run import PreviewConfig, TrainingConfig
from megatron_lite.arguments.preset_rules import Preset
from megatron_lite.model.recipe import Recipe
from megatron_lite.parallel.layout import Layout
from megatron_lite.parallel.pipeline.stages import Chunk
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.training.start.resolve import Start
from megatron_lite.training.start.teacher import TeacherReader


@dataclass(frozen=True, kw_only=True)
class Settings:
    """All that a run was asked to do: each section of its flags, and what follows from them."""

    given: dict[str, Any]  # the flags that were given or inherited, by field name

    # The sections of the flags
    architecture: Architecture
    model: ModelOptionFlags
    parallel: ParallelConfig
    graphs: GraphConfig
    training: TrainingConfig
    optimizer: OptimizerConfig
    distillation: DistillationConfig
    precision: PrecisionConfig
    schedule: ScheduleConfig
    data: DataConfig
    checkpoint: CheckpointConfig
    exit: ExitConfig
    log: LogConfig
    guards: GuardConfig
    preview: PreviewConfig

    # What follows from them
    start: Start  # as this process sees it alone, before `confirm_start`
    layout: Layout
    stages: list[list[Chunk]]  # each pipeline stage's chunks of layers
    tokenizer: Tokenizer
    recipe: Recipe  # with the parameter groups that flags ask for
    # Lines for the log, on a preset's rules and each flag that Megatron's releases read differently
    meanings: list[str]
    preset: Preset | None
    chooses_layers: bool  # no flag gave their number

    @property
    def awaits_timing(self) -> bool:
        """Whether --train-minutes has yet to settle the size and the length of the run."""
        return "train_minutes" in self.given and not self.start.resumed

    @property
    def teacher(self) -> TeacherReader | None:
        """The model whose logits the training steps need, if they need one's."""
        if self.training.skip_train or not self.distillation.runs_teacher:
            return None
        return self.start.teacher

    @property
    def saves(self) -> bool:
        """Whether the run keeps its weights: in --save, or else in a folder that it names."""
        if self.training.skip_train:
            return False
        if self.checkpoint.save:
            return True
        trains_on_mock_data = self.data.mock_data and not self.recipe.dataset
        return not self.checkpoint.no_save and not trains_on_mock_data
