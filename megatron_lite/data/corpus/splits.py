"""Keeping a corpus's validation and test files out of the dataset of its training files."""

import os
import re
from collections.abc import Sequence

from megatron_lite.data.corpus.folders import COMPRESSED
from megatron_lite.messages import UserError

_HELD_OUT_WORDS = r"val|valid|validation|dev|eval|test"
_TRAIN = re.compile(r"(?<![a-z])(train|training)(?![a-z])", re.IGNORECASE)
_HELD_OUT = re.compile(rf"(?<![a-z])({_HELD_OUT_WORDS})(?![a-z])", re.IGNORECASE)
# Plain text is not listed, as one document among many may well be called test.txt.
_HELD_OUT_RECORDS = re.compile(
    rf"({_HELD_OUT_WORDS})\.(jsonl?|ndjson|parquet|pq|arrow|[ct]sv)({COMPRESSED})?", re.IGNORECASE
)


def refuse_mixed_splits(paths: Sequence[str]) -> None:
    """Refuse inputs whose names say that some are for training and others are held out."""
    pair = _siblings(paths) or _held_out_among_others(paths)
    if pair:
        raise UserError(
            f"--input has {pair[0]} and {pair[1]}, so held-out text would be trained on; "
            "preprocess each split by itself, for --train-data-path, --valid-data-path and "
            "--test-data-path, or give --mix-splits to make one dataset of them"
        )


def _siblings(paths: Sequence[str]) -> tuple[str, str] | None:
    """Two paths that are alike up to their split's name, as wiki.train.txt and wiki.test.txt."""
    training_by_start: dict[str, str] = {}
    for path in paths:
        for start in _starts_before(_TRAIN, path):
            training_by_start.setdefault(start, path)
    for path in paths:
        for start in _starts_before(_HELD_OUT, path):
            if start in training_by_start:
                return training_by_start[start], path
    return None


def _starts_before(word: re.Pattern[str], path: str) -> list[str]:
    absolute = os.path.abspath(path)
    return [absolute[: found.start()] for found in word.finditer(absolute)]


def _held_out_among_others(paths: Sequence[str]) -> tuple[str, str] | None:
    """A file such as val.jsonl, and another whose name holds nothing out, such as 00.jsonl."""
    held_out = [path for path in paths if _HELD_OUT_RECORDS.fullmatch(os.path.basename(path))]
    others = [path for path in paths if not _HELD_OUT.search(os.path.basename(path))]
    if held_out and others:
        return others[0], held_out[0]
    return None
