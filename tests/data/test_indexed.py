import io
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.data import indexed, mapping
from megatron_lite.data.indexed import IndexedDataset, token_dtype, write_index
from megatron_lite.messages import UserError
from tests.data.helpers import load, rows, write_dataset


def test_the_index_written_is_megatrons_to_the_byte(reference, monkeypatch):
    monkeypatch.setattr(indexed, "_CHUNK", 7)
    dataset, file = IndexedDataset(reference / "a_text_document"), io.BytesIO()
    write_index(file, dataset.lengths, token_dtype(384))
    assert file.getvalue() == (reference / "a_text_document.idx").read_bytes()


def test_writing_an_index_takes_less_memory_than_its_lengths_do(tmp_path):
    lengths = np.ones(500_000, "<i4")
    tracemalloc.start()
    try:
        with open(tmp_path / "a.idx", "wb") as file:
            write_index(file, lengths, np.uint16)
        assert tracemalloc.get_traced_memory()[1] < lengths.nbytes
    finally:
        tracemalloc.stop()


def test_tokens_widen_at_a_vocabulary_of_65500():
    assert (token_dtype(65_499), token_dtype(65_500)) == (np.uint16, np.int32)


@given(
    documents=st.lists(st.lists(st.integers(0, 127), max_size=9), max_size=9),
    dtype=st.sampled_from(["u1", "i1", "i2", "i4", "i8", "f8", "f4", "u2"]),
)
def test_what_is_written_is_read_back(tmp_path_factory, documents, dtype):
    prefix = write_dataset(tmp_path_factory.mktemp("round") / "x", documents, dtype)
    dataset = IndexedDataset(prefix)
    dataset.check_documents()
    assert dataset.dtype == dtype
    assert dataset.documents.tolist() == list(range(len(documents) + 1))
    assert [dataset.read(n).tolist() for n in range(len(documents))] == documents


def test_a_repeated_document_boundary_changes_no_sample(a):
    expected, lengths = rows(load(a).train), IndexedDataset(a).lengths.copy()
    with open(f"{a}.idx", "wb") as file:
        write_index(file, lengths, np.uint16, [0, 0, 40, 40, 100])
    assert IndexedDataset(a).documents.tolist() == [0, 0, 40, 40, 100]
    assert rows(load(a).train) == expected


def test_tokens_past_4_gib_are_found(tmp_path):
    with (tmp_path / "big.idx").open("wb") as file:
        write_index(file, [2**30, 2**30, 2**30, 3], np.uint16)
    with (tmp_path / "big.bin").open("wb") as file:
        file.seek(6 * 2**30)
        file.write(np.array([7, 8, 9], np.uint16).tobytes())
    assert IndexedDataset(tmp_path / "big").read(3, 1, 2).tolist() == [8, 9]


@pytest.mark.parametrize("suffix", [".bin", ".idx"])
def test_a_dataset_may_be_named_by_either_file(a, suffix):
    assert rows(load(a + suffix).train) == rows(load(a).train)


@pytest.mark.parametrize(
    ("suffix", "spoil", "message"),
    [
        (".bin", lambda data: data[:-2], r"a\.bin is truncated: it has 1,998 bytes"),
        (".bin", lambda data: b"", r"a\.bin is truncated"),
        (".bin", lambda data: data + data, r"a\.bin does not belong to its index"),
        (".bin", lambda data: b"version https://git-lfs.github.com/", r"a\.bin is a Git LFS"),
        (".idx", lambda data: b"", r"a\.idx is truncated"),
        (".idx", lambda data: data[:20], r"a\.idx is truncated"),
        (".idx", lambda data: data[:-8], r"a\.idx is truncated"),
        (".idx", lambda data: b"TNTIDX\0\0" + data[8:], r"a\.idx is in Megatron's old"),
        (".idx", lambda data: b'{"text": 1}' * 9, r"a\.idx is not a Megatron index"),
        (".idx", lambda data: b"version https://git-lfs.github.com/", r"a\.idx is a Git LFS"),
        (".idx", lambda data: data[:9] + b"\2" + data[10:], r"a\.idx has version 2"),
        (".idx", lambda data: data[:17] + b"\x09" + data[18:], "token type 9"),
        (".idx", lambda data: data[:34] + b"\x09" + data[35:], r"a\.idx is damaged at sequence 1"),
    ],
)
def test_a_spoiled_file_is_refused_at_start_by_name(a, suffix, spoil, message):
    path = Path(a + suffix)
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(UserError, match=message):
        load(a)


@pytest.mark.parametrize("given", ["web", ".", "web.jsonl"])
def test_a_wrong_prefix_is_answered_with_a_right_one(tmp_path, given):
    write_dataset(tmp_path / "web_text_document", [[1]])
    with pytest.raises(UserError, match=r"does not exist.*such as .*web_text_document$"):
        load(tmp_path / given)


def test_plain_reads_serve_a_filesystem_that_refuses_mmap(a, tmp_path, monkeypatch):
    expected = rows(load(a).train)

    monkeypatch.setattr(mapping._libc, "mmap", lambda *_: 2**64 - 1)
    assert rows(load(a, data_cache_path=tmp_path).train) == expected


def test_a_map_outlives_its_dataset_and_cannot_be_written(a):
    tokens = IndexedDataset(a).file.map().view("<u2")[7:20]
    assert tokens.tolist() == list(range(7, 20))
    with pytest.raises(ValueError, match="read-only"):
        tokens[0] = 1
