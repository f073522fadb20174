"""A corpus as batches of runs of records, and the report of its faults and of the progress."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from tqdm import tqdm

from megatron_lite.flags.preprocess import CorpusConfig
from megatron_lite.messages import UserError, explain, log
from megatron_lite.preprocess.records import Bad, texts_of, too_long
from megatron_lite.preprocess.sources import Source, find_sources

BATCH_CHARACTERS = 2**19
_RECORD_COST = 64  # in characters, so that a batch of empty records is bounded too
_FAULTS_SHOWN = 5


@dataclass
class Run:
    """Consecutive records of one source. A worker turns its `rows` into tokens and lengths."""

    source: int
    position: int = 0  # how much of the source has been read
    is_last: bool = False
    error: UserError | None = None  # ends the job, once all before it is written
    rows: list[tuple[int, list[Any]]] = field(default_factory=list)  # place, and each key's text
    faults: list[tuple[int, str]] = field(default_factory=list)  # place, and reason
    tokens: list[np.ndarray] = field(default_factory=list)  # for each key
    lengths: list[np.ndarray] = field(default_factory=list)  # for each key; 0 if empty
    fatal: tuple[int, str] | None = None  # a fault that --skip-bad-lines does not pass
    notice: str = ""  # a worker cannot speak
    tally: Counter[Any] = field(default_factory=Counter)  # for the summary


def open_corpus(corpus: CorpusConfig) -> tuple[CorpusConfig, Sequence[Source]]:
    """The key `messages` needs no --sft, unless its first value is plain text."""
    sources, is_text = find_sources(corpus), corpus.json_keys != ("messages",)
    if not is_text and sources[0].identity:
        with suppress(UserError, OSError, StopIteration):  # reading it again reports that
            is_text = not isinstance(texts_of(next(sources[0].records())[1], ["messages"]), Bad)
    return replace(corpus, sft=corpus.sft or not is_text), sources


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


def checked(
    batches: Iterator[list[Run]], sources: Sequence[Source], corpus: CorpusConfig
) -> Iterator[list[Run]]:
    """The runs before the first fault that must stop the job, and then that fault."""
    finished = shown = tokens = 0
    with _progress_bar(sources, "file" if corpus.hf_dataset else "B") as bar:
        for batch in batches:
            for number, run in enumerate(batch):
                where = f"{sources[run.source].name}, {sources[run.source].unit}"
                faults = [f"{where} {place}: {reason}" for place, reason in sorted(run.faults)]
                if run.fatal:
                    run.error = UserError(f"{where} {run.fatal[0]}: {run.fatal[1]}")
                if faults and not corpus.skip_bad_lines:
                    run.error = UserError(f"{faults[0]}; mend it, or give --skip-bad-lines")
                if run.error:
                    yield batch[:number]
                    raise run.error
                if run.notice:
                    log.warning("%s", run.notice)
                for fault in faults[: max(0, _FAULTS_SHOWN - shown)]:
                    log.warning("skipped %s", fault)
                shown, tokens = shown + len(faults), tokens + sum(map(len, run.tokens))
                bar.set_postfix_str(f"{tokens:,} tokens" * bool(tokens), refresh=False)
                bar.update(finished + run.position - bar.n)
                finished += run.position if run.is_last else 0
            yield batch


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
