"""Which checkpoints a `--save` or `--load` folder holds. A running job may be changing it."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from megatron_lite.checkpoint.manifest import MANIFEST, Checkpoint, Damaged, reading
from megatron_lite.files import decode
from megatron_lite.limits import read_at_most
from megatron_lite.messages import UserError, log

TRACKER = "latest_checkpointed_iteration.txt"
NEXT_TRACKER = ".next_checkpointed_iteration"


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
        return sorted(found, reverse=True)

    def megatrons(self) -> list[Path]:
        """Those that Megatron-LM wrote, newest first. The folder itself may be one."""
        folders = [self.path, *map(self.of, self.iterations()), self.path / "release"]
        return list(filter(is_megatrons, folders))

    def refuse_megatrons(self, option: str = "--save") -> None:
        if held := self.megatrons():
            raise UserError(
                f"{option} {self.path} holds {held[0].name}, which Megatron-LM wrote; to train "
                "from its weights, give that folder as --load, and a new one as --save"
            )

    def candidates(self, step: int | None = None) -> list[int]:
        """What to resume from, best first: `step` alone, or the tracker's and all before it."""
        iterations = self.iterations()
        if step is not None and iterations:
            self._require(step, iterations, "--ckpt-step")
            return [step]
        tracked = self._tracked()
        while (again := (self.iterations(), self._tracked())) != (iterations, tracked):
            iterations, tracked = again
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

    def _require(self, iteration: int, held: list[int], asker: str) -> None:
        if iteration not in held:
            steps = ", ".join(map(str, reversed(held)))
            remedy = f"make it one of {steps}" if held else "it holds none, so give another folder"
            raise UserError(
                f"{asker} asks for iteration {iteration}, but {self.path} has no such checkpoint; "
                f"{remedy}"
            )

    def _tracked(self) -> int | None:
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


def is_megatrons(folder: Path) -> bool:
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
