"""One checkpoint's `manifest.json`: the run's state, each tensor's boxes, each file's checksum.

A manifest is checked against `SCHEMA` when it is written and when it is read. So a field that is
renamed in the code fails at once, and old files need a step in `_manifest_of`. Nothing here
imports torch, or runs code from a file.
"""

import contextlib
import fcntl
import json
import os
import re
import sys
import weakref
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path
from typing import Any

import msgspec

from megatron_lite.checkpoint.stored_flags import spec_of_stored_flags
from megatron_lite.config.model import ModelSpec
from megatron_lite.limits import COUNT, MANIFEST_BYTES, TooLarge, parse_json, read_at_most
from megatron_lite.messages import UserError, log

FORMAT, VERSION = "megatron_lite checkpoint", 3
MANIFEST = "manifest.json"
TEMPORARY = "temporary"  # a key of `origin`
BLANK_CHECKSUM = b"00000000"
PLAIN_NAME = re.compile(r"\w[\w.-]{0,99}", re.ASCII)
NUMBER, NONE, ABSENT = int | float, type(None), type(...)


def _keys(kind: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), kind)


# A schema is a type, a set of names, a [schema] of any length, a [first, second, ...], a
# {key: schema} in which `str` is any other key, or (one, other).
_SOURCE = _keys(int, "first last tokens planned used taken") | _keys(str, "name fingerprint")
_PHASE = _keys(int, "seed seq_length iteration begins ends") | {
    "bounds": ([NUMBER] * 4, NONE), "sources": [_SOURCE | {"weight": NUMBER}], "kind": str,
    "once": bool, "cycle": ([int] * 4, ABSENT),
}  # fmt: skip
_BOX, _STRETCH = [str, [int], [int]], [int, int, int]  # a box is [file, start, shape]
_STYLES = {
    "lr_decay_style": {"constant", "linear", "cosine", "inverse-square-root", "WSD"},
    "lr_wsd_decay_style": {"exponential", "linear", "cosine", "minus_sqrt"},
    "weight_decay_incr_style": {"constant", "linear", "cosine"},
}
SCHEMA = {
    "progress": _keys(int, "iteration optimizer_steps consumed_samples consumed_valid_samples")
    | _keys(int, "schedule_samples schedule_batch_size")
    | {"loss_scale": (_keys(NUMBER, "value good_steps overflows"), NONE)},
    "model": dict,
    "schedule": _keys(NUMBER, "lr min_lr lr_warmup_init decoupled_lr decoupled_min_lr")
    | _keys(NUMBER, "train_samples lr_warmup_samples lr_decay_samples lr_wsd_decay_samples")
    | _keys(NUMBER, "weight_decay end_weight_decay")
    | _STYLES,
    "data": ({"stretches": [_STRETCH], "custom": str}, {"stretches": [_STRETCH], str: [_PHASE]}),
    "recipe": ({"name": str, "crc32": str, "changes_model": bool}, NONE),
    "has_optimizer_states": bool,
    "run": str,
    "health": {
        "losses": [NUMBER], "norms": [NUMBER], "best": NUMBER | NONE,
        "rollbacks": [{"iteration": int, "went_to": int, "skipped": [int]}],
    } | _keys(int | NONE, "last_batch good on_trial"),
    # Those that are read again, among all that were given.
    "flags": {str: object, "iterations_to_skip": ([int], ABSENT)}
    | {"mtp_loss_mean": ({"global", "microbatch"}, ABSENT)}
    | _keys(NUMBER | ABSENT, "init_method_std hidden_dropout attention_dropout")
    | _keys(int | ABSENT, "global_batch_size seq_length seed save_retain_interval")
    | _keys(([str], ABSENT), "phase_transition_iterations freeze lr_scale"),
    "tensors": {str: {"shape": [int], "rule": str | None, "states": [str], "boxes": [_BOX]}},
    "files": {str: {"bytes": int, "crc32": str}},
} | _keys(dict, "tokenizer origin")  # fmt: skip


class Damaged(UserError):
    """A file's bytes are not those that were saved. An error in reading them is no such thing."""


class Mismatch(ValueError):
    """A manifest is not as the format has it."""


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
    model: ModelSpec
    schedule: dict[str, Any]
    data: dict[str, Any]
    tokenizer: dict[str, Any]
    flags: dict[str, Any]  # those that were given or inherited, by name
    origin: dict[str, Any]  # what the run that wrote this was asked to start from
    recipe: dict[str, Any] | None
    has_optimizer_states: bool
    run: str  # an id, drawn when the run began in its folder; empty in the first release
    health: dict[str, Any]
    tensors: dict[str, Any] = field(default_factory=dict)
    files: dict[str, Any] = field(default_factory=dict)

    @property
    def is_temporary(self) -> bool:
        """Whether it was saved only against a crash, so that the run's next takes its place."""
        return self.origin.get(TEMPORARY) is True

    def trained_on(self, skips: Sequence[int]) -> list[int]:
        """Those of `--iterations-to-skip` that come too late for this checkpoint."""
        skipped = {n for rollback in self.health["rollbacks"] for n in rollback["skipped"]}
        skipped |= set(self.flags.get("iterations_to_skip", ()))
        return [n for n in skips if n < self.progress["iteration"] and n not in skipped]

    def to_bytes(self) -> bytes:
        fields = vars(self) | {"model": msgspec.to_builtins(self.model)}
        _check(json.loads(json.dumps(fields, default=str)))
        head = {"crc32": BLANK_CHECKSUM.decode(), "format": FORMAT, "version": VERSION}
        lines = [f'"{k}": {json.dumps(v, default=str)}' for k, v in (head | fields).items()]
        blank = ("{\n" + ",\n".join(lines) + "\n}\n").encode()
        return blank.replace(BLANK_CHECKSUM, b"%08x" % zlib.crc32(blank), 1)


class Hold:
    """No job prunes a checkpoint while a reader has this lock on its manifest."""

    def __init__(self, path: Path) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        self.release = weakref.finalize(self, os.close, descriptor)
        with contextlib.suppress(OSError):  # on a filesystem without locks
            fcntl.flock(descriptor, fcntl.LOCK_SH)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: Manifest
    hold: Hold | None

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
                raise Mismatch("its checksum differs")
            if kind != FORMAT or version <= VERSION:
                manifest = _manifest_of(fields, version)
                return cls(folder, manifest, hold)
        except (Mismatch, msgspec.ValidationError) as error:
            raise Damaged(f"{path} is damaged: {error}") from None
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
            raise Damaged(f"{path} is damaged: it is not a checkpoint's manifest") from None
        raise UserError(  # a later version is no damage
            f"{path} has format version {version}, and this megatron_lite reads up to {VERSION}; "
            "upgrade it"
        )

    @property
    def spec(self) -> ModelSpec:
        return self.manifest.model

    @property
    def iteration(self) -> int:
        return self.manifest.progress["iteration"]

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

    def verify_tokenizer_files(self) -> None:
        self._verify([name for name in self.manifest.files if not name.endswith(".safetensors")])

    def verify(self, share: int = 0, shares: int = 1) -> None:
        """Check one share of the files against their checksums."""
        self._verify(list(self.manifest.files)[share::shares])

    def _verify(self, names: Sequence[str]) -> None:
        buffer = memoryview(bytearray(2**22))
        for name in names:
            path, saved, checksum = self.folder / name, self.manifest.files[name], 0
            with reading(path), open(path, "rb", buffering=0) as file:
                if (size := os.fstat(file.fileno()).st_size) != saved["bytes"]:
                    fault = f"it has {size:,} bytes, not {saved['bytes']:,}"
                    raise Damaged(f"{path} is damaged: {fault}")
                while count := file.readinto(buffer):
                    checksum = zlib.crc32(buffer[:count], checksum)
            if saved["crc32"] != f"{checksum:08x}":
                raise Damaged(f"{path} is damaged: its checksum differs")


def key_of(state: str, name: str, start: Sequence[int]) -> str:
    """What a box is called inside its safetensors file."""
    return f"{state}/{name}/{','.join(map(str, start))}"


def _manifest_of(fields: dict[str, Any], version: int) -> Manifest:
    """Migrates the fields of an older version, and checks them."""
    if version < 2:  # which had one list of states for all tensors, and no recipes
        states, progress = fields.pop("states"), fields["progress"]
        progress["optimizer_steps"] = progress.pop("adam_steps")
        fields |= {"recipe": None, "has_optimizer_states": len(states) > 1}
        for tensor in fields["tensors"].values():
            tensor |= {"rule": "AdamW", "states": states}
    if not fields.keys() & {"run", "health"}:
        unknown = _keys(None, "best last_batch good on_trial")
        fields |= {"run": "", "health": {"losses": [], "norms": [], "rollbacks": []} | unknown}
    if version < 3:  # which stored the model's flags
        fields["model"] = msgspec.to_builtins(spec_of_stored_flags(fields.pop("architecture")))
    _check(fields)
    fields["model"] = msgspec.convert(fields["model"], ModelSpec)
    if 0 in (fields["progress"]["schedule_batch_size"], fields["flags"].get("global_batch_size")):
        raise Mismatch("its batch size is 0")
    used = {box[0] for tensor in fields["tensors"].values() for box in tensor["boxes"]}
    if used - set(fields["files"]) or not all(map(PLAIN_NAME.fullmatch, fields["files"])):
        raise Mismatch("it names a file outside its folder")
    return Manifest(**fields)


def _check(value: Any, schema: Any = SCHEMA, place: str = "manifest") -> None:
    if isinstance(schema, tuple):
        try:
            _check(value, schema[0], place)
        except Mismatch:
            _check(value, schema[1], place)
    elif isinstance(schema, dict) and isinstance(value, dict):
        for key in (schema.keys() - {str}) | value.keys():
            _check(value.get(key, ...), schema.get(key, schema.get(str)), f"{place}.{key}")
    elif isinstance(schema, list) and isinstance(value, list):
        if len(schema) not in (1, len(value)):
            raise Mismatch(f"{place} has {len(value)} entries, not {len(schema)}")
        for entry, its_schema in zip(value, cycle(schema)):
            _check(entry, its_schema, place)
    elif isinstance(schema, set):
        if not isinstance(value, str) or value not in schema:
            raise Mismatch(f"{place} is not one of {', '.join(sorted(schema))}")
    elif isinstance(schema, dict | list | None) or not isinstance(value, schema):
        raise Mismatch(f"{place:.200} is {'missing' if value is ... else 'of the wrong kind'}")
    elif schema is not object and isinstance(value, NUMBER):
        is_count = not issubclass(float, schema)
        if not (0 <= value <= COUNT if is_count else abs(value) <= sys.float_info.max):
            raise Mismatch(f"{place:.200} is out of range")
