"""The steps of a preprocessing job: find the sources, tokenize them, and publish the datasets."""

import hashlib
import time
from collections.abc import Sequence
from contextlib import closing

from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.data.corpus.batches import read_batches
from megatron_lite.data.corpus.flags import CorpusConfig
from megatron_lite.data.corpus.reporting import checked_segments
from megatron_lite.data.corpus.sources import CorpusSource, corpus_inputs, open_corpus
from megatron_lite.messages import UserError, log
from megatron_lite.tokenizer import Tokenizer, build_tokenizer
from megatron_lite.tokenizer.record import record_of
from megatron_lite.tools.dataset_output import DatasetOutput, require_named, staging_folder
from megatron_lite.tools.preprocess.encoder import Encoder
from megatron_lite.tools.preprocess.flags import JobConfig
from megatron_lite.tools.preprocess.gigatoken import import_gigatoken
from megatron_lite.tools.preprocess.summary import Statistics, log_summary
from megatron_lite.tools.preprocess.workers import encode_batches
from megatron_lite.tools.preprocess.writer import STAGED_FILES, DatasetWriter


def run_job(corpus: CorpusConfig, job: JobConfig, tokenizer_config: TokenizerConfig) -> None:
    """Tokenize a corpus into an indexed dataset for each key, resuming a stopped job if any."""
    started = time.monotonic()
    require_named(job.output_prefix)
    corpus, sources = open_corpus(corpus)
    prefixes = _dataset_prefixes(corpus, job)
    inputs = corpus_inputs(corpus, sources)
    outputs = [DatasetOutput("preprocess", prefix, inputs, job.overwrite) for prefix in prefixes]
    for output in outputs:
        output.check()

    sources = _sources_of_task(sources, job)
    tokenizer = build_tokenizer(tokenizer_config)
    encoder = _build_encoder(tokenizer, corpus, job)
    digest = _settings_digest(tokenizer, corpus, job)

    with staging_folder(job.prefix, STAGED_FILES) as folder:
        with DatasetWriter(folder, outputs, encoder.dtype, digest) as writer:
            identities = [source.identity for source in sources]
            finished = writer.resume(identities, corpus.skip_bad_lines)
            if finished:
                log.info("resuming: %d of %d files were finished before", finished, len(sources))
            statistics = _tokenize(sources[finished:], corpus, encoder, writer)
        writer.publish(record_of(tokenizer), corpus.name)

    log.info("tokenized with %s in %.1f s", tokenizer.name, time.monotonic() - started)
    log_summary(prefixes, writer.totals, statistics, corpus, job)


def _dataset_prefixes(corpus: CorpusConfig, job: JobConfig) -> list[str]:
    """The prefix of each dataset to write, named after its key as Megatron names it."""
    keys = corpus.json_keys
    if corpus.sft and len(keys) > 1:  # a prompt and its answer make one conversation
        keys = ("messages",)
    return [f"{job.prefix}_{key}_document" for key in keys]


def _sources_of_task(sources: Sequence[CorpusSource], job: JobConfig) -> Sequence[CorpusSource]:
    """This task's share of the sources in a job array, or all of them outside one.

    The shares are contiguous, so that the tasks' parts, merged in order, are the corpus in order.
    """
    task_count = job.task_count or 1
    task_index = job.task_index or 0
    if task_count > len(sources):
        raise UserError(
            f"--task-count {task_count} needs as many files; give at most {len(sources)}"
        )
    start = len(sources) * task_index // task_count
    end = len(sources) * (task_index + 1) // task_count
    return sources[start:end]


def _build_encoder(tokenizer: Tokenizer, corpus: CorpusConfig, job: JobConfig) -> Encoder:
    """Build the main process's encoder, and give notice of flags that do not suit the corpus."""
    encoder = Encoder(tokenizer, corpus, job)
    if encoder.chat:
        log.info("conversations are written by %s", encoder.chat.name)
        # The workers and the dataset's tokenizer record take the template from the tokenizer.
        tokenizer.use_template(encoder.chat.template)
        tokenizer.template_name = encoder.chat.name
        if job.append_eod or job.use_gigatoken:
            log.warning("--append-eod and --use-gigatoken have no effect on conversations")
    else:
        if job.use_gigatoken:
            import_gigatoken()  # so that a missing extra is named before any work
        if job.ignore_keys:
            log.warning("--ignore-keys has no effect on plain text")
        if len(corpus.json_keys) == 2:
            log.warning("each key makes a dataset of plain text; --sft makes one of conversations")
    return encoder


def _settings_digest(tokenizer: Tokenizer, corpus: CorpusConfig, job: JobConfig) -> str:
    """Hash every setting that decides the output's bytes. A job resumes only with the same hash."""
    settings = {
        "json_keys": corpus.json_keys,
        "sft": corpus.sft,
        "input_format": corpus.input_format,
        "text_document": corpus.text_document,
        "separator": corpus.separator,
        "encoding": corpus.encoding,
        "special_tokens_in_text": corpus.special_tokens_in_text,
        "append_eod": job.append_eod,
        "tokenizer": tokenizer.export(),
    }
    if corpus.sft:
        settings["ignore_keys"] = job.ignore_keys
    return hashlib.sha256(repr(settings).encode()).hexdigest()


def _tokenize(
    sources: Sequence[CorpusSource], corpus: CorpusConfig, encoder: Encoder, writer: DatasetWriter
) -> Statistics:
    """Read the sources, tokenize them in the workers, and append them to the datasets in order."""
    statistics = Statistics()
    text_batches = read_batches(sources, corpus)
    with closing(encode_batches(text_batches, encoder)) as token_batches:
        for segment in checked_segments(token_batches, sources, corpus):
            writer.append(segment)
            statistics.add(segment)
            if segment.ends_source:
                writer.finish_source(sources[segment.source].identity)
            else:
                # Only a batch's last segment ends within a source. Syncing here, and not after
                # each source, lets many small files share one wait for the disk.
                writer.write_journal()
    return statistics
