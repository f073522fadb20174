import json
import shutil

import pytest

from megatron_lite.messages import UserError
from megatron_lite.tokenizer.record import (
    check_dataset_tokenizer,
    read_record,
    record_of,
    write_record,
)
from tests.tokenizer.helpers import make

OTHER = make("NullTokenizer", vocab_size=383)


def copy_dataset(source, target):
    for suffix in (".bin", ".idx"):
        shutil.copyfile(f"{source}{suffix}", f"{target}{suffix}")


@pytest.fixture
def prefix(tiny, reference, tmp_path):
    copy_dataset(reference / "a_text_document", tmp_path / "data")
    write_record(tmp_path / "data", record_of(tiny))
    return tmp_path / "data"


def test_only_another_tokenizer_is_refused_and_both_are_named(prefix, tiny):
    check_dataset_tokenizer(prefix, tiny)
    with pytest.raises(UserError, match=r"written with GPT2BPETokenizer.*NullTokenizer"):
        check_dataset_tokenizer(prefix, OTHER)


def test_a_dataset_with_no_record_or_a_stale_one_takes_any_tokenizer(prefix, reference):
    copy_dataset(reference / "b_text_document", prefix)
    for dataset in (prefix, reference / "a_text_document"):
        check_dataset_tokenizer(dataset, OTHER)
        assert read_record(dataset) is None


def test_the_record_rebuilds_its_tokenizer_while_the_files_last(prefix, reference, tmp_path):
    vocab = shutil.copyfile(reference / "vocab.json", tmp_path / "vocab.json")
    write_record(prefix, record_of(make(vocab_file=vocab, merge_file=reference / "merges.txt")))
    assert read_record(prefix).rebuild().decode([383]) == "<|endoftext|>"
    vocab.unlink()
    assert read_record(prefix).rebuild() is None


def test_a_record_is_written_as_version_2_and_version_1_reads_the_same(prefix, tiny):
    path = prefix.with_suffix(".tokenizer")
    content = json.loads(path.read_text())
    assert content["version"] == 2
    path.write_text(json.dumps(content | {"version": 1}))
    assert read_record(prefix) == record_of(tiny)


def test_a_field_of_the_wrong_type_is_damage(prefix):
    path = prefix.with_suffix(".tokenizer")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"fingerprint": 7}))
    with pytest.raises(UserError, match="damaged"):
        read_record(prefix)


@pytest.mark.parametrize(
    ("content", "message"), [("{", "damaged"), ("[]", "damaged"), ('{"version": 3}', "version 3")]
)
def test_an_unreadable_record_is_named(prefix, tiny, content, message):
    prefix.with_suffix(".tokenizer").write_text(content)
    with pytest.raises(UserError, match=f"data.tokenizer.*{message}"):
        check_dataset_tokenizer(prefix, tiny)
