"""Finding the newest whole checkpoint, and filling any layout's pieces from its boxes."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from megatron_lite.checkpoint.folder import RunFolder
from megatron_lite.checkpoint.manifest import Checkpoint, Damaged, key_of
from megatron_lite.layout.shards import Box
from megatron_lite.messages import UserError, log
from megatron_lite.parallel.comm import Group
from megatron_lite.state.parameters import Piece, WeightSource


def newest_whole(folder: RunFolder, candidates: Sequence[int], host: Group) -> Checkpoint:
    """The first of `candidates` whose files all check. The ranks share the reading."""
    faults: list[str] = []
    for iteration in candidates:
        fault = None
        try:
            checkpoint = Checkpoint.read(folder.of(iteration))
            checkpoint.verify(host.index, host.size)
        except Damaged as damage:
            fault = str(damage)
        found = list(dict.fromkeys(filter(None, host.share(fault))))
        if not found:
            if faults:
                log.warning("%s; going back to iteration %d", "; ".join(faults), iteration)
            return checkpoint
        faults += found
    raise UserError(
        f"{'; '.join(faults)}. There is no whole checkpoint to go on from; restore a copy, "
        "choose another --ckpt-step, or start a new run in another folder"
    )


def open_checkpoint(load: Path, step: int | None) -> Checkpoint:
    """For a tool, which is one process and cannot do without one."""
    folder = RunFolder(load)
    if candidates := folder.candidates(step):
        return newest_whole(folder, candidates, Group())
    folder.refuse_hub_model()
    raise UserError(f"--load {load} holds no checkpoint; give the folder that a run saved to")


class SavedState(WeightSource):
    """A checkpoint's weights, or another of its states. It reads only the boxes that it must."""

    def __init__(self, checkpoint: Checkpoint, state: str = "weight") -> None:
        self._folder, self._state = checkpoint.folder, state
        self.names = checkpoint.manifest.tensors
        self._open = lru_cache(16)(lambda name: safe_open(checkpoint.folder / name, "pt"))

    def fill(self, piece: Piece) -> None:
        folder, saved, filled = self._folder, self.names[piece.name], 0
        if tuple(saved["shape"]) != piece.global_shape or self._state not in saved["states"]:
            raise UserError(
                f"{folder} has no {self._state} for {piece.name} of size {piece.global_shape}; "
                "give the recipe as it was, or for a new run give that tensor another name"
            )
        for name, start, shape in saved["boxes"]:
            box = Box(tuple(start), tuple(shape))
            if overlap := box.overlap(piece.box):
                try:
                    stored = self._open(name).get_slice(key_of(self._state, piece.name, start))
                except SafetensorError as error:
                    raise Damaged(f"{folder / name} is damaged: {error}") from None
                piece.tensor[overlap.index(piece.box)] = stored[overlap.index(box) or ...]
                filled += overlap.size
        if filled != piece.box.size:
            raise Damaged(f"{folder} is damaged: it holds only part of {piece.name}")


def whole_tensor(checkpoint: Checkpoint, name: str, state: str = "weight") -> torch.Tensor:
    tensor = torch.empty(checkpoint.manifest.tensors[name]["shape"])
    SavedState(checkpoint, state).fill(Piece.whole(name, tensor))
    return tensor
