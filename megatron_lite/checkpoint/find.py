"""Finding the newest intact checkpoint of a run's folder. This only reads, and imports no torch."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_lite.checkpoint.folder import RunFolder
from megatron_lite.checkpoint.manifest import Checkpoint, Damaged
from megatron_lite.messages import UserError, log

if TYPE_CHECKING:
    from megatron_lite.parallel.collectives import Group


@dataclass(frozen=True)
class Candidates:
    folder: RunFolder
    candidates: list[int]  # best first
    weights_only: bool = False
    is_repeat: bool = False  # of a command that rolled back, branched or began to fine-tune
    is_pinned: bool = False  # a newer checkpoint will not do

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"folder": str(self.folder.path)}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Candidates":
        return replace(cls(**fields), folder=RunFolder(Path(fields["folder"])))


def open_checkpoint(load: Path, step: int | None, *, verified: bool = True) -> Checkpoint:
    """For a tool, which is one process and cannot do without one."""
    folder = RunFolder(load)
    folder.refuse_megatron("--load")
    if not (candidates := folder.candidates(step)):
        folder.refuse_hub_model()
        raise UserError(f"--load {load} holds no checkpoint; give the folder that a run saved to")
    return newest_intact(
        Candidates(folder, candidates, is_pinned=step is not None), verified=verified
    )


def newest_intact(
    start: Candidates, host: "Group | None" = None, *, verified: bool = True, held: bool = True
) -> Checkpoint:
    """The first of the candidates whose files all check. The ranks share the reading."""
    folder, waiting = start.folder, list(start.candidates)
    faults: list[str] = []
    share: Callable[[Any], list[Any]] = host.all_gather_object if host else lambda value: [value]
    while waiting:
        path, fault = folder.of(iteration := waiting.pop(0)), None
        try:
            checkpoint = Checkpoint.read(path, held=held)
            if verified:
                checkpoint.verify(*((host.index, host.size) if host else ()))
        except Damaged as damage:
            fault = str(damage)
        if not (found := list(dict.fromkeys(filter(None, share(fault))))):
            if faults and verified:
                log.warning("%s; going back to iteration %d", "; ".join(faults), iteration)
            return checkpoint
        was_pruned = not start.is_pinned and not os.path.lexists(path)  # by a job that is running
        if newer := share(folder.candidates() if was_pruned else [])[0]:
            waiting, faults = newer, []
        else:
            faults += found
    raise UserError(
        f"{'; '.join(faults)}. There is no whole checkpoint to go on from; restore a copy, "
        "choose another --ckpt-step, or start a new run in another folder"
    )
