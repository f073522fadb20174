"""Reporting a corpus's bad records, and the progress through it, in the order of the input."""

import sys
from collections.abc import Iterator, Sequence
from itertools import chain

from tqdm import tqdm

from megatron_lite.data.corpus.flags import CorpusConfig
from megatron_lite.data.corpus.segment import Batch, Fault, Segment
from megatron_lite.data.corpus.sources import CorpusSource
from megatron_lite.messages import UserError, log

_MAX_FAULTS_SHOWN = 5


def checked_segments(
    batches: Iterator[Batch], sources: Sequence[CorpusSource], corpus: CorpusConfig
) -> Iterator[Segment]:
    """Yield the batches' segments under a progress bar, raising the first fault that stops the job.

    With `--skip-bad-lines`, the first few skipped records are logged.
    """
    finished_size = 0  # of the sources that have ended
    skipped_records = 0
    tokens = 0
    with _progress_bar(sources, corpus) as bar:
        for segment in chain.from_iterable(batches):
            source = sources[segment.source]
            _raise_first_fault(segment, source, corpus.skip_bad_lines)
            if segment.notice:
                log.warning("%s", segment.notice)
            for fault in sorted(segment.faults):
                if skipped_records < _MAX_FAULTS_SHOWN:
                    log.warning("skipped %s", _describe(fault, source))
                skipped_records += 1

            tokens += sum(len(ids) for ids in segment.tokens)
            if tokens:
                bar.set_postfix_str(f"{tokens:,} tokens", refresh=False)
            bar.update(finished_size + segment.position - bar.n)
            if segment.ends_source:
                finished_size += segment.position
            yield segment


def _raise_first_fault(segment: Segment, source: CorpusSource, skip_bad_lines: bool) -> None:
    if segment.faults and not skip_bad_lines:
        first = _describe(min(segment.faults), source)
        raise UserError(f"{first}; mend it, or give --skip-bad-lines")
    if segment.fatal_fault:
        raise UserError(_describe(segment.fatal_fault, source))
    if segment.read_error:
        raise segment.read_error


def _describe(fault: Fault, source: CorpusSource) -> str:
    return f"{source.name}, {source.unit} {fault.place}: {fault.reason}"


def _progress_bar(sources: Sequence[CorpusSource], corpus: CorpusConfig) -> tqdm:
    """A progress bar over the bytes of local files, or over the files of a streamed dataset."""
    known_sizes = [source.size for source in sources if source.size is not None]
    total = None
    if len(known_sizes) == len(sources):
        total = sum(known_sizes)

    if sys.stderr.isatty():
        delay_seconds = 0
        redraw_seconds = 0.2
    else:  # a log file keeps every update
        delay_seconds = 10
        redraw_seconds = 10
    return tqdm(
        total=total,
        unit="file" if corpus.hf_dataset else "B",
        unit_scale=not corpus.hf_dataset,
        smoothing=0,
        miniters=0,
        mininterval=redraw_seconds,
        delay=delay_seconds,
    )
