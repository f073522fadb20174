"""Refusals of data that opens without a fault, but would give a wrong model or a wrong score.

Most name a flag that overrules them. Callers leave out the data that a checkpoint's run has already
read, so that the run can go on.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import TypeGuard

import numpy as np

from megatron_lite.data.flat import Shard, ShardStream
from megatron_lite.data.paths import Selection
from megatron_lite.data.sources import Conversations, FlatSource, IndexedSource, Source
from megatron_lite.messages import UserError, listed
from megatron_lite.storage import AnyPath, real
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.record import read_record

_NUMBER = re.compile(r"\d+")
_SHARD_COUNT = re.compile(r"\d[-_]of[-_](\d+)")
# The search for an end token reads this far, which is longer than any book.
_SEARCHED_TOKENS = 2**25
_TOKENS_AT_ONCE = 2**16
_SEARCHED_SEQUENCES = 64
# This fraction of the conversations may be left out as too long, with only a notice.
_LONG_CONVERSATIONS_SHARE = 0.05


def require_one_series(stream: ShardStream) -> None:
    """Refuse shards that seem to be only a part of a series, or to belong to several series."""
    paths = [shard.file.path for shard in stream.shards]
    fault = _unlike_names(paths)
    if fault is None:
        fault = _missing_number(paths)
    if fault is None:
        fault = _unlike_widths(stream.shards)
    if fault is not None:
        raise UserError(
            f"{stream.name} is not one whole series of shards: {fault}. To read these files as "
            "they are, give --allow-irregular-shards"
        )


def _unlike_names(paths: Sequence[AnyPath]) -> str | None:
    """Describe how shards' names differ in more than their numbers, or return None.

    Masks, offsets and shuffled copies often lie beside the tokens, under such names.
    """
    patterns = sorted({_NUMBER.sub("*", path.name) for path in paths})
    if len(patterns) > 1:
        return f"their names differ ({listed(patterns)}); give a glob for each series"
    return None


def _missing_number(paths: Sequence[AnyPath]) -> str | None:
    """Describe a gap in the numbering of shards, or return None.

    A name may hold several numbers. Each must count up among the names that start alike.
    """
    shards_by_start: dict[tuple[AnyPath, str], dict[int, AnyPath]] = defaultdict(dict)
    for path in paths:
        for number in _NUMBER.finditer(path.name):
            start = path.name[: number.start()]
            shards_by_start[path.parent, start][int(number[0])] = path
    for shards in shards_by_start.values():
        for before, after in pairwise(sorted(shards)):
            if after != before + 1:
                return f"{shards[before]} is followed by {shards[after]}; restore those between"
    count = _SHARD_COUNT.search(paths[0].name)
    if count and 1 < len(paths) < int(count[1]):
        return f"their names count {int(count[1])}, and {len(paths)} are there; restore the others"
    return None


def _unlike_widths(shards: Sequence[Shard]) -> str | None:
    """Describe two shards whose ids seem to differ in width, or return None.

    Ids that are read too wide fall outside the vocabulary, and are caught there. Ids that are read
    too narrow may all lie within it.
    """
    suspects = [shard for shard in shards if shard.apparent_bits]
    others = [shard for shard in shards if shard.tokens and not shard.apparent_bits]
    if suspects and others:
        return (
            f"{suspects[0].file.path} looks like {suspects[0].apparent_bits}-bit ids, and "
            f"{others[0].file.path} does not; write them all with one width"
        )
    return None


def require_held_out(split: str, held_out: Sequence[Source], trained: Sequence[Source]) -> None:
    """Refuse a validation or test split that is trained on, under any name."""
    trained_by_key: dict[str, Source] = {}
    for source in trained:
        for key in _content_keys(source):
            trained_by_key[key] = source
    for source in held_out:
        for key in _content_keys(source):
            if key in trained_by_key:
                raise UserError(
                    f"the {split} split reads {source.name}, and the run trains on the same tokens "
                    f"in {trained_by_key[key].name}, so its loss would be too good; give data that "
                    "is held out, cut one dataset with --data-path and --split, or give "
                    "--allow-split-overlap"
                )


def _content_keys(source: Source) -> list[str]:
    """A source's fingerprint and its shards' paths. Two sources that share one of them overlap."""
    keys = [source.fingerprint]
    if isinstance(source, FlatSource):
        keys += [real(shard.file.path) for shard in source.shards if shard.tokens]
    return keys


def require_end_token(source: Source, tokenizer: Tokenizer, flags: Sequence[str]) -> None:
    """Refuse text in which `flags`, which act at the end-of-document token, would find none."""
    if not flags or not _is_text(source) or _holds(source, tokenizer.eod):
        return
    if isinstance(source, IndexedSource):
        remedy = "preprocess it again with --append-eod"
    else:
        remedy = "write it with that token after each document"
    raise UserError(
        f"{' and '.join(flags)} would do nothing on {source.name}, which has no end-of-document "
        f"token (id {tokenizer.eod}); {remedy}, check the tokenizer's flags, or give "
        "--allow-missing-eod"
    )


def require_same_end_token(source: Source, tokenizer: Tokenizer) -> None:
    """Refuse text whose documents end with a token at which generation would not stop."""
    if not isinstance(source, IndexedSource) or isinstance(source, Conversations):
        return
    record = read_record(source.prefix)
    if record and record.eod not in tokenizer.stops and _holds(source, record.eod):
        raise UserError(
            f"{source.name} ends its documents with id {record.eod}, and {tokenizer.name} with "
            f"{tokenizer.eod}, so the model would not learn to stop; preprocess it again with this "
            "tokenizer, give the one that wrote it, or give --allow-missing-eod"
        )


def _is_text(source: Source) -> TypeGuard[IndexedSource | FlatSource]:
    """Whether a source is plain text in files, as opposed to conversations or mock data."""
    return isinstance(source, IndexedSource | FlatSource) and not isinstance(source, Conversations)


def _holds(source: IndexedSource | FlatSource, token: int) -> bool:
    """Whether a bounded search finds a token in a source.

    It looks at the ends of some evenly spaced sequences, and then at the source's first tokens.
    """
    stride = max(1, len(source.lengths) // _SEARCHED_SEQUENCES)
    for sequence in range(0, len(source.lengths), stride):
        length = int(source.lengths[sequence])
        if length and source.read(sequence, length - 1, 1)[0] == token:
            return True
    for first in range(0, min(source.tokens, _SEARCHED_TOKENS), _TOKENS_AT_ONCE):
        count = min(_TOKENS_AT_ONCE, source.tokens - first)
        if token in source.span(first, count):
            return True
    return False


def require_room(source: Conversations, seq_length: int) -> None:
    """Refuse a sequence length at which more than a few of the conversations would be left out."""
    too_long = np.count_nonzero(source.lengths > seq_length + 1)
    if too_long > _LONG_CONVERSATIONS_SHARE * len(source.lengths):
        raise UserError(
            f"{source.name}: {too_long:,} of {len(source.lengths):,} conversations are too long "
            f"for --seq-length {seq_length}; {source.lengths.max() - 1} would hold all, or give "
            "--sft-drop-long to go without them"
        )


def require_conversations(
    phases: Sequence[Selection], sources: Mapping[str, Source], is_under_way: bool
) -> None:
    """Refuse --sft with a phase of plain text alone, unless that only leads up to conversations.

    `is_under_way` says that a checkpoint's run has already begun the first phase, with --sft.
    """
    has_conversations = [
        any(isinstance(sources[prefix], Conversations) for prefix in phase.prefixes)
        for phase in phases
    ]
    if any(has_conversations):
        first_checked = has_conversations.index(True)
    elif is_under_way:
        first_checked = 1
    else:
        first_checked = 0
    for number in range(first_checked, len(phases)):
        phase = phases[number]
        if phase.prefixes and not has_conversations[number]:
            raise UserError(
                f"--sft is given, but the data is plain text in {phase.flag}, so every token would "
                "count; remove --sft, or add conversations from tools/preprocess_data.py --sft"
            )
