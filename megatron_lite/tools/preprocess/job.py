"""One preprocessing job, from its sources through the workers to its datasets and a summary."""

import hashlib
import time
from collections import Counter
from contextlib import closing
from typing import Any

from megatron_lite.arguments.flags.preprocess import CorpusConfig, JobConfig
from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.data.corpus.batches import checked, inputs_of, open_corpus, read_batches
from megatron_lite.data.corpus.sources import share_of
from megatron_lite.messages import log
from megatron_lite.tokenizer import Tokenizer, build_tokenizer
from megatron_lite.tokenizer.base import SPELLED
from megatron_lite.tokenizer.record import record_of
from megatron_lite.tools.preprocess.gigatoken import import_library
from megatron_lite.tools.preprocess.output import (
    DOCUMENTS,
    WRITER_FILES,
    DatasetOutput,
    Writer,
    staging,
)
from megatron_lite.tools.preprocess.workers import Encoder, encode_batches


def run_job(corpus: CorpusConfig, job: JobConfig, tokenizer_config: TokenizerConfig) -> None:
    started = time.monotonic()
    corpus, sources = open_corpus(corpus)
    keys = ["messages"] if corpus.sft and corpus.json_keys[1:] else corpus.json_keys
    datasets = [f"{job.prefix}_{key}_document" for key in keys]
    inputs = inputs_of(corpus, sources)
    outputs = [DatasetOutput("preprocess", name, inputs, job.overwrite) for name in datasets]
    for output in outputs:
        output.check()
    sources = share_of(sources, job)
    tokenizer = build_tokenizer(tokenizer_config)
    encoder = Encoder(tokenizer, corpus, job)
    if encoder.chat:
        log.info("conversations are written by %s", encoder.chat.name)
        tokenizer.use_template(encoder.chat.template)  # for the record
        tokenizer.template_name = encoder.chat.name
        if job.append_eod or job.use_gigatoken:
            log.warning("--append-eod and --use-gigatoken have no effect on conversations")
    elif job.use_gigatoken:
        import_library()  # so that a missing extra is named before any work
    if not corpus.sft and corpus.json_keys == ("prompt", "completion"):
        log.warning("each key makes a dataset of plain text; --sft makes one of conversations")

    with staging(job.prefix, WRITER_FILES) as folder:
        with Writer(folder, outputs, encoder.dtype, _settings(corpus, job, tokenizer)) as writer:
            done = writer.resume([source.identity for source in sources], corpus.skip_bad_lines)
            if done:
                log.info("resuming: %d of %d files were finished before", done, len(sources))
            sources, tally = sources[done:], Counter[Any]()
            with closing(encode_batches(read_batches(sources, corpus), encoder)) as batches:
                for run in checked(batches, sources, corpus):
                    writer.append(run.tokens, run.lengths, len(run.faults))
                    tally += run.tally
                    if run.is_last:
                        writer.finish_source(sources[run.source].identity)
                    else:  # it ends a batch, so many small files share one wait for the disk
                        writer.write_journal()
        writer.publish(record_of(tokenizer), corpus.name)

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


def _settings(corpus: CorpusConfig, job: JobConfig, tokenizer: Tokenizer) -> str:
    """A digest of all that decides the output, besides the sources themselves."""
    reading = corpus.json_keys, corpus.input_format, corpus.text_document, corpus.encoding
    writing = job.append_eod, corpus.separator, corpus.special_tokens_in_text
    parts = reading, writing, tokenizer.export(), *["sft"] * corpus.sft
    return hashlib.sha256(repr(parts).encode()).hexdigest()
