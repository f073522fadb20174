"""PREFIX.tokenizer: the small JSON file that says which tokenizer wrote a dataset.

It also holds a signature of the dataset, and counts for nothing once another tool has replaced it.
"""

import hashlib
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from megatron_lite.limits import parse_json, read_at_most
from megatron_lite.messages import UserError, log
from megatron_lite.tokenizer import Tokenizer, build_tokenizer, config_from
from megatron_lite.tokenizer.base import PATH_FIELDS

SUFFIX = ".tokenizer"
VERSION = 2  # which adds the chat template, and conversations; plain text is written as 1
_SIGNED_BYTES = 2**16


@dataclass(frozen=True)
class TokenizerRecord:
    name: str
    fingerprint: str
    vocab_size: int
    eod: int
    settings: dict[str, Any]

    @property
    def chat_template(self) -> str:
        return str(self.settings.get("chat_template", ""))

    def rebuild(self) -> Tokenizer | None:
        """The tokenizer, if its files are still where they were and as they were."""
        try:
            tokenizer = build_tokenizer(config_from(self.settings))
        except UserError:
            return None
        return tokenizer if self.is_read_by(tokenizer) else None

    def is_read_by(self, tokenizer: Tokenizer) -> bool:
        """Further tokens, past those that wrote the dataset, change none of its ids."""
        return self.fingerprint == tokenizer.fingerprint or (
            0 < self.vocab_size < 2**31
            and self.fingerprint == tokenizer.fingerprint_of_first(self.vocab_size)
        )


def record_of(tokenizer: Tokenizer) -> TokenizerRecord:
    settings = tokenizer.settings
    for name in settings.keys() & PATH_FIELDS:
        if (path := Path(settings[name]).expanduser()).exists():  # else it is a name on the hub
            settings[name] = str(path.absolute())
    return TokenizerRecord(
        tokenizer.name, tokenizer.fingerprint, tokenizer.vocab_size, tokenizer.eod, settings
    )


def write_record(prefix: str | Path, record: TokenizerRecord) -> None:
    content = {
        "version": VERSION if record.chat_template else 1,
        "dataset": _signature(prefix),
    } | asdict(record)
    Path(f"{prefix}{SUFFIX}").write_text(json.dumps(content, indent=2) + "\n")


def read_record(prefix: str | Path) -> TokenizerRecord | None:
    """The record of this very dataset. None if there is no file, or it describes an earlier one."""
    path = Path(f"{prefix}{SUFFIX}")
    if not path.is_file():
        return None
    try:
        content = parse_json(read_at_most(path))
        if content["version"] not in (1, VERSION):
            raise UserError(f"{path} has version {content['version']}; upgrade megatron_lite")
        if content["dataset"] != _signature(prefix):
            return None
        return TokenizerRecord(
            content["name"],
            content["fingerprint"],
            int(content["vocab_size"]),
            int(content["eod"]),
            dict(content["settings"]),
        )
    except (ValueError, TypeError, KeyError, OverflowError):
        raise UserError(f"{path} is damaged; delete it to use the dataset unchecked") from None


def check_dataset_tokenizer(prefix: str | Path, tokenizer: Tokenizer) -> None:
    record = read_record(prefix) if tokenizer.fingerprint else None  # none: ids of any tokenizer
    if record and not record.is_read_by(tokenizer):
        raise UserError(
            f"{prefix} was written with {record.name}, whose ids mean other tokens than those of "
            f"{tokenizer.name}; give that tokenizer, preprocess again with this one, or delete "
            f"{prefix}{SUFFIX} to go on unchecked"
        )
    if record and record.eod != tokenizer.eod:
        message = "%s was written with %d as the end of document, but %s has %d"
        log.warning(message, prefix, record.eod, tokenizer.name, tokenizer.eod)


def _signature(prefix: str | Path) -> str:
    """Sizes and both ends of each file: quick at any size, and the same after a copy."""
    digest = hashlib.sha256()
    for suffix in (".idx", ".bin"):
        with open(f"{prefix}{suffix}", "rb") as file:
            size = os.fstat(file.fileno()).st_size
            digest.update(b"%d" % size + file.read(_SIGNED_BYTES))
            file.seek(max(0, size - _SIGNED_BYTES))
            digest.update(file.read())
    return digest.hexdigest()[:16]
