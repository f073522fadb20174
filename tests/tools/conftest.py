import json
import sys
from pathlib import Path

import pytest

from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.data.indexed import IndexedDataset
from megatron_lite.tokenizer import build_tokenizer
from megatron_lite.tools.preprocess import main

ROOT = Path(__file__).parents[2]


class Tool:
    """The tool, run in the current folder with the reference vocabulary and the prefix `out`."""

    def __init__(self, reference, capsys):
        vocab, merges = reference / "vocab.json", reference / "merges.txt"
        self.tokenizer = build_tokenizer(TokenizerConfig(vocab_file=vocab, merge_file=merges))
        self.flags = ["--vocab-file", str(vocab), "--merge-file", str(merges), "--append-eod"]
        self.flags += ["--output-prefix", "out", "--workers", "1"]
        self.flags += ["--overwrite"]  # since a test may read several corpora in turn
        self.command = [sys.executable, str(ROOT / "tools/preprocess_data.py"), *self.flags]
        self._capsys = capsys

    def run(self, arguments):
        status = main([*self.flags, *arguments.split()])
        captured = self._capsys.readouterr()
        assert status == 0, captured.err
        return captured.out

    def fail(self, arguments):
        before = files_of()
        assert main([*self.flags, *arguments.split()]) == 1
        assert files_of() == before
        return self._capsys.readouterr().err

    def texts(self, key="text"):
        dataset = IndexedDataset(f"out_{key}_document")
        documents = [dataset.read(number) for number in range(len(dataset.lengths))]
        assert all(ids[-1] == self.tokenizer.eod for ids in documents)
        return [self.tokenizer.decode(ids[:-1].tolist()) for ids in documents]


def files_of(prefix="out_text_document"):
    paths = [Path(f"{prefix}.bin"), Path(f"{prefix}.idx")]
    return [path.read_bytes() for path in paths if path.exists()]


def json_lines(texts):
    return "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)


@pytest.fixture
def tool(reference, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Tool(reference, capsys)


@pytest.fixture(scope="session")
def texts(reference):
    return [json.loads(line)["text"] for line in (reference / "b.jsonl").read_bytes().splitlines()]


@pytest.fixture(scope="session")
def expected(reference):
    """What Megatron wrote for `texts`."""
    return files_of(reference / "b_text_document")
