"""Local copies of what is in a store, for code that needs a real file: to map it, or to append."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from megatron_lite.messages import UserError, log
from megatron_lite.storage.store import checking, concurrently
from megatron_lite.storage.url import BUFFER_BYTES, AnyPath, Entry, Url

PUSH_SECONDS = 30
# A file is uploaded whole, so a long one is uploaded less often, to stay below this rate.
_PUSHED_BYTES_PER_SECOND = 2**20
_CONCURRENT_DOWNLOADS = 6  # of files, and of the ranges of each
_UNFINISHED = ".unfinished-"

IsWanted = Callable[[str], bool]  # takes a file's path from the folder that is copied


def cache_home() -> Path:
    """The folder on this machine for what can be fetched or built again."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "megatron_lite")


def local_copy(path: AnyPath, is_wanted: IsWanted = lambda name: True) -> Path:
    """A local path as it is, or else a copy in the cache of a store's file or folder.

    Of a folder, only the wanted files are fetched. A file that is there and unchanged is not
    fetched again, and the processes of a machine share the work.
    """
    if isinstance(path, Path):
        return path
    entry = path.entry()
    files = {"": entry}
    if entry.is_folder:
        files = {name: file for name, file in path.files_below().items() if is_wanted(name)}
    return _cached_copy(path, files)


def local_copy_among(file: AnyPath, is_wanted: IsWanted) -> Path:
    """Do as `local_copy` for a file, and put the wanted files of its folder beside the copy."""
    if isinstance(file, Path) or file.is_read_only:  # a web server lists no folders
        return local_copy(file)
    files = {file.name: file.entry()}
    for name, entry in file.parent.entries().items():
        if is_wanted(name) and not entry.is_folder:
            files[name] = entry
    return _cached_copy(file.parent, dict(sorted(files.items()))) / file.name


def _cached_copy(path: Url, files: dict[str, Entry]) -> Path:
    """The cache's copy of these files of a folder. A file that is alone has an empty name."""
    with _folder_for(path, files) as folder:
        copy = folder / (path.name or "bucket")
        if "" not in files:
            copy.mkdir(exist_ok=True)
        missing = [name for name in files if not (copy / name).exists()]
        concurrently(
            lambda name: download(path / name, copy / name), missing, _CONCURRENT_DOWNLOADS
        )
    return copy


def local_range(url: Url, entry: Entry, start: int, end: int) -> Path:
    """A copy in the cache of some bytes of a store's file, whose version `entry` gives."""
    with _folder_for(url, {"": entry}) as folder:
        copy = folder / f"{start}-{end}"
        if not copy.exists():
            download(url, copy, entry, start, end)
    return copy


@contextlib.contextmanager
def _folder_for(url: Url, files: dict[str, Entry]) -> Iterator[Path]:
    """Lock the cache's folder for these versions of the files at a URL.

    Each version has its own, because another job may still be reading an earlier copy.
    """
    versions = [(name, file.identity) for name, file in files.items()]
    digest = hashlib.sha256(repr((str(url), versions)).encode()).hexdigest()[:32]
    folder = cache_home() / "downloads" / digest
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(folder / ".lock", "ab") as lock:
        with contextlib.suppress(OSError):  # without locks, each process fetches its own
            fcntl.flock(lock, fcntl.LOCK_EX)
            for leftover in folder.rglob(f"{_UNFINISHED}*"):
                shutil.rmtree(leftover, ignore_errors=True)
        yield folder


def download(
    url: Url, target: Path, entry: Entry | None = None, start: int = 0, end: int | None = None
) -> None:
    """Copy a store's file, or a range of it, to a local one, which appears only when complete."""
    entry = entry or url.entry()
    if end is None:
        end = entry.size
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_UNFINISHED, dir=target.parent) as staging:
        staged = Path(staging, target.name)
        staged.touch()

        def fetch(first: int) -> None:
            content = url.read_range(first, min(first + BUFFER_BYTES, end))
            with open(staged, "r+b") as file:
                file.seek(first - start)
                file.write(content)

        concurrently(fetch, range(start, end, BUFFER_BYTES), most=_CONCURRENT_DOWNLOADS)
        url.require_unchanged(entry)
        with open(staged, "rb") as file:
            os.fsync(file.fileno())
        staged.replace(target)


@contextlib.contextmanager
def scratch_file() -> Iterator[Path]:
    """The path of an empty file in TMPDIR. It has no name there, so not even a kill leaves it."""
    with tempfile.TemporaryFile() as file:
        yield Path(f"/dev/fd/{file.fileno()}")


class Mirror:
    """A local folder whose files a thread copies to a folder of a store, whenever they change.

    It is for logs, which grow, though a store's files cannot. It begins with the store's wanted
    files, unless it `begins_empty`. `require_own` raises a UserError once this job may no longer
    write there.
    """

    def __init__(
        self,
        url: Url,
        is_wanted: IsWanted,
        require_own: Callable[[], None] = lambda: None,
        has_subfolders: bool = True,
        begins_empty: bool = False,
    ) -> None:
        self._url = url
        self._is_wanted = is_wanted
        self._require_own = require_own
        self._temporary = tempfile.TemporaryDirectory(prefix="megatron_lite-")
        self.folder = Path(self._temporary.name)
        if not begins_empty:
            entries = url.files_below() if has_subfolders else url.entries()
            names = [name for name in entries if is_wanted(name) and not entries[name].is_folder]
            concurrently(lambda name: download(url / name, self.folder / name), names)

        self._pushed = self._stamps()
        self._pushing = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._keep_pushing, name="mirror", daemon=True).start()

    def push(self) -> int:
        """Upload the files that have changed, and follow renames. Returns the bytes."""
        with self._pushing, checking(self._require_own):
            stamps = self._stamps()
            changed = [name for name in stamps if stamps[name] != self._pushed.get(name)]
            # A file that is simply gone stays in the store: systems clear old files out of TMPDIR.
            gone = [name for name in self._pushed if name not in stamps]
            renamed = [name for name in gone if self._pushed[name] in stamps.values()]
            for name in changed:
                with scratch_file() as snapshot:  # since the file may grow meanwhile
                    shutil.copyfile(self.folder / name, snapshot)
                    (self._url / name).upload(snapshot)
                self._pushed[name] = stamps[name]
            for name in renamed:
                (self._url / name).unlink()
                del self._pushed[name]
            return sum(stamps[name][0] for name in changed)

    def close(self) -> None:
        """Push for the last time, and delete the local folder."""
        if self._closed.is_set():
            return
        self._closed.set()
        try:
            self.push()
        except (UserError, OSError) as error:
            log.warning("the last lines of the logs did not reach %s: %s", self._url, error)
        self._temporary.cleanup()

    def _keep_pushing(self) -> None:
        pause: float = PUSH_SECONDS
        while not self._closed.wait(pause):
            with contextlib.suppress(UserError, OSError):  # the next push makes up for it
                pause = max(PUSH_SECONDS, self.push() / _PUSHED_BYTES_PER_SECOND)

    def _stamps(self) -> dict[str, tuple[int, int]]:
        """The size and the time of each wanted local file, by its path from the folder."""
        if not self.folder.is_dir():
            raise FileNotFoundError(2, "No such file or directory", str(self.folder))
        stamps = {}
        for path in sorted(self.folder.rglob("*")):
            name = path.relative_to(self.folder).as_posix()
            if path.is_file() and self._is_wanted(name):
                status = path.stat()
                stamps[name] = (status.st_size, status.st_mtime_ns)
        return stamps
