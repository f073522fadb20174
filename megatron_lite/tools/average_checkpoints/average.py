"""The mean of several checkpoints' weights, as one more checkpoint, made a part at a time."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from megatron_lite.arguments.flag import spell
from megatron_lite.arguments.flags.checkpoint import CheckpointConfig
from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.model_spec import architecture_of, differing_flags
from megatron_lite.checkpoint.find import open_checkpoint
from megatron_lite.checkpoint.folder import LockedFolder, RunFolder
from megatron_lite.checkpoint.header import TYPES
from megatron_lite.checkpoint.lineage import ANCESTORS, digest_of, marks_of
from megatron_lite.checkpoint.load import SavedState
from megatron_lite.checkpoint.manifest import Checkpoint
from megatron_lite.checkpoint.save import Saver
from megatron_lite.inference.flags import AverageConfig
from megatron_lite.messages import UserError, listed, log
from megatron_lite.outputs import Inputs, Output
from megatron_lite.parallel.collectives import Group
from megatron_lite.parallel.pieces import Piece
from megatron_lite.parallel.specs import Box
from megatron_lite.tokenizer.from_checkpoint import tokenizer_of
from megatron_lite.training.start.choice import origin_of

PARTS = 32  # of the largest tensor; a part, its fp64 sum and their copies take ten parts or so
RECEIPT = ".average-checkpoints.receipt"


def average(checkpoints: Sequence[Checkpoint], config: AverageConfig) -> None:
    """All but the weights comes from the last of them."""
    last = checkpoints[-1]
    path = config.save
    for other in checkpoints[:-1]:
        _require_alike(other, last)
    lineages = [marks_of(each) for each in checkpoints]
    if not config.allow_unrelated:
        _require_related(checkpoints, lineages)
    # One name for all, since a mean of more checkpoints is another mean.
    name = "the mean of " + ", ".join(digest_of(each) for each in checkpoints)
    inputs = Inputs(names=[name])
    output = Output("average-checkpoints", "--save", path / RECEIPT, inputs, config.overwrite)
    if any(each.folder.parent.resolve() == path.resolve() for each in checkpoints):
        raise UserError(f"--save {path} is a run that is being averaged; give a new folder")
    earlier = _checkpoint_files(path)
    output.refuse_others(earlier)
    if earlier and not config.overwrite:
        open_checkpoint(path, None)  # which checks that it is still whole
        log.info("%s holds this mean already", path)
        return

    run = os.urandom(8).hex()
    origin = origin_of(CheckpointConfig()) | {ANCESTORS: sorted(set().union(*lineages))}
    manifest = replace(last.manifest, has_optimizer_states=False, run=run, origin=origin)
    pieces = {"weight": [_outline(last, name) for name in manifest.tensors]}
    rules = {name: entry["rule"] for name, entry in manifest.tensors.items()}
    _, tokenizer_files = tokenizer_of(last).export()
    with ExitStack() as cleanup:
        home = LockedFolder(path, cleanup)
        cleanup.callback(home.delete_unfinished)  # after Ctrl-C
        if earlier:
            home.clear()
        saver = Saver(path, home, Group(), is_async=False)
        saver.save(manifest, pieces, rules, tokenizer_files, partial(_means, checkpoints))
        output.record(_checkpoint_files(path))
    sources = listed([str(each.folder) for each in checkpoints])
    log.info("wrote the mean of %s to %s", sources, home.of(last.iteration))


def _checkpoint_files(path: Path) -> list[Path]:
    run = RunFolder(path)
    return [file for step in run.iterations() for file in sorted(run.of(step).iterdir())]


def _require_related(checkpoints: Sequence[Checkpoint], lineages: Sequence[set[str]]) -> None:
    """Runs that began apart give the same neuron different work, so their mean is no model."""
    for saved, lineage in zip(checkpoints, lineages, strict=True):
        if not lineage & lineages[-1]:
            raise UserError(
                f"{saved.folder} and {checkpoints[-1].folder} have no common ancestor on record, "
                "and the mean of unrelated runs is worse than either; give checkpoints of one run "
                "or of its branches, or give --allow-unrelated"
            )


def _require_alike(one: Checkpoint, other: Checkpoint) -> None:
    def traits(saved: Checkpoint) -> set[str]:
        if flags := differing_flags(architecture_of(one.spec), architecture_of(other.spec)):
            return {spell(Architecture, flags[0], getattr(architecture_of(saved.spec), flags[0]))}
        tokenizer, recipe = tokenizer_of(saved), saved.manifest.recipe or {}
        return {
            f"a vocabulary of {tokenizer.vocab_size:,} tokens ({tokenizer.fingerprint})",
            *[f"the recipe {recipe.get('name')}"] * recipe.get("changes_model", 0),
            *(f"the tensor {name} {x['shape']}" for name, x in saved.manifest.tensors.items()),
        }

    for has, lacks in (one, other), (other, one):
        if own := traits(has) - traits(lacks):
            raise UserError(
                f"{has.folder} has {min(own)}, unlike {lacks.folder}; give checkpoints of one model"
            )


def _outline(saved: Checkpoint, name: str) -> Piece:
    """A tensor's shape and type, with no memory. Only a buffer may be other than fp32."""
    entry = saved.manifest.tensors[name]
    stored = SavedState(saved).stored(name, *entry["boxes"][0][:2])
    dtype = next(getattr(torch, kind) for kind, code in TYPES.items() if code == stored.get_dtype())
    return Piece.unsharded(name, torch.empty(entry["shape"], dtype=dtype, device="meta"))


def _means(checkpoints: Sequence[Checkpoint], outlines: list[Piece]) -> Iterator[Any]:
    """The bytes of each tensor's mean, a part at a time."""

    def read(saved: Checkpoint, whole: Piece, box: Box) -> torch.Tensor:
        piece = replace(whole, box=box, tensor=torch.empty(box.shape, dtype=whole.tensor.dtype))
        SavedState(saved).fill(piece)  # a new one each time, since its maps keep what they read
        return piece.tensor

    step = math.ceil(max(whole.box.size for whole in outlines) / PARTS)
    for whole in outlines:
        for first in range(0, whole.box.size, step):
            for box in whole.box.cut(first, min(first + step, whole.box.size)):
                mean = read(checkpoints[-1], whole, box)
                if mean.is_floating_point():  # a count or a switch has no mean
                    total = mean.double()
                    for saved in checkpoints[:-1]:
                        total += read(saved, whole, box).double()
                    mean.copy_(total.div_(len(checkpoints)))
                yield mean.reshape(-1).view(torch.uint8).numpy().data
