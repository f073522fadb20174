"""Tokenize a corpus into Megatron's .bin and .idx files.

Reads JSON Lines, JSON, plain text, CSV, Parquet and Arrow, compressed or not, and Hugging Face
datasets. A job that is run again after being stopped keeps the input files that it had finished.
"""

import os
from collections.abc import Sequence

from megatron_lite.arguments.flag import build
from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.arguments.parser import parse
from megatron_lite.arguments.releases import Release, translate_release
from megatron_lite.data.corpus.flags import CorpusConfig
from megatron_lite.messages import log
from megatron_lite.tokenizer.huggingface import PARALLELISM
from megatron_lite.tools.command import command
from megatron_lite.tools.preprocess.flags import JobConfig, megatron_only_flags
from megatron_lite.tools.preprocess.job import run_job

SECTIONS = [CorpusConfig, JobConfig, TokenizerConfig, Release]


@command
def main(argv: Sequence[str]) -> None:
    given = parse(argv, __doc__, SECTIONS, megatron_only_flags())
    given, translations = translate_release(given)
    corpus = build(CorpusConfig, given)
    job = build(JobConfig, given)
    tokenizer_config = build(TokenizerConfig, given)

    for line in translations:
        log.info("%s", line)
    os.environ.setdefault(PARALLELISM, "false")  # the workers take the cores
    run_job(corpus, job, tokenizer_config)
