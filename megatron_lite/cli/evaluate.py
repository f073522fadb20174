"""Print a model's loss, perplexity and bits per byte on some text, or its scores on tasks."""

from collections.abc import Sequence

from megatron_lite.cli.command import command
from megatron_lite.flags.flag import build, flags_of, names_of
from megatron_lite.flags.inference import ScoringConfig, SourceConfig, TaskConfig
from megatron_lite.flags.parser import parse
from megatron_lite.flags.tokenizer import TokenizerConfig
from megatron_lite.messages import UserError


@command
def main(argv: Sequence[str]) -> None:
    given = parse(argv, __doc__, [SourceConfig, ScoringConfig, TaskConfig, TokenizerConfig])
    source, config = build(SourceConfig, given), build(ScoringConfig, given)
    if (idle := [x for x in flags_of(TaskConfig) if x.name in given]) and not config.tasks:
        raise UserError(f"{names_of(idle[0])[0]} goes with --tasks; remove it")

    # Only now, so that --help answers at once.
    from megatron_lite.inference.scoring import score
    from megatron_lite.inference.tasks import run_tasks
    from megatron_lite.inference.trained import Trained

    trained = Trained.open(source, given)
    if (length := config.seq_length or 0) > (most := trained.architecture.max_position_embeddings):
        raise UserError(f"--seq-length {length} is past the model's context; give up to {most}")
    if config.tasks:
        run_tasks(trained, config, build(TaskConfig, given))
    else:
        print(score(trained, config))
