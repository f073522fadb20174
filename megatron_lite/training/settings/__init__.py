"""A command line, joined with the tokenizer and any model that it loads, checked and frozen.

Nothing here imports torch, unless a recipe does, and every rank gets the same answer.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron_lite.arguments.aliases import translate_aliases
from megatron_lite.arguments.flag import build
from megatron_lite.arguments.flags.checkpoint import CheckpointConfig, ExitConfig, GuardConfig
from megatron_lite.arguments.flags.data import DataConfig
from megatron_lite.arguments.flags.experts import Routing
from megatron_lite.arguments.flags.fp8 import Fp8Config
from megatron_lite.arguments.flags.graphs import GraphConfig
from megatron_lite.arguments.flags.logging import LogConfig
from megatron_lite.arguments.flags.model import Architecture, ModelOptionFlags
from megatron_lite.arguments.flags.mup import MULTIPLIERS, Mup
from megatron_lite.arguments.flags.optimizer import (
    MuonConfig,
    OptimizerConfig,
    PrecisionConfig,
    ScheduleConfig,
)
from megatron_lite.arguments.flags.parallel import ParallelConfig
from megatron_lite.arguments.flags.run import PreviewConfig, TrainingConfig
from megatron_lite.arguments.layout import fewest_ranks, layout_of
from megatron_lite.arguments.megatron_flags import FOREIGN_FLAGS
from megatron_lite.arguments.parser import parse
from megatron_lite.arguments.releases import translate_release
from megatron_lite.arguments.sections import TRAINING_SECTIONS
from megatron_lite.arguments.stages import split_layers
from megatron_lite.config.optimizer import ParameterGroup
from megatron_lite.interop.huggingface.source import HubModel
from megatron_lite.interop.megatron.checkpoint import MegatronCheckpoint
from megatron_lite.messages import UserError, require
from megatron_lite.model.recipe import Recipe, load_recipe
from megatron_lite.parallel.layout import Layout
from megatron_lite.parallel.pipeline.stages import Chunk
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.training.settings.counting import with_counts
from megatron_lite.training.settings.origin import find_origin, with_model_of, with_rejected
from megatron_lite.training.settings.relations import (
    check_together,
    report_idle_flags,
    report_substitutes,
)
from megatron_lite.training.start.vocabulary import choose_vocabulary

DESCRIPTION = """Pretrain a GPT model. Start it with python, or with torchrun for several ranks.

Megatron-LM's other flags are each accepted as having no effect, or refused with the reason."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """All that a run was asked to do, as one value that every part may read."""

    given: dict[str, Any]  # the flags that were given or inherited, by field name
    architecture: Architecture
    model: ModelOptionFlags
    parallel: ParallelConfig
    graphs: GraphConfig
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

    @property
    def saves(self) -> bool:
        """Whether the run keeps its weights: in --save, or else in a folder that it names."""
        if self.training.skip_train:
            return False
        is_a_trial = self.data.mock_data and not self.recipe.dataset
        return bool(self.checkpoint.save) or not (self.checkpoint.no_save or is_a_trial)


def read_settings(argv: Sequence[str], world_size: int, recipe: Recipe | None = None) -> Settings:
    given = parse(argv, DESCRIPTION, TRAINING_SECTIONS, FOREIGN_FLAGS)
    return settings_from(given, world_size, recipe)


def settings_from(given: dict[str, Any], world_size: int, recipe: Recipe | None = None) -> Settings:
    given, meanings = translate_release(with_rejected(translate_aliases(given)))
    preview = build(PreviewConfig, given)
    origin, given = find_origin(given, preview.dry_run)
    routing = build(Routing, given)
    options = build(ModelOptionFlags, given | {"routing": routing, "fp8": build(Fp8Config, given)})
    mup = build(Mup, given)
    values = {name: x for name, x in given.items() if mup.use_mup or name not in MULTIPLIERS}
    values = with_model_of(origin, values)
    parallel = _parallel(build(ParallelConfig, given), bool(values.get("num_experts")))
    if preview.dry_run or preview.build_indexes_only:
        world_size = preview.world_size or fewest_ranks(parallel)
    elif preview.world_size not in (None, world_size):
        raise UserError(
            f"--world-size {preview.world_size} starts no ranks, and the launcher started "
            f"{world_size}; remove it, or add --dry-run"
        )
    layout = layout_of(parallel, world_size)
    if values.get("skip_train"):
        values.setdefault("lr", 0.0)

    # The flags first, so that a mistake in them does not wait for the tokenizer's files.
    values["width"] = mup.width(build(Architecture, values | {"vocabulary": 1}))
    training = build(TrainingConfig, values | {"data_ranks": layout.data})
    schedule, data = build(ScheduleConfig, values), build(DataConfig, values)
    optimizer = build(OptimizerConfig, values | {"muon": build(MuonConfig, values)})
    recipe = _recipe(recipe, options.recipe, optimizer)
    if not data.given and not preview.dry_run and not recipe.dataset:
        raise UserError(
            "no data was given; add --data-path with the prefix of a .bin and .idx pair from "
            "tools/preprocess_data.py, --data-dir with a nanoGPT folder, or --mock-data for a trial"
        )
    tokenizer, values["vocabulary"] = choose_vocabulary(given, values, data, origin)
    architecture, options = mup.scale(build(Architecture, values), options)
    settings = Settings(
        given=given,
        architecture=architecture,
        model=options,
        parallel=parallel,
        graphs=build(GraphConfig, values),
        training=training,
        optimizer=optimizer,
        precision=build(PrecisionConfig, values),
        schedule=schedule,
        data=data,
        checkpoint=build(CheckpointConfig, given),
        exit=build(ExitConfig, values),
        log=build(LogConfig, values),
        guards=build(GuardConfig, values),
        preview=preview,
        layout=layout,
        stages=split_layers(
            architecture.num_layers, parallel.pipeline, architecture.mtp_num_layers
        ),
        tokenizer=tokenizer,
        hub_model=origin.hub_model,
        megatron=origin.megatron,
        meanings=meanings,
        recipe=recipe,
    )
    check_together(settings, origin.saved)
    report_idle_flags(settings)
    report_substitutes(settings)
    resumed = origin.saved.manifest if origin.saved and origin.is_resumed else None
    return with_counts(settings, resumed)


def _parallel(config: ParallelConfig, has_experts: bool) -> ParallelConfig:
    """Fills in the expert tensor size, which is 0 for a model with no experts."""
    if not has_experts and (size := config.expert_model_parallel_size) > 1:
        raise UserError(
            f"--expert-model-parallel-size {size} needs --num-experts; add or remove it"
        )
    shards = config.expert_tensor_parallel_size or config.tensor_model_parallel_size
    return replace(config, expert_tensor_parallel_size=shards * has_experts)


def _recipe(given: Recipe | None, path: Path | None, config: OptimizerConfig) -> Recipe:
    """The user's recipe, with the parameter groups that flags ask for."""
    require(isinstance(given, Recipe | None), "recipe", given, "a Recipe; --recipe takes a file")
    if given and path:
        raise UserError(f"main was given a recipe, and --recipe {path} too; keep one")
    recipe = given or load_recipe(path)
    groups = [*recipe.parameter_groups, *(ParameterGroup(g, frozen=True) for g in config.freeze)]
    if config.width != 1 and config.optimizer == "adam":  # Muon scales its own steps
        groups.append(ParameterGroup(role="matrix", lr_scale=1 / config.width))
    if not config.embedding_weight_decay:
        groups.append(ParameterGroup("*_embeddings.weight", weight_decay=0.0))
    for word in config.lr_scale:
        try:
            glob, factor = word.rsplit("=", 1)
            groups.append(ParameterGroup(glob, lr_scale=float(factor)))
        except (ValueError, UserError):
            raise UserError(
                f"--lr-scale {word} is not GLOB=FACTOR, from 0 to 3e38, as in 'blocks.*=0.5'"
            ) from None
    return replace(recipe, parameter_groups=groups)
