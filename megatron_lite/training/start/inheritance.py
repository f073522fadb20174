"""Which flags a run can inherit from the source of its weights, in groups.

`resolve_start` states the rule. The architecture is in none of these groups, since the source
stores all of it, and `Reader.with_model_flags` fills it in.
"""

from collections.abc import Collection, Mapping
from dataclasses import Field
from typing import Any

from megatron_lite.arguments.flag import flags_of, names_of, spell
from megatron_lite.arguments.flags.experts import Routing
from megatron_lite.arguments.flags.mup import MULTIPLIERS, Mup
from megatron_lite.arguments.flags.optimizer import MuonConfig, OptimizerConfig, ScheduleConfig
from megatron_lite.arguments.parser import parse
from megatron_lite.arguments.sections import TRAINING_SECTIONS
from megatron_lite.messages import UserError, log

FLAGS = {item.name: item for section in TRAINING_SECTIONS for item in flags_of(section)}


def _names(section: type, without: Collection[str] = ()) -> list[str]:
    """The field names of a section's flags."""
    return [item.name for item in flags_of(section) if item.name not in without]


DROPOUT = ["hidden_dropout", "attention_dropout"]
MASKS = [
    "eod_mask_loss",
    "reset_position_ids",
    "reset_attention_mask",
    "dataloader_inter_document_masking",
]
ROUTING = _names(
    Routing, without=["moe_use_upcycling", "moe_upcycling_granularity", "moe_per_layer_logging"]
)

# The groups of flags that can be inherited. `_inheritable_names` says when each is.
MODEL = [*DROPOUT, *_names(Mup), *MULTIPLIERS]
OBJECTIVE = [*MASKS, *ROUTING, "z_loss_coeff", "mtp_loss_scaling_factor", "seq_length", "seed"]
INITIALISATION = [
    "init_method_std",
    "embedding_init_method_std",
    "zero_init_projections",
    "is_hybrid_model",
]
# Not the teacher's recipe, since no file may name code to run. `resolve_start` keeps its step.
DISTILLATION = ["teacher", "distillation_weight", "distillation_temperature"]
BATCHES = [
    "global_batch_size",
    "rampup_batch_size",
    "step_batch_size_schedule",
    "iterations_to_skip",
]
OPTIMIZER = [
    *_names(
        OptimizerConfig,
        without=["adam_impl", "use_precision_aware_optimizer", "exp_avg_dtype", "exp_avg_sq_dtype"],
    ),
    *_names(MuonConfig),
    "qk_clip",
    "qk_clip_threshold",
    "qk_clip_alpha",
    "weight_decay",
]
SCHEDULE = _names(
    ScheduleConfig, without=["weight_decay", "override_scheduler", "use_checkpoint_scheduler"]
)
INHERITABLE = [*MODEL, *OBJECTIVE, *INITIALISATION, *DISTILLATION, *BATCHES, *OPTIMIZER, *SCHEDULE]

# With other values of these, the same weights give another training loss.
CHANGE_THE_LOSS = [
    *DROPOUT,
    *MASKS,
    "moe_expert_capacity_factor",
    "moe_token_drop_policy",
    "moe_router_force_load_balancing",
]

# Ways to say one thing. A flag that is given takes the place of the others in its set.
ALTERNATIVES = [
    {"global_batch_size", "step_batch_size_schedule"},
    {"rampup_batch_size", "step_batch_size_schedule"},
    {"lr_decay_iters", "lr_decay_samples", "max_steps"},
    {"lr_warmup_iters", "lr_warmup_samples", "lr_warmup_fraction"},
    {"lr_wsd_decay_iters", "lr_wsd_decay_samples"},
]


def inherit(
    given: dict[str, Any],
    recorded: Mapping[str, Any],
    source: str,
    *,
    continues_run: bool,
    resets_optimizer: bool,
) -> dict[str, Any]:
    """Add the flags that are `recorded` in the source of the weights, where `given` is silent.

    `source` names it in messages.
    """
    settled = given.keys() | _declined(given)
    for alternatives in ALTERNATIVES:
        if alternatives & given.keys():
            settled |= alternatives

    words = []
    for name in _inheritable_names(given, continues_run, resets_optimizer):
        value = recorded.get(name)
        if name not in settled and value not in (None, FLAGS[name].default):
            words += as_command_line(FLAGS[name], value)
    if not words:
        return given
    try:
        # What a file holds gets the checks of the command line.
        inherited = parse(words, "", TRAINING_SECTIONS)
    except UserError as error:
        raise UserError(
            f"{source} has a value that cannot be inherited: {error}; give that flag yourself"
        ) from None
    log.info("inherited from %s, unless --no-inherit names them: %s", source, " ".join(words))
    return inherited | given


def require_same_mup(given: Mapping[str, Any], recorded: Mapping[str, Any], source: str) -> None:
    """Refuse other muP flags in a resume or a branch.

    The saved model keeps muP's multipliers, so the learning rates must keep their scales too.
    """
    if not (given.get("use_mup") or recorded.get("use_mup")):
        return
    for name in _names(Mup):
        now = given.get(name, FLAGS[name].default)
        before = recorded.get(name, FLAGS[name].default)
        if now != before:
            raise UserError(
                f"this run has {spell(Mup, name, now)}, but {source} was trained with "
                f"{spell(Mup, name, before)}; leave muP's flags as they were, or begin a new run"
            )


def changes_loss(given: Mapping[str, Any], recorded: Mapping[str, Any]) -> bool:
    """Whether the same weights give another training loss under `given` than under `recorded`."""
    for name in CHANGE_THE_LOSS:
        default = FLAGS[name].default
        if given.get(name, default) != recorded.get(name, default):
            return True
    return False


def _inheritable_names(
    given: Mapping[str, Any], continues_run: bool, resets_optimizer: bool
) -> list[str]:
    """The flags that this start may inherit: more of them, the more of the saved run goes on."""
    names = list(MODEL)
    if not continues_run:
        return names
    names += OBJECTIVE + INITIALISATION
    if given.get("skip_train"):
        return names
    names += DISTILLATION + BATCHES
    if resets_optimizer:
        return names
    names += OPTIMIZER
    if "override_scheduler" in given or "use_checkpoint_scheduler" in given:
        return names
    return names + SCHEDULE


def _declined(given: Mapping[str, Any]) -> set[str]:
    """The field names of the flags that --no-inherit declines."""
    fields = {names_of(FLAGS[name])[0].removeprefix("--"): name for name in INHERITABLE}
    declined = set()
    for word in given.get("no_inherit", ()):
        name = fields.get(word.lstrip("-").replace("_", "-"))
        if name is None:
            raise UserError(
                f"--no-inherit {word} names no flag that a run may decline to inherit; give a "
                "flag's name without its dashes, as in --no-inherit eod-mask-loss"
            )
        declined.add(name)
    if "dataloader_inter_document_masking" in declined:  # which turned these two on
        declined |= {"reset_attention_mask", "reset_position_ids"}
    if "teacher" in declined:
        declined |= set(DISTILLATION)
    return declined


def as_command_line(item: Field[Any], value: Any) -> list[str]:
    """The words that give a flag this value, which is not its default."""
    option = names_of(item)[0]
    if isinstance(value, bool):
        return [option]
    if not isinstance(value, list | tuple):
        return [option, str(value)]
    if not value:
        return []
    return [option, *map(str, value)]
