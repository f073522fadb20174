"""A new run from a checkpoint takes what the files record, and may change a little."""

import json

import pytest
import torch

from megatron_lite.checkpoint.find import open_checkpoint
from megatron_lite.tools import preprocess
from tests.checkpoint.helpers import whole_tensor
from tests.ranks import REFERENCE, train

STEP = """--seq-length 16 --micro-batch-size 2 --train-iters 1 --lr 0 --eval-iters 0
    --log-interval 1 --hidden-dropout 0 --attention-dropout 0"""
MODEL = """--num-layers 1 --hidden-size 32 --num-attention-heads 4 --position-embedding-type rope
    --untie-embeddings-and-output-weights --init-method-std 0.3"""


def dataset(folder, *added):
    vocab = json.loads((REFERENCE / "vocab.json").read_bytes())
    (folder / "vocab.json").write_text(
        json.dumps(vocab | {t: 384 + n for n, t in enumerate(added)})
    )
    words = f"--input {REFERENCE}/b.jsonl --output-prefix {folder}/b --append-eod --vocab-file "
    words += f"{folder}/vocab.json --merge-file {REFERENCE}/merges.txt"
    assert preprocess.main(words.split()) == 0
    return f"--data-path {folder}/b_text_document"


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    data = dataset(folder)
    run = train(f"{MODEL} {STEP} {data} --save {folder}/run").succeeded()
    assert "384 tokens" in run.stdout
    return folder / "run", data, run.losses


def test_it_needs_no_model_or_tokenizer_flags(first):
    folder, data, losses = first
    assert train(f"{STEP} {data} --load {folder} --finetune").succeeded().losses == losses
    unrecorded = f"{STEP} --data-path b_text_document --pretrained-checkpoint {folder}"
    assert train(unrecorded).succeeded().losses == losses


@pytest.mark.parametrize("flag", ["--rotary-base 50.0", "--use-rope-scaling"])
def test_only_a_new_run_may_change_the_rotation(flag, first):
    folder, data, losses = first
    run = train(f"{STEP} {data} --load {folder} --finetune {flag}").succeeded()
    assert run.losses != losses and f"this run has {flag}, and its weights" in run.stdout
    train(f"{MODEL} {STEP} {data} --load {folder} {flag}").refused(flag)


def test_only_a_new_run_may_grow_the_vocabulary(first, tmp_path):
    folder, data = first[0], dataset(tmp_path, "<user>", "<assistant>")
    flags = f"{STEP} {data} --load {folder} --tensor-model-parallel-size 2"
    run = train(f"{flags} --finetune --save {tmp_path}/run", 2).succeeded()
    assert "grows from 384 to 386" in run.stdout
    for name in ("word_embeddings.weight", "output_layer.weight"):
        old, new = (
            whole_tensor(open_checkpoint(x, None), name) for x in (folder, tmp_path / "run")
        )
        torch.testing.assert_close(new, torch.cat([old, old.mean(0).expand(2, -1)]))
    files = f"--vocab-file {tmp_path}/vocab.json --merge-file merges.txt"
    train(f"{MODEL} {flags} {files}", 2).refused("a vocabulary of 384 tokens")


def test_a_run_on_bare_ids_grows_too(tmp_path):
    flags = f"{MODEL} {STEP} --mock-data --tokenizer-type NullTokenizer"
    train(f"{flags} --vocab-size 99 --save {tmp_path}").succeeded()
    run = train(f"{flags} --vocab-size 109 --pretrained-checkpoint {tmp_path}").succeeded()
    assert "grows from 100 to 110" in run.stdout
