import gzip
import json
import math
import re
import shutil

import pytest

from megatron_lite.data.indexed import IndexedDataset
from megatron_lite.interop.huggingface.export import export
from megatron_lite.tools import evaluate, preprocess
from tests.data.helpers import write_dataset
from tests.interop.helpers import FILES, call, opened, refusal, their_loss, their_model
from tests.ranks import FROM_SEED, GPT2, recorded, train

TEXT = "And the king said: café, 日本.\nSo it was.\n" * 5


@pytest.fixture(scope="module")
def theirs(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    export(opened(load=run).source.checkpoint, folder)
    return their_model(folder)


def figures(capsys, *words):
    line = call(evaluate, capsys, *words)
    return {name: float(value) for name, value in re.findall(r"(\w[\w ]*): (\S+)", line)}


def nats(model, tokens, length):
    windows = [tokens[start : start + length + 1] for start in range(0, len(tokens) - 1, length)]
    return sum(their_loss(model, [window]) * (len(window) - 1) for window in windows)


@pytest.mark.parametrize(
    "encoding, newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_text_gets_transformers_loss_and_its_bits_per_byte(
    encoding, newline, run, theirs, tmp_path, capsys
):
    (tmp_path / "text").write_text(TEXT, encoding, newline=newline)
    tokenizer = opened(load=run).tokenizer
    tokens = tokenizer.encode(TEXT)
    total, count = nats(theirs, tokens, 32), len(tokens) - 1
    size = len(tokenizer.decode(tokens[1:]).encode())
    assert count % 32 and count > 4 * 32
    assert figures(capsys, "--load", run, "--input", tmp_path / "text") == pytest.approx(
        {
            "tokens": count,
            "loss": total / count,
            "perplexity": math.exp(total / count),
            "bytes": size,
            "bits per byte": total / math.log(2) / size,
        },
        rel=2e-5,
    )


def test_a_dataset_is_scored_in_order_and_its_ends_of_document_have_no_bytes(
    run, theirs, reference, capsys
):
    prefix, tokenizer = reference / "a_text_document", opened(load=run).tokenizer
    tokens = IndexedDataset(prefix).read_at(0, 301).tolist()
    words = "--data-path", prefix, "--split", "train", "--max-tokens", 300, "--seq-length", 16
    found = figures(capsys, "--load", run, *words)
    assert tokenizer.eod in tokens
    assert found["loss"] == pytest.approx(nats(theirs, tokens, 16) / 300, abs=1e-5)
    assert found["bytes"] == len(tokenizer.decode(tokens[1:]).replace("<|endoftext|>", "").encode())


@pytest.mark.parametrize(
    "words, first, last",
    [("valid", 1080, 1164), ("test", 1164, 1200), ("98,1,1", 1176, 1188), ("1,99 train", 0, 12)],
)
def test_a_split_is_scored_like_a_dataset_of_its_documents_alone(
    words, first, last, run, reference, tmp_path, capsys
):
    whole = IndexedDataset(reference / "a_text_document")
    part = write_dataset(tmp_path / "part", [whole.read(n) for n in range(first, last)])
    found = figures(capsys, "--load", run, "--data-path", whole.prefix, "--split", *words.split())
    assert found == figures(capsys, "--load", run, "--data-path", part)


def test_the_runs_own_data_is_scored_on_its_validation_split_wherever_it_lies(
    run, reference, tmp_path, capsys
):
    whole = IndexedDataset(reference / "a_text_document")
    held_out = write_dataset(tmp_path / "held_out", [whole.read(n) for n in range(1080, 1164)])
    expected = figures(capsys, "--load", run, "--data-path", held_out)
    assert expected["tokens"] == IndexedDataset(held_out).tokens - 1  # other data is scored whole
    for suffix in (".bin", ".idx"):
        shutil.copy(whole.prefix + suffix, tmp_path / f"moved{suffix}")
    for prefix in (whole.prefix, tmp_path / "moved"):
        assert figures(capsys, "--load", run, "--data-path", prefix) == expected


def test_what_a_model_or_its_base_was_trained_on_is_not_scored_unasked(
    run, reference, tmp_path, capsys
):
    tuned, shard = tmp_path / "tuned", tmp_path / "shard.bin"
    IndexedDataset(reference / "b_text_document").read_at(0, 1000).tofile(shard)
    flags = FROM_SEED.replace("--data-path a_text_document --split 90,7,3", "")
    flags += f" --train-data-path {shard} --token-bits 16 --train-iters 1 --eval-iters 0"
    train(f"{flags} --pretrained-checkpoint {run} --save {tuned}").succeeded()
    own = "--load", tuned, "--data-path", shard, "--token-bits", 16
    assert "trained on all of" in refusal(evaluate, capsys, *own)
    assert figures(capsys, *own, "--split", "train")["tokens"] == 999
    base = "--load", tuned, "--data-path", reference / "a_text_document"
    assert figures(capsys, *base) == figures(capsys, *base, "--split", "valid", "90,7,3")


def test_a_corpus_in_any_form_scores_like_the_dataset_of_its_texts(run, tmp_path, capsys):
    texts = ["And the king said: café.", "So it was.", "", "The end"]
    lines = "".join(json.dumps({"id": 7, "text": text}) + "\n" for text in texts).encode()
    forms = {
        "a.jsonl": lines,
        "no-suffix": lines,
        "a.jsonl.gz": gzip.compress(lines),
        "a.json": json.dumps([{"text": text} for text in texts], indent=2).encode(),
        "a.csv": "".join(f"7,{text}\n" for text in ["text", *texts]).encode(),
    }
    for name, content in forms.items():
        (tmp_path / name).write_bytes(content)
    making = "--input", tmp_path / "a.jsonl", "--output-prefix", tmp_path / "a", "--append-eod"
    call(preprocess, capsys, *making, *FILES.split())
    dataset = "--load", run, "--data-path", tmp_path / "a_text_document"
    expected = figures(capsys, *dataset)
    for name in forms:
        assert figures(capsys, "--load", run, "--input", tmp_path / name) == expected, name
    first = figures(capsys, "--load", run, "--input", tmp_path / "a.jsonl", "--max-tokens", 18)
    assert first == figures(capsys, *dataset, "--max-tokens", 18)

    (tmp_path / "body.jsonl").write_bytes(lines.replace(b'"text"', b'"body"'))
    other_key = "--load", run, "--input", tmp_path / "body.jsonl"
    assert "body.jsonl, line 1: 'text' is missing" in refusal(evaluate, capsys, *other_key)
    assert figures(capsys, *other_key, "--json-keys", "body") == expected
    (tmp_path / "a.txt").write_bytes(lines)
    assert "--input-format" in refusal(
        evaluate, capsys, "--load", run, "--input", tmp_path / "a.txt"
    )


def test_a_shard_is_split_as_in_training(run, reference, tmp_path, capsys):
    tokens = IndexedDataset(reference / "a_text_document").read_at(0, 5120)  # ten parts
    tokens.tofile(tmp_path / "all.bin")
    tokens[-1024:].tofile(tmp_path / "end.bin")
    words = "--load", run, "--token-bits", 16, "--data-path"
    found = figures(capsys, *words, tmp_path / "all.bin", "--split", "8,2")
    assert found == figures(capsys, *words, tmp_path / "end.bin")


@pytest.mark.parametrize(
    "ranks, layout", [(1, ""), (4, "--pipeline-model-parallel-size 2 --micro-batch-size 1")]
)
def test_validation_logs_the_tools_bits_per_byte(ranks, layout, run, tmp_path, capsys):
    tokenizer = opened(load=run).tokenizer
    tokens = [*tokenizer.encode(TEXT)[:60], tokenizer.eod, *tokenizer.encode(TEXT)[:100]]
    prefix = write_dataset(tmp_path / "valid", [tokens])
    data = f"--train-data-path {prefix} --valid-data-path {prefix} --full-validation"
    flags = GPT2.replace("--data-path a_text_document --split 90,7,3", data)
    log = train(f"{flags} {layout} --load {run} --skip-train", ranks).succeeded().stdout
    (logged,) = re.findall(r" validation bits per byte at iteration 4 .*: (\S+)", log)
    expected = figures(capsys, "--load", run, "--data-path", prefix)["bits per byte"]
    assert float(logged) == pytest.approx(expected, abs=1e-4)


def test_bad_input_is_named(run, reference, tmp_path, capsys):
    data = "--data-path", reference / "a_text_document"
    (tmp_path / "empty").touch()
    (tmp_path / "latin").write_bytes(b"well\ncaf\xe9 au lait")
    for words, expected in [
        (["--input", tmp_path / "empty"], "under two tokens"),
        (["--input", tmp_path / "latin"], "latin, line 2: the bytes are not utf-8"),
        (["--input", tmp_path / "none"], "none matches no file"),
        (["--data-path", tmp_path / "none"], "none.idx does not exist"),
        (["--input", tmp_path / "empty", "--seq-length", 33], "give up to 32"),
        ([*data, "--split", "validation"], "takes train, valid or test"),
        ([*data, "--split", "test", "1,1"], "the test split of"),
        (["--input", tmp_path / "empty", "--split", "test"], "cuts a --data-path"),
        ([*data, "--json-keys", "body"], "--json-keys goes with --input"),
        (["--input", tmp_path / "empty", "--sft"], "--skip-train"),
        ([], "--input"),
    ]:
        assert expected in refusal(evaluate, capsys, "--load", run, *words)


def test_skip_train_gives_the_runs_test_loss_on_any_layout_and_writes_nothing(tmp_path):
    flags = f"{GPT2} --save {tmp_path} --load {tmp_path}"
    train(flags).succeeded()
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    layouts = (
        "--tensor-model-parallel-size 2 --sequence-parallel",
        "--pipeline-model-parallel-size 2",
    )
    runs = [train(f"{flags} --skip-train {layouts[n]}", 2 + 2 * n).succeeded() for n in range(2)]
    for run in runs:
        assert not run.losses and run.evaluations
        assert run.results[0].test_loss == pytest.approx(recorded("gpt2")["test_loss"], abs=1e-4)
    assert runs[0].evaluations == pytest.approx(runs[1].evaluations, abs=1e-5)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before
