"""One split's samples: the indexes that its plan calls for, and reading by position.

A position goes through the blend to a source, through that source's order to pieces of its
sequences, and from those to tokens.
"""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megatron_lite.allocation import guarding_allocation
from megatron_lite.data.blend import Blend, build_blend
from megatron_lite.data.cache import Build, Index, Progress, cached
from megatron_lite.data.order import Epochs, Order, build_order, count_epochs, order_bytes
from megatron_lite.data.packing import Packs
from megatron_lite.data.piece import Piece
from megatron_lite.data.plan import Plan, Share
from megatron_lite.data.sources import Conversations, Source, blocks_of, check_tokens, is_streamed
from megatron_lite.storage import AnyPath, Url, is_url
from megatron_lite.storage.blocks import prefetch
from megatron_lite.storage.mirror import cache_home

# Below these sizes an index builds in a fraction of a second, and is cached only on request.
_SMALL_ORDER_BYTES = 1 << 25
_SMALL_BLEND_SAMPLES = 100_000
# Mock data repeats after this many samples, so that no run waits for its order.
_MOCK_SAMPLES = 1 << 18


class _TextShare(NamedTuple):
    """A share of plain text, with all that is needed to build its order."""

    share: Share
    lengths: np.ndarray  # of the share's documents
    epochs: Epochs

    @property
    def order_bytes(self) -> int:
        return order_bytes(self.share.last - self.share.first, self.epochs)


class Samples:
    """The samples of one split, read by their position from `plan.begins` up to `plan.ends`.

    Nothing changes after construction, so several threads may read at once.
    """

    def __init__(
        self,
        name: str,
        plan: Plan,
        sources: Mapping[str, Source],
        vocab_size: int,
        cache_path: AnyPath | None,
    ) -> None:
        self.name = name
        self.plan = plan
        self.once = plan.once
        self._vocab_size = vocab_size
        self._cache_path = cache_path
        self._sources = [sources[share.name] for share in plan.sources]
        self.is_streamed = any(map(is_streamed, self._sources))  # from a store
        self._period = _MOCK_SAMPLES if plan.options.kind == "mock" else sys.maxsize
        self._indexes: list[Index] = []

        # A cyclic order may draw samples from past the last position.
        reach = plan.cycle.reach(plan.ends) if plan.cycle else plan.ends
        self.blend: Blend | None = None
        if len(plan.sources) > 1:
            self.blend = self._open_blend(reach - plan.begins)

        # Both are by the source's number: conversations have packs, and plain text has an order.
        self.packs: dict[int, Packs] = {}
        for number, share in enumerate(plan.sources):
            source = self._sources[number]
            if isinstance(source, Conversations):
                self.packs[number] = source.packs(share.first, share.last)
        self._orders = self._open_orders(self.taken(reach))

    def __len__(self) -> int:
        return self.plan.ends

    def read(self, positions: Iterable[int]) -> np.ndarray:
        """The samples at some positions, as int64 [len(positions), seq_length + 1]."""
        positions = list(positions)
        self.fetch(positions)
        rows = np.empty((len(positions), self.plan.seq_length + 1), np.int64)
        for row, position in zip(rows, positions, strict=True):
            for index in self._indexes:
                index.require_unchanged()
            source, pieces = self.locate(position)
            tokens = np.concatenate([source.read(*piece) for piece in pieces])
            check_tokens(tokens, source.name, self._vocab_size)
            if len(tokens) != len(row):
                # Conversations are padded by repeating their tokens. With one pad id, a MoE router
                # would send all the padding to the same experts.
                tokens = np.resize(tokens, len(row))
            row[:] = tokens
        return rows

    def fetch(self, positions: Iterable[int]) -> None:
        """Bring what these samples need from a store into its cache, with all requests at once."""
        if not self.is_streamed:
            return
        blocks = []
        for position in positions:
            source, pieces = self.locate(position)
            for piece in pieces:
                blocks += blocks_of(source, piece)
        prefetch(blocks)

    def marks(self, positions: Iterable[int]) -> tuple[np.ndarray, np.ndarray]:
        """Two boolean masks over the tokens that `read` gives for the same positions.

        The first marks each token that follows the end of a document or conversation. The second
        marks the tokens of a conversation's answers.
        """
        positions = list(positions)
        shape = (len(positions), self.plan.seq_length + 2)  # the last piece may end past the row
        boundaries = np.zeros(shape, bool)
        answers = np.zeros(shape, bool)
        for row, position in enumerate(positions):
            source, pieces = self.locate(position)
            piece_ends = np.cumsum([piece.length for piece in pieces])
            boundaries[row, piece_ends] = True
            if isinstance(source, Conversations):
                is_answer = np.concatenate([source.answers(piece.sequence) for piece in pieces])
                answers[row, : len(is_answer)] = is_answer
        return boundaries[:, :-1], answers[:, :-1]

    def locate(self, position: int) -> tuple[Source, list[Piece]]:
        """The source of the sample at a position, and the pieces of it that make the sample."""
        plan = self.plan
        if not plan.begins <= position < plan.ends:
            raise IndexError(f"{self.name} sample {position} of {plan.ends}")
        if plan.cycle is not None:
            position = plan.cycle.sample_at(position)
        position_in_phase = position - plan.begins

        if self.blend is None:
            number = 0
            taken = position_in_phase
        else:
            number, taken = self.blend.locate(position_in_phase)

        share = plan.sources[number]
        position_in_source = (share.used + taken) % self._period
        if number in self.packs:
            pieces = self.packs[number].pieces(position_in_source, plan.seed, share.first)
        else:
            pieces = self._orders[number].pieces(position_in_source, plan.seq_length, share.first)
        return self._sources[number], list(pieces)

    def source_numbers(self, first: int, count: int) -> np.ndarray:
        """In a blend, the number of the source at each of `count` positions from `first`."""
        assert self.blend is not None
        for index in self._indexes:
            index.require_unchanged()
        positions = np.arange(first, first + count)
        if self.plan.cycle is not None:
            positions = np.array([self.plan.cycle.sample_at(x) for x in positions.tolist()])
        return self.blend.choices.reshape(-1)[positions - self.plan.begins].astype(np.intp)

    def taken(self, position: int) -> list[int]:
        """The number of samples that each source has given in this phase, before a position."""
        position_in_phase = position - self.plan.begins
        if self.blend is None:
            return [position_in_phase]
        return self.blend.taken(position_in_phase)

    def _open_blend(self, size: int) -> Blend:
        """Load or build the blend of this phase's first `size` positions."""
        weights = [share.weight for share in self.plan.sources]
        arrays = self._open_index(
            "blend",
            key=[weights, size],
            build=partial(build_blend, np.array(weights), size),
            is_large=size > _SMALL_BLEND_SAMPLES,
            peak_bytes=4 * size,
        )
        return Blend(*arrays)

    def _open_orders(self, taken: list[int]) -> dict[int, Order]:
        """Load or build the order of each source of plain text, long enough for `taken` samples.

        They share one index file, since a blend may have a thousand sources.
        """
        texts: dict[int, _TextShare] = {}
        for number, share in enumerate(self.plan.sources):
            if number in self.packs:
                continue
            planned = min(share.planned, self._period)
            needed = min(share.used + taken[number], self._period)
            epochs = count_epochs(share.tokens, self.plan.seq_length, planned, needed)
            lengths = self._sources[number].lengths[share.first : share.last]
            texts[number] = _TextShare(share, lengths, epochs)
        if not texts:
            return {}

        shares = [text.share for text in texts.values()]
        contents = [(share.fingerprint, share.first, share.last) for share in shares]
        sizes = [text.order_bytes for text in texts.values()]
        arrays = self._open_index(
            "order",
            key=[self.plan.seed, contents, [text.epochs for text in texts.values()]],
            build=partial(_build_orders, list(texts.values()), self.plan.seed),
            is_large=sum(sizes) > _SMALL_ORDER_BYTES,
            peak_bytes=max(sizes),
        )
        stream = iter(arrays)
        return {
            number: Order(documents=next(stream), starts=next(stream), samples=next(stream))
            for number in texts
        }

    def _open_index(
        self, kind: str, *, key: list[object], build: Build, is_large: bool, peak_bytes: int
    ) -> list[np.ndarray]:
        """Load an index's arrays from the cache, or build them if `peak_bytes` fit in memory."""
        flags = "--train-iters or --train-samples" if self.name == "train" else "--eval-iters"
        what = f"the sample order of {len(self):,} {self.name} samples"

        def build_if_it_fits(progress: Progress) -> Iterator[np.ndarray]:
            with guarding_allocation(
                what, peak_bytes, f"lower {flags}, or see --build-indexes-only"
            ):
                yield from build(progress)

        folders = []
        if is_large or self._cache_path:
            folders = _cache_folders(self.plan, self._cache_path)
        shared = self._cache_path if isinstance(self._cache_path, Url) else None
        index = cached(folders, f"the {self.name} {kind}", [kind, *key], build_if_it_fits, shared)
        self._indexes.append(index)
        return index.arrays


def _build_orders(
    texts: Sequence[_TextShare], seed: int, progress: Progress
) -> Iterator[np.ndarray]:
    """Yield the arrays of each share's `Order` in turn, so that only one is in memory at a time."""
    total_bytes = sum(text.order_bytes for text in texts)

    def report(bytes_before: int, bytes_of_order: int, fraction: float) -> None:
        progress((bytes_before + fraction * bytes_of_order) / total_bytes)

    bytes_done = 0
    for text in texts:
        order_progress = partial(report, bytes_done, text.order_bytes)
        yield from build_order(text.lengths, text.epochs, seed, order_progress)
        bytes_done += text.order_bytes


def _cache_folders(plan: Plan, cache_path: AnyPath | None) -> list[Path]:
    """The folders in which to cache indexes, best first: the flag's or the data's, then home."""
    fallback = cache_home() / "index-cache"
    if isinstance(cache_path, Path):
        return [cache_path, fallback]
    if cache_path or plan.options.kind == "mock" or is_url(plan.sources[0].name):
        return [fallback]
    return [_folder_holding(plan.sources[0].name) / "index-cache", fallback]


def _folder_holding(name: str) -> Path:
    """The nearest real folder above a dataset, whose name may have wildcards in its folders."""
    for parent in Path(name).parents:
        if parent.is_dir():
            return parent
    return Path()
