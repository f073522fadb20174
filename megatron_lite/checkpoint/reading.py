"""Opening one checkpoint, and verifying its files against their checksums. This needs no torch."""

import contextlib
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from megatron_lite.checkpoint.format import MANIFEST, VERSION, Manifest, NewerFormat
from megatron_lite.checkpoint.holds import ReadLock, ReadMark
from megatron_lite.checkpoint.schema import InvalidManifest, StoredFile
from megatron_lite.config.model import ModelSpec
from megatron_lite.limits import MANIFEST_BYTES, TooLarge, read_at_most
from megatron_lite.messages import UserError, log
from megatron_lite.storage import AnyPath, Url, for_each, size_of

_CHECKSUM_BLOCK_BYTES = 2**22


class Damaged(UserError):
    """A checkpoint's file is missing, or its bytes are not those that were saved.

    A run falls back to an older checkpoint after this error. An I/O error is not damage, since the
    file may be sound.
    """


@contextlib.contextmanager
def reading(path: AnyPath) -> Iterator[None]:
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


@dataclass(frozen=True)
class Checkpoint:
    """One saved step: its folder, and its manifest, which has been checked."""

    folder: AnyPath
    manifest: Manifest
    hold: ReadLock | ReadMark | None

    @classmethod
    def read(cls, folder: AnyPath, *, held: bool = False) -> "Checkpoint":
        """Read a checkpoint's manifest, and no other file. `held` locks it against pruning."""
        path = folder / MANIFEST
        with reading(path):
            hold = None
            if held:
                hold = ReadMark(path.parent) if isinstance(path, Url) else ReadLock(path)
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
        paths = [self.folder / name for name in names]
        for_each(lambda path: _verify_file(path, self.manifest.files[path.name]), paths)


def _verify_file(path: AnyPath, expected: StoredFile) -> None:
    """Raise `Damaged` if a file differs from its entry in the manifest."""
    checksum = 0
    with reading(path):
        # A store guards its files' bytes. So if its tag is that of the upload, none need be read.
        if isinstance(path, Url) and expected.get("etag") == path.entry().etag:
            return
        with path.open("rb") as file:
            size = size_of(file)
            if size != expected["bytes"]:
                raise Damaged(
                    f"{path} is damaged: it has {size:,} bytes, not {expected['bytes']:,}"
                )
            buffer = memoryview(bytearray(min(size + 1, _CHECKSUM_BLOCK_BYTES)))
            while count := file.readinto(buffer):
                checksum = zlib.crc32(buffer[:count], checksum)
    if expected["crc32"] != f"{checksum:08x}":
        raise Damaged(f"{path} is damaged: its checksum differs")


def _includes(given: dict[str, Any] | None, stored: dict[str, Any]) -> bool:
    """Whether a recipe is a sum that begins with the stored one, by their records."""
    return given is not None and given["name"].startswith(stored["name"] + "+")
