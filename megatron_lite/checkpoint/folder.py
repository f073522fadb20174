"""A run's folder, on a disk or in a store, and which checkpoints it holds. This only reads.

Anyone may read the folder while a job is changing it, which it does through `owned.py`.
"""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from megatron_lite.checkpoint.format import MANIFEST
from megatron_lite.checkpoint.reading import Checkpoint, Damaged, reading
from megatron_lite.files import decode
from megatron_lite.limits import read_at_most
from megatron_lite.messages import UserError, log
from megatron_lite.storage import AnyPath, Url, for_each

TRACKER = "latest_checkpointed_iteration.txt"  # names the iteration to resume from, as in Megatron
NEXT_TRACKER = ".next_checkpointed_iteration"  # what a job is about to write into the tracker
# In a store, a file of this prefix and `iter_N` marks that checkpoint as being written or deleted.
UNCOMMITTED = ".uncommitted-"

CHECKPOINT_NAME = re.compile(r"iter_[0-9]{7,}")


@dataclass(frozen=True)
class RunFolder:
    """A read-only view of the folder that a run saves to, with an `iter_N` for each checkpoint."""

    path: AnyPath

    def of(self, iteration: int) -> AnyPath:
        """The folder of one iteration's checkpoint, whether it exists or not."""
        return self.path / f"iter_{iteration:07d}"

    def iterations(self) -> list[int]:
        """The iterations of all the checkpoints in the folder, newest first."""
        with reading(self.path):
            names = _names_in(self.path)
            if not names and self.path.is_file():
                raise UserError(f"{self.path} is a file; give the folder that a run saved to")
        if MANIFEST in names and self.path.name.startswith("iter_"):
            step = self.path.name.removeprefix("iter_").lstrip("0")
            raise UserError(
                f"{self.path} is one checkpoint; give its parent folder, with --ckpt-step {step}"
            )
        checkpoints = [
            name
            for name in filter(CHECKPOINT_NAME.fullmatch, names)
            if UNCOMMITTED + name not in names or (self.path / name / MANIFEST).exists()
        ]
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

    def written_by_megatron(self) -> list[AnyPath]:
        """Megatron-LM's checkpoints in the folder, newest first. The folder itself may be one."""
        folders = [self.path, *map(self.of, self.iterations()), self.path / "release"]
        # In a store each costs every rank a request, so the newest and the oldest speak for all.
        ends = list(dict.fromkeys([*folders[:2], *folders[-2:]]))
        if isinstance(self.path, Url) and not any(for_each(is_written_by_megatron, ends)):
            return []
        return list(itertools.compress(folders, for_each(is_written_by_megatron, folders)))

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
            if intended in self.iterations():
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


def is_written_by_megatron(folder: AnyPath) -> bool:
    """Whether a folder is one checkpoint in Megatron-LM's `torch_dist` or `torch` format."""
    if (folder / MANIFEST).exists():
        return False
    names = _names_in(folder)
    is_torch_dist = {".metadata", "metadata.json"} <= names
    has_rank_folders = any(name.startswith("mp_rank_") for name in names)
    return is_torch_dist or has_rank_folders or "common.pt" in names


def _names_in(folder: AnyPath) -> set[str]:
    """The names in a folder, and none if there is no such folder."""
    try:
        return {path.name for path in folder.iterdir()}
    except (FileNotFoundError, NotADirectoryError):
        return set()


def _read_iteration(tracker: AnyPath) -> int:
    """The number in a tracker file. Raises `Damaged` if the file is missing or holds none."""
    with reading(tracker):
        content = read_at_most(tracker)
    try:
        return int(decode(content))
    except ValueError:
        raise Damaged(f"{tracker} is damaged: it holds no iteration") from None
