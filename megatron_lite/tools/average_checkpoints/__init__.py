"""Average the weights of checkpoints, of any layouts, into one that loads like any other."""

from collections.abc import Sequence

from megatron_lite.arguments.flag import build
from megatron_lite.arguments.parser import parse
from megatron_lite.checkpoint.find import open_checkpoint
from megatron_lite.checkpoint.folder import RunFolder
from megatron_lite.inference.flags import AverageConfig
from megatron_lite.messages import UserError
from megatron_lite.tools.command import command


@command
def main(argv: Sequence[str]) -> None:
    config = build(AverageConfig, parse(argv, __doc__, [AverageConfig]))
    chosen = []
    for run in config.load:
        steps: Sequence[int | None] = config.ckpt_step or [None]
        if config.last and (held := RunFolder(run).candidates()):
            if len(held) < config.last:
                raise UserError(f"--last {config.last} is more than {run} has; give {len(held)}")
            steps = held[: config.last][::-1]
        chosen += [open_checkpoint(run, step) for step in steps]
    if len({each.folder.resolve() for each in chosen}) < max(len(chosen), 2):
        raise UserError(
            "an average needs two checkpoints or more, each named once; give --last, several "
            "steps as --ckpt-step, or several runs as --load"
        )

    from megatron_lite.tools.average_checkpoints.average import (
        average,  # only now, so that --help is quick
    )

    average(chosen, config)
