"""Where tokenizers, hub files and optional libraries come from, with a message when they do not."""

import importlib
import os
from pathlib import Path
from types import ModuleType
from typing import Any

from megatron_lite.limits import TABLE_BYTES, read_at_most
from megatron_lite.messages import UserError, first_line

LFS_POINTER = b"version https://git-lfs"


def import_extra(module: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{purpose} needs {module} ({error}); run: pip install 'megatron_lite[data]'"
        ) from None


def refuse_lfs_pointer(start: bytes, name: object) -> None:
    if start.startswith(LFS_POINTER):
        raise UserError(f"{name} is a Git LFS pointer, and not the file; run: git lfs pull")


def read_file(path: str | Path | None, flag: str, most: int = TABLE_BYTES) -> bytes:
    try:
        content = read_at_most(Path(os.path.expanduser(path or "")), most)
    except OSError as error:
        raise UserError(f"{flag} {path}: {error.strerror}; give the tokenizer's file") from None
    refuse_lfs_pointer(content, f"{flag} {path}")
    return content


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
        if isinstance(found, str):
            return Path(found)
    except Exception as error:  # the client passes on those of its HTTP library, which changes
        if not revision or getattr(getattr(error, "response", None), "status_code", None) != 404:
            raise UserError(
                f"cannot get {name} of {model} from the hub ({first_line(error)}); {remedy}"
            ) from None
    raise FileNotFoundError(f"{model} has no {name} at revision {revision}")
