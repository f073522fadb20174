"""`Url`: a file or folder in a store, with the methods of `pathlib.Path` that a store can have."""

import contextlib
import errno
import io
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple, TypeVar

from megatron_lite.credentials import Login, login_for, query_for
from megatron_lite.messages import UserError
from megatron_lite.storage.s3 import S3Store
from megatron_lite.storage.store import S3_SCHEMES, WEB_SCHEMES, Store, StoreError, concurrently

T = TypeVar("T")

BUFFER_BYTES = 2**23  # that one request fetches, of a file that is read in order

# Each of fsspec's libraries has its own names for these.
_ETAG_KEYS = ("ETag", "etag")
_TIME_KEYS = ("LastModified", "mtime", "last_modified", "Last-Modified", "created")


class Entry(NamedTuple):
    """What a store says about one file or folder."""

    is_folder: bool
    size: int
    etag: str  # changes whenever the content does; empty if the store has none
    modified: Any  # in the store's own form, or None

    @classmethod
    def of(cls, info: dict[str, Any]) -> "Entry":
        """The entry for a result of fsspec's `info`."""
        etag = next((info[key] for key in _ETAG_KEYS if info.get(key)), "")
        modified = next((info[key] for key in _TIME_KEYS if info.get(key)), None)
        is_folder = info["type"] == "directory"
        return cls(is_folder, info.get("size") or 0, str(etag).strip('"'), modified)

    @property
    def version(self) -> str:
        """A text that changes with the file, as nearly as the store lets on."""
        return f"{self.size} {self.etag or self.modified}"

    @property
    def identity(self) -> str:
        """The version, as a cache's key. If the store shows no change but of size, none matches."""
        if self.etag or self.modified:
            return self.version
        return os.urandom(16).hex()

    @property
    def seconds(self) -> float | None:
        """When the file was written, by the store's clock, if the store says."""
        if isinstance(self.modified, datetime):
            return self.modified.timestamp()
        if isinstance(self.modified, int | float):
            return self.modified
        return None


@dataclass(frozen=True, order=True)
class Url:
    """A place in a store. It holds no credentials, so it may be logged and stored.

    It has no `__fspath__` on purpose: code that would take it for a local path fails at once.
    """

    root: str  # the scheme with the bucket or host, as in "s3://lab"
    key: PurePosixPath  # the rest, which begins with a slash

    def __str__(self) -> str:
        return self.root + str(self.key).rstrip("/")

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    # Names, as pathlib has them

    def __truediv__(self, name: str | PurePosixPath) -> "Url":
        return Url(self.root, self.key / name)

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def stem(self) -> str:
        return self.key.stem

    @property
    def suffix(self) -> str:
        return self.key.suffix

    @property
    def parent(self) -> "Url":
        return Url(self.root, self.key.parent)

    @property
    def parents(self) -> list["Url"]:
        return [Url(self.root, parent) for parent in self.key.parents]

    def with_name(self, name: str) -> "Url":
        return Url(self.root, self.key.with_name(name))

    def with_suffix(self, suffix: str) -> "Url":
        return Url(self.root, self.key.with_suffix(suffix))

    def resolve(self) -> "Url":
        return self

    def absolute(self) -> "Url":
        return self

    def is_symlink(self) -> bool:
        return False

    # Looking

    def entry(self) -> Entry:
        """What the store says about this place now. Raises FileNotFoundError if it has nothing."""
        return Entry.of(self._call("read", lambda files, path: files.info(path)))

    def require_unchanged(self, entry: Entry) -> None:
        """Refuse to go on with what was read, if the file is no longer as `entry` describes it."""
        now = self._entry_if_any()
        if now is None or now.version != entry.version:
            raise changed_while_read(self)

    def exists(self) -> bool:
        return self._entry_if_any() is not None

    def is_file(self) -> bool:
        entry = self._entry_if_any()
        return entry is not None and not entry.is_folder

    def is_dir(self) -> bool:
        entry = self._entry_if_any()
        return entry is not None and entry.is_folder

    def entries(self) -> dict[str, Entry]:
        """What is in this folder, by name. To a store, a missing folder is an empty one."""
        listing = self._list(lambda files, path: files.ls(path, detail=True))
        return {name: entry for name, entry in listing.items() if "/" not in name}

    def files_below(self) -> dict[str, Entry]:
        """Every file in this folder and in those below it, by its path from here."""
        listing = self._list(lambda files, path: files.find(path, detail=True).values())
        return {name: entry for name, entry in listing.items() if not entry.is_folder}

    def iterdir(self) -> Iterator["Url"]:
        return (self / name for name in self.entries())

    def glob(self, pattern: str) -> Iterator["Url"]:
        def matches(files: Any, path: str) -> Any:
            return files.glob(f"{path}/{pattern}", detail=True).values()

        return (self / name for name in self._list(matches))

    def rglob(self, pattern: str) -> Iterator["Url"]:
        return self.glob(f"**/{pattern}")

    # Reading

    def read_bytes(self) -> bytes:
        """The whole file. Only for a file that is known to be small."""
        return self._call("read", lambda files, path: files.cat_file(path))

    def read_range(self, start: int, end: int) -> bytes:
        """The file's bytes from `start`, up to but not including `end`, which it must reach."""
        if start == end:
            return b""
        content = self._call("read", lambda files, path: files.cat_file(path, start=start, end=end))
        if len(content) > end - start:
            raise StoreError(
                f"the server of {self} sends no parts of a file; download it, and give its path"
            )
        if len(content) < end - start:
            raise changed_while_read(self)
        return content

    def open(self, mode: str = "rb", buffering: int | None = None) -> io.BufferedReader:
        """The file as a seekable stream, which fetches what is read and refuses to mix versions."""
        assert mode == "rb", "a store takes whole files, from `write_bytes` or `upload`"
        return io.BufferedReader(_Ranges(self), buffering or BUFFER_BYTES)

    # Writing. A file appears whole, or not at all.

    def write_bytes(self, content: bytes) -> None:
        self._make_parent()
        self._call("write", lambda files, path: files.pipe_file(path, content))

    def create(self, content: bytes) -> bool:
        """Write a small file unless there is one, by a conditional write. False if there is.

        No other writer may have the same `content`, by which a write is known if its reply is lost.
        """
        self._make_parent()
        try:
            self._call("write", lambda files, path: files.pipe_file(path, content, mode="create"))
        except StoreError:
            # Stores word the refusal in several ways, so the file itself decides.
            if not self.exists():
                raise
            return self.read_bytes() == content
        return True

    def upload(self, file: Path) -> None:
        """Make this a copy of a local file. A large one goes in several parts at once."""
        self._require_writable("write")
        self._make_parent()
        self.store.upload(file, str(self), self._path)

    def copy_to(self, target: "Url") -> None:
        """Have the store copy this file to another place in it."""
        target._make_parent()
        self._call("copy", lambda files, path: files.cp_file(path, target._path), is_long=True)

    def unlink(self, missing_ok: bool = True) -> None:
        """Delete the file. A missing one is no error, since a request may have been repeated."""
        with contextlib.suppress(FileNotFoundError):
            self._call("delete", lambda files, path: files.rm_file(path))

    def delete_tree(self) -> None:
        """Delete this folder, with all that is in it or was still being uploaded to it."""
        concurrently(Url.unlink, [self / name for name in self.files_below()])
        self.store.remove_emptied_folder(self._path)

    def abort_uploads(self) -> None:
        """Drop the uploads to this folder that were begun and never ended."""
        self.store.abort_uploads(self._path)

    @property
    def store(self) -> Store:
        return store_at(self.root, login_for(str(self)))

    @property
    def is_read_only(self) -> bool:
        """Whether this is on a web server, to which nothing is ever written."""
        return self.root.partition(":")[0] in WEB_SCHEMES

    @property
    def _path(self) -> str:
        """This place as its fsspec filesystem names it."""
        return self.store.filesystem._strip_protocol(str(self))

    def _call(self, verb: str, request: Callable[[Any, str], T], is_long: bool = False) -> T:
        """Send `request(filesystem, path)` for this place, with retries."""
        if verb not in ("read", "list"):
            self._require_writable(verb)
        path = self._path
        query = query_for(str(self))
        if query and verb == "read":
            path += f"?{query}"
        store = self.store
        return store.call(verb, self, lambda: request(store.filesystem, path), is_long)

    def _require_writable(self, verb: str) -> None:
        if self.is_read_only:
            raise StoreError(f"cannot {verb} {self}, as a web server is only read; give a bucket")

    def _list(self, request: Callable[[Any, str], Any]) -> dict[str, Entry]:
        """The entries that a listing gives below this folder, by their paths from it."""
        try:
            infos = self._call("list", lambda files, path: list(request(files, path)))
        except FileNotFoundError:
            return {}
        prefix = self._path.rstrip("/") + "/"
        entries = {}
        for info in sorted(infos, key=lambda info: info["name"]):
            name = info["name"].removeprefix(prefix).rstrip("/")
            # Consoles mark a folder by an empty key with a slash. A key with ".." could lead a copy
            # out of its folder.
            is_marker = info["name"].endswith("/") and info["type"] != "directory"
            is_plain = not {"", ".", ".."}.intersection(name.split("/"))
            if info["name"].startswith(prefix) and is_plain and not is_marker:
                entries[name] = Entry.of(info)
        return entries

    def _entry_if_any(self) -> Entry | None:
        # fsspec's own `exists` and `isfile` take some failures of the store for a missing file.
        try:
            return self.entry()
        except FileNotFoundError:
            return None

    def _make_parent(self) -> None:
        if self.store.has_folders:
            self.parent._call("write", lambda files, path: files.makedirs(path, exist_ok=True))


AnyPath = Path | Url


class _Ranges(io.RawIOBase):
    """A file in a store as an unbuffered stream, in which each read is one ranged request."""

    def __init__(self, url: Url) -> None:
        self.name = str(url)
        self._url = url
        self._entry = url.entry()
        self.size = self._entry.size
        self._position = 0
        if self._entry.is_folder:
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), self.name)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def readall(self) -> bytes:
        return self._take(self.size)

    def readinto(self, buffer: Any) -> int:
        content = self._take(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def _take(self, count: int) -> bytes:
        start = self._position
        end = min(start + count, self.size)
        if start >= end:
            return b""
        content = self._url.read_range(start, end)
        is_whole_file = len(content) == self.size
        if not is_whole_file:
            self._url.require_unchanged(self._entry)
        self._position = end
        return content


def store_at(root: str, login: Login | None) -> Store:
    """The one `Store` of a bucket or host. A forked process gets connections of its own."""
    # Without the lock, each thread of a first burst would connect, and ask for credentials.
    with _lock_of_process(os.getpid()):
        return _store_of_process(root, login, os.getpid())


@cache
def _lock_of_process(process: int) -> contextlib.AbstractContextManager[bool]:
    return threading.RLock()


@cache
def _store_of_process(root: str, login: Login | None, process: int) -> Store:
    if root.partition(":")[0] in S3_SCHEMES:
        return S3Store(root, login)
    return Store(root, login)


def size_of(file: IO[bytes]) -> int:
    """The size of a file that a `Path` or a `Url` has opened. That of a pipe is 0."""
    raw = getattr(file, "raw", None)
    if isinstance(raw, _Ranges):
        return raw.size
    return os.fstat(file.fileno()).st_size


def changed_while_read(path: AnyPath) -> UserError:
    """The error for a file that was replaced after a job had begun to read it."""
    return UserError(
        f"{path} was changed while this job was reading it, and none of its new content was used; "
        "restore it if it differs, and start again"
    )
