"""What a run inherits from the checkpoint or hub model that it starts from.

The rule: a flag that is given holds, and one that is left out takes the source's value. A new run
from other weights inherits the model. A resume or a branch goes on with the source's run, and so
also inherits how that was trained. No run inherits its job: its data, length, recipe, layout and
precision, or how it logs, saves and stops.

The architecture is stored whole, and `origin.with_model_of` fills it in.
"""

from collections.abc import Mapping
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


def _names(section: type, but: str = "") -> list[str]:
    return [item.name for item in flags_of(section) if item.name not in but.split()]


DROPOUT = ["hidden_dropout", "attention_dropout"]
MASKS = [
    "eod_mask_loss",
    "reset_position_ids",
    "reset_attention_mask",
    "dataloader_inter_document_masking",
]
ROUTING = _names(Routing, but="moe_use_upcycling moe_upcycling_granularity moe_per_layer_logging")

# The groups of flags that can be inherited. `inherit` says when each is.
MODEL = [*DROPOUT, *_names(Mup), *MULTIPLIERS]
OBJECTIVE = [*MASKS, *ROUTING, "z_loss_coeff", "mtp_loss_scaling_factor", "seq_length", "seed"]
INITIALISATION = ["init_method_std", "embedding_init_method_std", "zero_init_projections"]
BATCHES = [
    "global_batch_size",
    "rampup_batch_size",
    "step_batch_size_schedule",
    "iterations_to_skip",
]
OPTIMIZER = [
    *_names(
        OptimizerConfig,
        but="adam_impl use_precision_aware_optimizer exp_avg_dtype exp_avg_sq_dtype",
    ),
    *_names(MuonConfig),
    "weight_decay",
]
SCHEDULE = _names(ScheduleConfig, but="weight_decay override_scheduler use_checkpoint_scheduler")
INHERITABLE = [*MODEL, *OBJECTIVE, *INITIALISATION, *BATCHES, *OPTIMIZER, *SCHEDULE]

# Ways to say one thing. A flag that is given takes the place of the others in its set.
ALTERNATIVES = [
    {"global_batch_size", "step_batch_size_schedule"},
    {"rampup_batch_size", "step_batch_size_schedule"},
    {"lr_decay_iters", "lr_decay_samples"},
    {"lr_warmup_iters", "lr_warmup_samples", "lr_warmup_fraction"},
    {"lr_wsd_decay_iters", "lr_wsd_decay_samples"},
]


def inherit(
    given: dict[str, Any],
    recorded: Mapping[str, Any],
    source: str,
    *,
    goes_on: bool = False,
    is_optimizer_new: bool = False,
) -> dict[str, Any]:
    """The flags, with those `recorded` in the source where they are silent."""
    names = list(MODEL)
    if goes_on:
        names += OBJECTIVE + INITIALISATION
    if goes_on and not given.get("skip_train"):
        names += BATCHES
        if not is_optimizer_new:
            names += OPTIMIZER
            if not given.keys() & {"override_scheduler", "use_checkpoint_scheduler"}:
                names += SCHEDULE
    settled = given.keys() | _declined(given)
    for alternatives in ALTERNATIVES:
        if alternatives & given.keys():
            settled |= alternatives
    words = []
    for name in names:
        if name not in settled and recorded.get(name) not in (None, FLAGS[name].default):
            words += _words(FLAGS[name], recorded[name])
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
    """For a run that goes on. Its model keeps muP's scales, so the rates must keep theirs."""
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
    """Whether the same weights give another training loss under these flags than under those."""
    for name in [*DROPOUT, *MASKS, "moe_expert_capacity_factor", "moe_token_drop_policy"]:
        default = FLAGS[name].default
        if given.get(name, default) != recorded.get(name, default):
            return True
    return False


def _declined(given: Mapping[str, Any]) -> set[str]:
    """The fields that --no-inherit names."""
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
    return declined


def _words(item: Field[Any], value: Any) -> list[str]:
    """A value that is not the flag's default, as a command line."""
    option = names_of(item)[0]
    if isinstance(value, bool):
        return [option]
    if isinstance(value, list | tuple):
        return [option, *map(str, value)] if value else []
    return [option, str(value)]
