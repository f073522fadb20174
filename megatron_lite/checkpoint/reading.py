"""Opening one checkpoint, and verifying its files against their checksums. This needs no torch."""

import contextlib
import fcntl
import os
import weakref
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_lite.checkpoint.format import MANIFEST, VERSION, Manifest, NewerFormat
from megatron_lite.checkpoint.schema import InvalidManifest
from megatron_lite.config.model import ModelSpec
from megatron_lite.limits import MANIFEST_BYTES, TooLarge, read_at_most
from megatron_lite.messages import UserError, log

_CHECKSUM_BLOCK_BYTES = 2**22


class Damaged(UserError):
    """A checkpoint's file is missing, or its bytes are not those that were saved.

    A run falls back to an older checkpoint after this error. An I/O error is not damage, since the
    file may be sound.
    """


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report a missing or oversized file as `Damaged`, and other I/O errors as a `UserError`."""
    try:
        yield
    except FileNotFoundError:
        raise Damaged(f"{path} is missing") from None
    except TooLarge:
        raise Damaged(f"{path} is damaged: it is far too large") from None
    except OSError as error:
        raise UserError(
            f"cannot read {path}: {error.strerror}; that is no sign of damage, so start again "
            "when it can be read"
        ) from None


class ReadLock:
    """A shared lock on a checkpoint's manifest, which keeps a running job from pruning it.

    It lasts until `release()` is called, or this object is collected.
    """

    def __init__(self, path: Path) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        self.release = weakref.finalize(self, os.close, descriptor)
        with contextlib.suppress(OSError):  # on a filesystem without locks
            fcntl.flock(descriptor, fcntl.LOCK_SH)


@dataclass(frozen=True)
class Checkpoint:
    """One saved step on the disk: its folder, and its manifest, which has been checked."""

    folder: Path
    manifest: Manifest
    hold: ReadLock | None

    @classmethod
    def read(cls, folder: Path, *, held: bool = False) -> "Checkpoint":
        """Read a checkpoint's manifest, and no other file. `held` locks it against pruning."""
        path = folder / MANIFEST
        with reading(path):
            hold = ReadLock(path) if held else None
            content = read_at_most(path, MANIFEST_BYTES)
        try:
            return cls(folder, Manifest.from_bytes(content), hold)
        except InvalidManifest as error:
            raise Damaged(f"{path} is damaged: {error}") from None
        except NewerFormat as newer:
            raise UserError(
                f"{path} has format version {newer.version}, and this megatron_lite reads up to "
                f"{VERSION}; upgrade it"
            ) from None

    @property
    def spec(self) -> ModelSpec:
        return self.manifest.model

    @property
    def iteration(self) -> int:
        return self.manifest.progress["iteration"]

    def require_recipe(self, given: dict[str, Any] | None, *, resumes: bool) -> None:
        """Refuse to use the checkpoint with another recipe than the one that it was trained with.

        `given` is the record of the caller's recipe, if it has one. A caller that takes only the
        weights needs the stored recipe only if that changed the model, and may add others to it.
        """
        stored = self.manifest.recipe
        if given and stored and given["name"] == stored["name"]:
            if given["crc32"] != stored["crc32"]:
                log.warning("the recipe %s has changed since %s", given["name"], self.folder)
        elif stored and (resumes or (stored["changes_model"] and not _includes(given, stored))):
            files = stored["name"].replace("+", ".py ") + ".py"  # "+" joins a sum's names
            raise UserError(
                f"{self.folder} was trained with the recipe {stored['name']}, which a checkpoint "
                f"never loads by itself; give --recipe its file, {files} by default"
            )
        elif given and resumes:
            raise UserError(
                f"{self.folder} was trained with no recipe; remove the recipe {given['name']}, or "
                "give --finetune and a new --save to begin a run from these weights"
            )

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """Check the files' sizes and checksums. Each of several ranks checks its own share."""
        self._verify_files(list(self.manifest.files)[rank::ranks])

    def verify_tokenizer_files(self) -> None:
        """Check the sizes and checksums of the tokenizer's files, and not those of the tensors."""
        names = [name for name in self.manifest.files if not name.endswith(".safetensors")]
        self._verify_files(names)

    def _verify_files(self, names: Sequence[str]) -> None:
        """Raise `Damaged` for the first of these files that differs from its manifest entry."""
        buffer = memoryview(bytearray(_CHECKSUM_BLOCK_BYTES))
        for name in names:
            path = self.folder / name
            expected = self.manifest.files[name]
            checksum = 0
            with reading(path), open(path, "rb", buffering=0) as file:
                size = os.fstat(file.fileno()).st_size
                if size != expected["bytes"]:
                    raise Damaged(
                        f"{path} is damaged: it has {size:,} bytes, not {expected['bytes']:,}"
                    )
                while count := file.readinto(buffer):
                    checksum = zlib.crc32(buffer[:count], checksum)
            if expected["crc32"] != f"{checksum:08x}":
                raise Damaged(f"{path} is damaged: its checksum differs")


def _includes(given: dict[str, Any] | None, stored: dict[str, Any]) -> bool:
    """Whether a recipe is a sum that begins with the stored one, by their records."""
    return given is not None and given["name"].startswith(stored["name"] + "+")
