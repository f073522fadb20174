"""Continue a prompt with a trained model, or talk to it, and print the text as it comes."""

import sys
from collections.abc import Sequence

from megatron_lite.arguments.flag import build
from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.arguments.parser import parse
from megatron_lite.inference.flags import GenerationConfig, SourceConfig
from megatron_lite.tools.command import command

SECTIONS = [SourceConfig, GenerationConfig, TokenizerConfig]


@command
def main(argv: Sequence[str]) -> None:
    given = parse(argv, __doc__, SECTIONS)
    source = build(SourceConfig, given)
    config = build(GenerationConfig, given)

    # Only now, so that --help answers without importing torch.
    from megatron_lite.inference import console
    from megatron_lite.inference.trained import Trained

    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    trained = Trained.open(source, given)
    if config.prompt_file:
        console.continue_file(trained, config, config.prompt_file)
    elif config.chat:
        console.converse(trained, config)
    else:
        console.continue_prompt(trained, config)
