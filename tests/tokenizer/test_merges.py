"""A merges.txt that is cut short is refused, and one that is whole is not."""

import json
import random
import shutil

import pytest

import megatron_lite.tokenizer.build
from megatron_lite.tools import preprocess
from tests.faults import replace
from tests.ranks import FROM_SEED, REFERENCE, train

MERGES = (REFERENCE / "merges.txt").read_bytes()
LINES = MERGES.splitlines(keepends=True)
IDS = json.loads((REFERENCE / "vocab.json").read_bytes())
FILES = "--vocab-file vocab.json --merge-file merges.txt"


@pytest.fixture
def error_with(tmp_path, monkeypatch, capsys):
    """Preprocesses the reference text with these files, and returns what stopped that."""
    monkeypatch.chdir(tmp_path)

    def run(merges, ids=IDS, flags=FILES):
        (tmp_path / "merges.txt").write_bytes(merges)
        (tmp_path / "vocab.json").write_text(json.dumps(ids))
        words = f"--input {REFERENCE}/b.jsonl --output-prefix out --workers 1 {flags}".split()
        status = preprocess.main(words)
        assert (tmp_path / "out_text_document.bin").exists() == (status == 0)
        return capsys.readouterr().err if status else None

    return run


@pytest.mark.parametrize("kept", [0, 1, 40, len(LINES) - 1])
def test_merges_that_lack_any_last_lines_are_refused(error_with, kept):
    assert "--merge-file merges.txt is cut short" in error_with(b"".join(LINES[:kept]))


def test_they_are_refused_in_a_hugging_face_folder_too(error_with, tmp_path):
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    flags = "--tokenizer-type HuggingFaceTokenizer --tokenizer-model ."
    assert "merges.txt is cut short" in error_with(b"".join(LINES[:100]), flags=flags)
    assert error_with(MERGES, flags=flags) is None


def test_ids_need_not_follow_the_merges(error_with):
    tokens = random.Random(0).sample(list(IDS), len(IDS))
    shuffled = {token: number for number, token in enumerate(tokens)}
    assert "is cut short" in error_with(b"".join(LINES[:100]), shuffled)
    assert error_with(MERGES, shuffled) is None


def test_tokens_that_were_added_by_hand_need_no_merge(error_with):
    added = ["zq", *(f"<extra_{number}>" for number in range(200))]
    ids = IDS | {token: number for number, token in enumerate(added, len(IDS))}
    assert error_with(MERGES, ids) is None


def _accept_any_merges():
    replace(megatron_lite.tokenizer.build, "require_complete_merges", lambda *_: None)


def test_a_run_that_was_saved_with_cut_merges_goes_on_but_no_new_one_starts(tmp_path):
    for name in ("vocab.json", "a_text_document.bin", "a_text_document.idx"):
        shutil.copyfile(REFERENCE / name, tmp_path / name)
    (tmp_path / "merges.txt").write_bytes(b"".join(LINES[:40]))
    flags = f"{FROM_SEED} --train-iters 2 --eval-iters 0 --save run --load run"
    train(flags, cwd=tmp_path).refused("merges.txt is cut short")
    train(f"{flags} --exit-interval 1", cwd=tmp_path, before=_accept_any_merges).succeeded()
    assert list(train(flags, cwd=tmp_path).succeeded().losses) == [2]
