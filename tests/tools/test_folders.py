"""A folder gives its corpus, and not the files that stray into it."""

from pathlib import Path

import pytest

from tests.tools.conftest import json_lines

PAGES = [f"# Page {number}\n" for number in range(20)]


def write(files):
    for name, content in files.items():
        path = Path("corpus", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)


def pages(suffix):
    return {f"{number:02}{suffix}": page for number, page in enumerate(PAGES)}


@pytest.mark.parametrize("suffix", [".md", ".MARKDOWN"])
def test_a_folder_of_markdown_is_read_beside_its_strays(tool, suffix):
    write(pages(suffix) | {"notes.txt": "notes", "package.json": "{}", "README.md": "about"})
    assert "2 left out" in tool.run("--input corpus")
    assert tool.texts() == [*PAGES, "notes"]


def test_markdown_is_read_beside_a_larger_file_of_records(tool):
    write(pages(".md") | {"more.json": json_lines(["more" * 1000])})
    tool.run("--input corpus")
    assert tool.texts() == [*PAGES, "more" * 1000]


def test_notes_beside_a_corpus_of_records_are_left_out(tool):
    write({"corpus.jsonl": json_lines(PAGES), "CHANGES.md": "changes", "TODO.md": "to do"})
    assert "2 left out" in tool.run("--input corpus")
    assert tool.texts() == PAGES


@pytest.mark.parametrize(
    "files",
    [pages(".rst"), pages(".csv"), {"book.html": "".join(PAGES) * 10}],
    ids=["many", "tables", "large"],
)
def test_a_folder_that_would_be_mostly_left_out_is_refused(tool, files):
    write(files | {"requirements.txt": "numpy\n" * 100, "robots.txt": "none"})
    assert "--input corpus would be mostly left out: 2 of" in tool.fail("--input corpus")
    tool.run("--input corpus --input-format text")
    assert len(tool.texts()) == len(files) + 2


@pytest.mark.parametrize(
    "names",
    [
        "train.jsonl validation.jsonl test.jsonl",
        "wiki.train.txt wiki.valid.txt",
        "train-00000-of-00001.jsonl test-00000-of-00001.jsonl",
        "train/a.txt dev/b.txt",
        "00.jsonl 01.jsonl val.jsonl",
    ],
)
@pytest.mark.parametrize("given", ["corpus", "corpus/*"])
def test_files_of_several_splits_make_one_dataset_only_on_request(tool, names, given):
    write({name: "text" if name.endswith(".txt") else json_lines("a") for name in names.split()})
    assert "held-out text would be trained on" in tool.fail(f"--input {given}")
    tool.run(f"--input {given} --mix-splits")
    assert len(tool.texts()) == len(names.split())


def test_one_split_alone_and_documents_that_only_mention_one_are_read(tool):
    write({"test.txt": "a", "the-train.txt": "b", "turing-test.txt": "c", "contest.txt": "d"})
    tool.run("--input corpus")
    assert tool.texts() == ["d", "a", "b", "c"]
    write({"held/test.jsonl": json_lines("e"), "held/validation.jsonl": json_lines("f")})
    tool.run("--input corpus/held")
    assert tool.texts() == ["e", "f"]
