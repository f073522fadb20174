"""Print a model's loss, perplexity and bits per byte on some text, or its scores on tasks."""

from collections.abc import Mapping, Sequence
from typing import Any

from megatron_lite.arguments.flag import build, flags_of, names_of
from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.arguments.parser import parse
from megatron_lite.data.corpus.flags import CorpusConfig
from megatron_lite.inference.flags import ScoringConfig, SourceConfig, TaskConfig
from megatron_lite.messages import UserError
from megatron_lite.tools.command import command

WHAT_TO_SCORE = {"input", "hf_dataset", "data_path", "tasks"}  # exactly one must be given

SECTIONS = [SourceConfig, ScoringConfig, CorpusConfig, TaskConfig, TokenizerConfig]


@command
def main(argv: Sequence[str]) -> None:
    given = parse(argv, __doc__, SECTIONS)
    source = build(SourceConfig, given)
    config = build(ScoringConfig, given)
    if len(given.keys() & WHAT_TO_SCORE) != 1:
        raise UserError("give one of --input, --hf-dataset, --data-path and --tasks")
    if not config.tasks:
        _refuse_flags(TaskConfig, given, "--tasks")
    if config.tasks or config.data_path:
        _refuse_flags(CorpusConfig, given, "--input")

    # Only now, so that --help answers without importing torch.
    from megatron_lite.inference.scoring import score
    from megatron_lite.inference.streams import corpus_stream, dataset_stream
    from megatron_lite.inference.tasks import run_tasks
    from megatron_lite.inference.trained import Trained

    trained = Trained.open(source, given)
    context = trained.spec.context_length
    if config.seq_length and config.seq_length > context:
        raise UserError(
            f"--seq-length {config.seq_length} is past the model's context; give up to {context}"
        )
    if config.tasks:
        run_tasks(trained, config, build(TaskConfig, given))
        return
    if config.data_path:
        stream = dataset_stream(config, trained)
    else:
        stream = corpus_stream(build(CorpusConfig, given), trained.tokenizer, config.max_tokens)
    print(score(trained, stream, config))


def _refuse_flags(section: type, given: Mapping[str, Any], needed: str) -> None:
    """Refuse any given flag of `section`, whose flags act only together with `needed`."""
    for item in flags_of(section):
        if item.name in given:
            raise UserError(f"{names_of(item)[0]} goes with {needed}; remove it")
