"""S3's multipart upload of a large file, in which each part is repeated by itself.

s3fs begins again when one part fails. A store that throttles would then never take a large file.
"""

import contextlib
import math
import os
from functools import partial
from pathlib import Path
from typing import Any

from megatron_lite.storage.faults import s3_code_of
from megatron_lite.storage.store import Store, StoreError, concurrently, if_possible

_CONCURRENT_PARTS = 10
# The upload was aborted, or it was completed and the reply was lost.
_LOST_UPLOAD_CODES = ("NoSuchUpload", "InvalidPart")


class _LostUpload(StoreError):
    """The store no longer has the parts that were sent."""


def upload_in_parts(store: Store, url: str, file: Path, part_bytes: int) -> None:
    """Copy a local file to a URL of S3. If the store loses the upload, it begins once more."""
    with contextlib.suppress(_LostUpload):
        _upload_once(store, url, file, part_bytes)
        return
    _upload_once(store, url, file, part_bytes)


def _upload_once(store: Store, url: str, file: Path, part_bytes: int) -> None:
    upload = _send(store, url, "create_multipart_upload")["UploadId"]
    send = partial(_send, store, url, UploadId=upload)

    def send_part(number: int) -> dict[str, Any]:
        with open(file, "rb") as source:
            content = os.pread(source.fileno(), part_bytes, (number - 1) * part_bytes)
        reply = send("upload_part", PartNumber=number, Body=content)
        return {"PartNumber": number, "ETag": reply["ETag"]}

    count = math.ceil(file.stat().st_size / part_bytes)
    try:
        parts = concurrently(send_part, range(1, count + 1), _CONCURRENT_PARTS)
        send("complete_multipart_upload", MultipartUpload={"Parts": parts})
    except Exception:
        with if_possible():
            send("abort_multipart_upload")  # or its parts would be billed
        raise


def _send(store: Store, url: str, operation: str, **arguments: Any) -> dict[str, Any]:
    """Send one of S3's requests about a URL, with the store's patience."""
    bucket, key, _ = store.filesystem.split_path(url)

    def request() -> dict[str, Any]:
        try:
            return store.filesystem.call_s3(operation, Bucket=bucket, Key=key, **arguments)
        except OSError as error:
            if s3_code_of(error) not in _LOST_UPLOAD_CODES:
                raise
        raise _LostUpload(
            f"cannot write {url}: its upload was aborted; check that no other job writes there"
        )

    return store.call("write", url, request)
