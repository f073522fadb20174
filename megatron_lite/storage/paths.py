"""Functions of paths that serve a disk and a store alike, and reading a user's text as either."""

import glob as local_glob
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import TypeVar
from urllib.parse import unquote

from megatron_lite.credentials import UnusableQuery, take_credentials
from megatron_lite.messages import UserError
from megatron_lite.storage.store import concurrently
from megatron_lite.storage.url import AnyPath, Url

T = TypeVar("T")
Named = TypeVar("Named", bound=str | AnyPath)  # a path, or the text that names one

# One slash is matched too, since pathlib drops the second. fsspec chains its schemes with "::".
_SCHEME = re.compile(r"(?P<scheme>[A-Za-z][A-Za-z0-9+.-]+(::[A-Za-z0-9+.-]+)*):/(?P<slash>/?)")
_LOCAL_SCHEMES = ("file", "local")


def for_each(function: Callable[[Named], T], paths: Sequence[Named]) -> list[T]:
    """A function's result for each path. Those in a store go at once, since each mostly waits."""
    if any(map(is_url, paths)):
        return concurrently(function, paths)
    return [function(path) for path in paths]


def has_scheme(text: str) -> bool:
    """Whether a text begins like a URL, be that a sound one or not."""
    return _SCHEME.match(text) is not None


def is_url(name: object) -> bool:
    """Whether a path, or a text that names one, is in a store and not on this machine."""
    return isinstance(name, Url) or (isinstance(name, str) and isinstance(as_path(name), Url))


def as_path(name: str | os.PathLike[str] | Url) -> AnyPath:
    """A user's name for a file as a `Url`, or else as a `Path` with `~` expanded."""
    if isinstance(name, Url):
        return name
    text = os.fspath(name)
    start = _SCHEME.match(text)
    if not start:
        return Path(os.path.expanduser(text))
    scheme = start["scheme"].lower()
    if scheme in _LOCAL_SCHEMES:
        return Path(unquote(text.partition(":")[2].removeprefix("//")))
    if not start["slash"]:
        raise UserError(
            f"a URL that begins with {scheme}:/ lacks a slash; write {scheme}://, and give it as "
            "text, since pathlib drops that slash"
        )
    text = without_credentials(scheme + text[len(scheme) :])
    if "::" in scheme or re.search(r"::\w+://", text):
        raise UserError(f"{text} is a chain of URLs, which is not read; give the store's own URL")
    host, _, key = text.partition("://")[2].partition("/")
    return Url(f"{scheme}://{host}", PurePosixPath(os.path.normpath("/" + key.lstrip("/"))))


def file_of_prefix(prefix: str | AnyPath, suffix: str) -> AnyPath:
    """The file whose name is a prefix and a suffix, such as a dataset's index.

    A bare bucket or host counts as a folder, since the suffix would make it the name of another.
    """
    place = as_path(prefix)
    if isinstance(place, Url) and not place.name:
        return place / suffix
    return as_path(f"{prefix}{suffix}")


def without_credentials(text: str) -> str:
    """A text with the credentials taken out of its URLs, which can still be opened with them."""
    try:
        return take_credentials(text)
    except UnusableQuery as error:
        raise UserError(str(error)) from None


def absolute(name: str | AnyPath) -> str:
    """A file's name as it reads from any working folder: `os.path.abspath`, or else its URL."""
    path = as_path(name)
    return str(path) if isinstance(path, Url) else os.path.abspath(path)


def real(name: str | AnyPath) -> str:
    """The one name that all names of a file share: `os.path.realpath`, or else its URL."""
    path = as_path(name)
    return str(path) if isinstance(path, Url) else os.path.realpath(path)


def relative(name: str | AnyPath, folder: str | AnyPath) -> str:
    """A file's name as it reads from a folder, or else its `real` one, if no path leads there."""
    path = as_path(real(name))
    start = as_path(real(folder))
    if isinstance(path, Path) and isinstance(start, Path):
        return os.path.relpath(path, start)
    if isinstance(path, Url) and isinstance(start, Url) and path.root == start.root:
        return os.path.relpath(path.key, start.key)
    return str(path)


def glob(pattern: str, recursive: bool = False) -> list[AnyPath]:
    """The files and folders that a pattern matches, on a disk or in a store, in no set order."""
    path = as_path(pattern)
    if isinstance(path, Path):
        return [Path(name) for name in local_glob.glob(str(path), recursive=recursive)]
    if not local_glob.has_magic(str(path.key)):
        return [path] if path.exists() else []
    folder = next(parent for parent in path.parents if not local_glob.has_magic(str(parent.key)))
    matches = folder.glob(str(path.key.relative_to(folder.key)))
    return [match for match in matches if not _is_hidden_from(path, match)]


def _is_hidden_from(pattern: Url, match: Url) -> bool:
    """Whether a wildcard has matched a name that begins with a dot, as none does on a disk."""
    return any(part.startswith(".") and part not in pattern.key.parts for part in match.key.parts)
