"""What a run starts from. This only reads, and imports no torch.

Two rules. A `--save` that holds checkpoints is resumed or refused, and never begun afresh. Flags
that roll back, branch, fine-tune or drop the optimizer act once, so that the same command then goes
on with its run.
"""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from megatron_lite.arguments.flags.checkpoint import CheckpointConfig
from megatron_lite.arguments.flags.run import TrainingConfig
from megatron_lite.checkpoint.find import Candidates, newest_intact
from megatron_lite.checkpoint.folder import TRACKER, RunFolder
from megatron_lite.checkpoint.format import Manifest
from megatron_lite.checkpoint.reading import Checkpoint
from megatron_lite.interop.megatron.checkpoint import MegatronCheckpoint
from megatron_lite.messages import UserError, log

PLAIN_RESUME = {"load": ".", "ckpt_step": None, "finetune": False}


def origin_of(config: CheckpointConfig) -> dict[str, Any]:
    """What the flags ask to start from, where "." is `--save`. Each checkpoint records it."""
    load = str(config.load.resolve()) if config.load else None
    if config.save and load == str(config.save.resolve()):
        load = "."
    return {"load": load, "ckpt_step": config.ckpt_step, "finetune": config.finetune}


def choose_start(
    config: CheckpointConfig,
    training: TrainingConfig,
    from_hub: bool,
    megatron: MegatronCheckpoint | None,
) -> Candidates | None:
    """The checkpoint of ours to start from. A new run is refused where a flag counts on one."""
    start = find_start(config, not training.skip_train, training.iterations_to_skip)
    if start and start.folder.path in (config.save, config.load):
        return start
    if config.load and RunFolder(config.load).written_by_megatron():
        asks_for_weights = config.finetune or training.skip_train
        if megatron and megatron.is_mid_run and not asks_for_weights:
            raise UserError(
                f"--load {config.load} is a run of Megatron-LM's, whose step, optimizer and place "
                "in the data cannot be taken over; add --finetune to begin a new run from its "
                "weights, with other data or another --seed so that no samples repeat"
            )
        return None
    if config.load and origin_of(config)["load"] != ".":
        _require_empty(config.load, config.save)
    if start or megatron:
        return start
    if pretrained := config.pretrained_checkpoint:
        raise UserError(f"--pretrained-checkpoint {pretrained} holds no checkpoint; check the path")
    if config.load and not from_hub:
        RunFolder(config.load).refuse_hub_model()
    demands = {
        "--exit-on-missing-checkpoint": config.exit_on_missing_checkpoint,
        "--ckpt-step": config.ckpt_step is not None,
        "--finetune": config.finetune and not from_hub,
        "--skip-train": training.skip_train and not from_hub,
    }
    lack = f"--load {config.load} holds no checkpoint" if config.load else "there is no --load"
    if flag := next(filter(demands.get, demands), None):
        raise UserError(f"{flag} was given, but {lack}; give --load the folder of a run")
    if config.load and origin_of(config)["load"] != ".":
        log.warning("%s, so this is a new run", lack)
    return None


def _require_empty(load: Path, save: Path | None) -> None:
    """For a `--load` that is not `--save` and holds no checkpoint, which is most often a slip."""
    remedy = "check the path, or remove --load to begin a new run"
    if not load.exists():
        raise UserError(f"--load {load} does not exist; {remedy}")
    RunFolder(load).refuse_hub_model()
    made_for_save = [save.resolve(), *save.resolve().parents] if save else []
    if any(entry.resolve() not in made_for_save for entry in load.iterdir()):
        raise UserError(f"--load {load} holds no checkpoint, but other files; {remedy}")


def restarts_optimizer(
    saved: Checkpoint, config: CheckpointConfig, given: Mapping[str, Any]
) -> bool:
    """Whether --no-load-optim acts, which it does not on what the run has saved under that flag.

    It does act again for another --optimizer or --freeze, which the saved states would not fit.
    """
    if not config.no_load_optim:
        return False
    flags = saved.manifest.flags
    is_own = saved.folder.parent == config.save and flags.get("no_load_optim")
    is_an_average = not saved.manifest.has_optimizer_states and not flags.get("no_save_optim")
    same_optimizer = given.get("optimizer", "adam") == flags.get("optimizer", "adam")
    same_frozen = list(given.get("freeze", ())) == flags.get("freeze", [])
    return is_an_average or not (is_own and same_optimizer and same_frozen)


def saved_run(config: CheckpointConfig, trains: bool, skips: Sequence[int]) -> Checkpoint | None:
    """The checkpoint that these flags lead to. The start itself reports a folder's faults."""
    with contextlib.suppress(UserError, OSError):
        if start := find_start(config, trains, skips):
            return newest_intact(start, verified=False, held=False)
    return None


def megatron_start(config: CheckpointConfig) -> MegatronCheckpoint | None:
    """For a run that has no checkpoint of ours to start from."""
    if config.load and config.save and config.load.resolve() == config.save.resolve():
        RunFolder(config.save).refuse_megatron()
    paths = filter(None, (config.load, config.pretrained_checkpoint))
    found = (MegatronCheckpoint.find(path, config.ckpt_step) for path in paths)
    return next(filter(None, found), None)


def find_start(config: CheckpointConfig, trains: bool, skips: Sequence[int]) -> Candidates | None:
    """In `--save`, or else `--load`, or else `--pretrained-checkpoint`; None for a new run."""
    if config.save and trains:
        home = RunFolder(config.save)
        home.refuse_megatron()
        if candidates := home.candidates():
            return _resume(home, candidates, config, skips)
    elif config.save and (trained := _trained_by_this_command(RunFolder(config.save), config)):
        return trained
    is_pinned = config.ckpt_step is not None
    for path, weights_only in (config.load, config.finetune), (config.pretrained_checkpoint, True):
        if path and RunFolder(path).written_by_megatron():
            break
        if path and (candidates := RunFolder(path).candidates(config.ckpt_step)):
            return Candidates(RunFolder(path), candidates, weights_only, is_pinned=is_pinned)
    return None


def _resume(
    home: RunFolder, candidates: list[int], config: CheckpointConfig, skips: Sequence[int]
) -> Candidates:
    """For a `--save` that holds checkpoints: go on, roll back, or refuse."""
    origin = origin_of(config)
    if origin == PLAIN_RESUME:
        return Candidates(home, candidates)
    newest = next((checkpoint.manifest for checkpoint in home.readable(candidates)), None)
    if config.load and newest and _was_begun_by(config, newest) and not newest.trained_on(skips):
        log.warning(
            "going on with the run that this command began; to go back, write the step in %s",
            home.path / TRACKER,
        )
        return Candidates(home, candidates, is_repeat=True)
    if origin["load"] == "." and not config.finetune:
        return Candidates(home, home.candidates(config.ckpt_step))
    if not config.load and not config.finetune:
        raise UserError(
            f"--save {home.path} already holds a run at iteration {candidates[0]}, which is never "
            f"overwritten; add --load {home.path} to go on with it, or give another --save"
        )
    remedy = "--pretrained-checkpoint in place of --finetune, and " if config.finetune else ""
    raise UserError(
        f"--save {home.path} holds a run that these flags do not lead to, which is never "
        f"overwritten; give another --save, or {remedy}--load {home.path} to go on with that run"
    )


def _trained_by_this_command(home: RunFolder, config: CheckpointConfig) -> Candidates | None:
    """For --skip-train: what the same command without that flag has put into `--save`."""
    if origin_of(config)["load"] == "." or home.written_by_megatron():
        return None
    if not config.load:
        candidates = home.candidates(config.ckpt_step)
        is_pinned = config.ckpt_step is not None
        return Candidates(home, candidates, is_pinned=is_pinned) if candidates else None
    newest = next(home.readable(home.candidates()), None)
    if newest and _was_begun_by(config, newest.manifest):
        raise UserError(
            f"--skip-train could score --load {config.load}, or the run that began from it in "
            f"--save {home.path}; remove --save, and give --load the one to score"
        )
    return None


def _was_begun_by(config: CheckpointConfig, manifest: Manifest) -> bool:
    return all(manifest.origin.get(key) == value for key, value in origin_of(config).items())
