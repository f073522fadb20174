from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.data.packing import Packs
from megatron_lite.data.sources import Conversations
from megatron_lite.messages import UserError
from megatron_lite.tools.inspect_dataset.step import reopen
from tests.conversations import TEMPLATE
from tests.data.helpers import counting, load, rows, stored, write_dataset
from tests.tokenizer.helpers import make

FIXTURE = Path(__file__).parents[1] / "fixtures/conversations/tiny_messages_document"
LENGTHS = [2 + n * 5 % 7 for n in range(40)]


def write_conversations(prefix, lengths=LENGTHS):
    """No token occurs twice, and the later half of each conversation is its answer."""
    halves = [np.split(ids, [len(ids) // 2]) for ids in counting(lengths, 1000)]
    return write_dataset(prefix, [np.concatenate([~a, b]) for a, b in halves], "<i4")


def answers_in(split, positions):
    return split.read(positions)[split.marks(positions)[1]].tolist()


@given(st.lists(st.integers(2, 40), max_size=60), st.integers(2, 33), st.booleans())
def test_each_epoch_has_each_conversation_that_fits_once_and_whole(lengths, room, is_packed):
    packs = Packs(np.array(lengths, np.int32), room, is_packed)
    fitting = [(number, 0, length) for number, length in enumerate(lengths) if length <= room]
    for epoch in range(2):
        samples = [list(packs.pieces(epoch * packs.count + n, 1)) for n in range(packs.count)]
        assert sorted(piece for sample in samples for piece in sample) == fitting
        sizes = sorted(sum(count for _, _, count in sample) for sample in samples)
        assert max(sizes, default=0) <= room
        if is_packed:
            assert len(sizes) < 2 or sizes[0] + sizes[1] > room
        else:
            assert packs.count == len(fitting)


def test_the_splits_share_no_conversation_and_a_full_pass_has_every_answer(tmp_path):
    data = write_conversations(tmp_path / "c")
    for length in (8, 20):
        flags = {"sft": True, "split": "3,1", "full_validation": True}
        splits = load(data, seq_length=length, **flags).splits
        train, valid = splits["train"], splits["valid"]
        expected = [ids[len(ids) // 2 :].tolist() for ids in counting(LENGTHS, 1000)]
        assert (
            sorted(answers_in(valid, range(len(valid)))) == np.concatenate(expected[30:]).tolist()
        )
        assert max(map(max, rows(train))) <= expected[29][-1]


def test_what_is_too_long_is_counted_and_left_out(tmp_path, monkeypatch):
    notices = []
    monkeypatch.setattr("megatron_lite.messages.log.warning", lambda m, *a: notices.append(m % a))
    data = write_conversations(tmp_path / "c", [9, 10, 4, 30, 5])
    datasets = load(data, sft=True, split="1", train=4, sft_drop_long=True)
    assert "2 of 5 conversations are too long for --seq-length 8" in notices[0]
    assert "29 would hold all" in notices[0]
    assert "3 conversations in 2 samples, 100.0% full, 2.00 epochs" in datasets.summary()[0]
    with pytest.raises(UserError, match="the train split is empty"):
        load(data, sft=True, split="1", seq_length=2, sft_drop_long=True)


def test_a_blend_with_text_resumes_replays_and_refuses_other_packing(tmp_path):
    text = write_dataset(tmp_path / "t", counting([50] * 10))
    words = 3, write_conversations(tmp_path / "c"), 1, text
    first = load(*words, sft=True, split="1", train=40)
    assert Counter(first.train.marks(range(40))[1].any(1).tolist()) == {True: 30, False: 10}
    saved = stored(first, train=15)
    longer = load(*words, sft=True, split="1", train=200, saved=saved).train
    replayed = reopen(saved, 0, make("NullTokenizer", vocab_size=59_999), [], None)
    assert rows(longer)[:40] == rows(replayed) == rows(first.train)
    with pytest.raises(UserError, match="--no-sft-packing was added"):
        load(*words, sft=True, sft_packing=False, split="1", saved=saved)


def test_the_flag_and_the_data_must_agree(tmp_path):
    with pytest.raises(UserError, match=r"holds conversations; .* --sft"):
        load(write_conversations(tmp_path / "c"))
    with pytest.raises(UserError, match="--sft is given, but the data is plain text"):
        load(write_dataset(tmp_path / "t", counting([500] * 10)), sft=True)


def test_stored_conversations_and_their_order_stay_as_they_were(reference):
    files = {"vocab_file": reference / "vocab.json", "merge_file": reference / "merges.txt"}
    tokenizer = make(**files, chat_template=TEMPLATE)
    source = Conversations(str(FIXTURE), tokenizer, 32, True)
    assert tokenizer.decode(source.read(0)[source.answers(0)]) == "in is<|endoftext|>"
    order = [[n for n, _, _ in source.packs(0, 6).pieces(at, 1234)] for at in range(8)]
    assert order == [[3, 0], [5], [1, 2], [4], [3, 0], [4], [5], [1, 2]]
    with pytest.raises(UserError, match="another chat template"):
        Conversations(str(FIXTURE), make(**files), 32, True)
