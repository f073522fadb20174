"""Writing the mean of several checkpoints' weights as a new checkpoint, a part at a time."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from megatron_lite.arguments.flags.checkpoint import CheckpointConfig
from megatron_lite.checkpoint.find import open_checkpoint
from megatron_lite.checkpoint.folder import RunFolder
from megatron_lite.checkpoint.format import Manifest
from megatron_lite.checkpoint.lineage import ANCESTORS, digest_of, marks_of
from megatron_lite.checkpoint.load import SavedState
from megatron_lite.checkpoint.reading import Checkpoint
from megatron_lite.checkpoint.save import Saver, own_folder
from megatron_lite.interop.huggingface.kept_files import kept_files_of
from megatron_lite.messages import UserError, listed, log
from megatron_lite.outputs import Inputs, Output
from megatron_lite.parallel.collectives import Group
from megatron_lite.parallel.pieces import Piece
from megatron_lite.parallel.specs import Box
from megatron_lite.storage import AnyPath
from megatron_lite.tokenizer.from_checkpoint import tokenizer_of
from megatron_lite.tools.average_checkpoints.checks import require_related, require_same_model
from megatron_lite.tools.average_checkpoints.flags import AverageConfig
from megatron_lite.training.start.choice import origin_of

# The largest tensor is read in this many parts. A part, its fp64 sum and their copies take the
# memory of about ten.
PARTS = 32
SMALLEST_PART = 2**16  # in elements, so that a small model's tensors are read whole
OPEN_FILES = 128  # of all sources together, which is half of what macOS allows a process
RECEIPT = ".average-checkpoints.receipt"


def average(sources: Sequence[Checkpoint], config: AverageConfig) -> None:
    """Write the mean of the sources' weights to `--save`. All else comes from the last source."""
    last = sources[-1]
    for source in sources[:-1]:
        require_same_model(source, last)
    marks = [marks_of(source) for source in sources]
    if not config.allow_unrelated:
        require_related(sources, marks)

    output = _output_of(sources, config)
    existing = _checkpoint_files(config.save)
    output.refuse_others(existing)
    if existing and not config.overwrite:
        open_checkpoint(config.save, None)  # which checks that it is still intact
        log.info("%s holds this mean already", config.save)
        return

    manifest = _manifest_of_mean(last.manifest, marks)
    open_files = max(1, OPEN_FILES // len(sources))
    weights = [SavedState(source, open_files=open_files) for source in sources]
    pieces = {"weight": [_meta_piece(weights[-1], name) for name in manifest.tensors]}
    rules = {name: tensor["rule"] for name, tensor in manifest.tensors.items()}
    _, tokenizer_files = tokenizer_of(last).export()
    tokenizer_files |= kept_files_of(last)
    with ExitStack() as cleanup:
        home = own_folder(config.save, cleanup)
        cleanup.callback(home.delete_unfinished)  # after Ctrl-C
        if existing:
            home.clear()
        saver = Saver(config.save, home, Group(), is_async=False)
        saver.save_streamed(manifest, pieces, rules, tokenizer_files, partial(_mean_bytes, weights))
        output.record(_checkpoint_files(config.save))
    folders = listed([str(source.folder) for source in sources])
    log.info("wrote the mean of %s to %s", folders, home.of(last.iteration))


def _output_of(sources: Sequence[Checkpoint], config: AverageConfig) -> Output:
    """The guard of `--save`, which knows this mean by a receipt. Refuses a source's own folder."""
    if any(source.folder.parent.resolve() == config.save.resolve() for source in sources):
        raise UserError(f"--save {config.save} is a run that is being averaged; give a new folder")
    # One name for all the sources, since a mean of more checkpoints is another mean.
    name = "the mean of " + ", ".join(digest_of(source) for source in sources)
    inputs = Inputs(names=[name])
    return Output("average-checkpoints", "--save", config.save / RECEIPT, inputs, config.overwrite)


def _checkpoint_files(path: AnyPath) -> list[AnyPath]:
    """Every file of every checkpoint in a run's folder."""
    run = RunFolder(path)
    files: list[AnyPath] = []
    for step in run.iterations():
        files += run.of(step).iterdir()
    return sorted(files, key=str)


def _manifest_of_mean(last: Manifest, marks: Sequence[set[str]]) -> Manifest:
    """The last source's manifest, as a new run of weights alone that descends from all sources."""
    origin = origin_of(CheckpointConfig())
    origin[ANCESTORS] = sorted(set().union(*marks))
    return replace(last, has_optimizer_states=False, run=os.urandom(8).hex(), origin=origin)


def _meta_piece(saved: SavedState, name: str) -> Piece:
    """An unsharded piece on the meta device, with the shape and dtype of a stored tensor."""
    shape = saved.names[name]["shape"]
    return Piece.unsharded(name, torch.empty(shape, dtype=saved.dtype_of(name), device="meta"))


def _mean_bytes(sources: Sequence[SavedState], meta_pieces: list[Piece]) -> Iterator[memoryview]:
    """Yield the bytes of each tensor's mean in order, with only one part in memory at a time."""
    largest = max(piece.box.size for piece in meta_pieces)
    part_size = max(math.ceil(largest / PARTS), SMALLEST_PART)
    for piece in meta_pieces:
        for first in range(0, piece.box.size, part_size):
            end = min(first + part_size, piece.box.size)
            for box in piece.box.cut(first, end):
                mean = _mean_of_box(sources, piece, box)
                yield mean.reshape(-1).view(torch.uint8).numpy().data


def _mean_of_box(sources: Sequence[SavedState], meta_piece: Piece, box: Box) -> Tensor:
    """The sources' mean of one box, summed in fp64. Integers and booleans are the last source's."""
    values = _read_box(sources[-1], meta_piece, box)
    if not values.is_floating_point():
        return values
    total = values.double()
    for source in sources[:-1]:
        total += _read_box(source, meta_piece, box).double()
    return values.copy_(total.div_(len(sources)))


def _read_box(source: SavedState, meta_piece: Piece, box: Box) -> Tensor:
    """Read one box of a checkpoint's weight into new memory."""
    values = torch.empty(box.shape, dtype=meta_piece.tensor.dtype)
    source.fill(replace(meta_piece, box=box, tensor=values))
    return values
