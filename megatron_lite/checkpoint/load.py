"""Resharding on load: filling the pieces of any parallel layout from a checkpoint's shards."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from megatron_lite.checkpoint.format import key_of
from megatron_lite.checkpoint.reading import Checkpoint, Damaged
from megatron_lite.checkpoint.shards import ShardPart, open_shards
from megatron_lite.messages import UserError
from megatron_lite.parallel.pieces import Piece, WeightSource
from megatron_lite.parallel.specs import Box, BoxIndex
from megatron_lite.storage import is_url

_READ_AHEAD_BYTES = 2**27


class _StoredBoxes(NamedTuple):
    """The stored shards of one tensor: the file and the box of each, and an index of the boxes."""

    files: list[str]
    boxes: list[Box]
    box_index: BoxIndex


class SavedState(WeightSource):
    """A checkpoint's weights, or one of its optimizer states, as a source that fills any piece.

    It reads only the parts of the stored shards that overlap the piece. On a disk, it keeps at
    most `open_files` of their files open.
    """

    def __init__(self, checkpoint: Checkpoint, state: str = "weight", open_files: int = 16) -> None:
        self.names = checkpoint.manifest.tensors
        self._checkpoint = checkpoint  # whose hold keeps it from being pruned
        self._folder = checkpoint.folder
        self._state = state
        self._boxes_by_name: dict[str, _StoredBoxes] = {}
        self._shards = open_shards(checkpoint, open_files)

    def fill(self, piece: Piece) -> None:
        if not self._holds(piece):
            raise UserError(
                f"{self._folder} has no {self._state} for {piece.name} of size "
                f"{piece.global_shape}; give the recipe as it was, or for a new run give that "
                "tensor another name"
            )
        parts = self._parts_of(piece)
        self._shards.fetch(parts)
        copied = 0
        for part in parts:
            if self._shards.describe(part.file, part.key)[1] != part.box.shape:
                break
            self._shards.read_into(piece.tensor[part.overlap.index(piece.box)], part)
            copied += part.overlap.size
        if copied != piece.box.size:
            raise Damaged(f"{self._folder} is damaged: it holds only part of {piece.name}")

    def reading_ahead(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        if not is_url(self._folder):  # a disk gains nothing, and a group takes memory
            yield from pieces
            return
        for group in _in_groups(pieces):
            held = filter(self._holds, group)
            self._shards.fetch([part for piece in held for part in self._parts_of(piece)])
            yield from group

    def dtype_of(self, name: str) -> torch.dtype:
        """The dtype in which a tensor is stored."""
        file, start, _ = self.names[name]["boxes"][0]
        return self._shards.describe(file, key_of(self._state, name, start))[0]

    def _holds(self, piece: Piece) -> bool:
        saved = self.names.get(piece.name)
        if saved is None:
            return False
        return tuple(saved["shape"]) == piece.global_shape and self._state in saved["states"]

    def _parts_of(self, piece: Piece) -> list[ShardPart]:
        """What each stored shard has of a piece."""
        if piece.name not in self._boxes_by_name:
            self._boxes_by_name[piece.name] = self._stored_boxes(piece)
        stored = self._boxes_by_name[piece.name]
        parts = []
        for number, overlap in stored.box_index.overlaps(piece.box):
            box = stored.boxes[number]
            key = key_of(self._state, piece.name, box.start)
            parts.append(ShardPart(stored.files[number], key, box, overlap))
        return parts

    def _stored_boxes(self, piece: Piece) -> _StoredBoxes:
        """Index the shards of a piece's tensor, but for any that has other dimensions."""
        files = []
        boxes = []
        for file, start, shape in self.names[piece.name]["boxes"]:
            if len(start) == len(shape) == len(piece.global_shape):
                files.append(file)
                boxes.append(Box(tuple(start), tuple(shape)))
        return _StoredBoxes(files, boxes, BoxIndex(boxes))


def _in_groups(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Consecutive pieces, as many at a time as are read ahead."""
    group = []
    size = 0
    for piece in pieces:
        group.append(piece)
        size += piece.tensor.nbytes
        if size >= _READ_AHEAD_BYTES:
            yield group
            group = []
            size = 0
    yield group
