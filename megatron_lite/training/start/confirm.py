"""The second step of a start, once the ranks have met: agree on a checkpoint, and verify it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from megatron_lite.arguments.flags.checkpoint import CheckpointConfig
from megatron_lite.arguments.flags.run import TrainingConfig
from megatron_lite.checkpoint.find import Candidates, newest_intact
from megatron_lite.checkpoint.folder import RunFolder
from megatron_lite.checkpoint.reading import Checkpoint
from megatron_lite.messages import UserError
from megatron_lite.training.settings import Settings
from megatron_lite.training.start.choice import choose_candidates, resets_optimizer
from megatron_lite.training.start.readers import AskedModel, NativeReader, Reader
from megatron_lite.training.start.resolve import Restart, Start, kind_of_start

if TYPE_CHECKING:
    from megatron_lite.parallel.collectives import Group


def confirm_start(settings: Settings, host: "Group", restart: Restart | None = None) -> Start:
    """Settle `settings.start` among the ranks, and check that its weights fit the run's model.

    The ranks share the work of verifying the checkpoint's files, and fall back past a damaged one.
    With a `restart`, they go on from the step that it names. Every rank must call this.
    """
    config = settings.checkpoint
    chosen = None
    if host.index == 0 and restart:
        chosen = _restart_candidates(config, restart)
    elif host.index == 0:
        chosen = _first_candidates(config, settings.training, settings.start)
    candidates = _candidates_of_rank_0(chosen, host)

    stored: Reader | None
    if candidates:
        stored = NativeReader(newest_intact(candidates, host))
    else:
        stored = _foreign_checkpoint(settings.start)
    has_weights = bool(stored or settings.start.hub)
    kind = kind_of_start(config, candidates, has_weights=has_weights)
    start = replace(settings.start, kind=kind, stored=stored, restart=restart)

    if start.teacher and start.is_first:
        start.teacher.verify(host)
    if start.source:
        start.source.require_same_model(_asked_model(settings, start))
    if start.resumed and not settings.training.skip_train:
        return _with_optimizer(start, start.resumed, config, settings.given)
    return start


def _candidates_of_rank_0(chosen: Candidates | None, host: "Group") -> Candidates | None:
    """Give every rank the choice of rank 0, so that a stale cache cannot divide the ranks."""
    message = chosen.to_json() if chosen else None
    message = host.all_gather_object(message)[0]
    return Candidates.from_json(message) if message else None


def _first_candidates(
    config: CheckpointConfig, training: TrainingConfig, start: Start
) -> Candidates | None:
    """The checkpoints that the flags lead to."""
    return choose_candidates(
        config,
        trains=not training.skip_train,
        skips=training.iterations_to_skip,
        foreign=_foreign_checkpoint(start),
        has_hub_model=start.hub is not None,
    )


def _restart_candidates(config: CheckpointConfig, restart: Restart) -> Candidates | None:
    """The run's own checkpoints up to the restart's step, or else the one that it began from."""
    if config.save:
        save = RunFolder(config.save)
        iterations = [step for step in save.iterations() if step <= restart.iteration]
        if iterations:
            return Candidates(save, iterations, is_pinned=True)
    first = restart.first_start
    if not first.checkpoint:
        return None
    return Candidates(
        RunFolder(first.checkpoint.folder.parent),
        [first.checkpoint.iteration],
        weights_only=not first.kind.continues_run,
        is_pinned=True,
    )


def _foreign_checkpoint(start: Start) -> Reader | None:
    """The start's checkpoint, if it is in another format than ours."""
    return None if start.checkpoint else start.stored


def _asked_model(settings: Settings, start: Start) -> AskedModel:
    """The model that the flags ask for, in the form that a reader checks."""
    config = settings.checkpoint
    return AskedModel(
        architecture=settings.architecture,
        tokenizer=settings.tokenizer,
        recipe=settings.recipe,
        given=settings.given,
        is_new_run=not start.kind.continues_run,
        may_change_rope=bool(config.finetune or config.pretrained_checkpoint),
        is_upcycled=settings.model.routing.moe_use_upcycling,
        is_from_hub=start.hub is not None,
    )


def _with_optimizer(
    start: Start, resumed: Checkpoint, config: CheckpointConfig, given: Mapping[str, Any]
) -> Start:
    """Decide whether the optimizer and the schedule go on from the checkpoint, or begin afresh."""
    has_states = resumed.manifest.has_optimizer_states
    if not has_states and not config.no_load_optim:
        raise UserError(
            f"{resumed.folder} holds weights alone, as after --no-save-optim or with "
            "no --save; give --no-load-optim to go on with the optimizer and the schedule afresh"
        )
    resets = resets_optimizer(resumed, config, given)
    return replace(start, resets_optimizer=resets, loads_optimizer_states=has_states and not resets)
