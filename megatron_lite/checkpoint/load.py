"""Filling any layout's pieces from a checkpoint's boxes."""

from functools import lru_cache
from typing import Any

from safetensors import SafetensorError, safe_open

from megatron_lite.checkpoint.manifest import Checkpoint, Damaged, key_of, reading
from megatron_lite.messages import UserError
from megatron_lite.parallel.pieces import Piece, WeightSource
from megatron_lite.parallel.specs import Box

MAPPED_BYTES = 2**25  # what an open file has given stays in memory, so it is then opened anew


class SavedState(WeightSource):
    """A checkpoint's weights, or another of its states. It reads only the boxes that it must."""

    def __init__(self, checkpoint: Checkpoint, state: str = "weight") -> None:
        self._folder, self._state = checkpoint.folder, state
        self._mapped = 0
        self.names = checkpoint.manifest.tensors
        self._open = lru_cache(16)(lambda name: safe_open(checkpoint.folder / name, "pt"))

    def fill(self, piece: Piece) -> None:
        folder, saved, filled = self._folder, self.names[piece.name], 0
        if tuple(saved["shape"]) != piece.global_shape or self._state not in saved["states"]:
            raise UserError(
                f"{folder} has no {self._state} for {piece.name} of size {piece.global_shape}; "
                "give the recipe as it was, or for a new run give that tensor another name"
            )
        for file, start, shape in saved["boxes"]:
            box = Box(tuple(start), tuple(shape))
            if not len(start) == len(shape) == len(piece.global_shape):
                break
            if overlap := box.overlap(piece.box):
                stored = self.stored(piece.name, file, start)
                if stored.get_shape() != shape:
                    break
                piece.tensor[overlap.index(piece.box)] = stored[overlap.index(box) or ...]
                filled += overlap.size
        self._mapped += piece.tensor.nbytes
        if self._mapped > MAPPED_BYTES:
            self._mapped = 0
            self._open.cache_clear()
        if filled != piece.box.size:
            raise Damaged(f"{folder} is damaged: it holds only part of {piece.name}")

    def stored(self, name: str, file: str, start: list[int]) -> Any:
        """One box, not yet read."""
        try:
            with reading(self._folder / file):
                return self._open(file).get_slice(key_of(self._state, name, start))
        except SafetensorError as error:
            raise Damaged(f"{self._folder / file} is damaged: {error}") from None
