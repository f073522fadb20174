"""Each tokenizer against its own library, on vocabularies from the hub."""

import base64
import json

import pytest
import tiktoken
from hypothesis import given
from tiktoken.load import data_gym_to_mergeable_bpe_ranks
from tiktoken_ext.openai_public import r50k_pat_str

from megatron_lite.messages import UserError
from megatron_lite.tokenizer import huggingface
from tests.tokenizer.helpers import any_text, from_hub, make

GPT2, SMOL, T5 = (
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-t5/t5-small",
)
MEGATRON_PATTERNS = {
    "v1": r"[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+",
    "v2": r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
}


def agree(ours, theirs):
    @given(any_text)
    def check(text):
        assert ours.encode(text) == theirs(text)

    check()


def library_tokenizer(name):
    from_hub(name, "tokenizer_config.json")
    model = pytest.importorskip("tokenizers").Tokenizer.from_file(from_hub(name, "tokenizer.json"))
    model.encode_special_tokens = True
    return model


@pytest.fixture(scope="module")
def gpt2_ranks():
    files = from_hub(GPT2, "merges.txt"), from_hub(GPT2, "vocab.json")
    return data_gym_to_mergeable_bpe_ranks(*files)


def test_gpt2_comes_from_the_hub_and_gives_the_ids_of_tiktoken_and_of_tokenizers(gpt2_ranks):
    ours, fast = make(), library_tokenizer(GPT2)
    theirs = tiktoken.Encoding(
        "gpt2", pat_str=r50k_pat_str, mergeable_ranks=gpt2_ranks, special_tokens={}
    )
    assert (ours.vocab_size, ours.eod, ours.pad) == (50257, 50256, None)
    agree(ours, theirs.encode_ordinary)
    agree(ours, lambda text: fast.encode(text).ids)
    assert ours.fingerprint == make("HuggingFaceTokenizer", GPT2).fingerprint


@pytest.mark.parametrize(
    ("name", "size", "eod", "pad"),
    [(GPT2, 50257, 50256, None), (SMOL, 49152, 2, None), (T5, 32100, 1, 0)],
)
@pytest.mark.parametrize("special", [False, True])
def test_hugging_face_gives_its_librarys_ids_even_in_chunks(
    name, size, eod, pad, special, monkeypatch, reference
):
    theirs = library_tokenizer(name)
    file = from_hub(name, "tokenizer.json")  # which runs as it is written
    ours = make("HuggingFaceTokenizer", file, tokenizer_hf_include_special_tokens=special)
    assert (ours.vocab_size, ours.eod, ours.pad) == (size, eod, pad)
    agree(ours, lambda text: theirs.encode(text, add_special_tokens=special).ids)
    monkeypatch.setattr(huggingface, "_CHUNK_CHARACTERS", 50)
    text = (reference / "b.jsonl").read_text("utf-8")
    assert ours.encode(text) == theirs.encode(text, add_special_tokens=special).ids


@pytest.mark.parametrize(
    "kind", ["SentencePieceTokenizer", "GPTSentencePieceTokenizer", "Llama2Tokenizer"]
)
def test_sentencepiece_gives_its_librarys_ids(kind):
    path = from_hub(T5, "spiece.model")
    theirs = pytest.importorskip("sentencepiece").SentencePieceProcessor(model_file=path)
    ours = make(kind, path)
    assert (ours.vocab_size, ours.eod, ours.pad) == (32000, 1, 0)
    agree(ours, theirs.encode)


@pytest.mark.parametrize("pattern", MEGATRON_PATTERNS)
def test_tiktokenizer_gives_tiktokens_ids_after_the_reserved_ones(gpt2_ranks, pattern, tmp_path):
    entries = [
        {"rank": n, "token_bytes": base64.b64encode(t).decode()} for t, n in gpt2_ranks.items()
    ]
    (tmp_path / "ranks.json").write_text(json.dumps(entries))
    ours = make("TikTokenizer", tmp_path / "ranks.json", tiktoken_pattern=pattern, vocab_size=41000)
    kept = {token: rank + 1000 for token, rank in gpt2_ranks.items() if rank < 40000}
    theirs = tiktoken.Encoding(
        "kept", pat_str=MEGATRON_PATTERNS[pattern], mergeable_ranks=kept, special_tokens={}
    )
    assert (ours.vocab_size, ours.eod, ours.pad) == (41000, 2, 4)
    agree(ours, theirs.encode_ordinary)


def test_a_byte_that_the_vocabulary_lacks_is_refused_and_not_dropped():
    ours = make(vocab_file=from_hub(SMOL, "vocab.json"), merge_file=from_hub(SMOL, "merges.txt"))
    assert ours.encode("Hello world") == library_tokenizer(SMOL).encode("Hello world").ids
    with pytest.raises(UserError, match="no token for the byte 0x04"):
        ours.encode("a\x04")
