"""Generation on standard input and output: a prompt's continuation, or a conversation."""

import sys
from collections.abc import Iterable

from megatron_lite.inference.chat import Conversation
from megatron_lite.inference.decoding import decode_incrementally
from megatron_lite.inference.flags import GenerationConfig
from megatron_lite.inference.generation import generate
from megatron_lite.inference.trained import Trained
from megatron_lite.messages import UserError, say
from megatron_lite.tokenizer.base import SPELLED


def continue_prompt(trained: Trained, config: GenerationConfig) -> None:
    """Print --prompt, and then the model's continuation of it."""
    prompt = _encode_prompt(trained, config)
    new = generate(trained.model(), trained.tokenizer, prompt, config)
    print(config.prompt, end="", flush=True)
    _print_as_it_comes(decode_incrementally(trained.tokenizer, prompt, new))


def converse(trained: Trained, config: GenerationConfig) -> None:
    """Print the model's answer to --prompt, or else to each line of standard input."""
    conversation = Conversation(trained, config)
    if config.prompt:
        _print_as_it_comes(conversation.answer(config.prompt))
        return
    if sys.stdin is None:
        raise UserError("standard input is closed; pipe the turns into it, or give --prompt")
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="replace")  # type: ignore[union-attr]
    if sys.stdin.isatty():
        _converse_on_terminal(conversation)
        return
    for line in sys.stdin:
        if line.strip():
            _print_as_it_comes(conversation.answer(line.strip()))


def _encode_prompt(trained: Trained, config: GenerationConfig) -> list[int]:
    """Encode --prompt, and refuse one that the model cannot take."""
    tokenizer = trained.tokenizer
    prompt = tokenizer.encode(config.prompt, config.special_tokens_in_text)
    if trained.config.init_from_hf:
        prompt = tokenizer.start + prompt
    if max(prompt, default=0) >= tokenizer.vocab_size:
        raise UserError("--prompt spells a special token that the model has no row for; remove it")
    if not config.special_tokens_in_text:
        spelled = tokenizer.count_special(config.prompt)
        if spelled:
            say("notice: " + SPELLED % f"{spelled:,}")
    if not prompt:  # a new document begins; a tokenizer of characters has no eod
        prompt = [max(tokenizer.eod, 0)]

    context = trained.spec.context_length
    longest = context
    if config.max_new_tokens is None:  # generation then ends with the context
        longest = context - 1
    if len(prompt) > longest:
        raise UserError(
            f"--prompt has {len(prompt):,} tokens, which leave no room in the model's context of "
            f"{context:,}; shorten it"
        )
    return prompt


def _converse_on_terminal(conversation: Conversation) -> None:
    """Answer each typed line. A refused turn or an interrupted answer does not end the talk."""
    say("A line is a turn. Ctrl-C cuts an answer short, and Ctrl-D ends the conversation.")
    while True:
        try:
            text = input("> ").strip()
        except EOFError:
            print()
            return
        if not text:
            continue
        try:
            _print_as_it_comes(conversation.answer(text))
        except UserError as error:
            say(f"error: {error}")
        except KeyboardInterrupt:
            say("")


def _print_as_it_comes(pieces: Iterable[str]) -> None:
    for piece in pieces:
        print(piece, end="", flush=True)
    print(flush=True)
