import os
import re
import time
from functools import partial

import pytest
import torch

from megatron_lite.data.samples import Samples
from megatron_lite.optim.optimizer import Optimizer
from tests.faults import at_each_block, inject
from tests.models import TINY
from tests.ranks import GPT2, train
from tests.training.helpers import HOST

CHECKED_TENSOR = f"""{TINY} --tensor-model-parallel-size 2
    --check-weight-hash-across-dp-replicas-interval 2"""


class Block:
    """Its method is given each block's output in training."""

    def forward(self, y):
        return y


def _on_rank(rank, owner, method, from_call, change):
    """From one call of a method on, pass its result through `change`, on one rank."""
    calls = []

    def changed(real, self, *given, **named):
        calls.append(None)
        result = real(self, *given, **named)
        return change(self, result) if len(calls) >= from_call else result

    if os.environ["RANK"] == str(rank):
        inject(owner, method, instead=changed)
        at_each_block(after=Block.forward)


def _sleep(_, result):
    time.sleep(0.5)
    return result


def _nan(_, result):
    return result * torch.nan


def _nan_in_backward(_, result):
    result.register_hook(lambda grad: grad * torch.nan)
    return result


def _large_gradient(_, result):
    result.register_hook(lambda grad: grad * 100)
    return result


def _garbage(_, result):
    return result * 7919 % 383


def _alter_a_weight(optimizer, result):
    optimizer.store.buckets[-1].weights[0] += 1e-3
    return result


@pytest.mark.parametrize(
    ("layout", "owner", "method", "figure"),
    [
        ("--tensor-model-parallel-size 2", Block, "forward", 0),
        ("--pipeline-model-parallel-size 2", Block, "forward", 0),
        ("", Samples, "read", 1),
    ],
)
def test_a_slowed_rank_is_named_with_where_its_time_went(layout, owner, method, figure):
    flags = f"{TINY} {layout} --train-iters 3 --log-straggler --straggler-minmax-count 2"
    run = train(flags, 2, before=partial(_on_rank, 1, owner, method, 1, _sleep)).succeeded()
    line = re.findall(r" slowest \|.*", run.stdout)[1]
    ranks = re.findall(rf"rank (\d) on {HOST}: compute (\S+) ms, wait for data (\S+) ms", line)
    assert [rank for rank, *_ in ranks] == ["1", "0"]
    assert float(ranks[0][1 + figure]) > float(ranks[1][1 + figure])


@pytest.mark.parametrize(
    ("rank", "change", "where"), [(1, _nan, "forward"), (2, _nan_in_backward, "backward")]
)
def test_a_nan_stops_the_run_names_its_rank_and_is_not_saved(tmp_path, rank, change, where):
    flags = f"{TINY} --pipeline-model-parallel-size 2 --bf16 --save {tmp_path} --save-interval 1"
    run = train(flags, 4, before=partial(_on_rank, rank, Block, "forward", 3, change))
    run.refused("iteration 3", f"layer {rank // 2}, in the {where} pass of rank {rank} on {HOST}.")
    assert sorted(path.name for path in tmp_path.glob("iter_*")) == ["iter_0000001", "iter_0000002"]


def test_a_nan_is_skipped_and_counted_when_the_check_is_off():
    flags = f"{TINY} --no-check-for-nan-in-loss-and-grad"
    run = train(flags, before=partial(_on_rank, 0, Block, "forward", 7, _nan)).succeeded()
    assert run.figures("number of nan iterations") == {1: 0, 2: 0, 3: 0, 4: 1}


def test_a_rank_whose_weights_are_altered_is_named():
    flags = f"{TINY} --check-weight-hash-across-dp-replicas-interval 2"
    run = train(flags, 3, before=partial(_on_rank, 1, Optimizer, "step", 3, _alter_a_weight))
    run.refused("after iteration 4", f"suspect rank 1 on {HOST};")


def _alter_a_norm(optimizer, result):
    optimizer.store.buckets[-1].block.mlp_norm.weight.data[0] += 1e-3
    return result


def test_tensor_ranks_whose_copies_of_a_weight_differ_are_named():
    run = train(CHECKED_TENSOR, 2, before=partial(_on_rank, 1, Optimizer, "step", 3, _alter_a_norm))
    run.refused("after iteration 4, tensor ranks hold different weights")


def _round_otherwise(_, y):
    y.register_hook(lambda grad: grad * (1 + 1e-3 * torch.rand_like(grad)))
    return y


def test_tensor_ranks_that_round_differently_keep_equal_weights():
    before = partial(_on_rank, 1, Block, "forward", 3, _round_otherwise)
    assert list(train(CHECKED_TENSOR, 2, before=before).succeeded().losses) == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("flag", "owner", "method", "call", "change", "words"),
    [
        ("--check-for-spiky-loss", Samples, "read", 40, _garbage, "the loss is"),
        (
            "--check-for-large-grads",
            Block,
            "forward",
            157,
            _large_gradient,
            "the gradient's norm is",
        ),
    ],
)
def test_a_spike_is_reported_and_ordinary_steps_are_not(flag, owner, method, call, change, words):
    flags = (
        f"{GPT2} --train-iters 40 --lr-decay-iters 40 --lr 0.01 --micro-batch-size 8 --eval-iters 0"
    )
    run = train(f"{flags} {flag}", before=partial(_on_rank, 0, owner, method, call, change))
    assert re.findall(r"a spike at iteration (\d+)", run.succeeded().stdout) == ["40"]
    assert words in run.stdout and "--iterations-to-skip 39" in run.stdout


def test_a_loss_within_the_spiky_loss_factor_is_no_spike():
    flags = f"""{GPT2} --train-iters 40 --lr-decay-iters 40 --lr 0.01 --micro-batch-size 8
        --eval-iters 0 --check-for-spiky-loss --spiky-loss-factor 10"""
    run = train(flags, before=partial(_on_rank, 0, Samples, "read", 40, _garbage)).succeeded()
    assert run.losses[40] > 1.25 * max(run.losses[n] for n in range(30, 40))
    assert "a spike" not in run.stdout
