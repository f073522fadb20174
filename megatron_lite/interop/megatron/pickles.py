"""Reading pickles and the files of `torch.save` as data: no name in them is imported or called.

Megatron pickles its flags, with enums, NumPy state and whatever a fork adds, so `torch.load` with
`weights_only=True` refuses its files, and without that it would run their code.
"""

import contextlib
import io
import pickle
import struct
import zipfile
from collections.abc import Iterator
from typing import IO, Any

from megatron_lite.limits import MANIFEST_BYTES
from megatron_lite.messages import UserError, first_line
from megatron_lite.pickle_cost import require_modest_pickle
from megatron_lite.storage import AnyPath

# Where a zip member's local header has the lengths of its name and its extra field, which end it.
_HEADER_LENGTHS_OFFSET = 26


class Inert(dict[Any, Any]):
    """A harmless stand-in for any object in a pickle, which records how it was to be built.

    It is a dict, so that a pickled mapping of any class keeps its items.
    """

    name = ""  # of the class or function that the pickle named
    arguments: tuple[Any, ...]  # with which that was to be called
    state: Any = None  # what `__setstate__` was given: for most objects, their attributes

    def __new__(cls, *arguments: Any, **_: Any) -> "Inert":
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __init__(self, *_: Any, **__: Any) -> None:
        """Keep `dict` from reading the arguments as items."""

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *arguments: Any) -> "Inert":
        return Inert(*arguments)

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    # A pickle fills lists and sets through these. Their items are dropped.
    append = __call__
    extend = __call__
    add = __call__


class _InertUnpickler(pickle.Unpickler):
    """An unpickler that resolves every class and function to `Inert`."""

    def find_class(self, module: str, name: str) -> type:
        return type("Inert", (Inert,), {"name": name})

    def persistent_load(self, storage: Any) -> Any:
        """Keep torch's description of a tensor's storage as it is."""
        return storage


def unpickle(content: bytes) -> Any:
    """Load a pickle with an `Inert` in place of each object that is not plain data."""
    require_modest_pickle(content)
    return _InertUnpickler(io.BytesIO(content)).load()


class Archive:
    """A file that `torch.save` wrote: a zip of one pickle, and of the bytes of each storage."""

    def __init__(self, file: IO[bytes]) -> None:
        with zipfile.ZipFile(file) as archive:
            # All members lie in one folder, whose name varies.
            self._members = {
                member.filename.partition("/")[2]: member for member in archive.infolist()
            }
            pickled = self._members["data.pkl"]
            if pickled.file_size > MANIFEST_BYTES:
                raise ValueError("its pickle is far too large")
            self.content = unpickle(archive.read(pickled))

    def locate(self, file: IO[bytes], storage: str) -> range:
        """The positions of a storage's bytes in the archive's open file."""
        member = self._members[f"data/{storage}"]
        if member.compress_type:
            raise ValueError("a tensor is compressed")
        file.seek(member.header_offset + _HEADER_LENGTHS_OFFSET)
        name_length, extra_length = struct.unpack("<HH", file.read(4))
        start = file.tell() + name_length + extra_length
        return range(start, start + member.file_size)

    def read(self, file: IO[bytes], storage: str, start: int, count: int) -> bytearray:
        """Read `count` bytes of a storage, from byte `start` on, out of the archive's open file.

        One storage may hold a whole model, and zipfile would read it from its beginning.
        """
        place = self.locate(file, storage)
        if not 0 <= start <= start + count <= len(place):
            raise ValueError("a tensor lies outside its storage")
        file.seek(place.start + start)
        content = bytearray(file.read(count))
        if len(content) < count:
            raise ValueError("it ends too soon")
        return content


@contextlib.contextmanager
def decoding(path: AnyPath) -> Iterator[None]:
    """Turn whatever goes wrong in decoding a file into an error that names it as damaged."""
    try:
        yield
    except (UserError, OSError):
        raise
    except Exception as error:  # a damaged pickle can raise anything
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise UserError(
            f"{path} is not as Megatron-LM writes it ({cause:.120}); copy the checkpoint again"
        ) from None
