"""The chunks of a model (Megatron's virtual stages), and the pipeline stage that holds each."""

from dataclasses import dataclass
from functools import cache

from megatron_lite.config.parallel import ZERO_BUBBLE_V


@dataclass(frozen=True)
class Chunk:
    """Consecutive layers that run back to back on one pipeline stage."""

    layers: range
    is_first: bool = True  # of the model, and so it embeds the tokens
    is_last: bool = True  # of the model, and so it computes the loss


@cache
def stages_by_depth(stages: int, chunks: int, schedule: str) -> tuple[int, ...]:
    """Return the stage that holds each of the model's chunks, from the first chunk to the last.

    Interleaving deals them out round-robin. ZB-V goes down the stages and back up.
    """
    down = tuple(range(stages))
    if schedule == ZERO_BUBBLE_V:
        return down + down[::-1]
    return down * chunks
