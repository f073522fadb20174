"""What a run starts from. This only reads, and imports no torch.

Two rules. A `--save` that holds checkpoints is resumed or refused, and never begun afresh. Flags
that roll back, branch or fine-tune act once, so that the same command then goes on with its run.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from megatron_lite.checkpoint.folder import TRACKER, RunFolder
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
