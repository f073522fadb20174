"""Pickles and the files of `torch.save`, read as data. No name in them is imported or called."""

import contextlib
import io
import pickle
import struct
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from megatron_lite.limits import MANIFEST_BYTES
from megatron_lite.messages import UserError, first_line
from megatron_lite.pickle_cost import require_modest_pickle


class Inert(dict[Any, Any]):
    """Stands in for an instance of any class, and for the result of any call."""

    name, state = "", None
    arguments: tuple[Any, ...]

    def __new__(cls, *arguments: Any, **_: Any) -> "Inert":
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *arguments: Any) -> "Inert":
        return Inert(*arguments)

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    append = extend = add = __call__


class _Unpickler(pickle.Unpickler):
    def find_class(self, _: str, name: str) -> type:
        return type("Inert", (Inert,), {"name": name})

    def persistent_load(self, storage: Any) -> Any:
        return storage


def unpickle(content: bytes) -> Any:
    require_modest_pickle(content)
    return _Unpickler(io.BytesIO(content)).load()


class Archive:
    """What `torch.save` writes: a zip of one pickle, and of the bytes of each storage."""

    def __init__(self, file: IO[bytes]) -> None:
        with zipfile.ZipFile(file) as archive:
            self._members = {x.filename.partition("/")[2]: x for x in archive.infolist()}
            if (member := self._members["data.pkl"]).file_size > MANIFEST_BYTES:
                raise ValueError("its pickle is far too large")
            self.content = unpickle(archive.read(member))

    def read(self, file: IO[bytes], storage: str, start: int, count: int) -> bytearray:
        """One storage may hold a whole model, and zipfile would read it from its beginning."""
        member = self._members[f"data/{storage}"]
        if member.compress_type or not 0 <= start <= start + count <= member.file_size:
            raise ValueError("a tensor is compressed, or lies outside its storage")
        file.seek(member.header_offset + 26)  # to the lengths of the header's last two fields
        file.seek(sum(struct.unpack("<HH", file.read(4))) + start, io.SEEK_CUR)
        if len(content := bytearray(file.read(count))) < count:
            raise ValueError("it ends too soon")
        return content


@contextlib.contextmanager
def decoding(path: Path) -> Iterator[None]:
    try:
        yield
    except (UserError, OSError):
        raise
    except Exception as error:  # a damaged pickle can raise anything
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise UserError(
            f"{path} is not as Megatron-LM writes it ({cause:.120}); copy the checkpoint again"
        ) from None
