"""Megatron's indexed dataset: PREFIX.bin holds the tokens, PREFIX.idx says where each sequence is.

After its header, the .idx holds three arrays: each sequence's length in tokens (int32), its offset
in the .bin in bytes (int64), and the documents' boundaries as sequence numbers (int64).

Conversations are stored as int32, with `~id` for each token that is outside the loss. The first
token always is, so a negative first token tells conversations from plain text.
"""

import struct
from functools import cached_property
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from megatron_lite.data.mapping import DataFile, map_range, open_data_file
from megatron_lite.messages import UserError
from megatron_lite.storage import AnyPath, as_path, file_of_prefix
from megatron_lite.storage.blocks import BlockCache, FileBlock, StreamedFile, prefetch
from megatron_lite.tokenizer.record import SUFFIX
from megatron_lite.tokenizer.sources import refuse_lfs_pointer

# The files of a dataset. The index is published last: with it, the files become a dataset.
SUFFIXES = (".bin", SUFFIX, ".idx")
UNFINISHED = ".unfinished"  # the suffix under which a dataset is staged while it is written

# The type of the tokens, by Megatron's code for it.
DTYPES: dict[int, np.dtype] = {
    1: np.dtype("u1"),
    2: np.dtype("i1"),
    3: np.dtype("<i2"),
    4: np.dtype("<i4"),
    5: np.dtype("<i8"),
    6: np.dtype("<f8"),
    7: np.dtype("<f4"),
    8: np.dtype("<u2"),
}
_CODE_OF_DTYPE = {dtype: code for code, dtype in DTYPES.items()}

_MAGIC = b"MMIDIDX\0\0"
_VERSION = 1
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, document boundaries
_FAIRSEQ_HEADER_BYTES = _HEADER.size - 8  # fairseq's index is the same, but has no boundaries
_LENGTH_BYTES = 4
_OFFSET_BYTES = 8
_BOUNDARY_BYTES = 8
_CHUNK = 1 << 14  # sequences written or checked at once
_PROBED_OFFSETS = 16  # of an index in a store, which is not fetched whole
_REMAKE = "copy it again, or make it again with tools/preprocess_data.py"


def token_dtype(vocab_size: int, conversations: bool = False) -> np.dtype:
    """The type in which a .bin stores ids: uint16 where Megatron uses it, and otherwise int32."""
    if vocab_size < 65_500 and not conversations:
        return np.dtype("<u2")
    return np.dtype("<i4")


def write_index(
    file: BinaryIO, lengths: ArrayLike, dtype: DTypeLike, documents: ArrayLike | None = None
) -> None:
    """Write the .idx of sequences that lie back to back in a .bin.

    `documents` holds the documents' boundaries as sequence numbers, from 0. By default, each
    sequence is one document.
    """
    lengths = np.asarray(lengths)
    dtype = np.dtype(dtype)
    if lengths.max(initial=0) >= 2**31:
        raise UserError(f"a document of {lengths.max():,} tokens is too long for an .idx; split it")
    boundaries = len(lengths) + 1 if documents is None else np.size(documents)
    file.write(_HEADER.pack(_MAGIC, _VERSION, _CODE_OF_DTYPE[dtype], len(lengths), boundaries))

    chunks = np.split(lengths, range(_CHUNK, len(lengths), _CHUNK))
    for chunk in chunks:
        file.write(chunk.astype("<i4").data)

    chunk_offset = 0
    for chunk in chunks:
        sizes = chunk.astype("<i8") * dtype.itemsize
        offsets = chunk_offset + np.cumsum(sizes) - sizes
        file.write(offsets.data)
        chunk_offset += int(sizes.sum())

    if documents is None:
        for start in range(0, boundaries, _CHUNK):
            file.write(np.arange(start, min(start + _CHUNK, boundaries), dtype="<i8").data)
    else:
        file.write(np.ascontiguousarray(documents, "<i8").data)


def prefix_of(path: str | AnyPath) -> str:
    """The prefix of a dataset that is named by its prefix, by its .bin or by its .idx."""
    path = str(path)
    names_a_file = path.endswith((".bin", ".idx")) and as_path(path).name  # and not a bucket
    if names_a_file and not file_of_prefix(path, ".idx").exists():
        return path.rpartition(".")[0]
    return path


class IndexedDataset:
    """A reader of one .bin and .idx pair, which checks that both are intact and belong together.

    From a store it downloads only the lengths, and streams the tokens through `cache`.

    Attributes:
        lengths: Each sequence's length, in tokens.
        size: The size of the .bin, in bytes.
        tokens: The number of tokens in the .bin.
    """

    def __init__(self, prefix: str | AnyPath, cache: BlockCache | None = None) -> None:
        self.prefix = prefix_of(prefix)
        self.idx_path = file_of_prefix(self.prefix, ".idx")
        self.bin_path = file_of_prefix(self.prefix, ".bin")
        for path in (self.idx_path, self.bin_path):
            if not path.is_file():
                raise UserError(f"{path} does not exist; {_how_to_name(self.prefix)}")
        cache = cache or BlockCache()
        self.index_file = open_data_file(self.idx_path, cache)
        self.file = open_data_file(self.bin_path, cache)
        self.is_streamed = isinstance(self.file, StreamedFile)
        self._map_index()
        self._chunk_offsets = self._sum_lengths()
        self.size = self._chunk_offsets[-1]
        if isinstance(self.index_file, StreamedFile):
            self._probe_offsets(self.index_file)
        else:
            self._check_offsets()
            self._check_documents_ascend()
        self._check_bin_size()
        self.tokens = self.size // self.dtype.itemsize
        self.holds_conversations = False
        if self.tokens > 0 and self.dtype == "<i4":
            self.holds_conversations = bool(self._read_stored(0, 1)[0] < 0)

    @cached_property
    def offsets(self) -> np.ndarray:
        """Each sequence's offset in the .bin, in bytes."""
        return map_range(self.index_file, self._offsets_at, self._documents_at).view("<i8")

    @cached_property
    def documents(self) -> np.ndarray:
        """The number of each document's first sequence, and then the number of sequences."""
        if self._is_fairseq:
            return np.arange(len(self.lengths) + 1)
        return map_range(self.index_file, self._documents_at, self.index_file.size).view("<i8")

    def read(self, sequence: int, start: int = 0, count: int | None = None) -> np.ndarray:
        """Read `count` tokens of a sequence from its token `start`; by default, all the rest."""
        if count is None:
            count = int(self.lengths[sequence]) - start
        return self.read_at(self._offset_of(sequence) + start * self.dtype.itemsize, count)

    def answers(self, sequence: int) -> np.ndarray:
        """The loss mask of a conversation: whether each of its tokens belongs to an answer."""
        return self._read_stored(self._offset_of(sequence), int(self.lengths[sequence])) >= 0

    def read_at(self, offset: int, count: int) -> np.ndarray:
        """Read `count` tokens from a byte offset of the .bin."""
        tokens = self._read_stored(offset, count)
        if self.holds_conversations:
            return np.maximum(tokens, ~tokens)  # of `id` and `~id`, the id is the larger
        return tokens

    def span(self, first: int, count: int) -> np.ndarray:
        """Read `count` tokens from the .bin's token `first`, across sequences if need be."""
        return self.read_at(first * self.dtype.itemsize, count)

    def place_of(self, sequence: int, start: int) -> int:
        """Where a sequence's token `start` lies, counted in tokens over the whole .bin."""
        return self._offset_of(sequence) // self.dtype.itemsize + int(start)

    def blocks_of_span(self, first: int, count: int) -> list[FileBlock]:
        """What `span` would have to fetch from a store. On a disk that is nothing."""
        return self.file.blocks(first * self.dtype.itemsize, count * self.dtype.itemsize)

    def check_documents(self) -> None:
        """Refuse documents that do not cover all the sequences.

        Training does not call this: it reads only sequences, and some writers break the rule.
        """
        if self.is_streamed:  # whose offsets have only been probed
            self._check_offsets()
        self._check_documents_ascend()
        bounds = self.documents
        if len(bounds) == 0 or bounds[0] != 0 or bounds[-1] != len(self.lengths):
            raise self._damaged_documents()

    def _offset_of(self, sequence: int) -> int:
        """A sequence's offset in the .bin, in bytes."""
        if self.is_streamed:  # where to look it up would cost a request
            chunk = sequence // _CHUNK
            tokens_before = self.lengths[chunk * _CHUNK : sequence].sum(dtype=np.int64)
            return self._chunk_offsets[chunk] + int(tokens_before) * self.dtype.itemsize
        return self._stored_offset(sequence)

    def _stored_offset(self, sequence: int) -> int:
        """A sequence's offset, from the file and not its map, so that a rewrite is noticed."""
        entry = self.index_file.read(self._offsets_at + _OFFSET_BYTES * sequence, _OFFSET_BYTES)
        return int.from_bytes(entry, "little")

    def _read_stored(self, offset: int, count: int) -> np.ndarray:
        """Read `count` values as the .bin stores them, with a conversation's `~id` left as is."""
        return np.frombuffer(self.file.read(offset, count * self.dtype.itemsize), self.dtype)

    def _map_index(self) -> None:
        """Check the size of the .idx against its header, and memory-map its lengths."""
        header = _read_header(self.index_file)
        self.dtype = header.dtype
        size = self.index_file.size
        table_bytes = (_LENGTH_BYTES + _OFFSET_BYTES) * header.sequences
        self._is_fairseq = size == _FAIRSEQ_HEADER_BYTES + table_bytes
        if self._is_fairseq:
            lengths_at = _FAIRSEQ_HEADER_BYTES
            boundaries = 0
        else:
            lengths_at = _HEADER.size
            boundaries = header.boundaries
        self._offsets_at = lengths_at + _LENGTH_BYTES * header.sequences
        self._documents_at = lengths_at + table_bytes
        end = self._documents_at + _BOUNDARY_BYTES * boundaries
        if size != end:
            fault = "is truncated" if size < end else "is damaged, or indexes more than text"
            raise UserError(
                f"{self.idx_path} {fault}: it has {size:,} bytes, not {end:,}; {_REMAKE}"
            )

        self.lengths = map_range(self.index_file, lengths_at, self._offsets_at).view("<i4")

    def _sum_lengths(self) -> list[int]:
        """The byte at which each chunk of sequences begins, and then that at which all end."""
        offsets = [0]
        for first in range(0, len(self.lengths), _CHUNK):
            lengths = self.lengths[first : first + _CHUNK]
            if lengths.min() < 0:
                raise self._damaged_at(first + int((lengths < 0).argmax()))
            offsets.append(offsets[-1] + int(lengths.sum(dtype=np.int64)) * self.dtype.itemsize)
        return offsets

    def _check_offsets(self) -> None:
        """Refuse sequences that do not lie back to back."""
        for chunk, first in enumerate(range(0, len(self.lengths), _CHUNK)):
            sizes = self.lengths[first : first + _CHUNK].astype(np.int64) * self.dtype.itemsize
            starts = self._chunk_offsets[chunk] + np.cumsum(sizes) - sizes
            is_wrong = starts != self.offsets[first : first + _CHUNK]
            if is_wrong.any():
                raise self._damaged_at(first + int(is_wrong.argmax()))

    def _probe_offsets(self, index: StreamedFile) -> None:
        """Do as `_check_offsets`, for some evenly spaced sequences."""
        count = min(_PROBED_OFFSETS, len(self.lengths))
        sequences = np.linspace(0, len(self.lengths) - 1, count, dtype=np.int64).tolist()
        places = [self._offsets_at + _OFFSET_BYTES * sequence for sequence in sequences]
        prefetch([block for place in places for block in index.blocks(place, _OFFSET_BYTES)])
        for sequence in sequences:
            if self._stored_offset(sequence) != self._offset_of(sequence):
                raise self._damaged_at(sequence)

    def _damaged_at(self, sequence: int) -> UserError:
        return UserError(f"{self.idx_path} is damaged at sequence {sequence:,}; {_REMAKE}")

    def _check_documents_ascend(self) -> None:
        for first in range(0, len(self.documents), _CHUNK):
            bounds = self.documents[first : first + _CHUNK + 1]
            if (bounds[1:] < bounds[:-1]).any():
                raise self._damaged_documents()

    def _damaged_documents(self) -> UserError:
        return UserError(f"{self.idx_path} is damaged in its document boundaries; {_REMAKE}")

    def _check_bin_size(self) -> None:
        """Refuse a .bin that has another size than its index describes."""
        if self.file.size == self.size:
            return
        refuse_lfs_pointer(self.file.read(0, min(self.file.size, 64)), self.bin_path)
        fault = "is truncated" if self.file.size < self.size else "does not belong to its index"
        raise UserError(
            f"{self.bin_path} {fault}: it has {self.file.size:,} bytes, and "
            f"{self.idx_path.name} describes {self.size:,}; {_REMAKE}"
        )


class _IndexHeader(NamedTuple):
    """The type of a dataset's tokens, and its numbers of sequences and of document boundaries."""

    dtype: np.dtype
    sequences: int
    boundaries: int


def _read_header(file: DataFile | StreamedFile) -> _IndexHeader:
    """Parse the header of an .idx, and refuse a file of any other format."""
    path = file.path
    header = file.read(0, min(file.size, _HEADER.size))
    refuse_lfs_pointer(header, path)
    if header.startswith(b"TNTIDX"):
        raise UserError(
            f"{path} is in Megatron's old lazy or cached format, not the mmap one; "
            "make it again with tools/preprocess_data.py"
        )
    magic = header[: len(_MAGIC)]
    if not _MAGIC.startswith(magic):
        raise UserError(f"{path} is not a Megatron index: it starts with {magic!r}; {_REMAKE}")
    if len(header) < _HEADER.size:
        raise UserError(f"{path} is truncated: it has {len(header)} bytes; {_REMAKE}")
    _, version, code, sequences, boundaries = _HEADER.unpack(header)
    if version != _VERSION or code not in DTYPES:
        raise UserError(
            f"{path} has version {version} and token type {code}, and only version {_VERSION} "
            f"with types 1 to {len(DTYPES)} is known; {_REMAKE}"
        )
    return _IndexHeader(DTYPES[code], sequences, boundaries)


def _how_to_name(prefix: str) -> str:
    """Advice for a prefix that names no dataset, with the likeliest dataset nearby."""
    path = as_path(prefix)
    folder = path if path.is_dir() else path.parent
    indexes: list[AnyPath] = sorted(folder.glob("*.idx"), key=str)
    named_alike = [index for index in indexes if index.name.startswith(path.stem)]
    if named_alike:
        indexes = named_alike
    for index in indexes:
        if index.with_suffix(".bin").is_file():
            return f"give the prefix of a .bin and .idx pair, such as {index.with_suffix('')}"
    return "give the prefix of a .bin and .idx pair, which tools/preprocess_data.py writes"
