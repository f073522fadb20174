"""What is too large is refused at once, by name, and a long run starts like a short one."""

import re
import resource
import sys
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.arguments.flag import flags_of, kind_of, names_of
from megatron_lite.arguments.flags.run import TrainingConfig
from megatron_lite.arguments.sections import TRAINING_SECTIONS
from megatron_lite.messages import UserError
from megatron_lite.tools import plan
from tests.checkpoint.helpers import SMALL, at
from tests.models import TINY, settings_of
from tests.ranks import train

COUNTS = [f for each in TRAINING_SECTIONS for f in flags_of(each) if kind_of(f) is int]


def test_every_count_has_a_limit():
    for name in (names_of(item)[0] for item in COUNTS):
        with pytest.raises(UserError, match=f"{name}.*: 10+ must be (at most|below)"):
            settings_of(f"{name} {10**20}")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--hidden-size 40960000001", "--hidden-size: 40960000001 must be at most 1048576"),
        ("--config /dev/zero", "over the limit"),
        (
            "--tokenizer-type GPT2BPETokenizer --vocab-file /dev/zero --merge-file x",
            "over the limit",
        ),
    ],
)
def test_what_is_past_a_limit_is_refused(flags, words):
    with pytest.raises(UserError, match=words):
        settings_of(flags)


def _limit_memory(spare=2**29):
    used = int(re.findall(r"VmSize:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    resource.setrlimit(resource.RLIMIT_AS, (used + spare, used + spare))


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on memory")
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (SMALL.replace("--train-iters", "--seed") + " --train-samples 1000000000", "sample order"),
        (f"{TINY} --hidden-size 1280", "the weights, gradients and optimizer's states"),
    ],
)
def test_running_out_of_memory_names_what_did_not_fit(tmp_path, flags, words):
    train(f"{flags} --data-cache-path {tmp_path}", before=_limit_memory).refused(words)


def _trace_memory():
    tracemalloc.start()
    return lambda: tracemalloc.get_traced_memory()[1]


def test_a_billion_steps_that_each_save_start_like_a_few(tmp_path):
    flags = f"{TINY} --save-interval 1 --save-retain-interval 7 --exit-interval 1"
    flags += " --global-batch-size 8 --rampup-batch-size 2 2"
    short, long = (
        train(f"{flags} {n} --train-iters {n} {at(tmp_path / str(n))}", before=_trace_memory)
        for n in (10**6, 10**9)
    )
    assert long.succeeded().results[0] < 1.1 * short.succeeded().results[0]


@given(st.integers(1, 9), st.integers(1, 300), st.integers(0, 60))
def test_a_ramps_stretches_are_those_of_taking_each_step(increments, length, steps):
    sizes = {"seq_length": 1, "micro_batch_size": 1, "global_batch_size": 2 + 3 * increments}
    config = TrainingConfig(**sizes, train_iters=steps, rampup_batch_size=(2, 3, length))
    consumed, expected = 0, {}
    for step in range(steps):
        expected.setdefault(size := config.batch_size_at(consumed), (step, consumed, size))
        consumed += size
    assert config.stretches() == [*expected.values(), (steps, consumed, 0)]


def test_a_tool_with_no_standard_output_says_so(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdout", None)
    assert plan.main(["--help"]) == 1
    assert "standard output is closed" in capsys.readouterr().err
