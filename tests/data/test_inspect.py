import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.tokenizer import build_tokenizer
from megatron_lite.tokenizer.record import record_of, write_record
from megatron_lite.tools.inspect_dataset import main
from tests.data.helpers import write_dataset


@pytest.fixture
def inspect(capsys, notices):
    def run(*words):
        status = main(["--data-path", *map(str, words)])
        output = capsys.readouterr()
        return status, " ".join((output.out + output.err).split())

    return run


def test_counts_lengths_and_splits_are_shown(a, inspect):
    status, text = inspect(a, "--split", "949,50,1", "--seq-length", 8, "--document", 2)
    assert status == 0
    assert "100 documents, 100 sequences, 1,000 tokens of uint16, 2,000 bytes" in text
    assert "least 7, median 10, mean 10.0, most 13" in text
    assert f"4 to 7 50 {'#' * 40} 8 to 15 50 {'#' * 40}" in text
    assert "train: 95 sequences, 947 tokens, 118 samples" in text
    assert "test: 0 sequences, 0 tokens, 0 samples" in text
    assert "[20, 21, 22, 23, 24, 25, 26]" in text and "the largest id is 999" in text


def test_the_script_decodes_a_document_from_any_folder(reference, pytestconfig):
    flags = "--data-path a_text_document --vocab-file vocab.json --merge-file merges.txt"
    command = [sys.executable, "-X", "utf8", pytestconfig.rootpath / "tools" / "inspect_dataset.py"]
    output = subprocess.check_output([*command, *flags.split()], cwd=reference).decode()
    text = json.loads((reference / "a.jsonl").read_bytes().splitlines()[0])["text"]
    assert repr(text[:60])[1:-1] in output and "within the vocabulary of 384" in output


def test_the_recorded_tokenizer_decodes_and_checks_with_no_flags(a, inspect):
    tokenizer = build_tokenizer(TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=899))
    write_record(a, record_of(tokenizer))
    status, text = inspect(a)
    assert status == 1 and "'0 1 2 3 4 5 6'" in text
    assert "holds token id 999, outside the vocabulary of size 900" in text
    assert inspect(a, "--quick")[0] == 0


@pytest.mark.parametrize(
    ("at", "message"),
    [(34 + 400 + 8 * 60, "damaged at sequence 60"), (34 + 1200 + 8 * 5, "document boundaries")],
)
def test_damage_inside_the_index_fails_the_check(a, inspect, at, message):
    data = np.fromfile(f"{a}.idx", np.uint8)
    data[at] ^= 64
    Path(f"{a}.idx").write_bytes(data.tobytes())
    status, text = inspect(a)
    assert status == 1 and message in text


def test_a_document_past_the_end_is_refused_with_the_range(a, inspect):
    status, text = inspect(a, "--document", 100)
    assert status == 1 and "give 0 to 99" in text


def test_an_empty_dataset_is_described(tmp_path, inspect):
    status, text = inspect(write_dataset(tmp_path / "none", []))
    assert status == 0 and "0 documents, 0 sequences, 0 tokens" in text
