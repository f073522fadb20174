"""Saving: each rank writes its own pieces, and the first publishes once all are on the disk.

A background thread does all of that, over a group of its own. So a save that has begun is finished
even if training fails meanwhile.
"""

import contextlib
import shutil
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_lite.checkpoint.header import safetensors_header
from megatron_lite.checkpoint.home import Home
from megatron_lite.checkpoint.manifest import MANIFEST, Manifest, key_of
from megatron_lite.files import write_durably, writing
from megatron_lite.limits import making_room
from megatron_lite.messages import UserError, log
from megatron_lite.parallel.comm import Group
from megatron_lite.state.parameters import Piece


class Saver:
    def __init__(self, path: Path, home: Home | None, writers: Group, is_async: bool) -> None:
        """Only the first rank has the `home`."""
        self._path, self._home, self._writers, self._is_async = path, home, writers, is_async
        self._file_name = f"rank_{writers.index:05d}.safetensors"
        self._thread = futures.ThreadPoolExecutor(1, "checkpoint")
        self._saving: futures.Future[None] | None = None
        self._snapshot: Tensor | None = None
        self.published: int | None = None  # the newest iteration that is safe in the folder
        probe = self._new_unfinished()
        if blind := [n for n, sees in enumerate(writers.share(probe.is_dir())) if not sees]:
            raise UserError(
                f"rank {blind[0]} does not see what rank 0 wrote in --save {path}; give a "
                "folder that all nodes share"
            )
        if home:
            probe.rmdir()

    def save(
        self,
        manifest: Manifest,
        pieces: Mapping[str, Sequence[Piece]],
        rules: Mapping[str, str],
        extra_files: Mapping[str, bytes],
    ) -> None:
        """`pieces` holds this rank's own part of each state."""
        self.finish()
        tensors = {key_of(s, p.name, p.box.start): p.tensor for s in pieces for p in pieces[s]}
        tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].itemsize))  # so aligned
        header = safetensors_header(tensors)
        parts = [tensor.reshape(-1).view(torch.uint8) for tensor in tensors.values()]
        if self._is_async and parts:
            parts = self._copy_to_host(parts)
        files: dict[str, Any] = {self._file_name: chain([header], (p.cpu().numpy() for p in parts))}
        if self._home:
            files |= {name: [content] for name, content in extra_files.items()}
        names, boxes = {state: {piece.name for piece in pieces[state]} for state in pieces}, []
        for piece in pieces["weight"]:
            states = [state for state in pieces if piece.name in names[state]]
            entry = {"shape": piece.global_shape, "rule": rules.get(piece.name), "states": states}
            boxes.append((piece.name, entry, (self._file_name, piece.box.start, piece.box.shape)))
        unfinished = self._new_unfinished()
        self._saving = self._thread.submit(self._write, unfinished, files, boxes, manifest)
        if not self._is_async:
            self.finish()

    def prune(self, newest: int, run: str, keep: int, is_spared: Callable[..., bool]) -> None:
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
        if self._saving:
            self._saving.result()

    def wait(self) -> None:
        """Until nothing is being written or deleted, whether that succeeds or not."""
        self._thread.submit(lambda: None).result()

    def _write(
        self, unfinished: Path, files: dict[str, Any], boxes: list[Any], manifest: Manifest
    ) -> None:
        written, failure = {}, None
        try:
            written = {name: write_durably(unfinished / name, files[name]) for name in files}
        except UserError as error:
            failure = str(error)
        parts = self._writers.collect((failure, written, boxes))
        if self._home:
            try:
                with writing(self._path):
                    self._publish(self._home, unfinished, manifest, parts)
            except UserError as error:
                failure = str(error)
                shutil.rmtree(unfinished, ignore_errors=True)  # a full disk gets its room back
        # No rank exits, and has the others killed, before this point.
        if failure := self._writers.share(failure)[0]:
            raise UserError(failure)
        self.published = manifest.progress["iteration"]

    def _publish(self, home: Home, unfinished: Path, manifest: Manifest, parts: list[Any]) -> None:
        home.require_own()
        tensors: dict[str, Any] = {}
        files: dict[str, Any] = {}
        for failure, written, boxes in parts:
            if failure:
                raise UserError(failure)
            files |= written
            for name, entry, box in boxes:
                tensors.setdefault(name, entry | {"boxes": []})["boxes"].append(box)
        manifest = replace(manifest, tensors=tensors, files=files)
        write_durably(unfinished / MANIFEST, [manifest.to_bytes()])
        home.publish(unfinished, iteration := manifest.progress["iteration"])
        self.published = iteration
        log.info("  successfully saved checkpoint from iteration %7d to %s", iteration, self._path)

    def _new_unfinished(self) -> Path:
        name = self._writers.share(self._home and self._home.new_unfinished().name)[0]
        list(self._path.iterdir())  # a network filesystem may remember it as missing
        return self._path / name

    def _copy_to_host(self, parts: list[Tensor]) -> list[Tensor]:
        sizes, on_gpu = [part.numel() for part in parts], parts[0].is_cuda
        if self._snapshot is None:
            with making_room("the copy for --async-save", sum(sizes), "remove that flag"):
                self._snapshot = torch.empty(sum(sizes), dtype=torch.uint8, pin_memory=on_gpu)
        copies = list(self._snapshot.split(sizes))
        for copy, part in zip(copies, parts, strict=True):
            copy.copy_(part, non_blocking=True)
        if on_gpu:
            torch.cuda.current_stream().synchronize()
        return copies
