import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from megatron_lite.messages import UserError
from tests.data.helpers import counting, load, plain_blend, rows, stored, write_dataset

blends = st.dictionaries(st.integers(0, 2), st.integers(1, 5), min_size=1)


@pytest.fixture
def c(tmp_path):
    return write_dataset(tmp_path / "data" / "c", counting([5, 11] * 10, 20_000))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=30)
@given(st.lists(st.tuples(blends, st.integers(1, 150), st.integers(0, 40)), min_size=2, max_size=4))
def test_through_any_phases_each_source_reads_one_unbroken_order(a, b, c, phases):
    names, state, position, first_states, read = [a, b, c], None, 0, {}, {0: [], 1: [], 2: []}
    for number, (blend, length, extension) in enumerate(phases):
        words = [word for source, weight in blend.items() for word in (weight, names[source])]
        for count, phase in ((length, number), (extension, 0)):
            datasets = load(*words, split="1", train=position + count, saved=state, phase=phase)
            for row in datasets.train.read(range(position, position + count)).tolist():
                read[row[0] // 10_000].append(row)
            position += count
            state = stored(datasets, train=position)
            for source in state["train"][-1]["sources"]:
                first_states.setdefault(names.index(source["name"]), source)

    for source, first in first_states.items():
        # Alone and in one phase, with its order shuffled for the same number of samples.
        alone = stored(load(names[source], split="1", train=first["planned"]))
        unbroken = rows(load(names[source], split="1", train=800, saved=alone).train)
        assert read[source] == unbroken[: len(read[source])]


def test_a_new_phase_follows_its_own_weights_and_plans_for_its_own_length(a, b, c):
    state = stored(load(1, a, 1, b, split="1", train=30), train=30)
    datasets = load(1, a, 3, c, split="1", train=70, saved=state, phase=3)
    sources = [row[0] // 20_000 for row in rows(datasets.train)]
    assert sources == [source for source, _ in plain_blend([0.25, 0.75], 40)]
    assert [(s.planned, s.used) for s in datasets.train.plan.sources] == [(16, 15), (31, 0)]
    assert datasets.summary()[:2] == [
        "train, in the phase after iteration 3: 40 samples from 2 sources, 1,160 tokens",
        f"   25.00% {a}, 1,000 tokens, 0.20 epochs",
    ]
    history = stored(datasets, train=50)["train"]
    assert [(phase["iteration"], phase["begins"]) for phase in history] == [(0, 0), (3, 30)]
    assert [[each["taken"] for each in phase["sources"]] for phase in history] == [
        [15, 15],
        [5, 15],
    ]


def test_a_transition_to_the_same_blend_changes_no_sample(a, b, notices):
    before = load(2, a, 1, b, train=60)
    after = load(2, a, 1, b, train=60, saved=stored(before, train=20), phase=2)
    assert rows(after.train) == rows(before.train)
    assert notices == ["the blend is the same after the transition at iteration 2"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"seed": 2}, "--seed is 2"),
        ({"seq_length": 4}, "--seq-length"),
        ({"split": "1"}, "--split"),
    ],
)
def test_only_new_sources_may_come_with_another_shuffle(a, b, flags, message):
    state = stored(load(a), train=10)
    with pytest.raises(UserError, match=f"a was read in an earlier phase.*{message}"):
        load(1, a, 1, b, saved=state, phase=1, **flags)
    assert np.min(rows(load(b, saved=state, phase=1, **flags).train)) >= 10_000


def test_changed_data_is_pointed_to_a_transition(a, b):
    with pytest.raises(UserError, match="to --phase-transition-iterations"):
        load(b, saved=stored(load(a), train=10))


@pytest.mark.parametrize("words", ["A", "A B", "9 A 1 B"])
def test_a_full_validation_holds_each_sample_once(a, b, words):
    words = [{"A": a, "B": b}.get(word, word) for word in words.split()]
    datasets = load(*words, split="1,1", full_validation=True)
    inputs = np.array(rows(datasets.splits["valid"]))[:, :-1]
    assert len(inputs) == 499 // 8 + (199 // 8 if b in words else 0)
    assert len(np.unique(inputs)) == inputs.size and (inputs % 10_000 >= 200).all()
    assert "valid" not in stored(datasets, valid=1000)


def test_each_validation_set_is_read_as_it_would_be_alone(a, b, tmp_path, notices):
    paths = (a, write_dataset(tmp_path / "none", []), b)
    flags = {"train_data_path": (a,), "valid": 30, "allow_split_overlap": True}
    sets = load(valid_data_path=paths, multiple_validation_sets=True, **flags).splits
    assert list(sets) == ["train", "valid-0", "valid-2"] and "valid-1 split is empty" in notices[0]
    for name, path in {"valid-0": a, "valid-2": b}.items():
        assert rows(sets[name]) == rows(load(valid_data_path=(path,), **flags).splits["valid"])
