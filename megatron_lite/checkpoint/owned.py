"""The only ways in which a job changes a run's folder: it publishes, sets aside and prunes.

A kill at any moment leaves only complete checkpoints. `locked.py` achieves that on a disk, and
`leased.py` in a store.
"""

import contextlib
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from megatron_lite.checkpoint.folder import TRACKER, RunFolder
from megatron_lite.checkpoint.reading import Checkpoint
from megatron_lite.messages import UserError, log
from megatron_lite.storage import AnyPath
from megatron_lite.storage.mirror import IsWanted

# Whether pruning must keep a checkpoint, given its iteration and its stored flags.
IsSpared = Callable[[int, Mapping[str, Any]], bool]


class OwnedFolder(RunFolder, ABC):
    """A run's folder that one job holds, and so may add checkpoints to and delete them from."""

    @abstractmethod
    def require_own(self) -> None:
        """Stop the job if the folder is no longer its own."""

    @abstractmethod
    def poll(self) -> None:
        """Do as `require_own` does, but only as far as is cheap enough for every step."""

    @abstractmethod
    def new_unfinished(self, iteration: int) -> str:
        """Begin a checkpoint that no reader sees yet. Returns the subfolder to write it into."""

    @abstractmethod
    def publish(self, unfinished: str, iteration: int, manifest: bytes) -> None:
        """Complete a checkpoint whose other files are written, and point the tracker at it."""

    @abstractmethod
    def delete_unfinished(self) -> None:
        """Delete what interrupted saves and deletions have left behind."""

    @abstractmethod
    def folder_for_logs(self, is_log: IsWanted) -> Path:
        """A local folder for files that grow. They reach this one before each checkpoint."""

    def close(self) -> None:
        """Let go of the folder, if the end of the process would not do so."""

    def remove_if_empty(self) -> None:
        """Delete the folder, if this job has made it and has put nothing into it."""

    def rewind(self, iteration: int) -> None:
        """Make `iteration` the newest checkpoint. Later ones are moved aside, never deleted."""
        with self._moving_tracker_to(iteration):
            self._set_aside_after(iteration)

    def clear(self) -> None:
        """Move all checkpoints aside, for a run that begins again."""
        self.require_own()
        (self.path / TRACKER).unlink(missing_ok=True)
        self._set_aside_after(0)

    def prune(self, run: str, keep: float, is_spared: IsSpared) -> None:
        """Delete the checkpoints of the run with the id `run`, but for the newest `keep`.

        A temporary checkpoint goes as soon as a newer one is kept. One that `is_spared` stays, and
        so does one that cannot be deleted safely.
        """
        self.require_own()
        kept = 0
        for iteration in self.iterations():
            if kept >= keep and is_spared(iteration, {}):  # so milestones' manifests are not read
                continue
            with contextlib.suppress(UserError, OSError):
                checkpoint = Checkpoint.read(self.of(iteration))
                manifest = checkpoint.manifest
                if manifest.run != run:
                    continue
                is_superseded = kept > 0 and manifest.is_temporary
                if kept < keep and not is_superseded:
                    kept += 1
                elif not is_spared(iteration, manifest.flags):
                    self._delete_if_safe(checkpoint)

    def _set_aside_after(self, iteration: int) -> None:
        """Move the checkpoints that follow `iteration` into a new `set_aside_*` folder."""
        later = [self.of(step).name for step in self.iterations() if step > iteration]
        if not later:
            return
        aside = unused_name(time.strftime("set_aside_%Y%m%d_%H%M%S_"))
        message = "the checkpoints after iteration %d are moved to %s"
        log.warning(message, iteration, self.path / aside)
        for name in later:
            self._move_into(aside, name)

    @abstractmethod
    def _move_into(self, subfolder: str, name: str) -> None:
        """Move the checkpoint `name` into a subfolder, which may not exist yet."""

    @abstractmethod
    def _delete_if_safe(self, checkpoint: Checkpoint) -> None:
        """Delete a checkpoint, unless it is being read or holds a file that is not ours."""

    @abstractmethod
    def _moving_tracker_to(self, iteration: int) -> contextlib.AbstractContextManager[None]:
        """Point the tracker at `iteration` once the changes in this context are durable.

        The intent is written first, so that a tracker that lags after a kill is not taken for a
        user's edit, which would ask for a rollback.
        """


def unused_name(prefix: str) -> str:
    return prefix + os.urandom(4).hex()


def busy_message(folder: AnyPath) -> str:
    return f"another job is saving to {folder}; stop it, or give another --save"


def appeared_meanwhile(checkpoint: AnyPath) -> UserError:
    """The error for a checkpoint that another job has put where this one was about to save."""
    return UserError(
        f"{checkpoint} appeared while this run was saving, and was left as it is; "
        "stop the other job, or give another --save"
    )
