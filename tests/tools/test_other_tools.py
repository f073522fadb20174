"""Corpora as other tools write them give the documents of a clean file."""

import csv
import gzip
import io
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.data.corpus.file_source import FileSource
from megatron_lite.data.corpus.flags import CorpusConfig
from megatron_lite.data.indexed import IndexedDataset
from tests.tools.conftest import json_lines

TEXTS = ["the king", 'a "quoted", odd; text\twith\n\nlines', "café 東京", " 3.5 "]
END = "<|endoftext|>"


def table(rows, **dialect):
    csv.writer(file := io.StringIO(), **dialect).writerows(rows)
    return file.getvalue()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "dialect", [{}, {"delimiter": ";"}, {"delimiter": "\t"}, {"quoting": csv.QUOTE_ALL}]
)
def test_a_spreadsheets_export(dialect, encoding, tool):
    rows = [[n, text, "long, " * 40_000 * (n == 1)] for n, text in enumerate(TEXTS)]
    content = table([["id", "body ", "note"], *rows, [], ["", "", ""]], **dialect)
    Path("corpus.CSV").write_bytes(content.encode(encoding))
    tool.run("--input corpus.CSV --json-keys body")
    assert tool.texts("body") == TEXTS


def test_one_column_needs_no_quotes_and_a_folder_gives_its_tables(tool):
    Path("corpus").mkdir()
    Path("corpus/a.csv.gz").write_bytes(gzip.compress(b"sep=;\r\ntext\r\none, two\r\n"))
    tool.run("--input corpus")
    assert tool.texts() == ["one, two"]
    Path("corpus/b.jsonl").write_text(json_lines(["three"] * 9))
    assert "1 left out" in tool.run("--input corpus")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"id,body\n1,a\n", "no column 'text' (keys found: 'id', 'body'"),
        (b"text,text\na,b\n", "2 columns 'text'"),
        (b'id,text\n1,"a\nb"\n2,c,d\n', "line 4: the row has 3 cells"),
        (b'id,text\n1,a\n2,"b\n3,c\n', "line 3: the row is not CSV"),
        (b"id,text,note\n1,Hello, world,\n", "line 2: the row has 4 cells"),
        (b"id,text,\n1,Hello, world\n", "line 2: the row has 3 cells"),
        (b"text,id\none\ntwo,1\n", "line 2: the row has 1 cells"),
        (b'id\ttext\n1\t"a\n2\tb"\n', "or 2 rows in which quotes are text"),
        (b"id,text\n1,caf\xe9\n", "line 2: the bytes are not utf-8"),
    ],
)
def test_a_bad_table_is_named_with_its_line(content, words, tool):
    Path("corpus.csv").write_bytes(content)
    assert words in tool.fail("--input corpus.csv")


def test_a_folder_that_datasets_saved(tool):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"text": TEXTS, "meta": [{"text": t * 2} for t in TEXTS]})
    rows.save_to_disk("corpus", num_shards=3)
    datasets.load_from_disk("corpus").map(lambda row: {"text": "in the cache"})
    tool.run("--input corpus --json-keys text meta.text")
    assert (tool.texts(), tool.texts("meta.text")) == (TEXTS, [text * 2 for text in TEXTS])
    shard = min(Path("corpus").glob("data-*"))
    shard.write_bytes(shard.read_bytes()[:-8])
    assert f"{shard} is truncated" in tool.fail("--input corpus")
    datasets.DatasetDict(train=rows, test=rows).save_to_disk("both")
    assert "give both/test or both/train" in tool.fail("--input both")


def test_dots_lead_into_a_record(tool):
    records = [{"text": "title", "meta": {"text": t}, "turns": [{"a.b": t}]} for t in TEXTS]
    Path("corpus.json").write_text(json.dumps(records))
    tool.run("--input corpus.json --json-keys meta.text turns.0.a.b")
    assert tool.texts("meta.text") == tool.texts("turns.0.a.b") == TEXTS
    assert "'text', 'meta.text'" in tool.fail("--input corpus.json --json-keys meta.txt")


@pytest.mark.parametrize("between", [END, f"\n{END}\n", f"{END}\r\n"])
def test_text_with_a_separator(between, tool):
    Path("corpus.txt").write_bytes((between.join(TEXTS) + between).encode("utf-8-sig"))
    tool.run(f"--input corpus.txt --document-separator {END}")
    assert tool.texts() == TEXTS
    Path("corpus.jsonl").write_text(json_lines(TEXTS))
    assert "records of its own" in tool.fail(f"--input corpus.jsonl --document-separator {END}")


def test_a_separator_is_found_across_the_blocks_that_are_read(tmp_path):
    path = tmp_path / "corpus.txt"

    @given(
        st.integers(2**16 - 8, 2**16 + 2), st.lists(st.text("ab=", min_size=1).map("x{}x".format))
    )
    def agree(length, texts):
        texts = ["a" * length, *texts]
        path.write_text("\n=-=\n".join(texts))
        corpus = CorpusConfig(input=(str(path),), document_separator=r"\n=-=\n")
        expected = [(2 * n + 1, {"text": text}) for n, text in enumerate(texts)]
        assert list(FileSource(str(path), corpus).records()) == expected

    agree()


def test_spelled_special_tokens_are_counted_or_become_their_ids(tool):
    Path("corpus.jsonl").write_text(json_lines([f"a{END} b{END}", "c"]))
    assert "(2 seen); see --special-tokens-in-text" in tool.run("--input corpus.jsonl")
    assert tool.texts()[0] == f"a{END} b{END}"
    assert list(IndexedDataset("out_text_document").read(0)).count(383) == 1
    assert "seen" not in tool.run("--input corpus.jsonl --special-tokens-in-text")
    ids = [*tool.tokenizer.encode("a"), 383, *tool.tokenizer.encode(" b"), 383, 383]
    assert IndexedDataset("out_text_document").read(0).tolist() == ids


@pytest.mark.parametrize(
    ("content", "flag", "texts"),
    [
        ('id, text\n1, "a, b"\n  \n', "", ["a, b"]),
        ('id,text,"a\nnote"\n1,a,\n\ufeffid,text,"a\nnote"\n2,b,\n', "", ["a", "b"]),
        ('id\ttext\n1\t"Hello," he said\n', "--input-format tsv", ['"Hello," he said']),
        ("a\r\n\r\nb\f\r\n", r"--input-format text --document-separator \r\n\r\n", ["a", "b\f"]),
    ],
)
def test_files_as_people_type_and_join_them(content, flag, texts, tool):
    Path("corpus.csv").write_bytes(content.encode())
    tool.run(f"--input corpus.csv {flag}")
    assert tool.texts() == texts
