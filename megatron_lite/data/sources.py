"""What training reads from: an indexed dataset, shards with no index, or made-up documents.

Each is a `Source`: sequences of tokens, with a name and a fingerprint.
"""

import hashlib
import math
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple, Protocol

import numpy as np

from megatron_lite.arguments.flags.data import TOKEN_BITS
from megatron_lite.data.flat import Stream, names_shards
from megatron_lite.data.headerless import UnknownWidth
from megatron_lite.data.indexed import IndexedDataset
from megatron_lite.data.order import Packs
from megatron_lite.messages import UserError, log
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.record import check_dataset_tokenizer, read_record

_MOST_PARTS, _SAMPLES_OF_A_PART = 1000, 16
# Checkpoints hold fingerprints, so a change here needs a new version of their format.
_WHOLE, _PROBES, _PROBE = 1 << 21, 16, 1 << 13


class Source(Protocol):
    name: str
    lengths: np.ndarray  # of each sequence, in tokens
    fingerprint: str  # of the content alone

    def read(self, sequence: int, start: int, count: int) -> np.ndarray: ...


class ReadOptions(NamedTuple):
    """The flags that say how files are read. A checkpoint spells them as "indexed 32 sft"."""

    kind: str = "indexed"  # "flat" with --data-dir, and "mock" with --mock-data
    token_bits: int = 0
    sft: bool = False
    unpacked: bool = False

    def __str__(self) -> str:
        words = self.kind, self.token_bits, self.sft and "sft", self.unpacked and "unpacked"
        return " ".join(str(word) for word in words if word)

    @classmethod
    def parse(cls, text: str) -> "ReadOptions":
        kind, *words = text.split(" ")
        token_bits = next((bits for bits in TOKEN_BITS if str(bits) in words), 0)
        return cls(kind, token_bits, "sft" in words, "unpacked" in words)


def open_source(
    name: str,
    options: ReadOptions,
    tokenizer: Tokenizer,
    seq_length: int,
    is_cut: bool,
    known: Collection[str] = (),
) -> Source:
    """Open a dataset or a set of shards.

    `is_cut` says whether --split will divide it. `known` holds the fingerprints of the data that a
    checkpoint's run has read.
    """
    if options.kind == "mock":
        return MockSource(tokenizer.vocab_size, tokenizer.eod)
    if options.kind == "flat" or names_shards(name):
        open_shards = partial(FlatSource, name, tokenizer.vocab_size, seq_length, is_cut)
        return _with_known_width(open_shards, options.token_bits, known)
    if options.sft and IndexedDataset(name).holds_conversations:
        return Conversations(name, tokenizer, seq_length, not options.unpacked)
    return IndexedSource(name, tokenizer)


def _with_known_width(
    open_shards: Callable[[int], Source], stated_bits: int, known: Collection[str]
) -> Source:
    """Where no flag states the width of the ids, a checkpoint's fingerprint of them may."""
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
    """A .bin and .idx pair that this tokenizer wrote."""

    def __init__(self, prefix: str, tokenizer: Tokenizer) -> None:
        super().__init__(prefix)
        if self.holds_conversations and not isinstance(self, Conversations):
            raise UserError(f"{self.prefix} holds conversations; give them to a run with --sft")
        check_dataset_tokenizer(self.prefix, tokenizer)
        self.name = self.prefix
        self.fingerprint = _fingerprint(self, tokenizer.vocab_size)


class Conversations(IndexedSource):
    """`--split` cuts among the conversations, and each part is then packed by itself."""

    def __init__(self, prefix: str, tokenizer: Tokenizer, seq_length: int, is_packed: bool) -> None:
        super().__init__(prefix, tokenizer)
        record = read_record(self.prefix)
        if record and record.chat_template != tokenizer.chat_template:
            raise UserError(
                f"{self.name} was written with another chat template than the run has, from "
                "--chat-template or its first conversations; use one template for all"
            )
        room = seq_length + 1  # the last token is only a label
        self.packs = cache(lambda first, last: Packs(self.lengths[first:last], room, is_packed))
        if left_out := np.count_nonzero(self.lengths > room):
            log.warning(
                f"{self.name}: {left_out:,} of {len(self.lengths):,} conversations are too long "
                f"for --seq-length {seq_length}, and are left out; {self.lengths.max() - 1} would "
                "hold all"
            )


class FlatSource(Stream):
    """Shards with no index, as one sequence; or as equal parts, for `--split` to choose among.

    An epoch begins where the last ended. Leaving off a few last tokens, so that the length shares
    no factor with `seq_length`, makes each epoch cut its windows at another offset.
    """

    def __init__(
        self, name: str, vocab_size: int, seq_length: int, is_cut: bool, bits: int
    ) -> None:
        super().__init__(name, vocab_size, bits)
        parts = min(_MOST_PARTS, self.tokens // (_SAMPLES_OF_A_PART * seq_length)) * is_cut or 1
        self._part_starts = np.arange(parts + 1, dtype="<i8") * self.tokens // parts
        self.lengths = np.diff(self._part_starts)
        self.fingerprint = _fingerprint(self, vocab_size)
        while parts == 1 and self.lengths[0] and math.gcd(self.lengths[0], seq_length) > 1:
            self.lengths -= 1

    def place_of(self, sequence: int, start: int) -> int:
        return int(self._part_starts[sequence] + start)

    def read(self, sequence: int, start: int, count: int) -> np.ndarray:
        return self.span(self.place_of(sequence, start), int(count))


class MockSource:
    """Documents like those of Megatron's --mock-data: each counts up from 1, and then ends."""

    def __init__(self, vocab_size: int, eod: int) -> None:
        self.name = "mock data"
        self.lengths = np.random.default_rng(0).integers(1, 4096, 100_000, dtype=np.int32)
        self.fingerprint = f"mock-{vocab_size}-{eod}"
        self._counting, self._eod = np.arange(1, 4096) % vocab_size, eod

    def read(self, sequence: int, start: int, count: int) -> np.ndarray:
        tokens = self._counting[start : start + count].copy()
        if start + count == self.lengths[sequence]:
            tokens[-1:] = self._eod
        return tokens


def _fingerprint(source: IndexedSource | FlatSource, vocab_size: int) -> str:
    """A digest of every length, and of all tokens or some runs of them. It checks those ids too."""
    probes = [(0, source.tokens)]
    if source.tokens > _WHOLE:
        probes = [(n * (source.tokens - _PROBE) // (_PROBES - 1), _PROBE) for n in range(_PROBES)]
    digest = hashlib.sha256(source.lengths.data)
    for first, count in probes:
        tokens = source.span(first, count)
        check_tokens(tokens, source.name, vocab_size)
        digest.update(tokens.tobytes())
    return digest.hexdigest()[:32]


def check_tokens(tokens: np.ndarray, name: str, vocab_size: int) -> None:
    for token in (tokens.max(initial=0), tokens.min(initial=0)):
        if not 0 <= token < vocab_size:
            raise UserError(
                f"{name} holds token id {token}, outside the vocabulary of size {vocab_size}; "
                "give the tokenizer flags that it was preprocessed with, or preprocess it again"
            )
