"""Where tokenizers, hub files and optional libraries come from, with a message when they do not."""

import importlib
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from megatron_lite.files import read_text
from megatron_lite.limits import TABLE_BYTES, read_at_most
from megatron_lite.messages import UserError, first_line, log

LFS_POINTER = b"version https://git-lfs"
HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
RANK_FILE = re.compile(rb"(\xef\xbb\xbf)?([A-Za-z0-9+/]+=* \d+\r?\n){8}")
_JINJA = re.compile(r"\{[{%]")


class Absent(UserError):
    """The hub, or a mirror of it, says that it has no such file."""


@dataclass
class ModelFolder:
    """A user's folder, or one revision of a hub model, whose files are fetched as they are used."""

    path: Path
    model: str | None = None  # its name on the hub
    _is_unreachable: bool = field(default=False, compare=False)

    @classmethod
    def find(cls, name: str, files: Sequence[str], remedy: str) -> "ModelFolder":
        """The path, if it exists or could name no model. Else the hub must have one of `files`."""
        if (path := Path(name).expanduser()).exists() or not HUB_NAME.fullmatch(name):
            return cls(path)
        for file in files[:-1]:
            with suppress(Absent):
                return cls(download(name, file, remedy).parent, name)
        return cls(download(name, files[-1], remedy).parent, name)

    def first_of(self, *names: str) -> Path | None:
        """The first of these files that is at hand, or else the first that the hub has."""
        found = next((path for name in names if (path := self.path / name).exists()), None)
        if found or not self.model or self._is_unreachable:
            return found
        for name in names:
            try:
                return download(self.model, name, "going on with its cached files", self.path.name)
            except Absent:
                continue
            except UserError as error:
                log.warning("%s", error)
                self._is_unreachable = True
                break
        return None


def import_extra(module: str, purpose: str, extra: str = "data") -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{purpose} needs {module} ({error}); run: pip install 'megatron_lite[{extra}]'"
        ) from None


def refuse_lfs_pointer(start: bytes, name: object) -> None:
    if start.startswith(LFS_POINTER):
        raise UserError(f"{name} is a Git LFS pointer, and not the file; run: git lfs pull")


def refuse_rank_file(content: bytes, path: object) -> None:
    if RANK_FILE.match(content):
        raise UserError(
            f"--tokenizer-model {path} is a tiktoken file of base64 ranks, like Llama 3's, whose "
            "special tokens follow its ranks; give --tokenizer-type HuggingFaceTokenizer. "
            "TikTokenizer reads a JSON list, and puts special tokens first"
        )


def read_file(path: str | Path | None, flag: str, most: int = TABLE_BYTES) -> bytes:
    try:
        content = read_at_most(Path(os.path.expanduser(path or "")), most)
    except OSError as error:
        raise UserError(f"{flag} {path}: {error.strerror}; give the tokenizer's file") from None
    refuse_lfs_pointer(content, f"{flag} {path}")
    return content


def read_template(given: str) -> str:
    """`--chat-template` gives a template itself, as in Megatron, or its file."""
    if _JINJA.search(given):
        return given
    try:
        template = read_text(Path(given).expanduser())
    except OSError as error:
        raise UserError(f"--chat-template {given}: {error.strerror}; give a Jinja file") from None
    if not _JINJA.search(template) or "\0" in template or given.endswith(".json"):
        raise UserError(f"--chat-template {given} is no Jinja template; give a file of just that")
    return template


def download(model: str, name: str, remedy: str, revision: str | None = None) -> Path:
    """A file of a hub model. Of the ranks that share a cache, one asks for what it lacks."""
    hub = import_extra("huggingface_hub", f"{model} is no folder here, and the hub")

    def cached() -> Any:
        found = hub.try_to_load_from_cache(model, name, revision=revision)
        # The cache notes absent files too, but only a fixed revision cannot gain one later.
        return found if revision or isinstance(found, str) else None

    try:
        if not (found := cached()):
            lock = Path(hub.constants.HF_HUB_CACHE, ".locks", "megatron_lite", f"{model}.lock")
            lock.parent.mkdir(parents=True, exist_ok=True)
            with hub.utils.WeakFileLock(lock):
                found = cached() or hub.hf_hub_download(model, name, revision=revision)
    except Exception as error:  # the client passes on those of its HTTP library, which changes
        responses = (getattr(each, "response", None) for each in (error, error.__cause__))
        is_absent = any(getattr(each, "status_code", None) == 404 for each in responses)
        raise (Absent if is_absent else UserError)(
            f"cannot get {name} of {model} from the hub ({first_line(error)}); {remedy}"
        ) from None
    if not isinstance(found, str):
        raise Absent(f"{model} has no {name} at revision {revision}")
    return Path(found)
