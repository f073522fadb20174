import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.data.corpus import batches
from megatron_lite.tools import train_tokenizer
from megatron_lite.tools.preprocess import gigatoken
from megatron_lite.tools.preprocess.gigatoken import Gigatoken
from tests.conversations import write_lines
from tests.tokenizer.helpers import any_text, from_hub, make
from tests.tools.conftest import files_of

pytest.importorskip("gigatoken")

HARD = [*" \n\t\0\x0b\x1c\x85\xa0\u200d\u2028\u3000\u017f\u212a\u0301\u0663", "\r\n", " " * 70]
HARD += ["'s", "'S", "'ll", "'", "a", "The", "12", "½", "!!", "日本", "🙂", "\ud800", "\u2581"]
RECENT_LETTER = "\u088f"  # of Unicode 17


@pytest.fixture(scope="module", params=["trained", "trained on bytes", "gpt2", "pythia"])
def pair(request, reference, tmp_path_factory):
    if request.param == "gpt2":
        vocab, merges = (from_hub("openai-community/gpt2", x) for x in ("vocab.json", "merges.txt"))
        tokenizer = make(vocab_file=vocab, merge_file=merges)
    elif request.param == "pythia":
        tokenizer = make(
            "HuggingFaceTokenizer", from_hub("EleutherAI/pythia-70m", "tokenizer.json")
        )
    else:
        folder = tmp_path_factory.mktemp("trained")
        scheme = ["--byte-level"] if request.param == "trained on bytes" else []
        assert not train_tokenizer.main(
            ["--input", f"{reference}/a.jsonl", "--output", str(folder), *scheme]
        )
        tokenizer = make("HuggingFaceTokenizer", folder)
    return tokenizer, Gigatoken(tokenizer)


@given(any_text | st.lists(st.sampled_from(HARD), max_size=40).map("".join))
def test_hard_text_gets_the_same_ids_or_is_left(pair, text):
    usual, fast = pair
    ids = fast.encode(text)
    assert ids is None or ids.tolist() == usual.encode(text)


def test_only_recent_letters_and_special_tokens_are_left(pair):
    left = [pair[1].encode(x) is None for x in ("é 日本 🙂", RECENT_LETTER, "a<|endoftext|>")]
    assert left == [False, True, True]


@pytest.mark.slow
def test_each_character_and_long_runs_get_the_same_ids(pair):
    usual, fast = pair
    stable = np.flatnonzero(fast._is_stable)
    for part in np.array_split(stable[(stable < 0xD800) | (stable > 0xDFFF)], 200):
        text = "".join(f"a{x}'s {x}'s 1{x}. {x} \n{x}{x}e\u0301 " for x in map(chr, part))
        assert fast.encode(text).tolist() == usual.encode(text), hex(part[0])
    for text in (character * 10**6 for character in "\na1=日"):
        assert fast.encode(text).tolist() == usual.encode(text), text[0]


def test_the_tool_writes_the_same_bytes_as_its_engine_is_made_anew(
    tool, texts, tmp_path, monkeypatch
):
    hard = [f"{RECENT_LETTER}'s", "a<|endoftext|>b", "", "a" * 6000, "".join(HARD)]
    write_lines(tmp_path / "in.jsonl", ({"text": text} for text in texts + hard))
    library, made = gigatoken.import_gigatoken().Tokenizer, []
    make_one = library.from_json
    monkeypatch.setattr(library, "from_json", lambda text: made.append(1) or make_one(text))
    monkeypatch.setattr(gigatoken, "ENGINE_LIFETIME_BYTES", 5000)
    monkeypatch.setattr(batches, "BATCH_CHARACTERS", 10_000)
    for flags in ("", "--special-tokens-in-text --workers 2"):
        tool.run(f"--input in.jsonl {flags}")
        expected = files_of()
        assert "no effect" not in tool.run(f"--input in.jsonl {flags} --use-gigatoken")
        assert files_of() == expected
    assert len(made) >= len("".join(texts).encode()) / 5000 > 2


def test_another_kind_of_tokenizer_and_a_missing_extra_are_named(tool, tmp_path, monkeypatch):
    write_lines(tmp_path / "in.jsonl", [{"text": "1 2"}])
    flags = "--input in.jsonl --use-gigatoken --tokenizer-type NullTokenizer --vocab-size 5"
    assert "--use-gigatoken has no effect with this tokenizer" in tool.run(flags)
    monkeypatch.setitem(sys.modules, "gigatoken", None)
    assert "pip install 'megatron_lite[gigatoken]'" in tool.fail(flags)
