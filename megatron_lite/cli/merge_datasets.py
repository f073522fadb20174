"""Join datasets that one tokenizer wrote, such as the parts from a Slurm array, into one."""

from collections.abc import Sequence

from megatron_lite.cli.command import command
from megatron_lite.flags.flag import build
from megatron_lite.flags.parser import foreign_flags, parse
from megatron_lite.flags.preprocess import REFUSED_IN_MERGE, MergeConfig


@command
def main(argv: Sequence[str]) -> None:
    given = parse(argv, __doc__, [MergeConfig], foreign_flags({}, REFUSED_IN_MERGE))
    config = build(MergeConfig, given)

    from megatron_lite.preprocess.merge import merge  # only now, so that --help answers at once

    merge(config)
