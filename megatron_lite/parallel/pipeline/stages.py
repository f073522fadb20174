"""The chunks of a model, and the pipeline stage that holds each."""

from dataclasses import dataclass
from functools import cache

from megatron_lite.config.parallel import ZERO_BUBBLE_V


@dataclass(frozen=True)
class Chunk:
    """Layers that run back to back on one rank. The first chunk embeds; the last takes the loss."""

    layers: range
    is_first: bool = True
    is_last: bool = True


@cache
def stages_by_depth(stages: int, chunks: int, schedule: str) -> tuple[int, ...]:
    """The stage of each of the model's chunks. They are dealt out in rounds, or down and back."""
    down = tuple(range(stages))
    return down + down[::-1] if schedule == ZERO_BUBBLE_V else down * chunks
