"""Which source each position of a blend reads.

Megatron's rule gives position i to the source with the largest `weight * max(i, 1) - taken`, the
earlier on a tie. That is one step at a time, but it forgets: runs from different counts soon
agree. So many lanes run at once, each from a guess, and each goes on until it reaches the very
counts that the lane ahead recorded. The first lane guesses nothing, so the whole is exact.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_LANE_CELLS = 1 << 15  # lanes times sources, to stay in the processor's cache


class Blend(NamedTuple):
    choices: np.ndarray  # [block, position in it]: the source
    counts: np.ndarray  # [block + 1, source]: the samples taken before the block

    def locate(self, position: int) -> tuple[int, int]:
        """The source of a position, and how many samples it has given before."""
        block, step = divmod(position, self.choices.shape[1])
        source = int(self.choices[block, step])
        earlier = np.count_nonzero(self.choices[block, :step] == source)
        return source, int(self.counts[block, source] + earlier)

    def taken(self, position: int) -> list[int]:
        """The samples that each source has given before a position."""
        block, step = divmod(position, self.choices.shape[1])
        earlier = np.bincount(self.choices[block, :step], minlength=self.counts.shape[1])
        return list(map(int, self.counts[block] + earlier))


def build_blend(
    weights: np.ndarray, size: int, progress: Callable[[float], None] = lambda done: None
) -> Blend:
    """The first `size` positions, or a few more, for weights that sum to 1."""
    sources = len(weights)
    steps = min(256 + 4 * sources, size + 1)  # in a block; its counts take 2 bytes a position
    blocks = size // steps + 1
    choices = np.empty((blocks, steps), np.min_scalar_type(sources - 1))
    counts = np.full((blocks + 1, sources), -1, np.int64)
    lane_length = -(-blocks // max(1, _LANE_CELLS // sources))
    pending = np.arange(0, blocks, lane_length)
    counts[pending] = _guess_counts(weights, pending * steps)
    done = 0
    while len(pending):
        choices[pending], reached = _run(weights, counts[pending], pending * steps, steps)
        done += len(pending)
        progress(min(done / blocks, 0.99))
        following = pending + 1
        differs = (counts[following] != reached).any(axis=1)
        counts[following] = reached
        pending = following[differs & (following < blocks)]
    return Blend(choices, counts)


def _guess_counts(weights: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Each source's share, rounded by largest remainder so that the shares add up."""
    remainders, whole = np.modf(positions[:, None] * weights)
    rank = np.argsort(np.argsort(-remainders, kind="stable"))
    return whole + (rank < (positions - whole.sum(axis=1))[:, None])


def _run(
    weights: np.ndarray, counts: np.ndarray, positions: np.ndarray, steps: int
) -> tuple[np.ndarray, np.ndarray]:
    """Apply the rule in every lane. Returns the choices [lane, step] and the final counts."""
    taken = counts.astype(np.float64)  # [lane, source]
    cells, rows = taken.reshape(-1), np.arange(len(taken)) * len(weights)
    times = np.maximum(np.arange(steps)[:, None] + positions, 1.0)[:, :, None]
    choices = np.empty((steps, len(taken)), np.intp)
    owed = np.empty_like(taken)
    for time, choice in zip(times, choices, strict=True):
        np.multiply(weights, time, out=owed)
        owed -= taken
        owed.argmax(axis=1, out=choice)
        cells[rows + choice] += 1
    return choices.T, taken
