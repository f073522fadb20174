"""Saving: each rank writes its own pieces, and the first publishes once all are on the disk.

A background thread writes and deletes. The main thread agrees with the other ranks and publishes.
"""

import shutil
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_lite.checkpoint.folder import RunFolder
from megatron_lite.checkpoint.header import safetensors_header
from megatron_lite.checkpoint.manifest import MANIFEST, Manifest, key_of
from megatron_lite.files import write_durably
from megatron_lite.flags.checkpoint import CheckpointConfig
from megatron_lite.layout.shards import Box
from megatron_lite.messages import UserError, log
from megatron_lite.parallel.comm import Group
from megatron_lite.state.parameters import Piece


@dataclass(frozen=True)
class _Pending:
    unfinished: Path
    manifest: Manifest
    boxes: list[tuple[str, dict[str, Any], Box]]  # each with its tensor's name and entry
    writing: Future[dict[str, Any]]  # gives the manifest's entry for each file


class Saver:
    def __init__(self, folder: RunFolder, config: CheckpointConfig, host: Group) -> None:
        self._folder, self._config, self._host = folder, config, host
        self._file_name = f"rank_{host.index:05d}.safetensors"
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._pending: _Pending | None = None
        self._snapshot: Tensor | None = None
        probe = self._new_unfinished()
        if blind := [n for n, sees in enumerate(host.share(probe.is_dir())) if not sees]:
            raise UserError(
                f"rank {blind[0]} does not see what rank 0 wrote in --save {folder.path}; give a "
                "folder that all nodes share"
            )
        if host.index == 0:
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
        unfinished = self._new_unfinished()
        tensors = {key_of(s, p.name, p.box.start): p.tensor for s in pieces for p in pieces[s]}
        tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].itemsize))  # so aligned
        header = safetensors_header(tensors)
        parts = [tensor.reshape(-1).view(torch.uint8) for tensor in tensors.values()]
        if self._config.async_save and parts:
            parts = self._copy_to_host(parts)
        files: dict[str, Any] = {self._file_name: chain([header], (p.cpu().numpy() for p in parts))}
        if self._host.index == 0:
            files |= {name: [content] for name, content in extra_files.items()}
        writing = self._writer.submit(
            lambda: {name: write_durably(unfinished / name, files[name]) for name in files}
        )
        names, boxes = {state: {piece.name for piece in pieces[state]} for state in pieces}, []
        for piece in pieces["weight"]:
            states = [state for state in pieces if piece.name in names[state]]
            entry = {"shape": piece.global_shape, "rule": rules.get(piece.name), "states": states}
            boxes.append((piece.name, entry, piece.box))
        self._pending = _Pending(unfinished, manifest, boxes, writing)
        if not self._config.async_save:
            self.finish()

    def poll(self) -> None:
        """Publish a background save if every rank has written its part. All ranks call this."""
        if self._pending and not self._host.count(not self._pending.writing.done())[0]:
            self.finish()

    def finish(self) -> None:
        pending, self._pending = self._pending, None
        if pending is None:
            return
        error = pending.writing.exception()
        failures = list(filter(None, self._host.share(error and str(error))))
        try:
            if failures:
                raise UserError(failures[0])
            parts = self._host.collect((self._file_name, pending.writing.result(), pending.boxes))
            if self._host.index == 0:
                self._publish(pending, parts)
        finally:
            if self._host.index == 0 or failures:  # a full disk gets its room back
                shutil.rmtree(pending.unfinished, ignore_errors=True)
        self._host.share(None)  # no rank exits, and has the others killed, before this point

    def close(self) -> None:
        self.finish()
        self._writer.shutdown()

    def _publish(self, pending: _Pending, parts: list[Any]) -> None:
        tensors: dict[str, Any] = {}
        files = {name: entry for _, written, _ in parts for name, entry in written.items()}
        for file_name, _, boxes in parts:
            for name, entry, box in boxes:
                entry = tensors.setdefault(name, entry | {"boxes": []})
                entry["boxes"].append((file_name, box.start, box.shape))
        manifest = replace(pending.manifest, tensors=tensors, files=files)
        write_durably(pending.unfinished / MANIFEST, [manifest.to_bytes()])
        iteration, config = manifest.progress["iteration"], self._config
        self._folder.publish(pending.unfinished, iteration)
        log.info("  successfully saved checkpoint from iteration %7d to %s", iteration, config.save)
        if config.keep_last_checkpoints or config.save_retain_interval:
            keep = config.keep_last_checkpoints or 1
            self._writer.submit(self._folder.prune, keep, config.save_retain_interval)

    def _new_unfinished(self) -> Path:
        name = self._folder.new_unfinished().name if self._host.index == 0 else None
        name = self._host.share(name)[0]
        list(self._folder.path.iterdir())  # a network filesystem may remember it as missing
        return self._folder.path / name

    def _copy_to_host(self, parts: list[Tensor]) -> list[Tensor]:
        sizes, on_gpu = [part.numel() for part in parts], parts[0].is_cuda
        if self._snapshot is None:
            self._snapshot = torch.empty(sum(sizes), dtype=torch.uint8, pin_memory=on_gpu)
        copies = list(self._snapshot.split(sizes))
        for copy, part in zip(copies, parts, strict=True):
            copy.copy_(part, non_blocking=True)
        if on_gpu:
            torch.cuda.current_stream().synchronize()
        return copies
