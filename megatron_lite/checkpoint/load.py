"""Finding the newest whole checkpoint, and filling any layout's pieces from its boxes."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from megatron_lite.checkpoint.folder import RunFolder
from megatron_lite.checkpoint.manifest import Checkpoint, Damaged, key_of
from megatron_lite.layout.shards import Box
from megatron_lite.messages import UserError, log
from megatron_lite.parallel.comm import Group
from megatron_lite.state.parameters import Piece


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


def restore(checkpoint: Checkpoint, state: str, pieces: Iterable[Piece]) -> None:
    @lru_cache(maxsize=16)
    def opened(name: str) -> Any:
        return safe_open(checkpoint.folder / name, "pt")

    for piece in pieces:
        saved, filled = checkpoint.manifest.tensors.get(piece.name), 0
        if not saved or tuple(saved["shape"]) != piece.global_shape:
            raise UserError(f"{checkpoint.folder} has no {piece.name} of size {piece.global_shape}")
        for name, start, shape in saved["boxes"]:
            box = Box(tuple(start), tuple(shape))
            if overlap := box.overlap(piece.box):
                try:
                    stored = opened(name).get_slice(key_of(state, piece.name, start))
                except SafetensorError as error:
                    raise Damaged(f"{checkpoint.folder / name} is damaged: {error}") from None
                piece.tensor[overlap.index(piece.box)] = stored[overlap.index(box)]
                filled += overlap.size
        if filled != piece.box.size:
            raise Damaged(f"{checkpoint.folder} is damaged: it holds only part of {piece.name}")


def whole_tensor(checkpoint: Checkpoint, name: str, state: str = "weight") -> torch.Tensor:
    shape = tuple(checkpoint.manifest.tensors[name]["shape"])
    tensor = torch.empty(shape)
    restore(checkpoint, state, [Piece(name, shape, Box.whole(shape), tensor)])
    return tensor
