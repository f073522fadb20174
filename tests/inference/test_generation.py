from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.inference import generation
from megatron_lite.inference.decoding import decode_incrementally
from megatron_lite.inference.flags import GenerationConfig
from megatron_lite.inference.generation import generate
from megatron_lite.inference.logits import next_logits
from megatron_lite.inference.sampling import draw
from megatron_lite.interop.huggingface.export import export
from megatron_lite.tools import generate as tool
from tests.interop.helpers import TOKENS, call, opened, refusal, their_model
from tests.ranks import train
from tests.tokenizer.conftest import piece_model, tiny  # noqa: F401
from tests.tokenizer.helpers import make


@pytest.fixture(scope="module")
def trained(run):
    return opened(load=run)


def tokens_from(trained, **flags):
    config = GenerationConfig(**{"ignore_eod": True} | flags)
    return list(generate(trained.model(), trained.tokenizer, TOKENS[:3], config))


def test_greedy_generation_gives_transformers_tokens_until_the_context_is_full(trained, tmp_path):
    export(trained.source.checkpoint, tmp_path)
    theirs = their_model(tmp_path).generate(
        torch.tensor([TOKENS[:3]]), max_length=32, do_sample=False, eos_token_id=None
    )
    assert len(theirs[0]) == 32
    assert tokens_from(trained, temperature=0) == theirs[0, 3:].tolist()


def test_a_longer_text_goes_on_from_the_later_half_of_the_context(trained):
    tokens = TOKENS[:3] + tokens_from(trained, max_new_tokens=80, top_k=2)
    assert len(tokens) == 83
    assert tokens[33] in next_logits(trained.model(), tokens[17:33]).topk(2).indices


def test_generation_stops_at_the_end_of_a_document(trained, monkeypatch):
    draws = iter([7, trained.tokenizer.eod, 8])
    monkeypatch.setattr(generation, "draw", lambda *_: next(draws))
    assert tokens_from(trained, ignore_eod=False) == [7]


@pytest.mark.parametrize(
    "flags, weights",
    [
        ({}, [1, 5, 1.5, 2.5]),
        ({"temperature": 0.5}, [1, 25, 2.25, 6.25]),
        ({"temperature": 1e-300}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 5, 0, 2.5]),
        ({"top_k": 99}, [1, 5, 1.5, 2.5]),
        ({"top_p": 0.8}, [0, 5, 1.5, 2.5]),
        ({"top_p": 1e-9}, [0, 1, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, [0, 5, 0, 2.5]),
    ],
)
def test_draws_follow_temperature_top_k_and_top_p(flags, weights):
    logits, generator = torch.tensor([1, 5, 1.5, 2.5]).log(), torch.Generator().manual_seed(0)
    counts = Counter(draw(logits, GenerationConfig(**flags), generator) for _ in range(1500))
    assert set(counts) == {n for n in range(4) if weights[n]}
    expected = [weight / sum(weights) for weight in weights]
    assert [counts[n] / 1500 for n in range(4)] == pytest.approx(expected, abs=0.04)


def test_the_stream_keeps_characters_whole_and_spaces_between_words(request):
    tokenizer = request.getfixturevalue("tiny")

    @given(st.text(st.characters(codec="utf-8"), max_size=12))
    def is_the_text(text):
        assert "".join(decode_incrementally(tokenizer, [5], tokenizer.encode(text))) == text

    is_the_text()
    pieces = make("SentencePieceTokenizer", request.getfixturevalue("piece_model"))
    tokens = pieces.encode("the one and the other")
    streamed = list(decode_incrementally(pieces, tokens[:1], tokens[1:]))
    assert pieces.decode(tokens[:1]) + "".join(streamed) == "the one and the other"
    assert len(streamed) > 3


def test_the_tool_needs_no_model_flags_and_a_seed_repeats_its_text(run, capsys):
    def text(*words):
        return call(tool, capsys, "--load", run, "--prompt", "The king", "--ignore-eod", *words)

    assert text().startswith("The king") and len(text()) > 30
    assert text("--seed", 1) == text("--seed", 1) != text("--seed", 2)
    assert text("--max-new-tokens", 0) == "The king\n"
    assert len(text("--dtype", "bf16", "--ckpt-step", 2)) > 30


def test_bad_input_is_named(run, reference, tmp_path, capsys):
    for words, expected in [
        (["--load", run, "--prompt", "~" * 40], "40 tokens, which leave no room in the model's"),
        (["--load", run, "--prompt", "~" * 32], "context of 32"),
        (["--load", run, "--ckpt-step", 3], "one of 2, 4"),
        (["--load", tmp_path / "none"], "holds no checkpoint"),
        (["--load", reference / "tiny_gpt2"], "--init-from-hf"),
        (["--init-from-hf", run], "--load"),
        (["--load", run, "--top-p", 0], "must be above 0"),
        ([], "give --load"),
    ]:
        assert expected in refusal(tool, capsys, *words)


def test_a_character_model_names_the_characters_that_it_lacks(tmp_path, capsys):
    from megatron_lite.tools import evaluate, prepare_text

    (tmp_path / "text.txt").write_text("to be or not to be\n" * 200)
    call(prepare_text, capsys, "--input", tmp_path / "text.txt", "--output-dir", tmp_path / "data")
    train(
        f"--data-dir {tmp_path}/data --num-layers 1 --hidden-size 8 --num-attention-heads 2 "
        f"--seq-length 16 --micro-batch-size 2 --train-iters 1 --lr 0.01 --eval-iters 0 "
        f"--save {tmp_path}/run"
    ).succeeded()
    load = "--load", tmp_path / "run"
    assert len(call(tool, capsys, *load, "--prompt", "to be")) == 16 + len("\n")
    assert len(call(tool, capsys, *load, "--max-new-tokens", 50)) == 50 + len("\n")
    assert "'é' (U+00E9)" in refusal(tool, capsys, *load, "--prompt", "to bé")
    scored = call(evaluate, capsys, *load, "--data-path", tmp_path / "data/val.bin")
    assert "tokens: 379 |" in scored and "bytes: 379 |" in scored
