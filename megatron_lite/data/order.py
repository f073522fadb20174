"""The order of one source's samples. Checkpoints rely on it never changing.

Text has Megatron's `Order` for the planned epochs, and then fresh ones. Its documents are shuffled
and joined into one stream, and sample j is the tokens j·S to j·S + S. More epochs only add to the
end of the stream, so a longer run keeps every earlier sample.

Conversations are never cut. They go whole into `Packs`, which each epoch shuffles.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

_CHUNK = 1 << 20
Piece = tuple[int, int, int]  # of a sample: a sequence, a first token in it, and a count


@dataclass(frozen=True)
class Epochs:
    """All that shapes an order, beside the documents and the seed."""

    tokens: int  # in one epoch
    seq_length: int
    planned: int  # the epochs that Megatron would build
    last_apart: bool  # a last epoch that is only partly used is shuffled by itself
    total: int

    def samples_in(self, epochs: int) -> int:
        return max(0, (epochs * self.tokens - 1) // self.seq_length)


def count_epochs(tokens: int, seq_length: int, planned: int, needed: int) -> Epochs:
    """The epochs of an order that was first `planned` for one number of samples."""

    def epochs_for(samples: int) -> int:
        return samples * seq_length // tokens + 1

    epochs = epochs_for(planned)
    from_last = planned - ((epochs - 1) * tokens - 1) // seq_length
    apart = epochs > 1 and from_last < int(0.8 * ((tokens - 1) // seq_length))
    return Epochs(tokens, seq_length, epochs, apart, max(epochs, epochs_for(needed)))


class Order(NamedTuple):
    documents: np.ndarray  # the stream's documents, by number within the split
    starts: np.ndarray  # the token at which each starts in the stream, and then the stream's end
    samples: np.ndarray  # the stream's samples, shuffled

    def pieces(self, position: int, seq_length: int) -> Iterator[Piece]:
        start = int(self.samples[position]) * seq_length
        end = start + seq_length + 1
        after_first, after_last = self.starts.searchsorted((start, end - 1), "right").tolist()
        documents = self.documents[after_first - 1 : after_last].tolist()
        edges = self.starts[after_first - 1 : after_last + 1].tolist()
        for document, (left, right) in zip(documents, pairwise(edges), strict=True):
            yield document, max(start - left, 0), min(end, right) - max(start, left)


def order_bytes(documents: int, epochs: Epochs) -> int:
    return 12 * documents * epochs.total + 4 * epochs.samples_in(epochs.total)


def build_order(
    lengths: np.ndarray,
    epochs: Epochs,
    seed: int,
    progress: Callable[[float], None] = lambda _: None,
) -> Order:
    count = len(lengths)
    lengths = np.require(lengths, requirements="A")  # an .idx is not aligned, which slows look-ups
    documents = np.tile(_numbers(count), epochs.total)
    samples = _numbers(epochs.samples_in(epochs.total))
    generator = np.random.RandomState(seed)  # numpy promises that this one never changes

    def shuffle(*cuts: int) -> None:
        """The epochs between neighbouring cuts: all documents first, as Megatron draws them."""
        for first, last in pairwise(cuts):
            generator.shuffle(documents[first * count : last * count])
        progress(0.4 * (cuts[0] + cuts[-1]) / epochs.total)
        for first, last in pairwise(cuts):
            generator.shuffle(samples[epochs.samples_in(first) : epochs.samples_in(last)])

    if epochs.last_apart:
        shuffle(0, epochs.planned - 1, epochs.planned)
    else:
        shuffle(0, epochs.planned)
    for epoch in range(epochs.planned, epochs.total):
        shuffle(epoch, epoch + 1)

    starts = np.zeros(len(documents) + 1, np.int64)
    for at in range(0, len(documents), _CHUNK):
        progress(0.8 + 0.2 * at / len(documents))
        sizes = lengths[documents[at : at + _CHUNK]]
        starts[at + 1 : at + 1 + _CHUNK] = starts[at] + np.cumsum(sizes, dtype=np.int64)
    return Order(documents, starts, samples)


def _numbers(count: int) -> np.ndarray:
    return np.arange(count, dtype=np.uint32 if count <= 2**32 else np.int64)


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
        self._shuffled = lru_cache(4)(_shuffled)  # its own, or a blend's sources would evict it

    def pieces(self, position: int, seed: int) -> Iterator[Piece]:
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
