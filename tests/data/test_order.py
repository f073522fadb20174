import hashlib
import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.data import blend, order
from megatron_lite.data.blend import build_blend
from megatron_lite.data.order import build_order, count_epochs
from tests.data.helpers import counting, load, plain_blend, plain_order, rows, write_dataset

lengths = st.lists(st.integers(0, 30), min_size=1, max_size=12).filter(any)


def our_order(documents, planned, needed, seq_length, seed):
    sizes = np.array([len(document) for document in documents], np.int32)
    built = build_order(sizes, count_epochs(int(sizes.sum()), seq_length, planned, needed), seed)
    return [
        [int(t) for n, at, count in built.pieces(j, seq_length) for t in documents[n][at:][:count]]
        for j in range(len(built.samples))
    ]


@pytest.mark.parametrize("setting", range(5))
def test_every_sample_is_the_one_that_megatron_gave(reference, tmp_path, setting):
    case = json.loads((reference / "sample_order.json").read_text())[setting]
    words = [word if word[0].isdigit() else reference / word for word in case["data_path"]]
    asked = {name: case[name]["samples"] for name in ("train", "valid", "test")}
    flags = {name: case[name] for name in ("split", "seq_length", "seed")}
    datasets = load(*words, **asked, **flags, data_cache_path=tmp_path)
    for name, count in asked.items():
        samples = datasets.splits[name].read(range(count))
        assert samples.dtype == np.int64
        assert samples[0].tolist() == case[name]["first"]
        assert hashlib.sha256(samples.tobytes()).hexdigest() == case[name]["sha256"]


@given(lengths, st.integers(1, 60), st.integers(1, 20), st.integers(0, 2**32 - 1))
def test_any_documents_are_ordered_as_the_plain_rule_says(lengths, asked, seq_length, seed):
    documents = counting(lengths)
    expected = plain_order(documents, asked, seq_length, seed)
    assert our_order(documents, asked, asked, seq_length, seed) == expected


def test_document_starts_carry_over_chunks_and_past_32_bits(monkeypatch):
    monkeypatch.setattr(order, "_CHUNK", 3)
    built = build_order(np.full(10, 2**30, np.int32), count_epochs(10 * 2**30, 2**28, 5, 5), 1)
    assert built.starts.tolist() == [n * 2**30 for n in range(11)]


@given(lengths, st.lists(st.integers(1, 80), min_size=3, max_size=3), st.integers(1, 20))
def test_a_longer_order_keeps_its_start_and_uses_each_token_once_an_epoch(lengths, sizes, length):
    documents = counting(lengths)
    planned, longer, longest = sorted(sizes)
    first, second, third = (our_order(documents, planned, n, length, 7) for n in sorted(sizes))
    assert len(second) >= longer and len(third) >= longest
    assert second[: len(first)] == first and third[: len(second)] == second
    epochs = count_epochs(sum(lengths), length, planned, longest).total
    seen = np.bincount(np.array(third)[:, :-1].ravel(), minlength=sum(lengths))
    assert seen.max() <= epochs
    assert epochs * sum(lengths) - seen.sum() <= length  # the stream's tail


@given(
    st.lists(st.integers(1, 5) | st.floats(1e-4, 1e3), min_size=2, max_size=12),
    st.integers(1, 3000),
)
def test_any_blend_is_the_plain_greedy_one(weights, size):
    weights = np.array(weights) / sum(weights)
    built, expected = build_blend(weights, size), plain_blend(weights.tolist(), size)
    assert [built.locate(position) for position in range(size)] == expected
    sources = [source for source, _ in expected]
    assert built.taken(size) == np.bincount(sources, minlength=len(weights)).tolist()


@pytest.mark.parametrize("spread", [0, 1, 4])
def test_hundreds_of_sources_blend_as_the_plain_greedy_rule_says(spread):
    weights = np.random.default_rng(0).lognormal(0, spread, 300)
    weights /= weights.sum()
    built = build_blend(weights, 6000)
    assert [built.locate(n) for n in range(6000)] == plain_blend(weights.tolist(), 6000)


def test_a_blend_is_exact_even_when_every_guess_is_wild(monkeypatch):
    monkeypatch.setattr(blend, "_guess_counts", lambda _, at: np.outer(at, [1, 0, 0]))
    built = build_blend(np.array([0.001, 0.333, 0.666]), 4000)
    assert [built.locate(n) for n in range(4000)] == plain_blend([0.001, 0.333, 0.666], 4000)


@pytest.mark.parametrize("surplus", [0.005, 0.5])
def test_a_weighted_blend_plans_each_source_with_the_surplus(a, b, surplus):
    datasets = load(3, a, 1, b, train=160, split="1", mid_level_dataset_surplus=surplus)
    orders = [
        plain_order(documents, math.ceil(share * (1 + surplus)), 8, 1)
        for documents, share in [
            (counting([7, 13] * 50), 120),
            (counting([3, 17] * 20, 10_000), 40),
        ]
    ]
    assert rows(datasets.train) == [orders[s][n] for s, n in plain_blend([0.75, 0.25], 160)]


def test_an_unweighted_blend_gives_one_epoch_of_each_and_then_repeats_with_a_notice(a, b, notices):
    orders = [plain_order(counting([7, 13] * 50), 1, 8, 1)]
    orders += [plain_order(counting([3, 17] * 20, 10_000), 1, 8, 1)]
    expected = [orders[s][n] for s, n in plain_blend([124 / 173, 49 / 173], 173)]
    assert rows(load(a, b, train=173, split="1").train) == expected
    assert not notices
    assert rows(load(a, b, train=500, split="1").train)[:173] == expected
    assert notices == ["the train blend holds 173 samples and 500 are needed, so it repeats"]


def test_a_dataset_shorter_than_a_sample_is_joined_to_itself(tmp_path):
    prefix = write_dataset(tmp_path / "tiny", [[1, 2, 3]])
    assert rows(load(prefix, train=1, split="1").train) == [[1, 2, 3] * 3]
