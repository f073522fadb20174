"""Stopping and resuming a job, sharing it among tasks, and merging their parts."""

import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from megatron_lite.data.indexed import IndexedDataset, write_index
from megatron_lite.tokenizer.record import read_record
from megatron_lite.tools.merge_datasets import main as merge
from tests.tools.conftest import ROOT, files_of, json_lines


@pytest.fixture(autouse=True)
def by_default(tool):
    """Going on with a job must need no --overwrite."""
    tool.flags.remove("--overwrite")
    tool.command.remove("--overwrite")


@pytest.fixture
def corpus(tool, texts):
    Path("corpus").mkdir()
    for number in range(4):
        Path(f"corpus/{number}.jsonl").write_bytes(json_lines(texts[100 * number :][:100]).encode())


@pytest.fixture
def stopped(tool, corpus):
    """A job that finished three files and stopped at the fourth, which was then mended."""
    last = Path("corpus/3.jsonl")
    whole = last.read_bytes()
    last.write_bytes(whole + b"{")
    assert "3.jsonl, line 101" in tool.fail("--input corpus")
    last.write_bytes(whole)


@pytest.fixture
def parts(tool, corpus):
    for index in range(3):
        tool.run(f"--input corpus --output-prefix parts/p --task-count 3 --task-index {index}")


def test_a_killed_job_leaves_no_worker_and_resumes_after_its_finished_files(tool, corpus, texts):
    tool.run("--input corpus/0.jsonl")
    earlier = files_of()
    command = [*tool.command, "--input", "corpus", "-", "--workers", "2"]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    try:
        deadline = time.monotonic() + 60
        while not Path("out.unfinished/journal").exists() and time.monotonic() < deadline:
            process.stdin.write(json_lines(texts).encode())
        assert "another job is writing out" in tool.fail("--input corpus")
    finally:
        process.kill()
    process.communicate(timeout=30)  # the pipe stays open for as long as any worker lives
    assert files_of() == earlier
    assert "resuming: 4 of 4 files" in tool.run("--input corpus")
    assert tool.texts() == texts
    assert not Path("out.unfinished").exists()


def test_a_mended_file_is_all_that_is_read_again(tool, stopped, expected):
    output = tool.run("--input corpus")
    assert "resuming: 3 of 4 files" in output
    assert "400 documents, 18,309 tokens" in output
    assert files_of() == expected


def test_a_file_that_changed_is_read_again(tool, stopped, texts):
    Path("corpus/1.jsonl").write_text(json_lines(["new"]))
    assert "resuming: 1 of 4 files" in tool.run("--input corpus")
    assert tool.texts() == [*texts[:100], "new", *texts[200:]]


def test_other_settings_start_afresh(tool, stopped):
    tool.flags.remove("--append-eod")
    assert "resuming" not in tool.run("--input corpus")
    assert 383 not in np.frombuffer(files_of()[0], np.uint16)


@pytest.mark.parametrize("line", ['["digest", "source", [[1, 2, 0, 0]]]', "{}", "no JSON"])
def test_a_journal_of_another_form_starts_the_job_afresh(tool, stopped, expected, line):
    Path("out.unfinished/journal").write_text(f"{line}\n")
    assert "resuming" not in tool.run("--input corpus")
    assert files_of() == expected


@pytest.mark.parametrize("name", ["journal", "0.bin", "0.len"])
def test_work_that_was_cut_short_on_the_disk_is_done_again(tool, stopped, expected, name):
    path = Path("out.unfinished", name)
    os.truncate(path, path.stat().st_size - 1)
    assert "resuming: 2 of 4 files" in tool.run("--input corpus")
    assert files_of() == expected


def test_a_full_disk_leaves_the_earlier_dataset(tool, corpus, expected):
    tool.run("--input corpus/0.jsonl")
    earlier = files_of()
    done = subprocess.run(
        [*tool.command, "--input", "corpus"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert done.stderr.startswith("error: cannot write out: File too large")
    assert files_of() == earlier
    tool.run("--input corpus")
    assert files_of() == expected


def test_the_slurm_examples_parts_merge_into_the_reference_bytes(tool, corpus, expected, tmp_path):
    script = Path("megatron-lite-preprocess")
    script.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{tool.command[1]}" "$@"\n')
    script.chmod(0o755)
    array = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_ARRAY_TASK_COUNT": "2"}
    command = [ROOT / "examples/slurm/preprocess_array.sh", "parts/p", "--input", "corpus"]
    for task in "10":
        environment = os.environ | array | {"SLURM_ARRAY_TASK_ID": task}
        subprocess.run([*command, *tool.flags[:5]], env=environment, check=True)
    merging = [ROOT / "tools/merge_datasets.py", "--input", "parts", "--output-prefix", "all"]
    subprocess.run([sys.executable, *merging], check=True)
    assert files_of("all") == expected
    assert read_record("all").fingerprint == tool.tokenizer.fingerprint


def test_merging_keeps_documents_of_several_sequences(tool):
    np.arange(6, dtype="<u2").tofile("a.bin")
    with open("a.idx", "wb") as index:
        write_index(index, [1, 2, 3], "<u2", documents=[0, 2, 3])
    for suffix in (".bin", ".idx"):
        os.link(f"a{suffix}", f"b{suffix}")
    assert merge(["--input", "a", "b.idx", "--output-prefix", "all"]) == 0
    assert IndexedDataset("all").documents.tolist() == [0, 2, 3, 5, 6]
    assert IndexedDataset("all").read(4).tolist() == [1, 2]


@pytest.mark.parametrize("again", [None, "parts", "./parts/p-00001-of-00003_text_document"])
def test_merging_takes_each_part_of_a_shells_glob_once(parts, expected, capsys, again):
    files = sorted(map(str, Path("parts").glob("*")))
    assert merge(["--input", *files, *[again] * bool(again), "--output-prefix", "all"]) == 0
    assert files_of("all") == expected
    assert ("is named twice" in "".join(capsys.readouterr())) == bool(again)


def merge_fails(capsys, output="all"):
    assert merge(["--input", "parts", "--output-prefix", output]) == 1
    assert not files_of("all")
    return capsys.readouterr().err


def test_merging_names_a_missing_part(parts, capsys):
    for path in Path("parts").glob("p-00001-*"):
        path.unlink()
    assert "lacks the parts 1 of 3" in merge_fails(capsys)


def test_merging_refuses_the_parts_of_two_arrays(tool, parts, capsys):
    tool.run("--input corpus --output-prefix parts/p --task-count 1 --task-index 0")
    assert "arrays of different sizes" in merge_fails(capsys)


def test_merging_refuses_two_tokenizers(tool, parts, capsys):
    Path("ids.jsonl").write_text(json_lines(["1 2"]))
    tool.run(
        "--input ids.jsonl --output-prefix parts/q --tokenizer-type NullTokenizer --vocab-size 9"
    )
    assert "parts/q_text_document has NullTokenizer" in merge_fails(capsys)


def test_merging_refuses_a_part_whose_document_boundaries_are_damaged(parts, capsys):
    index = Path("parts/p-00001-of-00003_text_document.idx")
    index.write_bytes(index.read_bytes()[:-8] + bytes(8))
    assert f"{index} is damaged in its document boundaries" in merge_fails(capsys)


def test_merging_never_overwrites_a_part(parts, capsys):
    assert "would overwrite" in merge_fails(capsys, "parts/p-00000-of-00003_text_document")
