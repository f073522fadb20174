"""A run's folder: which checkpoints it holds, and the only ways that a job changes it.

A checkpoint appears by one rename and disappears by one, so a kill leaves only whole ones. Anyone
may read the folder while a job is changing it.
"""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_lite.checkpoint.manifest import MANIFEST, Checkpoint, Damaged, reading
from megatron_lite.files import decode, lock, publish, sync, write_durably, writing
from megatron_lite.limits import read_at_most
from megatron_lite.messages import UserError, log

TRACKER = "latest_checkpointed_iteration.txt"
NEXT_TRACKER = ".next_checkpointed_iteration"
LOCK, UNFINISHED = ".lock", ".unfinished-"
LOCK_WAIT_SECONDS = 5  # the ranks of the job that this one replaces may still be dying


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def of(self, iteration: int) -> Path:
        return self.path / f"iter_{iteration:07d}"

    def iterations(self) -> list[int]:
        """Newest first."""
        with reading(self.path):
            if self.path.is_file():
                raise UserError(f"{self.path} is a file; give the folder that a run saved to")
            names = os.listdir(self.path) if self.path.exists() else []
        if MANIFEST in names and self.path.name.startswith("iter_"):
            raise UserError(
                f"{self.path} is one checkpoint; give its parent folder, with --ckpt-step "
                f"{self.path.name[5:].lstrip('0')}"
            )
        found = [int(name[5:]) for name in names if re.fullmatch(r"iter_[0-9]{7,}", name)]
        return sorted(found, reverse=True)

    def candidates(self, step: int | None = None) -> list[int]:
        """What to resume from, best first: `step` alone, or the tracker's and all before it."""
        iterations = self.iterations()
        if step is not None and iterations:
            self._require(step, iterations, "--ckpt-step")
            return [step]
        tracked = self._tracked()
        while (again := (self.iterations(), self._tracked())) != (iterations, tracked):
            iterations, tracked = again  # a running job saved between the two readings
        if tracked is None:
            return iterations
        if iterations and tracked > iterations[0]:
            log.warning("%s names %s, which is missing", self.path / TRACKER, self.of(tracked))
        else:
            self._require(tracked, iterations, str(self.path / TRACKER))
        return [n for n in iterations if n <= tracked]

    def readable(self, iterations: Iterable[int]) -> Iterator[Checkpoint]:
        """Those whose manifests are whole. Their other files are not checked."""
        for iteration in iterations:
            with contextlib.suppress(Damaged):
                yield Checkpoint.read(self.of(iteration))

    def written_by_megatron(self) -> list[Path]:
        """Megatron-LM's checkpoints, newest first. The folder itself may be one."""
        folders = [self.path, *map(self.of, self.iterations()), self.path / "release"]
        return list(filter(is_written_by_megatron, folders))

    def refuse_megatron(self, option: str = "--save") -> None:
        if theirs := self.written_by_megatron():
            raise UserError(
                f"{option} {self.path} holds {theirs[0].name}, which Megatron-LM wrote; to train "
                "from its weights, give --finetune, that folder as --load, and a new one as --save"
            )

    def refuse_hub_model(self) -> None:
        """For a `--load` that holds no checkpoint."""
        if (self.path / "config.json").exists() and any(self.path.glob("*model*")):
            raise UserError(
                f"--load {self.path} is a Hugging Face model, which --init-from-hf reads"
            )

    def _require(self, iteration: int, held: list[int], asker: str) -> None:
        if iteration not in held:
            steps = ", ".join(map(str, reversed(held)))
            remedy = f"make it one of {steps}" if held else "it holds none, so give another folder"
            raise UserError(
                f"{asker} asks for iteration {iteration}, but {self.path} has no such checkpoint; "
                f"{remedy}"
            )

    def _tracked(self) -> int | None:
        """The iteration that the tracker names, or that a killed job was about to write there."""
        with contextlib.suppress(Damaged):
            intended = _read_number(self.path / NEXT_TRACKER)
            if os.path.exists(self.of(intended)):
                return intended
        try:
            return _read_number(self.path / TRACKER) if (self.path / TRACKER).exists() else None
        except Damaged as damage:
            if not self.iterations():
                raise UserError(f"{damage}, with no checkpoint; give another folder") from None
            log.warning("%s; going by the checkpoints themselves", damage)
            return None


class LockedFolder(RunFolder):
    """`--save`, with other jobs kept out. The system frees the lock when its holder dies."""

    def __init__(self, path: Path, cleanup: contextlib.ExitStack) -> None:
        super().__init__(path)
        try:
            path.mkdir(parents=True, exist_ok=True)
            self.refuse_megatron()
            self._lock = cleanup.enter_context(open(path / LOCK, "ab"))  # noqa: SIM115
            self._descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise UserError(f"--save {path}: {error.strerror}; it must be writable") from None
        cleanup.callback(os.close, self._descriptor)
        busy = f"another job is saving to {path}; stop it, or give another --save"
        if not lock(self._lock, busy, LOCK_WAIT_SECONDS):
            log.warning("%s has no file locks, so start only one job on it", path)
        self.delete_unfinished()

    def require_own(self) -> None:
        """The path must still lead to the lock that we hold, or with that deleted, its folder."""
        for path, held in (self.path / LOCK, self._lock.fileno()), (self.path, self._descriptor):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                if os.path.samestat(path.stat(), os.fstat(held)):
                    return
                break
        raise UserError(
            f"--save {self.path} is no longer this job's folder: it was moved, deleted or "
            "replaced, and nothing there was touched; give --save and --load its new place"
        )

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            if os.listdir(self.path) == [LOCK]:
                (self.path / LOCK).unlink()
                self.path.rmdir()

    def new_unfinished(self) -> Path:
        self.require_own()
        path = self._unused(UNFINISHED)
        with writing(self.path):
            path.mkdir()
        return path

    def delete_unfinished(self) -> None:
        self.require_own()
        for leftover in list(self.path.glob(f"{UNFINISHED}*")):
            _delete(leftover)

    def publish(self, unfinished: Path, iteration: int) -> None:
        final = self.of(iteration)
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
        """Move all checkpoints aside, for a run that begins again."""
        self.require_own()
        (self.path / TRACKER).unlink(missing_ok=True)
        self._set_aside(0)

    def prune(self, run: str, keep: float, is_spared: Callable[[int, Any], bool]) -> None:
        """Delete all but the newest `keep` that `run` wrote, and its older temporary ones.

        `is_spared(iteration, its flags)` keeps one too, as does a reader, or a file in it that is
        not ours.
        """
        self.require_own()
        kept = 0
        for iteration in self.iterations():
            folder = self.of(iteration)
            if kept >= keep and is_spared(iteration, {}):  # so milestones' manifests are not read
                continue
            with contextlib.suppress(UserError, OSError):
                manifest = Checkpoint.read(folder).manifest
                if manifest.run != run:
                    continue
                is_superseded = kept > 0 and manifest.is_temporary
                if kept < keep and not is_superseded:
                    kept += 1
                    continue
                if is_spared(iteration, manifest.flags):
                    continue
                if folder.is_symlink() or set(os.listdir(folder)) - {MANIFEST, *manifest.files}:
                    continue
                with open(folder / MANIFEST, "r+b") as file:
                    lock(file, "a reader holds it")
                    self.require_own()
                    doomed = folder.rename(self._unused(UNFINISHED))
                _delete(doomed)

    def _set_aside(self, iteration: int) -> None:
        aside = self._unused(time.strftime("set_aside_%Y%m%d_%H%M%S_"))
        if later := [self.of(n) for n in self.iterations() if n > iteration]:
            log.warning("the checkpoints after iteration %d are moved to %s", iteration, aside)
            aside.mkdir()
            for folder in later:
                folder.rename(aside / folder.name)

    def _unused(self, prefix: str) -> Path:
        return self.path / f"{prefix}{os.urandom(4).hex()}"

    @contextlib.contextmanager
    def _tracking(self, iteration: int) -> Iterator[None]:
        """The intent is written first, so a tracker that lags is not taken for a user's edit."""
        self.require_own()
        write_durably(self.path / NEXT_TRACKER, [b"%d" % iteration])
        yield
        sync(self.path)
        publish({self.path / NEXT_TRACKER: self.path / TRACKER})


def is_written_by_megatron(folder: Path) -> bool:
    if (folder / MANIFEST).exists():
        return False
    is_torch_dist = all((folder / name).exists() for name in (".metadata", "metadata.json"))
    return is_torch_dist or (folder / "common.pt").exists() or any(folder.glob("mp_rank_*"))


def _read_number(path: Path) -> int:
    with reading(path):
        content = read_at_most(path)
    try:
        return int(decode(content))
    except ValueError:
        raise Damaged(f"{path} is damaged: it holds no iteration") from None


def _delete(unfinished: Path) -> None:
    try:
        shutil.rmtree(unfinished)
    except OSError as error:
        log.warning("%s could not be deleted: %s", unfinished, error.strerror)
