"""A `--save` or `--load` folder: which checkpoints it holds, and the only ways that changes.

A checkpoint appears by one rename and disappears by one, so a kill leaves only whole ones.
"""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from megatron_lite.checkpoint.manifest import MANIFEST, Checkpoint, Damaged, reading
from megatron_lite.files import decode, lock, publish, sync, write_durably, writing
from megatron_lite.messages import UserError, log

TRACKER = "latest_checkpointed_iteration.txt"
NEXT_TRACKER = ".next_checkpointed_iteration"
UNFINISHED = ".unfinished-"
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
        found = [int(name[5:]) for name in names if re.fullmatch(r"iter_[0-9]{7,}", name)]
        if MANIFEST in names and self.path.name.startswith("iter_"):
            raise UserError(
                f"{self.path} is one checkpoint; give its parent folder, with --ckpt-step "
                f"{self.path.name[5:].lstrip('0')}"
            )
        for folder in [self.path, self.path / "release", *map(self.of, found)]:
            is_megatrons = (folder / "common.pt").exists() or any(folder.glob("mp_rank_*"))
            if is_megatrons and not (folder / MANIFEST).exists():
                raise UserError(
                    f"{folder} was written by Megatron-LM, whose checkpoints are pickles of its "
                    "own classes and are never loaded here; convert it to Hugging Face's format "
                    "for --init-from-hf, and give --save and --load a new folder"
                )
        return sorted(found, reverse=True)

    def candidates(self, step: int | None = None) -> list[int]:
        """What to resume from, best first: `step` alone, or the tracker's and all before it."""
        iterations = self.iterations()
        if step is not None and iterations:
            self._require(step, iterations, "--ckpt-step")
            return [step]
        tracked = self._tracked()
        if tracked is None:
            return iterations
        if iterations and tracked > iterations[0]:
            log.warning("%s names %s, which is missing", self.path / TRACKER, self.of(tracked))
        else:
            self._require(tracked, iterations, str(self.path / TRACKER))
        return [n for n in iterations if n <= tracked]

    def refuse_hub_model(self) -> None:
        """For a `--load` that holds no checkpoint."""
        if (self.path / "config.json").exists() and any(self.path.glob("*model*")):
            raise UserError(
                f"--load {self.path} is a Hugging Face model, which --init-from-hf reads"
            )

    def readable(self, iterations: Iterable[int]) -> Iterator[Checkpoint]:
        """Those whose manifests are whole. Their other files are not checked."""
        for iteration in iterations:
            with contextlib.suppress(Damaged):
                yield Checkpoint.read(self.of(iteration))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other jobs out. The system frees the lock when its holder dies, on any node."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.iterations()  # refuses Megatron's own folder before anything is put there
            file = open(self.path / ".lock", "ab")  # noqa: SIM115
        except OSError as error:
            raise UserError(f"--save {self.path}: {error.strerror}; it must be writable") from None
        with file:
            busy = f"another job is saving to {self.path}; stop it, or give another --save"
            if not lock(file, busy, LOCK_WAIT_SECONDS):
                log.warning("%s has no file locks, so start only one job on it", self.path)
            for leftover in list(self.path.glob(f"{UNFINISHED}*")):
                self._discard(leftover)
            yield

    def new_unfinished(self) -> Path:
        path = self._unused(UNFINISHED)
        with writing(self.path):
            path.mkdir()
        return path

    def publish(self, unfinished: Path, iteration: int) -> None:
        if self.of(iteration).exists():
            raise UserError(
                f"{self.of(iteration)} appeared while this run was saving, and was left as it is; "
                "stop the other job, or give another --save"
            )
        with self._tracking(iteration):
            publish({unfinished: self.of(iteration)})

    def rewind(self, iteration: int) -> None:
        """Make `iteration` the newest checkpoint. Later ones are moved aside, never deleted."""
        aside = self._unused(time.strftime("set_aside_%Y%m%d_%H%M%S_"))
        with self._tracking(iteration):
            if later := [self.of(n) for n in self.iterations() if n > iteration]:
                log.warning("the checkpoints after iteration %d are moved to %s", iteration, aside)
                aside.mkdir()
                for folder in later:
                    folder.rename(aside / folder.name)

    def prune(self, keep: int, milestone: int | None) -> None:
        """Delete all but the newest `keep`, sparing milestones and whatever is not purely ours."""
        kept = 0
        for iteration in self.iterations():
            folder = self.of(iteration)
            if kept >= keep and milestone and iteration % milestone == 0:
                continue
            try:
                ours = {MANIFEST, *Checkpoint.read(folder).manifest.files}
            except UserError:
                continue
            kept += 1
            if kept > keep and not folder.is_symlink() and set(os.listdir(folder)) <= ours:
                self._discard(folder)

    def _require(self, iteration: int, held: list[int], asker: str) -> None:
        if iteration not in held:
            steps = ", ".join(map(str, reversed(held)))
            remedy = f"make it one of {steps}" if held else "it holds none, so give another folder"
            raise UserError(
                f"{asker} asks for iteration {iteration}, but {self.path} has no such checkpoint; "
                f"{remedy}"
            )

    def _discard(self, folder: Path) -> None:
        """Renamed first, so that what is half deleted never has a checkpoint's name."""
        try:
            shutil.rmtree(folder.rename(self._unused(UNFINISHED)))
        except OSError as error:
            log.warning("%s could not be deleted: %s", folder, error.strerror)

    def _unused(self, prefix: str) -> Path:
        return self.path / f"{prefix}{os.urandom(4).hex()}"

    @contextlib.contextmanager
    def _tracking(self, iteration: int) -> Iterator[None]:
        """The intent is written first, so a tracker that lags is not taken for a user's edit."""
        write_durably(self.path / NEXT_TRACKER, [b"%d" % iteration])
        yield
        sync(self.path)
        publish({self.path / NEXT_TRACKER: self.path / TRACKER})

    def _tracked(self) -> int | None:
        with contextlib.suppress(Damaged):
            intended = _read_number(self.path / NEXT_TRACKER)
            if self.of(intended).exists():
                return intended
        try:
            return _read_number(self.path / TRACKER) if (self.path / TRACKER).exists() else None
        except Damaged as damage:
            if not self.iterations():
                raise UserError(f"{damage}, with no checkpoint; give another folder") from None
            log.warning("%s; going by the checkpoints themselves", damage)
            return None


def _read_number(path: Path) -> int:
    with reading(path):
        content = path.read_bytes()
    try:
        return int(decode(content))
    except ValueError:
        raise Damaged(f"{path} is damaged: it holds no iteration") from None
