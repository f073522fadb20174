"""Generation on standard input and output: a prompt's continuation, or a conversation."""

import json
import re
import sys
from collections.abc import Iterable

from megatron_lite.inference.chat import Conversation
from megatron_lite.inference.decoding import decode_continuation, decode_incrementally, until_stop
from megatron_lite.inference.flags import GenerationConfig
from megatron_lite.inference.generation import generate, generate_all
from megatron_lite.inference.trained import Trained
from megatron_lite.messages import UserError, say
from megatron_lite.storage import AnyPath


def continue_prompt(trained: Trained, config: GenerationConfig) -> None:
    """Print --prompt, and then the model's continuation of it."""
    prompt = trained.prompter().of_text(config.prompt, config, "--prompt")
    new = generate(trained.model(), trained.tokenizer, prompt, config)
    print(config.prompt, end="", flush=True)
    pieces = decode_incrementally(trained.tokenizer, prompt, new)
    _print_as_it_comes(until_stop(pieces, config.stop))


def continue_file(trained: Trained, config: GenerationConfig, path: AnyPath) -> None:
    """Print each prompt of --prompt-file with its continuation or answer, as a line of JSON."""
    prompter = trained.prompter()
    opening = [{"role": "system", "content": config.system_prompt}] if config.system_prompt else []
    texts = []
    prompts = []
    for name, text in _lines_of(path):
        texts.append(text)
        if config.chat:
            messages = [*opening, {"role": "user", "content": text}]
            prompts.append(prompter.of_messages(messages, name))
        else:
            prompts.append(prompter.of_text(text, config, name))

    stops = prompter.chat.stops if config.chat else ()
    answers = generate_all(trained.model(), trained.tokenizer, prompts, config, stops=stops)
    for text, prompt, new in zip(texts, prompts, answers, strict=True):
        completion = decode_continuation(trained.tokenizer, prompt, new, config.stop)
        print(json.dumps({"prompt": text, "completion": completion}), flush=True)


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


def _lines_of(path: AnyPath) -> list[tuple[str, str]]:
    """The place, for messages, and the text of each line of --prompt-file that is not blank."""
    try:
        lines = re.split("\r\n?|\n", path.read_bytes().decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise UserError(f"--prompt-file {path} is not UTF-8; save it as that") from None
    numbered = [(f"{path}, line {n}", line) for n, line in enumerate(lines, 1) if line.strip()]
    if not numbered:
        raise UserError(f"--prompt-file {path} is empty; write a prompt on each line")
    return numbered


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
