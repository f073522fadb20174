"""One checkpoint's `manifest.json`: the run's state, each tensor's boxes, each file's checksum.

`docs/checkpoints.md` describes the format. Nothing here imports torch, or runs code from a file.
"""

import contextlib
import fcntl
import json
import os
import re
import weakref
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron_lite.checkpoint.schema import VERSION, Mismatch, check, migrate
from megatron_lite.flags.model import Architecture
from megatron_lite.limits import MANIFEST_BYTES, TooLarge, parse_json, read_at_most
from megatron_lite.messages import UserError, log
from megatron_lite.tokenizer import Tokenizer, restore_tokenizer

FORMAT = "megatron_lite checkpoint"
MANIFEST = "manifest.json"
BLANK_CHECKSUM = b"00000000"
PLAIN_NAME = re.compile(r"\w[\w.-]{0,99}", re.ASCII)


class Damaged(UserError):
    """A file's bytes are not those that were saved. An error in reading them is no such thing."""


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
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


@dataclass(frozen=True, kw_only=True)
class Manifest:
    progress: dict[str, Any]
    architecture: dict[str, Any]
    schedule: dict[str, Any]
    data: dict[str, Any]
    tokenizer: dict[str, Any]
    flags: dict[str, Any]  # those that were given, by name
    origin: dict[str, Any]  # what the run that wrote this was asked to start from
    recipe: dict[str, Any] | None
    has_optimizer_states: bool
    run: str  # drawn when it began in its folder; empty in the first release
    health: dict[str, Any]
    # name -> its shape, rule, states, and "boxes": [[file, start, shape], ...]
    tensors: dict[str, Any] = field(default_factory=dict)
    files: dict[str, Any] = field(default_factory=dict)  # name -> {"bytes": n, "crc32": hex}

    def trained_on(self, skips: Sequence[int]) -> list[int]:
        """Those of `--iterations-to-skip` that come too late for this checkpoint."""
        skipped = {n for rollback in self.health["rollbacks"] for n in rollback["skipped"]}
        skipped |= set(self.flags.get("iterations_to_skip", ()))
        return [n for n in skips if n < self.progress["iteration"] and n not in skipped]

    def to_bytes(self) -> bytes:
        check(json.loads(json.dumps(vars(self), default=str)))
        head = {"crc32": BLANK_CHECKSUM.decode(), "format": FORMAT, "version": VERSION}
        lines = [f'"{k}": {json.dumps(v, default=str)}' for k, v in (head | vars(self)).items()]
        blank = ("{\n" + ",\n".join(lines) + "\n}\n").encode()
        return blank.replace(BLANK_CHECKSUM, b"%08x" % zlib.crc32(blank), 1)


class Hold:
    """No job prunes a checkpoint while a reader has this on its manifest."""

    def __init__(self, path: Path) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        self.release = weakref.finalize(self, os.close, descriptor)
        with contextlib.suppress(OSError):  # on a filesystem without locks
            fcntl.flock(descriptor, fcntl.LOCK_SH)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: Manifest
    hold: Hold | None = None

    @classmethod
    def read(cls, folder: Path, *, held: bool = False) -> "Checkpoint":
        path = folder / MANIFEST
        with reading(path):
            hold = Hold(path) if held else None
            content = read_at_most(path, MANIFEST_BYTES)
        try:
            fields = parse_json(content)
            checksum, kind, version = (fields.pop(key) for key in ("crc32", "format", "version"))
            blank = content.replace(checksum.encode(), BLANK_CHECKSUM, 1)
            if checksum != f"{zlib.crc32(blank):08x}":
                raise Damaged(f"{path} is damaged: its checksum differs")
            if kind == FORMAT and version > VERSION:
                raise UserError(
                    f"{path} has format version {version}, and this megatron_lite reads up to "
                    f"{VERSION}; upgrade it"
                )
            migrate(fields, version)
            check(fields)
            manifest = Manifest(**fields)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            cause = error if isinstance(error, Mismatch) else "it is not a checkpoint's manifest"
            raise Damaged(f"{path} is damaged: {cause}") from None
        used = {box[0] for tensor in manifest.tensors.values() for box in tensor["boxes"]}
        if used - set(manifest.files) or not all(map(PLAIN_NAME.fullmatch, manifest.files)):
            raise Damaged(f"{path} is damaged: it names a file outside its folder")
        return cls(folder, manifest, hold)

    @property
    def iteration(self) -> int:
        return self.manifest.progress["iteration"]

    @property
    def architecture(self) -> Architecture:
        try:
            return Architecture(**self.manifest.architecture)
        except UserError as error:
            raise Damaged(f"{self.folder / MANIFEST} is damaged: {error}") from None

    def require_recipe(self, ours: dict[str, Any] | None, *, resumes: bool) -> None:
        """Its weights alone need a recipe only if that changed the model. It is never imported."""
        theirs = self.manifest.recipe
        if ours and theirs and ours["name"] == theirs["name"]:
            if ours["crc32"] != theirs["crc32"]:
                log.warning("the recipe %s has changed since %s", ours["name"], self.folder)
        elif theirs and (resumes or theirs["changes_model"]):
            raise UserError(
                f"{self.folder} was trained with the recipe {theirs['name']}, which a checkpoint "
                f"never loads by itself; give --recipe its file, {theirs['name']}.py by default"
            )
        elif ours and resumes:
            raise UserError(
                f"{self.folder} was trained with no recipe; remove the recipe {ours['name']}, or "
                "give --finetune and a new --save to begin a run from these weights"
            )

    def read_tokenizer(self) -> Tokenizer:
        self._verify([name for name in self.manifest.files if not name.endswith(".safetensors")])
        return restore_tokenizer(self.manifest.tokenizer, self.folder)

    def verify(self, share: int = 0, shares: int = 1) -> None:
        """Check one share of the files against their checksums."""
        self._verify(list(self.manifest.files)[share::shares])

    def _verify(self, names: Sequence[str]) -> None:
        buffer = memoryview(bytearray(2**22))
        for name in names:
            path, saved, checksum, size = self.folder / name, self.manifest.files[name], 0, 0
            with reading(path), open(path, "rb", buffering=0) as file:
                if (found := os.fstat(file.fileno()).st_size) != saved["bytes"]:
                    fault = f"it has {found:,} bytes, not {saved['bytes']:,}"
                    raise Damaged(f"{path} is damaged: {fault}")
                while count := file.readinto(buffer):
                    checksum, size = zlib.crc32(buffer[:count], checksum), size + count
            if saved != {"bytes": size, "crc32": f"{checksum:08x}"}:
                raise Damaged(f"{path} is damaged: its checksum differs")


def key_of(state: str, name: str, start: Sequence[int]) -> str:
    """What a box is called inside its safetensors file."""
    return f"{state}/{name}/{','.join(map(str, start))}"
