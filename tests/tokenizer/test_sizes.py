import pytest
from hypothesis import given

from megatron_lite.tokenizer.sizes import token_bytes
from tests.tokenizer.helpers import any_text, make

TEXT = "the café  of 日本 \N{REPLACEMENT CHARACTER}\n"


def test_a_texts_tokens_have_its_bytes_though_they_cut_characters(tiny, hf_folder, ranked_file):
    ranked = make("TikTokenizer", ranked_file, vocab_size=393, tiktoken_num_special_tokens=10)
    tokenizers = [tiny, make("HuggingFaceTokenizer", hf_folder), ranked]
    tables = list(map(token_bytes, tokenizers))

    @given(any_text)
    def adds_up(text):
        for tokenizer, sizes in zip(tokenizers, tables, strict=True):
            tokens = [*tokenizer.encode(TEXT + text), tokenizer.eod]
            assert sizes[tokens].sum() == len((TEXT + text).encode())

    adds_up()


def test_sentencepieces_spaces_and_spare_bytes_count_once(reference, tmp_path):
    pytest.importorskip("sentencepiece").SentencePieceTrainer.train(
        input=reference / "b.jsonl", model_prefix=tmp_path / "pieces", vocab_size=326,
        byte_fallback=True, normalization_rule_name="identity", remove_extra_whitespaces=False,
        minloglevel=2,
    )  # fmt: skip
    tokenizer = make("SentencePieceTokenizer", tmp_path / "pieces.model")
    tokens = [*tokenizer.encode(TEXT), tokenizer.eod]
    assert token_bytes(tokenizer)[tokens].sum() == len(f" {TEXT}".encode())  # it adds that space


def test_bare_ids_have_no_bytes():
    assert not token_bytes(make("NullTokenizer", vocab_size=9)).any()
