"""What has no recorded run, against plain versions: a step's losses, and each weight's gradient."""

import pytest
import torch

from megatron_lite.api import GPTDataset
from tests.checkpoint.helpers import read, whole_tensor
from tests.model.experts.helpers import (
    CONTEXT,
    EXPERT,
    FULL,
    PIPELINE,
    SEQUENCE,
    SHARDED,
    SHARDS,
    slowly,
)
from tests.model.experts.plain import Plain
from tests.ranks import REFERENCE, train

FLAGS = """--num-layers 2 --hidden-size 32 --num-attention-heads 4 --ffn-hidden-size 24
    --seq-length 32 --micro-batch-size 2 --global-batch-size 8 --train-iters 1 --lr 0 --clip-grad 0
    --adam-beta1 0 --hidden-dropout 0 --attention-dropout 0 --init-method-std 0.3 --eval-iters 0
    --normalization RMSNorm --position-embedding-type none --num-experts 4 --eod-mask-loss
    --data-path a_text_document --split 1 --vocab-file vocab.json --merge-file merges.txt"""
SHARED = "--moe-shared-expert-intermediate-size 16 --moe-shared-expert-gate"
UNTIED, EOD = "--untie-embeddings-and-output-weights", 383


def compare(folder, flags, ranks, *, depths=0, data_ranks=0, compiled=False, **dropping):
    """At a rate of 0 the weights stay, and with no momentum Adam's first state is the gradient."""
    run = train(f"{FLAGS} {flags} --save {folder}", ranks, compiled=compiled).succeeded()
    saved = read(folder, 1)
    plain = Plain({name: whole_tensor(saved, name) for name in saved.manifest.tensors}, **dropping)
    data = GPTDataset(
        REFERENCE / "a_text_document", samples=8, seq_length=32, vocab_size=384, split="1"
    )
    rows = torch.stack([data[n] for n in range(8)], 1)
    assert (rows[:-1] == EOD).any()
    sums = torch.stack([torch.stack(plain.losses(x, 2, depths, EOD)) for x in rows.split(2, 1)])
    counts = torch.stack([(rows[d:-1] != EOD).sum() for d in range(depths + 1)])
    means = sums.sum(0) / counts
    expected = {"lm loss": means[0]}
    expected |= {f"mtp_{d} loss": means[d] for d in range(1, depths + 1)}
    total = expected["lm loss"] + (0.3 * means[1:].mean() if depths else 0)
    if data_ranks:
        by_layer = torch.stack(list(plain.global_balance(data_ranks)))
        expected["global_load_balancing_loss"], total = by_layer.mean(), total + by_layer.sum() / 2
    total.backward()
    for label, value in expected.items():
        assert run.figures(label) == {1: pytest.approx(float(value.detach()), abs=2e-5)}, label
    for name, weight in plain.weights.items():
        ours = whole_tensor(saved, name, saved.manifest.tensors[name]["states"][1])
        torch.testing.assert_close(ours, weight.grad, rtol=1e-3, atol=2e-6, msg=name)
    assert run.stayed_compiled
    return run, plain


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, SHARED),
        (4, f"{PIPELINE} {SEQUENCE} {UNTIED} {SHARED} {FULL}"),
        slowly(4, f"{CONTEXT} {EXPERT} 4 {SHARDED}"),
        slowly(4, f"{PIPELINE} --num-virtual-stages-per-pipeline-rank 1 {EXPERT} 2 {SHARDED}"),
    ],
)
def test_multi_token_prediction(tmp_path, ranks, flags):
    compare(tmp_path, f"{flags} --mtp-num-layers 2 --mtp-loss-scaling-factor 0.3", ranks, depths=2)


@pytest.mark.parametrize(
    ("ranks", "flags", "slices", "policy"),
    [
        (1, "", 1, "probs"),
        (1, "", 1, "position"),
        (2, f"{EXPERT} 2 {FULL}", 1, "probs"),
        slowly(4, f"{SEQUENCE} {CONTEXT} {EXPERT} 2", 4, "position"),
    ],
)
def test_token_dropping(tmp_path, ranks, flags, slices, policy):
    flags += f" --moe-expert-capacity-factor 0.8 --moe-token-drop-policy {policy}"
    run, plain = compare(tmp_path, flags, ranks, capacity=0.8, policy=policy, slices=slices)
    dropped = sum(plain.dropped) / len(plain.dropped)
    assert dropped > 0.1 and run.figures("dropped tokens") == {1: pytest.approx(dropped, abs=1e-6)}


GLOBAL = "--moe-router-load-balancing-type global_aux_loss --moe-aux-loss-coeff 0.5"


@pytest.mark.parametrize(
    ("ranks", "flags", "data_ranks"),
    [(1, FULL, 1), (2, f"{EXPERT} 2", 2), slowly(4, f"{PIPELINE} {SEQUENCE} {SHARDS} 1 {FULL}", 1)],
)
def test_the_global_balancing_loss(tmp_path, ranks, flags, data_ranks):
    compare(tmp_path, f"{flags} {GLOBAL}", ranks, data_ranks=data_ranks)


@pytest.mark.slow
def test_all_of_them_compiled(tmp_path):
    flags = f"{SEQUENCE} {SHARED} {GLOBAL} {FULL} --mtp-num-layers 1 --mtp-loss-scaling-factor 0.3"
    compare(
        tmp_path, f"{flags} --moe-expert-capacity-factor 0.8", 2, depths=1, data_ranks=1,
        compiled=True, capacity=0.8, slices=2,
    )  # fmt: skip
