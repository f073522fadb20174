import json
import shutil
from pathlib import Path

import pytest

from megatron_lite.messages import UserError
from megatron_lite.tokenizer import restore_tokenizer

STORED = Path(__file__).parents[1] / "fixtures" / "hub_tokenizer" / "run" / "iter_0000003"
SETTINGS = {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": "."}


@pytest.fixture
def folder(tmp_path):
    for path in STORED.glob("tokenizer*"):
        shutil.copyfile(path, tmp_path / path.name)
    return tmp_path


@pytest.mark.parametrize("token", ["a", {"content": "a", "lstrip": False}])
def test_a_stored_special_tokens_map_outranks_the_settings_even_after_a_new_save(folder, token):
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": token}))
    tokenizer = restore_tokenizer(SETTINGS, folder)
    assert tokenizer.decode([tokenizer.eod]) == "a"
    assert tokenizer.fingerprint == restore_tokenizer(SETTINGS, STORED).fingerprint

    settings, files = tokenizer.export()
    (folder / "saved").mkdir()
    for name, content in files.items():
        (folder / "saved" / name).write_bytes(content)
    assert "special_tokens_map.json" not in files
    assert restore_tokenizer(settings, folder / "saved").eod == tokenizer.eod


def test_a_stored_special_tokens_map_does_not_undo_a_new_end_token(folder):
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": "a"}))
    assert restore_tokenizer(SETTINGS, folder).ending_with(5).eod == 5


def test_a_stored_tokenizer_with_no_settings_takes_a_new_end_token(folder):
    (folder / "tokenizer_config.json").unlink()
    assert restore_tokenizer(SETTINGS, folder).ending_with(5).eod == 5


def test_a_damaged_special_tokens_map_is_refused(folder):
    (folder / "special_tokens_map.json").write_text("[]")
    with pytest.raises(UserError, match="cannot be read"):
        restore_tokenizer(SETTINGS, folder)
