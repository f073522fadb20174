"""Data in a store gives the samples that it gives on a disk, and only those are fetched."""

import shutil

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from megatron_lite.arguments.flags.data import DataConfig
from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.data.datasets import open_datasets
from megatron_lite.data.indexed import IndexedDataset, prefix_of, write_index
from megatron_lite.messages import UserError
from megatron_lite.storage import as_path, url
from megatron_lite.storage.blocks import BLOCK_BYTES, BlockCache, StreamedFile
from megatron_lite.tokenizer import build_tokenizer
from megatron_lite.tokenizer.record import read_record
from tests.storage.helpers import start_on_new_machine

VOCABULARY = 5000


def write_dataset(prefix, documents, seed=0):
    chance = np.random.default_rng(seed)
    lengths = chance.integers(0, 600, documents)
    chance.integers(0, VOCABULARY, lengths.sum(), "<u2").tofile(f"{prefix}.bin")
    with open(f"{prefix}.idx", "wb") as index:
        write_index(index, lengths, "<u2")


def train_split(**flags):
    config = TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=VOCABULARY)
    return open_datasets(
        DataConfig(**flags), build_tokenizer(config), seq_length=128, seed=1, samples={"train": 500}
    ).train


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Two indexed datasets, one of them of 24 MB, and a folder of shards."""
    folder = tmp_path_factory.mktemp("data")
    write_dataset(folder / "large", 40_000)
    write_dataset(folder / "small", 50, seed=1)
    (folder / "shards").mkdir()
    for number, split in enumerate(["train_0", "train_1", "train_2", "val_0"]):
        ids = np.random.default_rng(number).integers(0, VOCABULARY, 20_001, "<u2")
        np.save(folder / "shards" / f"{split}.npy", ids)
    return folder


@pytest.mark.parametrize(
    "flags_at",
    [
        lambda root: {"data_path": ("0.6", f"{root}/large", "0.4", f"{root}/small.bin")},
        lambda root: {"data_dir": as_path(f"{root}/shards")},
        lambda root: {"train_data_path": (f"{root}/shards/train_?.npy",)},
    ],
    ids=["blend", "folder", "glob"],
)
def test_the_samples_are_those_from_a_disk(bucket, data, flags_at):
    bucket.page = 2
    local = train_split(**flags_at(data))
    streamed = train_split(**flags_at(bucket.upload(data, "data")))
    positions = range(460, 500)
    assert np.array_equal(streamed.read(positions), local.read(positions))
    assert np.array_equal(streamed.marks(positions), local.marks(positions))
    # So a run can resume on either.
    fingerprints = [[share.fingerprint for share in x.plan.sources] for x in (local, streamed)]
    assert fingerprints[0] == fingerprints[1]


def test_a_bare_bucket_is_a_folder_and_no_other_bucket_is_asked(bucket, data, monkeypatch):
    asked = set()
    store_at = url.store_at

    def noting(root, login):
        asked.add(root)
        return store_at(root, login)

    monkeypatch.setattr(url, "store_at", noting)

    bucket.upload(data / "shards/train_0.npy", "train_0.npy")
    assert train_split(data_path=(bucket.url,)).plan.sources[0].name == bucket.url

    for name in ("small.bin", "small.idx"):
        bucket.upload(data / name, name)
    with pytest.raises(UserError, match=f"give the prefix .* such as {bucket.url}/small"):
        train_split(data_path=(bucket.url,))
    assert read_record(bucket.url) is None
    assert prefix_of("s3://tokens.bin") == "s3://tokens.bin"
    assert asked == {bucket.url}


def test_a_start_fetches_little_and_a_second_one_next_to_nothing(bucket, data):
    prefix = f"{bucket.upload(data, 'data')}/large"
    train_split(data_path=(prefix,)).read(range(4))
    assert bucket.fetched("large.bin") < (data / "large.bin").stat().st_size / 10
    bucket.requests.clear()
    train_split(data_path=(prefix,)).read(range(4))
    assert bucket.fetched() == 0


def test_a_run_fetches_its_batches_before_it_needs_them(bucket, data, tmp_path):
    prefix = f"{bucket.upload(data, 'data')}/large"
    flags = f"--tokenizer-type NullTokenizer --vocab-size {VOCABULARY} --seq-length 128 --lr 0.1"
    flags += " --num-layers 1 --hidden-size 8 --num-attention-heads 2 --micro-batch-size 2"
    flags += f" --train-iters 250 --exit-interval 1 --eval-iters 0 --no-save --data-path {prefix}"
    start_on_new_machine(bucket, tmp_path, f"{flags} --seed 1 --data-cache-path {tmp_path}").wait()
    samples = train_split(data_path=(prefix,), data_cache_path=tmp_path)
    bucket.requests.clear()
    samples.read(range(4))  # the batch that it trained on, and the next
    assert bucket.fetched() == 0


def test_a_dataset_that_is_replaced_is_never_mixed_with_the_old_one(bucket, data):
    prefix = f"{bucket.upload(data, 'data')}/large"
    samples = train_split(data_path=(prefix,))
    before = samples.read([0])
    bucket.write("data/large.bin", bytes((data / "large.bin").stat().st_size))
    with pytest.raises(UserError, match=r"large\.bin was changed while"):
        samples.read(range(1, 20))
    assert before.any()
    assert not train_split(data_path=(prefix,)).read([0]).any()  # and the cache is not trusted


def test_an_index_whose_sequences_lie_elsewhere_is_refused(bucket, data):
    index = bytearray((data / "small.idx").read_bytes())
    index[34 + 4 * 50 + 8 * 49] ^= 2  # the last offset
    bucket.upload(data / "small.bin", "small.bin")
    bucket.write("small.idx", bytes(index))
    with pytest.raises(UserError, match="damaged at sequence 49"):
        IndexedDataset(f"{bucket.url}/small")


def test_machines_share_a_sample_order_through_a_store(bucket, data, tmp_path):
    flags = {"data_path": (f"{data}/small",), "data_cache_path": as_path(f"{bucket.url}/orders")}
    first = train_split(**flags).read(range(8))
    [key] = bucket.keys("orders/")
    shutil.rmtree(tmp_path / "machine" / "cache")
    assert np.array_equal(train_split(**flags).read(range(8)), first)
    assert bucket.fetched(".index") == len(bucket.read(key))


def test_a_store_that_refuses_the_sample_order_does_not_stop_the_run(bucket, data):
    bucket.fault = lambda request: "deny" if request.method == "PUT" else None
    flags = {"data_path": (f"{data}/small",)}
    samples = train_split(**flags, data_cache_path=as_path(f"{bucket.url}/orders"))
    assert np.array_equal(samples.read(range(8)), train_split(**flags).read(range(8)))


_SIZE = 5 * BLOCK_BYTES + 7


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    reads=st.lists(st.tuples(st.integers(0, 1), st.integers(0, _SIZE), st.integers(0, _SIZE))),
    damaged=st.integers(0, 3 * BLOCK_BYTES),
)
def test_a_small_or_damaged_cache_keeps_its_size_and_gives_the_right_bytes(
    tmp_path, reads, damaged
):
    cache = BlockCache(tmp_path, gigabytes=3.5 * BLOCK_BYTES / 1e9)
    contents = [np.random.default_rng(seed).bytes(_SIZE) for seed in (0, 1)]
    files = []
    for number, content in enumerate(contents):
        url = as_path(f"memory://{tmp_path.name}/{number}")
        url.write_bytes(content)
        files.append(StreamedFile(url, cache))
    files[0].read(0, _SIZE)
    with open(tmp_path / "data-blocks", "r+b") as file:
        file.seek(damaged)
        file.write(b"damage")
    for number, *ends in reads:
        start, end = sorted(ends)
        assert files[number].read(start, end - start) == contents[number][start:end]
    assert (tmp_path / "data-blocks").stat().st_size <= 3.5 * BLOCK_BYTES
