"""The format of a receipt, by which a tool knows its own output again; see `outputs.py`."""

import json
import zlib
from dataclasses import asdict, dataclass, field

from megatron_lite.files import read_ends
from megatron_lite.limits import TABLE_BYTES, parse_json, read_at_most
from megatron_lite.storage import AnyPath, Url

VERSION = 2  # a receipt of any other version proves nothing
_CHECKED_BYTES = 2**16  # at each end of a file

Stamp = list[int | str]  # tells one version of a file from another, as a receipt's JSON holds it


@dataclass(frozen=True)
class Receipt:
    """The record that a tool leaves beside its output: which files it wrote, from which inputs.

    Its paths are relative to its own folder, so that a project can be moved.
    """

    tool: str
    paths: list[str]
    names: list[str]
    is_final: bool
    files: dict[str, Stamp]
    # The `content_stamp` of files on their way to a store, which gives its own only on arrival.
    arriving: dict[str, Stamp] = field(default_factory=dict)

    @classmethod
    def read(cls, path: AnyPath, tool: str) -> "Receipt | None":
        """Read the receipt at `path`. None if there is none, or one of another tool or version."""
        if not path.exists():
            return None
        fields = dict(parse_json(read_at_most(path, TABLE_BYTES)))
        if fields["version"] != VERSION or fields["tool"] != tool:
            return None
        return cls(
            tool=tool,
            paths=[str(name) for name in fields["paths"]],
            names=[str(name) for name in fields["names"]],
            is_final=bool(fields["is_final"]),
            files=dict(fields["files"]),
            arriving=dict(fields.get("arriving", {})),
        )

    def to_bytes(self) -> bytes:
        fields = {"version": VERSION} | asdict(self)
        if not self.arriving:
            del fields["arriving"]
        return json.dumps(fields, indent=2).encode()


def stamp_of(path: AnyPath) -> Stamp:
    """A file's size and time, or in a store its size and ETag."""
    if isinstance(path, Url):
        return [path.entry().version]
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns]


def content_stamp(path: AnyPath) -> Stamp:
    """A file's size and the checksum of its two ends, which a copy of it has too."""
    size, ends = read_ends(path, _CHECKED_BYTES)
    return [size, zlib.crc32(ends)]
