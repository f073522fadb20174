"""What a run starts from. This only reads, and imports no torch.

Two rules. A `--save` that holds checkpoints is resumed or refused, and never begun afresh. Flags
that roll back, branch or fine-tune act once, so that the same command then goes on with its run.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_lite.checkpoint.folder import TRACKER, RunFolder
from megatron_lite.checkpoint.manifest import Checkpoint
from megatron_lite.flags.checkpoint import CheckpointConfig
from megatron_lite.flags.run import TrainingConfig
from megatron_lite.messages import UserError, log

PLAIN_RESUME = {"load": ".", "ckpt_step": None, "finetune": False}


@dataclass(frozen=True)
class Start:
    folder: RunFolder
    candidates: list[int]  # best first
    weights_only: bool = False
    is_repeat: bool = False  # of a command that rolled back, branched or began to fine-tune


def origin_of(config: CheckpointConfig) -> dict[str, Any]:
    """What the flags ask to start from, where "." is `--save`. Each checkpoint records it."""
    load = str(config.load.resolve()) if config.load else None
    if config.save and load == str(config.save.resolve()):
        load = "."
    return {"load": load, "ckpt_step": config.ckpt_step, "finetune": config.finetune}


def choose_start(
    config: CheckpointConfig, training: TrainingConfig, from_hub: bool
) -> Start | None:
    """A new run is refused where a flag counts on a checkpoint."""
    if start := find_start(config, training):
        return start
    if pretrained := config.pretrained_checkpoint:
        raise UserError(f"--pretrained-checkpoint {pretrained} holds no checkpoint; check the path")
    if config.load and not from_hub:
        RunFolder(config.load).refuse_hub_model()
    demands = {
        "--exit-on-missing-checkpoint": config.exit_on_missing_checkpoint,
        "--ckpt-step": config.ckpt_step is not None,
        "--finetune": config.finetune and not from_hub,
        "--skip-train": training.skip_train and config.load and not from_hub,
    }
    lack = f"--load {config.load} holds no checkpoint" if config.load else "there is no --load"
    if flag := next(filter(demands.get, demands), None):
        raise UserError(f"{flag} was given, but {lack}; give --load the folder of a run")
    if config.load and origin_of(config)["load"] != ".":
        log.warning("%s, so this is a new run", lack)
    return None


def saved_run(config: CheckpointConfig, home: Path | None) -> Checkpoint | None:
    """The run that these flags lead to. The start itself reports a folder's faults."""
    for path in filter(None, (home, config.load, config.pretrained_checkpoint)):
        folder = RunFolder(path)
        with contextlib.suppress(UserError, OSError):
            if saved := next(folder.readable(folder.iterations()), None):
                return saved
    return None


def find_start(config: CheckpointConfig, training: TrainingConfig) -> Start | None:
    """In `--save`, or else `--load`, or else `--pretrained-checkpoint`; None for a new run."""
    if config.save and not training.skip_train:
        home = RunFolder(config.save)
        if candidates := home.candidates():
            return _go_on(home, candidates, config, training.iterations_to_skip)
    for path, weights_only in (config.load, config.finetune), (config.pretrained_checkpoint, True):
        if path and (candidates := RunFolder(path).candidates(config.ckpt_step)):
            return Start(RunFolder(path), candidates, weights_only)
    return None


def _go_on(
    home: RunFolder, candidates: list[int], config: CheckpointConfig, skips: Sequence[int]
) -> Start:
    origin = origin_of(config)
    if origin == PLAIN_RESUME:
        return Start(home, candidates)
    newest = next((checkpoint.manifest for checkpoint in home.readable(candidates)), None)
    if config.load and newest and newest.origin == origin and not newest.trained_on(skips):
        log.warning(
            "going on with the run that this command began; to go back, write the step in %s",
            home.path / TRACKER,
        )
        return Start(home, candidates, is_repeat=True)
    if origin["load"] == "." and not config.finetune:
        return Start(home, home.candidates(config.ckpt_step))
    remedy = "--pretrained-checkpoint in place of --finetune, and " if config.finetune else ""
    raise UserError(
        f"--save {home.path} holds another run's checkpoints, which are never overwritten; "
        f"give another --save, or {remedy}--load {home.path} to go on with that run"
    )
