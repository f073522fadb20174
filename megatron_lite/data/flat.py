"""Tokens with no index, as nanoGPT, llm.c and their kin write them: one file, or many in a row."""

import glob
import io
import os
import re
import struct
from bisect import bisect_right
from itertools import accumulate
from pathlib import Path

import numpy as np

from megatron_lite.data import headerless
from megatron_lite.data.indexed import DTYPES, prefix_of
from megatron_lite.data.mapping import DataFile
from megatron_lite.messages import UserError, first_line, listed, log
from megatron_lite.tokenizer.sources import refuse_lfs_pointer

FLAT_DTYPE = headerless.DTYPE_OF_BITS[headerless.NANOGPT_BITS]
SUFFIXES = ".bin", ".npy", ".ds"
SPLIT_WORDS = {
    "train": re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE),
    "val": re.compile(r"(?<![a-z])val(id(ation)?)?(?![a-z])", re.IGNORECASE),
    "test": re.compile(r"(?<![a-z])test(?![a-z])", re.IGNORECASE),
}
REMAKE = "copy it again, or make the folder with tools/prepare_text.py"
_LLMC_HEADER, _LLMC_WIDTHS = 1024, {20240520: 2, 20240801: 4}  # bytes of an id, by magic number
_PACKED = re.compile(rb"PK\x03\x04|\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ")
_PROBED_BYTES = 2**16


class Shard:
    """One file. With no header, its ids have `bits` bits; 0 means that no flag says so."""

    def __init__(self, path: Path, vocab_size: int, bits: int) -> None:
        self.file = DataFile(path)
        head = self.file.read(0, min(self.file.size, _PROBED_BYTES))
        refuse_lfs_pointer(head, path)
        headerless.refuse_corpus(path, head, bits)
        if _PACKED.match(head):
            raise UserError(f"{path} is compressed, or from torch.save; give the bare tokens")
        stated = None
        self.apparent_bits = None  # of ids that are read as 16 bits, and look like another width
        if head.startswith(b"\x93NUMPY"):
            self.format, (self.start, self.dtype, stated) = "NumPy", _numpy_header(head, path)
        elif head.startswith(b"LITPKDS") and len(head) > 24 and head[15] in DTYPES:
            self.format, self.start, self.dtype = "lit-gpt", 24, DTYPES[head[15]]
        elif header := _llmc_header(head, self.file.size):
            self.format, self.start, (self.dtype, stated) = "llm.c", _LLMC_HEADER, header
        else:
            bits = bits or headerless.bits_by_name(path, head, vocab_size)
            self.format = "headerless"
            self.start = 0
            self.dtype = headerless.DTYPE_OF_BITS[bits]
            if bits == 16:
                self.apparent_bits = headerless.other_width(head, vocab_size)
        self.tokens, odd = divmod(self.file.size - self.start, self.dtype.itemsize)
        if stated not in (None, self.tokens):
            raise UserError(
                f"{path} is truncated, or is no shard of tokens: its {self.format} header counts "
                f"{stated:,}, and it has room for {self.tokens:,}; copy it again"
            )
        if odd:
            bits = 8 * self.dtype.itemsize
            raise UserError(f"{path} ends in the middle of a {bits}-bit token; {REMAKE}")

    def span(self, first: int, count: int) -> np.ndarray:
        width = self.dtype.itemsize
        return np.frombuffer(self.file.read(self.start + first * width, count * width), self.dtype)


class Stream:
    """The shards that a file's name, a folder or a glob stands for, back to back."""

    def __init__(self, name: str, vocab_size: int, bits: int = 0) -> None:
        self.name, paths = name, shards_of(name)
        _check_names(name, paths)
        self.shards = [Shard(path, vocab_size, bits) for path in paths]
        self._starts = [0, *accumulate(shard.tokens for shard in self.shards)]
        self.tokens = self._starts[-1]

    def span(self, first: int, count: int) -> np.ndarray:
        """`count` tokens from the stream's token `first`."""
        number = min(bisect_right(self._starts, first), len(self.shards)) - 1
        parts: list[np.ndarray] = []
        while count or not parts:
            shard, at = self.shards[number], first - self._starts[number]
            taken = min(count, shard.tokens - at)
            parts.append(shard.span(at, taken))
            number, first, count = number + 1, first + taken, count - taken
        return np.concatenate(parts)


def _check_names(name: str, paths: list[Path]) -> None:
    if not paths:
        raise UserError(f"{name} does not exist; check --data-dir, {REMAKE}")
    for path in paths:
        if path.with_suffix(".idx").exists() and path.name not in headerless.NANOGPT_NAMES:
            raise UserError(f"{path} has an index; give its prefix to --data-path")
    shared = os.path.commonpath(paths)
    inner = [str(path.relative_to(shared)) for path in paths]
    if len({tuple(bool(w.search(each)) for w in SPLIT_WORDS.values()) for each in inner}) > 1:
        raise UserError(
            f"{name} mixes the shards of several splits; give their folder as "
            "--data-dir, or a glob for each as --train-data-path and --valid-data-path"
        )


def shards_of(name: str) -> list[Path]:
    """The files of a name, a folder or a glob, sorted by name with numbers by their value."""
    if Path(name).is_file():
        return [Path(name)]
    found = Path(name).iterdir() if Path(name).is_dir() else map(Path, glob.glob(name))
    paths = [p for p in found if p.suffix.lower() in SUFFIXES and not p.name.startswith(".")]
    return sorted(paths, key=lambda p: re.sub(r"\d+", lambda n: n[0].zfill(20), str(p)))


def names_shards(name: str) -> bool:
    """Whether it stands for shards. A .bin and .idx pair that has lost its index does not."""
    prefix = prefix_of(name)
    beside = (os.path.exists(prefix + suffix) for suffix in (".idx", ".tokenizer"))
    if prefix.endswith("_document") or any(beside):
        return False
    paths = shards_of(name)
    return bool(paths) and not (Path(name).is_dir() and any(Path(name).glob("*.idx")))


def split_in(folder: Path, split: str) -> str:
    """The file, subfolder or glob in a --data-dir that holds the split "train" or "val"."""
    usual, word = folder / f"{split}.bin", SPLIT_WORDS[split]
    paths = [path for path in shards_of(str(folder)) if word.search(path.name)]
    if usual.exists() and (others := [path.name for path in paths if path != usual]):
        log.warning("%s is read, and these are not: %s", usual, listed(others))
    if usual.exists() or not folder.is_dir():
        return str(usual)
    if inner := [path for path in sorted(folder.iterdir()) if word.fullmatch(path.name)]:
        return str(inner[0])
    if len(paths) < 2:
        return str(paths[0] if paths else usual)
    shared = os.path.commonprefix([p.name for p in paths]).rstrip("0123456789")  # noqa: RUF071
    name = glob.escape(str(folder / shared)) + "*"
    if not word.search(shared) or shards_of(name) != paths:
        raise UserError(
            f"--data-dir {folder} holds several sets of shards ({listed([p.name for p in paths])});"
            " give a glob for each split, as --train-data-path and --valid-data-path"
        )
    return name


def _llmc_header(head: bytes, size: int) -> tuple[np.dtype, int] | None:
    """The ids' type and number. A fork has a magic number of its own, so its count must fit."""
    if len(head) < _LLMC_HEADER or any(head[64:_LLMC_HEADER]):
        return None
    magic, _, count = struct.unpack_from("<3I", head)
    fits = (width for width in (2, 4) if count and size == _LLMC_HEADER + width * count)
    width = _LLMC_WIDTHS.get(magic) or next(fits, 2 * (magic // 10_000 == 2024))
    return (np.dtype(f"<u{width}"), count) if width else None


def _numpy_header(head: bytes, path: Path) -> tuple[int, np.dtype, int]:
    """Where the ids start, their type and their number."""
    file, formats = io.BytesIO(head), np.lib.format
    try:
        is_first = formats.read_magic(file) == (1, 0)
        read = formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0
        shape, by_columns, dtype = read(file)
        if dtype.kind not in "iu" or by_columns:
            raise ValueError(f"it holds {dtype}{' by columns' * by_columns}")
    except Exception as error:  # a damaged header can raise anything
        raise UserError(f"{path} is no array of ids ({first_line(error)}); save integers") from None
    return file.tell(), dtype, int(np.prod(shape, dtype=object))
