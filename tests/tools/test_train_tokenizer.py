import gzip
import os
import re
import resource
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.data.indexed import IndexedDataset
from megatron_lite.tokenizer.chat import Chat
from megatron_lite.tools import preprocess, train_tokenizer
from megatron_lite.tools.train_tokenizer.sample import sample_pieces
from tests.conversations import turns, write_lines
from tests.interop.helpers import call, refusal, transformers
from tests.ranks import ROOT
from tests.tokenizer.helpers import any_text, make

HARD = "naïve  café\r\n\t日本語 🙂 1234567 \0 it's"


@pytest.fixture
def trained(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return lambda words, run=call: run(train_tokenizer, capsys, "--vocab-size", 360, *words.split())


@pytest.mark.parametrize("scheme", ["", "--byte-level"])
def test_we_and_transformers_load_it_and_the_fit_is_reported(
    scheme, trained, reference, texts, capsys
):
    printed = trained(
        f"--input {reference}/a.jsonl --output tok --special-tokens <|tool|> {scheme}"
    )
    ours, theirs = (
        make("HuggingFaceTokenizer", "tok"),
        transformers.AutoTokenizer.from_pretrained("tok"),
    )
    assert (ours.vocab_size, len(theirs), ours.eod, theirs.eos_token_id) == (360, 360, 0, 0)
    for text in (HARD, *texts[:20]):
        assert ours.encode(text) == theirs(text).input_ids
        assert ours.decode(ours.encode(text)) == theirs.decode(ours.encode(text)) == text
    assert [n for n in Chat(ours).prompt(turns("<|user|> <|tool|>")) if n < 5] == [2, 0, 3]

    flags = f"--input {reference}/b.jsonl --output-prefix b --workers 1 --tokenizer-model tok"
    again = call(preprocess, capsys, *flags.split(), "--tokenizer-type", "HuggingFaceTokenizer")
    fit = len("".join(texts).encode()) / IndexedDataset("b_text_document").tokens
    assert f"{fit:.2f} bytes a token" in again
    held_out = re.search(r"(\S+) bytes a token on held-out text", printed)
    assert fit > 1.5 and float(held_out[1]) == pytest.approx(fit, rel=0.15)


@pytest.mark.parametrize("size", [260, 700])
def test_any_text_comes_back_and_sentencepiece_gives_the_same_ids(size, trained, texts):
    awkward = f"{HARD} <0x41> \u2581\u2581 a\u2581b  \n\n    (x_y)'s\t\t" * 9
    write_lines(Path("a.jsonl"), ({"text": text} for text in [awkward, *texts[:100]]))
    trained(f"--input a.jsonl --output tok --vocab-size {size}")
    ours = make("HuggingFaceTokenizer", "tok")
    twin = make("SentencePieceTokenizer", "tok/tokenizer.model")
    assert ours.vocab_size <= size and ours.eod == twin.eod
    assert ours.decode(ours.encode(awkward)) == awkward

    @given(any_text, st.integers(0, len(awkward)), st.sampled_from(texts))
    def agree(odd, cut, plain):
        text = (awkward[cut : cut + 40] + odd + plain).replace("\u2581", "")
        assert ours.decode(ours.encode(text)) == text
        assert twin.encode(text) == ours.encode(text)

    agree()


def test_the_same_text_in_any_form_gives_the_same_tokenizer(trained, texts):
    write_lines(Path("a.jsonl"), ({"text": text} for text in texts))
    Path("b.jsonl.gz").write_bytes(gzip.compress(Path("a.jsonl").read_bytes()))
    write_lines(Path("c.jsonl"), ({"messages": turns(*texts[n : n + 2])} for n in range(0, 400, 2)))
    for name, flags in {
        "a": ".jsonl",
        "b": ".jsonl.gz",
        "c": ".jsonl --json-keys messages",
    }.items():
        trained(f"--output {name} --input {name}{flags}")
    assert len({Path(name, "tokenizer.json").read_bytes() for name in "abc"}) == 1


def test_the_sample_is_bounded_and_comes_from_all_the_corpus():
    tracemalloc.start()
    pieces = sample_pieces((str(n // 1000) * 5000 for n in range(10_000)), 10**6)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0.9 * 10**6 < sum(map(len, pieces)) < peak < 1.1 * 10**6
    assert {piece[0] for piece in pieces} == set(b"0123456789")


def test_bad_input_is_named_and_nothing_is_replaced(trained):
    Path("a.jsonl").write_text('{"text": "one two"}\n{"text": 2}\n')
    Path("empty.txt").touch()
    assert "a.jsonl, line 2: 'text' is a number" in trained("--input a.jsonl --output t", refusal)
    assert "no text in empty.txt" in trained("--input empty.txt --output t", refusal)
    assert trained("--input a.jsonl --output a.jsonl/t", refusal).endswith("change --output\n")
    assert "at least 260" in trained("--input a.jsonl --output t --vocab-size 259", refusal)
    assert sorted(path.name for path in Path().iterdir()) == ["a.jsonl", "empty.txt"]
    assert "too few words" in trained("--input a.jsonl --output t --skip-bad-lines")
    odd_byte = os.fsdecode(b"--input a.jsonl --output u --special-tokens <|\xff|>")
    assert "--special-tokens b'<|\\xff|>' is not text" in trained(odd_byte, refusal)


@pytest.mark.parametrize(("repeats", "status"), [(1, 0), (1_500_000, 1)])
def test_a_vast_vocabulary_in_little_memory_is_learned_or_refused(repeats, status, tmp_path):
    (tmp_path / "a.txt").write_text("one two one " * repeats)
    command = [sys.executable, ROOT / "tools/train_tokenizer.py", "--input", "a.txt"]
    done = subprocess.run(
        [*command, "--output", "t", "--vocab-size", str(2**24)],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30)),
        env=os.environ | {"RAYON_NUM_THREADS": "1"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == status, done.stderr
    if status:
        assert done.stderr.startswith("error: --vocab-size 16777216 needs")
    else:
        assert make("HuggingFaceTokenizer", tmp_path / "t").vocab_size > 260


@pytest.mark.parametrize("scheme", ["", "--byte-level"])
def test_no_plain_text_gets_the_id_of_a_special_token(scheme, trained):
    text = "1###2 <think> [INST] <|a|>"
    write_lines(Path("a.jsonl"), [{"text": text}] * 9)
    words = f"--input a.jsonl --output tok {scheme} --special-tokens <think> [INST] <|a|>"
    assert "'###' is also an ordinary token" in trained(f"{words} ###", refusal)
    trained(words)
    assert min(make("HuggingFaceTokenizer", "tok").encode(text)) >= 7


def test_the_name_of_a_byte_is_no_special_token(trained):
    words = "--input a.jsonl --output tok --special-tokens <0x80>"
    assert "is the name of a byte" in trained(words, refusal)
