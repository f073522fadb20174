"""What training reads from: sequences of tokens with a name and a fingerprint, of any kind."""

import hashlib
import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import Protocol

import numpy as np

from megatron_lite.data.flat import Stream, names_shards
from megatron_lite.data.indexed import IndexedDataset
from megatron_lite.data.packing import Packs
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


def open_source(
    kind: str, name: str, tokenizer: Tokenizer, seq_length: int, is_cut: bool = False
) -> Source:
    """Options follow the `kind`: "flat 32", "indexed sft unpacked". --split cuts it if `is_cut`."""
    kind, *options = kind.split(" ")
    if kind == "mock":
        return MockSource(tokenizer.vocab_size, tokenizer.eod)
    if kind == "flat" or names_shards(name):
        width = next((int(bits) for bits in options if bits in ("16", "32", "64")), 0)
        return FlatSource(name, tokenizer.vocab_size, seq_length, is_cut, width)
    if "sft" in options and IndexedDataset(name).holds_conversations:
        return Conversations(name, tokenizer, seq_length, "unpacked" not in options)
    return IndexedSource(name, tokenizer)


class IndexedSource(IndexedDataset):
    """A .bin and .idx pair."""

    def __init__(self, prefix: str, tokenizer: Tokenizer) -> None:
        super().__init__(prefix)
        if self.holds_conversations and not isinstance(self, Conversations):
            raise UserError(f"{self.prefix} holds conversations; give them to a run with --sft")
        check_dataset_tokenizer(self.prefix, tokenizer)
        self.name = self.prefix
        self.fingerprint = _fingerprint(self, self.span, self.tokens, tokenizer.vocab_size)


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
        self.seq_length, room = seq_length, seq_length + 1  # the last token is only a label
        self.packs = cache(lambda first, last: Packs(self.lengths[first:last], room, is_packed))
        if left_out := np.count_nonzero(self.lengths > room):
            log.warning(
                "%s: %s of %s conversations are too long for --seq-length %d, and are left out; "
                "%d would hold all", self.name, f"{left_out:,}", f"{len(self.lengths):,}",
                seq_length, self.lengths.max() - 1,
            )  # fmt: skip


class FlatSource:
    """Shards with no index, as one sequence; or as equal parts, for `--split` to choose among.

    An epoch begins where the last ended. Leaving off a few last tokens, so that the length shares
    no factor with `seq_length`, makes each epoch cut its windows at another offset.
    """

    def __init__(
        self, name: str, vocab_size: int, seq_length: int, is_cut: bool = False, bits: int = 0
    ) -> None:
        self.name, stream = name, Stream(name, vocab_size, bits)
        self.span, self.tokens = stream.read, stream.tokens
        parts = min(_MOST_PARTS, self.tokens // (_SAMPLES_OF_A_PART * seq_length)) * is_cut or 1
        self._starts = np.arange(parts + 1, dtype="<i8") * self.tokens // parts
        self.lengths = np.diff(self._starts)
        self.fingerprint = _fingerprint(self, self.span, self.tokens, vocab_size)
        while parts == 1 and self.lengths[0] and math.gcd(self.lengths[0], seq_length) > 1:
            self.lengths -= 1

    def place_of(self, sequence: int, start: int) -> int:
        return int(self._starts[sequence] + start)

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


def _fingerprint(
    source: Source, span: Callable[[int, int], np.ndarray], tokens: int, vocab_size: int
) -> str:
    """Of every length, and of the tokens that are probed, whose ids are checked on the way."""
    digest = hashlib.sha256(source.lengths.data)
    for start, count in _probes(tokens):
        check_tokens(probed := span(start, count), source.name, vocab_size)
        digest.update(probed.tobytes())
    return digest.hexdigest()[:32]


def _probes(size: int) -> Iterator[tuple[int, int]]:
    """(start, count) of what to read for a quick check: all of a small array, some of a large."""
    if size <= _WHOLE:
        yield 0, size
    else:
        yield from ((n * (size - _PROBE) // (_PROBES - 1), _PROBE) for n in range(_PROBES))


def check_tokens(tokens: np.ndarray, name: str, vocab_size: int) -> None:
    for token in (tokens.max(initial=0), tokens.min(initial=0)):
        if not 0 <= token < vocab_size:
            raise UserError(
                f"{name} holds token id {token}, outside the vocabulary of size {vocab_size}; "
                "give the tokenizer flags that it was preprocessed with, or preprocess it again"
            )
