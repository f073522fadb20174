"""Refusals of data that opens without a fault, but would give a wrong model or a wrong score.

Each names a flag that overrules it. What a checkpoint's run has already read is not questioned
again, so that the run can go on.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from megatron_lite.data.flat import Shard, Stream
from megatron_lite.messages import UserError, listed

_NUMBER = re.compile(r"\d+")
_SHARD_COUNT = re.compile(r"\d[-_]of[-_](\d+)")


def require_one_series(stream: Stream) -> None:
    """Refuse shards that seem to be a part of a set, or to belong to several."""
    paths = [shard.file.path for shard in stream.shards]
    fault = _unlike_names(paths) or _missing_number(paths) or _unlike_widths(stream.shards)
    if fault:
        raise UserError(
            f"{stream.name} is not one whole series of shards: {fault}. To read these files as "
            "they are, give --allow-irregular-shards"
        )


def _unlike_names(paths: Sequence[Path]) -> str | None:
    """Masks, offsets and shuffled copies often lie beside the tokens."""
    patterns = sorted({_NUMBER.sub("*", path.name) for path in paths})
    if len(patterns) > 1:
        return f"their names differ ({listed(patterns)}); give a glob for each series"
    return None


def _missing_number(paths: Sequence[Path]) -> str | None:
    """A name may hold several numbers. Each must count up among the names that start alike."""
    shards_by_start: dict[tuple[Path, str], dict[int, Path]] = defaultdict(dict)
    for path in paths:
        for number in _NUMBER.finditer(path.name):
            start = path.name[: number.start()]
            shards_by_start[path.parent, start][int(number[0])] = path
    for shards in shards_by_start.values():
        for before, after in pairwise(sorted(shards)):
            if after != before + 1:
                return f"{shards[before]} is followed by {shards[after]}; restore those between"
    count = _SHARD_COUNT.search(paths[0].name)
    if count and 1 < len(paths) < int(count[1]):
        return f"their names count {int(count[1])}, and {len(paths)} are there; restore the others"
    return None


def _unlike_widths(shards: Sequence[Shard]) -> str | None:
    """Ids that are read too wide fall outside the vocabulary. Those read too narrow may not."""
    suspects = [shard for shard in shards if shard.apparent_bits]
    others = [shard for shard in shards if shard.tokens and not shard.apparent_bits]
    if suspects and others:
        return (
            f"{suspects[0].file.path} looks like {suspects[0].apparent_bits}-bit ids, and "
            f"{others[0].file.path} does not; write them all with one width"
        )
    return None
