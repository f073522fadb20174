"""The tensors in a model's `model.safetensors` or `pytorch_model.bin`, mapped and not yet read.

Nothing here imports torch. A `.bin` file is a pickle, which is read as data, so no code of it runs.
"""

import ctypes
import mmap
import pickletools
import weakref
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from safetensors import safe_open

from megatron_lite.interop.megatron.pickles import Archive, Inert, unpickle
from megatron_lite.limits import parse_json
from megatron_lite.messages import UserError, first_line
from megatron_lite.storage import AnyPath
from megatron_lite.storage.mirror import local_copy
from megatron_lite.tokenizer.sources import refuse_lfs_pointer

_START_BYTES = 64  # enough to tell what kind of file it is
_LENGTH_BYTES = 8  # of a safetensors header's length, and of a storage's in torch's old format


class StoredTensor(NamedTuple):
    """One tensor of a weights' file."""

    dtype: str  # as safetensors names it
    shape: list[int]
    strides: list[int] | None  # in elements; None for a contiguous tensor
    content: memoryview  # from its first element to its last

    def borrow(self) -> memoryview:
        """A view of the content, whose pages leave the process's memory when the view is dropped.

        Otherwise a whole file would come to lie in memory, beside the model that is read from it.
        """
        view = self.content[:]
        if view:
            mapping = cast(mmap.mmap, view.obj)
            start = _address_of(view) - _address_of(mapping)
            lead = start % mmap.PAGESIZE
            pages = (start - lead, lead + len(view))
            weakref.finalize(view, mapping.madvise, mmap.MADV_DONTNEED, *pages).atexit = False
        return view


def _address_of(buffer: memoryview | mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


class _ElementType(NamedTuple):
    dtype: str
    size: int  # in bytes


# What each of the storage classes that `torch.save` names holds.
_ELEMENT_TYPES = {
    "DoubleStorage": _ElementType("F64", 8),
    "FloatStorage": _ElementType("F32", 4),
    "HalfStorage": _ElementType("F16", 2),
    "BFloat16Storage": _ElementType("BF16", 2),
    "LongStorage": _ElementType("I64", 8),
    "IntStorage": _ElementType("I32", 4),
    "ShortStorage": _ElementType("I16", 2),
    "CharStorage": _ElementType("I8", 1),
    "ByteStorage": _ElementType("U8", 1),
    "BoolStorage": _ElementType("BOOL", 1),
    "UntypedStorage": _ElementType("U8", 1),  # of the newer types, such as FP8
}


class _PickledTensor(NamedTuple):
    """A tensor as torch pickles it: a view of a storage, whose bytes lie outside the pickle."""

    storage: str
    element: _ElementType
    offset: int  # in elements
    shape: list[int]
    strides: list[int]


def map_tensors(path: AnyPath) -> dict[str, StoredTensor]:
    """Check that a weights' file is whole, and map each of its tensors, by its key.

    A file in a store is downloaded to this machine's cache first.
    """
    is_safetensors = path.suffix == ".safetensors"
    copy = local_copy(path)
    with open(copy, "rb") as file:
        refuse_lfs_pointer(file.read(_START_BYTES), path)
        try:
            # torch takes only a buffer that can be written. The file itself never is.
            content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
            if is_safetensors:
                return _map_safetensors(copy, content)
            if zipfile.is_zipfile(file):
                return _map_archive(file, content)
            return _map_pickles(file, content)
        except Exception as error:  # a damaged pickle can raise anything
            kind = "safetensors file" if is_safetensors else "state dict of torch.save"
            raise UserError(
                f"{path} is not a whole {kind} ({first_line(error):.120}); fetch it again"
            ) from None


def _map_safetensors(path: Path, content: memoryview) -> dict[str, StoredTensor]:
    """Map a safetensors file. Its library checks it, but cannot give bf16 without torch."""
    safe_open(path, "numpy")
    header_end = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
    header = parse_json(bytes(content[_LENGTH_BYTES:header_end]))
    header.pop("__metadata__", None)
    tensors = {}
    for key, entry in header.items():
        start, end = entry["data_offsets"]
        values = content[header_end + start : header_end + end]
        tensors[key] = StoredTensor(entry["dtype"], entry["shape"], None, values)
    return tensors


def _map_archive(file: IO[bytes], content: memoryview) -> dict[str, StoredTensor]:
    """Map a file that torch 1.6 or later saved: a zip of one pickle and of each storage."""
    archive = Archive(file)
    tensors = {}
    for key, tensor in _pickled_tensors(archive.content).items():
        place = archive.locate(file, tensor.storage)
        tensors[key] = _view_of(content[place.start : place.stop], tensor)
    return tensors


def _map_pickles(file: IO[bytes], content: memoryview) -> dict[str, StoredTensor]:
    """Map a file of an older torch: five pickles, and then each storage after its length."""
    file.seek(0)
    for _ in ("a magic number", "the format's version", "the machine's sizes"):
        _next_pickle(file, content)
    tensors = _pickled_tensors(_next_pickle(file, content))
    storage_order = _next_pickle(file, content)

    element_sizes = {tensor.storage: tensor.element.size for tensor in tensors.values()}
    storages = {}
    position = file.tell()
    for name in storage_order:
        start = position + _LENGTH_BYTES
        position = start + int.from_bytes(content[position:start], "little") * element_sizes[name]
        storages[name] = content[start:position]
    return {key: _view_of(storages[tensor.storage], tensor) for key, tensor in tensors.items()}


def _next_pickle(file: IO[bytes], content: memoryview) -> Any:
    """Load the pickle at a file's position as data, and leave the position at its end."""
    start = file.tell()
    for _ in pickletools.genops(file):
        pass
    return unpickle(bytes(content[start : file.tell()]))


def _pickled_tensors(state: Mapping[str, Any]) -> dict[str, _PickledTensor]:
    """The tensors of an unpickled state dict, from the arguments that would rebuild each."""
    tensors = {}
    for key, value in state.items():
        if _is_call_of(value, "_rebuild_parameter"):
            value = value.arguments[0]
        if _is_call_of(value, "_rebuild_tensor"):
            storage, offset, shape, strides, *_ = value.arguments
            _, storage_class, name, *_ = storage
            element = _ELEMENT_TYPES[storage_class.name]
            tensors[str(key)] = _PickledTensor(name, element, offset, list(shape), list(strides))
    if not tensors:
        raise ValueError("it has no tensors by name")
    return tensors


def _is_call_of(value: object, function: str) -> bool:
    """Whether a pickle would make this value by some version of one of torch's functions."""
    return isinstance(value, Inert) and value.name.startswith(function)


def _view_of(storage: memoryview, tensor: _PickledTensor) -> StoredTensor:
    """The part of a storage that a tensor views. Raises ValueError if it reaches outside."""
    numbers = [tensor.offset, *tensor.shape, *tensor.strides]
    if not all(type(number) is int and number >= 0 for number in numbers):
        raise ValueError("a tensor has no proper shape")
    span = 0
    if all(tensor.shape):
        dimensions = zip(tensor.shape, tensor.strides, strict=True)
        span = 1 + sum((size - 1) * stride for size, stride in dimensions)
    start = tensor.offset * tensor.element.size
    end = start + span * tensor.element.size
    if end > len(storage):
        raise ValueError("it ends too soon")
    return StoredTensor(tensor.element.dtype, tensor.shape, tensor.strides, storage[start:end])
