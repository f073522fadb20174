import json
import shutil
import sys

import pytest
from hypothesis import given

from megatron_lite.messages import UserError, log_to_console
from megatron_lite.tokenizer import restore_tokenizer
from tests.tokenizer.helpers import any_text, make


@given(text=any_text)
def test_any_text_decodes_to_itself_and_never_holds_the_end_of_document(tiny, text):
    ids = tiny.encode(text)
    assert tiny.decode(ids) == text
    assert tiny.eod not in ids


@pytest.mark.parametrize("blank", [" ", "\n"])
def test_a_million_blanks_in_a_row_are_split_as_a_few_are(tiny, blank):
    ids = tiny.encode("it's" + blank * 1_100_000 + " the end")
    assert ids == tiny.encode("it's") + tiny.encode(blank) * 1_100_000 + tiny.encode(" the end")


def test_half_a_surrogate_pair_becomes_the_replacement_character(tiny):
    assert tiny.decode(tiny.encode("a\ud83db")) == "a\ufffdb"


def test_ids_need_not_follow_the_order_of_the_merges(tiny, reference, tmp_path):
    ids = json.loads((reference / "vocab.json").read_bytes())
    (tmp_path / "v.json").write_text(json.dumps({token: 383 - n for token, n in ids.items()}))
    other = make(vocab_file=tmp_path / "v.json", merge_file=reference / "merges.txt")
    text = "the other is in there and here"
    assert other.encode(text) == [383 - token for token in tiny.encode(text)]
    assert other.fingerprint != tiny.fingerprint


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_are_the_same_tokenizer(tiny, reference, tmp_path, encoding):
    for name in ("vocab.json", "merges.txt"):
        text = (reference / name).read_text("utf-8").rstrip()
        (tmp_path / name).write_text(text, encoding, newline="\r\n")
    other = make(vocab_file=tmp_path / "vocab.json", merge_file=tmp_path / "merges.txt")
    assert other.encode("before the apple") == tiny.encode("before the apple")
    assert other.fingerprint == tiny.fingerprint


def test_null_tokenizer_reads_ids_and_ends_documents_with_the_vocabulary_size():
    tokenizer = make("NullTokenizer", vocab_size=10)
    assert (tokenizer.vocab_size, tokenizer.eod) == (11, 10)
    assert tokenizer.encode("3  0 9\n") == [3, 0, 9]
    for word in ("11", "-1", "1.5", "word"):
        with pytest.raises(UserError, match=word):
            tokenizer.encode(word)


def test_saved_padding_and_truncation_do_not_touch_documents(hf_folder, tiny):
    tokenizer = make("HuggingFaceTokenizer", hf_folder)
    assert (tokenizer.vocab_size, tokenizer.eod, tokenizer.pad) == (385, 383, 384)
    for text in ("a", "a long text with <|endoftext|> in it"):
        assert tokenizer.encode(text) == tiny.encode(text)


def test_only_the_legacy_llama_tokenizer_starts_a_document_with_a_token(piece_model):
    plain = make("Llama2Tokenizer", piece_model).encode("a winter")
    assert make("GPTSentencePieceTokenizer", piece_model).encode("a winter") == plain
    legacy = make("Llama2Tokenizer", piece_model, legacy_tokenizer=True)
    assert legacy.encode("a winter") == [1, *plain]


def test_each_kind_is_restored_from_its_export_alone(
    tiny, hf_folder, piece_model, ranked_file, tmp_path
):
    originals = [
        tiny,
        make("NullTokenizer", vocab_size=99),
        make("HuggingFaceTokenizer", shutil.copytree(hf_folder, tmp_path / "gone")),
        make("Llama2Tokenizer", piece_model, legacy_tokenizer=True),
        make("TikTokenizer", ranked_file, tiktoken_special_tokens=("a", "b", "c", "</s>")),
    ]
    shutil.rmtree(tmp_path / "gone")
    for number, original in enumerate(originals):
        settings, files = original.export()
        (folder := tmp_path / str(number)).mkdir()
        for name, content in files.items():
            (folder / name).write_bytes(content)
        restored = restore_tokenizer(json.loads(json.dumps(settings)), folder)
        assert restored.export() == original.export()
        assert restored.encode("3 5 35") == original.encode("3 5 35")
        for fact in ("fingerprint", "vocab_size", "eod", "pad"):
            assert getattr(restored, fact) == getattr(original, fact)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"vocab_file": "vocab.json"}, "both --vocab-file and --merge-file"),
        ({"vocab_file": "merges.txt", "merge_file": "vocab.json"}, "merges.txt is not a JSON"),
        ({"vocab_file": "vocab.json", "merge_file": "a.jsonl"}, "a.jsonl, line 1"),
        ({"vocab_file": "none.json", "merge_file": "merges.txt"}, "--vocab-file none.json: No"),
        ({"model": "tiny_llama"}, "does not read --tokenizer-model"),
        ({"tokenizer_type": "NullTokenizer"}, "needs --vocab-size"),
        ({"tokenizer_type": "Llama2Tokenizer"}, "needs --tokenizer-model"),
        ({"tokenizer_type": "Llama2Tokenizer", "model": "vocab.json"}, "not a SentencePiece"),
        ({"tokenizer_type": "TikTokenizer", "model": "vocab.json"}, "not a JSON list"),
        ({"tokenizer_type": "HuggingFaceTokenizer", "model": "vocab.json"}, "cannot be read"),
        ({"tokenizer_type": "HuggingFaceTokenizer", "model": "tiny_gpt2"}, "tokenizer.json: No"),
    ],
)
def test_wrong_flags_and_files_are_named(flags, message, reference, monkeypatch):
    monkeypatch.chdir(reference)
    with pytest.raises(UserError, match=message):
        make(**flags)


def test_an_idle_flag_gets_a_notice(reference, capsys):
    log_to_console()
    make(vocab_file=reference / "vocab.json", merge_file=reference / "merges.txt", vocab_size=5)
    assert "no effect with GPT2BPETokenizer: --vocab-size" in capsys.readouterr().out


def test_a_missing_library_comes_with_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(UserError, match=r"pip install 'megatron_lite\[data\]'"):
        make()
