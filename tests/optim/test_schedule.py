"""The schedules of the learning rate, the weight decay, the batch size and the loss scale."""

import json

import pytest

from megatron_lite.arguments.flags.optimizer import PrecisionConfig
from megatron_lite.messages import UserError
from megatron_lite.optim.loss_scaler import LossScale
from tests.models import TINY, new_progress, settings_of
from tests.ranks import REFERENCE, train


def schedule_of(flags):
    return new_progress(settings_of(flags)).schedule


@pytest.mark.parametrize("case", json.loads((REFERENCE / "lr_schedules.json").read_text()))
def test_each_decay_style_gives_megatrons_rates(case):
    schedule = schedule_of(case["flags"])
    for iterations, rate in case["lr_after_iterations"].items():
        assert schedule.rate(512 * int(iterations)) == pytest.approx(rate, rel=1e-12)


def test_samples_and_iterations_give_one_schedule():
    wsd = "--global-batch-size 8 --lr-decay-style WSD"
    by_steps = schedule_of(f"{wsd} --lr-decay-iters 9 --lr-warmup-iters 2 --lr-wsd-decay-iters 4")
    flags = "--lr-decay-samples 72 --lr-warmup-samples 16 --lr-wsd-decay-samples 32"
    assert schedule_of(f"{wsd} {flags}") == by_steps
    assert by_steps.rate(56) == pytest.approx(0.01 * (2 * 0.5**0.5 - 1))


def test_embeddings_and_weight_decay_follow_their_own_schedules():
    schedule = schedule_of(
        "--decoupled-lr 0.1 --decoupled-min-lr 0.02 --weight-decay-incr-style cosine "
        "--start-weight-decay 0 --end-weight-decay 0.4"
    )
    assert (schedule.rate(4), schedule.embedding_rate(4)) == pytest.approx((0.005, 0.06))
    assert [schedule.decay(n) for n in (0, 2, 4, 99)] == pytest.approx([0, 0.0585786, 0.2, 0.4])


def test_the_batch_ramps_up_by_megatrons_rule():
    flags = TINY.replace("--train-iters 4", "--train-samples 45")
    run = train(f"{flags} --global-batch-size 8 --rampup-batch-size 2 2 18").succeeded()
    assert list(run.figures("global batch size").values()) == [2, 2, 2, 4, 4, 6, 8, 8, 8]
    assert "9/       9" in run.stdout


def scales(overflows, **flags):
    """The loss scale after each step. In `overflows`, "x" is an overflow and "." a good step."""
    config = PrecisionConfig(fp16=True, initial_loss_scale=8, loss_scale_window=3, **flags)
    scale = LossScale.initial(config.loss_scaling)
    values = []
    for overflowed in overflows:
        scale = scale.after_step(overflowed == "x", config.loss_scaling)
        values.append(scale.value)
    return values


def test_the_first_overflow_is_forgiven_until_a_doubling_resets_the_count():
    assert scales("x.x.x...xx") == [8, 8, 4, 4, 2, 2, 2, 4, 4, 2]


def test_a_constant_scale_never_moves():
    assert scales("xxx....", loss_scale=12) == [12] * 7


def test_an_overflow_at_the_floor_stops_the_run():
    assert scales("xxxx") == [8, 4, 2, 1]
    with pytest.raises(UserError, match="--min-loss-scale 1"):
        scales("xxxxx")
