"""The header of a safetensors file, so that its tensors can be written one at a time."""

import json
import struct
from collections.abc import Mapping
from typing import Any

from torch import Tensor

TYPES = {
    "float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "int64": "I64",
    "int32": "I32", "int16": "I16", "int8": "I8", "uint64": "U64", "uint32": "U32",
    "uint16": "U16", "uint8": "U8", "bool": "BOOL", "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}  # fmt: skip


def safetensors_header(tensors: Mapping[str, Tensor]) -> bytes:
    """For tensors that follow in this order. The library's writer wants them all in memory."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, tensor in tensors.items():
        kind, start, end = TYPES[str(tensor.dtype).removeprefix("torch.")], end, end + tensor.nbytes
        entries[key] = {"dtype": kind, "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text
