"""`tool.fail` also checks the status, and that the files under the final name are as they were."""

import bz2
import gzip
import io
import lzma
import sys
import tarfile
from pathlib import Path

import pytest

from megatron_lite.data.corpus import batches
from tests.tools.conftest import files_of, json_lines
from tests.tools.helpers import FORMS, parquet, zstd

BAD_RECORDS = {
    b'{"text": "cut': "not valid JSON",
    b'{"text": "a", "meta":': "JSON|truncated",
    b"{'text': 'a'}": "not valid JSON",
    b"[warning] a line from a log": "is not JSON",
    b'{"content": "a", "id": 1}': "keys found: 'content', 'id'",
    b'{"text": null}': "'text' is null",
    b'{"text": ' + b"7" * 5000 + b"}": "'text' is a number",
    b'{"text": ["a"]}': "'text' is a list",
    b'"a"': "not an object",
    b'{"text": "caf\xe9"}': "--encoding",
    b'{"text": "a", "deep": ' + b"[" * 100 + b"]" * 100 + b"}": "more than 100 deep",
    b'{"a":' * 200_000: "more than 100 deep",
}


@pytest.mark.parametrize("record", BAD_RECORDS, ids=BAD_RECORDS.values())
def test_a_bad_record_is_named_by_file_and_line_or_skipped_and_counted(tool, record):
    Path("in.jsonl").write_bytes(b'{"text": "a"}\n\n' + record + b'\n{"text": "b"}\n')
    message = tool.fail("--input in.jsonl")
    assert message.startswith("error: in.jsonl, line 3: ")
    assert any(reason in message for reason in BAD_RECORDS[record].split("|"))
    assert list(Path().iterdir()) == [Path("in.jsonl")]
    assert "1 bad record\n" in tool.run("--input in.jsonl --skip-bad-lines")
    assert tool.texts() == ["a", "b"]


def test_the_first_fault_is_the_one_named_with_several_workers(tool, monkeypatch):
    monkeypatch.setattr(batches, "BATCH_CHARACTERS", 100)
    Path("in.jsonl").write_text(json_lines(["1"] * 30 + ["x"]) + "{\n")
    message = tool.fail(
        "--input in.jsonl --workers 2 --tokenizer-type NullTokenizer --vocab-size 5"
    )
    assert "in.jsonl, line 31: NullTokenizer" in message


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.json", b'[\n {\n  "text": "a"\n },\n {\n  "text": b\n }\n]', "in.json, line 5:"),
        ("in.json", b'[{"text": "a"},\n{"text": "b"},', "array is never closed"),
        ("in.txt", b"a\nb\ncaf\xe9\n", "in.txt, line 3: the bytes are not utf-8"),
        ("in.jsonl", '{"text": "a"}'.encode("utf-16")[:-1], "in.jsonl, line 1: the bytes"),
        ("in.jsonl.txt", b'{"text": "a"}', "give --input-format json or"),
        ("in.dat", b"id,text\n1,a\n", "--input-format text"),
        ("in.jsonl", b"", "no document"),
        ("in.jsonl.gz", b"", "in.jsonl.gz is truncated"),
        ("in.parquet", b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
    ],
)
def test_a_file_that_cannot_be_read_is_explained(tool, name, content, message):
    Path(name).write_bytes(content)
    assert message in tool.fail(f"--input {name}")


def test_the_encoding_flag_reads_windows_text(tool):
    Path("in.jsonl").write_bytes(json_lines(["café", "5 €"]).encode("cp1252"))
    tool.run("--input in.jsonl --encoding windows-1252")
    assert tool.texts() == ["café", "5 €"]
    assert "--encoding ansi-x is unknown" in tool.fail("--input in.jsonl --encoding ansi-x")
    assert "--encoding idna is unknown" in tool.fail("--input in.jsonl --encoding idna")


def test_the_encoding_flag_yields_to_a_byte_order_mark_but_not_to_a_guess(tool):
    text = "\N{IDEOGRAPHIC SPACE}東京"  # its first byte is 0, as if it were big-endian
    Path("a.txt").write_bytes(text.encode("utf-16-le"))
    Path("b.txt").write_bytes(text.encode("utf-8-sig"))
    tool.run("--input a.txt b.txt --encoding utf-16-le")
    assert tool.texts() == [text, text]


def test_an_encoding_that_needs_a_byte_order_mark_says_so(tool):
    Path("in.jsonl").write_text(json_lines("ab"))
    assert "in.jsonl has no byte-order mark" in tool.fail("--input in.jsonl --encoding UTF16")


@pytest.mark.parametrize(
    "name",
    [
        "members.JSONL.GZ",
        "streams.jsonl.xz",
        "streams.jsonl.bz2",
        "frames.jsonl.zst",
        "table.Parquet",
    ],
)
def test_a_truncated_file_is_named_even_when_bad_lines_are_skipped(tool, texts, name):
    Path(name).write_bytes(FORMS[name](texts)[:-3])
    assert f"{name} is truncated" in tool.fail(f"--input {name} --skip-bad-lines")


@pytest.mark.parametrize("compress", [bz2.compress, lzma.compress, gzip.compress, zstd])
def test_a_damaged_later_stream_is_not_taken_for_the_end(tool, compress):
    stream = compress(json_lines("ab").encode())
    Path("in.jsonl.bz2").write_bytes(stream + b"?" + stream[1:])
    assert "in.jsonl.bz2 is damaged" in tool.fail("--input in.jsonl.bz2")


def test_a_tar_archive_is_not_read_as_text(tool):
    with tarfile.open("in.tar.gz", "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"), io.BytesIO())
    assert "unpack it" in tool.fail("--input in.tar.gz --input-format text")


def test_parquet_faults_give_the_row_or_the_columns(tool):
    Path("in.parquet").write_bytes(parquet(["a", None]))
    assert "in.parquet, row 2: 'text' is null" in tool.fail("--input in.parquet")
    assert "keys found: 'id', 'text'" in tool.fail("--input in.parquet --json-keys body")


class Endless(io.RawIOBase):
    def __init__(self, start):
        self.start, self.given, self.buffer = start, 0, self

    def readable(self):
        return True

    def readinto(self, buffer):
        self.given += len(buffer)
        buffer[:] = self.start.ljust(len(buffer), b"a")
        self.start = b""
        return len(buffer)


@pytest.mark.parametrize("flags", ["json", "csv", "text", "text --text-document line"])
def test_an_endless_record_is_refused_just_past_the_limit(tool, monkeypatch, flags):
    monkeypatch.setattr(sys, "stdin", Endless(b'{"text": "'))
    message = tool.fail(f"--input - --max-record-mb 2 --input-format {flags}")
    assert "standard input, line 1: the record is longer than 2,000,000" in message
    assert sys.stdin.given < 3 * 10**6


def test_a_record_of_many_chunks_is_one_document(tool):
    Path("in.jsonl.gz").write_bytes(gzip.compress(json_lines(["a", "so é " * 300_000]).encode()))
    tool.run("--input in.jsonl.gz")
    assert tool.texts() == ["a", "so é " * 300_000]


def test_an_output_never_overwrites_an_input(tool):
    Path("out_text_document.bin").write_text(json_lines("a"))
    Path("link.jsonl").symlink_to("out_text_document.bin")
    for given in ("out_text_document.bin", "link.jsonl"):
        assert f"would overwrite the input {given}" in tool.fail(f"--input {given}")


def test_a_job_run_twice_in_its_input_folder_does_not_read_its_own_output(tool, texts, expected):
    Path("in.jsonl").write_bytes(json_lines(texts).encode())
    for _ in range(2):
        tool.run("--input . --input-format json")
    assert files_of() == expected


def test_wrong_paths_are_named(tool):
    Path("in.jsonl").write_text(json_lines("a"))
    Path("empty").mkdir()
    assert "--input *.gz matches no file" in tool.fail("--input in.jsonl *.gz")
    assert "--input empty holds no" in tool.fail("--input empty")
    assert "cannot write in.jsonl/out" in tool.fail("--input in.jsonl --output-prefix in.jsonl/out")
