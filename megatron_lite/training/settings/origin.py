"""The checkpoint or hub model that a run starts from, and the flags that it fills in."""

import contextlib
from dataclasses import asdict
from typing import Any

from megatron_lite.arguments.flag import build
from megatron_lite.arguments.flags.checkpoint import CheckpointConfig
from megatron_lite.arguments.flags.positions import ROTATION, inherited
from megatron_lite.arguments.model_spec import architecture_of
from megatron_lite.arguments.releases import rejected_iterations
from megatron_lite.checkpoint.reading import Checkpoint
from megatron_lite.interop.huggingface.source import HubModel
from megatron_lite.interop.megatron.checkpoint import MegatronCheckpoint
from megatron_lite.messages import UserError, log
from megatron_lite.training.settings.inheritance import inherit, require_same_mup
from megatron_lite.training.start.choice import (
    find_start,
    megatron_start,
    restarts_optimizer,
    saved_run,
)
from megatron_lite.training.start.vocabulary import NAMES_A_TOKENIZER, Origin

YARN_CONTEXT, LONGEST_CONTEXT = "yarn_original_max_position_embeddings", "max_position_embeddings"
# Our first release read these otherwise from a hub model, so a saved run keeps its own.
REREAD = "untie_embeddings_and_output_weights", *ROTATION
# These had no effect in that release, so they must not change a run that began without them.
ONCE_IDLE = "use_te_activation_func", "padded_vocab_size"


def find_origin(given: dict[str, Any], dry_run: bool) -> tuple[Origin, dict[str, Any]]:
    """The origin, and the flags together with those that the run inherits from it."""
    hub_model = HubModel.open(given["init_from_hf"]) if "init_from_hf" in given else None
    if given.get("moe_use_upcycling") and given.get("load") not in (None, given.get("save")):
        given["finetune"] = True
    checkpoint, trains = build(CheckpointConfig, given), not given.get("skip_train")
    saved = saved_run(checkpoint, trains, given.get("iterations_to_skip", ()))
    megatron = None
    with contextlib.suppress(*[UserError, OSError] * dry_run):
        megatron = None if saved else megatron_start(checkpoint)
    folder = saved.folder.parent if saved else None
    is_resumed = bool(saved) and (
        folder == checkpoint.save or (folder == checkpoint.load and not checkpoint.finetune)
    )
    if saved and (is_resumed or not saved.manifest.run):
        given = _without_once_idle(saved, given)
    if saved:
        is_optimizer_new = restarts_optimizer(saved, checkpoint, given)
        given = inherit(
            given,
            _flags_of(saved),
            str(saved.folder),
            goes_on=is_resumed,
            is_optimizer_new=is_optimizer_new,
        )
    elif megatron:
        given = inherit(given, megatron.dropout, str(megatron.folder))
    elif hub_model:
        given = inherit(given, hub_model.dropout, hub_model.name)
    if saved and is_resumed and trains:
        require_same_mup(given, _flags_of(saved), str(saved.folder))
        given = _with_saved_batch(saved, given)
    if hub_model and saved:
        hub_model = hub_model.with_values(
            **{n: getattr(architecture_of(saved.spec), n) for n in REREAD}
        )
    elif hub_model and not megatron and not (dry_run and hub_model.folder.model):
        hub_model = hub_model.with_stored_head()
    if (stored := saved or megatron) and checkpoint.use_checkpoint_args:
        given = _inputs_of(stored, given) | given
    return Origin(saved, is_resumed, megatron, hub_model), given


def with_model_of(origin: Origin, given: dict[str, Any]) -> dict[str, Any]:
    """The flags, and the origin's architecture where they are silent."""
    checkpoint, trains = build(CheckpointConfig, given), not given.get("skip_train")
    stored, hub_model = origin.saved or origin.megatron, origin.hub_model
    values = hub_model.join(given) if hub_model else dict(given)
    names_a_source = checkpoint.load or checkpoint.pretrained_checkpoint
    if stored:
        values = inherited(_architecture_of(stored, values.get("seq_length", 1)), given) | values
    elif names_a_source and "num_layers" not in values:
        find_start(checkpoint, trains, ())  # it may know why
        raise UserError(
            "there is no whole checkpoint to take the architecture from; check --load or "
            "--pretrained-checkpoint, or give --num-layers and the model's other flags"
        )
    values.setdefault("max_position_embeddings", values.get("seq_length", 1))
    if (source := stored or hub_model) and YARN_CONTEXT not in given:
        # YaRN stretches the context that the weights were made for.
        before = architecture_of(source.spec)
        values[YARN_CONTEXT] = getattr(before, YARN_CONTEXT if before.is_yarn else LONGEST_CONTEXT)
    return values


def with_rejected(given: dict[str, Any]) -> dict[str, Any]:
    """The flags, with the skips of Megatron's tracker file, which our first release never read."""
    if not (path := given.get("result_rejected_tracker_filename")):
        return given
    saved = saved_run(build(CheckpointConfig, given), True, ())
    if saved and not saved.manifest.run and not given.get("finetune"):
        log.warning("--result-rejected-tracker-filename has no effect in this older run")
        return given
    skips = *given.get("iterations_to_skip", ()), *rejected_iterations(path)
    return given | {"iterations_to_skip": tuple(sorted(set(skips)))}


def _architecture_of(stored: Checkpoint | MegatronCheckpoint, seq_length: int) -> dict[str, Any]:
    """Its architecture as flags. Loading the weights refuses given flags that differ."""
    theirs = asdict(architecture_of(stored.spec))
    del theirs["vocabulary"]
    if not stored.spec.learned_positions:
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


def _flags_of(saved: Checkpoint) -> dict[str, Any]:
    """Those that took effect in its run."""
    flags = saved.manifest.flags
    if flags.get("use_mup"):
        return flags
    return {name: value for name, value in flags.items() if not name.startswith("mup_")}


def _without_once_idle(saved: Checkpoint, given: dict[str, Any]) -> dict[str, Any]:
    if idle := [name for name in ONCE_IDLE if name in given and name not in saved.manifest.flags]:
        options = " ".join(f"--{name.replace('_', '-')}" for name in idle)
        log.warning("these flags have no effect in a run that began without: %s", options)
    return {name: value for name, value in given.items() if name not in idle}


def _with_saved_batch(saved: Checkpoint, given: dict[str, Any]) -> dict[str, Any]:
    """A run that no flag gave a batch keeps its own, which would else follow the data ranks."""
    if "step_batch_size_schedule" in given:
        return given
    return {"global_batch_size": saved.manifest.progress["schedule_batch_size"]} | given
