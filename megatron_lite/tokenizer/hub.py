"""Fetching a model's files from the Hugging Face Hub, one at a time, unless they are cached.

A job of many ranks then sends the hub one request for a file, and a restart sends none.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

from megatron_lite.messages import UserError, first_line, log
from megatron_lite.storage import AnyPath, Url, as_path
from megatron_lite.tokenizer.extras import import_extra

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


class Absent(UserError):
    """The hub, or a mirror of it, says that it has no such file."""


@dataclass
class ModelFolder:
    """A user's folder, on a disk or in a store, or one revision of a hub model.

    Only the files that are used are fetched.
    """

    path: AnyPath  # for a hub model, its snapshot in the cache, which is named by the revision
    model: str | None = None  # its name on the hub
    _is_unreachable: bool = field(default=False, compare=False)

    @classmethod
    def find(cls, name: str, files: Sequence[str], remedy: str) -> "ModelFolder":
        """The folder that a path or the name of a hub model stands for.

        A name is a path if that exists, or if no model could have it. A hub model must have one of
        `files`, and fetching the first of them fixes the revision.
        """
        path = as_path(name)
        if not _HUB_NAME.fullmatch(name) or path.exists():
            return cls(path)
        for file in files[:-1]:
            with suppress(Absent):
                return cls(download(name, file, remedy).parent, name)
        return cls(download(name, files[-1], remedy).parent, name)

    @property
    def is_remote(self) -> bool:
        """Whether its weights must be downloaded before they can be read."""
        return bool(self.model) or isinstance(self.path, Url)

    def first_of(self, *names: str) -> AnyPath | None:
        """The first of these files that is in the folder, or else the first that the hub has."""
        for name in names:
            if (self.path / name).exists():
                return self.path / name
        if not self.model or self._is_unreachable:
            return None
        revision = self.path.name
        for name in names:
            try:
                return download(self.model, name, "going on with its cached files", revision)
            except Absent:
                continue
            except UserError as error:
                log.warning("%s", error)
                self._is_unreachable = True
                break
        return None

    def require_own(self, path: AnyPath) -> None:
        """Refuse a path that is no plain file of this folder, before it is copied to an export.

        A cloned model may hold a link to any file of the user's. In the hub's cache every file is
        a link, but one that the hub's client made.
        """
        folder = self.path.resolve()
        if not path.is_file():
            raise UserError("it is not a file")
        if isinstance(folder, Url):  # a store has no links
            return
        is_in_cache = bool(self.model) or folder.match("models--*/snapshots/*")
        if not is_in_cache and path.resolve().parent != folder:
            raise UserError("it is a link to another folder")


def download(model: str, name: str, remedy: str, revision: str | None = None) -> Path:
    """The path of a hub model's file in the cache, to which it is downloaded if it is missing.

    Raises `Absent` if the model has no such file, and `UserError` if the hub cannot be asked.
    """
    hub = import_extra("huggingface_hub", f"{model} is no folder here, and the hub")
    try:
        found = _look_in_cache(hub, model, name, revision)
        if found is None:
            found = _download_once(hub, model, name, revision)
    except Exception as error:  # the client passes on those of its HTTP library, which changes
        message = f"cannot get {name} of {model} from the hub ({first_line(error)}); {remedy}"
        if _is_not_found(error):
            raise Absent(message) from None
        raise UserError(message) from None
    if not isinstance(found, str):
        raise Absent(f"{model} has no {name} at revision {revision}")
    return Path(found)


def _look_in_cache(hub: ModuleType, model: str, name: str, revision: str | None) -> object:
    """A file's cached path as a string, the cache's note that it is absent, or else None."""
    found = hub.try_to_load_from_cache(model, name, revision=revision)
    if isinstance(found, str):
        return found
    # Only a fixed revision cannot gain a file later, so only there does a note of absence count.
    return found if revision else None


def _download_once(hub: ModuleType, model: str, name: str, revision: str | None) -> object:
    """Download a file under a lock, so that only one of the ranks that share a cache asks."""
    lock = Path(hub.constants.HF_HUB_CACHE, ".locks", "megatron_lite", f"{model}.lock")
    lock.parent.mkdir(parents=True, exist_ok=True)
    with hub.utils.WeakFileLock(lock):
        found = _look_in_cache(hub, model, name, revision)
        if found is None:
            found = hub.hf_hub_download(model, name, revision=revision)
    return found


def _is_not_found(error: Exception) -> bool:
    """Whether an error of the hub's client, or its cause, is an HTTP 404."""
    for cause in (error, error.__cause__):
        response = getattr(cause, "response", None)
        if getattr(response, "status_code", None) == 404:
            return True
    return False
