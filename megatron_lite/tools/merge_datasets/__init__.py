"""Join datasets that one tokenizer wrote, such as the parts from a Slurm array, into one."""

from collections.abc import Sequence

from megatron_lite.arguments.flag import build
from megatron_lite.arguments.foreign import foreign_flags
from megatron_lite.arguments.parser import parse
from megatron_lite.tools.command import command
from megatron_lite.tools.merge_datasets.flags import REFUSED_IN_MERGE, MergeConfig
from megatron_lite.tools.merge_datasets.merge import merge_parts

SECTIONS = [MergeConfig]


@command
def main(argv: Sequence[str]) -> None:
    given = parse(argv, __doc__, SECTIONS, foreign_flags({}, REFUSED_IN_MERGE))
    merge_parts(build(MergeConfig, given))
