import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.interop.huggingface.tokenizer_files import tokenizer_files
from megatron_lite.tokenizer.characters import CharacterTokenizer
from tests.interop.helpers import transformers
from tests.tokenizer.conftest import hf_folder, piece_model, ranked_file, tiny  # noqa: F401
from tests.tokenizer.helpers import make

WORDS = [" the", "king", " ", "  ", "\n", "\r\n", "'s", "1234", "É", "日本", "🙂", ",", "/", "And"]
texts = st.lists(st.sampled_from(WORDS) | st.text("aehinost", max_size=8), max_size=15).map("".join)


def like_llama_2(request, tmp_path):
    with (tmp_path / "bpe.model").open("wb") as file:
        pytest.importorskip("sentencepiece").SentencePieceTrainer.train(
            input=request.getfixturevalue("reference") / "b.jsonl", model_writer=file,
            vocab_size=400, model_type="bpe", byte_fallback=True, minloglevel=2,
            normalization_rule_name="identity", remove_extra_whitespaces=False,
        )  # fmt: skip
    return make("Llama2Tokenizer", tmp_path / "bpe.model", legacy_tokenizer=True)


def ranked(pattern):
    flags = {"tiktoken_num_special_tokens": 9, "tiktoken_pattern": pattern}
    return lambda request, _: make("TikTokenizer", request.getfixturevalue("ranked_file"), **flags)


KINDS = {
    "gpt2": lambda request, _: request.getfixturevalue("tiny"),
    "tiktoken v1": ranked("v1"),
    "tiktoken v2": ranked("v2"),
    "unigram": lambda r, _: make("SentencePieceTokenizer", r.getfixturevalue("piece_model")),
    "llama 2": like_llama_2,
    "hugging face": lambda r, _: make("HuggingFaceTokenizer", r.getfixturevalue("hf_folder")),
    "characters": lambda *_: CharacterTokenizer.of(sorted(set("".join(WORDS) + "aehinost"))),
}


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "qwen2_moe"])
@pytest.mark.parametrize("kind", KINDS)
def test_transformers_gives_our_ids_and_special_ids(kind, model_type, request, tmp_path):
    ours = KINDS[kind](request, tmp_path)
    files, ids = tokenizer_files(ours)
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, **ids}))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert len(theirs) == ours.vocab_size
    assert theirs.eos_token_id == ids["eos_token_id"] == (None if ours.eod < 0 else ours.eod)
    assert theirs.pad_token_id == ids["pad_token_id"] == ours.pad
    assert theirs.bos_token_id in (None, ids["bos_token_id"])

    @given(texts)
    def agree(text):
        tokens = ours.encode(text)
        assert theirs(text).input_ids == tokens
        if theirs.unk_token_id not in tokens:
            assert theirs.decode(tokens, skip_special_tokens=True) == ours.decode(tokens)

    agree()


def test_a_start_token_that_is_not_marked_as_special_is_still_exported(request):
    ours = KINDS["hugging face"](request, None)
    content = json.loads(ours.files["tokenizer.json"])
    token = next(each for each in content["added_tokens"] if each["content"] == "<pad>")
    token["special"] = False
    settings = {"eos_token": "<|endoftext|>", "bos_token": "<pad>"}
    files = {"tokenizer.json": content, "tokenizer_config.json": settings}
    saved = type(ours)(ours.config, {name: json.dumps(x).encode() for name, x in files.items()})
    assert tokenizer_files(saved)[1]["bos_token_id"] == token["id"] != saved.eod
