"""Megatron's indexed dataset: PREFIX.bin holds the tokens, PREFIX.idx says where each sequence is.

Opening one checks that both files are whole and belong together.
Conversations are int32, and a token that does not count, as the first never does, is `~id`.
"""

import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from megatron_lite.data.mapping import DataFile
from megatron_lite.messages import UserError
from megatron_lite.tokenizer.record import SUFFIX
from megatron_lite.tokenizer.sources import refuse_lfs_pointer

_MAGIC = b"MMIDIDX\0\0"
_VERSION = 1
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, document boundaries
_FAIRSEQ_HEADER = _HEADER.size - 8  # whose index is the same, but has no boundaries
DTYPES = dict(enumerate(map(np.dtype, ["u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2"]), 1))
_CHUNK = 1 << 14  # sequences written or checked at once
REMAKE = "copy it again, or make it again with tools/preprocess_data.py"


def token_dtype(vocab_size: int, conversations: bool = False) -> np.dtype:
    return np.dtype("<u2" if vocab_size < 65_500 and not conversations else "<i4")


def write_index(
    file: BinaryIO, lengths: ArrayLike, dtype: DTypeLike, documents: ArrayLike | None = None
) -> None:
    """Write the .idx of sequences that lie back to back.

    `documents` holds the boundaries as sequence numbers, from 0; by default each sequence is one.
    """
    lengths, dtype = np.asarray(lengths), np.dtype(dtype)
    if lengths.max(initial=0) >= 2**31:
        raise UserError(f"a document of {lengths.max():,} tokens is too long for an .idx; split it")
    code = next(code for code, known in DTYPES.items() if known == dtype)
    boundaries = len(lengths) + 1 if documents is None else np.size(documents)
    file.write(_HEADER.pack(_MAGIC, _VERSION, code, len(lengths), boundaries))
    chunks = np.split(lengths, range(_CHUNK, len(lengths), _CHUNK))
    for chunk in chunks:
        file.write(chunk.astype("<i4").data)
    offset = 0
    for chunk in chunks:
        sizes = chunk.astype("<i8") * dtype.itemsize
        file.write((offset + np.cumsum(sizes) - sizes).data)
        offset += int(sizes.sum())
    if documents is not None:
        file.write(np.ascontiguousarray(documents, "<i8").data)
        return
    for start in range(0, boundaries, _CHUNK):
        file.write(np.arange(start, min(start + _CHUNK, boundaries), dtype="<i8").data)


def prefix_of(path: str | Path) -> str:
    """A dataset may be named by its prefix or by either of its files."""
    path = str(path)
    names_a_file = path.endswith((".bin", ".idx")) and not Path(f"{path}.idx").exists()
    return path[: -len(".bin")] if names_a_file else path


class IndexedDataset:
    """One pair of files. `lengths` counts tokens, `offsets` bytes and `documents` sequences."""

    def __init__(self, prefix: str | Path) -> None:
        self.prefix = prefix_of(prefix)
        self.idx_path, self.bin_path = Path(f"{self.prefix}.idx"), Path(f"{self.prefix}.bin")
        for path in (self.idx_path, self.bin_path):
            if not path.is_file():
                raise UserError(f"{path} does not exist; {_how_to_name(self.prefix)}")
        self.index_file, self.file = DataFile(self.idx_path), DataFile(self.bin_path)
        self._map_index()
        self.size = self._check_index()  # of the .bin, in bytes
        if self.file.size != self.size:
            refuse_lfs_pointer(self.file.read(0, min(self.file.size, 64)), self.bin_path)
            fault = "is truncated" if self.file.size < self.size else "does not belong to its index"
            raise UserError(
                f"{self.bin_path} {fault}: it has {self.file.size:,} bytes, and "
                f"{self.idx_path.name} describes {self.size:,}; {REMAKE}"
            )
        self.tokens = self.size // self.dtype.itemsize
        is_signed = self.tokens > 0 and self.dtype == "<i4"
        self.holds_conversations = is_signed and bool(self._stored(0, 1)[0] < 0)

    def read(self, sequence: int, start: int = 0, count: int | None = None) -> np.ndarray:
        """`count` tokens of a sequence from its token `start`; by default, all the rest."""
        if count is None:
            count = int(self.lengths[sequence]) - start
        return self.read_at(self._offset_of(sequence) + start * self.dtype.itemsize, count)

    def answers(self, sequence: int) -> np.ndarray:
        """Whether each token of a conversation counts."""
        return self._stored(self._offset_of(sequence), int(self.lengths[sequence])) >= 0

    def read_at(self, offset: int, count: int) -> np.ndarray:
        """`count` tokens from a byte offset of the .bin."""
        tokens = self._stored(offset, count)
        return np.maximum(tokens, ~tokens) if self.holds_conversations else tokens

    def span(self, first: int, count: int) -> np.ndarray:
        """`count` tokens from the .bin's token `first`."""
        return self.read_at(first * self.dtype.itemsize, count)

    def check_documents(self) -> None:
        """Documents must cover all sequences. Training skips this, as some writers break it."""
        if [*self.documents[:1], *self.documents[-1:]] != [0, len(self.lengths)]:
            raise UserError(f"{self.idx_path} is damaged in its document boundaries; {REMAKE}")

    def _offset_of(self, sequence: int) -> int:
        return int.from_bytes(self.index_file.read(self._offsets_at + 8 * sequence, 8), "little")

    def _stored(self, offset: int, count: int) -> np.ndarray:
        return np.frombuffer(self.file.read(offset, count * self.dtype.itemsize), self.dtype)

    def _map_index(self) -> None:
        self.dtype, sequences, boundaries = _read_header(self.index_file)
        lengths_at, size = _HEADER.size, self.index_file.size
        is_fairseq = size == _FAIRSEQ_HEADER + 12 * sequences
        if is_fairseq:
            lengths_at, boundaries = _FAIRSEQ_HEADER, 0
        self._offsets_at = lengths_at + 4 * sequences
        documents_at = self._offsets_at + 8 * sequences
        end = documents_at + 8 * boundaries
        if size != end:
            fault = "is truncated" if size < end else "is damaged, or indexes more than text"
            raise UserError(
                f"{self.idx_path} {fault}: it has {size:,} bytes, not {end:,}; {REMAKE}"
            )
        data = self.index_file.map()
        self.lengths = data[lengths_at : self._offsets_at].view("<i4")
        self.offsets = data[self._offsets_at : documents_at].view("<i8")
        self.documents = np.arange(sequences + 1) if is_fairseq else data[documents_at:].view("<i8")

    def _check_index(self) -> int:
        """Sequences must lie back to back, and documents in order. Returns where the last ends."""
        end = 0
        for first in range(0, len(self.lengths), _CHUNK):
            sizes = self.lengths[first : first + _CHUNK].astype(np.int64) * self.dtype.itemsize
            ends = np.cumsum(sizes) + end
            wrong = (sizes < 0) | (ends - sizes != self.offsets[first : first + _CHUNK])
            if wrong.any():
                sequence = first + wrong.argmax()
                raise UserError(f"{self.idx_path} is damaged at sequence {sequence:,}; {REMAKE}")
            end = int(ends[-1])
        for first in range(0, len(self.documents), _CHUNK):
            bounds = self.documents[first : first + _CHUNK + 1]
            if (bounds[1:] < bounds[:-1]).any():
                raise UserError(f"{self.idx_path} is damaged in its document boundaries; {REMAKE}")
        return end


def _read_header(file: DataFile) -> tuple[np.dtype, int, int]:
    """The type of the tokens, and the numbers of sequences and of document boundaries."""
    path, header = file.path, file.read(0, min(file.size, _HEADER.size))
    refuse_lfs_pointer(header, path)
    if header.startswith(b"TNTIDX"):
        raise UserError(
            f"{path} is in Megatron's old lazy or cached format, not the mmap one; "
            "make it again with tools/preprocess_data.py"
        )
    if not _MAGIC.startswith(header[: len(_MAGIC)]):
        raise UserError(f"{path} is not a Megatron index: it starts with {header[:9]!r}; {REMAKE}")
    if len(header) < _HEADER.size:
        raise UserError(f"{path} is truncated: it has {len(header)} bytes; {REMAKE}")
    _, version, code, sequences, boundaries = _HEADER.unpack(header)
    if version != _VERSION or code not in DTYPES:
        raise UserError(
            f"{path} has version {version} and token type {code}, and only version {_VERSION} "
            f"with types 1 to {len(DTYPES)} is known; {REMAKE}"
        )
    return DTYPES[code], sequences, boundaries


def _how_to_name(prefix: str) -> str:
    """Advice for a prefix that names no dataset, with the likeliest one nearby."""
    path = Path(prefix)
    nearby = sorted(path.glob("*.idx") if path.is_dir() else path.parent.glob("*.idx"))
    alike = [index for index in nearby if index.name.startswith(path.stem)] or nearby
    whole = [index.with_suffix("") for index in alike if index.with_suffix(".bin").is_file()]
    example = f", such as {whole[0]}" if whole else ", which tools/preprocess_data.py writes"
    return f"give the prefix of a .bin and .idx pair{example}"


SUFFIXES = (".bin", SUFFIX, ".idx")  # the index last: with it, the files become a dataset
UNFINISHED = ".unfinished"
