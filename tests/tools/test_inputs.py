"""One corpus, however it was saved, gives the bytes that Megatron wrote for it."""

import gzip
import os
import subprocess
import sys
from pathlib import Path

import pytest

from megatron_lite.data.corpus import batches
from tests.tools.conftest import files_of, json_lines
from tests.tools.helpers import FORMS, parquet


@pytest.mark.parametrize("name", ["a", "b"])
@pytest.mark.parametrize("workers", [1, 3])
def test_any_worker_count_gives_the_reference_bytes(tool, reference, name, workers, monkeypatch):
    monkeypatch.setattr(batches, "BATCH_CHARACTERS", 2000)
    Path("in.jsonl").symlink_to(reference / f"{name}.jsonl")
    tool.run(f"--input in.jsonl --workers {workers}")
    assert files_of() == files_of(reference / f"{name}_text_document")


@pytest.mark.parametrize("name", FORMS)
def test_each_form_of_file_gives_the_reference_bytes(tool, texts, expected, name):
    Path(name).write_bytes(FORMS[name](texts))
    tool.run(f"--input {name}")
    assert files_of() == expected


@pytest.mark.parametrize("name", ["mark.jsonl", "members.JSONL.GZ", "table.Parquet"])
def test_standard_input_in_an_ascii_locale_gives_the_reference_bytes(tool, texts, expected, name):
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [*tool.command, "--input", "-"]
    subprocess.run(command, input=FORMS[name](texts), env=ascii_locale, check=True)
    assert files_of() == expected


def test_a_glob_that_ends_in_a_slash_takes_folders_alone(tool, texts, expected):
    Path("corpus/part").mkdir(parents=True)
    Path("corpus/part/mark.jsonl").write_bytes(FORMS["mark.jsonl"](texts))
    Path("corpus/held_out.jsonl").write_text('{"text": "not the corpus"}')
    tool.run("--input corpus/*/")
    assert files_of() == expected


@pytest.mark.parametrize("given", ["corpus", "corpus/**/0*.txt", "corpus/0 corpus/1 corpus/1"])
def test_folders_and_globs_of_text_files_are_read_in_order(tool, texts, expected, given):
    for number, text in reversed(list(enumerate(texts))):
        path = Path(f"corpus/{number // 200}/{number:04}.txt")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8-sig", newline="\r\n")
    for clutter in ("README.txt", "dataset_infos.json", ".DS_Store", "0/._0.txt", "load.py"):
        Path("corpus", clutter).write_text("not the corpus")
    tool.run(f"--input {given}")
    assert files_of() == expected


@pytest.mark.parametrize(
    ("unit", "documents"),
    [("file", ["a\nb\n \n\nc\n"]), ("paragraph", ["a\nb", "c"]), ("line", ["a", "b", "c"])],
)
def test_plain_text_is_cut_into_the_documents_asked_for(tool, unit, documents):
    Path("in.TXT.gz").write_bytes(gzip.compress(b"a\r\nb\r\n \r\n\r\nc\r\n"))
    tool.run(f"--input in.TXT.gz --text-document {unit}")
    assert tool.texts() == documents


def test_a_hugging_face_dataset_is_streamed_without_torch(tool, texts, expected, tmp_path):
    pytest.importorskip("datasets")
    Path("corpus/data").mkdir(parents=True)
    for number, part in enumerate((texts[:100], texts[100:])):
        Path(f"corpus/data/train-0000{number}-of-00002.parquet").write_bytes(parquet(part))
    local = os.environ | {"HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-X", "importtime", *tool.command[1:], "--hf-dataset", "corpus"]
    done = subprocess.run(command, env=local, check=True, capture_output=True, text=True)
    assert files_of() == expected
    assert " torch\n" not in done.stderr


def test_words_for_nothing_stay_text_in_a_hugging_face_dataset_of_csv(tool, tmp_path, monkeypatch):
    pytest.importorskip("datasets")
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("USE_TORCH", "0")  # as the tool does, but only for this test
    Path("corpus").mkdir()
    Path("corpus/train.csv").write_text("id,text\n1,None\n,N/A\n3,null\n")
    tool.run("--hf-dataset corpus")
    assert tool.texts() == ["None", "N/A", "null"]


def test_awkward_characters_stay_text_and_empty_documents_are_counted(tool):
    awkward = ["<|endoftext|>", "a\0b", "a\u2028b\x85c", "\r\n", " "]
    Path("in.jsonl").write_bytes(json_lines(["", *awkward]).encode() + b'{"text": "a\\udcffb"}')
    assert "6 documents" in (summary := tool.run("--input in.jsonl"))
    assert "skipped 1 empty document, 0 bad records" in summary
    assert tool.texts() == [*awkward, "a\ufffdb"]


def test_each_key_makes_a_complete_dataset(tool):
    Path("in.jsonl").write_text('{"text": "a", "title": "b"}\n{"title": "d", "text": "c"}')
    tool.run("--input in.jsonl --json-keys text title")
    assert (tool.texts(), tool.texts("title")) == (["a", "c"], ["b", "d"])


def test_a_large_vocabulary_is_stored_as_int32(tool):
    Path("in.jsonl").write_text(json_lines(["65536 99999"]))
    tool.run("--input in.jsonl --tokenizer-type NullTokenizer --vocab-size 100000")
    assert files_of()[0] == b"".join(n.to_bytes(4, "little") for n in (65536, 99999, 100000))


def test_megatrons_other_flags_are_named_as_idle_or_refused(tool):
    Path("in.jsonl").write_text(json_lines("ab"))
    output = tool.run("--input in.jsonl --partitions 2 --dataset-impl mmap --log-interval 10")
    assert "no effect here: --partitions --dataset-impl --log-interval" in output
    assert "--split-sentences is refused" in tool.fail("--input in.jsonl --split-sentences")
