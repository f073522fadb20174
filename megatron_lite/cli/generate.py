"""Continue a prompt with a trained model, and print the text as it comes."""

import sys
from collections.abc import Sequence

from megatron_lite.cli.command import command
from megatron_lite.flags.flag import build
from megatron_lite.flags.inference import GenerationConfig, SourceConfig
from megatron_lite.flags.parser import parse
from megatron_lite.messages import UserError


@command
def main(argv: Sequence[str]) -> None:
    given = parse(argv, __doc__, [SourceConfig, GenerationConfig])
    source, config = build(SourceConfig, given), build(GenerationConfig, given)

    # Only now, so that --help answers at once.
    from megatron_lite.inference.generation import generate, stream
    from megatron_lite.inference.trained import Trained

    trained = Trained.open(source)
    tokenizer, context = trained.tokenizer, trained.architecture.max_position_embeddings
    prompt = [*(tokenizer.start if source.init_from_hf else ()), *tokenizer.encode(config.prompt)]
    prompt = prompt or [max(tokenizer.eod, 0)]  # characters have no eod
    longest = context - 1 if config.max_new_tokens is None else context
    if len(prompt) > longest:
        raise UserError(
            f"--prompt has {len(prompt):,} tokens, which leave no room in the model's context of "
            f"{context:,}; shorten it"
        )
    new = generate(trained.model(), tokenizer, prompt, config)
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    print(config.prompt, end="", flush=True)
    for text in stream(tokenizer, prompt, new):
        print(text, end="", flush=True)
    print()
