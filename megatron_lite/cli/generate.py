"""Continue a prompt with a trained model, and print the text as it comes."""

import sys
from collections.abc import Sequence

from megatron_lite.cli.command import command
from megatron_lite.flags.flag import build
from megatron_lite.flags.inference import GenerationConfig, SourceConfig
from megatron_lite.flags.parser import parse
from megatron_lite.flags.tokenizer import TokenizerConfig
from megatron_lite.messages import UserError, say


@command
def main(argv: Sequence[str]) -> None:
    given = parse(argv, __doc__, [SourceConfig, GenerationConfig, TokenizerConfig])
    source, config = build(SourceConfig, given), build(GenerationConfig, given)

    # Only now, so that --help answers at once.
    from megatron_lite.inference.generation import generate, stream
    from megatron_lite.inference.trained import Trained
    from megatron_lite.tokenizer.base import SPELLED

    trained = Trained.open(source, given)
    tokenizer, context = trained.tokenizer, trained.architecture.max_position_embeddings
    start = tokenizer.start if source.init_from_hf else []
    prompt = start + tokenizer.encode(config.prompt, config.special_tokens_in_text)
    if max(prompt, default=0) >= tokenizer.vocab_size:
        raise UserError("--prompt spells a special token that the model has no row for; remove it")
    if not config.special_tokens_in_text and (count := tokenizer.count_special(config.prompt)):
        say(f"notice: {SPELLED % f'{count:,}'}")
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
