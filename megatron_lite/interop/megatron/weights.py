"""Joining a Megatron-LM checkpoint's chunks into our unsharded tensors, one at a time."""

import re
from collections import defaultdict

import torch
from torch import Tensor, nn

from megatron_lite.interop.megatron.checkpoint import MegatronCheckpoint
from megatron_lite.interop.megatron.chunks import StoredChunk, rank_file_chunks, torch_dist_chunks
from megatron_lite.interop.megatron.files import RANK_FILES
from megatron_lite.interop.megatron.pickles import decoding
from megatron_lite.messages import UserError, listed, log
from megatron_lite.parallel.parameters import TABLES, tensors_of
from megatron_lite.parallel.pieces import Piece, WeightSource
from megatron_lite.parallel.specs import Box
from megatron_lite.storage import is_url
from megatron_lite.storage.store import concurrently

Shape = tuple[int, ...]


class MegatronWeights(WeightSource):
    """The weights of a Megatron-LM checkpoint of any layout, under our names and in our order."""

    def __init__(self, source: MegatronCheckpoint, model: nn.Module) -> None:
        """Check that the checkpoint holds just the tensors of `model`, before any is read."""
        self._folder = source.folder
        self._architecture = source.architecture
        self.names = {name: tuple(tensor.shape) for name, tensor in tensors_of(model).items()}
        self._has_rank_files = any(source.folder.glob(RANK_FILES))
        chunks = rank_file_chunks(source) if self._has_rank_files else torch_dist_chunks(source)
        self._chunks: dict[tuple[str, int | None], list[StoredChunk]] = defaultdict(list)
        for chunk in chunks:
            self._chunks[chunk.name, chunk.expert].append(chunk)
        self._check_names()

    def unsharded(self, piece: Piece, expert: int | None) -> Tensor:
        self._check_shape(piece)
        name = piece.name
        shape = piece.global_shape
        if expert is not None:
            shape = shape[1:]
        chunks = self._chunks[name, expert]
        with decoding(self._folder):
            if self._has_rank_files:
                tensor = self._concatenated(name, chunks, shape)
            else:
                tensor = _assembled(name, chunks, shape, is_url(self._folder))
            if tuple(tensor.shape) != shape:
                raise ValueError(f"{name} has the shape {[*tensor.shape]}, and not {[*shape]}")
        if ".qkv." in name:
            return self._ungrouped_qkv(tensor)
        return tensor

    def _check_names(self) -> None:
        """Refuse a checkpoint with tensors that our model lacks, or without some that it has."""
        stored = {name for name, _ in self._chunks}
        if "output_layer.weight" not in self.names:  # a last stage's copy of tied embeddings
            stored.discard("output_layer.weight")
        of_mtp = {name for name in stored if name.startswith("mtp.")}
        if of_mtp:
            log.warning("the weights of %s for multi-token prediction are not read", self._folder)

        unexpected = stored - of_mtp - self.names.keys()
        missing = self.names.keys() - stored
        if unexpected:
            fault = f"has tensors that our model has no place for: {listed(sorted(unexpected))}"
        elif missing:
            fault = f"lacks: {listed(sorted(missing))}"
        else:
            return
        raise UserError(
            f"{self._folder} {fault}; give a whole checkpoint of Megatron-LM's GPT model"
        )

    def _check_shape(self, piece: Piece) -> None:
        """Refuse a tensor that a recipe has resized. An embedding table may have other rows."""
        stored = self.names[piece.name]
        wanted = piece.global_shape
        if piece.name in TABLES or piece.is_stacked:
            stored = stored[1:]
            wanted = wanted[1:]
        if stored != wanted:
            raise UserError(
                f"{self._folder} has {piece.name} in another size than the recipe's "
                f"{piece.global_shape}; give that tensor another name, to start it from the seed"
            )

    def _concatenated(self, name: str, chunks: list[StoredChunk], shape: Shape) -> Tensor:
        """Join the tensor ranks' chunks, each of which is a copy, some rows or some columns."""
        if name in TABLES:
            padded = torch.cat([chunk.read() for chunk in chunks])
            return padded[: shape[0]]
        is_replicated = chunks[0].box.shape == shape
        if is_replicated:
            return chunks[0].read()

        parts = [chunk.read() for chunk in chunks]
        if self._architecture.is_gated and re.search(r"mlp\..*up\.", name):
            # Each rank has [its gates; its values], and we have [all gates; all values].
            halves = [part.chunk(2) for part in parts]
            parts = [gates for gates, _ in halves] + [values for _, values in halves]
        is_split_by_columns = parts[0].shape[0] == shape[0]
        return torch.cat(parts, dim=1 if is_split_by_columns else 0)

    def _ungrouped_qkv(self, tensor: Tensor) -> Tensor:
        """Reorder QKV rows from Megatron's order, by query group, to one section after another."""
        groups = self._architecture.num_query_groups
        rows_in_group = [rows // groups for rows in self._architecture.qkv_sections]
        by_group = tensor.unflatten(0, (groups, -1))  # [groups, queries + key + value, ...]
        return torch.cat([part.flatten(0, 1) for part in by_group.split(rows_in_group, dim=1)])


def _assembled(name: str, chunks: list[StoredChunk], shape: Shape, is_remote: bool) -> Tensor:
    """Copy each `torch_dist` chunk to its box in a new tensor, which they must fill exactly."""
    tensor = torch.empty(shape)
    box = Box.unsharded(shape)

    def copy(chunk: StoredChunk) -> int:
        """Copy what the tensor has of one chunk, and count those elements."""
        overlap = chunk.box.overlap(box)
        if not overlap:
            return 0
        tensor[overlap.index()] = chunk.read()[overlap.index(chunk.box)]
        return overlap.size

    filled = sum(concurrently(copy, chunks) if is_remote else map(copy, chunks))
    # Only an embedding table has more than we take: its padding.
    has_excess = name not in TABLES and sum(chunk.box.size for chunk in chunks) > filled
    if filled != box.size or has_excess:
        raise ValueError(f"its chunks of {name} do not make up the shape {[*shape]}")
    return tensor
