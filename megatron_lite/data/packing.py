"""Packing conversations into samples for SFT. Checkpoints rely on this order never changing.

A conversation is never cut. The packing is best-fit decreasing, as in Ding et al., "Fewer
Truncations Improve Language Modeling" (https://arxiv.org/abs/2404.10830).
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from megatron_lite.data.piece import Piece


class Packs:
    """Conversations packed into samples of `room` tokens, which each epoch shuffles anew.

    Conversations longer than `room` are left out, and each of the others comes once in an epoch.
    Without `is_packed`, each sample holds one conversation.
    """

    def __init__(self, lengths: np.ndarray, room: int, is_packed: bool = True) -> None:
        fitting = np.flatnonzero(lengths <= room)
        longest_first = fitting[np.argsort(-lengths[fitting], kind="stable")]
        sizes = lengths[longest_first]
        sample_numbers = _best_fit(sizes.tolist(), room) if is_packed else np.arange(len(sizes))
        self._lengths = lengths
        # Sample n holds the conversations `_members[_bounds[n] : _bounds[n + 1]]`.
        self._members = longest_first[np.argsort(sample_numbers, kind="stable")]
        self._bounds = np.cumsum([0, *np.bincount(sample_numbers)])
        self.conversations = len(sizes)
        self.count = len(self._bounds) - 1  # of samples
        self.fill = sizes.sum(dtype=np.int64) / max(self.count * room, 1)  # what is not padding
        # Each source has its own cache, or the sources of a blend would evict each other.
        self._permutation = lru_cache(maxsize=4)(_permutation)

    def pieces(self, position: int, seed: int, first_sequence: int = 0) -> Iterator[Piece]:
        """The conversations of the sample at a position.

        `first_sequence` is the number in the source of the split's first conversation.
        """
        epoch, position_in_epoch = divmod(int(position), self.count)
        sample = self._permutation(self.count, seed, epoch)[position_in_epoch]
        members = self._members[self._bounds[sample] : self._bounds[sample + 1]]
        for number in members.tolist():
            yield Piece(first_sequence + number, 0, int(self._lengths[number]))


def _best_fit(sizes: list[int], room: int) -> np.ndarray:
    """Put each size into the fullest sample that has room for it, or else into a new sample.

    Returns the number of the sample that each size went into.
    """
    samples_by_space: dict[int, list[int]] = defaultdict(list)
    spaces: list[int] = []  # each amount of free space that some sample has, in rising order
    chosen = np.empty(len(sizes), np.int64)
    num_samples = 0
    for number, size in enumerate(sizes):
        tightest = bisect_left(spaces, size)
        if tightest == len(spaces):
            space = room
            sample = num_samples
            num_samples += 1
        else:
            space = spaces[tightest]
            sample = samples_by_space[space].pop()
            if not samples_by_space[space]:
                del spaces[tightest]
        space_left = space - size
        if not samples_by_space[space_left]:
            insort(spaces, space_left)
        samples_by_space[space_left].append(sample)
        chosen[number] = sample
    return chosen


def _permutation(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch]).permutation(count)
