"""Whole conversations packed into samples, and the order of those samples.

A pure function of the lengths and the seed: checkpoints rely on it never changing.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache

import numpy as np


class Packs:
    """Conversations longer than `room` are left out. Each of the others comes once an epoch."""

    def __init__(self, lengths: np.ndarray, room: int, is_packed: bool = True) -> None:
        fitting = np.flatnonzero(lengths <= room)
        longest_first = fitting[np.argsort(-lengths[fitting], kind="stable")]
        sizes = lengths[longest_first]
        samples = _best_fit(sizes.tolist(), room) if is_packed else np.arange(len(sizes))
        self._lengths, self._members = lengths, longest_first[np.argsort(samples, kind="stable")]
        self._bounds = np.cumsum([0, *np.bincount(samples)])
        self.conversations, self.count = len(sizes), len(self._bounds) - 1
        self.fill = sizes.sum(dtype=np.int64) / max(self.count * room, 1)
        self._shuffled = lru_cache(4)(_shuffled)

    def pieces(self, position: int, seed: int) -> Iterator[tuple[int, int, int]]:
        """(conversation, first token, count) for each part of the sample at a position."""
        epoch, place = divmod(int(position), self.count)
        sample = self._shuffled(self.count, seed, epoch)[place]
        for number in self._members[self._bounds[sample] : self._bounds[sample + 1]].tolist():
            yield number, 0, int(self._lengths[number])


def _best_fit(sizes: list[int], room: int) -> np.ndarray:
    """For each size in turn, the fullest sample that it fits into, or else a new one."""
    with_room: dict[int, list[int]] = defaultdict(list)
    rooms: list[int] = []  # those that some sample has left, in rising order
    chosen, count = np.empty(len(sizes), np.int64), 0
    for number, size in enumerate(sizes):
        at = bisect_left(rooms, size)
        if at == len(rooms):
            sample, left, count = count, room - size, count + 1
        else:
            sample, left = with_room[rooms[at]].pop(), rooms[at] - size
            if not with_room[rooms[at]]:
                del rooms[at]
        if not with_room[left]:
            insort(rooms, left)
        with_room[left].append(sample)
        chosen[number] = sample
    return chosen


def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch]).permutation(count)
