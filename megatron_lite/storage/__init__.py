"""Files in an object store, or anywhere else that fsspec reaches, behind the interface of a path.

`as_path` turns a user's text into a `Path` or a `Url`, which have the same methods for reading. A
store has no rename, no lock and no memory map, so the other files here stand in for those:
`lease.py` keeps a second job out, `blocks.py` caches the ranges of data files, and `mirror.py`
gives a local copy to code that needs one. `transfer.py` publishes a tool's files. `store.py` sends
every request, and repeats those that fail, and `s3.py` adds what is particular to S3. Nothing
imports fsspec before a URL is opened.
"""

from megatron_lite.storage.paths import (
    absolute,
    as_path,
    file_of_prefix,
    for_each,
    glob,
    is_url,
    real,
    relative,
)
from megatron_lite.storage.url import AnyPath, Url, size_of

__all__ = [
    "AnyPath",
    "Url",
    "absolute",
    "as_path",
    "file_of_prefix",
    "for_each",
    "glob",
    "is_url",
    "real",
    "relative",
    "size_of",
]
