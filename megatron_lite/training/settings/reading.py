"""From a command line to `Settings`: translate, inherit, build each section, and check."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from megatron_lite.arguments.aliases import translate_aliases
from megatron_lite.arguments.flag import build
from megatron_lite.arguments.flags.checkpoint import CheckpointConfig, ExitConfig, GuardConfig
from megatron_lite.arguments.flags.data import DataConfig
from megatron_lite.arguments.flags.distillation import DistillationConfig
from megatron_lite.arguments.flags.experts import Routing
from megatron_lite.arguments.flags.fp8 import Fp8Config
from megatron_lite.arguments.flags.graphs import GraphConfig
from megatron_lite.arguments.flags.logging import LogConfig
from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.flags.model_options import ModelOptionFlags
from megatron_lite.arguments.flags.mup import Mup
from megatron_lite.arguments.flags.optimizer import (
    MuonConfig,
    OptimizerConfig,
    PrecisionConfig,
    ScheduleConfig,
)
from megatron_lite.arguments.flags.parallel import ParallelConfig
from megatron_lite.arguments.flags.run import PreviewConfig, TrainingConfig
from megatron_lite.arguments.hybrid_aliases import chunk_sizes
from megatron_lite.arguments.layout import fewest_ranks, layout_of
from megatron_lite.arguments.megatron_flags import FOREIGN_FLAGS
from megatron_lite.arguments.parser import parse_in_full
from megatron_lite.arguments.refusals import refuse_together
from megatron_lite.arguments.releases import translate_release
from megatron_lite.arguments.sections import TRAINING_SECTIONS
from megatron_lite.arguments.stages import split_layers
from megatron_lite.messages import UserError, require
from megatron_lite.model.recipe import Recipe, load_recipe
from megatron_lite.storage import AnyPath
from megatron_lite.training.settings.counting import Corpus, with_counts
from megatron_lite.training.settings.definition import Settings
from megatron_lite.training.settings.elastic import fit_to_ranks, layout_within, with_load_from_save
from megatron_lite.training.settings.notices import report_idle_flags, report_substitutes
from megatron_lite.training.settings.parameter_groups import (
    with_decay_of_qk_norms,
    with_parameter_groups,
)
from megatron_lite.training.settings.preset import (
    check_preset,
    describe_rules,
    preset_of,
    rules_for,
    with_rules,
)
from megatron_lite.training.settings.relations import check_together
from megatron_lite.training.start.resolve import resolve_start

DESCRIPTION = """Pretrain a GPT model. Start it with python, or with torchrun for several ranks.

Megatron-LM's other flags are each accepted as having no effect, or refused with the reason."""


def read_settings(
    argv: Sequence[str],
    world_size: int,
    recipe: Recipe | None = None,
    timed: Mapping[str, Any] | None = None,
    *,
    full_world_size: int | None = None,
) -> Settings:
    """Parse and check the command line of a job with `world_size` ranks.

    `timed` has the flags that take the place of --train-minutes, once some steps have been timed.
    Only an elastic job has a `full_world_size`, which is its ranks when it has all its nodes.
    """
    given, turned_off = parse_in_full(
        argv, DESCRIPTION, TRAINING_SECTIONS, FOREIGN_FLAGS, refuse_together
    )
    if timed:
        del given["train_minutes"]
        given |= timed
    is_preview = given.get("dry_run") or given.get("build_indexes_only")
    if full_world_size is None or is_preview:
        return settings_from(given, world_size, recipe, turned_off)
    full = settings_from(given, full_world_size, recipe, turned_off, is_elastic=True)
    return fit_to_ranks(full, world_size)


def settings_from(
    given: dict[str, Any],
    world_size: int,
    recipe: Recipe | None = None,
    turned_off: frozenset[str] = frozenset(),
    *,
    is_elastic: bool = False,
) -> Settings:
    """Build and check a run's settings from its parsed flags, which are given by field name.

    A preset leaves alone the flags that were `turned_off`. If the job `is_elastic`, its ranks need
    not divide into replicas, nor divide the batch.
    """
    given, meanings = translate_release(translate_aliases(given))
    if is_elastic:
        given = with_load_from_save(given)
    preview = build(PreviewConfig, given)
    start = resolve_start(given)
    has_experts = bool(start.values.get("num_experts"))
    parallel = _parallel_config(start.flags, has_experts=has_experts)
    lay_out = layout_within if is_elastic else layout_of
    layout = lay_out(parallel, _world_size(preview, parallel, world_size))
    data = build(DataConfig, start.values)

    check_preset(start)
    tokenizer = None
    chosen_recipe = None
    preset = None
    rules = []
    if "preset" in given:
        # Counting the corpus needs these two.
        tokenizer = start.choose_tokenizer(data)
        chosen_recipe = _chosen_recipe(recipe, start.flags.get("recipe", ()))
        preset = preset_of(start, layout, Corpus(data, tokenizer, chosen_recipe), turned_off)
        rules = rules_for(start, preset, gives_rates="lr_scale" in given)
        start = with_rules(start, preset, rules)
        meanings += describe_rules(given["preset"], rules)

    flags = start.flags
    values = dict(start.values)
    if values.get("skip_train"):
        values.setdefault("lr", 0.0)

    # The flags come first, so that a mistake in them does not wait for the tokenizer's files.
    parts = {"routing": build(Routing, flags), "fp8": build(Fp8Config, flags)}
    options = build(ModelOptionFlags, flags | parts)
    mup = build(Mup, flags)
    values["width"] = mup.width(build(Architecture, values | {"vocabulary": 1}))
    training = build(
        TrainingConfig, values | {"data_ranks": layout.data, "pads_batches": is_elastic}
    )
    schedule = build(ScheduleConfig, values)
    optimizer = build(OptimizerConfig, values | {"muon": build(MuonConfig, values)})
    chosen_recipe = chosen_recipe or _chosen_recipe(recipe, options.recipe)
    recipe = with_parameter_groups(chosen_recipe, optimizer, has_experts)
    if not (data.given or recipe.dataset or preview.dry_run):
        raise UserError(
            "no data was given; add --data-path with the prefix of a .bin and .idx pair from "
            "tools/preprocess_data.py, --data-dir with a nanoGPT folder, or --mock-data for a trial"
        )

    tokenizer = tokenizer or start.choose_tokenizer(data)
    architecture, options = mup.scale(start.architecture_for(tokenizer), options)
    if optimizer.apply_wd_to_qk_layernorm:
        recipe = with_decay_of_qk_norms(recipe, architecture)
    settings = Settings(
        given=flags,
        architecture=architecture,
        model=options,
        parallel=parallel,
        graphs=build(GraphConfig, values),
        training=training,
        optimizer=optimizer,
        distillation=build(DistillationConfig, flags),
        precision=build(PrecisionConfig, values),
        schedule=schedule,
        data=data,
        checkpoint=build(CheckpointConfig, flags),
        exit=build(ExitConfig, values),
        log=build(LogConfig, values),
        guards=build(GuardConfig, values),
        preview=preview,
        start=start,
        layout=layout,
        stages=split_layers(
            architecture.num_layers, parallel.pipeline, architecture.mtp_num_layers
        ),
        tokenizer=tokenizer,
        recipe=recipe,
        meanings=meanings,
        preset=preset,
        chooses_layers="num_layers" not in given,
    )
    check_together(settings)
    report_idle_flags(settings, unasked={name for rule in rules for name in rule.flags})
    report_substitutes(settings)
    return with_counts(settings)


def _parallel_config(flags: dict[str, Any], *, has_experts: bool) -> ParallelConfig:
    """Build the parallel sizes. The experts' tensor-parallel size is 0 for a dense model."""
    pattern_chunks = chunk_sizes(flags.get("hybrid_layer_pattern", ""))
    config = build(ParallelConfig, flags | {"pattern_chunks": pattern_chunks})
    if has_experts:
        size = config.expert_tensor_parallel_size or config.tensor_model_parallel_size
        return replace(config, expert_tensor_parallel_size=size)
    if config.expert_model_parallel_size > 1:
        raise UserError(
            f"--expert-model-parallel-size {config.expert_model_parallel_size} needs "
            "--num-experts; add or remove it"
        )
    return replace(config, expert_tensor_parallel_size=0)


def _world_size(preview: PreviewConfig, parallel: ParallelConfig, launched: int) -> int:
    """The number of ranks to lay out: those that were launched, or those a preview assumes."""
    if preview.dry_run or preview.build_indexes_only:
        return preview.world_size or fewest_ranks(parallel)
    if preview.world_size not in (None, launched):
        raise UserError(
            f"--world-size {preview.world_size} starts no ranks, and the launcher started "
            f"{launched}; remove it, or add --dry-run"
        )
    return launched


def _chosen_recipe(passed: Recipe | None, paths: Sequence[AnyPath]) -> Recipe:
    """The recipe that was passed to `main`, or else that of the files of --recipe."""
    require(isinstance(passed, Recipe | None), "recipe", passed, "a Recipe; --recipe takes a file")
    if not passed:
        return load_recipe(*paths)
    if paths:
        raise UserError(f"main was given a recipe, and --recipe {paths[0]} too; keep one")
    return passed
