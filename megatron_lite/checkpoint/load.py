"""Resharding on load: filling the pieces of any parallel layout from a checkpoint's shards."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from safetensors import SafetensorError, safe_open

from megatron_lite.checkpoint.format import key_of
from megatron_lite.checkpoint.reading import Checkpoint, Damaged, reading
from megatron_lite.messages import UserError
from megatron_lite.parallel.pieces import Piece, WeightSource
from megatron_lite.parallel.specs import Box

_OPEN_FILES = 16
# What was read from a memory-mapped file stays resident, so files are closed after this much.
_MAPPED_BYTES = 2**25


class SavedState(WeightSource):
    """A checkpoint's weights, or one of its optimizer states, as a source that fills any piece.

    It reads only the parts of the stored shards that overlap the piece.
    """

    def __init__(self, checkpoint: Checkpoint, state: str = "weight") -> None:
        self.names = checkpoint.manifest.tensors
        self._folder = checkpoint.folder
        self._state = state
        self._open = lru_cache(_OPEN_FILES)(lambda name: safe_open(checkpoint.folder / name, "pt"))
        self._mapped_bytes = 0

    def fill(self, piece: Piece) -> None:
        saved = self.names[piece.name]
        if tuple(saved["shape"]) != piece.global_shape or self._state not in saved["states"]:
            raise UserError(
                f"{self._folder} has no {self._state} for {piece.name} of size "
                f"{piece.global_shape}; give the recipe as it was, or for a new run give that "
                "tensor another name"
            )
        copied = self._copy_overlaps(piece)
        self._limit_mapped_memory(piece.tensor.nbytes)
        if copied != piece.box.size:
            raise Damaged(f"{self._folder} is damaged: it holds only part of {piece.name}")

    def open_shard(self, name: str, file: str, start: Sequence[int]) -> Any:
        """A lazy safetensors slice of one stored shard, which reads only what is indexed."""
        try:
            with reading(self._folder / file):
                return self._open(file).get_slice(key_of(self._state, name, start))
        except SafetensorError as error:
            raise Damaged(f"{self._folder / file} is damaged: {error}") from None

    def _copy_overlaps(self, piece: Piece) -> int:
        """Copy each stored shard's overlap into `piece`, and count the elements that were copied.

        It stops at a shard that is not as the manifest says, and so leaves the count short.
        """
        copied = 0
        for file, start, shape in self.names[piece.name]["boxes"]:
            if not len(start) == len(shape) == len(piece.global_shape):
                break
            box = Box(tuple(start), tuple(shape))
            overlap = box.overlap(piece.box)
            if not overlap:
                continue
            shard = self.open_shard(piece.name, file, start)
            if shard.get_shape() != shape:
                break
            index = overlap.index(box) if shape else ...  # safetensors reads a scalar by `...`
            piece.tensor[overlap.index(piece.box)] = shard[index]
            copied += overlap.size
        return copied

    def _limit_mapped_memory(self, bytes_read: int) -> None:
        """Count these bytes, and close the open files once too many have been read from them."""
        self._mapped_bytes += bytes_read
        if self._mapped_bytes > _MAPPED_BYTES:
            self._mapped_bytes = 0
            self._open.cache_clear()
