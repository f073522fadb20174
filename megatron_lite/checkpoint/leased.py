"""A run's folder in a store, which has no rename and no lock. It has the same files as on a disk.

A checkpoint is written in its final place, and exists from the moment that its manifest does. The
manifest comes last, by a conditional write, and goes first. While it is absent, a marker beside
the folder tells readers to pass the folder by, and tells the next job that it is ours to delete.

A store cannot refuse a job whose lease has passed on, so each change checks the lease itself. Only
a request that is already on its way can still arrive.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from megatron_lite.checkpoint.folder import CHECKPOINT_NAME, NEXT_TRACKER, TRACKER, UNCOMMITTED
from megatron_lite.checkpoint.format import MANIFEST
from megatron_lite.checkpoint.holds import is_being_read
from megatron_lite.checkpoint.owned import OwnedFolder, appeared_meanwhile, busy_message
from megatron_lite.checkpoint.reading import Checkpoint
from megatron_lite.messages import UserError
from megatron_lite.storage import Url
from megatron_lite.storage.lease import Lease
from megatron_lite.storage.mirror import IsWanted, Mirror
from megatron_lite.storage.store import best_effort, checking, concurrently

LEASE = ".lease"

# What a job that has lost its lease may still have uploaded into its successor's checkpoint.
_STRAY_FILE = re.compile(r"(rank|frozen)_\d+\.[0-9a-f]+\.safetensors")


class LeasedFolder(OwnedFolder):
    """A run's folder under a lease, which lasts until `cleanup` closes or this job falls silent."""

    path: Url

    def __init__(self, path: Url, cleanup: contextlib.ExitStack) -> None:
        super().__init__(path)
        self.refuse_megatron()
        self._logs: Mirror | None = None
        self._is_closed = False
        # An earlier job's ranks may still upload to these, so their markers stay until `close`.
        self._abandoned: set[str] = set()
        self._lease = Lease(path / LEASE, busy_message(path))
        cleanup.callback(self.close)
        self._abandoned.update(self._delete_uncommitted())

    def require_own(self) -> None:
        self._lease.is_held()
        self.poll()

    def poll(self) -> None:
        if self._lease.is_lost:
            raise UserError(
                f"--save {self.path} is no longer this job's folder: it was deleted, or another "
                "job took it over while this one was out of touch; leave that job to go on, or "
                "give another --save"
            )

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        if self._logs:
            self._logs.close()
        if self._abandoned:
            with best_effort(), self._changing():
                for name in list(self._abandoned):
                    self._delete_if_uncommitted(name)
                    self._marker_of(name).unlink()
        self._lease.release()

    def folder_for_logs(self, is_log: IsWanted) -> Path:
        if not self._logs:
            self._logs = Mirror(self.path, is_log, self.require_own, has_subfolders=False)
        return self._logs.folder

    def new_unfinished(self, iteration: int) -> str:
        self.require_own()
        name = self.of(iteration).name
        if (self.path / name / MANIFEST).exists():
            raise appeared_meanwhile(self.path / name)
        self._abandoned.discard(name)
        self._marker_of(name).write_bytes(b"")
        return name

    def publish(self, unfinished: str, iteration: int, manifest: bytes) -> None:
        if self._logs:
            with contextlib.suppress(UserError, OSError):  # a log is not worth a checkpoint
                self._logs.push()
        with self._moving_tracker_to(iteration):
            # A request to begin an upload leaves one behind if it is repeated.
            (self.path / unfinished).abort_uploads()
            if not (self.path / unfinished / MANIFEST).create(manifest):
                raise appeared_meanwhile(self.path / unfinished)
        with best_effort():
            self._marker_of(unfinished).unlink()

    def delete_unfinished(self) -> None:
        for name in self._delete_uncommitted():
            if name not in self._abandoned:
                with self._changing():
                    self._marker_of(name).unlink()

    def _delete_uncommitted(self) -> list[str]:
        """Delete each marked checkpoint that has no manifest, but not its marker. Returns them."""
        deleted = []
        with self._changing():
            for marker in self.path.entries():
                name = marker.removeprefix(UNCOMMITTED)
                if name == marker or not CHECKPOINT_NAME.fullmatch(name):
                    continue
                if self._delete_if_uncommitted(name):
                    deleted.append(name)
                else:
                    self._marker_of(name).unlink()
        return deleted

    def _delete_if_uncommitted(self, name: str) -> bool:
        """Delete a marked checkpoint's files, and return True, unless it has its manifest."""
        if (self.path / name / MANIFEST).exists():
            return False
        (self.path / name).delete_tree()
        return True

    def _move_into(self, subfolder: str, name: str) -> None:
        source = self.path / name
        target = self.path / subfolder / name
        files = list(source.files_below())
        others = [file for file in files if file != MANIFEST]
        concurrently(lambda file: (source / file).copy_to(target / file), others)
        if MANIFEST in files:
            (source / MANIFEST).copy_to(target / MANIFEST)
        self._delete(name)

    def _delete_if_safe(self, checkpoint: Checkpoint) -> None:
        folder = self.path / checkpoint.folder.name
        others = folder.entries().keys() - {MANIFEST, *checkpoint.manifest.files}
        now = self._lease.file.entry().seconds  # by the store's clock, as of the last renewal
        if all(map(_STRAY_FILE.fullmatch, others)) and not is_being_read(folder, now):
            self._delete(folder.name)

    def _delete(self, name: str) -> None:
        """Delete a checkpoint, so that a kill leaves either all of it or a marked remainder."""
        with self._changing():
            self._marker_of(name).write_bytes(b"")
            (self.path / name / MANIFEST).unlink()
            (self.path / name).delete_tree()
            self._marker_of(name).unlink()

    @contextlib.contextmanager
    def _moving_tracker_to(self, iteration: int) -> Iterator[None]:
        with self._changing():
            (self.path / NEXT_TRACKER).write_bytes(b"%d" % iteration)
            yield
            (self.path / TRACKER).write_bytes(b"%d" % iteration)
            (self.path / NEXT_TRACKER).unlink()

    def _changing(self) -> contextlib.AbstractContextManager[None]:
        """A context for requests that must not be sent once another job has the folder.

        That can happen between two of them, or while one is repeated through an outage.
        """
        self.require_own()
        return checking(self._require_own_if_stale)

    def _require_own_if_stale(self) -> None:
        if self._lease.is_lost or not self._lease.is_fresh:
            self.require_own()

    def _marker_of(self, name: str) -> Url:
        return self.path / f"{UNCOMMITTED}{name}"
