"""Average the weights of checkpoints, of any layouts, into one that loads like any other."""

from collections.abc import Sequence

from megatron_lite.arguments.flag import build
from megatron_lite.arguments.parser import parse
from megatron_lite.checkpoint.find import open_checkpoint
from megatron_lite.checkpoint.folder import RunFolder
from megatron_lite.checkpoint.reading import Checkpoint
from megatron_lite.messages import UserError
from megatron_lite.storage import AnyPath
from megatron_lite.tools.average_checkpoints.flags import AverageConfig
from megatron_lite.tools.command import command

SECTIONS = [AverageConfig]


@command
def main(argv: Sequence[str]) -> None:
    """Average the checkpoints that the command line names."""
    config = build(AverageConfig, parse(argv, __doc__, SECTIONS))
    sources = _open_sources(config)

    # This imports torch, which --help and a wrong flag should not wait for.
    from megatron_lite.tools.average_checkpoints.average import average

    average(sources, config)


def _open_sources(config: AverageConfig) -> list[Checkpoint]:
    """Open and verify the checkpoints to average, which must be two or more different ones."""
    sources = []
    for run in config.load:
        for step in _steps_of(run, config):
            sources.append(open_checkpoint(run, step))
    folders = {source.folder.resolve() for source in sources}
    if len(sources) < 2 or len(folders) < len(sources):
        raise UserError(
            "an average needs two checkpoints or more, each named once; give --last, several "
            "steps as --ckpt-step, or several runs as --load"
        )
    return sources


def _steps_of(run: AnyPath, config: AverageConfig) -> Sequence[int | None]:
    """The steps that the flags take from one run. None stands for its newest."""
    if config.ckpt_step:
        return config.ckpt_step
    if not config.last:
        return [None]
    newest_first = RunFolder(run).candidates()
    if not newest_first:
        return [None]  # `open_checkpoint` says what is wrong with the folder
    if len(newest_first) < config.last:
        raise UserError(f"--last {config.last} is more than {run} has; give {len(newest_first)}")
    return sorted(newest_first[: config.last])
