import json
from unittest.mock import patch

import pytest

from megatron_lite.interop.huggingface.tokenizer_files import tokenizer_files
from megatron_lite.tokenizer import folder
from megatron_lite.tools import train_tokenizer
from tests.tokenizer.helpers import make

tokenizers = pytest.importorskip("tokenizers")
END = "<|endoftext|>"
TEMPLATE = "{% for m in messages %}{{ m.content }}é{% endfor %}\n"


@pytest.fixture(params=["--byte-level", ""])
def trained(request, reference, tmp_path):
    flags = f"--input {reference}/b.jsonl --vocab-size 300 --output {tmp_path}/t {request.param}"
    assert train_tokenizer.main(flags.split()) == 0
    return tmp_path / "t"


def needs_transformers(path):
    """Whether transformers was asked. The files must be those that it would have given."""
    with patch.object(folder, "_load", side_effect=folder._load) as load:
        files = folder.resolve(str(path))
    with patch.object(folder, "plain_tokenizer", return_value=None):
        assert files == folder.resolve(str(path))
    return load.called


def change_settings(path, changes):
    file = path / folder.SETTINGS
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_a_trained_tokenizer_and_its_export_need_no_transformers(trained, tmp_path):
    assert not needs_transformers(trained)
    assert not needs_transformers(trained / folder.MODEL)
    tokenizer = make("HuggingFaceTokenizer", trained, chat_template=TEMPLATE)
    export = tmp_path / "export"
    export.mkdir()
    for name, content in tokenizer_files(tokenizer).files.items():
        (export / name).write_bytes(content)
    (export / folder.CONFIG).write_text(json.dumps({"model_type": "qwen2", "eos_token_id": [0, 2]}))
    assert not needs_transformers(export)
    (export / "chat_template.jinja").write_text("another " + TEMPLATE)
    assert not needs_transformers(export)


@pytest.mark.parametrize(
    "changes",
    [
        {"pad_token": "<new>"},
        {"pad_token": "a"},
        {"eos_token": {"content": END, "lstrip": True}},
        {"extra_special_tokens": ["<new>"]},
        {"added_tokens_decoder": {"300": {"content": "<new>", "special": False}}},
        {"add_bos_token": True, "bos_token": END},
        {"tokenizer_class": "GPT2Tokenizer"},
    ],
)
def test_settings_that_may_change_the_tokenizer_are_left_to_transformers(trained, changes):
    change_settings(trained, changes)
    assert needs_transformers(trained)


def test_a_tokenizer_that_adds_a_start_token_is_left_to_transformers(trained):
    model = tokenizers.Tokenizer.from_file(str(trained / folder.MODEL))
    model.post_processor = tokenizers.processors.TemplateProcessing(
        f"{END} $A", special_tokens=[(END, 0)]
    )
    model.save(str(trained / folder.MODEL))
    assert needs_transformers(trained)


def test_the_call_without_threads_gives_the_same_ids(trained, monkeypatch):
    tokenizer = make("HuggingFaceTokenizer", trained)
    ids = []
    for setting in ("true", "false"):
        monkeypatch.setenv("TOKENIZERS_PARALLELISM", setting)
        ids.append([tokenizer.encode(f" Né {END}\n\n 12", special) for special in (False, True)])
    assert ids[0] == ids[1] and ids[0][0] != ids[0][1]
