"""A run's folder on a disk. A checkpoint appears there by one rename, and disappears by one."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from megatron_lite.checkpoint.folder import NEXT_TRACKER, TRACKER, UNCOMMITTED
from megatron_lite.checkpoint.format import MANIFEST
from megatron_lite.checkpoint.owned import (
    OwnedFolder,
    appeared_meanwhile,
    busy_message,
    unused_name,
)
from megatron_lite.checkpoint.reading import Checkpoint
from megatron_lite.files import lock, publish, sync, write_durably, writing
from megatron_lite.messages import UserError, log
from megatron_lite.storage.mirror import IsWanted

LOCK = ".lock"
UNFINISHED = ".unfinished-"  # the prefix of a checkpoint that is being written or deleted
LOCK_WAIT_SECONDS = 5  # the ranks of the job that this one replaces may still be dying


class LockedFolder(OwnedFolder):
    """A run's folder under an exclusive lock, through which one job adds and deletes checkpoints.

    The lock lasts until `cleanup` closes. The system frees it if its holder dies.
    """

    path: Path

    def __init__(self, path: Path, cleanup: contextlib.ExitStack) -> None:
        super().__init__(path)
        try:
            path.mkdir(parents=True, exist_ok=True)
            self.refuse_megatron()
            self._lock_file = cleanup.enter_context(open(path / LOCK, "ab"))  # noqa: SIM115
            self._folder_descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise UserError(f"--save {path}: {error.strerror}; it must be writable") from None
        cleanup.callback(os.close, self._folder_descriptor)
        if not lock(self._lock_file, busy_message(path), LOCK_WAIT_SECONDS):
            log.warning("%s has no file locks, so start only one job on it", path)
        self.delete_unfinished()

    def require_own(self) -> None:
        """Stop the job if its folder was moved, deleted or replaced after it took the lock."""
        if not self._is_own():
            raise UserError(
                f"--save {self.path} is no longer this job's folder: it was moved, deleted or "
                "replaced, and nothing there was touched; give --save and --load its new place"
            )

    def poll(self) -> None:
        with contextlib.suppress(OSError):  # a filesystem's hiccup; a save would ask again
            self.require_own()

    def folder_for_logs(self, is_log: IsWanted) -> Path:
        return self.path

    def remove_if_empty(self) -> None:
        """Delete the folder if it holds nothing but the lock."""
        with contextlib.suppress(OSError):
            if os.listdir(self.path) == [LOCK]:
                (self.path / LOCK).unlink()
                self.path.rmdir()

    def new_unfinished(self, iteration: int) -> str:
        self.require_own()
        name = unused_name(UNFINISHED)
        with writing(self.path):
            (self.path / name).mkdir()
        return name

    def delete_unfinished(self) -> None:
        self.require_own()
        for leftover in list(self.path.glob(f"{UNFINISHED}*")):
            _delete(leftover)
        # A folder that was copied from a store may have that kind of leftover.
        for marker in list(self.path.glob(f"{UNCOMMITTED}iter_*")):
            marked = self.path / marker.name.removeprefix(UNCOMMITTED)
            if marked.is_dir() and not (marked / MANIFEST).exists():
                _delete(marked)
            marker.unlink()

    def publish(self, unfinished: str, iteration: int, manifest: bytes) -> None:
        final = self.path / self.of(iteration).name
        with writing(self.path):
            write_durably(self.path / unfinished / MANIFEST, [manifest])
            if final.exists():
                raise appeared_meanwhile(final)
            with self._moving_tracker_to(iteration):
                publish({self.path / unfinished: final})

    def _move_into(self, subfolder: str, name: str) -> None:
        (self.path / subfolder).mkdir(exist_ok=True)
        (self.path / name).rename(self.path / subfolder / name)

    def _delete_if_safe(self, checkpoint: Checkpoint) -> None:
        """Delete a checkpoint, unless it is a link or holds a file that is not ours.

        Raises a `UserError` while a reader has it locked.
        """
        folder = self.path / checkpoint.folder.name
        own_files = {MANIFEST, *checkpoint.manifest.files}
        if folder.is_symlink() or not own_files.issuperset(os.listdir(folder)):
            return
        with open(folder / MANIFEST, "r+b") as file:
            lock(file, "a reader holds it")
            self.require_own()
            hidden = folder.rename(self.path / unused_name(UNFINISHED))
        _delete(hidden)

    def _is_own(self) -> bool:
        """Whether the path still leads to our lock file or, if that was deleted, to our folder."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return _is_same_file(self.path / LOCK, self._lock_file.fileno())
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return _is_same_file(self.path, self._folder_descriptor)
        return False

    @contextlib.contextmanager
    def _moving_tracker_to(self, iteration: int) -> Iterator[None]:
        self.require_own()
        write_durably(self.path / NEXT_TRACKER, [b"%d" % iteration])
        yield
        sync(self.path)
        publish({self.path / NEXT_TRACKER: self.path / TRACKER})


def _is_same_file(path: Path, descriptor: int) -> bool:
    return os.path.samestat(path.stat(), os.fstat(descriptor))


def _delete(unfinished: Path) -> None:
    """Delete a hidden folder. A failure costs only room on the disk, so it is no error."""
    try:
        shutil.rmtree(unfinished)
    except OSError as error:
        log.warning("%s could not be deleted: %s", unfinished, error.strerror)
