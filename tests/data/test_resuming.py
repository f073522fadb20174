import shutil

import numpy as np
import pytest

from megatron_lite.messages import UserError
from tests.data.helpers import counting, load, plain_blend, rows, stored, write_dataset


def test_the_stored_state_keeps_its_shape(a, b):
    state = stored(load(3, a, 1, b, split="1,1", train=40), train=10)
    first = {"name": a, "fingerprint": "c4e7528c8f45d580a993b2918e44387a", "first": 0, "last": 50}
    second = {"name": b, "fingerprint": "acf4ed1c4ab97bcb067a14ce31748ab0", "first": 0, "last": 20}
    first |= {"tokens": 500, "weight": 0.75, "planned": 31, "used": 0, "taken": 7}
    second |= {"tokens": 200, "weight": 0.25, "planned": 11, "used": 0, "taken": 3}
    train = {"seed": 1, "seq_length": 8, "bounds": [0, 0.5, 1, 1], "once": False}
    train["options"] = {"kind": "indexed", "token_bits": 0, "sft": False, "unpacked": False}
    train |= {"iteration": 0, "begins": 0, "ends": 40}
    assert state == {"train": [train | {"sources": [first, second]}]}


def test_moved_files_go_on(a, b, tmp_path, notices):
    before = load(7, a, 3, b, split="9,1", valid=5)
    moved = shutil.copytree(tmp_path / "data", tmp_path / "moved", copy_function=shutil.copyfile)
    shutil.rmtree(tmp_path / "data")
    words = [0.7, moved / "a", 0.3, moved / "b"]
    after = load(*words, split="90,10,0", valid=5, saved=stored(before, train=8))
    assert (rows(after.train), rows(after.splits["valid"])) == (
        rows(before.train),
        rows(before.splits["valid"]),
    )
    assert after.identity() == before.identity()
    assert str(moved / "a") in after.summary()[1] and not notices


@pytest.mark.parametrize(
    ("words", "flags", "message"),
    [
        ("3 A 1 B", {"seed": 2}, "--seed is 2, and was 1"),
        ("3 A 1 B", {"seq_length": 9}, "--seq-length is 9, and was 8"),
        ("3 A 1 B", {"split": "8,2"}, "--split is 80%,20%,0%, and was 96.9%,3%,0.1%"),
        ("1 A 1 B", {}, "the weight of .*a is 0.5, and was 0.75"),
        ("A B", {}, "the weight of .*a is 0.7"),
        ("1 B 3 A", {}, "another order"),
        ("A", {}, "b is no longer given"),
        ("3 A 1 B 1 C", {}, "c was added"),
        ("3 A 1 C", {}, "c holds other data than .*b held"),
    ],
)
def test_other_training_data_is_refused_naming_what_changed(a, b, tmp_path, words, flags, message):
    names = {"A": a, "B": b, "C": write_dataset(tmp_path / "c", counting([5] * 9))}
    words = [names.get(word, word) for word in words.split()]
    before = load(3, a, 1, b)
    assert load(*words, **flags).identity() != before.identity()
    with pytest.raises(UserError, match=f"{message}.*restore it, or give --finetune"):
        load(*words, **flags, saved=stored(before, train=4))


def test_training_on_all_of_a_dataset_that_was_split_is_refused(a):
    with pytest.raises(UserError, match="--split is not in use"):
        load(train_data_path=(a,), saved=stored(load(a)))


def test_one_changed_token_is_other_data(a, tmp_path):
    state, documents = stored(load(a)), counting([7, 13] * 50)
    documents[50][3] += 1
    write_dataset(tmp_path / "data" / "a", documents)
    with pytest.raises(UserError, match="holds other data"):
        load(a, saved=state)


def test_a_large_file_with_the_same_lengths_and_other_ids_is_other_data(tmp_path):
    tokens = np.arange(3_000_000) % 1000
    state = stored(load(write_dataset(tmp_path / "big", [tokens]), seq_length=1000))
    assert state["train"][0]["sources"][0]["fingerprint"] == "9da8162f56c78b9fdb102c41a3a42d99"
    tokens[1_400_000:1_700_000] += 1
    with pytest.raises(UserError, match="holds other data"):
        load(write_dataset(tmp_path / "big", [tokens]), seq_length=1000, saved=state)


@pytest.mark.parametrize("words", ["A", "2 A 1 B", "A B"])
@pytest.mark.parametrize("lengths", [(30, 300, 700), (300, 30, 700), (140, 141, 2000)])
def test_each_position_keeps_its_sample_as_the_run_is_resized(a, b, words, lengths):
    words = [{"A": a, "B": b}.get(word, word) for word in words.split()]
    state, known = None, {"train": [], "valid": []}
    for length in lengths:
        datasets = load(*words, split="8,2", train=length, valid=length // 3, saved=state)
        for name, earlier in known.items():
            samples = rows(datasets.splits[name])
            assert samples[: len(earlier)] == earlier[: len(samples)]
            known[name] = max(samples, earlier, key=len)
        state = stored(datasets, train=20, valid=5)
    assert len(known["train"]) == max(lengths)


def test_a_longer_run_uses_up_each_source_before_it_repeats_any(a, b):
    state = stored(load(3, a, 1, b, split="1", train=40), train=40)
    inputs = load(3, a, 1, b, split="1", train=700, saved=state).train.read(range(700))[:, :-1]
    from_a = inputs[[source == 0 for source, _ in plain_blend([0.75, 0.25], 700)]]
    for epochs in (1, 2, 3, 4):
        seen = np.bincount(from_a[: (1000 * epochs - 1) // 8].ravel(), minlength=1000)
        assert seen.max() == epochs and (seen < epochs).sum() == 8  # the next sample has those
    assert from_a[124:248].tolist() != from_a[:124].tolist()


def test_a_run_shortened_below_its_position_can_still_be_saved(a, b):
    state = stored(load(3, a, 1, b, train=900), train=800)
    [phase] = stored(load(3, a, 1, b, train=10, saved=state), train=800)["train"]
    assert phase == state["train"][0] | {"ends": 800}


def test_a_split_that_one_start_does_not_read_keeps_its_place(a):
    state = stored(load(a, valid=9), train=4, valid=3)
    assert stored(load(a, valid=0, saved=state), train=4, valid=3) == state


def test_other_validation_data_goes_on_with_a_notice(a, b, notices):
    first = load(train_data_path=(a,), valid_data_path=(a,), valid=9, allow_split_overlap=True)
    state = stored(first, valid=3)
    datasets = load(train_data_path=(a,), valid_data_path=(b,), valid=9, saved=state)
    assert np.min(rows(datasets.splits["valid"])) >= 10_000
    assert len(notices) == 1 and "valid data differs" in notices[0]
