"""The format of a checkpoint: its `manifest.json`, and the names of the shards in its files.

A checkpoint is a folder with one safetensors file for each rank that saved, the tokenizer's files,
and the manifest. That holds the run's state, each tensor's shards and each file's checksum.
Nothing here imports torch, or runs code from a file.
"""

import json
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from megatron_lite.checkpoint import schema
from megatron_lite.checkpoint.migrations import migrate
from megatron_lite.checkpoint.schema import InvalidManifest, StoredFile, StoredTensor
from megatron_lite.checkpoint.spec_checks import require_buildable
from megatron_lite.config.model import ModelSpec
from megatron_lite.limits import parse_json

FORMAT = "megatron_lite checkpoint"
VERSION = 3
MANIFEST = "manifest.json"
TEMPORARY = "temporary"  # a key of a manifest's `origin`

# A manifest holds its own checksum, which is computed with these digits in its place.
_BLANK_CHECKSUM = "00000000"
_PLAIN_FILE_NAME = re.compile(r"\w[\w.-]{0,99}", re.ASCII)

# What parsing and migrating raise for JSON of the wrong shape.
_SHAPE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, OverflowError)


class NewerFormat(Exception):
    """A manifest is intact, but a later release wrote it in a format that this one cannot read."""

    def __init__(self, version: int) -> None:
        super().__init__(version)
        self.version = version


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """All of a checkpoint but its tensors' values. `schema.py` gives the keys of each section."""

    progress: dict[str, Any]
    model: ModelSpec
    schedule: dict[str, Any]
    data: dict[str, Any]
    tokenizer: dict[str, Any]
    flags: dict[str, Any]  # those that were given or inherited, by name
    origin: dict[str, Any]  # what the run that wrote this was asked to start from
    recipe: dict[str, Any] | None
    has_optimizer_states: bool
    run: str  # an id, drawn when the run began in its folder; empty if none was stored
    health: dict[str, Any]
    # The saver fills these in, once every rank has written its file.
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    files: dict[str, StoredFile] = field(default_factory=dict)

    @property
    def is_temporary(self) -> bool:
        """Whether the checkpoint only guards against a crash, so that the next one replaces it."""
        return self.origin.get(TEMPORARY) is True

    def trained_on(self, skips: Sequence[int]) -> list[int]:
        """The batches among `skips` that this checkpoint has already trained on."""
        skipped = set(self.flags.get("iterations_to_skip", ()))
        for rollback in self.health["rollbacks"]:
            skipped.update(rollback["skipped"])
        iteration = self.progress["iteration"]
        return [batch for batch in skips if batch < iteration and batch not in skipped]

    def to_bytes(self) -> bytes:
        """Encode the manifest as JSON, with its checksum first and a line for each section."""
        sections = vars(self) | {"model": msgspec.to_builtins(self.model)}
        schema.validate(json.loads(json.dumps(sections, default=str)))
        head = {"crc32": _BLANK_CHECKSUM, "format": FORMAT, "version": VERSION}
        lines = [
            f'"{key}": {json.dumps(value, default=str)}' for key, value in (head | sections).items()
        ]
        text = "{\n" + ",\n".join(lines) + "\n}\n"
        return text.replace(_BLANK_CHECKSUM, _checksum(text.encode()), 1).encode()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Manifest":
        """Decode a manifest of this format or an older one, and check all that it says.

        Whatever the bytes are, this raises only `InvalidManifest` or `NewerFormat`.
        """
        try:
            sections = _current_sections(content)
            schema.validate(sections)
            sections["model"] = schema.convert(sections["model"], ModelSpec, "manifest.model")
        except InvalidManifest:
            raise
        except msgspec.ValidationError as error:  # from a migration
            raise InvalidManifest(str(error)) from None
        except _SHAPE_ERRORS:
            raise InvalidManifest("it is not a checkpoint's manifest") from None
        manifest = cls(**sections)
        require_buildable(manifest.model)
        _require_batch_sizes(manifest)
        _require_own_files(manifest)
        return manifest


def key_of(state: str, name: str, start: Sequence[int]) -> str:
    """The key of one shard in its safetensors file, as in "exp_avg/final_norm.weight/0"."""
    return f"{state}/{name}/{','.join(map(str, start))}"


def _checksum(content: bytes) -> str:
    return f"{zlib.crc32(content):08x}"


def _current_sections(content: bytes) -> dict[str, Any]:
    """Parse a manifest, check its checksum and version, and migrate it to the current format."""
    sections = parse_json(content)
    checksum = sections.pop("crc32")
    format_name = sections.pop("format")
    version = sections.pop("version")
    blanked = content.replace(checksum.encode(), _BLANK_CHECKSUM.encode(), 1)
    if checksum != _checksum(blanked):
        raise InvalidManifest("its checksum differs")
    if format_name != FORMAT or type(version) is not int or version < 1:
        raise InvalidManifest("it is not a checkpoint's manifest")
    if version > VERSION:
        raise NewerFormat(version)
    migrate(sections, version)
    return sections


def _require_batch_sizes(manifest: Manifest) -> None:
    """Refuse a batch size of 0, by which a resume would divide."""
    if 0 in (manifest.progress["schedule_batch_size"], manifest.flags.get("global_batch_size")):
        raise InvalidManifest("its batch size is 0")


def _require_own_files(manifest: Manifest) -> None:
    """Refuse a manifest that could make a reader open a file with no checksum, or one elsewhere."""
    used = {file for tensor in manifest.tensors.values() for file, _, _ in tensor["boxes"]}
    are_plain = all(_PLAIN_FILE_NAME.fullmatch(name) for name in manifest.files)
    if not (are_plain and used.issubset(manifest.files)):
        raise InvalidManifest("it names a file outside its folder")
