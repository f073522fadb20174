"""The header of a safetensors file, so that its tensors can be written one at a time.

The safetensors library's own writer needs all of them in memory at once.
"""

import json
import struct
from collections.abc import Mapping

from torch import Tensor

# The safetensors code of each dtype, by its name in torch.
DTYPE_CODES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "int64": "I64",
    "int32": "I32",
    "int16": "I16",
    "int8": "I8",
    "uint64": "U64",
    "uint32": "U32",
    "uint16": "U16",
    "uint8": "U8",
    "bool": "BOOL",
}


def safetensors_header(tensors: Mapping[str, Tensor]) -> bytes:
    """Encode the header of a safetensors file in which these tensors follow, in this order."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for key, tensor in tensors.items():
        entries[key] = {
            "dtype": DTYPE_CODES[str(tensor.dtype).removeprefix("torch.")],
            "shape": list(tensor.shape),
            "data_offsets": [offset, offset + tensor.nbytes],
        }
        offset += tensor.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # so that the data starts at a multiple of 8 bytes
    return struct.pack("<Q", len(text)) + text
