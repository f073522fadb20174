"""The counts, notices and advice that a preprocessing job prints when it has finished."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from megatron_lite.data.corpus.flags import CorpusConfig
from megatron_lite.data.corpus.segment import Segment
from megatron_lite.messages import counted, log
from megatron_lite.tokenizer.base import SPELLED
from megatron_lite.tools.preprocess.flags import JobConfig
from megatron_lite.tools.preprocess.writer import Totals

_MOST_OMISSIONS_SHOWN = 10


@dataclass
class Statistics:
    """Counts of the text that a job tokenized since it last started, for its summary."""

    tokens: Counter[int] = field(default_factory=Counter)  # by the dataset's number
    text_bytes: Counter[int] = field(default_factory=Counter)  # by the dataset's number
    answer_tokens: int = 0
    spelled_special_tokens: int = 0
    left_out: Counter[str] = field(default_factory=Counter)  # conversations, by what they lack

    def add(self, segment: Segment) -> None:
        for dataset, ids in enumerate(segment.tokens):
            self.tokens[dataset] += len(ids)
        for dataset, count in enumerate(segment.text_bytes):
            self.text_bytes[dataset] += count
        self.answer_tokens += segment.answer_tokens
        self.spelled_special_tokens += segment.spelled_special_tokens
        self.left_out.update(segment.left_out)


def log_summary(
    prefixes: Sequence[str],
    totals: Sequence[Totals],
    statistics: Statistics,
    corpus: CorpusConfig,
    job: JobConfig,
) -> None:
    """Log what each written dataset holds, and the flags with which to train on the first."""
    for number, (prefix, counts) in enumerate(zip(prefixes, totals, strict=True)):
        log.info(
            f"{prefix}: {counted(counts.documents, 'document')}, "
            f"{counted(counts.tokens, 'token')}; "
            f"skipped {counted(counts.empty_documents, 'empty document')}, "
            f"{counted(counts.bad_records, 'bad record')}"
        )
        tokens = statistics.tokens[number]
        if not tokens:  # an earlier start wrote them all
            continue
        if corpus.sft:
            log.info(f"  {statistics.answer_tokens / tokens:.1%} of the tokens are answers")
        else:
            log.info(f"  {statistics.text_bytes[number] / tokens:.2f} bytes a token")

    if statistics.spelled_special_tokens and not corpus.special_tokens_in_text:
        log.warning(SPELLED, f"{statistics.spelled_special_tokens:,}")
    _log_left_out(statistics.left_out)
    if totals[0].documents == 1 and corpus.sft:
        log.warning("--split cannot divide one conversation; give more, to validate on some")
    elif totals[0].documents == 1:
        log.warning("--split cannot divide one document; --text-document cuts up plain text")

    if job.task_count:  # the parts of a job array are merged before training
        return
    if corpus.sft:
        log.info("train with --sft --data-path %s", prefixes[0])
    elif len(prefixes) == 2:
        log.info(
            "train with --data-path and either dataset, or preprocess with --sft to learn %s as "
            "the answer to %s",
            *reversed(corpus.json_keys),
        )
    else:
        log.info("train with --data-path %s", prefixes[0])


def _log_left_out(counts: Counter[str]) -> None:
    """Name what the records held and the dataset's conversations lack, the commonest first."""
    commonest = sorted(counts, key=lambda what: (-counts[what], what))
    for what in commonest[:_MOST_OMISSIONS_SHOWN]:
        log.warning(f"left out of {counts[what]:,} of the conversations: {what}")
    if len(commonest) > _MOST_OMISSIONS_SHOWN:
        log.warning(f"{len(commonest) - _MOST_OMISSIONS_SHOWN:,} rarer keys are left out too")
