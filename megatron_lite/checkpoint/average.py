"""The mean of several checkpoints' weights, as one more checkpoint, made a part at a time."""

import math
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from megatron_lite.checkpoint.folder import RunFolder
from megatron_lite.checkpoint.header import TYPES, safetensors_header
from megatron_lite.checkpoint.home import Home
from megatron_lite.checkpoint.load import SavedState
from megatron_lite.checkpoint.manifest import MANIFEST, Checkpoint, key_of
from megatron_lite.checkpoint.start import origin_of
from megatron_lite.files import write_durably
from megatron_lite.flags.checkpoint import CheckpointConfig
from megatron_lite.flags.flag import spell
from megatron_lite.flags.model import Architecture
from megatron_lite.layout.shards import Box
from megatron_lite.messages import UserError, listed, log
from megatron_lite.state.parameters import Piece

WEIGHTS = "rank_00000.safetensors"
PARTS = 32  # of the largest tensor; a part, its fp64 sum and their copies take ten parts or so


def average(checkpoints: Sequence[Checkpoint], path: Path) -> None:
    """All but the weights comes from the last of them."""
    last, folder = checkpoints[-1], RunFolder(path)
    for other in checkpoints[:-1]:
        _require_alike(other, last)
    blanks = {name: _blank(last, name) for name in last.manifest.tensors}
    blanks = dict(sorted(blanks.items(), key=lambda item: -item[1].itemsize))  # so aligned
    header = safetensors_header({key_of("weight", n, [0] * x.dim()): x for n, x in blanks.items()})
    step = math.ceil(max(map(torch.numel, blanks.values())) / PARTS)
    parts = (part for name, x in blanks.items() for part in _means(checkpoints, name, x, step))
    files: dict[str, Any] = {WEIGHTS: chain([header], parts)}
    files |= {name: [content] for name, content in last.read_tokenizer().export()[1].items()}
    tensors = {
        name: entry | {"states": ["weight"], "boxes": [[WEIGHTS, [0] * len(shape), shape]]}
        for name, entry in last.manifest.tensors.items()
        for shape in [entry["shape"]]
    }
    if folder.iterations():
        raise UserError(f"--save {path} holds checkpoints already; give a new folder")
    with ExitStack() as cleanup:
        home = Home(folder, cleanup)
        unfinished = home.new_unfinished()
        cleanup.callback(shutil.rmtree, unfinished, ignore_errors=True)
        manifest = replace(
            last.manifest, tensors=tensors, has_optimizer_states=False, run=os.urandom(8).hex(),
            origin=origin_of(CheckpointConfig()),
            files={name: write_durably(unfinished / name, files[name]) for name in files},
        )  # fmt: skip
        write_durably(unfinished / MANIFEST, [manifest.to_bytes()])
        home.publish(unfinished, last.iteration)
    sources = listed([str(each.folder) for each in checkpoints])
    log.info("wrote the mean of %s to %s", sources, folder.of(last.iteration))


def _require_alike(one: Checkpoint, other: Checkpoint) -> None:
    def traits(saved: Checkpoint) -> set[str]:
        flags = one.architecture.differences(other.architecture)
        tokenizer, recipe = saved.read_tokenizer(), saved.manifest.recipe or {}
        spelled = {spell(Architecture, n, getattr(saved.architecture, n)) for n in flags[:1]}
        return spelled or {
            f"a vocabulary of {tokenizer.vocab_size:,} tokens ({tokenizer.fingerprint})",
            *[f"the recipe {recipe.get('name')}"] * recipe.get("changes_model", 0),
            *(f"the tensor {name} {x['shape']}" for name, x in saved.manifest.tensors.items()),
        }

    for has, lacks in (one, other), (other, one):
        if own := traits(has) - traits(lacks):
            raise UserError(
                f"{has.folder} has {min(own)}, unlike {lacks.folder}; give checkpoints of one model"
            )


def _blank(saved: Checkpoint, name: str) -> Tensor:
    """A tensor's shape and type, with no memory. Only a buffer may be other than fp32."""
    entry = saved.manifest.tensors[name]
    file, start, _ = entry["boxes"][0]
    stored = safe_open(saved.folder / file, "pt").get_slice(key_of("weight", name, start))
    kind = next(kind for kind, code in TYPES.items() if code == stored.get_dtype())
    return torch.empty(entry["shape"], dtype=getattr(torch, kind), device="meta")


def _means(checkpoints: Sequence[Checkpoint], name: str, like: Tensor, step: int) -> Iterator[Any]:
    """The bytes of one tensor's mean, `step` elements at a time."""

    def read(saved: Checkpoint, box: Box) -> Tensor:
        piece = Piece(name, tuple(like.shape), box, torch.empty(box.shape, dtype=like.dtype))
        SavedState(saved).fill(piece)  # a new one each time, since its maps keep what they read
        return piece.tensor

    for first in range(0, like.numel(), step):
        for box in Box.whole(like.shape).cut(first, min(first + step, like.numel())):
            mean = read(checkpoints[-1], box)
            if like.is_floating_point():  # a count or a switch has no mean
                total = mean.double()
                for saved in checkpoints[:-1]:
                    total += read(saved, box)
                mean.copy_(total.div_(len(checkpoints)))
            yield mean.reshape(-1).view(torch.uint8).numpy().data
