"""One preprocessing job, from its sources through the workers to its datasets and a summary."""

import hashlib
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing

from tqdm import tqdm

from megatron_lite.data.indexed import token_dtype
from megatron_lite.flags.preprocess import CorpusConfig, JobConfig
from megatron_lite.flags.tokenizer import TokenizerConfig
from megatron_lite.messages import UserError, explain, log
from megatron_lite.preprocess.output import refuse_overwriting, staging
from megatron_lite.preprocess.records import Bad, texts_of, too_long
from megatron_lite.preprocess.sources import Source, find_sources, share_of
from megatron_lite.preprocess.workers import Run, encode_batches
from megatron_lite.preprocess.writer import DOCUMENTS, TOKENS, Writer
from megatron_lite.tokenizer import Tokenizer, build_tokenizer
from megatron_lite.tokenizer.base import SPELLED
from megatron_lite.tokenizer.record import record_of

BATCH_CHARACTERS = 2**19
_RECORD_COST = 64  # in characters, so that a batch of empty records is bounded too
_FAULTS_SHOWN = 5


def run_job(corpus: CorpusConfig, job: JobConfig, tokenizer_config: TokenizerConfig) -> None:
    started = time.monotonic()
    datasets = [f"{job.prefix}_{key}_document" for key in corpus.json_keys]
    sources = find_sources(corpus)
    refuse_overwriting((source.name for source in sources), job.prefix, datasets)
    sources = share_of(sources, job)
    tokenizer = build_tokenizer(tokenizer_config)
    dtype, settings = token_dtype(tokenizer.vocab_size), _settings(corpus, job, tokenizer)

    with staging(job.prefix) as folder, Writer(folder, len(datasets), dtype, settings) as writer:
        done = writer.resume([source.identity for source in sources], corpus.skip_bad_lines)
        if done:
            log.info("resuming: %d of %d files were finished before", done, len(sources))
        batches = _batches(sources[done:], corpus)
        special = corpus.special_tokens_in_text
        with closing(encode_batches(batches, tokenizer, job, special)) as encoded:
            spelled = _write(encoded, sources[done:], writer, corpus)
        for dataset, (documents, _, empty, bad) in zip(datasets, writer.totals, strict=True):
            if not documents:
                writer.discard()
                raise UserError(
                    f"no document for {dataset} in {corpus.hf_dataset or corpus.input[0]}: "
                    f"{empty:,} were empty and {bad:,} bad; check the input and --json-keys"
                )
        writer.publish(datasets, record_of(tokenizer))

    log.info("tokenized with %s in %.1f s", tokenizer.name, time.monotonic() - started)
    for dataset, totals in zip(datasets, writer.totals, strict=True):
        summary = "{:,} documents, {:,} tokens; skipped {:,} empty documents, {:,} bad records"
        log.info("%s: %s", dataset, summary.format(*totals))
    if spelled and not special:
        log.warning(SPELLED, f"{spelled:,}")
    if writer.totals[0, DOCUMENTS] == 1:
        log.warning("--split cannot divide one document; --text-document cuts up plain text")
    if not job.task_count:
        log.info("train with --data-path %s", datasets[0])


def _settings(corpus: CorpusConfig, job: JobConfig, tokenizer: Tokenizer) -> str:
    """Stands for all that decides the bytes, but the sources themselves."""
    reading = corpus.json_keys, corpus.input_format, corpus.text_document, corpus.encoding
    writing = job.append_eod, corpus.separator, corpus.special_tokens_in_text
    return hashlib.sha256(repr((reading, writing, tokenizer.export())).encode()).hexdigest()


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
                texts = texts_of(record, corpus.json_keys)
                if isinstance(texts, Bad):
                    run.faults.append((place, texts.reason))
                elif max(map(len, texts)) > limit:
                    raise too_long(source.name, place, limit, source.unit)
                else:
                    run.rows.append((place, texts))
                    size += sum(map(len, texts))
        except (UserError, OSError) as error:
            run.error = UserError(explain(error) or f"{source.name}: {error}")
            break
        run.position, run.is_last = source.size or source.position, True
    yield batch


def _write(
    batches: Iterator[list[Run]], sources: Sequence[Source], writer: Writer, corpus: CorpusConfig
) -> int:
    """Returns how many special tokens the texts spelled."""
    finished = shown = spelled = 0
    with _progress_bar(sources, "file" if corpus.hf_dataset else "B") as bar:
        for batch in batches:
            for run in batch:
                source = sources[run.source]
                where = f"{source.name}, {source.unit}"
                faults = [f"{where} {place}: {reason}" for place, reason in sorted(run.faults)]
                if faults and not corpus.skip_bad_lines:
                    run.error = UserError(f"{faults[0]}; mend it, or give --skip-bad-lines")
                if run.error:
                    writer.record_finished_sources()
                    raise run.error
                for fault in faults[: max(0, _FAULTS_SHOWN - shown)]:
                    log.warning("skipped %s", fault)
                shown, spelled = shown + len(faults), spelled + run.spelled
                writer.append(run, source.identity)
                bar.set_postfix_str(f"{writer.totals[:, TOKENS].sum():,} tokens", refresh=False)
                bar.update(finished + run.position - bar.n)
                finished += run.position if run.is_last else 0
            writer.record_finished_sources()
    return spelled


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
