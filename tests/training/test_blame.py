"""Notices that name a noisy source, a layer that blows up, a spike's samples or a NaN's pass."""

import re
from functools import partial

import numpy as np
import pytest
import torch

from megatron_lite.data.samples import Samples
from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.training.batches import Batches
from tests.data.helpers import write_dataset
from tests.faults import at_each_block, inject, record_builds
from tests.ranks import FROM_SEED, train
from tests.training.helpers import metrics_of

LEARNS = f"{FROM_SEED} --train-iters 30 --lr 0.01 --micro-batch-size 8 --eval-iters 0"


def notices(run):
    return re.findall(r"^notice: (.*)", run.stdout, re.MULTILINE)


def in_layer(number, from_step, change):
    """From one step on, pass a block's output through `change`."""
    builds = record_builds()
    steps = []
    inject(Batches, "for_training", before=lambda *_: steps.append(None))

    def after(block, y):
        is_chosen = builds[0][0].layers.get(number) is block
        return change(y) if is_chosen and len(steps) >= from_step else None

    at_each_block(after=after)


def scaled(factor, y):
    return y * factor


def with_scaled_gradient(factor, y):
    y.register_hook(lambda grad: grad * factor)
    return y


def test_a_source_of_noise_is_named_by_default(tmp_path):
    noise = write_dataset(tmp_path / "noise", np.random.default_rng(0).integers(384, size=(99, 99)))
    flags = f"{LEARNS} --data-path 3 a_text_document 1 {noise} --log-interval 10"
    run = train(f"{flags} --save {tmp_path}/run").succeeded()
    [notice] = [text for text in notices(run) if "the source" in text]
    assert f"the source {noise} has a loss of" in notice
    assert [notice] in [step.get("notices") for step in metrics_of(tmp_path / "run")]

    line = re.search(r"by source at iteration 30 \| (\S+): (\S+) \| a_text_document: ", run.stdout)
    losses = [step[f"lm loss/{noise}"] for step in metrics_of(tmp_path / "run")[20:]]
    assert line[1] == noise and float(line[2]) == pytest.approx(np.mean(losses), abs=1e-3)


@pytest.mark.parametrize(
    ("layer", "step", "change", "words"),
    [
        (2, 20, partial(scaled, 8), "20: the output of layer 2 is"),
        (1, 1, partial(scaled, 200), "1: the output of layer 1 is"),
        (2, 20, partial(with_scaled_gradient, 1000), "20: the gradient of layer 2 has"),
    ],
)
def test_a_layer_that_blows_up_is_named_once_by_default(tmp_path, layer, step, change, words):
    run = train(f"{LEARNS} --save {tmp_path}", before=partial(in_layer, layer, step, change))
    [notice] = notices(run.succeeded())
    assert notice.startswith(f"a layer blows up at iteration {words}")
    assert metrics_of(tmp_path)[step - 1]["notices"] == [notice]


def test_a_layer_with_too_high_a_rate_is_named_and_no_layer_of_a_sound_run():
    assert notices(train(LEARNS).succeeded()) == []
    [notice] = notices(train(f"{LEARNS} --lr-scale blocks.2.*=100").succeeded())
    assert "the output of layer 2 is" in notice


def spoil_samples(*spoilt):
    def read(real, samples, positions):
        rows = real(samples, positions)
        is_spoilt = np.isin(positions, spoilt)[:, None]
        return np.where(is_spoilt, rows * 7919 % 383, rows)

    inject(Samples, "read", instead=read)


@pytest.mark.parametrize(
    ("flag", "ranks"), [("--check-for-spiky-loss", 2), ("--rollback-on-spike", 1)]
)
def test_a_spikes_notice_names_a_layer_and_the_samples_with_the_highest_loss(flag, ranks):
    flags = f"{LEARNS} {flag} --global-batch-size 4 --micro-batch-size 1 --train-iters 40"
    run = train(flags, ranks, before=partial(spoil_samples, 156, 157, 159))
    [notice] = notices(run.succeeded())
    assert "at iteration 40" in notice and re.search(r"[Tt]he gradient of (layer \d|the)", notice)
    assert sorted(re.findall(r"in sample (\d+)", notice)) == ["156", "157", "159"]


def ruin_the_update():
    def ruin(norm, optimizer, *_, **__):
        optimizer.store.buckets[-1].weights[0] = torch.nan

    inject(Optimizer, "step", after=ruin)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (partial(in_layer, 1, 2, partial(scaled, torch.inf)), "in layer 1, in the forward pass"),
        (
            partial(in_layer, 2, 2, partial(with_scaled_gradient, torch.nan)),
            "in layer 2, in the backward pass",
        ),
        (ruin_the_update, "the last update left them, and shows first in layer 3"),
    ],
)
def test_a_nan_on_one_rank_is_named_by_its_layer_and_its_pass(fault, words):
    train(LEARNS, before=fault).refused("at iteration 2", words)


def test_a_nan_between_log_lines_is_named_and_the_steps_before_it_are_recorded(tmp_path):
    flags = f"{LEARNS} --log-interval 100 --train-iters 500 --save {tmp_path}"
    run = train(flags, before=partial(in_layer, 1, 5, partial(scaled, torch.nan)))
    run.refused("at iteration 5", "in layer 1, in the forward pass")
    assert [step["iteration"] for step in metrics_of(tmp_path)] == [1, 2, 3, 4]


def test_nans_that_are_skipped_get_one_notice():
    flags = f"{LEARNS} --train-iters 4 --no-check-for-nan-in-loss-and-grad"
    run = train(flags, before=partial(in_layer, 3, 2, partial(scaled, torch.nan))).succeeded()
    [notice] = notices(run)
    assert "at iteration 2" in notice and "in layer 3, in the forward pass" in notice
    assert "Warning" not in run.stderr


def test_a_source_that_is_listed_twice_has_the_loss_of_all_its_samples(tmp_path):
    blend = "--data-path 3 a_text_document 1 a_text_document"
    train(f"{FROM_SEED} --train-iters 2 --eval-iters 0 {blend} --save {tmp_path}").succeeded()
    for step in metrics_of(tmp_path):
        assert step["lm loss/a_text_document"] == pytest.approx(step["lm loss"], abs=1e-5)
