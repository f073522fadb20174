"""Tokens as other tools write them give the samples of one plain file."""

import io
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.arguments.flags.data import DataConfig
from megatron_lite.data.datasets import open_datasets
from megatron_lite.data.flat import ShardStream
from megatron_lite.data.indexed import IndexedDataset
from megatron_lite.messages import UserError
from megatron_lite.tools import inspect_dataset
from tests.data.helpers import llm_c
from tests.ranks import FROM_SEED, REFERENCE, train
from tests.tokenizer.helpers import make

TRAIN, VALID = (np.fromfile(REFERENCE / f"{name}_text_document.bin", "<u2") for name in "ab")


def numpy_file(ids):
    np.save(file := io.BytesIO(), ids.astype(np.int32))
    return file.getvalue()


FORMATS = {
    "plain": np.ndarray.tobytes,
    "32 bits": lambda ids: ids.astype("<u4").tobytes(),
    "64 bits": lambda ids: ids.astype("<i8").tobytes(),
    "llm.c": llm_c,
    "llm.c for Llama 3": lambda ids: llm_c(ids, 20240801, 7, "<u4"),
    "a fork of llm.c": lambda ids: llm_c(ids, 278895051, 1, "<u4"),
    "numpy": numpy_file,
    "lit-gpt": lambda ids: b"LITPKDS" + struct.pack("<QBQ", 1, 8, len(ids)) + ids.tobytes(),
}
HEADERLESS_BITS = {"plain": 16, "32 bits": 32, "64 bits": 64}


def samples(**flags):
    tokenizer, counts = make("NullTokenizer", vocab_size=50256), {"train": 4000, "valid": 50}
    data = open_datasets(DataConfig(**flags), tokenizer, seq_length=16, seed=1, samples=counts)
    return {name: split.read(range(len(split))).tolist() for name, split in data.splits.items()}


def write(folder, encode, parts=1):
    folder.mkdir()
    if parts == 1:
        (folder / "train.bin").write_bytes(encode(TRAIN))
        (folder / "val.bin").write_bytes(encode(VALID))
        return folder
    for number, ids in enumerate(np.array_split(TRAIN, parts), 1):
        (folder / f"web10B_train_{number}.bin").write_bytes(encode(ids))
    (folder / "web10B_val_0.bin").write_bytes(encode(VALID))
    return folder


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return samples(data_dir=write(tmp_path_factory.mktemp("shards") / "plain", FORMATS["plain"]))


@pytest.mark.parametrize("parts", [1, 11])
@pytest.mark.parametrize("kind", FORMATS)
def test_a_folder_of_any_format_gives_the_plain_files_samples(kind, parts, plain, tmp_path):
    folder = write(tmp_path / "web [1]", FORMATS[kind], parts)
    assert samples(data_dir=folder, token_bits=HEADERLESS_BITS.get(kind)) == plain


def test_globs_name_each_split_and_one_may_be_cut(plain, tmp_path):
    folder = write(tmp_path / "web", llm_c, 3)
    first, second = (f"{folder}/*_{split}_*.bin" for split in ("train", "val"))
    assert samples(train_data_path=(first,), valid_data_path=(second,)) == plain
    (tmp_path / "counting.bin").write_bytes(llm_c(np.arange(50000)))
    cut = samples(data_path=(str(tmp_path / "counting.bin"),), split="9,1")
    assert 44000 < np.max(cut["train"]) < np.min(cut["valid"]) < 46000
    with pytest.raises(UserError, match=r"several splits.*--data-dir"):
        samples(data_path=(str(folder),))


def test_any_span_of_shards_is_that_of_their_tokens_in_a_row(tmp_path):
    for number, ids in enumerate(np.split(TRAIN[:300], [0, 100, 100, 101])):
        (tmp_path / f"{number}.bin").write_bytes(llm_c(ids))
    stream = ShardStream(str(tmp_path), 384)

    @given(st.integers(0, 300), st.integers(0, 300))
    def agree(first, count):
        count = min(count, 300 - first)
        assert stream.span(first, count).tolist() == TRAIN[first : first + count].tolist()

    agree()


def test_the_width_of_bare_ids_can_be_stated(tmp_path):
    (path := tmp_path / "pairs.bin").write_bytes(np.tile(np.array([7, 0], "<u2"), 50).tobytes())
    assert [ShardStream(str(path), 10, bits).tokens for bits in (8, 16, 32)] == [200, 100, 50]


def test_nanogpts_file_of_a_tiny_vocabulary_is_not_taken_for_wider_ids(tmp_path):
    np.random.default_rng(0).integers(0, 4, 5000, "<u2").tofile(tmp_path / "train.bin")
    assert ShardStream(str(tmp_path / "train.bin"), 5).tokens == 5000


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (llm_c(TRAIN)[:-2], "truncated.*llm.c header counts 56,470"),
        (llm_c(TRAIN, 20240801, 7, "<u4")[: 1024 + TRAIN.nbytes], "truncated"),
        (numpy_file(TRAIN)[:-4], "truncated"),
        (numpy_file(TRAIN).replace(b"<i4", b"<f4"), "holds float32"),
        (b"PK\x03\x04" + TRAIN.tobytes(), "torch.save"),
    ],
    ids=range(5),
)
def test_a_shard_that_is_not_whole_is_refused(content, words, tmp_path):
    (tmp_path / "train.bin").write_bytes(content)
    with pytest.raises(UserError, match=f"train.bin .*{words}"):
        samples(data_dir=tmp_path)


def test_two_sets_in_one_folder_are_refused(tmp_path):
    folder = write(tmp_path / "web", llm_c, 2)
    (folder / "code_train_1.bin").write_bytes(llm_c(TRAIN))
    with pytest.raises(UserError, match=r"several sets.*--train-data-path"):
        samples(data_dir=folder)


def test_fairseqs_index_has_the_same_sequences(tmp_path):
    ours = IndexedDataset(REFERENCE / "a_text_document")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, 8, len(ours.lengths))
    (tmp_path / "a.idx").write_bytes(header + ours.lengths.tobytes() + ours.offsets.tobytes())
    (tmp_path / "a.bin").write_bytes(TRAIN.tobytes())
    IndexedDataset(tmp_path / "a").check_documents()
    assert samples(data_path=(str(tmp_path / "a"),)) == samples(data_path=(ours.prefix,))


def test_a_run_on_shards_resumes_and_is_inspected(tmp_path, capsys):
    folder, run = write(tmp_path / "web", llm_c, 12), tmp_path / "run"
    flags = FROM_SEED.replace("a_text_document", f"{folder}/*train*")
    flags += f" --train-iters 3 --eval-iters 1 --save-interval 2 --save {run}"
    unbroken = train(flags).succeeded().losses
    assert train(f"{flags} --load {run} --ckpt-step 2").succeeded().losses == {3: unbroken[3]}
    assert inspect_dataset.main(["--data-path", str(folder)]) == 0
    assert inspect_dataset.main(["--load", str(run), "--iteration", "2"]) == 0
    output = capsys.readouterr().out
    assert "12 shards (llm.c, uint16), 56,470 tokens" in output and "largest id is 383" in output
    assert "sample 8, from" in output


def test_padding_is_no_header_and_a_short_last_shard_has_the_others_width(tmp_path):
    (tmp_path / "padded.bin").write_bytes(np.pad(TRAIN[:20], (0, 1004)).tobytes())
    assert ShardStream(str(tmp_path / "padded.bin"), 384, 16).tokens == 1024
    for name, ids in {"a_0.bin": TRAIN, "a_1.bin": TRAIN[:10]}.items():
        (tmp_path / name).write_bytes(ids.astype("<i4").tobytes())
    assert ShardStream(f"{tmp_path}/a_*", 384, 32).tokens == len(TRAIN) + 10
    np.array([*TRAIN[:50], -100], "<i4").tofile(tmp_path / "train.bin")
    with pytest.raises(UserError, match="token id -100"):
        samples(data_dir=tmp_path, token_bits=32)


def test_a_glob_does_not_mix_the_folders_of_splits(tmp_path):
    for split in ("train", "test"):
        (tmp_path / split).mkdir()
        (tmp_path / split / "0.bin").write_bytes(llm_c(TRAIN))
    with pytest.raises(UserError, match="several splits"):
        samples(data_path=(f"{tmp_path}/*/*.bin",))
