"""What training reads from: sequences of tokens with a name and a fingerprint, of any kind."""

import hashlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import numpy as np

from megatron_lite.data.indexed import IndexedDataset
from megatron_lite.data.mapping import DataFile
from megatron_lite.messages import UserError
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.record import check_dataset_tokenizer
from megatron_lite.tokenizer.sources import refuse_lfs_pointer

FLAT_DTYPE = np.dtype("<u2")
# Checkpoints hold fingerprints, so a change here needs a new version of their format.
_WHOLE, _PROBES, _PROBE = 1 << 21, 16, 1 << 13


class Source(Protocol):
    name: str
    lengths: np.ndarray  # of each sequence, in tokens
    fingerprint: str  # of the content alone

    def read(self, sequence: int, start: int, count: int) -> np.ndarray: ...


def open_source(kind: str, name: str, tokenizer: Tokenizer, seq_length: int) -> Source:
    if kind == "mock":
        return MockSource(tokenizer.vocab_size, tokenizer.eod)
    if kind == "flat":
        return FlatSource(Path(name), tokenizer, seq_length)
    return IndexedSource(name, tokenizer)


class IndexedSource(IndexedDataset):
    """A .bin and .idx pair."""

    def __init__(self, prefix: str, tokenizer: Tokenizer) -> None:
        super().__init__(prefix)
        check_dataset_tokenizer(self.prefix, tokenizer)
        self.name = self.prefix
        self.fingerprint = _fingerprint(self, self.file, self.dtype, tokenizer.vocab_size)


class FlatSource:
    """nanoGPT's train.bin or val.bin: one sequence of uint16, with no index.

    An epoch begins where the last ended. Leaving off a few last tokens, so that the length shares
    no factor with `seq_length`, makes each epoch cut its windows at another offset.
    """

    def __init__(self, path: Path, tokenizer: Tokenizer, seq_length: int) -> None:
        remake = "copy it again, or make the folder with tools/prepare_text.py"
        if not path.is_file():
            raise UserError(f"{path} does not exist; check --data-dir, {remake}")
        self.file = DataFile(path)
        refuse_lfs_pointer(self.file.read(0, min(self.file.size, 64)), path)
        count, odd = divmod(self.file.size, FLAT_DTYPE.itemsize)
        if odd:
            raise UserError(f"{path} ends in the middle of a 16-bit token; {remake}")
        self.name, self.lengths = str(path), np.array([count], "<i8")
        self.fingerprint = _fingerprint(self, self.file, FLAT_DTYPE, tokenizer.vocab_size)
        while self.lengths[0] and math.gcd(self.lengths[0], seq_length) > 1:
            self.lengths -= 1

    def read(self, sequence: int, start: int, count: int) -> np.ndarray:
        width = FLAT_DTYPE.itemsize
        return np.frombuffer(self.file.read(start * width, count * width), FLAT_DTYPE)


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


def _fingerprint(source: Source, file: DataFile, dtype: np.dtype, vocab_size: int) -> str:
    """Of every length, and of the tokens that are probed, whose ids are checked on the way."""
    digest = hashlib.sha256(source.lengths.data)
    for start, count in _probes(file.size // dtype.itemsize):
        probed = file.read(start * dtype.itemsize, count * dtype.itemsize)
        check_tokens(np.frombuffer(probed, dtype), source.name, vocab_size)
        digest.update(probed)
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
