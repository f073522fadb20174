"""Blending weighted sources: which source each position of a split reads.

Megatron's greedy rule gives position i to the source with the largest `weight * max(i, 1) - taken`,
the earlier on a tie. The rule is sequential, but it forgets its past: started from different
counts, it soon makes the same choices. So the positions are cut into lanes that NumPy advances
together, each from guessed counts. A lane goes on until it reaches exactly the counts that the lane
ahead recorded. The first lane starts from the true counts, so the result is exact.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_LANE_CELLS = 1 << 15  # lanes times sources, to stay in the processor's cache


class Blend(NamedTuple):
    """The source of every position of a split, in blocks with running counts for quick look-up."""

    choices: np.ndarray  # [block, position in the block]: the source's number
    counts: np.ndarray  # [block + 1, source]: the samples taken before the block

    def locate(self, position: int) -> tuple[int, int]:
        """The number of a position's source, and how many samples that source has given before."""
        block, step = divmod(position, self.choices.shape[1])
        source = int(self.choices[block, step])
        in_block = np.count_nonzero(self.choices[block, :step] == source)
        return source, int(self.counts[block, source] + in_block)

    def taken(self, position: int) -> list[int]:
        """The number of samples that each source has given before a position."""
        block, step = divmod(position, self.choices.shape[1])
        in_block = np.bincount(self.choices[block, :step], minlength=self.counts.shape[1])
        return (self.counts[block] + in_block).tolist()


def build_blend(
    weights: np.ndarray, size: int, progress: Callable[[float], None] = lambda done: None
) -> Blend:
    """Choose the sources of at least `size` positions, for weights that sum to 1."""
    num_sources = len(weights)
    # With blocks of this size, their counts take under 2 bytes a position.
    block_size = min(256 + 4 * num_sources, size + 1)
    num_blocks = size // block_size + 1
    choices = np.empty((num_blocks, block_size), np.min_scalar_type(num_sources - 1))
    counts = np.full((num_blocks + 1, num_sources), -1, np.int64)

    num_lanes = max(1, _LANE_CELLS // num_sources)
    blocks_per_lane = -(-num_blocks // num_lanes)
    pending = np.arange(0, num_blocks, blocks_per_lane)  # the next block of each unfinished lane
    counts[pending] = _guess_counts(weights, pending * block_size)
    blocks_done = 0
    while len(pending):
        choices[pending], reached = _advance_lanes(
            weights, counts[pending], pending * block_size, block_size
        )
        blocks_done += len(pending)
        progress(min(blocks_done / num_blocks, 0.99))
        following = pending + 1
        differs = (counts[following] != reached).any(axis=1)
        counts[following] = reached
        pending = following[differs & (following < num_blocks)]
    return Blend(choices, counts)


def _guess_counts(weights: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Estimate each source's count at some positions, rounded by the largest remainder method."""
    remainders, floors = np.modf(positions[:, None] * weights)
    remainder_rank = np.argsort(np.argsort(-remainders, kind="stable"))
    missing = positions - floors.sum(axis=1)
    rounds_up = remainder_rank < missing[:, None]
    return floors + rounds_up


def _advance_lanes(
    weights: np.ndarray, counts: np.ndarray, positions: np.ndarray, steps: int
) -> tuple[np.ndarray, np.ndarray]:
    """Choose the source of the next `steps` positions in each lane, a stretch of the split.

    A lane starts at `positions` with `counts` taken. Each position goes to the source that is
    furthest behind its weight.

    Returns the choices [lane, step] and the final counts [lane, source].
    """
    taken = counts.astype(np.float64)  # [lane, source]
    taken_flat = taken.reshape(-1)
    lane_offsets = np.arange(len(taken)) * len(weights)
    # [step, lane, 1]
    step_positions = np.maximum(np.arange(steps)[:, None] + positions, 1.0)[:, :, None]
    choices = np.empty((steps, len(taken)), np.intp)
    deficit = np.empty_like(taken)
    for position, choice in zip(step_positions, choices, strict=True):
        np.multiply(weights, position, out=deficit)
        deficit -= taken
        deficit.argmax(axis=1, out=choice)
        taken_flat[lane_offsets + choice] += 1
    return choices.T, taken
