"""Which checkpoints a run's flags lead to. This only reads, and imports no torch.

There are two rules. A `--save` that holds checkpoints is resumed or refused, and never begun
afresh. Flags that roll back, branch, fine-tune or drop the optimizer act once, so that the same
command then goes on with its run.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from megatron_lite.arguments.flags.checkpoint import CheckpointConfig
from megatron_lite.checkpoint.find import Candidates
from megatron_lite.checkpoint.folder import TRACKER, RunFolder
from megatron_lite.checkpoint.format import Manifest
from megatron_lite.checkpoint.reading import Checkpoint
from megatron_lite.messages import UserError, log
from megatron_lite.storage import AnyPath
from megatron_lite.training.start.readers import Reader


def origin_of(config: CheckpointConfig) -> dict[str, Any]:
    """The record of what a command asks to start from, by which its repeat is recognised.

    Each checkpoint stores it. A `load` of "." stands for the `--save` folder.
    """
    load = None
    if _loads_from_save(config):
        load = "."
    elif config.load:
        load = str(config.load.resolve())
    return {"load": load, "ckpt_step": config.ckpt_step, "finetune": config.finetune}


def find_candidates(
    config: CheckpointConfig, *, trains: bool, skips: Sequence[int]
) -> Candidates | None:
    """Find the checkpoints of our own format that a run could start from, best first.

    They are those in --save, or else in --load, or else in --pretrained-checkpoint. `skips` is
    --iterations-to-skip.
    """
    if config.save:
        save = RunFolder(config.save)
        if trains:
            candidates = _candidates_to_resume(save, config, skips)
        else:
            candidates = _candidates_to_score(save, config)
        if candidates:
            return candidates

    for path, weights_only in [
        (config.load, config.finetune),
        (config.pretrained_checkpoint, True),
    ]:
        if not path:
            continue
        folder = RunFolder(path)
        if folder.written_by_megatron():
            return None
        iterations = folder.candidates(config.ckpt_step)
        if iterations:
            is_pinned = config.ckpt_step is not None
            return Candidates(folder, iterations, weights_only=weights_only, is_pinned=is_pinned)
    return None


def choose_candidates(
    config: CheckpointConfig,
    *,
    trains: bool,
    skips: Sequence[int],
    foreign: Reader | None,
    has_hub_model: bool,
) -> Candidates | None:
    """Find the checkpoints to start from, and refuse flags that count on one that is not there.

    `foreign` is the checkpoint in another format that the flags lead to, if any.
    """
    candidates = find_candidates(config, trains=trains, skips=skips)
    if candidates and candidates.folder.path in (config.save, config.load):
        return candidates
    if config.load and RunFolder(config.load).written_by_megatron():
        if foreign and foreign.is_foreign_run and trains and not config.finetune:
            raise UserError(
                f"--load {config.load} is a run of Megatron-LM's, whose step, optimizer and place "
                "in the data cannot be taken over; add --finetune to begin a new run from its "
                "weights, with other data or another --seed so that no samples repeat"
            )
        return None
    if config.load and not _loads_from_save(config):
        _require_empty(config.load, config.save)
    if not candidates and not foreign:
        _check_start_without_checkpoint(config, trains=trains, has_hub_model=has_hub_model)
    return candidates


def resets_optimizer(saved: Checkpoint, config: CheckpointConfig, given: Mapping[str, Any]) -> bool:
    """Whether --no-load-optim takes effect on this start from `saved`.

    It acts once, so not on what the run itself has saved under that flag. It does act again for
    another --optimizer or --freeze, which the saved states would not fit.
    """
    if not config.no_load_optim:
        return False
    flags = saved.manifest.flags
    is_an_average = not saved.manifest.has_optimizer_states and not flags.get("no_save_optim")
    if is_an_average:
        return True
    has_acted = saved.folder.parent == config.save and flags.get("no_load_optim")
    same_optimizer = given.get("optimizer", "adam") == flags.get("optimizer", "adam")
    same_frozen = list(given.get("freeze", ())) == flags.get("freeze", [])
    return not (has_acted and same_optimizer and same_frozen)


def _candidates_to_resume(
    save: RunFolder, config: CheckpointConfig, skips: Sequence[int]
) -> Candidates | None:
    """If --save holds a run, go on with it, roll it back, or refuse to overwrite it."""
    save.refuse_megatron()
    iterations = save.candidates()
    if not iterations:
        return None
    is_resume = _loads_from_save(config) and not config.finetune
    if is_resume and config.ckpt_step is None:
        return Candidates(save, iterations)

    newest = next(save.readable(iterations), None)
    is_repeat = config.load and newest and _was_begun_by(config, newest.manifest)
    # To skip a batch that the run has since trained on, the command must roll back again.
    if is_repeat and newest and not newest.manifest.trained_on(skips):
        log.warning(
            "going on with the run that this command began; to go back, write the step in %s",
            save.path / TRACKER,
        )
        return Candidates(save, iterations)
    if is_resume:
        return Candidates(save, save.candidates(config.ckpt_step))

    if not config.load and not config.finetune:
        raise UserError(
            f"--save {save.path} already holds a run at iteration {iterations[0]}, which is never "
            f"overwritten; add --load {save.path} to go on with it, or give another --save"
        )
    remedy = f"--load {save.path}"
    if config.finetune:
        remedy = f"--pretrained-checkpoint in place of --finetune, and {remedy}"
    raise UserError(
        f"--save {save.path} holds a run that these flags do not lead to, which is never "
        f"overwritten; give another --save, or {remedy} to go on with that run"
    )


def _candidates_to_score(save: RunFolder, config: CheckpointConfig) -> Candidates | None:
    """For --skip-train, find what the same command without that flag has put into --save."""
    if _loads_from_save(config) or save.written_by_megatron():
        return None
    if not config.load:
        iterations = save.candidates(config.ckpt_step)
        if not iterations:
            return None
        return Candidates(save, iterations, is_pinned=config.ckpt_step is not None)
    newest = next(save.readable(save.candidates()), None)
    if newest and _was_begun_by(config, newest.manifest):
        raise UserError(
            f"--skip-train could score --load {config.load}, or the run that began from it in "
            f"--save {save.path}; remove --save, and give --load the one to score"
        )
    return None


def _require_empty(load: AnyPath, save: AnyPath | None) -> None:
    """Refuse a --load with no checkpoint that is absent or holds other files: it is a slip."""
    remedy = "check the path, or remove --load to begin a new run"
    if not load.exists():
        raise UserError(f"--load {load} does not exist; {remedy}")
    RunFolder(load).refuse_hub_model()
    made_for_save = [save.resolve(), *save.resolve().parents] if save else []
    if any(entry.resolve() not in made_for_save for entry in load.iterdir()):
        raise UserError(f"--load {load} holds no checkpoint, but other files; {remedy}")


def _check_start_without_checkpoint(
    config: CheckpointConfig, *, trains: bool, has_hub_model: bool
) -> None:
    """Refuse each flag that needs a checkpoint, in a run that has found none."""
    if config.pretrained_checkpoint:
        raise UserError(
            f"--pretrained-checkpoint {config.pretrained_checkpoint} holds no checkpoint; "
            "check the path"
        )
    if config.load and not has_hub_model:
        RunFolder(config.load).refuse_hub_model()
    needs_checkpoint = {
        "--exit-on-missing-checkpoint": config.exit_on_missing_checkpoint,
        "--ckpt-step": config.ckpt_step is not None,
        "--finetune": config.finetune and not has_hub_model,
        "--skip-train": not trains and not has_hub_model,
    }
    lack = f"--load {config.load} holds no checkpoint" if config.load else "there is no --load"
    for option, is_needed in needs_checkpoint.items():
        if is_needed:
            raise UserError(f"{option} was given, but {lack}; give --load the folder of a run")
    if config.load and not _loads_from_save(config):
        log.warning("%s, so this is a new run", lack)


def _loads_from_save(config: CheckpointConfig) -> bool:
    """Whether --load and --save are one folder."""
    if not config.load or not config.save:
        return False
    return config.load.resolve() == config.save.resolve()


def _was_begun_by(config: CheckpointConfig, manifest: Manifest) -> bool:
    """Whether a checkpoint's run was given this same --load, --ckpt-step and --finetune."""
    return all(manifest.origin.get(key) == value for key, value in origin_of(config).items())
