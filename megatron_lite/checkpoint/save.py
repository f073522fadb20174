"""Saving: each rank writes its own pieces, and the first publishes once all are on the disk.

A thread does all of that, over a group of its own. So a save that has begun is finished even if
training fails meanwhile, or a signal's handler raises.
"""

import contextlib
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent import futures
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_lite.allocation import guarding_allocation
from megatron_lite.checkpoint.folder import LockedFolder
from megatron_lite.checkpoint.header import safetensors_header
from megatron_lite.checkpoint.manifest import MANIFEST, Manifest, key_of
from megatron_lite.files import write_durably, writing
from megatron_lite.messages import UserError, log
from megatron_lite.parallel.collectives import Group
from megatron_lite.parallel.pieces import Piece

SAVED = "  successfully saved checkpoint from iteration %7d to %s"  # Megatron's words
SNAPSHOT_PART_BYTES = 2**28  # torch rounds each pinned allocation up to a power of two


class Saver:
    def __init__(
        self, path: Path, home: LockedFolder | None, writers: Group, is_async: bool
    ) -> None:
        """Only the first rank has a `home`, which is `path` under its lock."""
        self._path, self._home, self._writers, self._is_async = path, home, writers, is_async
        self._file_name = f"rank_{writers.index:05d}.safetensors"
        self._thread = futures.ThreadPoolExecutor(1, "checkpoint")
        self._saving: futures.Future[None] | None = None
        self._snapshot: list[Tensor] = []
        self.published: int | None = None  # the newest iteration that is safe in the folder

    def require_shared_folder(self) -> None:
        probe = self._new_unfinished()
        if not all(sees := self._writers.all_gather_object(probe.is_dir())):
            raise UserError(
                f"rank {sees.index(False)} does not see what rank 0 wrote in {self._path}; "
                "give --save a folder that all nodes share, or --no-save in its place"
            )
        if self._home:
            probe.rmdir()

    def save(
        self,
        manifest: Manifest,
        pieces: Mapping[str, Sequence[Piece]],
        rules: Mapping[str, str],
        tokenizer_files: Mapping[str, bytes],
        bytes_of: Callable[[list[Piece]], Iterable[Any]] | None = None,
    ) -> None:
        """`pieces` is this rank's part of each state; `bytes_of` reads any that have no memory."""
        self.finish()
        by_key = {key_of(s, p.name, p.box.start): p for s in pieces for p in pieces[s]}
        keys = sorted(by_key, key=lambda key: -by_key[key].tensor.itemsize)  # so each is aligned
        header = safetensors_header({key: by_key[key].tensor for key in keys})
        content = (bytes_of or self._bytes_of)([by_key[key] for key in keys])
        files: dict[str, Any] = {self._file_name: chain([header], content)}
        if self._home:
            files |= {name: [file] for name, file in tokenizer_files.items()}
        names, boxes = {state: {piece.name for piece in pieces[state]} for state in pieces}, []
        for piece in pieces["weight"]:
            states = [state for state in pieces if piece.name in names[state]]
            entry = {"shape": piece.global_shape, "rule": rules.get(piece.name), "states": states}
            boxes.append((piece.name, entry, (self._file_name, piece.box.start, piece.box.shape)))
        unfinished = self._new_unfinished()
        if bytes_of:  # a tool loses nothing if it is interrupted, so Ctrl-C need not wait
            return self._write(unfinished, files, boxes, manifest)
        self._saving = self._thread.submit(self._write, unfinished, files, boxes, manifest)
        if not self._is_async:
            self.finish()

    def prune(self, newest: int, run: str, keep: float, is_spared: Callable[..., bool]) -> None:
        """In the background, and only if the save of `newest` succeeds."""

        def delete() -> None:
            if self._home and self.published == newest:
                self._home.prune(run, keep, is_spared)

        self._thread.submit(delete)

    def poll(self) -> None:
        """Raises if a background save has failed, or the folder is no longer this job's."""
        if self._home:
            with contextlib.suppress(OSError):  # a filesystem's hiccup; a save would ask again
                self._home.require_own()
        if self._saving and self._saving.done():
            self.finish()

    def finish(self) -> None:
        """Wait for a save, and raise its failure."""
        if self._saving:
            self._saving.result()

    def wait(self) -> None:
        """Until nothing is being written or deleted, whether that succeeds or not."""
        self._thread.submit(lambda: None).result()

    def _write(
        self, unfinished: Path, files: dict[str, Any], boxes: list[Any], manifest: Manifest
    ) -> None:
        step, written, failure = manifest.progress["iteration"], {}, None
        try:
            written = {name: write_durably(unfinished / name, files[name]) for name in files}
        except UserError as error:
            failure = str(error)
        reports = self._writers.gather_object((failure, written, boxes))
        if self._home:
            try:
                with writing(self._path):
                    self._home.require_own()
                    write_durably(unfinished / MANIFEST, [_joined(manifest, reports).to_bytes()])
                    self._home.publish(unfinished, step)
                self.published = step
                log.info(SAVED, step, self._path)
            except UserError as error:
                failure = str(error)
                shutil.rmtree(unfinished, ignore_errors=True)  # a full disk gets its room back
        # No rank exits, and has the others killed, before this point.
        if failure := self._writers.all_gather_object(failure)[0]:
            raise UserError(failure)
        self.published = step

    def _new_unfinished(self) -> Path:
        name = self._writers.all_gather_object(self._home and self._home.new_unfinished().name)[0]
        list(self._path.iterdir())  # a network filesystem may remember it as missing
        return self._path / name

    def _bytes_of(self, pieces: list[Piece]) -> Iterable[Any]:
        """A background save reads a copy on the host, since training goes on."""
        parts = [piece.tensor.reshape(-1).view(torch.uint8) for piece in pieces]
        if not (self._is_async and parts):
            return (part.cpu().numpy() for part in parts)
        on_gpu = parts[0].is_cuda
        if not self._snapshot:
            self._snapshot = _allocate_snapshot(sum(len(part) for part in parts), on_gpu)
        _copy_back_to_back(self._snapshot, parts)
        if on_gpu:
            torch.cuda.current_stream().synchronize()
        return (buffer.numpy() for buffer in self._snapshot)


def _allocate_snapshot(size: int, is_pinned: bool) -> list[Tensor]:
    """Buffers on the host that hold `size` bytes between them."""
    starts = range(0, size, SNAPSHOT_PART_BYTES)
    sizes = [min(SNAPSHOT_PART_BYTES, size - start) for start in starts]
    with guarding_allocation("the copy for --async-save", size, "remove that flag"):
        return [torch.empty(each, dtype=torch.uint8, pin_memory=is_pinned) for each in sizes]


def _copy_back_to_back(buffers: list[Tensor], sources: list[Tensor]) -> None:
    """Start to fill the buffers. A source goes on in the next buffer where one is full."""
    position = 0
    for source in sources:
        while len(source):
            number, offset = divmod(position, SNAPSHOT_PART_BYTES)
            target = buffers[number][offset : offset + len(source)]
            target.copy_(source[: len(target)], non_blocking=True)
            position += len(target)
            source = source[len(target) :]


def _joined(manifest: Manifest, reports: list[Any]) -> Manifest:
    """With every rank's files and boxes. Raises the failure of any rank."""
    tensors: dict[str, Any] = {}
    files: dict[str, Any] = {}
    for failure, written, boxes in reports:
        if failure:
            raise UserError(failure)
        files |= written
        for name, entry, box in boxes:
            tensors.setdefault(name, entry | {"boxes": []})["boxes"].append(box)
    return replace(manifest, tensors=tensors, files=files)
