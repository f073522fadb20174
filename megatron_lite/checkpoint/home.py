"""The `--save` folder of the job that holds its lock, and the only ways that it changes.

A checkpoint appears by one rename and disappears by one, so a kill leaves only whole ones.
"""

import contextlib
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from megatron_lite.checkpoint.folder import NEXT_TRACKER, TRACKER, RunFolder
from megatron_lite.checkpoint.manifest import MANIFEST, Checkpoint
from megatron_lite.files import lock, publish, sync, write_durably, writing
from megatron_lite.messages import UserError, log

LOCK, UNFINISHED = ".lock", ".unfinished-"
LOCK_WAIT_SECONDS = 5  # the ranks of the job that this one replaces may still be dying


class Home:
    def __init__(self, folder: RunFolder, cleanup: contextlib.ExitStack) -> None:
        """Keeps other jobs out. The system frees the lock when its holder dies, on any node."""
        self._folder, self._path = folder, folder.path
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            folder.refuse_megatrons()
            self._lock = cleanup.enter_context(open(self._path / LOCK, "ab"))  # noqa: SIM115
            self._descriptor = os.open(self._path, os.O_RDONLY)
        except OSError as error:
            raise UserError(f"--save {self._path}: {error.strerror}; it must be writable") from None
        cleanup.callback(os.close, self._descriptor)
        busy = f"another job is saving to {self._path}; stop it, or give another --save"
        if not lock(self._lock, busy, LOCK_WAIT_SECONDS):
            log.warning("%s has no file locks, so start only one job on it", self._path)
        for leftover in list(self._path.glob(f"{UNFINISHED}*")):
            self._discard(leftover)

    def require_own(self) -> None:
        """The path must still lead to the lock that we hold, or with that deleted, its folder."""
        for path, held in (self._path / LOCK, self._lock.fileno()), (self._path, self._descriptor):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                if os.path.samestat(path.stat(), os.fstat(held)):
                    return
                break
        raise UserError(
            f"--save {self._path} is no longer this job's folder: it was moved, deleted or "
            "replaced, and nothing there was touched; give --save and --load its new place"
        )

    def new_unfinished(self) -> Path:
        self.require_own()
        path = self._unused(UNFINISHED)
        with writing(self._path):
            path.mkdir()
        return path

    def publish(self, unfinished: Path, iteration: int) -> None:
        final = self._folder.of(iteration)
        if final.exists():
            raise UserError(
                f"{final} appeared while this run was saving, and was left as it is; "
                "stop the other job, or give another --save"
            )
        with self._tracking(iteration):
            publish({unfinished: final})

    def rewind(self, iteration: int) -> None:
        """Make `iteration` the newest checkpoint. Later ones are moved aside, never deleted."""
        with self._tracking(iteration):
            self._set_aside(iteration)

    def clear(self) -> None:
        """Move all of them aside, for a run that begins again."""
        self.require_own()
        (self._path / TRACKER).unlink(missing_ok=True)
        self._set_aside(0)

    def prune(self, run: str, keep: int, is_spared: Callable[[int, Any], bool]) -> None:
        """Delete all but the newest `keep` that `run` wrote, and none that is read or added to."""
        self.require_own()
        for iteration in self._folder.iterations():
            folder = self._folder.of(iteration)
            if keep <= 0 and is_spared(iteration, {}):  # with no need for the flags that it had
                continue
            with contextlib.suppress(UserError, OSError):
                manifest = Checkpoint.read(folder).manifest
                keep -= manifest.run == run
                if keep >= 0 or manifest.run != run or is_spared(iteration, manifest.flags):
                    continue
                if folder.is_symlink() or set(os.listdir(folder)) - {MANIFEST, *manifest.files}:
                    continue
                with open(folder / MANIFEST, "r+b") as file:
                    lock(file, "a reader holds it")
                    self.require_own()
                    doomed = folder.rename(self._unused(UNFINISHED))
                self._discard(doomed)

    def _set_aside(self, iteration: int) -> None:
        aside = self._unused(time.strftime("set_aside_%Y%m%d_%H%M%S_"))
        if later := [self._folder.of(n) for n in self._folder.iterations() if n > iteration]:
            log.warning("the checkpoints after iteration %d are moved to %s", iteration, aside)
            aside.mkdir()
            for folder in later:
                folder.rename(aside / folder.name)

    def _discard(self, unfinished: Path) -> None:
        try:
            shutil.rmtree(unfinished)
        except OSError as error:
            log.warning("%s could not be deleted: %s", unfinished, error.strerror)

    def _unused(self, prefix: str) -> Path:
        return self._path / f"{prefix}{os.urandom(4).hex()}"

    @contextlib.contextmanager
    def _tracking(self, iteration: int) -> Iterator[None]:
        """The intent is written first, so a tracker that lags is not taken for a user's edit."""
        self.require_own()
        write_durably(self._path / NEXT_TRACKER, [b"%d" % iteration])
        yield
        sync(self._path)
        publish({self._path / NEXT_TRACKER: self._path / TRACKER})
