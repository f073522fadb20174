"""Continue a prompt with a trained model, or talk to it, and print the text as it comes."""

import contextlib
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from megatron_lite.arguments.flag import build
from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.arguments.parser import parse
from megatron_lite.inference.flags import GenerationConfig, SourceConfig
from megatron_lite.messages import UserError, say
from megatron_lite.tools.command import command

if TYPE_CHECKING:
    from megatron_lite.inference.trained import Trained


@command
def main(argv: Sequence[str]) -> None:
    given = parse(argv, __doc__, [SourceConfig, GenerationConfig, TokenizerConfig])
    source, config = build(SourceConfig, given), build(GenerationConfig, given)

    from megatron_lite.inference.trained import Trained  # only now, so that --help is quick

    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    (_talk if config.chat else _continue)(Trained.open(source, given), config)


def _continue(trained: "Trained", config: GenerationConfig) -> None:
    from megatron_lite.inference.generation import generate, stream
    from megatron_lite.tokenizer.base import SPELLED

    tokenizer, context = trained.tokenizer, trained.architecture.max_position_embeddings
    start = tokenizer.start if trained.config.init_from_hf else []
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
    print(config.prompt, end="", flush=True)
    _show(stream(tokenizer, prompt, new))


def _talk(trained: "Trained", config: GenerationConfig) -> None:
    from megatron_lite.inference.chat import Conversation

    conversation = Conversation(trained, config)
    if config.prompt:
        return _show(conversation.answer(config.prompt))
    if sys.stdin is None:
        raise UserError("standard input is closed; pipe the turns into it, or give --prompt")
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="replace")  # type: ignore[union-attr]
    if not sys.stdin.isatty():
        for text in filter(None, map(str.strip, sys.stdin)):
            _show(conversation.answer(text))
        return
    say("A line is a turn. Ctrl-C cuts an answer short, and Ctrl-D ends the conversation.")
    with contextlib.suppress(EOFError):
        while True:
            if text := input("> ").strip():
                try:
                    _show(conversation.answer(text))
                except (UserError, KeyboardInterrupt) as fault:
                    say(f"error: {fault}" if isinstance(fault, UserError) else "")
    print()


def _show(pieces: Iterable[str]) -> None:
    for piece in pieces:
        print(piece, end="", flush=True)
    print(flush=True)
