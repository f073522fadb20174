"""Print a trained model's loss, perplexity and bits per byte on a text file or a dataset."""

from collections.abc import Sequence

from megatron_lite.cli.command import command
from megatron_lite.flags.flag import build
from megatron_lite.flags.inference import ScoringConfig, SourceConfig
from megatron_lite.flags.parser import parse
from megatron_lite.flags.tokenizer import TokenizerConfig


@command
def main(argv: Sequence[str]) -> None:
    given = parse(argv, __doc__, [SourceConfig, ScoringConfig, TokenizerConfig])
    source, config = build(SourceConfig, given), build(ScoringConfig, given)

    # Only now, so that --help answers at once.
    from megatron_lite.inference.scoring import score
    from megatron_lite.inference.trained import Trained

    print(score(Trained.open(source, given), config))
