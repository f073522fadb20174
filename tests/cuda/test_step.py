"""What a step asks of the device and of the host, by the driver's own counts."""

from functools import partial
from itertools import pairwise

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_lite.model import gpt
from tests.cuda import driver, lone_rank
from tests.cuda.helpers import (
    BF16_MOMENTS,
    CONTEXT,
    EAGER,
    FSDP,
    GPT_124M,
    MASKED,
    NO_DROPOUT,
    PIPELINE,
    SEQUENCE,
    SHARDED,
    SMALL,
    ZERO_BUBBLE,
    at_each_step,
    train,
)
from tests.models import at_each_block
from tests.ranks import Job

WITH_CUDNN = {"TORCH_CUDNN_SDPA_DEPRIORITIZED": 0}  # as on a real H100


def _count(*names):
    lone_rank.leave_the_weights_undrawn()
    return at_each_step(lambda: [driver.count(name) for name in names])


def in_each_step(name, flags, ranks=1):
    """On each rank, from the second step on."""
    results = train(flags, ranks, before=partial(_count, name)).results
    return [[after[0] - before[0] for before, after in pairwise(counts)] for counts in results]


@pytest.mark.parametrize(
    ("ranks", "flags", "for_the_scaler"),
    [
        (1, "--bf16", 0),
        (1, f"--fp16 {EAGER} {MASKED}", 1),
        (1, f"{EAGER} {MASKED} --attention-dropout 0 --log-params-norm", 0),
        (2, f"--bf16 {SHARDED}", 0),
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


@pytest.mark.parametrize("mode", [EAGER, ""], ids=["eager", "compiled"])
def test_each_blocks_forward_overlaps_the_gathers_of_the_later_blocks(mode):
    flags = f"{SMALL} --bf16 {SHARDED} {mode} --global-batch-size 4 --eval-iters 0 --log-interval 9"
    for counts in train(flags, 2, before=_note_the_gathers_beside_each_block).results:
        assert counts[-8:] == [3, 2, 1, 0] * 2


def test_collectives_have_priority_over_the_products_that_they_overlap():
    before = partial(_count, "collectives", "urgent_collectives")
    for counts in train(f"{SMALL} {EAGER} {SEQUENCE} {SHARDED}", 4, before=before).results:
        assert counts[-1][0] == counts[-1][1] > 0


def test_a_step_of_124m_takes_under_750_launches():
    assert max(in_each_step("launches", f"{GPT_124M} {NO_DROPOUT} --train-iters 4")[0][1:]) < 750


def _note_the_losss_memory():
    lone_rank.leave_the_weights_undrawn()
    extras, loss = [], gpt.output_loss

    def noting(*given):
        torch.cuda.reset_peak_memory_stats()
        before, result = torch.cuda.memory_allocated(), loss(*given)
        extras.append(torch.cuda.max_memory_allocated() - before)
        return result

    gpt.output_loss = noting
    return lambda: extras[-1]


def test_the_loss_holds_one_buffer_of_logits():
    run = train(f"{GPT_124M} {NO_DROPOUT} --eval-iters 0", before=_note_the_losss_memory)
    assert 1 <= run.results[0] / (8192 * 50_304 * 2) < 1.1


class AttentionKernels(TorchDispatchMode):
    """Notes each, and refuses cuDNN's by name, which the driver could not run."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        assert "cudnn" not in str(operator), f"sent to {operator}"
        if "attention" in str(operator):
            self.names.add(str(operator))
        return operator(*args, **(kwargs or {}))


def _watch_attention():
    watch = AttentionKernels().__enter__()
    return lambda: watch.names


@pytest.mark.parametrize(
    ("flags", "kernel"),
    [
        ("--bf16", "flash"),  # cuDNN would round the rate of dropout
        (f"--bf16 {MASKED}", "flash"),
        ("", "efficient"),
        (f"{MASKED} --attention-dropout 0", "efficient"),
    ],
)
def test_attention_goes_to_a_fused_kernel_of_torch(flags, kernel):
    flags = f"{SMALL} {EAGER} --eval-iters 0 {flags}"
    names = train(flags, before=_watch_attention, environment=WITH_CUDNN).results[0]
    assert len(names) == 2 and all(kernel in name for name in names), names


def _generate(folder):
    from megatron_lite.cli import generate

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
