"""A bucket or a server, through fsspec. A failed request is retried with exponential backoff.

Slow replies, throttling and dropped connections therefore cost time, and nothing else. Each request
is safe to repeat, also when the first took effect and only its reply was lost.
"""

import contextlib
import math
import os
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from pathlib import Path
from typing import Any, TypeVar

from megatron_lite.credentials import Login
from megatron_lite.messages import UserError, first_line, log
from megatron_lite.storage.faults import is_transient, s3_code_of

T = TypeVar("T")
R = TypeVar("R")

RETRY_VARIABLE = "MEGATRON_LITE_STORE_SECONDS"
RETRY_SECONDS = 300  # half of the time for which the other ranks wait by default
CONCURRENT_REQUESTS = 64

S3_SCHEMES = ("s3", "s3a")
WEB_SCHEMES = ("http", "https")
# These have no folders, but only keys with slashes. To make a folder there would make a bucket.
_FLAT_SCHEMES = (*S3_SCHEMES, *WEB_SCHEMES, "gs", "gcs", "az", "abfs", "abfss", "oss", "hf")
_PACKAGES = {
    "s3": "'megatron_lite[s3]'",
    "s3a": "'megatron_lite[s3]'",
    "gs": "'megatron_lite[gcs]'",
    "gcs": "'megatron_lite[gcs]'",
    "http": "aiohttp",
    "https": "aiohttp",
}

_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 10
_SILENT_SECONDS = 10  # of failures, before the user hears of them

_BRIEF_SECONDS = 5
_MOST_RETRY_SECONDS = ContextVar("most_retry_seconds", default=math.inf)
_CHECKS: ContextVar[tuple[Callable[[], None], ...]] = ContextVar("checks", default=())


class StoreError(UserError):
    """A store refuses a request, or has stayed away for too long."""


class Store:
    """The fsspec filesystem of one bucket or host, which is `root`. Threads may share it."""

    def __init__(self, root: str, login: Login | None) -> None:
        self.root = root
        self.scheme = root.partition(":")[0]
        self.has_folders = self.scheme not in _FLAT_SCHEMES
        self._login = login
        self._gave_up_at = -math.inf
        self.filesystem = self.call("open", root, self._connect)

    def call(self, verb: str, url: object, request: Callable[[], T], is_long: bool = False) -> T:
        """Send a request until it succeeds. `verb` and `url` say in messages what it is for.

        One that `is_long` may go well for minutes, so its timeout begins at its first failure.
        Raises FileNotFoundError for a file that is not there, and StoreError for all else.
        """
        began = time.monotonic()
        timeout = min(retry_seconds(), _MOST_RETRY_SECONDS.get())
        # What cleans up after a store has stayed away must not wait as long again.
        has_given_up = began - self._gave_up_at < retry_seconds()
        pause = _FIRST_PAUSE_SECONDS
        while True:
            _run_checks()
            try:
                result = request()
            except UserError:
                raise
            except Exception as error:
                cause = self._describe(error)
                if s3_code_of(error) == "NoSuchBucket":
                    raise StoreError(
                        f"cannot {verb} {url}: there is no such bucket; make it, or check its "
                        "name and the endpoint"
                    ) from None
                if not is_transient(error):
                    raise self._refusal(verb, url, error) from None
            else:
                self._gave_up_at = -math.inf
                return result

            if is_long:
                began = time.monotonic()
                is_long = False
            waited = time.monotonic() - began
            if has_given_up or waited >= timeout:
                if timeout == retry_seconds():
                    self._gave_up_at = time.monotonic()
                raise StoreError(
                    f"cannot {verb} {url}: the store has failed for {timeout:g} seconds "
                    f"({cause}); start again when it answers, or raise {RETRY_VARIABLE}"
                )
            if waited >= _SILENT_SECONDS:
                message = "%s is failing, so requests are repeated for up to %g seconds"
                log.warning(message, self.root, timeout)
            # With jitter, or all ranks would come back at once. This leaves `random`'s seed alone.
            time.sleep(min(random.SystemRandom().uniform(0.5, 1) * pause, timeout - waited))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def upload(self, file: Path, url: str, path: str) -> None:
        """Copy a local file to `url`, which the filesystem calls `path`."""
        self.call("write", url, lambda: self.filesystem.put_file(str(file), path), is_long=True)

    def remove_emptied_folder(self, path: str) -> None:
        """Remove what is left of a folder once its files are deleted."""
        if self.has_folders:
            with contextlib.suppress(FileNotFoundError):
                self.call("delete", self.root, lambda: self.filesystem.rm(path, recursive=True))

    def abort_uploads(self, path: str) -> None:
        """Drop the uploads below `path` that never ended, if this kind of store keeps any."""

    def _connect(self) -> Any:
        import fsspec

        if self.scheme not in fsspec.available_protocols():
            raise UserError(
                f"{self.root} is a kind of URL that fsspec does not know; check its spelling, or "
                "install the package that adds it"
            )
        try:
            fsspec.get_filesystem_class(self.scheme)
        except ImportError as error:
            remedy = first_line(error)
            if self.scheme in _PACKAGES:
                remedy = f"pip install {_PACKAGES[self.scheme]}"
            raise UserError(f"{self.root} needs a package that is missing; {remedy}") from None

        # Another job may change the store, so nothing about it is remembered.
        return self._open_filesystem({"use_listings_cache": False, "skip_instance_cache": True})

    def _open_filesystem(self, options: dict[str, Any]) -> Any:
        """Make fsspec's filesystem with these keywords, and with the login."""
        import fsspec

        if self._login and self.scheme in WEB_SCHEMES:
            import aiohttp

            options["headers"] = {"Authorization": aiohttp.BasicAuth(*self._login).encode()}
        elif self._login:
            options |= {"username": self._login.user, "password": self._login.password}
        return fsspec.core.url_to_fs(f"{self.root}/", **options)[0]

    def _refusal(self, verb: str, url: object, error: Exception) -> Exception:
        """The error to raise for a permanent failure."""
        status = getattr(error.__cause__, "status", 404)  # HTTP's library calls any a missing file
        if isinstance(error, FileNotFoundError) and status == 404:
            return FileNotFoundError(2, "No such file or directory", str(url))
        return StoreError(
            f"cannot {verb} {url}: {self._describe(error)}; check the URL, the endpoint, and the "
            "credentials and their rights"
        )

    def _describe(self, error: BaseException) -> str:
        """An error's message, without any part of the login that a server may have quoted."""
        text = str(error.__cause__ or error)
        for secret in self._login or ():
            if secret:
                text = text.replace(secret, "***")
        return first_line(Exception(text)) if text else type(error.__cause__ or error).__name__


def concurrently(
    request: Callable[[T], R], items: Iterable[T], most: int = CONCURRENT_REQUESTS
) -> list[R]:
    """The results of a request for each item, in order, with many in flight at once.

    After a failure or Ctrl-C none of them is sent again, since the process's exit would await it.
    """
    items = list(items)
    if len(items) <= 1:
        return [request(item) for item in items]
    is_over = threading.Event()

    def require_awaited() -> None:
        if is_over.is_set():
            raise StoreError("a request was given up, since nothing awaits its result")

    with checking(require_awaited):
        context = copy_context()  # so that `best_effort` and `checking` hold in the threads
    threads = ThreadPoolExecutor(most, "store")
    try:
        return list(threads.map(lambda item: context.copy().run(request, item), items))
    finally:
        is_over.set()
        threads.shutdown(wait=False, cancel_futures=True)


@contextlib.contextmanager
def checking(check: Callable[[], None]) -> Iterator[None]:
    """A context in which `check` is called before each attempt at a request, and may raise."""
    before = _CHECKS.set((*_CHECKS.get(), check))
    try:
        yield
    finally:
        _CHECKS.reset(before)


def _run_checks() -> None:
    checks = _CHECKS.get()
    before = _CHECKS.set(())  # a check may send requests of its own
    try:
        for check in checks:
            check()
    finally:
        _CHECKS.reset(before)


@contextlib.contextmanager
def best_effort() -> Iterator[None]:
    """A context for requests that are not worth a long wait, and whose failure is no error."""
    before = _MOST_RETRY_SECONDS.set(_BRIEF_SECONDS)
    try:
        with contextlib.suppress(UserError, OSError):
            yield
    finally:
        _MOST_RETRY_SECONDS.reset(before)


def retry_seconds() -> float:
    """For how many seconds a failing request is repeated."""
    text = os.environ.get(RETRY_VARIABLE, str(RETRY_SECONDS))
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise UserError(f"{RETRY_VARIABLE} is {text!r:.40}; it must be a number of seconds above 0")
