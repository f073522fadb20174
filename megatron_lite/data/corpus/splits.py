"""Keeping a corpus's validation and test files out of the dataset of its training files."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from megatron_lite.data.corpus.compression import COMPRESSED_SUFFIX
from megatron_lite.messages import UserError
from megatron_lite.storage import absolute

_HELD_OUT_WORDS = r"val|valid|validation|dev|eval|test"
_TRAIN = re.compile(r"(?<![a-z])(train|training)(?![a-z])", re.IGNORECASE)
_HELD_OUT = re.compile(rf"(?<![a-z])({_HELD_OUT_WORDS})(?![a-z])", re.IGNORECASE)
# Plain text is not listed, as one document among many may well be called test.txt.
_HELD_OUT_RECORD_FILE = re.compile(
    rf"({_HELD_OUT_WORDS})\.(jsonl?|ndjson|parquet|pq|arrow|[ct]sv|xlsx)({COMPRESSED_SUFFIX})?",
    re.IGNORECASE,
)


class _MixedPair(NamedTuple):
    """The paths of a training file and a held-out file that are in the same input."""

    training: str
    held_out: str


def refuse_mixed_splits(paths: Sequence[str]) -> None:
    """Refuse inputs whose names say that some are for training and others are held out."""
    pair = _find_sibling_splits(paths)
    if pair is None:
        pair = _find_held_out_among_others(paths)
    if pair is not None:
        raise UserError(
            f"--input has {pair.training} and {pair.held_out}, so held-out text would be trained "
            "on; preprocess each split by itself, for --train-data-path, --valid-data-path and "
            "--test-data-path, or give --mix-splits to make one dataset of them"
        )


def _find_sibling_splits(paths: Sequence[str]) -> _MixedPair | None:
    """Find two paths that agree up to a split's name, such as wiki.train.txt and wiki.test.txt."""
    training_by_prefix: dict[str, str] = {}
    for path in paths:
        for prefix in _prefixes_before(_TRAIN, path):
            training_by_prefix.setdefault(prefix, path)
    for path in paths:
        for prefix in _prefixes_before(_HELD_OUT, path):
            if prefix in training_by_prefix:
                return _MixedPair(training=training_by_prefix[prefix], held_out=path)
    return None


def _prefixes_before(word: re.Pattern[str], path: str) -> list[str]:
    """The part of the absolute path that precedes each occurrence of `word`."""
    name = absolute(path)
    return [name[: match.start()] for match in word.finditer(name)]


def _find_held_out_among_others(paths: Sequence[str]) -> _MixedPair | None:
    """Find a file such as val.jsonl beside one that is not named as held out, such as 00.jsonl."""
    held_out = [path for path in paths if _HELD_OUT_RECORD_FILE.fullmatch(os.path.basename(path))]
    others = [path for path in paths if not _HELD_OUT.search(os.path.basename(path))]
    if held_out and others:
        return _MixedPair(training=others[0], held_out=held_out[0])
    return None
