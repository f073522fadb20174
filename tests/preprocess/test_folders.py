"""A folder gives its corpus, and not the files that stray into it."""

from pathlib import Path

import pytest

from tests.preprocess.conftest import json_lines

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
