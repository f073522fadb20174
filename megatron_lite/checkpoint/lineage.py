"""Which run a checkpoint belongs to, and which runs its weights descend from.

A checkpoint records only the folder that its start read, so the line is followed through the
folders that are still there.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Protocol

from megatron_lite.checkpoint.folder import TRACKER, RunFolder
from megatron_lite.checkpoint.manifest import Checkpoint
from megatron_lite.messages import UserError
from megatron_lite.outputs import Inputs

ANCESTORS = "ancestors"  # in an average's `origin`: the marks of all its sources


class SavedModel(Protocol):
    """A checkpoint, ours or Megatron's."""

    @property
    def folder(self) -> Path: ...


def inputs_of(saved: SavedModel) -> Inputs:
    """The run as a tool's input. Any of its steps is the same input; a new run there is not."""
    run = saved.folder.parent
    files = [saved.folder, *run.glob("iter_*"), run / TRACKER]
    if isinstance(saved, Checkpoint) and saved.manifest.run:
        return Inputs(names=[_mark_of_run(saved)], also_read=files)
    is_a_step = saved.folder.name.startswith("iter_")
    return Inputs(paths=[run if is_a_step else saved.folder], also_read=files)


def forebears(saved: Checkpoint) -> Iterator[Checkpoint]:
    """The checkpoint itself, and then checkpoints of each run that it is known to descend from."""
    waiting = [saved]
    seen = set()
    while waiting:
        newest = waiting.pop(0)
        if newest.folder.resolve() in seen:
            continue
        seen.add(newest.folder.resolve())
        yield newest
        # A plain resume forgets where the run began, but its first checkpoint remembers.
        firsts = _first_readable(newest.folder.parent, oldest=True)
        waiting += [first for first in firsts if first.manifest.run == newest.manifest.run]
        for folder in _started_from(newest):
            waiting += _first_readable(folder, oldest=False)


def marks_of(saved: Checkpoint) -> set[str]:
    """Names for its run and its ancestors. Checkpoints that share one have a common ancestor."""
    marks = set()
    for each in forebears(saved):
        marks |= {_mark_of_run(each), f"weights {digest_of(each)}"}
        marks |= {f"folder {folder}" for folder in _started_from(each)}
        if name := each.manifest.flags.get("init_from_hf"):
            marks.add(f"model {os.path.abspath(str(name))}")
        if isinstance(recorded := each.manifest.origin.get(ANCESTORS), list):
            marks |= set(map(str, recorded))
    return marks


def digest_of(saved: Checkpoint) -> str:
    """A name for the content of its files, which a copy shares."""
    return hashlib.sha256(json.dumps(saved.manifest.files).encode()).hexdigest()[:16]


def _mark_of_run(saved: Checkpoint) -> str:
    if saved.manifest.run:
        return f"run {saved.manifest.run}"
    return f"folder {saved.folder.parent.resolve()}"  # the first release gave runs no id


def _started_from(saved: Checkpoint) -> list[Path]:
    """The other runs' folders that its start was given."""
    given = saved.manifest.origin.get("load"), saved.manifest.flags.get("pretrained_checkpoint")
    return [Path(os.path.realpath(str(name))) for name in given if name and name != "."]


def _first_readable(folder: Path, oldest: bool) -> list[Checkpoint]:
    """Its newest or oldest checkpoint, or none if the folder is gone or is not a run of ours."""
    with contextlib.suppress(UserError):
        run = RunFolder(folder)
        iterations = sorted(run.iterations(), reverse=not oldest)
        return list(islice(run.readable(iterations), 1))
    return []
