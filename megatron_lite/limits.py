"""How large a count or a file may be, and reading files and JSON within those limits.

A flag's declaration names its limit from here, and the same bounds hold for values from a file.
What is past a limit is refused at once, before it can exhaust the memory or the user's patience.
"""

import json
from typing import Any

from megatron_lite.messages import UserError, size
from megatron_lite.storage import AnyPath, size_of

# The largest counts and numbers.
COUNT = 2**63 - 1  # any integer, so that it fits an int64
SAMPLES = 10**15
STEPS = 10**12
LENGTH = 2**24  # of one dimension of a tensor
WIDTH = 2**20  # of a hidden layer, and for other sizes of a model
RANKS = 2**20
LAYERS = 2**12
EXPERTS = 2**14
FLOAT32 = 3e38  # for a number that is multiplied into a tensor
RECORD_DEPTH = 100  # of nested lists and objects, in one record of a corpus

# The largest files that are read into memory.
SETTINGS_BYTES = 2**24  # a configuration, or a list of paths
TABLE_BYTES = 2**28  # a vocabulary, or the like
MANIFEST_BYTES = 2**31  # a checkpoint's metadata

BLOCK_BYTES = 2**20  # how much of a file is read at a time


class TooLarge(UserError, ValueError):
    """A file is over its size limit.

    It is a ValueError too, so a reader that takes any ValueError for a damaged file catches it.
    """


def read_at_most(path: AnyPath, most: int = SETTINGS_BYTES) -> bytes:
    """Return the bytes of a file or a pipe, or raise TooLarge if it has more than `most`."""
    refusal = f"{path} is over the limit of {size(most)}; check that it is the right file"
    content = bytearray()
    with path.open("rb") as file:
        if size_of(file) > most:
            raise TooLarge(refusal)
        while block := file.read(BLOCK_BYTES):
            content += block
            if len(content) > most:  # a pipe or a device states a size of 0
                raise TooLarge(refusal)
    return bytes(content)


def parse_json(content: str | bytes) -> Any:
    """Parse JSON, and raise ValueError for any fault in it, too deep a nesting included."""
    try:
        return json.loads(content)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def is_too_deep(value: object) -> bool:
    """Whether the lists and dicts in a parsed JSON value nest more than RECORD_DEPTH deep."""
    level = [value]
    for _ in range(RECORD_DEPTH + 1):
        containers = [item for item in level if isinstance(item, (dict, list))]
        if not containers:
            return False
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    return True
