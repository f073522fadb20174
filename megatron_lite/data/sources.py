"""What training reads from: an indexed dataset, shards with no index, or mock documents.

Each is a `Source`: sequences of tokens, with a name and a fingerprint.
"""

import hashlib
import math
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Protocol, TypeGuard

import numpy as np

from megatron_lite.arguments.flags.data import TOKEN_BITS
from megatron_lite.data.flat import ShardStream, names_shards
from megatron_lite.data.headerless import UnknownWidth
from megatron_lite.data.indexed import IndexedDataset
from megatron_lite.data.packing import Packs
from megatron_lite.data.piece import Piece
from megatron_lite.messages import UserError, log
from megatron_lite.storage.blocks import BlockCache, FileBlock, prefetch
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.record import check_dataset_tokenizer, read_record

# Shards have no documents, so for --split they are cut into equal parts.
_MOST_PARTS = 1000
_FEWEST_SAMPLES_IN_A_PART = 16

# A fingerprint covers all the tokens of a small source, and evenly spaced probes of a large one.
# Checkpoints hold fingerprints, so a change here needs a new version of their format.
_SMALL_SOURCE_TOKENS = 1 << 21
_NUM_PROBES = 16
_PROBE_TOKENS = 1 << 13

_MOCK_DOCUMENTS = 100_000
_MOCK_LENGTH_LIMIT = 4096


class Source(Protocol):
    """One dataset of a blend: numbered sequences of token ids."""

    name: str
    lengths: np.ndarray  # of each sequence, in tokens
    fingerprint: str  # of the content alone, so that the files may move

    def read(self, sequence: int, start: int, count: int) -> np.ndarray:
        """Read `count` tokens of a sequence, from its token `start`."""


class ReadOptions(NamedTuple):
    """The flags that say how the data's files are read."""

    kind: str = "indexed"  # "flat" with --data-dir, and "mock" with --mock-data
    token_bits: int = 0  # the width of the ids in headerless shards; 0 if no flag states it
    sft: bool = False
    unpacked: bool = False  # each sample holds one conversation


def open_source(
    name: str,
    options: ReadOptions,
    tokenizer: Tokenizer,
    seq_length: int,
    is_cut: bool,
    known: Collection[str] = (),
    cache: BlockCache | None = None,
) -> Source:
    """Open an indexed dataset, a set of shards or mock data, as the name and the options say.

    `is_cut` says whether --split will divide it. `known` holds the fingerprints of the data that a
    checkpoint's run has read. Data in a store goes through `cache`.
    """
    if options.kind == "mock":
        return MockSource(tokenizer.vocab_size, tokenizer.eod)
    if options.kind == "flat" or names_shards(name):
        open_shards = partial(
            FlatSource, name, tokenizer.vocab_size, seq_length, is_cut, cache=cache
        )
        return _open_with_known_width(open_shards, options.token_bits, known)
    if options.sft and IndexedDataset(name, cache).holds_conversations:
        return Conversations(name, tokenizer, seq_length, not options.unpacked, cache)
    return IndexedSource(name, tokenizer, cache)


def _open_with_known_width(
    open_shards: Callable[[int], Source], stated_bits: int, known: Collection[str]
) -> Source:
    """Open shards with the stated width of ids, or else with one that gives a known fingerprint."""
    try:
        return open_shards(stated_bits)
    except UnknownWidth:
        if not known:
            raise
        for bits in TOKEN_BITS:
            with suppress(UserError):
                source = open_shards(bits)
                if source.fingerprint in known:
                    return source
        raise


class IndexedSource(IndexedDataset):
    """A .bin and .idx pair as a source, checked against the run's tokenizer."""

    def __init__(self, prefix: str, tokenizer: Tokenizer, cache: BlockCache | None = None) -> None:
        super().__init__(prefix, cache)
        if self.holds_conversations and not isinstance(self, Conversations):
            raise UserError(f"{self.prefix} holds conversations; give them to a run with --sft")
        check_dataset_tokenizer(self.prefix, tokenizer)
        self.name = self.prefix
        self.fingerprint = _fingerprint(self, tokenizer.vocab_size)


class Conversations(IndexedSource):
    """An indexed dataset for SFT, in which each sequence is a conversation with marked answers.

    `--split` cuts between conversations, and each split's part is then packed by itself.
    """

    def __init__(
        self,
        prefix: str,
        tokenizer: Tokenizer,
        seq_length: int,
        is_packed: bool,
        cache: BlockCache | None = None,
    ) -> None:
        super().__init__(prefix, tokenizer, cache)
        record = read_record(self.prefix)
        if record and record.chat_template != tokenizer.chat_template:
            raise UserError(
                f"{self.name} was written with another chat template than the run has, from "
                "--chat-template or its first conversations; use one template for all"
            )
        self._room = seq_length + 1  # the last token is only a label
        self._is_packed = is_packed
        self._packs: dict[tuple[int, int], Packs] = {}
        too_long = np.count_nonzero(self.lengths > self._room)
        if too_long:
            log.warning(
                f"{self.name}: {too_long:,} of {len(self.lengths):,} conversations are too long "
                f"for --seq-length {seq_length}, and are left out; {self.lengths.max() - 1} would "
                "hold all"
            )

    def packs(self, first: int, last: int) -> Packs:
        """The conversations from `first` up to `last`, packed into samples on the first call."""
        if (first, last) not in self._packs:
            self._packs[first, last] = Packs(self.lengths[first:last], self._room, self._is_packed)
        return self._packs[first, last]


class FlatSource(ShardStream):
    """Shards with no index as a source: one sequence, or equal parts for `--split` to choose among.

    An epoch begins where the last ended. A single sequence leaves off a few last tokens, so that
    its length shares no factor with `seq_length`. Each epoch then cuts its samples at a new offset.
    """

    def __init__(
        self,
        name: str,
        vocab_size: int,
        seq_length: int,
        is_cut: bool,
        bits: int,
        cache: BlockCache | None = None,
    ) -> None:
        super().__init__(name, vocab_size, bits, cache)
        parts = 1
        if is_cut:
            parts_that_fit = self.tokens // (_FEWEST_SAMPLES_IN_A_PART * seq_length)
            parts = max(1, min(_MOST_PARTS, parts_that_fit))
        self._part_starts = np.arange(parts + 1, dtype="<i8") * self.tokens // parts
        self.lengths = np.diff(self._part_starts)
        # The fingerprint is taken before the shortening, which depends on `seq_length`.
        self.fingerprint = _fingerprint(self, vocab_size)
        if parts == 1:
            while self.lengths[0] and math.gcd(self.lengths[0], seq_length) > 1:
                self.lengths[0] -= 1

    def place_of(self, sequence: int, start: int) -> int:
        """Where a sequence's token `start` lies, counted in tokens over all the shards."""
        return int(self._part_starts[sequence] + start)

    def read(self, sequence: int, start: int, count: int) -> np.ndarray:
        return self.span(self.place_of(sequence, start), int(count))


class MockSource:
    """Documents like those of Megatron's --mock-data: each counts up from 1, and then ends."""

    def __init__(self, vocab_size: int, eod: int) -> None:
        self.name = "mock data"
        generator = np.random.default_rng(0)
        self.lengths = generator.integers(1, _MOCK_LENGTH_LIMIT, _MOCK_DOCUMENTS, dtype=np.int32)
        self.fingerprint = f"mock-{vocab_size}-{eod}"
        self._counting = np.arange(1, _MOCK_LENGTH_LIMIT) % vocab_size
        self._eod = eod

    def read(self, sequence: int, start: int, count: int) -> np.ndarray:
        tokens = self._counting[start : start + count].copy()
        if start + count == self.lengths[sequence]:
            tokens[-1:] = self._eod
        return tokens


def is_streamed(source: Source) -> TypeGuard[IndexedSource | FlatSource]:
    """Whether a source's files are in a store."""
    return isinstance(source, IndexedSource | FlatSource) and source.is_streamed


def blocks_of(source: Source, piece: Piece) -> list[FileBlock]:
    """The blocks in a store that hold a piece of a source. A source on a disk has none."""
    if not is_streamed(source):
        return []
    return source.blocks_of_span(source.place_of(piece.sequence, piece.start), int(piece.length))


def _fingerprint(source: IndexedSource | FlatSource, vocab_size: int) -> str:
    """A digest of a source's lengths and of some of its tokens, whose ids are checked too."""
    if source.tokens > _SMALL_SOURCE_TOKENS:
        probe_tokens = _PROBE_TOKENS
        last_start = source.tokens - probe_tokens
        starts = [probe * last_start // (_NUM_PROBES - 1) for probe in range(_NUM_PROBES)]
    else:
        probe_tokens = source.tokens
        starts = [0]
    prefetch([block for start in starts for block in source.blocks_of_span(start, probe_tokens)])
    digest = hashlib.sha256(source.lengths.data)
    for start in starts:
        tokens = source.span(start, probe_tokens)
        check_tokens(tokens, source.name, vocab_size)
        digest.update(tokens.tobytes())
    return digest.hexdigest()[:32]


def check_tokens(tokens: np.ndarray, name: str, vocab_size: int) -> int:
    """Refuse ids outside the vocabulary, and return the largest. `name` says where they lie."""
    largest = tokens.max(initial=0)
    least = 0 if tokens.dtype.kind == "u" else tokens.min(initial=0)
    for token in (largest, least):
        if not 0 <= token < vocab_size:
            raise UserError(
                f"{name} holds token id {token}, outside the vocabulary of size {vocab_size}; "
                "give the tokenizer flags that it was preprocessed with, or preprocess it again"
            )
    return int(largest)
