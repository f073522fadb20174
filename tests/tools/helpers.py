"""The same texts in each file format that preprocessing reads."""

import bz2
import gzip
import io
import json
import lzma
import sys

import pytest

from tests.tools.conftest import json_lines

ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"


def zstd(content):
    return pytest.importorskip(ZSTD).compress(content)


def parquet(texts):
    arrow, file = pytest.importorskip("pyarrow"), io.BytesIO()
    table = arrow.table({"id": range(len(texts)), "text": texts})
    pytest.importorskip("pyarrow.parquet").write_table(table, file, row_group_size=150)
    return file.getvalue()


def in_two(pack, texts):
    return pack(json_lines(texts[:7]).encode()) + pack(json_lines(texts[7:]).encode())


def objects(texts):
    return [{"meta": [{"text": "no"}], "text": text} for text in texts]


FORMS = {
    "mark.jsonl": lambda t: json_lines(t).encode("utf-8-sig"),
    "powershell.jsonl": lambda t: json_lines(t).replace("\n", "\r\n").encode("utf-16"),
    "big-endian.jsonl": lambda t: ("\ufeff" + json_lines(t)).encode("utf-16-be"),
    "blank-lines.jsonl": lambda t: ("\n" + json_lines(t).replace("\n", "\n \n").rstrip()).encode(),
    "cat.jsonl": lambda t: in_two(lambda part: b"\xef\xbb\xbf" + part.rstrip(), t),
    "array.json": lambda t: json.dumps(objects(t)).encode(),
    "pretty-array.JSON": lambda t: json.dumps(objects(t), indent=4).encode(),
    "pretty.jsonl": lambda t: "\n".join(json.dumps(o, indent=2) for o in objects(t)).encode(),
    "no-suffix": lambda t: json_lines(t).encode(),
    "members.JSONL.GZ": lambda t: in_two(gzip.compress, t),
    "streams.jsonl.xz": lambda t: in_two(lzma.compress, t),
    "streams.jsonl.bz2": lambda t: in_two(bz2.compress, t),
    "frames.jsonl.zst": lambda t: in_two(zstd, t),
    "pzstd.jsonl.zst": lambda t: b"\x50\x2a\x4d\x18\x04\0\0\0size" + in_two(zstd, t),
    "unpacked-by-a-browser.jsonl.gz": lambda t: json_lines(t).encode(),
    "unpacked-by-a-browser.jsonl.zst": lambda t: json_lines(t).encode(),
    "table.Parquet": parquet,
    "table.parquet.gz": lambda t: gzip.compress(parquet(t)),
}
