"""A run's folder: which checkpoints it holds, and the only ways in which a job changes it.

A checkpoint appears by one rename and disappears by one, so a kill leaves only complete ones.
Anyone may read the folder while a job is changing it.
"""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_lite.checkpoint.format import MANIFEST
from megatron_lite.checkpoint.reading import Checkpoint, Damaged, reading
from megatron_lite.files import decode, lock, publish, sync, write_durably, writing
from megatron_lite.limits import read_at_most
from megatron_lite.messages import UserError, log

TRACKER = "latest_checkpointed_iteration.txt"  # names the iteration to resume from, as in Megatron
NEXT_TRACKER = ".next_checkpointed_iteration"  # what a job is about to write into the tracker
LOCK = ".lock"
UNFINISHED = ".unfinished-"  # the prefix of a checkpoint that is being written or deleted
LOCK_WAIT_SECONDS = 5  # the ranks of the job that this one replaces may still be dying

_CHECKPOINT_NAME = re.compile(r"iter_[0-9]{7,}")

# Whether pruning must keep a checkpoint, given its iteration and its stored flags.
IsSpared = Callable[[int, Mapping[str, Any]], bool]


@dataclass(frozen=True)
class RunFolder:
    """A read-only view of the folder that a run saves to, with an `iter_N` for each checkpoint."""

    path: Path

    def of(self, iteration: int) -> Path:
        """The folder of one iteration's checkpoint, whether it exists or not."""
        return self.path / f"iter_{iteration:07d}"

    def iterations(self) -> list[int]:
        """The iterations of all the checkpoints in the folder, newest first."""
        with reading(self.path):
            if self.path.is_file():
                raise UserError(f"{self.path} is a file; give the folder that a run saved to")
            names = os.listdir(self.path) if self.path.exists() else []
        if MANIFEST in names and self.path.name.startswith("iter_"):
            step = self.path.name.removeprefix("iter_").lstrip("0")
            raise UserError(
                f"{self.path} is one checkpoint; give its parent folder, with --ckpt-step {step}"
            )
        checkpoints = filter(_CHECKPOINT_NAME.fullmatch, names)
        return sorted((int(name.removeprefix("iter_")) for name in checkpoints), reverse=True)

    def candidates(self, step: int | None = None) -> list[int]:
        """The iterations to resume from, best first: `step`, or the tracker's and all before it."""
        iterations = self.iterations()
        if step is not None and iterations:
            self._require_iteration(step, iterations, "--ckpt-step")
            return [step]

        # A running job may save between the two readings, so read both until they stay the same.
        tracked = self._tracked_iteration()
        while True:
            iterations_again = self.iterations()
            tracked_again = self._tracked_iteration()
            if iterations_again == iterations and tracked_again == tracked:
                break
            iterations = iterations_again
            tracked = tracked_again

        if tracked is None:
            return iterations
        if iterations and tracked > iterations[0]:
            log.warning("%s names %s, which is missing", self.path / TRACKER, self.of(tracked))
        else:
            self._require_iteration(tracked, iterations, str(self.path / TRACKER))
        return [iteration for iteration in iterations if iteration <= tracked]

    def readable(self, iterations: Iterable[int]) -> Iterator[Checkpoint]:
        """Yield those of these checkpoints whose manifests are intact. No other file is checked."""
        for iteration in iterations:
            with contextlib.suppress(Damaged):
                yield Checkpoint.read(self.of(iteration))

    def written_by_megatron(self) -> list[Path]:
        """Megatron-LM's checkpoints in the folder, newest first. The folder itself may be one."""
        folders = [self.path, *map(self.of, self.iterations()), self.path / "release"]
        return [folder for folder in folders if is_written_by_megatron(folder)]

    def refuse_megatron(self, option: str = "--save") -> None:
        """Refuse a folder that holds a Megatron-LM checkpoint. `option` is the folder's flag."""
        foreign = self.written_by_megatron()
        if foreign:
            raise UserError(
                f"{option} {self.path} holds {foreign[0].name}, which Megatron-LM wrote; to train "
                "from its weights, give --finetune, that folder as --load, and a new one as --save"
            )

    def refuse_hub_model(self) -> None:
        """Refuse a `--load` that holds a Hugging Face model, and name the flag that reads one."""
        if (self.path / "config.json").exists() and any(self.path.glob("*model*")):
            raise UserError(
                f"--load {self.path} is a Hugging Face model, which --init-from-hf reads"
            )

    def _require_iteration(self, iteration: int, present: list[int], asker: str) -> None:
        """Refuse an iteration that has no checkpoint. `asker` is the flag or file that named it."""
        if iteration in present:
            return
        if present:
            remedy = f"make it one of {', '.join(map(str, reversed(present)))}"
        else:
            remedy = "it holds none, so give another folder"
        raise UserError(
            f"{asker} asks for iteration {iteration}, but {self.path} has no such checkpoint; "
            f"{remedy}"
        )

    def _tracked_iteration(self) -> int | None:
        """The iteration that the tracker names, or that a killed job was about to write there."""
        with contextlib.suppress(Damaged):
            intended = _read_iteration(self.path / NEXT_TRACKER)
            if os.path.exists(self.of(intended)):
                return intended
        if not (self.path / TRACKER).exists():
            return None
        try:
            return _read_iteration(self.path / TRACKER)
        except Damaged as damage:
            if not self.iterations():
                raise UserError(f"{damage}, with no checkpoint; give another folder") from None
            log.warning("%s; going by the checkpoints themselves", damage)
            return None


class LockedFolder(RunFolder):
    """A run's folder under an exclusive lock, through which one job adds and deletes checkpoints.

    The lock lasts until `cleanup` closes. The system frees it if its holder dies.
    """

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
        busy = f"another job is saving to {path}; stop it, or give another --save"
        if not lock(self._lock_file, busy, LOCK_WAIT_SECONDS):
            log.warning("%s has no file locks, so start only one job on it", path)
        self.delete_unfinished()

    def require_own(self) -> None:
        """Stop the job if its folder was moved, deleted or replaced after it took the lock."""
        if not self._is_own():
            raise UserError(
                f"--save {self.path} is no longer this job's folder: it was moved, deleted or "
                "replaced, and nothing there was touched; give --save and --load its new place"
            )

    def remove_if_empty(self) -> None:
        """Delete the folder if it holds nothing but the lock."""
        with contextlib.suppress(OSError):
            if os.listdir(self.path) == [LOCK]:
                (self.path / LOCK).unlink()
                self.path.rmdir()

    def new_unfinished(self) -> Path:
        """Create a hidden folder to write a checkpoint into, for `publish` to rename."""
        self.require_own()
        path = self._unused_path(UNFINISHED)
        with writing(self.path):
            path.mkdir()
        return path

    def delete_unfinished(self) -> None:
        """Delete what interrupted saves and deletions have left behind."""
        self.require_own()
        for leftover in list(self.path.glob(f"{UNFINISHED}*")):
            _delete(leftover)

    def publish(self, unfinished: Path, iteration: int) -> None:
        """Rename a fully written checkpoint to `iter_N`, and point the tracker at it."""
        final = self.of(iteration)
        if final.exists():
            raise UserError(
                f"{final} appeared while this run was saving, and was left as it is; "
                "stop the other job, or give another --save"
            )
        with self._moving_tracker_to(iteration):
            publish({unfinished: final})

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

    def _delete_if_safe(self, checkpoint: Checkpoint) -> None:
        """Delete a checkpoint, unless it is a link or holds a file that is not ours.

        Raises a `UserError` while a reader has it locked.
        """
        folder = checkpoint.folder
        own_files = {MANIFEST, *checkpoint.manifest.files}
        if folder.is_symlink() or not own_files.issuperset(os.listdir(folder)):
            return
        with open(folder / MANIFEST, "r+b") as file:
            lock(file, "a reader holds it")
            self.require_own()
            hidden = folder.rename(self._unused_path(UNFINISHED))
        _delete(hidden)

    def _is_own(self) -> bool:
        """Whether the path still leads to our lock file or, if that was deleted, to our folder."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return _is_same_file(self.path / LOCK, self._lock_file.fileno())
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return _is_same_file(self.path, self._folder_descriptor)
        return False

    def _set_aside_after(self, iteration: int) -> None:
        """Move the checkpoints that follow `iteration` into a new `set_aside_*` folder."""
        later = [self.of(step) for step in self.iterations() if step > iteration]
        if not later:
            return
        aside = self._unused_path(time.strftime("set_aside_%Y%m%d_%H%M%S_"))
        log.warning("the checkpoints after iteration %d are moved to %s", iteration, aside)
        aside.mkdir()
        for folder in later:
            folder.rename(aside / folder.name)

    def _unused_path(self, prefix: str) -> Path:
        return self.path / f"{prefix}{os.urandom(4).hex()}"

    @contextlib.contextmanager
    def _moving_tracker_to(self, iteration: int) -> Iterator[None]:
        """Point the tracker at `iteration` once the renames in this context are on the disk.

        The intent is written first, so that a tracker that lags after a kill is not taken for a
        user's edit, which would ask for a rollback.
        """
        self.require_own()
        write_durably(self.path / NEXT_TRACKER, [b"%d" % iteration])
        yield
        sync(self.path)
        publish({self.path / NEXT_TRACKER: self.path / TRACKER})


def is_written_by_megatron(folder: Path) -> bool:
    """Whether a folder is one checkpoint in Megatron-LM's `torch_dist` or `torch` format."""
    if (folder / MANIFEST).exists():
        return False
    is_torch_dist = all((folder / name).exists() for name in (".metadata", "metadata.json"))
    return is_torch_dist or (folder / "common.pt").exists() or any(folder.glob("mp_rank_*"))


def _is_same_file(path: Path, descriptor: int) -> bool:
    return os.path.samestat(path.stat(), os.fstat(descriptor))


def _read_iteration(tracker: Path) -> int:
    """The number in a tracker file. Raises `Damaged` if the file is missing or holds none."""
    with reading(tracker):
        content = read_at_most(tracker)
    try:
        return int(decode(content))
    except ValueError:
        raise Damaged(f"{tracker} is damaged: it holds no iteration") from None


def _delete(unfinished: Path) -> None:
    """Delete a hidden folder. A failure costs only room on the disk, so it is no error."""
    try:
        shutil.rmtree(unfinished)
    except OSError as error:
        log.warning("%s could not be deleted: %s", unfinished, error.strerror)
