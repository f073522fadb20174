import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from megatron_lite.arguments.flags.data import DataConfig, split_bounds
from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.messages import UserError
from megatron_lite.tokenizer import build_tokenizer
from megatron_lite.tokenizer.record import record_of, write_record
from tests.data.helpers import load, rows, write_dataset

SAVED_AS = ["utf-8", "utf-8-sig", "utf-16"]


@pytest.mark.parametrize("text", ["3,1", "'75,25,0'", "0.75, 0.25", "3/1/0", "3-1-0"])
def test_a_split_takes_every_number_in_its_string(text):
    assert split_bounds(text) == [0, 0.75, 1, 1]


@pytest.mark.parametrize("text", ["all", "0,0,0", "1,1,1,1", "1.2.3", "9,-1,2", "1,1e-3", "1e3,1"])
def test_a_split_that_cannot_be_meant_is_refused(text):
    with pytest.raises(UserError, match=f"--split {text} is not a split"):
        DataConfig(mock_data=True, split=text)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"data_dir": "d", "mock_data": True}, "--data-dir and --mock-data"),
        ({"data_path": ("a",), "valid_data_path": ("b",)}, "--data-path and --valid-data-path"),
        ({"data_path": ("a",), "mock_data": True}, "--data-path and --mock-data"),
        ({"data_path": ("a",), "data_args_path": "f"}, "--data-path and --data-args-path"),
    ],
)
def test_exactly_one_flag_says_which_data_to_read(flags, message):
    with pytest.raises(UserError, match=message):
        DataConfig(**flags)


@pytest.mark.parametrize(
    "words", ["0.7 A B", "A 0.7 B 0.3", "0.7 A 0.3", "-1 A 2 B", "0 A", "nan A"]
)
def test_a_misshapen_blend_is_refused(a, b, words):
    with pytest.raises(UserError, match=r"--data-path .*the weight"):
        load(*[{"A": a, "B": b}.get(word, word) for word in words.split()])


def test_an_empty_test_split_warns_once_and_training_goes_on(a, notices):
    datasets = load(a, split="949,50,1", valid=4, test=4)
    assert "test" not in datasets.splits and len(rows(datasets.splits["valid"])) == 4
    assert len(notices) == 1 and "the test split is empty" in notices[0]


def test_a_test_split_that_was_given_no_share_gets_no_notice(a, notices):
    datasets = load(a, split="95,5", valid=4, test=4)
    assert (list(datasets.splits), notices) == (["train", "valid"], [])


def test_a_split_that_is_not_needed_is_not_opened(a, notices):
    datasets = load(train_data_path=(a,), test_data_path=("nowhere",))
    assert (list(datasets.splits), notices) == (["train"], [])


def test_an_empty_train_split_is_an_error(a, tmp_path):
    with pytest.raises(UserError, match=r"train split is empty.*--split"):
        load(a, split="0,1,1")
    with pytest.raises(UserError, match=r"train split is empty.*--train-data-path"):
        load(valid_data_path=(a,))
    with pytest.raises(UserError, match=r"train split lacks a source: .*none has no tokens"):
        load(1, a, 1, write_dataset(tmp_path / "none", []))


def test_a_source_with_nothing_to_validate_on_is_left_out_with_a_notice(a, b, notices):
    datasets = load(1, a, 1, b, split="99,1", valid=6)
    assert np.max(rows(datasets.splits["valid"])) < 1000
    assert len(notices) == 1 and f"valid split leaves a source out: {b}" in notices[0]


def test_per_split_paths_use_all_of_each_dataset(a, b, notices):
    datasets = load(train_data_path=("1", a), valid_data_path=(b,), train=248, valid=9, test=2)
    assert rows(datasets.train) == rows(load(a, split="1", train=248).train)
    assert rows(datasets.splits["valid"]) == rows(load(b, split="1", train=9).train)
    assert "test" not in datasets.splits and "--test-data-path names no dataset" in notices[0]


def test_a_split_that_cuts_nothing_is_said_to_have_no_effect(a, notices):
    load(train_data_path=(a,), split="9,1")
    assert len(notices) == 1 and "--split has no effect" in notices[0]


@pytest.mark.parametrize("encoding", SAVED_AS)
def test_blend_files_are_read_however_they_were_saved(a, b, tmp_path, encoding):
    text, table = tmp_path / "blend.txt", tmp_path / "blend.json"
    text.write_text(f"0.7 {a}\n\n0.3\t{b}\n", encoding, newline="\r\n")
    blends = {"train": f"0.7 {a} 0.3 {b}", "valid": [0.7, a, "0.3", b], "test": None}
    table.write_text(json.dumps(blends, indent=1), encoding, newline="\r\n")
    expected = rows(load(0.7, a, 0.3, b, split="1").train)
    assert rows(load(data_args_path=text, split="1").train) == expected
    datasets = load(per_split_data_args_path=table, valid=20, allow_split_overlap=True)
    assert rows(datasets.train) == rows(datasets.splits["valid"]) == expected


def test_a_blend_file_may_have_comments_and_joined_lines(a, b, tmp_path):
    file = tmp_path / "blend.txt"
    file.write_text(f"# The mix\n0.7 {a} \\\n#0.1 old\n0.3 {b}  # code, 0.2 at first\n")
    expected = rows(load(0.7, a, 0.3, b, split="1").train)
    assert rows(load(data_args_path=file, split="1").train) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{\n"train": }', "line 2"),
        (b'{\n"train": "caf\xe9"}', "line 2: not UTF-8"),
        (b"[]", "does not hold a JSON object"),
        (b'{"validation": "a"}', '"validation" is not a split'),
        (b'{"train": 3}', '"train" is not a split with its datasets'),
        (b"{}", "names no dataset"),
    ],
)
def test_a_bad_blend_file_is_refused_by_name(tmp_path, content, message):
    (tmp_path / "blend.json").write_bytes(content)
    with pytest.raises(UserError, match=rf"blend\.json.*{message}"):
        load(per_split_data_args_path=tmp_path / "blend.json")


@pytest.mark.parametrize("token", [500, -1])
def test_a_token_outside_the_vocabulary_is_named_at_start(tmp_path, token):
    prefix = write_dataset(tmp_path / "web", [[1, 2, token, 3]], "<i4")
    with pytest.raises(UserError, match=f"web holds token id {token}, .* size 500"):
        load(prefix, vocab=500)


def test_a_token_that_the_start_did_not_see_is_named_when_read(tmp_path):
    tokens = np.zeros(3_000_000)
    tokens[100_000] = 777
    train = load(write_dataset(tmp_path / "web", [tokens]), vocab=500, seq_length=9999, train=300)
    with pytest.raises(UserError, match=r"web holds token id 777, .* size 500"):
        train.train.read(range(300))


def test_data_written_with_another_tokenizer_is_refused(a):
    other = build_tokenizer(TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=2000))
    write_record(a, record_of(other))
    assert len(load(f"{a}.bin", vocab=2001).train) == 20
    with pytest.raises(UserError, match="was written with"):
        load(f"{a}.bin")


def test_mock_documents_count_upwards_and_then_end():
    datasets = load(mock_data=True, vocab=5000, seq_length=2048, valid=3, test=3)
    samples = datasets.train.read(range(20))
    before, after = samples[:, :-1], samples[:, 1:]
    assert (samples == 4999).any()
    assert ((after == np.where(before == 4999, 1, before + 1)) | (after == 4999)).all()
    assert rows(datasets.splits["valid"]) != rows(datasets.splits["test"])


def test_threads_read_the_same_samples(a, b):
    train = load(2, a, 1, b, train=400).train
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(rows, [train] * 4)) == [rows(train)] * 4


@pytest.mark.parametrize("position", [-1, 20])
def test_no_position_outside_those_asked_is_read(a, position):
    with pytest.raises(IndexError, match=f"train sample {position} of 20"):
        load(a).train.read([position])


def test_an_order_too_large_for_memory_is_refused_before_it_is_built(a):
    with pytest.raises(UserError, match="lower --train-iters"):
        load(a, train=10**14)


def test_the_summary_gives_each_source_with_its_tokens_and_epochs(a, b):
    assert load(a, split="9,1", train=225, valid=5).summary() == [
        f"train: 225 samples from {a}, 900 tokens, 2.00 epochs",
        f"valid: 5 samples from {a}, 100 tokens, 0.40 epochs",
    ]
    assert load(3, a, 1, b, split="1", train=100).summary() == [
        "train: 100 samples from 2 sources, 1,400 tokens",
        f"   75.00% {a}, 1,000 tokens, 0.60 epochs",
        f"   25.00% {b}, 400 tokens, 0.50 epochs",
    ]


def test_a_thousand_sources_are_read_with_64_open_files_and_no_torch(tmp_path, pytestconfig):
    blend = [f"1 {write_dataset(tmp_path / str(n), [[n] * 20])}" for n in range(1000)]
    (tmp_path / "blend.txt").write_text("\n".join(blend))
    script = """if True:
        import resource, sys
        from pathlib import Path
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        from tests.data.helpers import load
        folder = Path(sys.argv[1])
        for start in ("building", "cached"):
            flags = dict(data_args_path=folder / "blend.txt", data_cache_path=folder / "cache")
            datasets = load(**flags, train=1000)
            tokens = datasets.train.read(range(1000))[:, 0].tolist()
            print(tokens == list(range(1000)), len(datasets.summary()), "torch" in sys.modules)
    """
    command = [sys.executable, "-c", script, tmp_path]
    output = subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True)
    assert output.splitlines() == ["True 9 False"] * 2
