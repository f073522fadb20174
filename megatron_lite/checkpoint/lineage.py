"""Which run a checkpoint belongs to, and which runs its weights descend from.

A checkpoint records only the folder that its run started from, so its ancestry is followed through
the folders that are still there.

A "mark" is a string that names a run, a set of weights, a folder or a Hugging Face model. Averages
and tools' receipts store marks, so their spelling must not change.
"""

import hashlib
import json
from collections.abc import Iterator
from typing import Protocol

from megatron_lite.checkpoint.folder import TRACKER, RunFolder
from megatron_lite.checkpoint.reading import Checkpoint
from megatron_lite.messages import UserError
from megatron_lite.outputs import Inputs
from megatron_lite.storage import AnyPath, absolute, as_path, real

ANCESTORS = "ancestors"  # the key in an average's `origin` that holds the marks of its sources


class SavedModel(Protocol):
    """A checkpoint, ours or Megatron's."""

    @property
    def folder(self) -> AnyPath: ...


def inputs_of(saved: SavedModel) -> Inputs:
    """Identify a checkpoint's run as the input of a tool, for the receipt of the tool's output.

    Every step of the run counts as the same input. A new run in the same folder does not.
    """
    run_folder = saved.folder.parent
    files = [saved.folder, *run_folder.glob("iter_*"), run_folder / TRACKER]
    if isinstance(saved, Checkpoint) and saved.manifest.run:
        return Inputs(names=[_mark_of_run(saved)], also_read=files)
    if saved.folder.name.startswith("iter_"):
        return Inputs(paths=[run_folder], also_read=files)
    return Inputs(paths=[saved.folder], also_read=files)


def ancestors_of(saved: Checkpoint) -> Iterator[Checkpoint]:
    """Yield the checkpoint, and then checkpoints of each run that it is known to descend from."""
    unvisited = [saved]
    visited = set()
    while unvisited:
        checkpoint = unvisited.pop(0)
        if checkpoint.folder.resolve() in visited:
            continue
        visited.add(checkpoint.folder.resolve())
        yield checkpoint

        # A plain resume forgets where the run began, but the run's first checkpoint remembers.
        oldest = _first_readable(checkpoint.folder.parent, oldest_first=True)
        if oldest and oldest.manifest.run == checkpoint.manifest.run:
            unvisited.append(oldest)
        for folder in _started_from(checkpoint):
            parent = _first_readable(folder, oldest_first=False)
            if parent:
                unvisited.append(parent)


def marks_of(saved: Checkpoint) -> set[str]:
    """The marks of a checkpoint and its ancestors. Checkpoints that share one are related."""
    marks = set()
    for ancestor in ancestors_of(saved):
        marks.add(_mark_of_run(ancestor))
        marks.add(f"weights {digest_of(ancestor)}")
        marks.update(f"folder {folder}" for folder in _started_from(ancestor))
        hub_model = ancestor.manifest.flags.get("init_from_hf")
        if hub_model:
            marks.add(f"model {absolute(str(hub_model))}")
        recorded = ancestor.manifest.origin.get(ANCESTORS)
        if isinstance(recorded, list):
            marks.update(map(str, recorded))
    return marks


def digest_of(saved: Checkpoint) -> str:
    """A short hash of the sizes and checksums of a checkpoint's files, which a copy shares.

    It leaves out the rest of the manifest, so a migration does not change it.
    """
    return hashlib.sha256(json.dumps(saved.manifest.files).encode()).hexdigest()[:16]


def _mark_of_run(saved: Checkpoint) -> str:
    """The mark of a checkpoint's run: its id, or its folder if the checkpoint stores no id."""
    if saved.manifest.run:
        return f"run {saved.manifest.run}"
    return f"folder {saved.folder.parent.resolve()}"


def _started_from(saved: Checkpoint) -> list[AnyPath]:
    """The folders of other runs that a checkpoint's job was told to load."""
    given = [saved.manifest.origin.get("load"), saved.manifest.flags.get("pretrained_checkpoint")]
    return [as_path(real(str(name))) for name in given if name and name != "."]


def _first_readable(folder: AnyPath, *, oldest_first: bool) -> Checkpoint | None:
    """A folder's oldest or newest readable checkpoint; None if it is gone or is no run of ours."""
    run = RunFolder(folder)
    try:
        iterations = sorted(run.iterations(), reverse=not oldest_first)
        return next(run.readable(iterations), None)
    except UserError:
        return None
