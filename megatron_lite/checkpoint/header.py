"""The header of a safetensors file, so that its tensors can be written one at a time."""

import json
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

ITEM_SIZES = {"F32": 4, "F16": 2, "BF16": 2}


def safetensors_header(shapes: Mapping[str, Sequence[int]], dtype: str = "F32") -> bytes:
    """For tensors that follow in this order. The library's writer wants them all in memory."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for key, shape in shapes.items():
        end = offset + math.prod(shape) * ITEM_SIZES[dtype]
        entries[key] = {"dtype": dtype, "shape": list(shape), "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text
