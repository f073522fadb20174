"""What a run starts from. This only reads, and imports no torch.

Two rules. A `--save` that holds checkpoints is resumed or refused, and never begun afresh. Flags
that roll back, branch or fine-tune act once, so that the same command then goes on with its run.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from megatron_lite.checkpoint.folder import TRACKER, RunFolder
from megatron_lite.checkpoint.manifest import Checkpoint, Damaged, Manifest
from megatron_lite.config.checkpoint import CheckpointConfig
from megatron_lite.messages import UserError, log

PLAIN_RESUME = {"load": ".", "ckpt_step": None, "finetune": False}


@dataclass(frozen=True)
class Start:
    folder: RunFolder
    candidates: list[int]  # best first
    weights_only: bool = False
    is_repeat: bool = False  # of a command that rolled back, branched or began to fine-tune


def origin_of(config: CheckpointConfig) -> dict[str, Any]:
    """What the flags ask to start from. Each checkpoint records it."""
    load = config.load and config.load.resolve()
    where = "." if config.save and load == config.save.resolve() else load and str(load)
    return {"load": where, "ckpt_step": config.ckpt_step, "finetune": config.finetune}


def start_at_home(home: RunFolder, config: CheckpointConfig, skips: Sequence[int]) -> Start | None:
    """Where to go on in `--save`; None if that holds no run yet."""
    origin, candidates = origin_of(config), home.candidates()
    if not candidates:
        return None
    if origin == PLAIN_RESUME:
        return Start(home, candidates)
    newest = _first_readable(home, candidates)
    if config.load and newest and newest.origin == origin and not newest.trained_on(skips):
        log.warning(
            "going on with the run that this command began; to go back, write the step in %s",
            home.path / TRACKER,
        )
        return Start(home, candidates, is_repeat=True)
    if origin["load"] == "." and not config.finetune:
        return Start(home, home.candidates(config.ckpt_step))
    remedy = "--pretrained-checkpoint in place of --finetune, and " * config.finetune
    raise UserError(
        f"--save {home.path} holds another run's checkpoints, which are never overwritten; "
        f"give another --save, or {remedy}--load {home.path} to go on with that run"
    )


def start_elsewhere(config: CheckpointConfig) -> Start | None:
    """`--load`, or else `--pretrained-checkpoint`; None for a new run."""
    pretrained = config.pretrained_checkpoint
    for path, weights_only in (config.load, config.finetune), (pretrained, True):
        if path and (candidates := RunFolder(path).candidates(config.ckpt_step)):
            return Start(RunFolder(path), candidates, weights_only)
    if pretrained:
        raise UserError(f"--pretrained-checkpoint {pretrained} holds no checkpoint; check the path")
    return None


def _first_readable(folder: RunFolder, candidates: Sequence[int]) -> Manifest | None:
    for iteration in candidates:
        with contextlib.suppress(Damaged):
            return Checkpoint.read(folder.of(iteration)).manifest
    return None
