"""One preprocessing job, from its sources through the workers to its datasets and a summary."""

import hashlib
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from megatron_lite.flags.preprocess import CorpusConfig, JobConfig
from megatron_lite.flags.tokenizer import TokenizerConfig
from megatron_lite.messages import UserError, explain, log
from megatron_lite.preprocess.output import refuse_overwriting, staging
from megatron_lite.preprocess.records import Bad, texts_of, too_long
from megatron_lite.preprocess.sources import Source, find_sources, share_of
from megatron_lite.preprocess.workers import Encoder, Run, encode_batches
from megatron_lite.preprocess.writer import DOCUMENTS, TOKENS, Writer
from megatron_lite.tokenizer import Tokenizer, build_tokenizer
from megatron_lite.tokenizer.base import SPELLED
from megatron_lite.tokenizer.record import record_of

BATCH_CHARACTERS = 2**19
_RECORD_COST = 64  # in characters, so that a batch of empty records is bounded too
_FAULTS_SHOWN = 5


def run_job(corpus: CorpusConfig, job: JobConfig, tokenizer_config: TokenizerConfig) -> None:
    started = time.monotonic()
    sources = find_sources(corpus)
    corpus = replace(corpus, sft=corpus.sft or _has_messages(sources[0], corpus.json_keys))
    keys = ["messages"] if corpus.sft and corpus.json_keys[1:] else corpus.json_keys
    datasets = [f"{job.prefix}_{key}_document" for key in keys]
    refuse_overwriting((source.name for source in sources), job.prefix, datasets)
    sources = share_of(sources, job)
    tokenizer = build_tokenizer(tokenizer_config)
    encoder = Encoder(tokenizer, corpus, job)
    if encoder.chat:
        log.info("conversations are written by %s", encoder.chat.name)
        tokenizer.use_template(encoder.chat.template)  # for the record
        tokenizer.template_name = encoder.chat.name
        if job.append_eod:
            log.warning("--append-eod has no effect: the template ends a conversation")
    elif corpus.json_keys == ("prompt", "completion"):
        log.warning("each key makes a dataset of plain text; --sft makes one of conversations")
    dtype, settings = encoder.dtype, _settings(corpus, job, tokenizer)

    with staging(job.prefix) as folder, Writer(folder, len(datasets), dtype, settings) as writer:
        done = writer.resume([source.identity for source in sources], corpus.skip_bad_lines)
        if done:
            log.info("resuming: %d of %d files were finished before", done, len(sources))
        batches = _batches(sources[done:], corpus)
        with closing(encode_batches(batches, encoder)) as encoded:
            tally = _write(encoded, sources[done:], writer, corpus)
        for dataset, (documents, _, empty, bad) in zip(datasets, writer.totals, strict=True):
            if not documents:
                writer.discard()
                raise UserError(
                    f"no document for {dataset} in {corpus.hf_dataset or corpus.input[0]}: "
                    f"{empty:,} were empty and {bad:,} bad; check the input and --json-keys"
                )
        writer.publish(datasets, record_of(tokenizer))

    log.info("tokenized with %s in %.1f s", tokenizer.name, time.monotonic() - started)
    for key, (dataset, totals) in enumerate(zip(datasets, writer.totals, strict=True)):
        summary = "{:,} documents, {:,} tokens; skipped {:,} empty documents, {:,} bad records"
        log.info("%s: %s", dataset, summary.format(*totals))
        if tokens := tally["tokens", key]:  # of this start alone
            fit = f"{tally['bytes', key] / tokens:.2f} bytes a token"
            share = f"{tally['answers'] / tokens:.1%} of the tokens are answers"
            log.info("  %s", share if corpus.sft else fit)
    if tally["spelled"] and not corpus.special_tokens_in_text:
        log.warning(SPELLED, f"{tally['spelled']:,}")
    if writer.totals[0, DOCUMENTS] == 1:
        log.warning("--split cannot divide one document; --text-document cuts up plain text")
    if not job.task_count:
        log.info("train with %s--data-path %s", "--sft " * corpus.sft, datasets[0])


def _has_messages(source: Source, keys: Sequence[str]) -> bool:
    """The key `messages` needs no --sft, unless its first value is plain text."""
    if keys != ("messages",):
        return False
    with suppress(UserError, OSError):  # reading it again reports that
        _, record = next(source.records() if source.identity else iter(()), (0, None))
        return isinstance(texts_of(record, keys), Bad)
    return True


def _settings(corpus: CorpusConfig, job: JobConfig, tokenizer: Tokenizer) -> str:
    """Stands for all that decides the bytes, but the sources themselves."""
    reading = corpus.json_keys, corpus.input_format, corpus.text_document, corpus.encoding
    writing = job.append_eod, corpus.separator, corpus.special_tokens_in_text
    parts = reading, writing, tokenizer.export(), *["sft"] * corpus.sft
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _batches(sources: Sequence[Source], corpus: CorpusConfig) -> Iterator[list[Run]]:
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


def _write(
    batches: Iterator[list[Run]], sources: Sequence[Source], writer: Writer, corpus: CorpusConfig
) -> Counter[Any]:
    finished, shown, tally = 0, 0, Counter[Any]()
    with _progress_bar(sources, "file" if corpus.hf_dataset else "B") as bar:
        for batch in batches:
            for run in batch:
                source = sources[run.source]
                where = f"{source.name}, {source.unit}"
                faults = [f"{where} {place}: {reason}" for place, reason in sorted(run.faults)]
                if run.fatal:
                    run.error = UserError(f"{where} {run.fatal[0]}: {run.fatal[1]}")
                if faults and not corpus.skip_bad_lines:
                    run.error = UserError(f"{faults[0]}; mend it, or give --skip-bad-lines")
                if run.error:
                    writer.record_finished_sources()
                    raise run.error
                for fault in faults[: max(0, _FAULTS_SHOWN - shown)]:
                    log.warning("skipped %s", fault)
                shown, tally = shown + len(faults), tally + run.tally
                writer.append(run, source.identity)
                bar.set_postfix_str(f"{writer.totals[:, TOKENS].sum():,} tokens", refresh=False)
                bar.update(finished + run.position - bar.n)
                finished += run.position if run.is_last else 0
            writer.record_finished_sources()
    return tally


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
