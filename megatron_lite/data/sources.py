"""What training reads from: sequences of tokens with a name and a fingerprint, of any kind."""

import hashlib
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from megatron_lite.data.indexed import REMAKE, IndexedDataset
from megatron_lite.messages import UserError
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.record import check_dataset_tokenizer

# Checkpoints hold fingerprints, so a change here needs a new version of the stored state.
_WHOLE, _PROBES, _PROBE = 1 << 21, 16, 1 << 13


class Source(Protocol):
    name: str
    lengths: np.ndarray  # of each sequence, in tokens
    fingerprint: str  # of the content alone

    def read(self, sequence: int, start: int, count: int) -> np.ndarray: ...


class IndexedSource(IndexedDataset):
    """A .bin and .idx pair. Its fingerprint covers every length, and the tokens that are probed."""

    def __init__(self, prefix: str, tokenizer: Tokenizer, mmap: bool = True) -> None:
        super().__init__(prefix, mmap)
        check_dataset_tokenizer(self.prefix, tokenizer)
        self.name = self.prefix
        if self.lengths.min(initial=0) < 0 or self.lengths.sum(dtype=np.int64) != self.tokens:
            raise UserError(f"{self.idx_path} is damaged: its lengths do not add up; {REMAKE}")
        digest = hashlib.sha256(self.lengths.data)
        with self.bin_path.open("rb") as file:  # a map would read far around each probe
            for start, count in probes(self.tokens):
                file.seek(start * self.dtype.itemsize)
                probed = file.read(count * self.dtype.itemsize)
                check_tokens(np.frombuffer(probed, self.dtype), self.name, tokenizer.vocab_size)
                digest.update(probed)
        self.fingerprint = digest.hexdigest()[:32]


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


def probes(size: int) -> Iterator[tuple[int, int]]:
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
