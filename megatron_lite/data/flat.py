"""Tokens with no index, as nanoGPT, llm.c and their kin write them: one file, or many shards."""

import os
import re
from bisect import bisect_right
from collections.abc import Iterator
from glob import escape
from itertools import accumulate

import numpy as np

from megatron_lite.data import headerless
from megatron_lite.data.headers import Header, read_header
from megatron_lite.data.indexed import prefix_of
from megatron_lite.data.mapping import open_data_file
from megatron_lite.messages import UserError, listed, log
from megatron_lite.storage import AnyPath, as_path, file_of_prefix, for_each, glob
from megatron_lite.storage.blocks import BlockCache, FileBlock, StreamedFile
from megatron_lite.tokenizer.sources import refuse_lfs_pointer

FLAT_DTYPE = headerless.DTYPE_OF_BITS[headerless.NANOGPT_BITS]
# The word in a file's or folder's name that says which split it holds.
SPLIT_WORDS = {
    "train": re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE),
    "val": re.compile(r"(?<![a-z])val(id(ation)?)?(?![a-z])", re.IGNORECASE),
    "test": re.compile(r"(?<![a-z])test(?![a-z])", re.IGNORECASE),
}
_SHARD_SUFFIXES = (".bin", ".npy", ".ds")
_REMAKE = "copy it again, or make the folder with tools/prepare_text.py"
# The first bytes of zip (which torch.save writes), gzip, Zstandard and xz.
_COMPRESSED_MAGIC = re.compile(rb"PK\x03\x04|\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ")
_HEAD_BYTES = 2**16  # that are read to tell a file's format


class Shard:
    """One file of token ids, with or without a header.

    With no header, its ids have `bits` bits. A `bits` of 0 means that no flag states the width.
    """

    def __init__(
        self, path: AnyPath, vocab_size: int, bits: int, cache: BlockCache | None = None
    ) -> None:
        self.file = open_data_file(path, cache or BlockCache())
        head = self.file.read(0, min(self.file.size, _HEAD_BYTES))
        refuse_lfs_pointer(head, path)
        headerless.refuse_corpus(path, head, bits)
        if _COMPRESSED_MAGIC.match(head):
            raise UserError(f"{path} is compressed, or from torch.save; give the bare tokens")

        # If the ids are read as 16 bits but look like another width, this is that width.
        self.apparent_bits: int | None = None
        header = read_header(path, head, self.file.size)
        if header is None:
            if not bits:
                bits = headerless.bits_by_name(path, head, vocab_size)
            if bits == 16:
                self.apparent_bits = headerless.other_width(head, vocab_size)
            header = Header("headerless", 0, headerless.DTYPE_OF_BITS[bits])
        self.format = header.format
        self.start = header.size
        self.dtype = header.dtype
        self.tokens = self._count_tokens(header)

    def span(self, first: int, count: int) -> np.ndarray:
        """Read `count` tokens from the shard's token `first`."""
        id_bytes = self.dtype.itemsize
        content = self.file.read(self.start + first * id_bytes, count * id_bytes)
        return np.frombuffer(content, self.dtype)

    def blocks_of_span(self, first: int, count: int) -> list[FileBlock]:
        """What `span` would have to fetch from a store. On a disk that is nothing."""
        id_bytes = self.dtype.itemsize
        return self.file.blocks(self.start + first * id_bytes, count * id_bytes)

    def _count_tokens(self, header: Header) -> int:
        """Count the tokens from the file's size, and refuse a size that the header contradicts."""
        path = self.file.path
        tokens, spare_bytes = divmod(self.file.size - header.size, header.dtype.itemsize)
        if header.tokens is not None and header.tokens != tokens:
            raise UserError(
                f"{path} is truncated, or is no shard of tokens: its {header.format} header counts "
                f"{header.tokens:,}, and it has room for {tokens:,}; copy it again"
            )
        if spare_bytes:
            bits = 8 * header.dtype.itemsize
            raise UserError(f"{path} ends in the middle of a {bits}-bit token; {_REMAKE}")
        return tokens


class ShardStream:
    """The shards that a file's name, a folder or a glob stands for, read as one token stream."""

    def __init__(
        self, name: str, vocab_size: int, bits: int = 0, cache: BlockCache | None = None
    ) -> None:
        self.name = name
        paths = shards_of(name)
        _check_names(name, paths)
        cache = cache or BlockCache()
        self.shards = for_each(lambda path: Shard(path, vocab_size, bits, cache), paths)
        self.is_streamed = isinstance(self.shards[0].file, StreamedFile)
        self._starts = [0, *accumulate(shard.tokens for shard in self.shards)]
        self.tokens = self._starts[-1]

    def span(self, first: int, count: int) -> np.ndarray:
        """Read `count` tokens from the stream's token `first`, across shards if need be."""
        return np.concatenate([shard.span(*span) for shard, span in self._cut(first, count)])

    def blocks_of_span(self, first: int, count: int) -> list[FileBlock]:
        """What `span` would have to fetch from a store. On a disk that is nothing."""
        parts = self._cut(first, count)
        return [block for shard, span in parts for block in shard.blocks_of_span(*span)]

    def _cut(self, first: int, count: int) -> Iterator[tuple[Shard, tuple[int, int]]]:
        """The shards of a span, each with its own first token and count. An empty span has one."""
        number = min(bisect_right(self._starts, first), len(self.shards)) - 1
        while True:
            shard = self.shards[number]
            first_in_shard = first - self._starts[number]
            taken = min(count, shard.tokens - first_in_shard)
            yield shard, (first_in_shard, taken)
            number += 1
            first += taken
            count -= taken
            if not count:
                return


def _check_names(name: str, paths: list[AnyPath]) -> None:
    """Refuse a name that stands for no shards, for an indexed dataset, or for several splits."""
    if not paths:
        raise UserError(f"{name} does not exist; check --data-dir, {_REMAKE}")
    have_indexes = for_each(lambda path: path.with_suffix(".idx").exists(), paths)
    for path, has_index in zip(paths, have_indexes, strict=True):
        if has_index and path.name not in headerless.NANOGPT_NAMES:
            raise UserError(f"{path} has an index; give its prefix to --data-path")
    parts = [str(path).split("/") for path in paths]
    shared = len(os.path.commonprefix(parts))  # noqa: RUF071
    named_splits = {_splits_named_in("/".join(each[shared:])) for each in parts}
    if len(named_splits) > 1:
        raise UserError(
            f"{name} mixes the shards of several splits; give their folder as "
            "--data-dir, or a glob for each as --train-data-path and --valid-data-path"
        )


def _splits_named_in(text: str) -> frozenset[str]:
    return frozenset(split for split, word in SPLIT_WORDS.items() if word.search(text))


def shards_of(name: str) -> list[AnyPath]:
    """The shard files of a name, a folder or a glob, sorted by name with numbers by their value."""
    path = as_path(name)
    if path.is_file():
        return [path]
    found = path.iterdir() if path.is_dir() else glob(name)
    return sorted(filter(_is_named_like_shard, found), key=_natural_sort_key)


def _is_named_like_shard(path: AnyPath) -> bool:
    return path.suffix.lower() in _SHARD_SUFFIXES and not path.name.startswith(".")


def _natural_sort_key(path: AnyPath) -> str:
    """A path with its numbers padded with zeros, so that shard 10 sorts after shard 9."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), str(path))


def names_shards(name: str) -> bool:
    """Whether a word of --data-path stands for shards, as opposed to an indexed dataset.

    A .bin that has lost its .idx counts as an indexed dataset, so that the loss is reported.
    """
    prefix = prefix_of(name)
    if prefix.endswith("_document"):
        return False
    if file_of_prefix(prefix, ".idx").exists() or file_of_prefix(prefix, ".tokenizer").exists():
        return False
    if not shards_of(name):
        return False
    is_folder_of_indexed_datasets = as_path(name).is_dir() and any(as_path(name).glob("*.idx"))
    return not is_folder_of_indexed_datasets


def split_in(folder: AnyPath, split: str) -> str:
    """The file, subfolder or glob in a --data-dir that holds the split "train" or "val"."""
    nanogpt_file = folder / f"{split}.bin"
    word = SPLIT_WORDS[split]
    paths = [path for path in shards_of(str(folder)) if word.search(path.name)]
    if nanogpt_file.exists():
        others = [path.name for path in paths if path != nanogpt_file]
        if others:
            log.warning("%s is read, and these are not: %s", nanogpt_file, listed(others))
        return str(nanogpt_file)
    if folder.is_dir():
        for name in sorted(path.name for path in folder.iterdir()):
            if word.fullmatch(name):
                return str(folder / name)
        if len(paths) == 1:
            return str(paths[0])
        if paths:
            return _glob_of_series(folder, paths, word)
    return str(nanogpt_file)  # which is then reported as missing


def _glob_of_series(folder: AnyPath, paths: list[AnyPath], word: re.Pattern[str]) -> str:
    """The glob that matches exactly these shards of a split. Refuses them if there is none."""
    names = [path.name for path in paths]
    stem = os.path.commonprefix(names).rstrip("0123456789")  # noqa: RUF071
    pattern = escape(str(folder / stem)) + "*"
    if not word.search(stem) or shards_of(pattern) != paths:
        raise UserError(
            f"--data-dir {folder} holds several sets of shards ({listed(names)});"
            " give a glob for each split, as --train-data-path and --valid-data-path"
        )
    return pattern
