"""Reading a corpus in batches, and reporting its faults and the progress in the input's order.

A batch is one task for a worker. It is a list of runs, since many small files may share it.
"""

import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np
from tqdm import tqdm

from megatron_lite.arguments.flags.preprocess import CorpusConfig
from megatron_lite.data.corpus.formats import Bad, keys_found, too_long
from megatron_lite.data.corpus.sources import Source, find_sources
from megatron_lite.messages import UserError, explain, log
from megatron_lite.outputs import Inputs

BATCH_CHARACTERS = 2**19
_RECORD_COST = 64  # in characters, so that a batch of empty records is bounded too
_FAULTS_SHOWN = 5
_KINDS = {type(None): "null", float: "a number", int: "a number", dict: "an object", str: "text"}


@dataclass
class Run:
    """Consecutive records of one source. A worker turns its `rows` into tokens and lengths."""

    source: int
    position: int = 0  # how much of the source has been read
    is_last: bool = False  # of its source
    error: UserError | None = None  # ends the job, once all before it is written
    rows: list[tuple[int, list[Any]]] = field(default_factory=list)  # place, and each key's text
    faults: list[tuple[int, str]] = field(default_factory=list)  # place, and reason
    tokens: list[np.ndarray] = field(default_factory=list)  # for each key
    lengths: list[np.ndarray] = field(default_factory=list)  # for each key; 0 if empty
    fatal: tuple[int, str] | None = None  # a fault that --skip-bad-lines does not pass
    notice: str = ""  # for the main process to log
    tally: Counter[Any] = field(default_factory=Counter)  # for the summary


def open_corpus(corpus: CorpusConfig) -> tuple[CorpusConfig, Sequence[Source]]:
    """Its sources. The key `messages` implies --sft, unless its first value is plain text."""
    sources, is_text = find_sources(corpus), corpus.json_keys != ("messages",)
    if not is_text and sources[0].identity:
        with suppress(UserError, OSError, StopIteration):  # reading it again reports that
            is_text = not isinstance(texts_of(next(sources[0].records())[1], ["messages"]), Bad)
    return replace(corpus, sft=corpus.sft or not is_text), sources


def inputs_of(corpus: CorpusConfig, sources: Sequence[Source]) -> Inputs:
    """The corpus, for the receipt of what is made from it."""
    if corpus.hf_dataset:
        words = corpus.hf_dataset, corpus.hf_config, corpus.hf_split
        return Inputs(names=[" ".join(filter(None, words))])
    files = [source.name for source in sources if source.identity]
    pipes = {source.name for source in sources if not source.identity}
    paths = [os.path.expanduser(given) for given in corpus.input if given not in {"-", *pipes}]
    # What came through a pipe cannot be told again.
    return Inputs(paths=paths, also_read=files, is_final=bool(pipes))


def read_batches(sources: Sequence[Source], corpus: CorpusConfig) -> Iterator[list[Run]]:
    """Batches of about one size: a large source spans many, and small ones share one."""
    batch: list[Run] = []
    size, limit = 0, corpus.max_record_characters
    for number, source in enumerate(sources):
        batch.append(run := Run(number))
        size += _RECORD_COST
        try:
            for place, record in source.records():
                if size >= BATCH_CHARACTERS:
                    run.position = source.position
                    yield batch
                    batch, size = [run := Run(number)], 0
                size += _RECORD_COST
                texts = texts_of(record, corpus.json_keys, corpus.sft)
                if isinstance(texts, Bad):
                    run.faults.append((place, texts.reason))
                    continue
                lengths = [len(str(text)) for text in texts]
                if max(lengths) > limit:
                    raise too_long(source.name, place, limit, source.unit)
                run.rows.append((place, texts))
                size += sum(lengths)
        except (UserError, OSError) as error:
            run.error = UserError(explain(error) or f"{source.name}: {error}")
            break
        run.position, run.is_last = source.size or source.position, True
    yield batch


def texts_of(record: Any, keys: Sequence[str], sft: bool = False) -> list[Any] | Bad:
    """The text under each key. With `sft` it may be a list of messages, and the tools follow."""
    if isinstance(record, Bad):
        return record
    if not isinstance(record, dict):
        return Bad(f"the record is {_kind(record)}, not an object with the key {keys[0]!r}")
    texts = [_value_at(record, key) for key in keys]
    for key, text in zip(keys, texts, strict=True):
        if not isinstance(text, str | list if sft else str):
            fault = "is missing" if text is ... else f"is {_kind(text)}, not text"
            fault += "; for messages, give --sft" * isinstance(text, list)
            return Bad(f"{key!r} {fault} ({keys_found(list(_paths_in(record)))})")
    return [*texts, record.get("tools") or None] if sft else texts


def _value_at(value: Any, key: str) -> Any:
    """Dots lead into objects and lists, unless a key has them in its own name."""
    if isinstance(value, dict) and key in value:
        return value[key]
    if isinstance(value, list):
        return _value_at({str(number): each for number, each in enumerate(value)}, key)
    first, dot, rest = key.partition(".")
    is_nested = dot and isinstance(value, dict) and first in value
    return _value_at(value[first], rest) if is_nested else ...


def _paths_in(record: dict[str, Any]) -> Iterator[str]:
    for key, value in record.items():
        is_nested = isinstance(value, dict) and value
        yield from (f"{key}.{path}" for path in _paths_in(value)) if is_nested else [key]


def _kind(value: Any) -> str:
    return _KINDS.get(type(value), f"a {type(value).__name__}")


def checked(
    batches: Iterator[list[Run]], sources: Sequence[Source], corpus: CorpusConfig
) -> Iterator[Run]:
    """Each run in turn, up to the first fault that must stop the job."""
    finished = shown = tokens = 0
    with _progress_bar(sources, "file" if corpus.hf_dataset else "B") as bar:
        for run in chain.from_iterable(batches):
            where = f"{sources[run.source].name}, {sources[run.source].unit}"
            faults = [f"{where} {place}: {reason}" for place, reason in sorted(run.faults)]
            if faults and not corpus.skip_bad_lines:
                raise UserError(f"{faults[0]}; mend it, or give --skip-bad-lines")
            if run.fatal:
                raise UserError(f"{where} {run.fatal[0]}: {run.fatal[1]}")
            if run.error:
                raise run.error
            if run.notice:
                log.warning("%s", run.notice)
            for fault in faults[: max(0, _FAULTS_SHOWN - shown)]:
                log.warning("skipped %s", fault)
            shown, tokens = shown + len(faults), tokens + sum(map(len, run.tokens))
            bar.set_postfix_str(f"{tokens:,} tokens" * bool(tokens), refresh=False)
            bar.update(finished + run.position - bar.n)
            finished += run.position if run.is_last else 0
            yield run


def _progress_bar(sources: Sequence[Source], unit: str) -> tqdm:
    sizes = [source.size for source in sources]
    delay, pause = (0, 0.2) if sys.stderr.isatty() else (10, 10)  # a log file keeps every update
    return tqdm(
        total=None if None in sizes else sum(filter(None, sizes)),
        unit=unit,
        unit_scale=unit == "B",
        smoothing=0,
        miniters=0,
        mininterval=pause,
        delay=delay,
    )
