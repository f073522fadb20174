import io
import os
import pty
import subprocess
import sys

import pytest
import torch

from megatron_lite.inference import generation
from megatron_lite.inference.cache import KeyValueCache
from megatron_lite.inference.chat import Conversation
from megatron_lite.inference.flags import GenerationConfig
from megatron_lite.inference.logits import next_logits
from megatron_lite.tools import generate as tool
from tests.inference.helpers import TEMPLATE, their_answers
from tests.interop.helpers import LLAMA, call, opened, refusal
from tests.model.experts.helpers import LATENT
from tests.models import TINY, initialised, settings_of
from tests.ranks import ROOT

GREEDY = "--chat", "--temperature", 0, "--max-new-tokens", 8


def test_a_piped_conversation_is_transformers(talker, monkeypatch, capsys):
    lines = "\ufeffWho is it?\r\n\r\nthe king\r\nAnd so?".encode()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines)))
    printed = call(tool, capsys, "--load", talker / "run", *GREEDY, "--system-prompt", "Be so")
    system = {"role": "system", "content": "Be so"}
    answers = list(their_answers(talker / "hf", ["Who is it?", "the king", "And so?"], system))
    assert printed == "".join(f"{each}\n" for each in answers) and len(set(answers)) == 3


def test_a_terminal_goes_on_after_a_turn_that_is_too_long(talker):
    ours, theirs = pty.openpty()
    command = [sys.executable, ROOT / "tools/generate.py", "--load", talker / "run", *GREEDY]
    os.write(ours, b"~" * 99 + b"\nthe king\n\x04")
    done = subprocess.run(list(map(str, command)), stdin=theirs, capture_output=True, timeout=120)
    os.close(ours), os.close(theirs)
    assert done.returncode == 0 and b"error: this turn has 102 tokens" in done.stderr
    assert done.stdout.decode() == f"> > {next(their_answers(talker / 'hf', ['the king']))}\n> \n"


def scripted(talker, monkeypatch, answer):
    """A conversation whose model always draws these ids, and the ids that pass through it."""
    trained, passed = opened(load=talker / "run"), []
    draws = iter([*trained.tokenizer.encode(answer), trained.tokenizer.eod] * 99)
    monkeypatch.setattr(generation, "draw", lambda *_: next(draws))
    advance = KeyValueCache.advance

    def spy(cache, rows):
        passed.extend(*rows)
        advance(cache, rows)

    monkeypatch.setattr(KeyValueCache, "advance", spy)
    config = GenerationConfig(chat=True, system_prompt="Be so")
    return Conversation(trained, config), trained, passed


def test_an_answer_ends_at_a_stop_id_and_no_token_is_computed_twice(talker, monkeypatch):
    conversation, trained, passed = scripted(talker, monkeypatch, " yes")
    assert ["".join(conversation.answer(text)) for text in ("Who?", "Why?")] == [" yes"] * 2
    said = "sBe so|uWho?|a yes|uWhy?|a yes".replace("|", "<|endoftext|>")
    assert passed == trained.tokenizer.encode(said, special=True)


def test_a_full_context_loses_the_oldest_turns_and_keeps_the_system_prompt(
    talker, monkeypatch, capfd
):
    conversation, trained, _ = scripted(talker, monkeypatch, " yes")
    for number in range(5):
        assert "".join(conversation.answer(f"{number}{'~' * 20}")) == " yes"
    assert [each["content"][0] for each in conversation.turns[::2]] == ["3", "4"]
    assert trained.tokenizer.decode(conversation._cache.tokens).startswith("sBe so<|endoftext|>u3")
    assert "forgets the oldest 2 messages" in capfd.readouterr().err


def test_a_full_context_ends_an_answer_that_may_be_longer(talker, monkeypatch):
    _, trained, _ = scripted(talker, monkeypatch, "~" * 200)
    conversation = Conversation(trained, GenerationConfig(chat=True, max_new_tokens=150))
    prompt = trained.chat().prompt([{"role": "user", "content": "Who?"}])
    assert "".join(conversation.answer("Who?")) == "~" * (96 - len(prompt))


@pytest.mark.parametrize("flags", [TINY, f"{TINY} {LLAMA} --window-size 3 0", LATENT])
def test_the_cache_takes_many_tokens_after_a_rewind(flags):
    model, _ = initialised(settings_of(f"{flags} --init-method-std 0.3"))
    tokens, cache = list(range(14)), KeyValueCache()
    next_logits(model, [0, 1, 50], cache)
    cache.rewind(tokens)
    assert cache.tokens == [0, 1]
    for start, end in (2, 9), (9, 11), (11, 12):
        found = next_logits(model, tokens[start:end], cache)
        assert torch.allclose(found, next_logits(model, tokens[:end]), atol=1e-5)


def test_a_model_with_no_template_gets_the_default_and_a_notice(run, capfd):
    assert tool.main(["--load", str(run), "--chat", "--prompt", "Hi"]) == 0
    assert "no chat template" in capfd.readouterr().err


def test_a_given_template_takes_the_place_of_the_models(talker, capsys):
    def answer(prompt, *words):
        return call(tool, capsys, "--load", talker / "run", *GREEDY, "--prompt", prompt, *words)

    other = TEMPLATE.replace("m.content", "'the ' + m.content")
    assert answer("king", "--chat-template", other) == answer("the king") != answer("king")


def test_bad_input_is_named(talker, capsys):
    for words, expected in [
        (["--chat", "--prompt", "~" * 93], "96 tokens with its template"),
        (["--system-prompt", "Be so"], "give --chat too"),
        (["--chat-template", TEMPLATE], "give --chat too"),
        (["--chat", "--special-tokens-in-text"], "exclude each other"),
    ]:
        assert expected in refusal(tool, capsys, "--load", talker / "run", *words)


def test_a_full_context_is_not_computed_again_at_every_turn(talker, monkeypatch):
    conversation, trained, passed = scripted(talker, monkeypatch, "~")
    turns = [str(number) for number in range(10, 70)]
    for text in turns:
        assert "".join(conversation.answer(text)) == "~"
    said = "".join(f"u{text}|a~|" for text in turns).replace("|", "<|endoftext|>")
    assert len(conversation.turns) < len(turns)
    assert len(passed) < 4 * len(trained.tokenizer.encode(said, special=True))
