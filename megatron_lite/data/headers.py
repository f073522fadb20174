"""The headers that shards of token ids may have: NumPy's, lit-gpt's and llm.c's."""

import io
import struct
from typing import NamedTuple

import numpy as np

from megatron_lite.data.indexed import DTYPES
from megatron_lite.messages import UserError, first_line
from megatron_lite.storage import AnyPath

_NUMPY_MAGIC = b"\x93NUMPY"

_LIT_GPT_MAGIC = b"LITPKDS"
_LIT_GPT_BYTES = 24
_LIT_GPT_DTYPE_AT = 15  # the byte that holds the ids' type, in Megatron's codes

_LLMC_BYTES = 1024
_LLMC_USED_BYTES = 64  # the rest of the header is zeros
_LLMC_ID_BYTES = {20240520: 2, 20240801: 4}  # by the magic number, which is a date


class Header(NamedTuple):
    """What a shard's header says about the ids that follow it."""

    format: str
    size: int  # in bytes, and so the offset of the first id
    dtype: np.dtype
    tokens: int | None = None  # if the format counts them


def read_header(path: AnyPath, head: bytes, file_size: int) -> Header | None:
    """Parse the header in a shard's first bytes, `head`. Returns None if it has no known one."""
    if head.startswith(_NUMPY_MAGIC):
        return _numpy_header(path, head)
    if head.startswith(_LIT_GPT_MAGIC) and len(head) > _LIT_GPT_BYTES:
        dtype_code = head[_LIT_GPT_DTYPE_AT]
        if dtype_code in DTYPES:
            return Header("lit-gpt", _LIT_GPT_BYTES, DTYPES[dtype_code])
    return _llmc_header(head, file_size)


def _llmc_header(head: bytes, file_size: int) -> Header | None:
    """Parse the header of llm.c or of one of its forks, or return None if this is not one."""
    if len(head) < _LLMC_BYTES or any(head[_LLMC_USED_BYTES:_LLMC_BYTES]):
        return None
    magic, _version, tokens = struct.unpack_from("<3I", head)
    id_bytes = _llmc_id_bytes(magic, tokens, file_size)
    if id_bytes is None:
        return None
    return Header("llm.c", _LLMC_BYTES, np.dtype(f"<u{id_bytes}"), tokens)


def _llmc_id_bytes(magic: int, tokens: int, file_size: int) -> int | None:
    """The width in bytes of the ids after an llm.c header, or None if nothing confirms one."""
    if magic in _LLMC_ID_BYTES:
        return _LLMC_ID_BYTES[magic]
    # A fork has a magic number of its own, so its count must fit the file's size.
    for id_bytes in (2, 4):
        if tokens and file_size == _LLMC_BYTES + id_bytes * tokens:
            return id_bytes
    # With a date of 2024 it is a header all the same, and the shard is refused as truncated.
    if magic // 10_000 == 2024:
        return 2
    return None


def _numpy_header(path: AnyPath, head: bytes) -> Header:
    """Parse the header of a .npy file, and refuse an array that is not of integers in C order."""
    file = io.BytesIO(head)
    try:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, is_column_major, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, is_column_major, dtype = np.lib.format.read_array_header_2_0(file)
        if is_column_major:
            raise ValueError(f"it holds {dtype} by columns")
        if dtype.kind not in "iu":
            raise ValueError(f"it holds {dtype}")
    except Exception as error:  # a damaged header can raise anything
        raise UserError(f"{path} is no array of ids ({first_line(error)}); save integers") from None
    return Header("NumPy", file.tell(), dtype, int(np.prod(shape, dtype=object)))
