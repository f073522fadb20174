"""PREFIX.tokenizer: the small JSON file that says which tokenizer wrote a dataset.

It also holds a signature of the dataset, and is ignored once another tool has replaced the dataset.
"""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import msgspec

from megatron_lite.files import read_ends
from megatron_lite.limits import parse_json, read_at_most
from megatron_lite.messages import UserError, log
from megatron_lite.storage import AnyPath, as_path, file_of_prefix
from megatron_lite.tokenizer.base import PATH_FIELDS, Tokenizer
from megatron_lite.tokenizer.build import build_tokenizer, config_from

SUFFIX = ".tokenizer"
VERSION = 2
_READABLE_VERSIONS = (1, 2)  # version 1 has the same fields, and never a chat template
_SIGNED_BYTES = 2**16  # at each end of each file


@dataclass(frozen=True)
class TokenizerRecord:
    """What a dataset records about the tokenizer that wrote it."""

    name: str
    fingerprint: str
    vocab_size: int
    eod: int
    settings: dict[str, Any]  # `Tokenizer.settings`, with absolute paths

    @property
    def chat_template(self) -> str:
        """The template that the dataset's conversations were written with; empty for plain text."""
        return str(self.settings.get("chat_template", ""))

    def rebuild(self) -> Tokenizer | None:
        """Build the recorded tokenizer again. Returns None if its files are gone or changed."""
        try:
            tokenizer = build_tokenizer(config_from(self.settings))
        except UserError:
            return None
        return tokenizer if self.is_read_by(tokenizer) else None

    def is_read_by(self, tokenizer: Tokenizer) -> bool:
        """Whether the dataset's ids mean the same to a tokenizer, which may have further tokens."""
        if self.fingerprint == tokenizer.fingerprint:
            return True
        if not 0 < self.vocab_size < 2**31:  # a damaged record
            return False
        return self.fingerprint == tokenizer.fingerprint_of_first(self.vocab_size)


def record_of(tokenizer: Tokenizer) -> TokenizerRecord:
    """The record to keep beside a dataset that this tokenizer writes."""
    settings = tokenizer.settings
    for name in settings.keys() & PATH_FIELDS:
        path = as_path(settings[name])
        if path.exists():  # otherwise it is a name on the hub
            settings[name] = str(path.absolute())
    return TokenizerRecord(
        name=tokenizer.name,
        fingerprint=tokenizer.fingerprint,
        vocab_size=tokenizer.vocab_size,
        eod=tokenizer.eod,
        settings=settings,
    )


def write_record(prefix: str | Path, record: TokenizerRecord) -> None:
    """Write PREFIX.tokenizer for a dataset whose .bin and .idx are complete."""
    content = {"version": VERSION, "dataset": _signature(prefix), **asdict(record)}
    Path(f"{prefix}{SUFFIX}").write_text(json.dumps(content, indent=2) + "\n")


def read_record(prefix: str | AnyPath) -> TokenizerRecord | None:
    """Read a dataset's record. Returns None if there is none, or if it describes other files."""
    path = file_of_prefix(prefix, SUFFIX)
    if not path.is_file():
        return None
    try:
        content = parse_json(read_at_most(path))
        if content["version"] not in _READABLE_VERSIONS:
            raise UserError(f"{path} has version {content['version']}; upgrade megatron_lite")
        if content["dataset"] != _signature(prefix):
            return None
        return msgspec.convert(content, TokenizerRecord)
    except (ValueError, TypeError, KeyError, msgspec.ValidationError):
        raise UserError(f"{path} is damaged; delete it to use the dataset unchecked") from None


def check_dataset_tokenizer(prefix: str | AnyPath, tokenizer: Tokenizer) -> None:
    """Refuse a dataset whose record says that a tokenizer with other ids wrote it."""
    if not tokenizer.fingerprint:  # a stand-in, which takes the ids of any tokenizer
        return
    record = read_record(prefix)
    if record is None:
        return
    if not record.is_read_by(tokenizer):
        raise UserError(
            f"{prefix} was written with {record.name}, whose ids mean other tokens than those of "
            f"{tokenizer.name}; give that tokenizer, preprocess again with this one, or delete "
            f"{prefix}{SUFFIX} to go on unchecked"
        )
    if record.eod != tokenizer.eod:
        message = "%s was written with %d as the end of document, but %s has %d"
        log.warning(message, prefix, record.eod, tokenizer.name, tokenizer.eod)


def _signature(prefix: str | AnyPath) -> str:
    """A digest of the size and both ends of a dataset's files, which is quick at any size."""
    digest = hashlib.sha256()
    for suffix in (".idx", ".bin"):
        size, ends = read_ends(file_of_prefix(prefix, suffix), _SIGNED_BYTES)
        digest.update(str(size).encode() + ends)
    return digest.hexdigest()[:16]
