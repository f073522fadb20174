"""Tokenize a corpus into Megatron's .bin and .idx files.

Reads JSON Lines, JSON, plain text, CSV, Parquet and Arrow, packed or not, and hub datasets.
A job that is run again after being stopped keeps the input files that it had finished.
"""

from collections.abc import Sequence

from megatron_lite.arguments.flag import build
from megatron_lite.arguments.flags import preprocess, tokenizer
from megatron_lite.arguments.flags.preprocess import CorpusConfig, JobConfig
from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.arguments.parser import foreign_flags, parse
from megatron_lite.arguments.releases import Release, translate_release
from megatron_lite.messages import log
from megatron_lite.tools.command import command


@command
def main(argv: Sequence[str]) -> None:
    foreign = foreign_flags(
        preprocess.NO_EFFECT | tokenizer.NO_EFFECT, preprocess.REFUSED | tokenizer.REFUSED
    )
    del foreign["--use-gigatoken"]  # here it has an effect
    given = parse(argv, __doc__, [CorpusConfig, JobConfig, TokenizerConfig, Release], foreign)
    given, meanings = translate_release(given)
    configs = build(CorpusConfig, given), build(JobConfig, given), build(TokenizerConfig, given)

    from megatron_lite.tools.preprocess.job import (
        run_job,  # only now, so that --help answers at once
    )

    for line in meanings:
        log.info("%s", line)
    run_job(*configs)
