"""A command line, joined with the tokenizer and any model that it loads, checked and frozen.

Nothing here imports torch, unless a recipe does, and every rank gets the same answer.
"""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from megatron_lite.checkpoint.manifest import Checkpoint
from megatron_lite.checkpoint.megatron import MegatronCheckpoint
from megatron_lite.checkpoint.start import find_start, megatron_start, saved_run
from megatron_lite.flags.checkpoint import CheckpointConfig, ExitConfig
from megatron_lite.flags.data import DataConfig
from megatron_lite.flags.experts import Routing
from megatron_lite.flags.flag import build, require_divisible
from megatron_lite.flags.fp8 import Fp8Config
from megatron_lite.flags.guards import GuardConfig
from megatron_lite.flags.logging import LogConfig
from megatron_lite.flags.megatron_flags import FOREIGN_FLAGS
from megatron_lite.flags.model import Architecture, ModelOptions
from megatron_lite.flags.mup import MULTIPLIERS, Mup
from megatron_lite.flags.optimizer import (
    MuonConfig,
    OptimizerConfig,
    PrecisionConfig,
    ScheduleConfig,
)
from megatron_lite.flags.parallel import ParallelConfig
from megatron_lite.flags.parser import parse
from megatron_lite.flags.positions import ROTATION, inherited
from megatron_lite.flags.releases import rejected_iterations, translate_release
from megatron_lite.flags.run import PreviewConfig, TrainingConfig
from megatron_lite.flags.sections import TRAINING_SECTIONS, translate_aliases
from megatron_lite.hf.source import HubModel
from megatron_lite.layout.fit import check_fit
from megatron_lite.layout.ranks import Layout
from megatron_lite.layout.stages import Chunk, split_layers
from megatron_lite.messages import UserError, log, require
from megatron_lite.optim.schedule import Schedule
from megatron_lite.recipe import ParameterGroup, Recipe, load_recipe
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.vocabulary import NAMES_A_TOKENIZER, Origin, choose_vocabulary

DESCRIPTION = """Pretrain a GPT model. Start it with python, or with torchrun for several ranks.

Megatron-LM's other flags are each accepted as having no effect, or refused with the reason."""
YARN_CONTEXT, LONGEST_CONTEXT = "yarn_original_max_position_embeddings", "max_position_embeddings"
# What the first release may have read otherwise in a hub model, and what it took for no effect.
REREAD = "untie_embeddings_and_output_weights", *ROTATION
ONCE_IDLE = "use_te_activation_func", "padded_vocab_size"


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


def read_settings(argv: Sequence[str], world_size: int, recipe: Recipe | None = None) -> Settings:
    given = parse(argv, DESCRIPTION, TRAINING_SECTIONS, FOREIGN_FLAGS)
    return settings_from(given, world_size, recipe)


def settings_from(given: dict[str, Any], world_size: int, recipe: Recipe | None = None) -> Settings:
    given, meanings = translate_release(_with_rejected(translate_aliases(given)))
    preview, routing = build(PreviewConfig, given), build(Routing, given)
    options = build(ModelOptions, given | {"routing": routing, "fp8": build(Fp8Config, given)})
    hub_model = HubModel.open(options.init_from_hf) if options.init_from_hf else None
    if routing.moe_use_upcycling and given.get("load") not in (None, given.get("save")):
        given["finetune"] = True
    checkpoint, trains = build(CheckpointConfig, given), not given.get("skip_train")
    takes_model = (
        checkpoint.use_checkpoint_args or checkpoint.finetune or checkpoint.pretrained_checkpoint
    )
    saved = megatron = None
    if takes_model or not preview.dry_run:
        saved = saved_run(checkpoint, trains, given.get("iterations_to_skip", ()))
        with contextlib.suppress(*[UserError, OSError] * preview.dry_run):
            megatron = None if saved else megatron_start(checkpoint)
    folder = saved.folder.parent if saved else None
    is_resumed = bool(saved) and (
        folder == checkpoint.save or (folder == checkpoint.load and not checkpoint.finetune)
    )
    if saved and (is_resumed or not saved.manifest.run):
        given = _as_it_began(saved, given, keeps_batch=is_resumed and trains)
    if hub_model and saved:
        hub_model = hub_model.with_values(**{n: getattr(saved.architecture, n) for n in REREAD})
    elif hub_model and not megatron and not (preview.dry_run and hub_model.folder.model):
        hub_model = hub_model.with_stored_head()
    if (stored := saved or megatron) and checkpoint.use_checkpoint_args:
        given = _inputs_of(stored, given) | given
    mup = build(Mup, given)
    values = {name: x for name, x in given.items() if mup.use_mup or name not in MULTIPLIERS}
    values = hub_model.join(values) if hub_model else values
    if stored and takes_model:
        values = inherited(_architecture_of(stored, values.get("seq_length", 1)), given) | values
    elif takes_model and "num_layers" not in values:
        find_start(checkpoint, trains, ())  # it may know why
        raise UserError(
            "there is no whole checkpoint to take the architecture from; check --load or "
            "--pretrained-checkpoint, or give --num-layers and the model's other flags"
        )
    parallel = _parallel(build(ParallelConfig, given), bool(values.get("num_experts")))
    if preview.dry_run or preview.build_indexes_only:
        world_size = preview.world_size or Layout.fewest_ranks(parallel)
    elif preview.world_size not in (None, world_size):
        raise UserError(
            f"--world-size {preview.world_size} starts no ranks, and the launcher started "
            f"{world_size}; remove it, or add --dry-run"
        )
    layout = Layout.of(parallel, world_size)
    values.setdefault("max_position_embeddings", values.get("seq_length", 1))
    if (origin := stored or hub_model) and YARN_CONTEXT not in given:
        before = origin.architecture  # YaRN stretches the context that the weights were made for
        values[YARN_CONTEXT] = getattr(before, YARN_CONTEXT if before.is_yarn else LONGEST_CONTEXT)
    if values.get("skip_train"):
        values.setdefault("lr", 0.0)

    # The flags first, so that a mistake in them does not wait for the tokenizer's files.
    values["width"] = mup.width(build(Architecture, values | {"vocabulary": 1}))
    training = build(TrainingConfig, values | {"data_ranks": layout.data})
    schedule, data = build(ScheduleConfig, values), build(DataConfig, values)
    Schedule.of(schedule, training.global_batch_size, training.planned_samples)
    optimizer = build(OptimizerConfig, values | {"muon": build(MuonConfig, values)})
    recipe = _recipe(recipe, options.recipe, optimizer)
    if not data.given and not preview.dry_run and not recipe.dataset:
        raise UserError(
            "no data was given; add --data-path with the prefix of a .bin and .idx pair from "
            "tools/preprocess_data.py, --data-dir with a nanoGPT folder, or --mock-data for a trial"
        )
    origins = Origin(saved, is_resumed, megatron, hub_model)
    tokenizer, values["vocabulary"] = choose_vocabulary(given, values, data, origins)
    architecture, options = mup.scale(build(Architecture, values), options)
    settings = Settings(
        given=given,
        architecture=architecture,
        model=options,
        parallel=parallel,
        training=training,
        optimizer=optimizer,
        precision=build(PrecisionConfig, values),
        schedule=schedule,
        data=data,
        checkpoint=checkpoint,
        exit=build(ExitConfig, values),
        log=build(LogConfig, values),
        guards=build(GuardConfig, values),
        preview=preview,
        layout=layout,
        stages=split_layers(architecture.num_layers, parallel, architecture.mtp_num_layers),
        tokenizer=tokenizer,
        hub_model=hub_model,
        megatron=megatron,
        meanings=meanings,
        recipe=recipe,
    )
    if training.seq_length > architecture.max_position_embeddings:
        raise UserError(
            f"--seq-length {training.seq_length} is above --max-position-embeddings "
            f"{architecture.max_position_embeddings}; lower the one or raise the other"
        )
    if options.zero_init_projections and architecture.norm_placement != "before":
        raise UserError(
            f"--norm-placement {architecture.norm_placement} would scale the first step of "
            "--zero-init-projections up to full size; keep one"
        )
    check_fit(architecture, parallel, training.seq_length)
    _check_experts(settings, saved)
    _require_means_to_go_on(settings)
    _report_idle_flags(settings)
    _report_substitutes(settings)
    return settings


def _with_rejected(given: dict[str, Any]) -> dict[str, Any]:
    """A run of the first release, which has no name, never read that file."""
    if not (path := given.get("result_rejected_tracker_filename")):
        return given
    saved = saved_run(build(CheckpointConfig, given), True, ())
    if saved and not saved.manifest.run and not given.get("finetune"):
        log.warning("--result-rejected-tracker-filename has no effect in this older run")
        return given
    skips = *given.get("iterations_to_skip", ()), *rejected_iterations(path)
    return given | {"iterations_to_skip": tuple(sorted(set(skips)))}


def _architecture_of(stored: Checkpoint | MegatronCheckpoint, seq_length: int) -> dict[str, Any]:
    """For where the flags are silent. The start refuses those that differ."""
    theirs = asdict(stored.architecture)
    del theirs["vocabulary"]
    if stored.architecture.position_embedding_type != "learned_absolute":
        theirs[LONGEST_CONTEXT] = max(theirs[LONGEST_CONTEXT], seq_length)
    return theirs


def _inputs_of(stored: Checkpoint | MegatronCheckpoint, given: dict[str, Any]) -> dict[str, Any]:
    """Its sequence length, and the tokenizer of a checkpoint that does not carry one."""
    if isinstance(stored, Checkpoint):
        length, tokenizer = stored.manifest.flags.get("seq_length"), {}
    else:
        length = stored.args.get("seq_length")
        tokenizer = {} if given.keys() & NAMES_A_TOKENIZER else stored.tokenizer_flags
    return tokenizer | ({"seq_length": length} if isinstance(length, int) and length > 0 else {})


def _parallel(config: ParallelConfig, has_experts: bool) -> ParallelConfig:
    """With an expert tensor size exactly if there are experts."""
    if not has_experts and (size := config.expert_model_parallel_size) > 1:
        raise UserError(
            f"--expert-model-parallel-size {size} needs --num-experts; add or remove it"
        )
    shards = config.expert_tensor_parallel_size or config.tensor_model_parallel_size
    return replace(config, expert_tensor_parallel_size=shards * has_experts)


def _check_experts(settings: Settings, saved: Checkpoint | None) -> None:
    architecture, routing = settings.architecture, settings.model.routing
    if architecture.mtp_num_layers and not settings.model.mtp_loss_scaling_factor:
        raise UserError("with --mtp-loss-scaling-factor 0, --mtp-num-layers would learn nothing")
    if architecture.num_experts:
        routing.check()
    if not routing.moe_use_upcycling:
        return
    origin = saved or settings.megatron or settings.hub_model
    is_resumed = saved and saved.folder.parent == settings.checkpoint.save
    is_dense = origin and (is_resumed or not origin.architecture.num_experts)
    if not architecture.num_experts or not (is_dense or settings.preview.dry_run):
        raise UserError(
            "--moe-use-upcycling needs --num-experts, and a dense model in --load or --init-from-hf"
        )
    dense, width = architecture.ffn_hidden_size, architecture.moe_ffn_hidden_size
    require_divisible("--ffn-hidden-size", dense, "--moe-ffn-hidden-size", width)
    slices = "the experts that one MLP is cut into,", dense // width
    require_divisible("--num-experts", architecture.num_experts, *slices)
    if routing.moe_upcycling_granularity not in (0, slices[1]):
        raise UserError(
            f"--ffn-hidden-size {dense} over --moe-ffn-hidden-size {width} is not "
            f"--moe-upcycling-granularity {routing.moe_upcycling_granularity}; the first is the "
            "dense model's, so change one of the others"
        )


def _require_means_to_go_on(settings: Settings) -> None:
    """For a run that is to pass a transition, or to roll back, by itself."""
    blends, transitions = settings.data.phase_data_path, settings.training.transitions
    if blends and len(blends) != len(transitions):
        raise UserError(
            f"--phase-data-path has {len(blends)} blends, and --phase-transition-iterations "
            f'{len(transitions)} steps; give one for each, in quotes, as in "0.7 web 0.3 code"'
        )
    if transitions and settings.data.dataloader_type == "cyclic":
        raise UserError(
            "with --dataloader-type cyclic a source has no place to go on from at "
            "--phase-transition-iterations; use --dataloader-type single"
        )
    if settings.checkpoint.no_save_optim and (blends or settings.guards.rollback_on_spike):
        flag = "--phase-data-path" if blends else "--rollback-on-spike"
        raise UserError(f"{flag} goes on from the run's own checkpoints; remove --no-save-optim")


def _recipe(given: Recipe | None, path: Path | None, config: OptimizerConfig) -> Recipe:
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
                f"--lr-scale {word} is not GLOB=FACTOR, with a factor from 0 up: 'blocks.*=0.5'"
            ) from None
    return replace(recipe, parameter_groups=groups)


def _report_idle_flags(settings: Settings) -> None:
    """Flags that tune something which this run does not use."""
    architecture, precision = settings.architecture, settings.precision
    parallel, optimizer, fp8 = settings.parallel, settings.optimizer, settings.model.fp8
    kinds = "rope_type", "position_embedding_type"
    asks_for_yarn = [name for name in kinds if settings.given.get(name) == "yarn"]
    needs = {
        "--recompute-granularity full": (
            settings.model.recompute_granularity == "full",
            "recompute_(method|num_layers)",
        ),
        "--fp16": (precision.fp16, "(initial_|min_)?loss_scale.*|hysteresis"),
        "--bf16": (precision.bf16, "grad_reduce_in_bf16"),
        "--optimizer muon": (optimizer.optimizer == "muon", "muon_.*"),
        "--use-mup": ("use_mup" in settings.given, "mup_.*"),
        "--multiple-validation-sets": (settings.data.multiple_validation_sets, "validation_set_.*"),
        "a pipeline": (settings.layout.pipeline > 1, ".*virtual.*|pipeline_(schedule|.*_layout)"),
        "--use-megatron-fsdp": (parallel.use_megatron_fsdp, ".*_sharding_strategy"),
        "--use-torch-fsdp2": (False, "torch_fsdp2_.*"),
        "a distributed optimizer": (parallel.zero_stage, ".*_optimizer_instances"),
        "--fp8-format": (fp8.fp8_format, "fp8_.*|.*_layers_.*bf16"),
        "--first-last-layers-bf16": (
            fp8.first_last_layers_bf16 or not fp8.fp8_format,
            ".*_at_.*_bf16",
        ),
        "--use-precision-aware-optimizer": (optimizer.use_precision_aware_optimizer, "exp_avg_.*"),
        "bf16 for --exp-avg-dtype or --exp-avg-sq-dtype": (
            optimizer.bf16_states,
            "use_precision_.*",
        ),
        "--group-query-attention": (
            "group_query_attention" in settings.given or settings.hub_model,
            "num_query_groups",
        ),
        "rotary positions": (
            architecture.is_rotary or settings.given.get("position_embedding_type") == "rope",
            ".*rotary_(?!scaling).*|.*rope_scaling.*|no_rope_freq",
        ),
        "a layer with a --window-size": (architecture.window_size, "window_(?!size).*"),
        "--num-experts": (architecture.num_experts, "moe_.*|expert_tensor.*"),
        "--multi-latent-attention": (
            architecture.multi_latent_attention,
            ".*_lora_rank|.*_head_dim",
        ),
        "the usual attention": (
            not architecture.multi_latent_attention,
            "kv_channels|add_qkv_bias",
        ),
        "YaRN, which is --rope-type yarn with a --rotary-scaling-factor above 1": (
            architecture.rotary_scaling_factor > 1,
            "|".join(["rotary_scaling_factor|mscale.*|yarn_.*", *asks_for_yarn]),
        ),
        "--mtp-num-layers": (architecture.mtp_num_layers, "mtp_loss_.*"),
        "--dataloader-type cyclic": (settings.data.dataloader_type == "cyclic", "data_sharding"),
        "--sft": (settings.data.sft, "sft_packing"),
        "--rollback-on-spike": (settings.guards.rollback_on_spike, "max_rollbacks"),
        "--lr-decay-style WSD": (settings.schedule.lr_decay_style == "WSD", "lr_wsd_.*"),
        "data files, which the recipe's dataset replaces": (
            not settings.recipe.dataset,
            ".*data_(args_|cache_)?path|split|mock_data|multiple_validation_sets|dataloader_type",
        ),
    }
    if architecture.num_experts:
        needs |= _needs_of_experts(settings)
    for need, (is_met, pattern) in needs.items():
        idle = [f"--{n.replace('_', '-')}" for n in settings.given if re.fullmatch(pattern, n)]
        if idle and not is_met:
            log.warning("these flags have no effect without %s: %s", need, " ".join(idle))


def _report_substitutes(settings: Settings) -> None:
    """What is asked for and met in another way."""
    parallel, optimizer, fp8 = settings.parallel, settings.optimizer, settings.model.fp8
    is_piped, instances = settings.layout.pipeline > 1, settings.layout.instances
    moments = {optimizer.exp_avg_dtype, optimizer.exp_avg_sq_dtype}
    notices = {
        "FP8's scales come from each tensor's current values, and are not delayed; "
        "--fp8-recipe tensorwise says so": fp8.fp8_format and fp8.fp8_recipe == "delayed",
        "in a pipeline a stage's weights stay gathered, as with optim_grads": is_piped
        and parallel.use_megatron_fsdp
        and parallel.data_parallel_sharding_strategy == "optim_grads_params",
        f"--num-distributed-optimizer-instances must divide the data ranks, so it is {instances}": (
            parallel.zero_stage and instances != parallel.num_distributed_optimizer_instances
        ),
        "multi-token prediction runs in the last chunk, with the loss": is_piped
        and re.search(r"m.*\|", parallel.pipeline_model_parallel_layout or ""),
        "a moment that is asked for in fp16 or fp8 is kept in fp32; bf16 would halve it": (
            optimizer.use_precision_aware_optimizer and moments & {"fp16", "fp8"}
        ),
        "--adam-impl apex has no effect on moments in bf16": optimizer.bf16_states
        and optimizer.adam_impl == "apex",
    }
    for notice in filter(notices.get, notices):
        log.warning("%s", notice)


def _needs_of_experts(settings: Settings) -> dict[str, tuple[Any, str]]:
    model, routing, given = settings.architecture, settings.model.routing, settings.given
    kinds = set(routing.moe_router_load_balancing_type)
    return {
        "a shared expert": (model.moe_shared_expert_intermediate_size, "moe_shared_expert_gate"),
        "a softmax": (model.moe_router_score_function == "softmax", "moe_router_pre_softmax"),
        "--moe-router-group-topk": (
            given.get("moe_router_group_topk") or settings.hub_model,
            ".*_num_groups",
        ),
        "--moe-router-enable-expert-bias": (model.moe_router_enable_expert_bias, ".*_update_rate"),
        "--moe-expert-capacity-factor": (routing.moe_expert_capacity_factor > 0, ".*_drop_policy"),
        "--moe-use-upcycling": (routing.moe_use_upcycling, "moe_upcycling_granularity"),
        "--moe-aux-loss-coeff": (
            routing.moe_aux_loss_coeff or kinds == {"none"},
            ".*balancing_type",
        ),
        "a balancing loss": (kinds != {"none"}, "moe_aux_loss_coeff"),
    }


def _as_it_began(saved: Checkpoint, given: dict[str, Any], keeps_batch: bool) -> dict[str, Any]:
    """With no flag, a resumed run's batch would follow the number of data ranks."""
    flags, progress = saved.manifest.flags, saved.manifest.progress
    if idle := [name for name in ONCE_IDLE if name in given and name not in flags]:
        options = " ".join(f"--{name.replace('_', '-')}" for name in idle)
        log.warning("these flags have no effect in a run that began without: %s", options)
    given = {name: value for name, value in given.items() if name not in idle}
    if not keeps_batch or "step_batch_size_schedule" in given:
        return given
    size = flags.get("global_batch_size", progress["schedule_batch_size"])
    return {"global_batch_size": size} | given
