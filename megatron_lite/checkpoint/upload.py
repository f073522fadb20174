"""A checkpoint's file on its way to a store.

It is first written to the local disk, which is quick, and uploaded from there while training goes
on. That takes no second copy in memory, and an upload that fails can begin again.
"""

import contextlib
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from megatron_lite.checkpoint.schema import StoredFile
from megatron_lite.files import write_parts
from megatron_lite.messages import UserError
from megatron_lite.storage import Url
from megatron_lite.storage.mirror import scratch_file


class Spooled:
    """Buffers that were written back to back to a file in TMPDIR, which goes with the upload."""

    def __init__(self, parts: Iterable[Any]) -> None:
        self._cleanup = contextlib.ExitStack()
        try:
            self._path: Path = self._cleanup.enter_context(scratch_file())
            with open(self._path, "wb") as file:
                written = write_parts(file, parts)
        except OSError as error:
            raise UserError(
                f"cannot write in {tempfile.gettempdir()}, where a checkpoint awaits its upload: "
                f"{error.strerror}; make room, or set TMPDIR to a folder on another disk"
            ) from None
        self._stored = StoredFile(bytes=written["bytes"], crc32=written["crc32"])

    def upload(self, target: Url, earlier: tuple[Url, StoredFile] | None) -> StoredFile:
        """Put the file into the store, and return its entry for the manifest.

        If the `earlier` file has the same bytes, the store copies that, and nothing is uploaded.
        """
        with self._cleanup:
            if earlier and self._is_same_as(*earlier):
                earlier[0].copy_to(target)
            else:
                target.upload(self._path)
        entry = target.entry()
        if entry.size != self._stored["bytes"]:
            raise UserError(
                f"{target} has {entry.size:,} bytes after an upload of {self._stored['bytes']:,}; "
                "check the store, and start again"
            )
        stored = self._stored.copy()
        if entry.etag:
            stored["etag"] = entry.etag
        return stored

    def _is_same_as(self, url: Url, stored: StoredFile) -> bool:
        """Whether a file was uploaded with these bytes, and has not been touched since."""
        if (stored["bytes"], stored["crc32"]) != (self._stored["bytes"], self._stored["crc32"]):
            return False
        return url.exists() and url.entry().etag == stored.get("etag")
