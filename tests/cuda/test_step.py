"""What a step asks of the device and of the host, by the driver's own counts."""

from functools import partial

import pytest
import torch

from megatron_lite.kernels.fp8 import casts as fp8_casts
from megatron_lite.model import forward_pass
from tests.cuda import driver, lone_rank
from tests.cuda.counting import count_calls, in_each_step
from tests.cuda.helpers import (
    BF16_MOMENTS,
    CONTEXT,
    EAGER,
    FSDP,
    GPT_124M,
    MASKED,
    NO_DROPOUT,
    NO_GRAPHS,
    PIPELINE,
    SEQUENCE,
    SHARDED,
    SMALL,
    ZERO_BUBBLE,
    at_each_step,
    train,
)
from tests.faults import at_each_block, inject, replace
from tests.ranks import Job


@pytest.mark.parametrize(
    ("ranks", "flags", "for_the_scaler"),
    [
        (1, "--bf16", 0),
        (2, f"--bf16 {SHARDED} {MASKED} {EAGER} {NO_GRAPHS}", 0),
        (1, f"--fp16 {EAGER} {MASKED}", 1),
        (1, f"{EAGER} {MASKED} --attention-dropout 0 --log-params-norm", 0),
        (2, f"--bf16 {SHARDED}", 0),
        (2, f"--bf16 {SHARDED} {MASKED} {EAGER} {NO_GRAPHS} --log-layers", 0),
        (1, "--bf16 --fp8-format hybrid --num-layers 1", 0),
        (2, f"--bf16 {FSDP} --fp8-format hybrid {BF16_MOMENTS}", 0),
        (
            4,
            f"--bf16 {EAGER} {FSDP} {PIPELINE} 2 {ZERO_BUBBLE}-v --fp8-e4m3 --fp8-recipe rowwise",
            0,
        ),
        (8, f"--bf16 {EAGER} {SEQUENCE} {CONTEXT} 2 {PIPELINE} 2 {SHARDED} {MASKED}", 0),
    ],
)
def test_the_host_waits_only_for_the_log_and_the_scaler(ranks, flags, for_the_scaler):
    for waits in in_each_step("waits", f"{SMALL} --train-iters 5 --log-interval 4 {flags}", ranks):
        assert [count - for_the_scaler for count in waits] == [0, 0, 1, 0]


def _note_the_gathers_beside_each_block():
    counts = []
    at_each_block(lambda: counts.append(driver.gathers_in_flight()))
    return lambda: counts


@pytest.mark.parametrize("mode", [f"{EAGER} {NO_GRAPHS}", ""], ids=["eager", "compiled, captured"])
def test_each_blocks_forward_overlaps_the_gathers_of_the_later_blocks(mode):
    flags = f"{SMALL} --bf16 {SHARDED} {mode} --global-batch-size 4 --eval-iters 0 --log-interval 9"
    for counts in train(flags, 2, before=_note_the_gathers_beside_each_block).results:
        assert counts[-8:] == [3, 2, 1, 0] * 2  # with graphs, these are the last two captures


def test_collectives_have_priority_over_the_products_that_they_overlap():
    before = partial(count_calls, "collectives", "urgent_collectives")
    for counts in train(f"{SMALL} {EAGER} {SEQUENCE} {SHARDED}", 4, before=before).results:
        assert counts[-1][0] == counts[-1][1] > 0


@pytest.mark.parametrize(("flags", "most"), [(NO_GRAPHS, 750), ("", 50)])
def test_a_step_of_124m_takes_few_launches(flags, most):
    flags = f"{GPT_124M} {NO_DROPOUT} --train-iters 4 {flags}"
    assert max(in_each_step("launches", flags)[0]) < most


def _note_the_losss_memory():
    lone_rank.leave_the_weights_undrawn()
    extras = []

    def noting(loss, *given, **named):
        torch.cuda.reset_peak_memory_stats()
        before, result = torch.cuda.memory_allocated(), loss(*given, **named)
        extras.append(torch.cuda.max_memory_allocated() - before)
        return result

    inject(forward_pass, "output_loss", instead=noting)
    return lambda: extras[-1]


def test_the_loss_holds_one_buffer_of_logits():
    run = train(f"{GPT_124M} {NO_DROPOUT} --eval-iters 0", before=_note_the_losss_memory)
    assert 1 <= run.results[0] / (8192 * 50_304 * 2) < 1.1


def _count_weight_casts():
    shapes = []

    def note(x, *_):
        if x.is_cuda:
            shapes.append(tuple(x.shape))

    inject(fp8_casts, "quantize", before=note)
    replace(fp8_casts, "cast", fp8_casts.quantize)  # or it would call the unwrapped one
    return at_each_step(lambda: shapes.count((3 * 128, 128)))


def test_a_weight_is_cast_to_fp8_once_a_step():
    flags = f"{SMALL} --bf16 --fp8-hybrid --seq-length 64 --micro-batch-size 1 --eval-iters 0"
    run = train(f"{flags} --num-layers 1 {EAGER} {NO_GRAPHS}", before=_count_weight_casts)
    assert run.results == [[1, 2, 3]]  # of the QKV matrix, in 16 microbatches a step


def _generate(folder):
    from megatron_lite.tools import generate

    backends, attention = [], torch.nn.functional.scaled_dot_product_attention

    def noting(*given, **options):
        backends.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attention(*given, **options)

    torch.nn.functional.scaled_dot_product_attention = noting
    generate.main(f"--load {folder} --prompt 1 --max-new-tokens 3 --dtype bf16".split())
    return backends


def test_generation_keeps_from_cudnn_which_would_plan_for_each_length(tmp_path):
    train(f"{SMALL} {EAGER} --train-iters 1 --save {tmp_path}")
    assert Job(1, _generate, tmp_path).wait().succeeded().results == [[False] * 4 * 3]
