"""Saving: each rank writes its own shards, and rank 0 publishes once all are durable.

A thread does all of that, over a process group of its own. So a save that has begun is finished
even if training fails meanwhile, or a signal's handler raises.

A rank's frozen weights have a file of their own. Where the checkpoint before has the same file, the
new one gets a hard link to it, or in a store a copy that the store makes. So each folder stays
complete, whatever is deleted, moved or copied.
"""

import contextlib
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypedDict, TypeVar

import torch
from torch import Tensor

from megatron_lite.allocation import guarding_allocation
from megatron_lite.checkpoint.folder import RunFolder
from megatron_lite.checkpoint.format import Manifest, key_of
from megatron_lite.checkpoint.header import safetensors_header
from megatron_lite.checkpoint.leased import LEASE, LeasedFolder
from megatron_lite.checkpoint.locked import LockedFolder
from megatron_lite.checkpoint.owned import IsSpared, OwnedFolder
from megatron_lite.checkpoint.schema import StoredFile, StoredTensor
from megatron_lite.checkpoint.upload import Spooled
from megatron_lite.files import link_if_same, write_durably
from megatron_lite.messages import UserError, log
from megatron_lite.parallel.collectives import Group
from megatron_lite.parallel.pieces import Piece
from megatron_lite.storage import AnyPath, Url, for_each

T = TypeVar("T")

SAVED = "  successfully saved checkpoint from iteration %7d to %s"  # Megatron's words
SNAPSHOT_PART_BYTES = 2**28  # torch rounds each pinned allocation up to a power of two

Buffers = Iterable[Any]  # objects with the buffer protocol, which are written back to back
PiecesByState = Mapping[str, Sequence[Piece]]  # under "weight", and under each optimizer state
BytesOf = Callable[[list[Piece]], Buffers]  # gives the bytes of these pieces, in their order


@dataclass(frozen=True)
class _TensorFile:
    """The bytes of a safetensors file. A tensor in the body is fetched only when it is reached."""

    header: bytes
    body: Buffers

    def __iter__(self) -> Iterator[Any]:
        yield self.header
        for part in self.body:
            yield part.cpu().numpy() if isinstance(part, Tensor) else part


@dataclass(frozen=True)
class _PendingSave:
    """What one rank has to write for one checkpoint."""

    files: Mapping[str, Buffers | Spooled]
    likely_unchanged: list[str]  # those of them that the last save may have too
    tensors: dict[str, StoredTensor]  # with only this rank's shards
    manifest: Manifest


class _RankReport(TypedDict):
    """What a rank tells rank 0 after it has written its files."""

    failure: str | None
    files: dict[str, StoredFile]
    tensors: dict[str, StoredTensor]


def own_folder(path: AnyPath, cleanup: contextlib.ExitStack) -> OwnedFolder:
    """Take a run's folder for this job until `cleanup` closes, and keep any other job out."""
    if isinstance(path, Url):
        return LeasedFolder(path, cleanup)
    return LockedFolder(path, cleanup)


class Saver:
    """One rank's writer of checkpoints, which saves either blocking or in the background.

    All the ranks of `writers` save together. Only rank 0 has a `home`, which is the run's folder
    `path` as this job owns it, and so only rank 0 publishes and prunes.

    To a store, the upload is always in the background, so `writers` must be a group of its own.
    """

    def __init__(
        self, path: AnyPath, home: OwnedFolder | None, writers: Group, is_async: bool
    ) -> None:
        self.published: int | None = None  # the newest iteration that is safe in the folder
        self._path = path
        self._home = home
        self._writers = writers
        self._is_async = is_async
        self._is_in_store = isinstance(path, Url)
        # In a store, a job that has lost its lease may still be uploading to the same folder.
        tag = f".{os.urandom(4).hex()}" if self._is_in_store else ""
        self._file_name = f"rank_{writers.index:05d}{tag}.safetensors"
        self._frozen_file_name = f"frozen_{writers.index:05d}{tag}.safetensors"
        self._last_written: dict[str, StoredFile] = {}
        self._thread = futures.ThreadPoolExecutor(1, "checkpoint")
        self._saving: futures.Future[None] | None = None
        # Host memory for background saves, by the file's name. It is allocated once.
        self._snapshots: dict[str, list[Tensor]] = {}

    def require_shared_folder(self) -> None:
        """Refuse a folder in which some rank does not see what rank 0 writes."""
        if isinstance(self._path, Url):
            probe: AnyPath = self._path / LEASE
            self._writers.all_gather_object(None)  # by now, rank 0 has taken the lease
        else:
            probe = self._new_unfinished(0)
        sees_probe = self._writers.all_gather_object(probe.is_dir())
        if not all(sees_probe):
            raise UserError(
                f"rank {sees_probe.index(False)} does not see what rank 0 wrote in {self._path}; "
                "give --save a folder or a store that all nodes share, or --no-save in its place"
            )
        if self._home and isinstance(probe, Path):
            probe.rmdir()

    def save(
        self,
        manifest: Manifest,
        pieces: PiecesByState,
        rules: Mapping[str, str | None],
        tokenizer_files: Mapping[str, bytes],
        frozen: Collection[str] = (),
    ) -> None:
        """Save a checkpoint of a run, after waiting for the one before it.

        `pieces` holds this rank's shards, and `rules` the name of each parameter's update rule.
        `frozen` names the weights that no step changes. A background save returns once the shards
        are copied to the host.
        """
        changing = {
            state: [piece for piece in pieces[state] if piece.name not in frozen]
            for state in pieces
        }
        by_file = {self._file_name: changing}
        constant = [piece for piece in pieces["weight"] if piece.name in frozen]
        if constant:
            by_file[self._frozen_file_name] = {"weight": constant}
        pending = self._prepare(manifest, by_file, rules, tokenizer_files, self._host_bytes)
        if self._is_in_store and not self._is_async:  # the pieces are about to change
            spooled = {name: _spool(content) for name, content in pending.files.items()}
            pending = replace(pending, files=spooled)
        self._saving = self._thread.submit(self._write, pending)
        if not self._is_async and not self._is_in_store:
            self.finish()

    def save_streamed(
        self,
        manifest: Manifest,
        pieces: PiecesByState,
        rules: Mapping[str, str | None],
        tokenizer_files: Mapping[str, bytes],
        bytes_of: BytesOf,
    ) -> None:
        """Save a checkpoint of meta tensors, whose values `bytes_of` computes as they are written.

        This is for tools. It writes on the calling thread, so that Ctrl-C need not wait.
        """
        by_file = {self._file_name: pieces}
        pending = self._prepare(manifest, by_file, rules, tokenizer_files, lambda _, x: bytes_of(x))
        self._write(pending)

    def prune(self, newest: int, run: str, keep: float, is_spared: IsSpared) -> None:
        """Delete old checkpoints in the background, but only if the save of `newest` succeeds."""

        def delete() -> None:
            if self._home and self.published == newest:
                self._home.prune(run, keep, is_spared)

        self._thread.submit(delete)

    def poll(self) -> None:
        """Raise if a background save has failed, or if the folder is no longer this job's."""
        if self._home:
            self._home.poll()
        if self._saving and self._saving.done():
            self.finish()

    def finish(self) -> None:
        """Wait for the save that is under way, and raise its failure."""
        if self._saving:
            self._saving.result()

    def wait(self) -> None:
        """Wait until nothing is being written or deleted, without raising any failure."""
        self._thread.submit(lambda: None).result()

    def _prepare(
        self,
        manifest: Manifest,
        by_file: Mapping[str, PiecesByState],
        rules: Mapping[str, str | None],
        tokenizer_files: Mapping[str, bytes],
        bytes_of_file: Callable[[str, list[Piece]], Buffers],
    ) -> _PendingSave:
        """Lay out this rank's files."""
        self.finish()  # the previous save may still be reading the snapshot
        files: dict[str, Buffers] = {}
        tensors: dict[str, StoredTensor] = {}
        for name, pieces in by_file.items():
            shards = _in_file_order(pieces)
            header = safetensors_header({key: piece.tensor for key, piece in shards.items()})
            files[name] = _TensorFile(header, bytes_of_file(name, list(shards.values())))
            tensors |= _describe_tensors(pieces, rules, name)
        if self._home:
            files |= {name: [file] for name, file in tokenizer_files.items()}

        # A run with no frozen weights shares nothing, so that damage stays within one checkpoint.
        # One that has them also shares its tokenizer's files, which can outweigh an adapter.
        likely_unchanged = []
        if self._frozen_file_name in files and self.published is not None:
            likely_unchanged = [name for name in files if name != self._file_name]
        return _PendingSave(files, likely_unchanged, tensors, manifest)

    def _write(self, pending: _PendingSave) -> None:
        """Write this rank's files and have rank 0 publish. All ranks raise any rank's failure."""
        iteration = pending.manifest.progress["iteration"]
        folder = self._new_unfinished(iteration)
        reports = self._writers.gather_object(self._write_files(folder, pending))

        def publish(home: OwnedFolder) -> None:
            try:
                home.require_own()
                manifest = _merge_reports(pending.manifest, reports)
                home.publish(folder.name, iteration, manifest.to_bytes())
            except UserError:
                with contextlib.suppress(UserError, OSError):
                    home.delete_unfinished()  # a full disk gets its room back
                raise
            self.published = iteration
            log.info(SAVED, iteration, self._path)

        self._on_rank_0(publish)
        self.published = iteration

    def _write_files(self, folder: AnyPath, pending: _PendingSave) -> _RankReport:
        """Make this rank's files durable. A failure is reported, as the other ranks must hear."""
        last = RunFolder(self._path).of(self.published or 0)
        names = {folder / name: name for name in pending.files}

        def write(path: AnyPath) -> StoredFile:
            name = names[path]
            earlier = last / name if name in pending.likely_unchanged else None
            return self._write_file(path, pending.files[name], earlier)

        report = _RankReport(failure=None, files={}, tensors=pending.tensors)
        try:
            entries = for_each(write, list(names))
            report["files"] = dict(zip(pending.files, entries, strict=True))
        except UserError as error:
            report["failure"] = str(error)
        self._last_written = report["files"]
        return report

    def _write_file(
        self, path: AnyPath, content: Buffers | Spooled, earlier: AnyPath | None
    ) -> StoredFile:
        """Write one file. If `earlier` has the same bytes, the two share them."""
        if isinstance(path, Url):
            twin = None
            if isinstance(earlier, Url) and path.name in self._last_written:
                twin = (earlier, self._last_written[path.name])
            return _spool(content).upload(path, twin)
        assert not isinstance(content, Spooled)
        written = None
        if isinstance(earlier, Path):
            written = link_if_same(path, earlier, content)
        if written is None:
            written = write_durably(path, content)
        return StoredFile(bytes=written["bytes"], crc32=written["crc32"])

    def _new_unfinished(self, iteration: int) -> AnyPath:
        """Have rank 0 begin a checkpoint, and return on every rank the folder to write it into."""
        name = self._on_rank_0(lambda home: home.new_unfinished(iteration))
        if not self._is_in_store:
            list(self._path.iterdir())  # a network filesystem may remember the folder as missing
        return self._path / name

    def _on_rank_0(self, change: Callable[[OwnedFolder], T]) -> T:
        """Have rank 0 change the folder. Every rank gets its result, or raises its failure."""
        outcome: dict[str, Any] = {}
        if self._home:
            try:
                outcome["result"] = change(self._home)
            except UserError as error:
                outcome["failure"] = str(error)
        # No rank exits, and has the others killed, before this point.
        outcome = self._writers.all_gather_object(outcome)[0]
        if "failure" in outcome:
            raise UserError(outcome["failure"])
        return outcome["result"]

    def _host_bytes(self, file_name: str, pieces: list[Piece]) -> Buffers:
        """A file's pieces as byte tensors. A background save gets a copy, as training goes on."""
        parts = [piece.tensor.reshape(-1).view(torch.uint8) for piece in pieces]
        if not self._is_async or not parts:
            return parts
        on_gpu = parts[0].is_cuda
        if file_name not in self._snapshots:
            self._snapshots[file_name] = _allocate_snapshot(sum(map(len, parts)), on_gpu)
        snapshot = self._snapshots[file_name]
        _copy_back_to_back(snapshot, parts)
        if on_gpu:
            torch.cuda.current_stream().synchronize()
        return snapshot


def _spool(content: Buffers | Spooled) -> Spooled:
    return content if isinstance(content, Spooled) else Spooled(content)


def _in_file_order(pieces: PiecesByState) -> dict[str, Piece]:
    """A rank's shards by their safetensors keys, widest dtype first, so that each is aligned."""
    by_key = {}
    for state, state_pieces in pieces.items():
        for piece in state_pieces:
            by_key[key_of(state, piece.name, piece.box.start)] = piece
    keys = sorted(by_key, key=lambda key: -by_key[key].tensor.itemsize)
    return {key: by_key[key] for key in keys}


def _describe_tensors(
    pieces: PiecesByState, rules: Mapping[str, str | None], file_name: str
) -> dict[str, StoredTensor]:
    """The manifest's entry for each tensor that this rank has shards of, with only those shards."""
    names_by_state = {state: {piece.name for piece in pieces[state]} for state in pieces}
    tensors: dict[str, StoredTensor] = {}
    for piece in pieces["weight"]:
        if piece.name not in tensors:
            tensors[piece.name] = StoredTensor(
                shape=list(piece.global_shape),
                rule=rules.get(piece.name),
                states=[state for state, names in names_by_state.items() if piece.name in names],
                boxes=[],
            )
        box = (file_name, list(piece.box.start), list(piece.box.shape))
        tensors[piece.name]["boxes"].append(box)
    return tensors


def _merge_reports(manifest: Manifest, reports: list[_RankReport]) -> Manifest:
    """Complete a manifest with every rank's files and shards, or raise a rank's failure."""
    tensors: dict[str, StoredTensor] = {}
    files: dict[str, StoredFile] = {}
    for report in reports:
        if report["failure"]:
            raise UserError(report["failure"])
        files |= report["files"]
        for name, tensor in report["tensors"].items():
            if name in tensors:
                tensors[name]["boxes"] += tensor["boxes"]
            else:
                tensors[name] = tensor
    return replace(manifest, tensors=tensors, files=files)


def _allocate_snapshot(total_bytes: int, is_pinned: bool) -> list[Tensor]:
    """Allocate buffers on the host that hold `total_bytes` between them."""
    starts = range(0, total_bytes, SNAPSHOT_PART_BYTES)
    sizes = [min(SNAPSHOT_PART_BYTES, total_bytes - start) for start in starts]
    with guarding_allocation("the copy for --async-save", total_bytes, "remove that flag"):
        return [torch.empty(size, dtype=torch.uint8, pin_memory=is_pinned) for size in sizes]


def _copy_back_to_back(buffers: list[Tensor], sources: list[Tensor]) -> None:
    """Start copying byte tensors into the snapshot's buffers. A source may span several buffers."""
    position = 0
    for source in sources:
        while len(source):
            number, offset = divmod(position, SNAPSHOT_PART_BYTES)
            target = buffers[number][offset : offset + len(source)]
            target.copy_(source[: len(target)], non_blocking=True)
            position += len(target)
            source = source[len(target) :]
