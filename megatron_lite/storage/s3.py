"""`S3Store`: what S3 needs beyond fsspec's interface, which is mostly its multipart uploads.

Each part of an upload is repeated by itself. s3fs begins again when one part fails, so a store that
throttles would never take a large file.
"""

import contextlib
import math
import os
from functools import partial
from pathlib import Path
from typing import Any

from megatron_lite.storage.faults import s3_code_of
from megatron_lite.storage.store import (
    CONCURRENT_REQUESTS,
    Store,
    StoreError,
    best_effort,
    concurrently,
    retry_seconds,
)

S3_CLIENT: dict[str, Any] = {
    "max_pool_connections": CONCURRENT_REQUESTS,
    "retries": {"mode": "standard", "total_max_attempts": 3},
}
_REPLY_SECONDS = 60  # for which a connection may be silent

_PART_BYTES = 2**24
_MOST_PARTS = 10_000  # that S3 takes for an object
_CONCURRENT_PARTS = 10  # which are in memory at a time
# The upload was aborted, or it was completed and the reply was lost.
_LOST_UPLOAD_CODES = ("NoSuchUpload", "InvalidPart")


class _LostUpload(StoreError):
    """The store no longer has the parts that were sent."""


class S3Store(Store):
    """A bucket of S3, or of a server that speaks its protocol."""

    def upload(self, file: Path, url: str, path: str) -> None:
        """Copy a local file, in parts if it is large. An upload that is lost begins once more."""
        if file.stat().st_size < 2 * _PART_BYTES:
            super().upload(file, url, path)
            return
        with contextlib.suppress(_LostUpload):
            self._upload_in_parts(file, url)
            return
        self._upload_in_parts(file, url)

    def remove_emptied_folder(self, path: str) -> None:
        self.abort_uploads(path)
        # Servers that keep real folders, as SeaweedFS does, would go on listing an empty one.
        bucket, folder, _ = self.filesystem.split_path(path)
        remove = partial(self.filesystem.call_s3, "delete_object", Bucket=bucket, Key=f"{folder}/")
        with contextlib.suppress(FileNotFoundError):
            self.call("delete", self.root, remove)

    def abort_uploads(self, path: str) -> None:
        """Drop the multipart uploads below `path` that never ended, which S3 hides and bills."""
        bucket, folder, _ = self.filesystem.split_path(path)
        call = self.filesystem.call_s3

        def abort_all() -> None:
            listing = call("list_multipart_uploads", Bucket=bucket, Prefix=f"{folder}/")
            for upload in listing.get("Uploads", []):
                key = upload["Key"]
                call("abort_multipart_upload", Bucket=bucket, Key=key, UploadId=upload["UploadId"])

        with best_effort():  # this needs further rights
            self.call("list", self.root, abort_all)

    def _open_filesystem(self, options: dict[str, Any]) -> Any:
        """Make s3fs's filesystem. What the user has configured for fsspec holds."""
        import fsspec

        client = S3_CLIENT | {"read_timeout": min(_REPLY_SECONDS, retry_seconds())}
        configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = client | configured
        if self._login:
            options |= {"key": self._login.user, "secret": self._login.password}
        filesystem = fsspec.filesystem(self.scheme, **options)
        filesystem.retries = 1  # botocore repeats each page or part, and `call` all of them
        return filesystem

    def _upload_in_parts(self, file: Path, url: str) -> None:
        size = file.stat().st_size
        part_bytes = max(_PART_BYTES, math.ceil(size / _MOST_PARTS))
        upload = self._send(url, "create_multipart_upload")["UploadId"]
        send = partial(self._send, url, UploadId=upload)

        def send_part(number: int) -> dict[str, Any]:
            with open(file, "rb") as source:
                content = os.pread(source.fileno(), part_bytes, (number - 1) * part_bytes)
            reply = send("upload_part", PartNumber=number, Body=content)
            return {"PartNumber": number, "ETag": reply["ETag"]}

        count = math.ceil(size / part_bytes)
        try:
            parts = concurrently(send_part, range(1, count + 1), _CONCURRENT_PARTS)
            send("complete_multipart_upload", MultipartUpload={"Parts": parts})
        except Exception:
            with best_effort():
                send("abort_multipart_upload")  # or its parts would be billed
            raise

    def _send(self, url: str, operation: str, **arguments: Any) -> dict[str, Any]:
        """Send one request of a multipart upload to `url`, with retries."""
        bucket, key, _ = self.filesystem.split_path(url)

        def request() -> dict[str, Any]:
            try:
                return self.filesystem.call_s3(operation, Bucket=bucket, Key=key, **arguments)
            except OSError as error:
                if s3_code_of(error) not in _LOST_UPLOAD_CODES:
                    raise
            raise _LostUpload(
                f"cannot write {url}: its upload was aborted; check that no other job writes there"
            )

        return self.call("write", url, request)
