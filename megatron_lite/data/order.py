"""The order of the samples of one source of plain text. Checkpoints rely on it never changing.

It is Megatron's order for the planned epochs, and any further epoch is shuffled by itself. The
documents are shuffled and joined into one stream. With a sequence length S, sample j is that
stream's tokens j·S to j·S + S, and the samples are shuffled too. More epochs only add to the end of
the stream, so a longer run keeps every earlier sample.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from megatron_lite.data.piece import Piece

_CHUNK = 1 << 20  # documents whose lengths are summed at once
# Megatron shuffles the last epoch by itself if less than this fraction of it is used.
_LAST_EPOCH_THRESHOLD = 0.8


@dataclass(frozen=True)
class Epochs:
    """How many epochs of a source an order covers, and which of them are shuffled together."""

    tokens: int  # in one epoch
    seq_length: int
    planned: int  # the epochs that Megatron would build
    last_apart: bool  # the last planned epoch is only partly used, and is shuffled by itself
    total: int

    def samples_in(self, epochs: int) -> int:
        """The number of complete samples in the first `epochs` epochs."""
        return max(0, (epochs * self.tokens - 1) // self.seq_length)

    def shuffle_rounds(self) -> Iterator[list[int]]:
        """The boundaries, in epochs, of the ranges that each round of shuffling covers."""
        if self.last_apart:
            yield [0, self.planned - 1, self.planned]
        else:
            yield [0, self.planned]
        for epoch in range(self.planned, self.total):
            yield [epoch, epoch + 1]


def count_epochs(tokens: int, seq_length: int, planned: int, needed: int) -> Epochs:
    """Count the epochs of an order that is planned for `planned` samples but gives `needed`."""
    planned_epochs = planned * seq_length // tokens + 1
    needed_epochs = needed * seq_length // tokens + 1
    samples_per_epoch = (tokens - 1) // seq_length
    samples_before_last = ((planned_epochs - 1) * tokens - 1) // seq_length
    samples_from_last = planned - samples_before_last
    is_last_short = samples_from_last < int(_LAST_EPOCH_THRESHOLD * samples_per_epoch)
    return Epochs(
        tokens=tokens,
        seq_length=seq_length,
        planned=planned_epochs,
        last_apart=planned_epochs > 1 and is_last_short,
        total=max(planned_epochs, needed_epochs),
    )


class Order(NamedTuple):
    """One source's shuffled samples, like Megatron's document, sample and shuffle indexes."""

    documents: np.ndarray  # the stream's documents, by number within the split
    starts: np.ndarray  # the token at which each starts in the stream, and then the stream's end
    samples: np.ndarray  # the numbers of the stream's samples, shuffled

    def pieces(self, position: int, seq_length: int, first_sequence: int = 0) -> Iterator[Piece]:
        """The pieces of documents that make the sample at a position.

        `first_sequence` is the number in the source of the split's first document.
        """
        start = int(self.samples[position]) * seq_length
        end = start + seq_length + 1
        after_first, after_last = self.starts.searchsorted((start, end - 1), "right").tolist()
        documents = self.documents[after_first - 1 : after_last].tolist()
        edges = self.starts[after_first - 1 : after_last + 1].tolist()
        for document, (left, right) in zip(documents, pairwise(edges), strict=True):
            piece_start = max(start, left)
            piece_end = min(end, right)
            yield Piece(first_sequence + document, piece_start - left, piece_end - piece_start)


def order_bytes(documents: int, epochs: Epochs) -> int:
    """The size of an `Order`: 4 + 8 bytes for each document of each epoch, and 4 for a sample."""
    return 12 * documents * epochs.total + 4 * epochs.samples_in(epochs.total)


def build_order(
    lengths: np.ndarray,
    epochs: Epochs,
    seed: int,
    progress: Callable[[float], None] = lambda done: None,
) -> Order:
    """Shuffle documents of these lengths, and then their samples, with Megatron's random draws."""
    count = len(lengths)
    lengths = np.require(lengths, requirements="A")  # an .idx is not aligned, which slows look-ups
    documents = np.tile(_compact_arange(count), epochs.total)
    samples = _compact_arange(epochs.samples_in(epochs.total))

    generator = np.random.RandomState(seed)  # NumPy promises that this generator never changes
    for boundaries in epochs.shuffle_rounds():
        # Megatron shuffles the documents of every range before the samples of any.
        for first, last in pairwise(boundaries):
            generator.shuffle(documents[first * count : last * count])
        progress(0.4 * (boundaries[0] + boundaries[-1]) / epochs.total)
        for first, last in pairwise(boundaries):
            generator.shuffle(samples[epochs.samples_in(first) : epochs.samples_in(last)])

    starts = np.zeros(len(documents) + 1, np.int64)
    for first in range(0, len(documents), _CHUNK):
        progress(0.8 + 0.2 * first / len(documents))
        sizes = lengths[documents[first : first + _CHUNK]]
        starts[first + 1 : first + 1 + _CHUNK] = starts[first] + np.cumsum(sizes, dtype=np.int64)
    return Order(documents, starts, samples)


def _compact_arange(count: int) -> np.ndarray:
    """The numbers below `count`, in 32 bits if they fit."""
    return np.arange(count, dtype=np.uint32 if count <= 2**32 else np.int64)
