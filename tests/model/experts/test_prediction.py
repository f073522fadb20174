"""Multi-token prediction on masked tokens and packed documents."""

import pytest
import torch

from tests.checkpoint.helpers import read, whole_tensor
from tests.conversations import FILES, dataset_of, made_up
from tests.ranks import train

FLAGS = f"""--num-layers 1 --hidden-size 16 --num-attention-heads 2 --seq-length 32 --train-iters 1
    --lr 0 --clip-grad 0 --adam-beta1 0 --hidden-dropout 0 --attention-dropout 0 --eval-iters 0
    --init-method-std 0.3 --position-embedding-type rope --mtp-num-layers 2 --sft {FILES}"""


def test_packed_conversations_have_the_gradient_of_single_ones_at_any_micro_batch_size(tmp_path):
    """At a rate of 0 the weights stay, and with no momentum Adam's first state is the gradient."""
    data = dataset_of(made_up(12), tmp_path / "chat")
    flags = f"{FLAGS} --train-data-path {data} --save {tmp_path}"
    alone = train(f"{flags}/alone --no-sft-packing --micro-batch-size 12").succeeded()
    packed = train(f"{flags}/packed --micro-batch-size 1 --global-batch-size 8", 2).succeeded()
    assert "12 conversations in 8 samples" in packed.stdout
    for label in ("lm loss", "mtp_1 loss", "mtp_2 loss"):
        assert packed.figures(label) == {1: pytest.approx(alone.figures(label)[1], abs=2e-5)}
    saved = [read(tmp_path / name, 1) for name in ("alone", "packed")]
    for name in saved[0].manifest.tensors:
        expected, found = (whole_tensor(each, name, "exp_avg") for each in saved)
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=2e-6, msg=name)
